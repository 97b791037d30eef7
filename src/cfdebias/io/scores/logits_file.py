"""The logits file that cfdebias writes: per row, an id, a text hash and one logit per class."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cfdebias.core.arrays import FloatArray
from cfdebias.core.dataset import TextDataset
from cfdebias.core.errors import InputError
from cfdebias.core.storage import validate_format_version
from cfdebias.core.tasks import normalize_name
from cfdebias.io.rows.columns import ID_COLUMNS, LABEL_COLUMNS
from cfdebias.io.scores.cells import (
    find_first_nonempty,
    is_integer_column,
    is_numeric_column,
    parse_floats,
)
from cfdebias.io.scores.normalize import RERUN_SUGGESTION
from cfdebias.io.tables.chunk import ROW_INDEX_COLUMN, TableChunk, to_text

# The format version is part of the hash column's header, so that the file remains plain CSV.
LOGITS_FILE_VERSION = 1
TEXT_HASH_HEADER = f"pair_key_v{LOGITS_FILE_VERSION}"
TEXT_HASH_COLUMN = normalize_name(TEXT_HASH_HEADER)
TEXT_HASH_COLUMN_PATTERN = re.compile(r"pairkeyv(\d+)")


def build_logits_frame(
    dataset: TextDataset, logits: NDArray[Any], classes: Sequence[str]
) -> pd.DataFrame:
    """Build the content of a logits file, which contains none of the texts.

    Args:
        dataset: The scored rows.
        logits: Shape [rows, classes]. A row without a prediction is NaN, which is written as
            empty cells.
        classes: Class of each column of `logits`.

    Returns:
        The id if `dataset` has one, the text hash, and the logits rounded to five decimals.
    """
    columns: dict[str, Any] = {}
    if "id" in dataset.columns and "id" not in map(normalize_name, classes):
        columns["id"] = dataset.get_column("id")
    columns[TEXT_HASH_HEADER] = dataset.compute_row_keys()
    columns.update(zip(classes, np.round(logits.astype(np.float64), 5).T, strict=True))
    return pd.DataFrame(columns)


def find_logit_columns(chunk: TableChunk) -> list[str]:
    """Find the logit columns of a logits file.

    Args:
        chunk: The first chunk of a table.

    Returns:
        The column names, or an empty list if the table is not a logits file.

    Raises:
        InputError: If the file's format version is not supported.
    """
    for match in filter(None, map(TEXT_HASH_COLUMN_PATTERN.fullmatch, chunk.columns)):
        validate_format_version(chunk.source, int(match[1]), LOGITS_FILE_VERSION)
        return [name for name in chunk.columns if _is_logit_column(chunk, name)]
    return []


def _is_logit_column(chunk: TableChunk, name: str) -> bool:
    """Return whether column `name` is not the hash, the id, or an added text, index or label."""
    cells = chunk.columns[name]
    if name == "id" and list(chunk.columns)[:2] == [name, TEXT_HASH_COLUMN]:
        return False
    if name in (ROW_INDEX_COLUMN, *ID_COLUMNS, *LABEL_COLUMNS):
        return is_numeric_column(cells) and not is_integer_column(chunk, name)
    return name != TEXT_HASH_COLUMN and (
        is_numeric_column(cells) or find_first_nonempty(cells) is None
    )


def read_logit_columns(chunk: TableChunk, names: Iterable[str]) -> FloatArray:
    """Parse the logits in one chunk of a logits file.

    Args:
        chunk: The chunk.
        names: Names of the logit columns.

    Returns:
        Shape [rows, names]. A row whose cells are all empty has no prediction, and is NaN.

    Raises:
        InputError: If any other row has a missing, non-numeric or positive infinite value.
    """
    columns = {chunk.get_header(name): chunk.get_column(name) for name in names}
    logits = np.column_stack(list(map(parse_floats, columns.values())))
    valid_mask = logits < np.inf
    for row_index in np.flatnonzero(~valid_mask.all(axis=1)).tolist():
        if any(to_text(cells[row_index]).strip() for cells in columns.values()):
            header = list(columns)[np.argmin(valid_mask[row_index])]
            raise InputError(
                f"{chunk.format_location(row_index)}: the value for {header} is not a finite "
                f"number. {RERUN_SUGGESTION} If that column is not a class, select the class "
                "columns with --scores."
            )
    return logits
