"""The step `train`: fine-tunes one model, and writes its weights and logits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Json

from cfdebias.core.dataset import TextDataset
from cfdebias.core.errors import InputError
from cfdebias.core.groups import assign_groups
from cfdebias.core.plugins import load_loss
from cfdebias.core.tasks import Task, load_task
from cfdebias.datasets.splits import compute_stratified_order, read_prepared_split
from cfdebias.experiment.records import (
    TrainingRecord,
    locate_model_directory,
    locate_saved_weights,
    read_groups,
    resolve_logits_path,
)
from cfdebias.io import build_logits_frame, read_all_class_logits, write_csv
from cfdebias.models.devices import select_device, tune_process
from cfdebias.models.methods import TrainingMethod
from cfdebias.models.tokenization import TokenizedTexts
from cfdebias.models.training.loop import TrainingConfig
from cfdebias.models.training.run import LogitsExport, TrainingRun, apply_method, run_training
from cfdebias.models.training.step import TrainingExamples


def train(
    *,
    task_source: str,
    seed: int,
    key: str,
    encoder: str,
    model_record: Path,
    splits: list[str],
    dataset_paths: list[Path],
    tokens_paths: list[Path],
    logits_filenames: list[str],
    loss: str,
    params: Json[dict[str, Any]],
    learning_rate: float,
    epochs: int,
    batch_size: int,
    weight_decay: float,
    warmup: float,
    max_length: int,
    output: Path,
    bias_logits: Path | None = None,
    teacher_logits: Path | None = None,
    sampler: str | None = None,
    adjustment: str | None = None,
    baseline_record: Path | None = None,
    groups_path: Path | None = None,
    grouped_splits: tuple[str, ...] = (),
    skip_rows: int | None = None,
    only_rows: int | None = None,
    precision: str = "auto",
    allow_cpu: bool = True,
    fast_path: bool = True,
    keep_weights: bool = True,
    checkpoint_minutes: float = 10,
) -> None:
    """Train one model in the directory of `output`, resuming from any checkpoint there.

    Args:
        task_source: A built-in task's name or a task file.
        seed: The random seed.
        key: The training key. A checkpoint that was saved under another key is ignored.
        encoder: The encoder's Hub ID or directory.
        model_record: The `fetch_model` output for `encoder`.
        splits: All splits of the task.
        dataset_paths: The dataset of each of `splits`.
        tokens_paths: The token IDs of each of `splits`.
        logits_filenames: The files to write in `logits/`, each named `<split>-<key>.csv.gz`.
        loss: Import path of the loss.
        params: Keyword arguments for `loss`, `sampler` or `adjustment`, whichever
            `TrainingMethod.params_target_path` selects.
        learning_rate: The peak learning rate.
        epochs: Number of epochs.
        batch_size: Number of rows in a batch.
        weight_decay: The optimizer's weight decay.
        warmup: The fraction of steps over which the learning rate rises.
        max_length: The maximum number of tokens in a row.
        output: The `training.json` to write.
        bias_logits: The bias model's logits on the training split, or its `training.json`.
        teacher_logits: The teacher's logits on the training split, or its `training.json`.
        sampler: Import path of the function that computes sample weights.
        adjustment: Import path of the function that adjusts a baseline instead of training.
        baseline_record: The `training.json` of the baseline to adjust.
        groups_path: The output of the step `groups`.
        grouped_splits: The splits whose groups are read from `groups_path`.
        skip_rows: Exclude this many training rows, on which the weak learner was trained.
        only_rows: Train the weak learner on only this many rows.
        precision: `auto`, `fp32` or `bf16`.
        allow_cpu: Whether to train without a usable GPU.
        fast_path: Whether to use the optimized encoder implementation.
        keep_weights: Whether to keep the weights once the logits are written.
        checkpoint_minutes: The time between checkpoints.

    Raises:
        InputError: If no training row remains, or a label does not identify a single class.
    """
    task = load_task(task_source)
    method = TrainingMethod(
        title="",
        loss=loss,
        uses_teacher=bool(teacher_logits),
        sampler_path=sampler,
        adjustment_path=adjustment,
    )

    def build_examples(split: str, dataset: TextDataset, indices: Any) -> TrainingExamples:
        gold_labels = _get_gold_labels(dataset, task)[indices]
        group_ids = None
        if split in grouped_splits:
            attributes = {
                name: np.array(values)[indices]
                for name, values in read_groups(groups_path, split).items()
            }
            group_ids = assign_groups(attributes, gold_labels, task).ids
        return TrainingExamples(tokens[split].select_rows(indices), gold_labels, groups=group_ids)

    loss_function = load_loss(loss, params if loss == method.params_target_path else {})
    tune_process(training=True)
    device = select_device(precision, allow_cpu=allow_cpu)
    paths_by_split = dict(zip(splits, dataset_paths, strict=True))
    tokens = dict(zip(splits, map(TokenizedTexts.load, tokens_paths), strict=True))

    train_dataset = read_prepared_split(paths_by_split["train"])
    # The weak learner trains on the first rows in this order, and a model that uses it as its bias
    # model trains on the others.
    row_order = compute_stratified_order(train_dataset.pair_frame["label"].tolist())
    train_indices = np.sort(row_order[skip_rows:only_rows])
    if not len(train_indices):
        raise InputError(
            f"The weak learner uses all rows of {train_dataset.source}. Lower weak_rows."
        )

    def read_training_logits(path: Path | None) -> Any:
        if not path:
            return None
        logits = read_all_class_logits(resolve_logits_path(path, "train"), train_dataset, task)
        return logits[train_indices]

    examples = replace(
        build_examples("train", train_dataset, train_indices),
        bias_logits=read_training_logits(bias_logits),
        teacher_logits=read_training_logits(teacher_logits),
    )
    validation_dataset = read_prepared_split(paths_by_split[task.validation])
    validation_examples = build_examples(
        task.validation, validation_dataset, np.arange(len(validation_dataset))
    )

    exports = []
    for filename in logits_filenames:
        split = filename.rpartition("-")[0]
        path = output.parent / "logits" / filename
        write_logits = partial(_write_logits, path, paths_by_split[split], task.classes)
        exports.append(LogitsExport(path, tokens[split], write_logits))
    run = TrainingRun(
        directory=output.parent,
        key=key,
        encoder=locate_model_directory(model_record, encoder),
        classes=task.classes,
        config=TrainingConfig(
            learning_rate=learning_rate,
            epochs=epochs,
            batch_size=batch_size,
            weight_decay=weight_decay,
            warmup=warmup,
            seed=seed,
        ),
        loss=loss_function,
        max_length=max_length,
        fast_path=fast_path,
        checkpoint_minutes=checkpoint_minutes,
        keep_weights=keep_weights,
    )
    baseline_weights = None
    if adjustment and baseline_record:
        system_name = output.parent.parent.name
        baseline_weights = locate_saved_weights(baseline_record, system_name)
        run = replace(run, texts=train_dataset.get_texts())
    run, examples = apply_method(method, run, examples, baseline_weights, params)
    history = run_training(run, examples, validation_examples, device, exports)
    TrainingRecord(**history, logits=logits_filenames).write(output)


def _get_gold_labels(dataset: TextDataset, task: Task) -> Any:
    """Return the class indices of `dataset`, rejecting merged labels such as non-entailment."""
    gold_labels = dataset.encode_labels(task)
    if (gold_labels >= len(task.classes)).any():
        raise InputError(
            f"{dataset.source} has the label {task.rest_class}, but training needs exact classes."
        )
    return gold_labels


def _write_logits(path: Path, dataset_path: Path, classes: Sequence[str], logits: Any) -> None:
    write_csv(path, [build_logits_frame(read_prepared_split(dataset_path), logits, classes)])
