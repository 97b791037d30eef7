"""A low-latency path for one row and its scores, as in a server, that avoids the table readers."""

from typing import Any

import numpy as np

from cfdebias.core.dataset import TextDataset, build_text_columns
from cfdebias.core.tasks import Task, normalize_name
from cfdebias.io.options import MATCH_BY_POSITION, ReadOptions
from cfdebias.io.rows.columns import ScoreColumnInfo, infer_row_columns
from cfdebias.io.rows.labels import LabelColumn
from cfdebias.io.rows.reader import ParsedRows
from cfdebias.io.scores.cells import parse_score_cell
from cfdebias.io.scores.normalize import convert_to_logits
from cfdebias.io.scores.reader import ParsedScores
from cfdebias.io.tables.chunk import TableChunk, find_limit_violation

INPUT_SOURCE = "the input"
OUTPUT_SOURCE = "the model's output"
SINGLE_ROW_CODES = np.zeros(1, np.int64)


def read_single_row(
    data: Any, output: Any, task: Task, read_options: ReadOptions
) -> tuple[ParsedRows, ParsedScores] | None:
    """Parse one row and its scores, if neither needs any format detection.

    Args:
        data: The rows, in any supported form.
        output: The scores, in any supported form.
        task: The task.
        read_options: The user's options.

    Returns:
        The row and its scores, if `data` is one row of printable strings or integers and `output`
        has one finite number per class. Otherwise None, and the general readers must be used.

    Raises:
        InputError: If the row lacks a text column, or the scale of the scores is invalid.
    """
    row = data
    if isinstance(data, list) and len(data) == 1:
        row = (data[0],) if isinstance(data[0], str) else data[0]
    elif isinstance(data, tuple) and (task.texts == 1 or len(data) == 1):
        return None
    if (
        not isinstance(row, tuple | dict)
        or read_options.scores
        or read_options.id == MATCH_BY_POSITION
        or not (scores := _parse_single_output(output, task, read_options))
    ):
        return None
    cells = row.values() if isinstance(row, dict) else row
    if not cells or not all(map(_is_simple_cell, cells)):
        return None
    header = row if isinstance(row, dict) else None
    chunk = TableChunk(INPUT_SOURCE, [1]).fill_from_columns(header, [[cell] for cell in cells])
    columns = infer_row_columns(chunk, task, read_options, ScoreColumnInfo())
    content = build_text_columns([str(chunk.get_column(name)[0])] for name in columns.text_columns)
    for name, source_column in columns.extra_columns.items():
        content[name] = chunk.get_texts(source_column)
    label = "" if columns.label_column is None else chunk.get_texts(columns.label_column)[0]
    gold = LabelColumn(
        INPUT_SOURCE,
        first_locations={label: chunk.format_location(0)},
        code_chunks=[SINGLE_ROW_CODES],
        table_columns=chunk.columns,
    )
    dataset = TextDataset(
        {**content, "label": [""], "row": [0]}, INPUT_SOURCE, 1, columns.field_names
    )
    return ParsedRows(dataset, gold), scores


def _is_simple_cell(cell: Any) -> bool:
    """Return whether `cell` is an integer, or a nonempty printable string within the limits."""
    if type(cell) is not str:
        return type(cell) is int
    return cell != "" and cell.isprintable() and not find_limit_violation(cell)


def _parse_single_output(output: Any, task: Task, read_options: ReadOptions) -> ParsedScores | None:
    """Parse `output` as one finite score for each class of `task`, or return None."""
    class_count = len(task.classes)
    if isinstance(output, np.ndarray):
        if output.size != class_count:
            return None
    elif not isinstance(output, list | tuple | dict) or len(output) > class_count:
        return None
    first_item = output[0] if isinstance(output, list | tuple) and len(output) > 1 else None
    if isinstance(first_item, dict) and "label" not in first_item:
        return None  # A list of several rows, not of one row's entries.
    scores = parse_score_cell(output) or {}
    if len(scores) != class_count or not all(
        isinstance(score, float | int) for score in scores.values()
    ):
        return None
    is_unnamed = list(scores) == list(range(class_count))
    if not is_unnamed and not all(normalize_name(name) in task.label_by_alias for name in scores):
        return None
    values = np.array([list(scores.values())], np.float64)
    if not np.isfinite(values).all():
        return None
    logits, scale = convert_to_logits(values, lambda _: f"{OUTPUT_SOURCE}, row 1", read_options)
    return ParsedScores(
        OUTPUT_SOURCE, logits, tuple(map(str, scores)), scale, is_unnamed=is_unnamed
    )
