"""Parsing of CSV and TSV files, with detection of the delimiter, the header and the quoting."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from cfdebias.core.errors import InputError
from cfdebias.io.tables.chunk import (
    CELL_TOO_LONG_MESSAGE,
    CHUNK_ROWS,
    MAX_CELL_CHARACTERS,
    MAX_COLUMNS,
    TableChunk,
    TableReadSpec,
    to_number,
    to_text,
)
from cfdebias.io.tables.streams import MultiPassFile

HEADER_SEARCH_LINES = 50
# The delimiter for a single-column file, in which commas are part of the text.
NO_DELIMITER = "\x1f"
LIST_CELL_PATTERN = re.compile(r"(tensor\(|array\()?[\[{][^\t;|]*[\]}]\)?")
PREDICTION_HEADER_PATTERN = re.compile(
    r"(?i)\s*(y_)?(pred(ict(ion|ed))?s?[ _]?)?(labels?|class)?\s*"
)
COMMA_PROBABILITY_PATTERN = re.compile(r"0(,\d+)?|1(,0+)?")


def read_delimited_file(file: MultiPassFile, read_spec: TableReadSpec) -> Iterator[TableChunk]:
    """Detect the format of a delimited text file, and parse it.

    Args:
        file: The file, on which `scan_content` has been called.
        read_spec: Specifies how to recognize the header.

    Yields:
        Chunks of up to `CHUNK_ROWS` rows.

    Raises:
        InputError: If a row has the wrong number of fields, an unclosed quote or an oversized cell.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    lines = [line[:100_000].rstrip("\n") for line in islice(file.open_text(), HEADER_SEARCH_LINES)]
    content_lines = {i: line for i, line in enumerate(lines) if line.strip() and line[:4] != "sep="}
    if not content_lines:
        return
    delimiter, start_index, has_header = _detect_table_format(content_lines, read_spec)
    first_line = content_lines[start_index]
    cells = _split_line(first_line, delimiter)
    is_padded = first_line[0] != " " and (
        0 < first_line.count(delimiter + " ") == first_line.count(delimiter)
    )
    table = CsvTable(
        file,
        delimiter,
        header=cells if has_header else None,
        column_count=len(cells),
        skipped_line_count=start_index + has_header,
        skip_initial_space=delimiter == " " or (delimiter != "\t" and is_padded),
    )
    if file.has_quotes:
        table = replace(table, is_quoted=table.detect_quoting(first_line))
    rows = table.iter_rows()
    while rows_by_line := dict(islice(rows, CHUNK_ROWS)):
        chunk = TableChunk(str(file.path), list(rows_by_line), "line")
        yield chunk.fill_from_columns(table.header, list(zip(*rows_by_line.values(), strict=False)))


def _split_line(line: str, delimiter: str) -> list[str]:
    """Split `line` at `delimiter`, without the "#" that `np.savetxt` writes before a header."""
    line = re.sub(r"^#( |(?=[a-zA-Z]))", "", line)
    if delimiter == " ":
        line = line.strip()
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _detect_table_format(lines: dict[int, str], read_spec: TableReadSpec) -> tuple[str, int, bool]:
    """Return the delimiter, the key in `lines` of the first row, and whether it is a header."""
    for line_index, line in lines.items():
        for delimiter in "\t,;|":
            cells = _split_line(line, delimiter)
            if 1 < len(cells) <= MAX_COLUMNS and read_spec.is_header(cells):
                return delimiter, line_index, True
    for line_index, line in islice(lines.items(), 10):
        if read_spec.input_rows is None and read_spec.is_header(_split_line(line, NO_DELIMITER)):
            return NO_DELIMITER, line_index, True
    delimiter = _detect_delimiter(list(lines.values()), read_spec)
    start_index, has_header = find_table_start(
        [_split_line(line, delimiter) for line in lines.values()], read_spec
    )
    return delimiter, list(lines)[start_index], has_header


def _detect_delimiter(lines: list[str], read_spec: TableReadSpec) -> str:
    """Return the delimiter that splits the largest number of `lines` into equally many cells."""
    body_lines = [line.strip() for line in lines[len(lines) // 2 :]]
    has_decimal_commas = all(map(COMMA_PROBABILITY_PATTERN.fullmatch, body_lines))
    # A file with only "0,1" and "1,0" holds one-hot rows, not decimal numbers.
    if has_decimal_commas and set(body_lines) - {"0,1", "1,0"}:
        return NO_DELIMITER
    if all(map(LIST_CELL_PATTERN.fullmatch, body_lines)):
        return NO_DELIMITER

    def count_consistent_lines(delimiter: str) -> int:
        width_counts = Counter(len(_split_line(line, delimiter)) for line in lines)
        return max((count for width, count in width_counts.items() if width > 1), default=0)

    best_delimiter = max("\t;,|", key=count_consistent_lines)
    if any(len(_split_line(line, best_delimiter)) > 1 for line in body_lines):
        return best_delimiter
    is_space_delimited = all(
        len(cells) > 1 and _is_score(cells[-1]) for cells in map(str.split, body_lines)
    )
    return " " if is_space_delimited and read_spec.input_rows is not None else NO_DELIMITER


def _is_score(cell: Any) -> bool:
    return to_number(cell) is not None or bool(LIST_CELL_PATTERN.fullmatch(to_text(cell)))


def find_table_start(rows: Sequence[Sequence[Any]], read_spec: TableReadSpec) -> tuple[int, bool]:
    """Locate a table whose header, if it has one, was not recognized.

    Args:
        rows: Cells of the first nonblank lines of a file or sheet.
        read_spec: Specifies whether the table holds rows or scores.

    Returns:
        The index in `rows` of the table's first row, and whether that row is a header.
    """
    if read_spec.has_positional_columns:
        return 0, False
    widths = [sum(bool(to_text(cell).strip()) for cell in row) for row in rows]
    modal_widths = Counter(filter(None, reversed(widths))).most_common(1)
    min_width = min(2, modal_widths[0][0]) if modal_widths else 0
    # A title line has fewer cells than the table below it.
    table_indices = [
        i for i, row in enumerate(rows) if widths[i] >= min_width and len(row) >= len(rows[-1])
    ] or [0]
    if read_spec.input_rows is None or read_spec.is_header(rows[table_indices[0]]):
        return table_indices[0], True
    return _find_scores_start(rows, table_indices)


def _find_scores_start(rows: Sequence[Sequence[Any]], table_indices: list[int]) -> tuple[int, bool]:
    """Locate a table of scores among the `rows` at `table_indices`, as `find_table_start` does.

    The header is the row before the first row that contains a number.
    """
    # pandas writes the header of an unnamed Series as "0", and a zero value as "0.0".
    if (
        list(rows[0]) == ["0"]
        and rows[1:]
        and all("." in to_text(row[-1]) for row in rows[1:] if row)
    ):
        return table_indices[0], True
    for header_index, i in zip([None, *table_indices], table_indices, strict=False):
        if any(map(_is_score, rows[i])):
            if header_index is None and i and len(rows[i - 1]) == len(rows[i]) == 2:
                # A Series that is saved with its index has the header ",0".
                header_index = None if to_text(rows[i - 1][0]) else i - 1
            return (i, False) if header_index is None else (header_index, True)
    # A table without numbers holds predicted classes. It starts at a name such as "prediction", or
    # else at its first row, and that row is a header if its value does not occur again.
    value_counts = Counter(to_text(rows[i][-1]) for i in table_indices)
    start_index = next(
        (i for i in table_indices if PREDICTION_HEADER_PATTERN.fullmatch(to_text(rows[i][-1]))),
        table_indices[0],
    )
    return start_index, value_counts[to_text(rows[start_index][-1])] == 1


@dataclass(frozen=True)
class CsvTable:
    """A delimited text file with one candidate set of parsing parameters.

    Attributes:
        file: The file to parse.
        delimiter: Character between the cells.
        header: Cells of the header row, or None if there is none.
        column_count: Number of cells in the header or the first row.
        skipped_line_count: Number of lines before the first data row, including the header.
        skip_initial_space: Whether spaces after a delimiter are ignored.
        is_quoted: Whether double quotes enclose fields. If not, they are literal text.
    """

    file: MultiPassFile
    delimiter: str
    header: list[str] | None
    column_count: int
    skipped_line_count: int
    skip_initial_space: bool
    is_quoted: bool = True

    def iter_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Parse the data rows.

        Yields:
            The number of the first line, and the cells, of each nonblank row.

        Raises:
            InputError: If a row has the wrong number of fields, an unclosed quote or an oversized
                cell.
        """
        lines = islice(self.file.open_text(), self.skipped_line_count, None)
        reader = csv.reader(
            map(str.strip, lines) if self.delimiter == " " else lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self.skip_initial_space,
            strict=True,
        )
        # The header recurs in files that were concatenated with `cat`.
        repeated_header = self.header if self.column_count > 1 else None
        line_number = first_line_number = self.skipped_line_count + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)) and cells != repeated_header:
                    if len(cells) != self.column_count:
                        self._check_column_count(cells, line_number)
                    yield line_number, cells
                line_number = first_line_number + reader.line_num
        except csv.Error as error:
            cause = 'a double quote is not closed. Inside a quoted field, write each " as ""'
            if "field limit" in str(error):
                cause = f"a cell {CELL_TOO_LONG_MESSAGE}, or close the double quote that opens it"
            raise InputError(f"{self.file.path}, line {line_number}: {cause}.") from error

    def _check_column_count(self, cells: list[str], line_number: int) -> None:
        """Reject `cells` unless they only omit unnamed trailing columns or add empty ones."""
        named_positions = (i for i, name in enumerate(self.header or (), 1) if name.strip())
        required_count = max(named_positions, default=0) if self.header else self.column_count
        if len(cells) < required_count or "".join(cells[self.column_count :]).strip():
            raise InputError(
                f"{self.file.path}, line {line_number}: {len(cells)} fields, but the "
                f"{'header' if self.header else 'first row'} has {required_count}. Complete the "
                f"row, and put double quotes around any value that contains {self.delimiter!r} or "
                "a line break. For one text per line, use the suffix .txt and pass --text 0."
            )

    def detect_quoting(self, first_line: str) -> bool:
        """Detect whether double quotes enclose fields.

        Args:
            first_line: The table's first line, which is its header if it has one.

        Returns:
            True if quotes enclose fields, as in Quora's TSV files. False if they are literal text,
            as in GLUE's.
        """
        unquoted_table = replace(self, is_quoted=False)
        quoted_row_count = self.count_rows()
        if quoted_row_count is not None and self.delimiter != "\t":
            return True
        if (unquoted_row_count := unquoted_table.count_rows()) is None:
            return True
        if quoted_row_count != unquoted_row_count:
            # Every line is a complete row, so quotes that would join lines are literal text.
            return False
        # A CSV writer leaves no quote unescaped. It quotes either every field, including the
        # header, or only the fields that are empty or contain a special character.
        quoted_field_pattern = re.compile(r'"(|.*[",;].*)"')
        cells = (cell for _, row in unquoted_table.iter_rows() for cell in row if '"' in cell)
        return bool(self.header and '"' in first_line) or all(
            map(quoted_field_pattern.fullmatch, cells)
        )

    def count_rows(self) -> int | None:
        """Return the number of rows, or None if these parameters cannot parse the file."""
        try:
            return sum(1 for _ in self.iter_rows())
        except InputError:
            return None
