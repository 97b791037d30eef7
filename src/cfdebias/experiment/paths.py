"""The path of each rule's output under the current settings.

The rules define the path patterns. Each method here fills in a pattern's wildcards, including the
content key from `keys.py`. Methods for optional inputs return a list, which Snakemake accepts
empty.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

from cfdebias.core.errors import exit_on_input_error
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.experiment.plan import ExperimentPlan
from cfdebias.experiment.records import TrainingRecord
from cfdebias.experiment.runs import (
    ExperimentRun,
    TrainingJobSpec,
    build_weak_learner_spec,
    get_grouped_splits,
)
from cfdebias.models.methods import EXISTING, WEAK_LEARNER


class WorkflowPaths:
    """Resolves the output paths of the workflow's rules.

    Args:
        plan: The experiment's runs and their keys.
        rules: The Snakefile's `rules` object.
        output_directory: `<results_dir>/<experiment>`.
    """

    def __init__(self, plan: ExperimentPlan, rules: Any, output_directory: Path) -> None:
        self.plan = plan
        self.keys = plan.keys
        self.settings = plan.settings
        self.rules = rules
        self.output_directory = output_directory
        for method_name in ("get_dataset_path", "get_bias_logits_path", "get_record_path"):
            setattr(self, method_name, cache(getattr(self, method_name)))

    def format_output_path(self, rule_name: str, **wildcards: object) -> str:
        """Return the first output of the rule `rule_name`, with `wildcards` filled in."""
        return getattr(self.rules, rule_name).output[0].format(**wildcards)

    # Data

    def find_local_files(self, task_name: str, split: str) -> list[Path]:
        """Return the user's data file for `split` of `task_name`, or [] if none exists."""
        file = self.keys.find_local_file(task_name, split)
        return [file] if file and file.is_file() else []

    def get_source_path(self, task_name: str, split: str) -> str:
        """Return the `fetch` output from which the rows of `split` of `task_name` come."""
        source_split = self.keys.get_source_split(task_name, split)
        key = self.keys.get_source_key(task_name, source_split)
        return self.format_output_path("fetch", task=task_name, split=source_split, key=key)

    def get_dataset_path(self, task_name: str, split: str) -> str:
        """Return the Parquet file with exactly the rows of `split` of `task_name`."""
        if self.keys.is_derived_split(task_name, split):
            return self.format_output_path(
                "split",
                task=task_name,
                split=split,
                key=self.keys.get_dataset_key(task_name, split),
            )
        return self.get_source_path(task_name, split)

    def list_dataset_paths(self) -> list[str]:
        """Return the dataset file of every split of every task."""
        return [
            self.get_dataset_path(task_name, split)
            for task_name in self.plan.tasks
            for split in self.plan.get_splits(task_name)
        ]

    def get_groups_paths(self, task_name: str) -> list[str]:
        """Return the groups file of `task_name`, or [] if the task defines no groups."""
        if not self.plan.tasks[task_name].groups:
            return []
        key = self.keys.get_groups_file_key(task_name, *self.plan.get_grouped_splits(task_name))
        return [self.format_output_path("groups", task=task_name, key=key)]

    def list_groups_paths(self) -> list[str]:
        """Return the groups file of every task that defines groups."""
        return [path for task_name in self.plan.tasks for path in self.get_groups_paths(task_name)]

    def get_group_source_paths(self, task_name: str) -> list[Path]:
        """Return the user's source file for each grouped split of `task_name`.

        A built-in task needs none, because its groups are flags that are computed from the text.
        """
        splits = [] if task_name in BUILT_IN_TASKS else self.plan.get_grouped_splits(task_name)[0]
        return [
            file
            for split in splits
            for file in self.find_local_files(
                task_name, self.keys.get_source_split(task_name, split)
            )
        ]

    def get_artifacts_path(self, task_name: str) -> str:
        """Return the file with the dataset artifacts in the training split of `task_name`."""
        return self.format_output_path(
            "artifacts", task=task_name, key=self.keys.get_artifacts_key(task_name)
        )

    # Bias models

    def get_features_path(self, task_name: str, feature_set: str) -> str:
        """Return the `feature_set` matrix of the training split of `task_name`."""
        return self.format_output_path(
            "features", task=task_name, key=self.keys.get_features_key(task_name, feature_set)
        )

    def get_bias_model_path(self, task_name: str, feature_set: str) -> str:
        """Return the file of the bias model for `task_name` that uses `feature_set`."""
        return self.format_output_path(
            "bias_model", task=task_name, key=self.keys.get_bias_model_key(task_name, feature_set)
        )

    def get_bias_logits_path(self, task_name: str, feature_set: str, split: str) -> str:
        """Return the logits of the `feature_set` bias model on `split` of `task_name`."""
        if feature_set == "file":
            return str(self.keys.find_bias_file(task_name, split))
        if feature_set == WEAK_LEARNER:
            return self.get_trained_logits_path(
                build_weak_learner_spec(self.settings, task_name), split
            )
        key = self.keys.get_bias_logits_key(task_name, feature_set, split)
        return self.format_output_path("bias_logits", task=task_name, split=split, key=key)

    def get_scoring_bias_paths(
        self, run: ExperimentRun, feature_set: str | None = None
    ) -> list[str]:
        """Return the bias logits on each split of `run`. `feature_set` defaults to the run's."""
        return [
            self.get_bias_logits_path(run.task, feature_set or run.features, split)
            for split in run.splits
        ]

    def get_training_bias_paths(self, spec: TrainingJobSpec) -> list[str]:
        """Return the bias logits on the training split, or [] if `spec` uses no bias model."""
        if self.settings.get_method(spec.method).uses_bias:
            return [self.get_bias_logits_path(spec.task, spec.features, "train")]
        return []

    # Models

    def get_model_path(self, model_name: str) -> str:
        """Return the record that `fetch_model` writes for `model_name`."""
        return self.format_output_path(
            "fetch_model",
            model=_sanitize_model_name(model_name),
            key=self.keys.get_model_key(model_name),
        )

    def list_model_paths(self) -> list[str]:
        """Return the `fetch_model` record of every encoder and existing model."""
        return [self.get_model_path(model_name) for model_name in self.plan.models.values()]

    def get_tokens_paths(self, spec: TrainingJobSpec) -> list[str]:
        """Return the token file of each split of the task of `spec`."""
        return [
            self.format_output_path(
                "tokenise", task=spec.task, split=split, key=self.keys.get_tokens_key(spec, split)
            )
            for split in self.plan.get_splits(spec.task)
        ]

    def get_teacher_logits_paths(self, spec: TrainingJobSpec) -> list[str]:
        """Return the teacher's logits on the training split, or [] if `spec` uses no teacher."""
        if self.settings.get_method(spec.method).uses_teacher:
            return [self.get_trained_logits_path(spec.teacher, "train")]
        return []

    def get_training_groups_paths(self, spec: TrainingJobSpec) -> list[str]:
        """Return the task's groups file, or [] if `spec` reads no groups."""
        return self.get_groups_paths(spec.task) if get_grouped_splits(self.settings, spec) else []

    def get_baseline_paths(self, spec: TrainingJobSpec) -> list[str]:
        """Return the record of the baseline whose weights `spec` adjusts, or [] if it has none."""
        if self.settings.get_method(spec.method).adjustment_path:
            return [self.get_record_path(spec.baseline)]
        return []

    def get_original_logits_paths(self, run: ExperimentRun | None, split: str) -> list[str]:
        """Return the logits on the unperturbed rows, which a run with `ignore` also needs.

        Args:
            run: A run that ignores features at inference, or None for any other prediction job.
            split: Split name.

        Returns:
            One path, or [] if `run` is None.
        """
        if run and run.training_spec:
            return [self.get_trained_logits_path(run.training_spec, split)]
        return []

    def get_record_path(self, spec: TrainingJobSpec) -> str:
        """Return the `training.json` of `spec`.

        An existing run directory with the same key is reused, so renaming a system does not
        retrain it.
        """
        key = self.keys.get_training_key(spec)
        directories = sorted(
            self.output_directory.glob(f"runs/{spec.task}/*/seed{spec.seed}-{key}")
        )
        system_name = directories[0].parent.name if directories else self.plan.system_names[key]
        return self.format_output_path(
            "train", task=spec.task, system=system_name, seed=spec.seed, key=key
        )

    def list_record_paths(self) -> list[str]:
        """Return the `training.json` of every training job."""
        return [self.get_record_path(spec) for spec in self.plan.training_specs.values()]

    def get_weights_record_path(self, model: TrainingJobSpec | str) -> str:
        """Return the record that locates the weights of `model`, a training job or a model name."""
        return self.get_model_path(model) if isinstance(model, str) else self.get_record_path(model)

    def get_trained_logits_path(self, spec: TrainingJobSpec, split: str) -> str:
        """Return the file on which a job must depend to read a trained model's logits.

        Args:
            spec: The training job.
            split: Split name.

        Returns:
            Normally the job's `training.json`, because the logits that training writes are not
            declared outputs. If the finished job lacks logits for `split`, as for a split that
            was added later, the logits file that `predict` must write.
        """
        record_path = Path(self.get_record_path(spec))
        filename = self.plan.get_logits_filenames(spec)[split]
        logits_path = record_path.parent / "logits" / filename
        if record_path.exists():
            with exit_on_input_error():
                if (
                    filename not in TrainingRecord.read(record_path).logits
                    or not logits_path.exists()
                ):
                    return str(logits_path)
        return str(record_path)

    def get_logits_path(self, run: ExperimentRun, split: str) -> str:
        """Return the logits of `run` on `split`, or the `training.json` that lists them."""
        if run.training_spec and run.ignore:
            filename = f"{split}-{self.keys.get_logits_key(run, split)}.csv.gz"
            return str(Path(self.get_record_path(run.training_spec)).parent / "logits" / filename)
        if run.training_spec:
            return self.get_trained_logits_path(run.training_spec, split)
        if run.imported_files:
            return str(run.imported_files[split])
        return self.format_output_path(
            "predict",
            task=run.task,
            system=EXISTING,
            model=_sanitize_model_name(run.model),
            split=split,
            key=self.keys.get_logits_key(run, split),
        )

    # Scores

    def get_scores_path(self, key: str) -> str:
        """Return the `score` output of the run whose scores key is `key`."""
        run = self.plan.runs[key]
        return self.format_output_path(
            "score",
            task=run.task,
            system=run.system,
            model=_sanitize_model_name(run.model),
            seed=run.seed,
            key=key,
        )

    def get_audit_path(self, task_name: str) -> str:
        """Return the file with the shortcut audit of all runs of `task_name`."""
        return self.format_output_path(
            "audit", task=task_name, key=self.keys.get_audit_key(self.plan.audited_runs[task_name])
        )


def _sanitize_model_name(model_name: str) -> str:
    return re.sub(r"[^\w.]", "-", Path(model_name).name) or "model"
