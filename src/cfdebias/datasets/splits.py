"""Deterministic stratified splits, and the Parquet files that store prepared splits."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from numpy.typing import NDArray

from cfdebias.core.dataset import TextDataset
from cfdebias.core.storage import PathLike, write_atomically

HELD_OUT_ROW_COUNT = 5000


def compute_stratified_order(labels: Sequence[str]) -> NDArray[np.int64]:
    """Return a fixed permutation in which every slice has the class proportions of `labels`."""
    _, class_indices = np.unique(np.asarray(labels), return_inverse=True)
    # NumPy guarantees a stable stream across versions for RandomState, but not for Generator.
    rng = np.random.RandomState(0)
    positions = np.empty(len(class_indices))
    for class_index in range(class_indices.max() + 1):
        indices = np.flatnonzero(class_indices == class_index)
        positions[rng.permutation(indices)] = (np.arange(len(indices)) + 0.5) / len(indices)
    return np.argsort(positions, kind="stable")


def select_split(
    dataset: TextDataset, held_out_splits: Sequence[str], split: str, max_row_count: int | None
) -> TextDataset:
    """Select one stratified split of a dataset.

    Args:
        dataset: All rows to be divided.
        held_out_splits: The names of the held-out splits. Each has `HELD_OUT_ROW_COUNT` rows, or a
            tenth of `dataset` if that is fewer.
        split: The split to return. A name that is not held out selects all remaining rows.
        max_row_count: The size of a stratified subsample of the split, or None for all its rows.

    Returns:
        The selected rows, in their original order.
    """
    order = compute_stratified_order(dataset.pair_frame["label"].tolist())
    held_out_size = min(HELD_OUT_ROW_COUNT, max(1, len(dataset) // 10))
    if split in held_out_splits:
        indices = order[held_out_size * held_out_splits.index(split) :][:held_out_size]
    else:
        indices = order[held_out_size * len(held_out_splits) :]
    return dataset.select_rows(np.sort(indices[:max_row_count]))


def compute_content_hash(dataset: TextDataset) -> str:
    """Hash the texts and labels of `dataset`, independently of the format of its source."""
    digest = hashlib.sha256()
    for key, label in zip(
        dataset.compute_row_keys(), dataset.pair_frame["label"].tolist(), strict=True
    ):
        digest.update(f"{key}{label}\n".encode())
    return digest.hexdigest()


def write_prepared_split(path: PathLike, dataset: TextDataset, metadata: Mapping[str, Any]) -> None:
    """Write a split atomically as a Parquet file.

    Args:
        path: The output file.
        dataset: The rows, which are stored in the layout of `TextDataset.pair_frame`.
        metadata: JSON values to store in the schema. `read_prepared_split` needs `task`, `split`
            and `source_rows`. The keys `rows`, `sha256` and, for single texts, `texts` are added.
    """
    record = {**metadata, "rows": len(dataset), "sha256": compute_content_hash(dataset)}
    if dataset.is_single_text:
        record["texts"] = 1
    table = pyarrow.Table.from_pandas(dataset.pair_frame, preserve_index=False)
    with write_atomically(path) as temporary_path:
        pyarrow.parquet.write_table(
            table.replace_schema_metadata({"cfdebias": json.dumps(record)}), temporary_path
        )


def read_split_metadata(path: PathLike) -> dict[str, Any]:
    """Read the metadata of the prepared split at `path`, without reading its rows."""
    return json.loads(pyarrow.parquet.read_schema(path).metadata[b"cfdebias"])


def read_prepared_split(path: PathLike) -> TextDataset:
    """Read the dataset that `write_prepared_split` wrote to `path`."""
    metadata = read_split_metadata(path)
    return TextDataset.from_frame(
        pyarrow.parquet.ParquetFile(Path(path)).read().to_pandas(),
        source=f"{metadata['task']}/{metadata['split']}",
        source_row_count=metadata["source_rows"],
        text_count=metadata.get("texts", 2),
    )
