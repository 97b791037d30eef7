"""The implementation of `cfdebias train`, which trains one model and saves it in a directory."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cfdebias.api.output_directory import lock_work_directory, validate_output_directory
from cfdebias.bias_model.config import get_bias_model_config
from cfdebias.bias_model.model import encode_training_labels, fit_bias_model
from cfdebias.core import plugins, storage
from cfdebias.core.arrays import clipped_log
from cfdebias.core.dataset import TextDataset
from cfdebias.core.errors import InputError, validate_known_name, warn_user
from cfdebias.core.groups import GroupAssignment, assign_groups
from cfdebias.core.metrics import ClassIndices
from cfdebias.core.task_metadata import get_task_metadata
from cfdebias.core.tasks import Task, load_task
from cfdebias.cues.flags import compute_flag_mask, get_group_columns
from cfdebias.cues.groups import (
    compute_group_attributes,
    get_required_columns,
    validate_group_coverage,
)
from cfdebias.debias.queries.shortcut_selection import AUTO, parse_shortcut_specs
from cfdebias.io import ReadOptions, read_labeled_dataset
from cfdebias.models import hub
from cfdebias.models.methods import METHODS, REPAIR, TrainingMethod
from cfdebias.text.duplicates import assign_folds, find_duplicates_in

logger = logging.getLogger("cfdebias.models")

# The filename and the format name of the record in a trained model's directory.
RECORD_SPEC = ("training.json", "training record")
MAX_HELD_OUT_ROWS = 5000


@dataclass(frozen=True)
class TrainOptions:
    """The options of `cfdebias train`, under the same names. Its `--help` describes each."""

    train: str
    validation: str | None
    encoder: str
    output: str
    task: str | None
    method: str
    features: str | None
    shortcuts: str | None
    groups: list[str] | None
    best_epoch_by: str | None
    seed: int
    learning_rate: float | None
    epochs: int
    batch_size: int
    max_length: int
    precision: str


def train_model(options: TrainOptions, read_options: ReadOptions) -> dict[str, Any]:
    """Train one model, and save it in `options.output`.

    The input is validated before torch is imported, so that errors are reported quickly.

    Args:
        options: The files, the training method and the hyperparameters.
        read_options: The columns and the encoding of the training and validation files.

    Returns:
        The training record, with the row counts `train_rows` and `validation_rows` added.

    Raises:
        InputError: If an input or option is invalid, or the output directory cannot be replaced.
    """
    if read_options.choices:
        raise InputError("--choices has no effect on train. Omit it.")
    method = _resolve_method(options)
    output_directory = Path(options.output).resolve()
    validate_output_directory(output_directory, options.encoder, *RECORD_SPEC)
    grouped_splits = method.list_grouped_splits(options.best_epoch_by)
    shortcuts = _parse_shortcuts(options)
    read_options = replace(read_options, extra_columns=tuple(get_group_columns(shortcuts)))
    task, train_dataset, validation_dataset = _read_splits(options, grouped_splits, read_options)
    group_ids = _compute_group_ids(
        task, grouped_splits, {"train": train_dataset, "validation": validation_dataset}
    )
    features = None
    bias_logits = None
    if shortcuts:
        bias_logits = _compute_flag_logits(train_dataset, task, shortcuts)
    elif method.uses_bias:
        features = options.features or "as_released"
        bias_logits = _compute_bias_logits(train_dataset, task, features)
    encoder = hub.locate_model(options.encoder, hub.download_model(options.encoder))

    from cfdebias.models import devices, tokenization
    from cfdebias.models.training import standalone
    from cfdebias.models.training.loop import TrainingConfig
    from cfdebias.models.training.run import TrainingRun
    from cfdebias.models.training.step import TrainingExamples

    devices.tune_process(training=True)
    device = devices.select_device(options.precision)
    tokenizer = tokenization.load_tokenizer(encoder)
    max_length = tokenization.load_max_length(encoder, tokenizer, options.max_length)

    def build_examples(dataset: TextDataset, bias_logits: Any = None) -> TrainingExamples:
        tokens = tokenization.tokenize_texts(tokenizer, dataset.get_texts(), max_length)
        if tokens.truncated_count:
            warn_user(
                f"{dataset.source}: truncated {tokens.truncated_count:,} over-long row(s) to "
                f"{max_length} tokens."
            )
        return TrainingExamples(
            tokens, dataset.encode_labels(task), bias_logits, groups=group_ids.get(dataset)
        )

    config = TrainingConfig(
        learning_rate=options.learning_rate or get_task_metadata(task.name).learning_rate or 2e-5,
        epochs=options.epochs,
        batch_size=options.batch_size,
        seed=options.seed,
    )
    loss = plugins.load_loss(method.loss, {})
    metadata = {
        "task": task.name,
        "encoder": options.encoder,
        "method": options.method,
        "features": features,
        "shortcuts": shortcuts,
        "groups": task.groups,
        "max_length": max_length,
    }
    with lock_work_directory(output_directory, "training") as work_directory:
        weights_directory, record = standalone.train_standalone(
            TrainingRun(
                directory=work_directory,
                key="",
                encoder=encoder,
                classes=task.classes,
                config=config,
                loss=loss,
                max_length=max_length,
            ),
            build_examples(train_dataset, bias_logits),
            build_examples(validation_dataset),
            device,
            method=method,
            metadata=metadata,
        )
        # Training may take hours, during which the directory may have changed.
        validate_output_directory(output_directory, options.encoder, *RECORD_SPEC)
        with storage.write_atomically(output_directory) as temporary_path:
            weights_directory.rename(temporary_path)
    return {**record, "train_rows": len(train_dataset), "validation_rows": len(validation_dataset)}


def _resolve_method(options: TrainOptions) -> TrainingMethod:
    """Look up `options.method`, and reject the options that it does not use."""
    if options.method == REPAIR:
        raise InputError("repair fine-tunes a model that is already trained. Run cfdebias repair.")
    validate_known_name("method", options.method, [name for name in METHODS if name != REPAIR])
    method = METHODS[options.method]
    for option in ("features", "shortcuts"):
        if getattr(options, option) and not method.uses_bias:
            raise InputError(
                f"{options.method} has no bias model, so --{option} has no effect. Omit it, or "
                "choose another --method."
            )
    if options.best_epoch_by and method.adjustment_path:
        raise InputError("dfr starts from the unchanged baseline model. Omit --best-epoch-by.")
    return method


def _parse_shortcuts(options: TrainOptions) -> list[str]:
    shortcuts = parse_shortcut_specs(options.shortcuts) or []
    if shortcuts and options.features:
        raise InputError("--shortcuts and --features each define a bias model. Pass only one.")
    if shortcuts == [AUTO]:
        raise InputError(
            f"Name the shortcuts instead of auto. `cfdebias audit {options.train}` finds them."
        )
    return shortcuts


def _read_splits(
    options: TrainOptions, grouped_splits: list[str], read_options: ReadOptions
) -> tuple[Task, TextDataset, TextDataset]:
    """Return the task, the training rows and the validation rows.

    The returned task has no groups if `grouped_splits` is empty.
    """
    named_task = load_task(options.task) if options.task else None
    group_names = tuple(options.groups or (named_task.groups if named_task else ()))
    if not grouped_splits:
        if options.groups:
            raise InputError(
                f"{options.method} uses no groups, so --groups has no effect. Omit it, or add "
                "--best-epoch-by worst_group."
            )
        group_names = ()
    elif not group_names:
        raise InputError(f"{options.method} needs groups. Name a column or a flag with --groups.")
    group_columns = get_required_columns(group_names)
    train_columns = read_options.extra_columns
    if "train" in grouped_splits or not options.validation:
        train_columns += group_columns
    task, train_dataset = read_labeled_dataset(
        options.train, named_task, replace(read_options, extra_columns=train_columns)
    )
    if options.validation:
        _, validation_dataset = read_labeled_dataset(
            options.validation, task, replace(read_options, extra_columns=group_columns)
        )
        validation_dataset = _drop_leaked_rows(validation_dataset, train_dataset)
    else:
        train_dataset, validation_dataset = _split_train_validation(
            train_dataset, train_dataset.encode_labels(task)
        )
    encode_training_labels(train_dataset, task)  # only to validate the labels
    if (validation_dataset.encode_labels(task) >= len(task.classes)).any():
        raise InputError(
            f"{validation_dataset.source} has {task.rest_class!r} rows, as a challenge set does. "
            f"Pass in-distribution rows to --validation, labeled {', '.join(task.classes)}."
        )
    return replace(task, groups=group_names), train_dataset, validation_dataset


def _drop_leaked_rows(validation_dataset: TextDataset, train_dataset: TextDataset) -> TextDataset:
    """Drop the validation rows that are also in `train_dataset`, which reward memorization."""
    if len(validation_dataset.fields) != len(train_dataset.fields):
        raise InputError(
            f"{train_dataset.source} has {len(train_dataset.fields)} text(s) per row, but "
            f"{validation_dataset.source} has {len(validation_dataset.fields)}. Name the columns "
            "with --text, or with --first and --second."
        )
    leaked_mask = find_duplicates_in(validation_dataset.get_texts(), train_dataset.get_texts())
    if leaked_mask.all():
        raise InputError(
            f"Every row of {validation_dataset.source} is also in {train_dataset.source}. Pass "
            "other rows, or omit --validation to hold out a part of the training rows."
        )
    if leaked_mask.any():
        warn_user(
            f"{validation_dataset.source}: dropped {leaked_mask.sum():,} row(s) that are also in "
            f"{train_dataset.source}."
        )
    return validation_dataset.select_rows(np.flatnonzero(~leaked_mask))


def _split_train_validation(
    dataset: TextDataset, gold: ClassIndices
) -> tuple[TextDataset, TextDataset]:
    """Split `dataset` into training rows, and a tenth or about 5,000 rows for validation."""
    fold_count = max(10, len(dataset) // MAX_HELD_OUT_ROWS)
    held_out_mask = assign_folds(dataset.get_texts(), fold_count) == 0
    if held_out_mask.all():
        raise InputError(f"All rows of {dataset.source} have the same text. Check --text.")
    # A rare class that would have no training rows is not held out.
    held_out_mask &= np.isin(gold, gold[~held_out_mask])
    if not held_out_mask.any():
        raise InputError(f"{dataset.source} has too few rows to hold any out. Pass --validation.")
    logger.info("Holding out %s rows for validation.", f"{held_out_mask.sum():,}")
    return (
        dataset.select_rows(np.flatnonzero(~held_out_mask)),
        dataset.select_rows(np.flatnonzero(held_out_mask)),
    )


def _compute_group_ids(
    task: Task, grouped_splits: list[str], datasets: dict[str, TextDataset]
) -> dict[TextDataset, Any]:
    """Map the dataset of each split in `grouped_splits` to the group id of each of its rows."""

    def assign_split_groups(split: str) -> GroupAssignment:
        attributes = compute_group_attributes(datasets[split], task.groups)
        return assign_groups(attributes, datasets[split].encode_labels(task), task)

    assignments = {split: assign_split_groups(split) for split in grouped_splits}
    if "train" in assignments:
        validate_group_coverage(
            assignments["train"], assign_split_groups("validation"), datasets["validation"].source
        )
    return {datasets[split]: assignment.ids for split, assignment in assignments.items()}


def _compute_bias_logits(dataset: TextDataset, task: Task, features: str) -> Any:
    """Fit the bias model named `features` on `dataset`, and return its logits for `dataset`."""
    bias_model = fit_bias_model(dataset, task, get_bias_model_config(task, features))
    accuracy = bias_model.metadata["train_accuracy"]
    logger.info("The bias model's accuracy on the training rows is %.1f%%.", accuracy)
    return bias_model.compute_logits(dataset.pair_frame)


def _compute_flag_logits(dataset: TextDataset, task: Task, shortcuts: list[str]) -> Any:
    """Return the logits of a bias model whose only features are the flags in `shortcuts`."""
    from sklearn.linear_model import LogisticRegression

    group_values = dataset.get_extra_columns(get_group_columns(shortcuts))
    flag_mask = compute_flag_mask(shortcuts, dataset.first, dataset.second, group_values)
    for shortcut, row_mask in zip(shortcuts, flag_mask.T, strict=True):
        if not row_mask.any():
            raise InputError(
                f"No row of {dataset.source} has the shortcut {shortcut}. Check its spelling."
            )
    # The classes are balanced, or the main model would also be debiased against the class prior.
    # Regularization is negligible, because the rows of a flag that perfectly predicts the label
    # must give no gradient at all: Adam would scale a small gradient up, and the main model would
    # still learn the flag's word.
    bias_model = LogisticRegression(C=1e8, tol=1e-12, class_weight="balanced", max_iter=1000)
    bias_model.fit(flag_mask, dataset.encode_labels(task))
    return clipped_log(bias_model.predict_proba(flag_mask))
