"""The step `groups`: the attributes that assign each of a task's rows to a group."""

from pathlib import Path

import pandas as pd

from cfdebias.core.dataset import TextDataset
from cfdebias.core.errors import InputError, warn_user
from cfdebias.core.groups import assign_groups
from cfdebias.core.storage import write_atomically
from cfdebias.core.tasks import Task, load_task, normalize_name
from cfdebias.cues.groups import (
    compute_group_attributes,
    get_required_columns,
    validate_group_coverage,
)
from cfdebias.datasets.splits import read_prepared_split
from cfdebias.experiment.records import SPLIT_COLUMN
from cfdebias.io import ReadOptions, stream_dataset


def groups(
    task_source: str,
    splits: list[str],
    required_splits: list[str],
    dataset_paths: list[Path],
    source_paths: list[Path],
    output: Path,
) -> None:
    """Write each row's value of each column and flag that the task lists under `groups`.

    Args:
        task_source: A built-in task's name or a task file.
        splits: The splits to process.
        required_splits: The splits that must have the group columns. Any other split that lacks
            one is omitted with a warning.
        dataset_paths: The dataset of each of `splits`.
        source_paths: The user's source file of each of `splits`. Read only if `groups` lists a
            column.
        output: The Parquet file to write, which `read_groups` reads.

    Raises:
        InputError: If a required split lacks a column, or a group of the training split does not
            occur in the validation split.
    """
    task = load_task(task_source)
    frames = []
    assignments = {}
    for index, split in enumerate(splits):
        dataset = read_prepared_split(dataset_paths[index])
        try:
            if get_required_columns(task.groups):
                dataset = _add_group_columns(dataset, source_paths[index], task)
            attributes = compute_group_attributes(dataset, task.groups)
        except InputError as error:
            if split in required_splits:
                raise InputError(
                    f"{task.name} names groups that {split} lacks. {error.workflow_message}"
                ) from error
            warn_user(f"{dataset.source} is used without groups. {error}")
            continue
        frames.append(pd.DataFrame({**attributes, SPLIT_COLUMN: split}))
        assignments[split] = assign_groups(attributes, dataset.encode_labels(task), task)
    if "train" in assignments:
        validate_group_coverage(
            assignments["train"], assignments[task.validation], f"{task.name}/{task.validation}"
        )
    with write_atomically(output) as temporary_path:
        pd.concat(frames).to_parquet(temporary_path, index=False)


def _add_group_columns(dataset: TextDataset, source_path: Path, task: Task) -> TextDataset:
    """Add the group columns to `dataset` from `source_path`, because `fetch` drops them."""
    columns = get_required_columns(task.groups)
    column_keys = list({f":{normalize_name(column)}" for column in columns})
    chunks = stream_dataset(source_path, task, ReadOptions(extra_columns=columns))
    source = pd.concat(chunk.table[column_keys] for chunk in chunks)
    return dataset.assign_columns(
        {key: source[key].to_numpy()[dataset.get_column("row")] for key in column_keys}
    )
