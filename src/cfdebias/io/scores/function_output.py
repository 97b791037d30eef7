"""Splitting of a model function's return value into per-row outputs, and their joint parsing.

The function is called in batches, but its scale and classes are inferred from all outputs at once.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cfdebias.core.cache import RawOutput
from cfdebias.core.errors import InputError
from cfdebias.core.scorer import TextRow
from cfdebias.core.tasks import normalize_name
from cfdebias.io.rows.columns import ID_COLUMNS
from cfdebias.io.scores.cells import RowScores, merge_duplicate_columns
from cfdebias.io.scores.column_inference import PREDICTION_COLUMNS, infer_score_layout
from cfdebias.io.scores.layout import ScoreContext, ScoreLayout, list_numeric_columns
from cfdebias.io.scores.reader import ParsedScores, extract_scores
from cfdebias.io.tables.chunk import (
    ROW_INDEX_COLUMN,
    TableChunk,
    TableReadSpec,
    normalize_for_matching,
    to_builtin,
    to_list,
    to_number,
    to_text,
)
from cfdebias.io.tables.formats import read_table_chunks
from cfdebias.io.tables.in_memory import fill_chunk

# For each output column that repeats input texts: its texts in output order and in input order.
ReturnedTexts = dict[str, tuple[list[str], list[str]]]


def split_function_output(
    output: Any, texts: Sequence[TextRow], source: str, context: ScoreContext
) -> list[RawOutput]:
    """Split the return value of a model function into one output per input row.

    Args:
        output: The function's return value, in any supported table format.
        texts: The rows that were passed to the function.
        source: Name of the output in messages.
        context: Information from the task, the options and the rows.

    Returns:
        The scores or predicted class of each row, in the order of `texts`. Input texts that the
        function returned are removed.

    Raises:
        InputError: If `output` has the wrong number of rows, or they cannot be matched to `texts`.
    """
    fields = list(zip(*texts, strict=True))
    input_rows = TableChunk(source, range(len(texts))).fill_from_columns(None, fields)
    read_spec = TableReadSpec(
        source, context.is_header, input_rows, column_paths=context.read_options.scores or ()
    )
    chunk, *extra_chunks = read_table_chunks(output, read_spec)
    if extra_chunks or len(chunk) != len(texts):
        row_count = len(chunk) + sum(map(len, extra_chunks))
        raise InputError(
            f"{source} has {row_count:,} rows for {len(texts):,} texts. Return one row of scores "
            "for each input text."
        )
    layout = infer_score_layout(chunk, context)
    returned_texts = _find_returned_text_columns(chunk, layout, [*fields, texts])
    columns = {name: cells for name, cells in chunk.columns.items() if name not in returned_texts}
    outputs = _extract_outputs(replace(chunk, columns=columns), layout, context)
    return [outputs[i] for i in _match_output_rows(chunk, returned_texts, len(fields))]


def parse_function_outputs(
    outputs: Sequence[RawOutput], source: str, context: ScoreContext
) -> ParsedScores:
    """Parse per-row outputs as one table of scores.

    Args:
        outputs: Outputs from `split_function_output`, from any number of batches.
        source: Name of the outputs in messages.
        context: Information from the task, the options and the rows.

    Returns:
        The scores, with one row per output.

    Raises:
        InputError: If the outputs are not valid scores or predictions.
    """
    chunk = fill_chunk(TableChunk(source, range(1, len(outputs) + 1)), list(outputs))
    paths = [normalize_name(name) for name in context.read_options.scores or () if "." in name]
    chunk = replace(chunk, path_columns=paths)
    return extract_scores(iter([chunk]), chunk, infer_score_layout(chunk, context), context)


def get_output_values(output: RawOutput) -> list[Any]:
    """Return the values in one row's `output`, without their names."""
    return list(output.values()) if isinstance(output, dict) else output


def are_raw_scores(outputs: Sequence[RawOutput]) -> bool:
    """Return whether `outputs` are single unbounded numbers, such as rewards.

    That is the case if they are named as logits, or if most are outside [0, 1] and they do not
    look like class indices.
    """
    rows = list(map(get_output_values, outputs))
    if not rows or any(len(row) != 1 or not isinstance(row[0], int | float) for row in rows):
        return False
    values = [row[0] for row in rows]
    if isinstance(outputs[0], dict) and "logit" in normalize_name(*outputs[0]):
        return True
    are_classes = all(isinstance(value, int) or value in range(-1, 11) for value in values)
    return not are_classes and 2 * sum(not 0 <= value <= 1 for value in values) > len(values)


def _extract_outputs(
    chunk: TableChunk, layout: ScoreLayout, context: ScoreContext
) -> list[RawOutput]:
    """Convert each row of `chunk` to a JSON-serializable output.

    All numeric and prediction columns are kept, because the layout that is inferred from all
    batches together may differ from `layout`.
    """
    if layout.is_nested:
        is_unnamed = layout.class_name_columns or not chunk.headers
        header = "scores" if is_unnamed else chunk.get_header(layout.columns[0])
        return [{header: _parse_row_scores(row)} for row in layout.parse_rows(chunk)]
    output_columns = {*layout.columns, *list_numeric_columns(chunk, context), *PREDICTION_COLUMNS}
    names = [name for name in chunk.columns if name in output_columns]
    columns = [
        map(_to_json_scalar, to_list(merge_duplicate_columns(chunk, name))) for name in names
    ]
    rows = list(map(list, zip(*columns, strict=True)))
    if not chunk.headers:
        return rows
    headers = list(map(chunk.get_header, names))
    return [dict(zip(headers, row, strict=True)) for row in rows]


def _parse_row_scores(scores: RowScores) -> RawOutput:
    """Convert `scores` to numbers: a list if they are positional, and otherwise a dictionary."""
    values = {str(name): to_number(score) for name, score in scores.items()}
    return list(values.values()) if list(scores) == list(range(len(scores))) else values


def _to_json_scalar(cell: Any) -> Any:
    cell = to_builtin(cell)
    return cell if cell is None or isinstance(cell, int | float) else to_text(cell)


def _find_returned_text_columns(
    chunk: TableChunk, layout: ScoreLayout, input_columns: Sequence[Sequence[Any]]
) -> ReturnedTexts:
    """Find the columns of `chunk` that are a permutation of one of `input_columns`."""
    columns = dict(chunk.columns)
    if chunk.index is not None and chunk.index.dtype.kind == "O":
        columns[ROW_INDEX_COLUMN] = chunk.index
    returned_texts = {}
    for name in columns.keys() - {*layout.columns, *layout.class_name_columns}:
        # The exact comparison comes last, so that it overwrites the result of the loose one.
        for converter in (normalize_for_matching, to_text):
            output_texts = list(map(converter, to_list(columns[name])))
            candidates = (list(map(converter, cells)) for cells in input_columns)
            matches = [texts for texts in candidates if Counter(texts) == Counter(output_texts)]
            if output_texts in matches:
                returned_texts[name] = (output_texts, output_texts)
            elif matches:
                # Two fields hold the same texts if each pair is passed in both orders.
                is_unambiguous = matches.count(matches[0]) == len(matches)
                input_texts = matches[0] if is_unambiguous else [""] * len(output_texts)
                returned_texts[name] = (output_texts, input_texts)
    return returned_texts


def _match_output_rows(
    chunk: TableChunk, returned_texts: ReturnedTexts, field_count: int
) -> Sequence[int]:
    """Return each input row's index in `chunk`: by `returned_texts`, an id column or position."""
    output_keys = list(zip(*(texts for texts, _ in returned_texts.values()), strict=True))
    input_keys = list(zip(*(texts for _, texts in returned_texts.values()), strict=True))
    index_by_key = {key: i for i, key in enumerate(output_keys)}
    positions = range(len(chunk))
    if len(index_by_key) == len(chunk) and index_by_key.keys() == set(input_keys):
        return [index_by_key[key] for key in input_keys]
    id_columns = [chunk.columns[name] for name in ID_COLUMNS if name in chunk.columns]
    if chunk.index is not None:
        id_columns.append(chunk.index)
    for cells in id_columns:
        row_ids = list(map(to_number, to_list(cells)))
        if set(row_ids) == set(positions) and row_ids != list(positions):
            return list(map(row_ids.index, positions))
    if output_keys != input_keys:
        raise InputError(
            f"{chunk.source} has its rows in another order than the input texts, and they cannot "
            f"be matched uniquely. Return them in input order, or with all {field_count} field(s)."
        )
    return positions
