"""Detection of settings that the user changed but that have no effect on the experiment."""

from collections.abc import Iterator

from cfdebias.bias_model.config import requires_spacy
from cfdebias.core.errors import InputError
from cfdebias.datasets.demo import WEIGHTED_TEMPLATES
from cfdebias.experiment.config import PER_TASK_SETTINGS, WorkflowSettings
from cfdebias.experiment.inputs import find_imported_runs
from cfdebias.models.methods import WEAK_LEARNER

WEAK_LEARNER_SETTINGS = ("weak_encoder", "weak_rows", "weak_learning_rate")
TRAINING_SETTINGS = (
    "encoder",
    "seeds",
    "learning_rate",
    "epochs",
    "batch_size",
    "weight_decay",
    "warmup",
    "max_length",
    "fast_path",
    "checkpoint_minutes",
    "keep_weights",
    "training_revision",
)


def reject_unused_settings(settings: WorkflowSettings, defaults: WorkflowSettings) -> None:
    """Reject overrides that no job would read.

    Args:
        settings: The settings with the user's overrides.
        defaults: The same experiment without overrides.

    Raises:
        InputError: With one line for each unused setting.
    """
    if messages := [
        *_iter_unused_setting_errors(settings, defaults),
        *_iter_unused_entry_errors(settings, defaults),
    ]:
        raise InputError("\n".join(messages))


def _iter_unused_setting_errors(
    settings: WorkflowSettings, defaults: WorkflowSettings
) -> Iterator[str]:
    """Yield a message for each changed setting whose prerequisite is missing."""
    layers = [settings.features, *(system.features for system in settings.systems.values())]
    feature_sets = {feature_set for layer in layers for feature_set in layer.values()}
    tasks = settings.tasks_by_name
    methods = {
        system.method for task_name in tasks for system in settings.get_systems(task_name).values()
    }
    prerequisites = [
        (("bias_dir",), "file" in feature_sets, "features: file"),
        (WEAK_LEARNER_SETTINGS, WEAK_LEARNER in feature_sets, f"features: {WEAK_LEARNER}"),
        (("entities",), any(map(requires_spacy, tasks.values())), "the task fever"),
        (("generated_rows",), bool(tasks.keys() & WEIGHTED_TEMPLATES), "one of the paper's tasks"),
        (TRAINING_SETTINGS, bool(methods) or WEAK_LEARNER in feature_sets, "methods to train"),
    ]
    for setting_names, is_satisfied, prerequisite in prerequisites:
        for name in setting_names:
            if not is_satisfied and getattr(settings, name) not in (getattr(defaults, name), None):
                yield f"The setting {name} has no effect without {prerequisite}. Remove it."
    for name in sorted(settings.losses.keys() - methods):
        yield f"The loss {name} is never used. List it under methods or systems, or remove it."


def _iter_unused_entry_errors(
    settings: WorkflowSettings, defaults: WorkflowSettings
) -> Iterator[str]:
    """Yield a message for each changed mapping entry whose task or model is not run."""
    task_names = ["default", *settings.tasks_by_name]
    imported_runs = find_imported_runs(settings.logits_dir, list(settings.tasks_by_name.values()))
    model_names = [*settings.hub_models, *(run.model for run in imported_runs)]
    checks = [("labels", settings.labels, defaults.labels, model_names, "hub_models or logits_dir")]
    for name in PER_TASK_SETTINGS:
        checks.append((name, getattr(settings, name), getattr(defaults, name), task_names, "tasks"))
    for system_name, system in settings.systems.items():
        for name in ("features", "learning_rate"):
            checks.append(
                (f"systems.{system_name}.{name}", getattr(system, name), {}, task_names, "tasks")
            )
    for name, entries, default_entries, valid_keys, parent_setting in checks:
        for key, value in entries.items():
            if key not in valid_keys and value != default_entries.get(key, ...):
                yield (
                    f"The setting {name} has no effect for {key}, which is not listed under "
                    f"{parent_setting}. Add it there, or remove that entry."
                )
