"""The runs of an experiment: one for each task, system and seed, and for each existing model."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from cfdebias.core.errors import InputError
from cfdebias.core.tasks import Task
from cfdebias.experiment.config import WorkflowSettings
from cfdebias.experiment.config_entries import SystemConfig, get_task_setting
from cfdebias.experiment.inputs import find_imported_runs, get_public_name
from cfdebias.models.methods import ACCURACY, EXISTING, IMPORTED, REPAIR, WEAK_LEARNER


@dataclass(frozen=True)
class TrainingJobSpec:
    """The resolved settings that determine one trained model's weights.

    Fields that are not listed have the meaning of the setting with the same name.

    Attributes:
        task: Task name.
        params: The method's parameters as JSON, so that the spec is hashable.
        features: The bias model's feature set.
        teacher_epochs: The teacher's number of epochs. None means `epochs`.
    """

    task: str
    seed: int
    method: str
    params: str
    encoder: str
    features: str
    learning_rate: float
    epochs: int
    batch_size: int
    weight_decay: float
    warmup: float
    max_length: int
    best_epoch_by: str = ACCURACY
    teacher_epochs: int | None = None

    @property
    def hyperparameters(self) -> dict[str, float]:
        """The optimizer settings. Training keys hash their names."""
        return {
            "learning_rate": self.learning_rate,
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "weight_decay": self.weight_decay,
            "warmup": self.warmup,
        }

    @property
    def baseline(self) -> "TrainingJobSpec":
        """The baseline with the same seed and hyperparameters."""
        return replace(self, method="baseline", params="{}", teacher_epochs=None)

    @property
    def teacher(self) -> "TrainingJobSpec":
        """The baseline whose logits a method with a teacher reads."""
        return replace(
            self.baseline, epochs=self.teacher_epochs or self.epochs, best_epoch_by=ACCURACY
        )


@dataclass(frozen=True)
class ExperimentRun:
    """One seed of one row of the result tables.

    Attributes:
        task: Task name.
        system: System name, `existing` or `imported`.
        model: The encoder, or the name of the existing or imported model.
        seed: The training seed, or 0 for an existing model.
        features: The bias model's feature set.
        splits: The splits to score.
        training_spec: The training job, or None for an existing or imported model.
        imported_files: An imported run's logits file for each split.
        ignore: The features that are edited out of each row at inference.
    """

    task: str
    system: str
    model: str
    seed: int
    features: str
    splits: tuple[str, ...]
    training_spec: TrainingJobSpec | None = None
    imported_files: dict[str, Path] = field(default_factory=dict, compare=False)
    ignore: tuple[str, ...] = ()


def build_training_spec(
    settings: WorkflowSettings, task_name: str, system: SystemConfig, seed: int
) -> TrainingJobSpec:
    """Apply the overrides of `system` to `settings`, for one `task_name` and `seed`."""
    method = settings.get_method(system.method)
    params = settings.get_params(system)
    if system.method == REPAIR:
        params["ignore"] = system.ignore
    return TrainingJobSpec(
        task=task_name,
        seed=seed,
        method=system.method,
        params=json.dumps(params, sort_keys=True),
        features=get_task_setting(task_name, system.features, settings.features),
        learning_rate=get_task_setting(task_name, system.learning_rate, settings.learning_rate),
        batch_size=system.batch_size or get_task_setting(task_name, settings.batch_size),
        best_epoch_by=system.best_epoch_by or method.best_epoch_by,
        teacher_epochs=system.teacher_epochs or method.teacher_epochs,
        encoder=settings.encoder if system.encoder is None else system.encoder,
        epochs=system.epochs or settings.epochs,
        weight_decay=settings.weight_decay if system.weight_decay is None else system.weight_decay,
        warmup=settings.warmup if system.warmup is None else system.warmup,
        max_length=system.max_length or settings.max_length,
    )


def build_weak_learner_spec(settings: WorkflowSettings, task_name: str) -> TrainingJobSpec:
    """Return the weak learner of `task_name` under `settings`, which all systems share."""
    spec = build_training_spec(settings, task_name, SystemConfig(method=WEAK_LEARNER), seed=0)
    return replace(spec, encoder=settings.weak_encoder, learning_rate=settings.weak_learning_rate)


def get_grouped_splits(settings: WorkflowSettings, spec: TrainingJobSpec) -> list[str]:
    """Return the splits whose groups the training job `spec` reads under `settings`."""
    return settings.get_method(spec.method).list_grouped_splits(
        spec.best_epoch_by, settings.tasks_by_name[spec.task].validation
    )


def _build_trained_run(
    settings: WorkflowSettings, task: Task, system_name: str, system: SystemConfig, seed: int
) -> ExperimentRun:
    spec = build_training_spec(settings, task.name, system, seed)
    if get_grouped_splits(settings, spec) and not task.groups:
        raise InputError(
            f"{system_name} needs groups, and {task.name} has none. List them under groups in a "
            "task file, or exclude that task with the setting tasks or mnli_only."
        )
    return ExperimentRun(
        task=task.name,
        system=system_name,
        model=spec.encoder,
        seed=seed,
        features=spec.features,
        splits=task.scored_splits,
        training_spec=spec,
        ignore=() if system.method == REPAIR else tuple(system.ignore),
    )


def build_runs(settings: WorkflowSettings) -> list[ExperimentRun]:
    """List the runs of an experiment.

    Args:
        settings: The experiment's settings.

    Returns:
        For each task: the trained runs, the imported runs, and the existing models.

    Raises:
        InputError: If there is no run, a system needs groups that its task lacks, or two existing
            models have the same name.
    """
    tasks = settings.tasks_by_name
    imported_runs = find_imported_runs(settings.logits_dir, list(tasks.values()))
    runs = []
    for task_name, task in tasks.items():
        feature_set = get_task_setting(task_name, settings.features)
        runs += [
            _build_trained_run(settings, task, system_name, system, seed)
            for system_name, system in settings.get_systems(task_name).items()
            for seed in sorted(settings.seeds)
        ]
        runs += [
            ExperimentRun(
                task=task_name,
                system=IMPORTED,
                model=run.model,
                seed=run.seed,
                features=feature_set,
                splits=tuple(run.files),
                imported_files=run.files,
            )
            for run in imported_runs
            if run.task == task_name
        ]
        if task_name == "mnli" or "mnli" not in tasks:
            runs += [
                ExperimentRun(
                    task=task_name,
                    system=EXISTING,
                    model=model_name,
                    seed=0,
                    features=feature_set,
                    splits=task.scored_splits,
                )
                for model_name in settings.hub_models
            ]
    if not runs:
        raise InputError(
            "These settings leave nothing to run. Set methods, systems, hub_models or logits_dir."
        )
    if len(set(map(get_public_name, settings.hub_models))) < len(settings.hub_models):
        raise InputError("Two directories under hub_models have the same name. Rename one.")
    return runs
