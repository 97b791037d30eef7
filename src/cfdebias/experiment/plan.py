"""The runs, training jobs and models of an experiment, indexed by their content keys.

Each output's name ends in its key (see `keys.py`), so a job finds its parameters by looking up
the wildcard `key`.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Protocol, TypeVar

from cfdebias.bias_model.config import FEATURE_SETS
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.experiment.hashing.checksums import RERUN_SUGGESTION
from cfdebias.experiment.keys import WorkflowKeys
from cfdebias.experiment.runs import (
    ExperimentRun,
    TrainingJobSpec,
    build_runs,
    build_weak_learner_spec,
    get_grouped_splits,
)
from cfdebias.models.methods import EXISTING, WEAK_LEARNER

ValueT = TypeVar("ValueT")


class Wildcards(Protocol):
    """The Snakemake wildcards of one job. Only those in the job's output pattern are set."""

    task: str
    split: str
    key: str


class ExperimentPlan:
    """Everything that an experiment's settings require to be computed.

    Args:
        keys: The content keys, which also hold the settings.

    Attributes:
        runs: Each run to score, by its scores key.
        tasks: Each task that has a run, by name.
        training_specs: Each training job, by its training key. Systems that train identical
            weights have the same key, and therefore share one job.
        system_names: The system whose directory holds each training job, by training key.
        audited_runs: The runs with logits on the in-distribution test split, by task name.
        hub_runs: The runs of existing models.
        models: The name of each encoder and existing model, by its model key.
        bias_models: The task name and feature set of each bias model to fit, by
            `<task>/<feature set>`.
    """

    def __init__(self, keys: WorkflowKeys) -> None:
        self.keys = keys
        self.settings = keys.settings
        self.runs = {keys.get_scores_key(run): run for run in build_runs(self.settings)}
        runs = self.runs.values()
        self.tasks = {run.task: keys.tasks[run.task] for run in runs}

        self.training_specs: dict[str, TrainingJobSpec] = {}
        self.system_names: dict[str, str] = {}
        for system_name, spec in self._iter_training_specs():
            key = keys.get_training_key(spec)
            self.training_specs.setdefault(key, spec)
            self.system_names.setdefault(key, system_name)

        self.audited_runs: dict[str, list[ExperimentRun]] = {}
        for run in runs:
            if self.tasks[run.task].test in run.splits:
                self.audited_runs.setdefault(run.task, []).append(run)
        self.hub_runs = [run for run in runs if run.system == EXISTING]
        model_names = [
            *(spec.encoder for spec in self.training_specs.values()),
            *(run.model for run in self.hub_runs),
        ]
        self.models = {keys.get_model_key(name): name for name in model_names}
        self.bias_models = {
            f"{run.task}/{feature_set}": (run.task, feature_set)
            for run in runs
            for feature_set in (run.features, "extended")
            if feature_set in FEATURE_SETS
        }
        self._get_tokens_index = cache(self._build_tokens_index)
        self._get_logits_index = cache(self._build_logits_index)
        self._get_ignore_run_index = cache(self._build_ignore_run_index)

    def _iter_training_specs(self) -> Iterator[tuple[str, TrainingJobSpec]]:
        """Yield (system name, spec) for the scored runs, then for the models they depend on."""
        named_specs = [
            (run.training_spec.method if run.ignore else run.system, run.training_spec)
            for run in self.runs.values()
            if run.training_spec
        ]
        yield from named_specs
        for _, spec in named_specs:
            method = self.settings.get_method(spec.method)
            if method.adjustment_path:
                yield "baseline", spec.baseline
            elif method.uses_teacher:
                yield "baseline", spec.teacher
        for run in self.runs.values():
            if run.features == WEAK_LEARNER:
                yield WEAK_LEARNER, build_weak_learner_spec(self.settings, run.task)

    def _list_task_specs(self, task_name: str) -> list[TrainingJobSpec]:
        return [spec for spec in self.training_specs.values() if spec.task == task_name]

    def get_splits(self, task_name: str) -> list[str]:
        """Return `train` and the scored splits of `task_name`."""
        return ["train", *self.tasks[task_name].scored_splits]

    def get_grouped_splits(self, task_name: str) -> tuple[list[str], list[str]]:
        """Select the splits for which the `groups` step computes group attributes.

        A built-in task's training split is large, so it is skipped unless a method needs groups.

        Args:
            task_name: Name of a task that defines groups.

        Returns:
            The splits to process, and those among them that must have the group columns.
        """
        task = self.tasks[task_name]
        used_splits = {
            split
            for spec in self._list_task_specs(task_name)
            for split in get_grouped_splits(self.settings, spec)
        }
        splits = (
            self.get_splits(task_name)
            if used_splits or task_name not in BUILT_IN_TASKS
            else list(task.scored_splits)
        )
        return splits, sorted({task.validation, task.test, *used_splits})

    def get_logits_filenames(self, spec: TrainingJobSpec) -> dict[str, str]:
        """Return the names of the files that `spec` writes in `logits/`, by split.

        Baselines and weak learners also predict the training split, because any of them may later
        serve as a teacher or a bias model.
        """
        splits = (
            self.get_splits(spec.task)
            if spec.method in ("baseline", WEAK_LEARNER)
            else self.tasks[spec.task].scored_splits
        )
        return {
            split: f"{split}-{self.keys.get_trained_logits_key(spec, split)}.csv.gz"
            for split in splits
        }

    # Lookups by a job's wildcards

    def get_task_source(self, wildcards: Wildcards) -> str:
        """Return the built-in name or task file of the task in `wildcards`."""
        return self.settings.get_task_source(wildcards.task)

    def get_training_spec(self, wildcards: Wildcards) -> TrainingJobSpec:
        """Return the spec of the `train` job with `wildcards`."""
        return _look_up_key(self.training_specs, wildcards.key)

    def get_run(self, wildcards: Wildcards) -> ExperimentRun:
        """Return the run of the `score` job with `wildcards`."""
        return _look_up_key(self.runs, wildcards.key)

    def get_model_name(self, wildcards: Wildcards) -> str:
        """Return the model of the `fetch_model` job with `wildcards`."""
        return _look_up_key(self.models, wildcards.key)

    def get_feature_set(
        self, wildcards: Wildcards, get_key: Callable[..., str], *key_args: str
    ) -> str:
        """Recover the feature set of a `features`, `bias_model` or `bias_logits` job.

        Args:
            wildcards: The job's wildcards.
            get_key: The rule's key function, called as `get_key(task, feature_set, *key_args)`.
            *key_args: Further arguments of `get_key`.

        Returns:
            The first feature set whose key is `wildcards.key`.
        """
        index = {get_key(wildcards.task, name, *key_args): name for name in reversed(FEATURE_SETS)}
        return _look_up_key(index, wildcards.key)

    def get_spec_for_tokens(self, wildcards: Wildcards) -> TrainingJobSpec:
        """Return one training job that reads the output of the `tokenise` job with `wildcards`."""
        return _look_up_key(self._get_tokens_index(wildcards.task, wildcards.split), wildcards.key)

    def get_prediction_model(self, wildcards: Wildcards) -> TrainingJobSpec | str:
        """Return the training spec or existing model name of the `predict` job with `wildcards`."""
        return _look_up_key(self._get_logits_index(wildcards.task, wildcards.split), wildcards.key)

    def find_ignore_run(self, wildcards: Wildcards) -> ExperimentRun | None:
        """Return the run of the `predict` job with `wildcards` if it has `ignore`, else None."""
        return self._get_ignore_run_index(wildcards.task, wildcards.split).get(wildcards.key)

    def _build_ignore_run_index(self, task_name: str, split: str) -> dict[str, ExperimentRun]:
        return {
            self.keys.get_logits_key(run, split): run
            for run in self.runs.values()
            if run.ignore and run.task == task_name
        }

    def _build_tokens_index(self, task_name: str, split: str) -> dict[str, TrainingJobSpec]:
        return {
            self.keys.get_tokens_key(spec, split): spec for spec in self._list_task_specs(task_name)
        }

    def _build_logits_index(self, task_name: str, split: str) -> dict[str, TrainingJobSpec | str]:
        return {
            **{
                self.keys.get_trained_logits_key(spec, split): spec
                for spec in self._list_task_specs(task_name)
            },
            **{
                key: run.training_spec
                for key, run in self._get_ignore_run_index(task_name, split).items()
                if run.training_spec
            },
            **{
                self.keys.get_logits_key(run, split): run.model
                for run in self.hub_runs
                if run.task == task_name
            },
        }


def _look_up_key(index: Mapping[str, ValueT], key: str) -> ValueT:
    """Return `index[key]`, or exit with an explanation.

    A cluster job recomputes all keys, so its key is missing if a source was edited in between.
    """
    if key not in index:
        sys.exit(
            "Error: A file, a module or the settings changed while the workflow was running, so "
            f"no output has the key {key} anymore. {RERUN_SUGGESTION}"
        )
    return index[key]
