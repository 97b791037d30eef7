"""`TableChunk`, which holds consecutive rows of unconverted cells, and cell conversions.

A field inside nested records is addressed by a dotted path, such as `data.text` or `answers.*.0`.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from cfdebias.core.errors import InputError
from cfdebias.core.tasks import normalize_name

CHUNK_ROWS = 20_000
MAX_COLUMNS = 2_000
MAX_LISTED_FIELDS = 100
MAX_CELL_CHARACTERS = 1_000_000
CELL_TOO_LONG_MESSAGE = (
    f"is longer than the limit of {MAX_CELL_CHARACTERS:,} characters. Shorten it"
)
# Unicode normalization takes quadratic time in the number of consecutive combining marks.
MAX_COMBINING_MARKS = 1_000
LONG_SYMBOL_RUN_PATTERN = re.compile(
    rf"(?:[^\w\x00-\x7f]|[\uff9e\uff9f]){{{MAX_COMBINING_MARKS},}}"
)
# The name for an unnamed first column, in which pandas and R write the row index.
ROW_INDEX_COLUMN = ""
# The name for the column that holds the keys of a mapping from ids to rows.
MAPPING_KEY_COLUMN = "(key)"
UNNAMED_HEADERS = set(map(normalize_name, ("", "Unnamed: 0", "__index_level_0__")))
# One column: a list, a tuple, a numeric NumPy array or a pandas string array.
Cells = Any


@dataclass(frozen=True)
class TableReadSpec:
    """Information that disambiguates a file or container that can be parsed in several ways.

    Attributes:
        source_name: Name for an in-memory container in messages.
        is_header: Predicate that recognizes a header row from its cells.
        input_rows: When reading scores, the first chunk of the rows that they belong to. None
            when reading the rows themselves.
        column_paths: Columns that the user named, which may be dotted paths.
        has_positional_columns: Whether the user specified the text columns by index, so that a
            file needs no header.
        is_text_only: Whether only column 0 was requested, so that each line of a .txt file is
            one text.
        encoding: Text encoding of a file. None means UTF-8.
    """

    source_name: str
    is_header: Callable[[Sequence[Any]], bool]
    input_rows: "TableChunk | None" = None
    column_paths: Sequence[str] = ()
    has_positional_columns: bool = False
    is_text_only: bool = False
    encoding: str | None = None

    @property
    def expects_single_score_row(self) -> bool:
        """Whether the table holds the scores of exactly one input row."""
        return self.input_rows is not None and len(self.input_rows) == 1


@dataclass(frozen=True)
class TableChunk:
    """Consecutive rows of a table, stored by column.

    A column's name is its header after `normalize_name`, or its index if there is no header.

    Attributes:
        source: Name of the file or container, for messages.
        row_numbers: Row or line number of each row, for messages.
        location_unit: What `row_numbers` counts: "row" or "line".
        columns: Cells by column name.
        headers: Original header by column name. Empty if the table has no header.
        duplicate_columns: Cells of any later columns with the same name, by column name.
        class_names: Class names that the source declares for a column of integers, by column name.
        path_columns: Names of the columns that were extracted from nested records.
        index: Index of the entire source DataFrame or Series, if there is one.
    """

    source: str
    row_numbers: Sequence[int]
    location_unit: str = "row"
    columns: dict[str, Cells] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    duplicate_columns: dict[str, list[Cells]] = field(default_factory=dict)
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    path_columns: Sequence[str] = ()
    index: Any = None

    def __len__(self) -> int:
        return len(self.row_numbers)

    def format_location(self, row_index: int) -> str:
        """Format the location of `row_index` for a message, such as "dev.csv, line 7"."""
        return f"{self.source}, {self.location_unit} {self.row_numbers[row_index]}"

    def get_header(self, name: str) -> str:
        """Return the original header of column `name`, or `name` if it has none."""
        return self.headers.get(name, name)

    def format_headers(self) -> str:
        """Format the first 12 headers for a message."""
        return ", ".join(self.get_header(name)[:30] for name in list(self.columns)[:12] if name)

    def get_column(self, name: str) -> Cells:
        """Return the cells of column `name`, which are all None if the chunk lacks it.

        Raises:
            InputError: If several columns are called `name`.
        """
        if name in self.duplicate_columns:
            raise InputError(f"{self.source} has two columns called {name!r}. Rename one.")
        return self.columns[name] if name in self.columns else [None] * len(self)

    def get_texts(self, name: str) -> list[str]:
        """Return the cells of column `name` as stripped strings."""
        cells = to_list(self.get_column(name))
        return list(map(str.strip, cells if is_text_column(cells) else map(to_text, cells)))

    def get_text_series(self, name: str | None) -> pd.Series:
        """Return column `name` as validated, stripped strings, or empty ones if `name` is None."""
        if name is None:
            return pd.Series("", range(len(self)), str)
        if isinstance(cells := self.get_column(name), ExtensionArray):
            return self.validate_texts(cells, name).str.strip()
        return self.validate_texts(self.get_texts(name), name)

    def validate_texts(self, cells: Cells, name: str) -> pd.Series:
        """Check that text cells are valid Unicode and within the size limits.

        Args:
            cells: One string for each row of the chunk.
            name: Name of their column, for messages.

        Returns:
            The cells as a string Series.

        Raises:
            InputError: If a cell has an unpaired surrogate or exceeds a limit.
        """
        try:
            texts = pd.Series(cells, dtype=str)
        except UnicodeError as error:  # A JSON escape can encode an unpaired surrogate.
            row_index = list(cells).index(error.args[1])
            raise InputError(
                f"{self.format_location(row_index)} contains an invalid Unicode character, near "
                f"{cells[row_index][:40]!a}. Remove it."
            ) from error
        for row_index in np.flatnonzero(texts.str.len().to_numpy() > MAX_COMBINING_MARKS).tolist():
            if violation := find_limit_violation(cells[row_index]):
                raise InputError(
                    f"{self.format_location(row_index)}: {self.get_header(name)} {violation}."
                )
        return texts

    def fill_from_columns(
        self, header_row: Iterable[Any] | None, columns: Sequence[Cells]
    ) -> "TableChunk":
        """Build a chunk with the same source and row numbers from a list of columns.

        Args:
            header_row: Header of each column. None names the columns by index.
            columns: Cells of each column.

        Returns:
            The new chunk. An unnamed first column becomes `ROW_INDEX_COLUMN`, and other columns
            with an empty header are dropped.
        """
        if header_row is None:
            return replace(self, columns={str(i): cells for i, cells in enumerate(columns)})
        cells_by_name: dict[str, Cells] = {}
        headers = {}
        duplicates: dict[str, list[Cells]] = {}
        for i, (header, cells) in enumerate(zip(map(to_text, header_row), columns, strict=False)):
            if (name := normalize_name(header)) in UNNAMED_HEADERS:
                if name or i == 0:
                    cells_by_name.setdefault(ROW_INDEX_COLUMN, cells)
            elif name in cells_by_name:
                duplicates.setdefault(name, []).append(cells)
            else:
                cells_by_name[name] = cells
                headers[name] = header.strip()
        return TableChunk(
            self.source, self.row_numbers, self.location_unit, cells_by_name, headers, duplicates
        )

    def fill_from_records(self, records: Sequence[Mapping[Any, Any]]) -> "TableChunk":
        """Build a chunk with the same source and row numbers from one mapping per row.

        Args:
            records: The rows. Keys with the same normalized name, such as "Text" and "text", are
                merged into one column unless a record has values for both.

        Returns:
            The new chunk, with None wherever a record lacks a key.

        Raises:
            InputError: If there are more than `MAX_COLUMNS` distinct keys.
        """
        keys = dict.fromkeys(chain.from_iterable(records))
        if len(keys) > MAX_COLUMNS:
            raise InputError(
                f"{self.source} has more than {MAX_COLUMNS:,} different keys, which is the limit. "
                "Keep only the texts, labels, ids and scores."
            )
        chunk = self.fill_from_columns(
            keys, [[record.get(key) for record in records] for key in keys]
        )
        for name, duplicates in list(chunk.duplicate_columns.items()):
            rows = zip(chunk.columns[name], *duplicates, strict=True)
            row_values = [[cell for cell in row if cell is not None] or [None] for row in rows]
            if max(map(len, row_values)) == 1:
                chunk.columns[name] = [values[0] for values in row_values]
                del chunk.duplicate_columns[name]
        return chunk


def find_limit_violation(text: str) -> str | None:
    """Describe the length or combining-mark limit that `text` exceeds, or return None."""
    if len(text) > MAX_CELL_CHARACTERS:
        return CELL_TOO_LONG_MESSAGE
    for symbol_run in () if text.isascii() else LONG_SYMBOL_RUN_PATTERN.findall(text):
        mark_count = sum(unicodedata.category(char) in ("Mn", "Mc", "Lm") for char in symbol_run)
        if mark_count > MAX_COMBINING_MARKS:
            return (
                f"has more than {MAX_COMBINING_MARKS:,} consecutive combining marks, which is the "
                "limit. Remove them"
            )
    return None


def to_builtin(value: Any) -> Any:
    """Convert `value` to built-in lists or a number if it is an array or a tensor."""
    return value.tolist() if hasattr(value, "tolist") else value


def to_list(cells: Cells) -> Sequence[Any]:
    """Convert `cells` to a list if they are an array."""
    return np.asarray(cells).tolist() if hasattr(cells, "tolist") else cells


def is_text_column(cells: Cells) -> bool:
    """Return whether all `cells` are strings."""
    return isinstance(cells, ExtensionArray) or set(map(type, cells)) == {str}


def to_text(cell: Any) -> str:
    """Convert `cell` to the text that was typed: spreadsheets return 7 as 7.0, and "" as None."""
    if isinstance(cell, str):
        return cell
    if cell is None or (isinstance(cell, float) and cell != cell):
        return ""
    if isinstance(cell, list) and len(cell) < 2:  # A list of one label stands for that label.
        return to_text(cell[0]) if cell else ""
    if isinstance(cell, bytes):
        return cell.decode("utf-8", "replace")
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def normalize_for_matching(cell: Any) -> str:
    """Remove case, spaces and punctuation from `cell`, as a model or an export may alter them."""
    return re.sub(r"\W", "", to_text(cell).casefold())


def to_number(cell: Any) -> float | None:
    """Parse `cell` as a number or percentage with a decimal point or comma, or return None."""
    if isinstance(cell, str):
        cell = cell.strip().replace(",", ".").replace("\N{MINUS SIGN}", "-")
        if cell.endswith("%"):
            cell = cell[:-1].strip() + "e-2"
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return None


def add_path_columns(chunk: TableChunk, paths: Iterable[str]) -> TableChunk:
    """Extract fields of nested records into columns.

    Args:
        chunk: The table.
        paths: Dotted paths. A path is skipped if it is already a column name, or if it resolves
            to no value in any row.

    Returns:
        `chunk` with an additional column for each remaining path.
    """
    for path in paths:
        name = normalize_name(path)
        root, *segments = map(normalize_name, path.split("."))
        if name not in chunk.columns and root in chunk.headers:
            cells = [_resolve_path(cell, segments) for cell in to_list(chunk.columns[root])]
            if any(cell is not None for cell in cells):
                chunk = replace(
                    chunk,
                    columns={**chunk.columns, name: cells},
                    headers={**chunk.headers, name: path},
                    path_columns=(*chunk.path_columns, name),
                )
    return chunk


def _resolve_path(cell: Any, segments: Sequence[str]) -> Any:
    """Follow `segments` (keys, list indices, or * for all items) into `cell`; None if absent."""
    if not segments:
        return cell
    segment, *remainder = segments
    if isinstance(cell, dict):
        child = next((value for key, value in cell.items() if normalize_name(key) == segment), None)
        return _resolve_path(child, remainder)
    if not isinstance(items := to_builtin(cell), list | tuple):
        return None
    if segment == "*":
        return [_resolve_path(item, remainder) for item in items]
    if segment.isdecimal() and int(segment) < len(items):
        return _resolve_path(items[int(segment)], remainder)
    return None


def get_first_row_fields(chunk: TableChunk) -> dict[str, Any]:
    """Return the first row of `chunk` by header and dotted path, for suggestions in messages."""
    row = {chunk.get_header(name): cells[0] for name, cells in chunk.columns.items() if name}
    nested_fields = chain.from_iterable(map(_iter_nested_fields, row, row.values()))
    return row | dict(islice(nested_fields, MAX_LISTED_FIELDS)) if chunk.headers else row


def _iter_nested_fields(path: str, cell: Any) -> Iterator[tuple[str, Any]]:
    """Yield `path` with `cell`, and then the path and value of each field nested in `cell`."""
    yield path, cell
    if isinstance(cell, dict):
        for key, child in cell.items():
            yield from _iter_nested_fields(f"{path}.{key}", child)
    elif isinstance(cell, list) and cell and isinstance(cell[0], dict | list):
        if len(cell) > 1:
            for key in cell[0] if isinstance(cell[0], dict) else range(len(cell[0])):
                yield f"{path}.*.{key}", _resolve_path(cell, ["*", normalize_name(key)])
        yield from _iter_nested_fields(f"{path}.0", cell[0])
