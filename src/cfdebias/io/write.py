"""Atomic CSV output, with escaping of cells that a spreadsheet would evaluate as formulas."""

import csv
import gzip
import io
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

import numpy as np
import pandas as pd

from cfdebias.core.errors import InputError
from cfdebias.core.storage import PathLike, write_atomically
from cfdebias.io.tables.streams import DECOMPRESSORS

FORMULA_PATTERN = re.compile(r"[\t\r]|\s*(?:[=@]|[+-](?!\d+(\.\d+)?$))")


def write_rows(path: PathLike | None, rows: Sequence[Sequence[str]], *, bom: bool = False) -> None:
    """Write `rows`, of which the first is the header. See `write_csv` for `path` and `bom`."""
    write_csv(path, [pd.DataFrame(list(rows[1:]), columns=list(rows[0]), dtype=str)], bom=bom)


def write_csv(path: PathLike | None, frames: Iterable[pd.DataFrame], *, bom: bool = False) -> None:
    """Write DataFrames consecutively to one CSV file.

    Args:
        path: Output file, which is gzipped if its suffix is .gz. None means standard output.
        frames: The rows to write. The columns of the first frame determine the header.
        bom: Whether to write a byte order mark, which Excel needs to open a file as UTF-8.

    Raises:
        InputError: If `path` has the suffix of a compression format other than gzip.
    """
    with _open_output(path, "utf-8-sig" if bom else "utf-8") as stream:
        header = None
        for frame in frames:
            if header is None:
                header = list(frame.columns)
                _write_columns(stream, [_escape_cells(pd.Series([name])) for name in header])
            elif list(frame.columns) != header:
                frame = frame.reindex(columns=header)
            _write_columns(stream, [_escape_cells(column) for _, column in frame.items()])


@contextmanager
def _open_output(path: PathLike | None, encoding: str) -> Iterator[TextIO]:
    """Open `path` for an atomic write, or yield standard output if `path` is None."""
    if path is None:
        yield sys.stdout
        return
    with write_atomically(path) as temporary_path, ExitStack() as stack:
        stream: Any = stack.enter_context(temporary_path.open("wb"))
        if (suffix := temporary_path.suffix.lower()) == ".gz":
            stream = stack.enter_context(gzip.GzipFile("", "wb", 6, stream, mtime=0))
        elif suffix in DECOMPRESSORS:
            raise InputError(f"Cannot write {path}: the output is CSV. Use .csv or .csv.gz.")
        yield stack.enter_context(io.TextIOWrapper(stream, encoding, newline=""))


def _escape_cells(column: pd.Series) -> tuple[list[Any], bool]:
    """Return the escaped cells of `column`, and whether any contains a carriage return."""
    if pd.api.types.is_numeric_dtype(column):
        return column.astype(object).where(column.notna(), "").tolist(), False
    texts = column.fillna("").astype(str)
    cells = texts.tolist()
    # Vectorized prefilter: every formula starts with a non-word character.
    for row_index in np.flatnonzero(texts.str.match(r"\W")):
        if FORMULA_PATTERN.match(cells[row_index]):
            # A leading apostrophe makes a spreadsheet treat the cell as text.
            cells[row_index] = "'" + cells[row_index]
    return cells, bool(texts.str.contains("\r", regex=False).any())


def _write_columns(stream: TextIO, columns: list[tuple[list[Any], bool]]) -> None:
    """Write `columns`, each a result of `_escape_cells`, to `stream` as CSV rows."""
    # The csv module quotes a line break only if it is part of `lineterminator`.
    quoting: Any = csv.QUOTE_ALL if any(has_cr for _, has_cr in columns) else csv.QUOTE_MINIMAL
    rows = zip(*(cells for cells, _ in columns), strict=True)
    csv.writer(stream, lineterminator="\n", quoting=quoting).writerows(rows)
