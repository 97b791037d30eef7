"""The step `split`: a stratified sample of a source dataset."""

from pathlib import Path

from cfdebias.core.errors import InputError
from cfdebias.datasets.splits import (
    read_prepared_split,
    read_split_metadata,
    select_split,
    write_prepared_split,
)


def split(
    source_path: Path,
    split: str,
    held_out_splits: list[str],
    output: Path,
    max_rows: int | None = None,
) -> None:
    """Sample a stratified split from a source dataset. The sample is the same for every seed.

    Args:
        source_path: The output of the step `fetch`.
        split: Name of the split to write.
        held_out_splits: The splits that are held out of this source.
        output: The Parquet file to write.
        max_rows: The maximum size of the split. None means no limit.

    Raises:
        InputError: If the split would be empty.
    """
    source = read_prepared_split(source_path)
    dataset = select_split(source, held_out_splits, split, max_rows)
    if not len(dataset):
        raise InputError(f"{source.source} has too few rows to sample {split} from. Add more rows.")
    write_prepared_split(output, dataset, {**read_split_metadata(source_path), "split": split})
