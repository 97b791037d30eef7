"""Text that the report's tables share: descriptions of the experiment's setup, and headers."""

from collections.abc import Collection, Iterable, Sequence

from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.datasets.sources import DATASET_SOURCES
from cfdebias.experiment.config_entries import get_task_setting
from cfdebias.experiment.provenance import SplitRecord
from cfdebias.experiment.report.results import ExperimentResults, ScoredSystem

GENERATED_DATA_WARNING = "The data is generated from templates; these are not the paper's results."
# Encoders of built-in experiments that were already fine-tuned on the same task, with that data.
ENCODER_TRAINING_DATA = {"cross-encoder/nli-MiniLM2-L6-H768": "SNLI and all of MNLI"}
INTERVALS_NOTE = (
    "Brackets hold a 95% interval: a t margin over seeds and a margin over examples, added in "
    "quadrature. A case holds if its whole interval is on the claim's side, and fails if all of it "
    "is on the other. A case is inconclusive if its models are at chance: no better than guessing."
)


def build_ungrouped_columns(*headers: str) -> list[tuple[str, str]]:
    """Convert `headers` to `ReportTable` columns that have no group heading."""
    return [("", header) for header in headers]


def _format_split_size(
    results: ExperimentResults, task: str, split: str, record: SplitRecord
) -> str:
    """Format the row count of `split`, and any way in which it differs from the paper's data."""
    max_train_rows = get_task_setting(task, results.settings.train_rows)
    text = f"{results.format_split_title(task, split)} {record.rows:,}"
    if is_sampled := results.is_sampled(task, split):
        text += " sampled"
    is_custom_split = (
        results.is_extra_challenge_set(task, split) and (task, split) not in DATASET_SOURCES
    )
    if record.source == "generated" or task not in BUILT_IN_TASKS or is_custom_split:
        return text
    if record.substitute:
        return f"{text} (from {record.source}, a substitute for the paper's file)"
    if not record.complete and record.rows == record.pool_rows:
        return f"{text} (a local subset or stand-in)"
    if not record.complete and (split == "train" or is_sampled):
        return f"{text} (from a local subset or stand-in of {record.pool_rows:,} rows)"
    return f"{text} (a subset)" if split == "train" and record.rows == max_train_rows else text


def _join_truncated(items: Sequence[str], separator: str, max_items: int | None) -> str:
    """Join `items`, replacing those after `max_items` by their count if there are two or more."""
    if max_items is not None and len(items) > max_items + 1:
        items = [*items[:max_items], f"and {len(items) - max_items} more"]
    return separator.join(items)


def format_dataset_sizes(
    results: ExperimentResults, tasks: Iterable[str], max_items: int | None = None
) -> str:
    """Format the row count of each split.

    Args:
        results: The experiment's scores and provenance.
        tasks: Names of the tasks to include.
        max_items: Length to which the lists of tasks and splits are truncated. None keeps all.

    Returns:
        Text such as "MNLI: train 20,000, dev-m 9,815".
    """
    task_sizes = []
    for task in tasks:
        split_sizes = [
            _format_split_size(results, task, split, record)
            for split, record in results.provenance.data[task].items()
        ]
        task_sizes.append(
            f"{results.format_task_title(task)}: {_join_truncated(split_sizes, ', ', max_items)}"
        )
    return _join_truncated(task_sizes, "; ", max_items)


def collect_notes(results: ExperimentResults) -> list[str]:
    """Collect the notes on `results` that every caption includes, from the user and workflow."""
    encoders = dict.fromkeys(system.model for system in results.systems if system.is_trained)
    encoder_notes = [
        f"{name} had already been trained on {ENCODER_TRAINING_DATA[name]}; only its head is new."
        for name in encoders
        if name in ENCODER_TRAINING_DATA
    ]
    return [*encoder_notes, *filter(None, (results.settings.data_note, *results.provenance.notes))]


def get_generated_data_warning(results: ExperimentResults, tasks: Iterable[str]) -> str:
    """Return a warning if a split of `tasks` in `results` is generated, or else an empty string."""
    uses_generated_data = any(
        results.is_generated(task, split)
        for task in tasks
        for split in results.provenance.data[task]
    )
    return GENERATED_DATA_WARNING if uses_generated_data else ""


def describe_data(results: ExperimentResults, tasks: Collection[str]) -> str:
    """Describe the data of `tasks` in `results`: whether it is generated, its size and notes."""
    sentences = (
        get_generated_data_warning(results, tasks),
        f"Rows: {format_dataset_sizes(results, tasks)}.",
        *collect_notes(results),
    )
    return " ".join(filter(None, sentences))


def _format_seed_count(results: ExperimentResults, system: ScoredSystem) -> str:
    seed_count = results.count_seeds(system)
    return "1 seed" if seed_count == 1 else f"{seed_count} seeds"


def _describe_system(results: ExperimentResults, system: ScoredSystem) -> str:
    """Describe a `system` of the `systems` setting, as in "focal_1 is focal with gamma 1"."""
    config = results.settings.systems[system.method]
    overrides = config.params | config.model_dump(
        exclude={"method", "params"}, exclude_defaults=True
    )
    if config.ignore:
        overrides["ignore"] = " and ".join(config.ignore)
    details = []
    for name, override in overrides.items():
        is_per_task = isinstance(override, dict) and name not in config.params
        for task, value in override.items() if is_per_task else [("default", override)]:
            details.append(f"{name} {value}" if task == "default" else f"{name} {value} on {task}")
    if system.model != results.settings.encoder:
        details.append(_format_seed_count(results, system))
    suffix = f" with {', '.join(details)}" if details else ""
    return f"{system.method} is {config.method}{suffix}"


def describe_models(
    results: ExperimentResults, systems: Sequence[ScoredSystem], max_items: int | None = None
) -> str:
    """Describe the default encoder, and each custom, imported or existing system.

    Args:
        results: The experiment's scores and settings.
        systems: Systems to describe.
        max_items: Length to which the list is truncated. None keeps all.

    Returns:
        The descriptions, separated by semicolons.
    """
    default_encoder_systems = [
        system
        for system in systems
        if system.is_trained and system.model == results.settings.encoder
    ]
    descriptions = [
        f"encoder {system.model}, {_format_seed_count(results, system)}"
        for system in default_encoder_systems[:1]
    ]
    for system in systems:
        if system.method in results.settings.systems:
            descriptions.append(_describe_system(results, system))
        elif system.method == "imported":
            descriptions.append(
                f"{system.model}, imported logits, {_format_seed_count(results, system)}"
            )
        elif system.method == "existing":
            descriptions.append(f"{system.model}, one existing model")
    return _join_truncated(descriptions, "; ", max_items)


def describe_training(results: ExperimentResults) -> str:
    """Describe the default hyperparameters of `results`. The text is empty without training."""
    settings = results.settings
    if not any(system.is_trained for system in results.systems):
        return ""
    learning_rates = dict.fromkeys(
        f"{get_task_setting(task, settings.learning_rate):g}" for task in results.tasks
    )
    epochs = "1 epoch" if settings.epochs == 1 else f"{settings.epochs} epochs"
    text = f"{epochs} at a rate of {' or '.join(learning_rates)}"
    batch_sizes = {
        results.format_task_title(task): get_task_setting(task, settings.batch_size)
        for task in results.tasks
    }
    if len(set(batch_sizes.values())) > 1:
        text += ", in batches of " + ", ".join(
            f"{batch_size} ({task_title})" for task_title, batch_size in batch_sizes.items()
        )
    return text


def describe_inference(results: ExperimentResults, tasks: Iterable[str]) -> str:
    """State the bias model and sharpness rule that TIE and TE use on `tasks` in `results`."""
    features = "/".join(dict.fromkeys(map(results.get_feature_set, tasks)))
    return f"TIE and TE use the {features} bias model, with c by {results.settings.sharpness}."


def describe_intervals(results: ExperimentResults) -> str:
    """Explain the confidence intervals, and any limitation that they have for `results`."""
    text = INTERVALS_NOTE
    single_seed_systems = [system for system in results.systems if results.count_seeds(system) == 1]
    if single_seed_systems:
        text += " A model with one seed has an interval over examples alone"
        if any(system.is_trained for system in single_seed_systems):
            text += ", which cannot judge a training method"
        text += "."
    if results.folds is None:
        text += (
            " These score files do not pair the rows, so the margin over examples is wider than it "
            "need be."
        )
    return text


def describe_setup(
    results: ExperimentResults,
    systems: Sequence[ScoredSystem] | None = None,
    tasks: Collection[str] | None = None,
) -> str:
    """Describe the data, models and inference settings behind a table or figure.

    Args:
        results: The experiment's scores and settings.
        systems: Systems to describe. None means all.
        tasks: Names of the tasks to describe. None means all.

    Returns:
        Sentences for a caption.
    """
    if tasks is None:
        tasks = results.tasks
    text = describe_data(results, tasks)
    if models := describe_models(results, results.systems if systems is None else systems):
        text += f" Models: {models}."
    return f"{text} {describe_inference(results, tasks)}"
