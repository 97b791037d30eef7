"""The step `fetch`: one source dataset, normalized and stored as Parquet."""

import logging
from pathlib import Path
from typing import Any

from cfdebias.core.dataset import TextDataset
from cfdebias.core.errors import InputError, warn_user
from cfdebias.core.storage import compute_file_sha256
from cfdebias.core.tasks import Task, load_task
from cfdebias.datasets.demo import generate_rows
from cfdebias.datasets.preprocessing import decode_bytes_literals
from cfdebias.datasets.sources import DATASET_SOURCES, has_published_row_count
from cfdebias.datasets.splits import write_prepared_split
from cfdebias.io import ReadOptions, read_dataset

logger = logging.getLogger(__name__)


def fetch(
    task_source: str,
    split: str,
    cache_directory: Path,
    output: Path,
    file: Path | None = None,
    gold_labels: tuple[str, ...] = (),
    generated_rows: int | None = None,
) -> None:
    """Read, generate or download one dataset, and store its labeled rows.

    Args:
        task_source: A built-in task's name or a task file.
        split: Split name.
        cache_directory: Where downloads are cached.
        output: The Parquet file to write.
        file: The user's data file, which takes precedence over the other sources.
        gold_labels: The meaning of the labels in `file`, as in the setting `gold_labels`.
        generated_rows: If set, generate this many rows for `train`, or a third as many for any
            other split, instead of downloading.

    Raises:
        InputError: If the split has no source, or no labeled row.
    """
    task = load_task(task_source)
    if file:
        dataset = read_dataset(file, task, ReadOptions(gold_labels=gold_labels or None))
        origin: dict[str, Any] = {
            "source": f"local file {file.name}",
            "file_sha256": compute_file_sha256(file),
        }
    else:
        dataset, origin = _generate_or_download_split(task, split, generated_rows, cache_directory)
    if task.name == "qqp" and len(dataset):
        dataset = decode_bytes_literals(dataset)
    labeled_dataset = dataset.select_labeled_rows()
    if not len(labeled_dataset):
        raise InputError(
            f"{dataset.source} has no gold labels. Provide a labeled file for {split}."
        )
    if origin.get("substitute"):
        warn_user(
            f"{task.name}/{split} comes from {origin['source']}, a substitute for the paper's file."
        )
    metadata = {
        "task": task.name,
        "split": split,
        **origin,
        "source_rows": dataset.source_row_count,
        "pool_rows": len(labeled_dataset),
        "unlabelled": len(dataset) - len(labeled_dataset),
        "complete": origin["source"] != "generated"
        and has_published_row_count(task.name, split, len(dataset)),
    }
    logger.info("%s", metadata)
    write_prepared_split(output, labeled_dataset, metadata)


def _generate_or_download_split(
    task: Task, split: str, generated_rows: int | None, cache_directory: Path
) -> tuple[TextDataset, dict[str, Any]]:
    """Return `split` of `task`, and the metadata that describes its origin."""
    if generated_rows:
        row_count = generated_rows if split == "train" else generated_rows // 3
        rows = generate_rows(task.name, split, row_count, challenge=split in task.challenges)
        return read_dataset(rows, task), {"source": "generated"}
    if (task.name, split) not in DATASET_SOURCES:
        expected_path = task.files.get(split) or f"<data_dir>/{task.name}/{split}.jsonl"
        raise InputError(f"The {split} split of {task.name} is missing. Put it at {expected_path}.")
    from cfdebias.datasets.download import fetch_dataset

    return fetch_dataset(DATASET_SOURCES[task.name, split], task, split, cache_directory)
