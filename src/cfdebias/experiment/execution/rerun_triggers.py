"""Inputs and targets that make Snakemake rerun a job on a new key, not on a new timestamp."""

from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from cfdebias.core.storage import compute_fingerprint
from cfdebias.experiment.execution.session import WorkflowSession
from cfdebias.experiment.hashing.package_hash import hash_package_files
from cfdebias.experiment.paths import WorkflowPaths
from cfdebias.experiment.records import StampFile
from cfdebias.experiment.report.manifest import get_output_files

# The rules whose outputs have no key in their names, in execution order, each with the patterns of
# its source files. Each of them also writes a stamp file, whose name has the key.
STAMPED_RULE_SOURCES = {
    "collect": ("experiment/steps/collect.py",),
    "significance": ("experiment/steps/significance.py",),
    "report": ("experiment/steps/report.py", "experiment/report/**/*", "render/**/*"),
}
InputFunction = Callable[[Any], str | list[str]]


class RerunTriggers:
    """Provides the input functions and stamp files that control which jobs rerun.

    Args:
        session: The current Snakemake invocation.
        paths: The rules' output paths.
    """

    def __init__(self, session: WorkflowSession, paths: WorkflowPaths) -> None:
        self.session = session
        self.paths = paths

    def require_until_done(self, rule_name: str, get_inputs: InputFunction) -> InputFunction:
        """Wrap an input function of an expensive rule, so that a finished job does not rerun.

        Args:
            rule_name: Name of the rule.
            get_inputs: Maps a job's wildcards to one or more input paths.

        Returns:
            An input function that omits missing paths once the job's output exists. Snakemake
            would otherwise rerun the job after regenerating them.
        """

        def get_required_inputs(wildcards: Any) -> list[str]:
            inputs = get_inputs(wildcards)
            inputs = [inputs] if isinstance(inputs, str) else inputs
            if self._is_job_done(rule_name, wildcards):
                return [path for path in inputs if Path(path).exists()]
            return inputs

        return get_required_inputs

    def require_ready_until_done(self, rule_name: str) -> InputFunction:
        """Return an input function that makes unfinished `rule_name` jobs wait for `ready`."""
        return lambda wildcards: (
            []
            if self._is_job_done(rule_name, wildcards)
            else [self.paths.format_output_path("ready")]
        )

    def _is_job_done(self, rule_name: str, wildcards: Any) -> bool:
        return Path(self.paths.format_output_path(rule_name, **wildcards)).exists()

    @cached_property
    def stamp_paths(self) -> dict[str, Path]:
        """The stamp file of each stamped rule. Its key covers the name of the previous rule's."""
        plan = self.paths.plan
        audit_keys = list(map(plan.keys.get_audit_key, plan.audited_runs.values()))
        audit_keys += map(plan.keys.get_artifacts_key, plan.tasks)
        inputs: object = (
            list(plan.runs),
            audit_keys,
            self.session.serialize_settings(),
            self.session.notes,
        )
        needs_training = not all(Path(path).exists() for path in self.paths.list_record_paths())
        stamp_paths = {}
        for rule_name, patterns in STAMPED_RULE_SOURCES.items():
            key = compute_fingerprint(inputs, hash_package_files(*patterns))
            stamp_paths[rule_name] = StampFile.resolve_path(
                self.session.output_directory, rule_name, key, is_outdated=needs_training
            )
            inputs = stamp_paths[rule_name].name
        return stamp_paths

    def filter_written_outputs(self, names: Iterable[str]) -> list[str]:
        """Return the table and figure `names` that the report wrote, or [] if it has yet to run."""
        stamp_path = self.stamp_paths["report"]
        written_files = StampFile.read(stamp_path).written if stamp_path.exists() else []
        return [name for name in names if get_output_files(name)[0] in written_files]

    def add_stamp_targets(self, _wildcards: Any) -> list[str]:
        """Add the stamp files to Snakemake's targets, and return no input file.

        If the target is a table or a score file, Snakemake would otherwise see that the file
        exists and stop there. This is an input function because Snakemake knows its targets only
        after it has parsed the rules.
        """
        dag = self.session.workflow.dag
        if dag is not None:
            dag.targetfiles = {*dag.targetfiles, *map(str, self.stamp_paths.values())}
        return []

    def require_report_stamp(self, _wildcards: Any) -> str:
        """Return the report's stamp file, which is the input of the rule `one_table`.

        If the report must be rewritten, `one_table` is forced to run even though its output exists.
        """
        workflow = self.session.workflow
        stamp_path = self.stamp_paths["report"]
        if workflow.dag is not None and not stamp_path.exists():
            workflow.dag.forcerules.add(workflow.get_rule("one_table"))
        return str(stamp_path)
