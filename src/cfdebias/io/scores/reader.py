"""Reading of a model's output from a file or container: its scores, column names and row ids."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np

from cfdebias.core.arrays import FloatArray
from cfdebias.core.errors import InputError
from cfdebias.core.tasks import normalize_name
from cfdebias.io.options import SCORES_OPTION
from cfdebias.io.rows.columns import SAMPLE_ROWS, find_text_columns, has_id_values, is_id_header
from cfdebias.io.rows.labels import LabelColumn
from cfdebias.io.scores.cells import parse_floats
from cfdebias.io.scores.column_inference import infer_score_layout
from cfdebias.io.scores.column_names import normalize_column_name, parse_class_index
from cfdebias.io.scores.layout import TOP_1_ONLY_MESSAGE, ScoreContext, ScoreLayout
from cfdebias.io.scores.logits_file import TEXT_HASH_COLUMN, find_logit_columns, read_logit_columns
from cfdebias.io.scores.normalize import (
    RERUN_SUGGESTION,
    UNBOUNDED_SCALES,
    OutputScale,
    convert_to_logits,
    fill_missing_scores,
    replace_infinite_logits,
)
from cfdebias.io.tables.chunk import (
    MAX_COLUMNS,
    ROW_INDEX_COLUMN,
    Cells,
    TableChunk,
    TableReadSpec,
    to_text,
)
from cfdebias.io.tables.formats import read_table_chunks

# The limit on the number of rows times the number of distinct predictions.
MAX_ONE_HOT_CELLS = 2 * 10**8
EMPTY_ID_TABLE = TableChunk("", ())
ChunkIterator = Iterator[TableChunk]


@dataclass(frozen=True)
class ParsedScores:
    """A model's output, before its columns are mapped to classes and its rows to a dataset.

    Attributes:
        source: Name of the file, container or model, for messages.
        values: Logits of shape [rows, columns], or one-hot rows for predicted classes. A single
            score per row has been expanded to two columns.
        headers: Original name of each score column.
        scale: Scale of the output before its conversion to logits.
        columns_description: The columns that were read, in the syntax of --scores.
        is_unnamed: Whether the scores are a plain in-memory array, without even names such as
            LABEL_0.
        is_partial: Whether classes may be missing, as in top-k lists and predicted classes.
        is_ranked: Whether each row is sorted by score, so that the order of `headers` is arbitrary.
        id_table: The other columns of the table that may identify a row, as text.
    """

    source: str
    values: FloatArray
    headers: tuple[str, ...]
    scale: OutputScale
    columns_description: str = ""
    is_unnamed: bool = False
    is_partial: bool = False
    is_ranked: bool = False
    id_table: TableChunk = EMPTY_ID_TABLE

    @property
    def is_hard(self) -> bool:
        """Whether the output is predicted classes rather than scores."""
        return self.scale == "predictions"

    @property
    def is_single_score(self) -> bool:
        """Whether the output had one score per row."""
        return len(self.headers) == 1 and self.values.shape[1] == 2

    @cached_property
    def column_names(self) -> list[str]:
        """The `normalize_column_name` of each header, or its `normalize_name` if those collide."""
        names = list(map(normalize_column_name, self.headers))
        return names if len(set(names)) == len(names) else list(map(normalize_name, self.headers))

    @property
    def has_numbered_columns(self) -> bool:
        """Whether the columns have only class indices as names, such as LABEL_0 or p1."""
        return all(map(str.isdecimal, self.column_names))

    @property
    def has_integer_predictions(self) -> bool:
        """Whether the output is one column of predicted class indices."""
        return self.is_hard and self.is_partial and self.has_numbered_columns


def wrap_model_logits(classes: Sequence[str], source: str, logits: Any = None) -> ParsedScores:
    """Wrap values that are known to be logits, without detecting their scale.

    Args:
        classes: Name of each output of the model.
        source: Name of the model in messages.
        logits: Shape [rows, classes]. None creates scores with columns but no rows.

    Returns:
        The scores. A single output z becomes the two logits (0, z).

    Raises:
        InputError: If `logits` has the wrong shape or a value that is not finite.
    """
    values = np.empty((0, len(classes))) if logits is None else np.asarray(logits, np.float64)
    if values.shape[1:] != (len(classes),):
        raise InputError(
            f"{source} returned scores of shape {values.shape}, but has {len(classes)} classes. "
            "Return a row for each text, with a logit for each class."
        )
    for row_index in np.flatnonzero(~np.isfinite(values).all(axis=1)):
        raise InputError(
            f"{source} returned NaN or infinity for row {row_index + 1}. Try --precision fp32."
        )
    if len(classes) == 1:
        values = np.column_stack([np.zeros(len(values)), values[:, 0]])
        classes = ["logit"]
    return ParsedScores(source, values, tuple(map(str, classes)), "logits", f"of {source}")


def read_scores(data: Any, input_rows: TableChunk, context: ScoreContext) -> ParsedScores:
    """Read scores that are in a separate table from their rows.

    Args:
        data: Path or in-memory container of the scores.
        input_rows: The first chunk of the rows that were scored.
        context: Information from the task, the options and the rows.

    Returns:
        The scores, with any columns that may identify their rows.

    Raises:
        InputError: If `data` has no valid scores or predictions.
    """
    read_options = context.read_options
    read_spec = TableReadSpec(
        "the model's output",
        context.is_header,
        input_rows,
        column_paths=(*read_options.named_columns, *(read_options.scores or ())),
        encoding=read_options.encoding,
    )
    remaining_chunks = read_table_chunks(data, read_spec)
    first_chunk = next(remaining_chunks)
    chunks = chain([first_chunk], remaining_chunks)
    if logit_columns := find_logit_columns(first_chunk):
        if read_options.scores:
            return _read_logits_file(chunks, infer_score_layout(first_chunk, context).columns)
        return _read_logits_file(chunks, logit_columns)
    layout = infer_score_layout(first_chunk, context)
    id_columns: dict[str, list[str]] = {
        name: [] for name in _find_id_columns(first_chunk, layout, context)
    }

    def collect_ids(chunk: TableChunk) -> TableChunk:
        for name, cells in id_columns.items():
            cells.extend(chunk.get_texts(name))
        return chunk

    scores = extract_scores(map(collect_ids, chunks), first_chunk, layout, context)
    return replace(scores, id_table=replace(first_chunk, columns=id_columns))


def _read_logits_file(chunks: ChunkIterator, names: Sequence[str]) -> ParsedScores:
    """Read the logit columns `names` and the text hashes from the `chunks` of a logits file."""
    blocks = []
    text_hashes = []
    for chunk in chunks:
        blocks.append(read_logit_columns(chunk, names))
        text_hashes += chunk.get_texts(TEXT_HASH_COLUMN)
    logits = np.concatenate(blocks)
    if np.isnan(logits).all():
        raise InputError(f"{chunk.source} has no scores in any row. Run the model again.")
    if len(names) == 1:  # The logit of one class relative to the other.
        logits = np.column_stack([0 * logits, logits])
    headers = tuple(map(chunk.get_header, names))
    return ParsedScores(
        chunk.source,
        replace_infinite_logits(logits),
        headers,
        scale="logits",
        columns_description=",".join(headers),
        id_table=replace(EMPTY_ID_TABLE, columns={TEXT_HASH_COLUMN: text_hashes}),
    )


def extract_scores(
    chunks: ChunkIterator, first_chunk: TableChunk, layout: ScoreLayout, context: ScoreContext
) -> ParsedScores:
    """Parse the scores or predictions of a table with a known layout.

    Args:
        chunks: All chunks of the table, starting with `first_chunk`.
        first_chunk: The chunk from which `layout` was inferred.
        layout: The columns to read, and their structure.
        context: Information from the task, the options and the rows.

    Returns:
        The scores, with an empty `id_table`.

    Raises:
        InputError: If a score is missing or invalid, or the scale is inconsistent.
    """
    is_ranked = False
    if layout.is_hard:
        scores = _read_hard_predictions(chunks, layout)
    else:
        scores = _read_numeric_scores(chunks, layout, context)
        if layout.is_nested and not layout.selected_entries:
            rows = layout.parse_rows(first_chunk, SAMPLE_ROWS)
            # Scores with the key 0 are positional, so their order is meaningful even if sorted.
            is_ranked = 0 not in rows[0] and all(
                (np.diff(parse_floats(list(row.values()))) <= 0).all() for row in rows
            )
    has_header = bool(first_chunk.headers)
    is_positional = (not has_header or layout.is_nested) and "".join(scores.headers).isdecimal()
    headers = layout.selected_entries or map(first_chunk.get_header, layout.columns)
    return replace(
        scores,
        columns_description=",".join(headers) if has_header else "",
        is_unnamed=is_positional and not context.is_from_file,
        is_ranked=is_ranked,
    )


def _find_id_columns(chunk: TableChunk, layout: ScoreLayout, context: ScoreContext) -> list[str]:
    """Return the columns of `chunk` outside `layout` that may identify a row."""
    known_columns = {
        *context.row_columns,
        *find_text_columns(chunk.columns),
        ROW_INDEX_COLUMN,
        normalize_name(context.read_options.id or ROW_INDEX_COLUMN),
    }
    if not chunk.headers:
        known_columns.add("0")
    return [
        name
        for name in chunk.columns
        if name not in layout.columns + layout.class_name_columns
        and (
            name in known_columns
            or is_id_header(chunk.get_header(name))
            or has_id_values(chunk, name)
        )
    ]


def _read_hard_predictions(chunks: ChunkIterator, layout: ScoreLayout) -> ParsedScores:
    """Read the predicted classes in `chunks` as one-hot rows, with a column per distinct class."""
    predictions = LabelColumn("")
    name = layout.columns[0]
    for chunk in chunks:
        if layout.is_nested:
            top_labels = [next(iter(row), None) for row in layout.parse_rows(chunk)]
            chunk = replace(chunk, columns={name: top_labels})
        predictions.add_chunk(chunk, name)
    keys = predictions.normalized_labels
    header_by_key: dict[str, str] = {}
    for key, (label, location) in zip(keys, predictions.first_locations.items(), strict=True):
        if key in ("", "nan"):
            raise InputError(f"{location}: the prediction is missing. Run the model on it again.")
        header = key if key.lstrip("-").isdecimal() else label.removesuffix(".")
        header_by_key.setdefault(key, header)
    codes = predictions.codes
    classes = sorted(header_by_key)
    if len(codes) * len(classes) > MAX_ONE_HOT_CELLS or len(classes) > MAX_COLUMNS:
        raise InputError(
            f"{chunk.source} has {len(classes):,} distinct values in {chunk.get_header(name)}, too "
            f"many to be classes. Select the score columns with {SCORES_OPTION}."
        )
    one_hot_by_code = np.eye(len(classes))[list(map(classes.index, keys))]
    headers = tuple(header_by_key[key] for key in classes)
    return ParsedScores(
        chunk.source, one_hot_by_code[codes], headers, scale="predictions", is_partial=True
    )


def _read_numeric_scores(
    chunks: ChunkIterator, layout: ScoreLayout, context: ScoreContext
) -> ParsedScores:
    """Read the score columns of `layout` from `chunks`, and convert them to logits."""
    headers: dict[str, str] = {}
    blocks = []
    # Chunks without cells, which are kept only to report the location of an invalid row.
    location_chunks = []
    has_missing_scores = False
    for chunk in chunks:
        class_columns = layout.extract_class_columns(chunk, context)
        cells_by_name = {normalize_name(header): cells for header, cells in class_columns.items()}
        headers |= {
            name: header
            for header in class_columns
            if (name := normalize_name(header)) not in headers
        }
        if not headers:
            raise InputError(f"{chunk.format_location(0)} has no scores. {RERUN_SUGGESTION}")
        columns = {
            header: cells_by_name.get(name, [None] * len(chunk)) for name, header in headers.items()
        }
        block = np.column_stack(list(map(parse_floats, columns.values())))
        if not np.isfinite(block).all():
            block = _resolve_missing_scores(block, columns, chunk)
            has_missing_scores = True
        blocks.append(block)
        row_numbers = chunk.row_numbers
        if isinstance(row_numbers, list):
            row_numbers = array("q", row_numbers)  # An array needs less memory than a list.
        location_chunks.append(TableChunk(chunk.source, row_numbers, chunk.location_unit))
    values = np.concatenate([_pad_columns(block, len(headers)) for block in blocks])
    has_named_entries = (
        layout.is_nested and not layout.selected_entries and not "".join(headers).isdecimal()
    )
    if has_named_entries and _is_top_1_only(values, list(headers), context):
        raise InputError(f"{chunk.source} {TOP_1_ONLY_MESSAGE}")
    logits, scale = convert_to_logits(
        values, partial(_format_row_location, location_chunks), context.read_options, layout.columns
    )
    may_be_truncated = has_named_entries or has_missing_scores or len(values) == 1
    is_top_k = may_be_truncated and values.max() <= 0 and np.exp(values).sum(axis=1).max() <= 1.02
    return ParsedScores(
        chunk.source, logits, tuple(headers.values()), scale, is_partial=bool(is_top_k)
    )


def _is_top_1_only(values: FloatArray, names: list[str], context: ScoreContext) -> bool:
    """Return whether the scores `values` for `names` omit classes of non-negligible probability."""
    if len(names) == 1:
        return not parse_class_index(names[0])
    has_missing_mass = len(values) == 1 and values.min() >= 0 and values.sum() < 0.98
    return has_missing_mass and context.read_options.expected_scale not in UNBOUNDED_SCALES


def _format_row_location(chunks: Sequence[TableChunk], row_index: int) -> str:
    """Format the location of `row_index`, which counts across all `chunks`."""
    locations = (chunk.format_location(i) for chunk in chunks for i in range(len(chunk)))
    return next(islice(locations, row_index, None))


def _pad_columns(block: FloatArray, column_count: int) -> FloatArray:
    """Pad `block` to `column_count` with probability 0 for classes that only later chunks list."""
    fill_value = -np.inf if block.max() <= 0 else 0
    return np.pad(block, ((0, 0), (0, column_count - block.shape[1])), constant_values=fill_value)


def _resolve_missing_scores(
    values: FloatArray, columns: Mapping[str, Cells], chunk: TableChunk
) -> FloatArray:
    """Fill the `values` that top-k lists omit from `columns`, and raise for other invalid ones."""
    headers = list(columns)
    missing_mask, omitted_mask = np.zeros((2, *values.shape), bool)
    for i, j in np.argwhere(np.isnan(values)):
        cell = columns[headers[j]][i]
        missing_mask[i, j] = not to_text(cell).strip()
        omitted_mask[i, j] = cell is None
    if missing_mask.any() and not all(map(str.isdecimal, headers)):
        has_one_score_per_row = (missing_mask.sum(axis=1) == len(headers) - 1).all()
        if has_one_score_per_row and not missing_mask.all(axis=0).any():
            raise InputError(f"{chunk.source} {TOP_1_ONLY_MESSAGE}")
        values = fill_missing_scores(values, missing_mask, omitted_mask)
    invalid_mask = (
        np.isnan(values) | (values == np.inf) | np.isinf(values).all(axis=1, keepdims=True)
    )
    if invalid_mask.any():
        empty_rows = np.flatnonzero(missing_mask.all(axis=1))
        i, j = (empty_rows[0], 0) if len(empty_rows) else np.argwhere(invalid_mask)[0]
        description = "missing or NaN" if missing_mask[i, j] else str(columns[headers[j]][i])[:40]
        raise InputError(
            f"{chunk.format_location(i)}: the value for {headers[j]} is {description}, not a "
            f"finite number. {RERUN_SUGGESTION}"
        )
    return values
