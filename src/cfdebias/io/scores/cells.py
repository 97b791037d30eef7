"""Parsing of score cells, each of which holds one score or all scores of a row."""

import ast
import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain, product
from typing import Any

import numpy as np

from cfdebias.core.arrays import FloatArray
from cfdebias.core.errors import InputError
from cfdebias.core.tasks import normalize_name
from cfdebias.io.rows.columns import SAMPLE_ROWS
from cfdebias.io.scores.column_names import is_abbreviation, parse_class_name
from cfdebias.io.tables.chunk import MAX_COLUMNS, Cells, TableChunk, to_builtin, to_list, to_number

# The keys of the class name and the score in an entry such as {"label": "good", "score": 0.9}.
ENTRY_KEYS = (
    *product(("label", "name", "class"), ("score", "confidence", "probability", "prob")),
    ("token", "logprob"),
    ("Name", "Score"),
)
# A list in one of these columns holds the class names for a list of scores in the same row.
CLASS_LIST_COLUMNS = ("labels", "classes", "label", "classnames", "displaynames", "tokens")
# The keys that lead from a chat API response to the log-probabilities of its first token.
RESPONSE_KEYS = ("choices", "logprobs", "content", "top_logprobs")
MAX_LITERAL_CHARACTERS = 50_000
PRINTED_LIST_PATTERN = re.compile(
    r"(?:tensor|array)?[\[(]{1,3}([^\[\]{}]*?)[\])]{1,3}(?:, \w+=.*)?"
)
# The unparsed scores of one row, by class name or by position.
RowScores = Mapping[Any, Any]


def parse_floats(cells: Cells) -> FloatArray:
    """Convert `cells` to a float64 array, with NaN for each cell that is not a number."""
    if isinstance(cells, np.ndarray):
        return cells.astype(np.float64)
    try:
        return np.fromiter(map(float, cells), np.float64, len(cells))
    except (TypeError, ValueError, OverflowError):
        return np.array(list(map(to_number, cells)), dtype=np.float64)


def is_integer_column(chunk: TableChunk, name: str) -> bool:
    """Return whether the first `SAMPLE_ROWS` cells in column `name` of `chunk` are integers."""
    values = parse_floats(chunk.columns[name][:SAMPLE_ROWS])
    return bool((values == np.round(values)).all())


def find_first_nonempty(cells: Cells) -> Any:
    """Return the first of `cells` that is neither None nor blank, or None if there is none."""
    return next(filter(_is_nonempty, cells), None)


def _is_nonempty(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def is_numeric_column(cells: Cells) -> bool:
    """Return whether at least half of the first few nonempty `cells` are numbers.

    Other cells are tolerated because a failed model call may leave an error message in one.
    """
    sample = list(filter(_is_nonempty, cells[:9])) or [find_first_nonempty(cells)]
    numeric_count = sum(not _is_nested(cell) and to_number(cell) is not None for cell in sample)
    return 2 * numeric_count >= len(sample)


def _is_nested(cell: Any) -> bool:
    return isinstance(cell, list | tuple | dict) or getattr(cell, "ndim", 0) > 0


def parse_score_cell(cell: Any) -> RowScores | None:
    """Parse a cell that holds all scores of a row.

    Args:
        cell: A list, array, dictionary, pipeline output or API response, or its printed form.

    Returns:
        The scores by class name, or by position if they have no names. None if `cell` is not a
        collection of scores.
    """
    if isinstance(cell, str):
        cell = _parse_literal(cell.strip())
    content = cell
    while content is not None:
        cell = to_builtin(content)
        content = _unwrap_cell(cell)
    if isinstance(cell, dict):
        return cell
    if not isinstance(cell, list | tuple) or not cell:
        return None
    for name_key, score_key in ENTRY_KEYS:
        if all(
            isinstance(entry, dict) and name_key in entry and score_key in entry for entry in cell
        ):
            return {str(entry[name_key]): entry[score_key] for entry in cell}
    if all(
        isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[0], str)
        for entry in cell
    ):
        return dict(cell)
    return dict(enumerate(cell))


def _unwrap_cell(cell: Any) -> Any:
    """Remove one level of a size-1 batch or an API response from `cell`; None if it is neither."""
    if isinstance(cell, dict):
        return next(filter(_is_nested, map(cell.get, RESPONSE_KEYS)), None)
    if not isinstance(cell, list | tuple) or not cell:
        return None
    if isinstance(first_item := cell[0], dict):
        has_name_key = any(name_key in first_item for name_key, _ in ENTRY_KEYS)
        return None if has_name_key and _unwrap_cell(first_item) is None else first_item
    return first_item if len(cell) == 1 and _is_nested(first_item) else None


def _parse_literal(text: str) -> Any:
    """Parse `text` as a list or dictionary printed by JSON, Python, NumPy or torch, else None."""
    # A tuple needs a comma, because "(1.5)" is the accounting notation for a negative number.
    is_collection = text.startswith(("[", "{", "ten", "arr")) or (text[:1] == "(" and "," in text)
    if not is_collection or len(text) > MAX_LITERAL_CHARACTERS:
        return None
    text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text)
    if "'" not in text and '"' not in text:
        match = PRINTED_LIST_PATTERN.fullmatch(text)
        return re.findall(r"[^\s,;]+", match[1]) if match else None
    for parser in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parser(text)
    return None


def parse_score_column(chunk: TableChunk, name: str, limit: int | None = None) -> list[RowScores]:
    """Parse a column in which each cell holds all scores of a row.

    Args:
        chunk: The table. A list of strings in one of its `CLASS_LIST_COLUMNS` provides the class
            names for the scores in the same row.
        name: Name of the score column.
        limit: Maximum number of rows to parse. None parses all.

    Returns:
        The scores of each row, which are empty if the cell cannot be parsed.
    """
    rows = _parse_score_cells(to_list(chunk.get_column(name)[:limit]))
    for column in CLASS_LIST_COLUMNS:
        if (
            column != name
            and column in chunk.columns
            and _has_entry_names(chunk.columns[column], rows)
        ):
            name_lists = _parse_score_cells(chunk.columns[column][:limit])
            return [
                {names.get(i, i): score for i, score in row.items()}
                for names, row in zip(name_lists, rows, strict=True)
            ]
    return rows


def _parse_score_cells(cells: Cells) -> list[RowScores]:
    return [parse_score_cell(cell) or {} for cell in cells]


def _has_entry_names(cells: Cells, rows: Sequence[RowScores]) -> bool:
    """Return whether the first `cells` list one name per score in `rows`, unlike input tokens."""
    name_lists = _parse_score_cells(cells[:9])
    if not name_lists[0] or not all(isinstance(name, str) for name in name_lists[0].values()):
        return False
    return all(len(names) == len(row) for names, row in zip(name_lists, rows, strict=False) if row)


def pivot_to_columns(
    rows: Sequence[RowScores], class_aliases: Mapping[str, str]
) -> dict[str, Cells]:
    """Convert per-row scores to one column per class.

    Keys with the same normalized name are merged. From top-k log-probabilities, which may list
    arbitrary tokens, only the tokens that correspond to a class are kept, if there are any.

    Args:
        rows: The scores of each row.
        class_aliases: Class name by normalized alias.

    Returns:
        The cells of each class by its header, in order of first occurrence. A missing score is
        None.

    Raises:
        InputError: If there are more than `MAX_COLUMNS` classes.
    """
    key_groups: dict[str, list[Any]] = {}
    for key in dict.fromkeys(chain.from_iterable(rows)):
        key_groups.setdefault(normalize_name(key), []).append(key)
    is_top_k = len(rows) == 1 or any(len(row) != len(key_groups) for row in rows)
    if is_top_k and (parse_floats(list(rows[0].values())) <= 0).all():
        class_tokens = _select_class_tokens(key_groups, class_aliases)
        key_groups = {token: key_groups[token] for token in class_tokens} or key_groups
    if len(key_groups) > MAX_COLUMNS:
        raise InputError(f"The scores name more than {MAX_COLUMNS:,} classes, which is the limit.")
    columns = {}
    for keys in key_groups.values():
        key_columns = [[row.get(key) for row in rows] for key in keys]
        columns[str(keys[0]).strip()] = (
            key_columns[0] if len(keys) == 1 else list(map(_sum_token_scores, *key_columns))
        )
    return columns


def _select_class_tokens(tokens: Collection[str], class_aliases: Mapping[str, str]) -> list[str]:
    """Return the `tokens` that name a class, or abbreviate a class that no token names.

    Abbreviations are kept so that a later error message can suggest how to map them.
    """
    class_by_token = {
        token: match[1] for token in tokens if (match := parse_class_name(token, class_aliases))
    }
    unmatched_aliases = [
        alias for alias, name in class_aliases.items() if name not in class_by_token.values()
    ]
    return [
        token
        for token in tokens
        if token in class_by_token
        or any(is_abbreviation(token, alias) for alias in unmatched_aliases)
    ]


def merge_duplicate_columns(chunk: TableChunk, name: str) -> Cells:
    """Return a score column, summed with its duplicates if they are keys that some records lack.

    Args:
        chunk: The table.
        name: Normalized name of the column.

    Returns:
        One cell for each row.

    Raises:
        InputError: If there are duplicate columns and none of them has a missing
            cell, so that the name is ambiguous.
    """
    duplicates = chunk.duplicate_columns.get(name, ())
    if not any(cell is None for cells in duplicates for cell in cells):
        return chunk.get_column(name)
    return list(map(_sum_token_scores, chunk.columns[name], *duplicates))


def _sum_token_scores(*cells: Any) -> Any:
    """Sum the probabilities or log-probabilities in `cells`, such as those of "Yes" and " yes"."""
    if len(scores := [cell for cell in cells if cell is not None]) < 2:
        return scores[0] if scores else None
    values = parse_floats(scores)
    return np.logaddexp.reduce(values) if values.max() <= 0 else values.sum()
