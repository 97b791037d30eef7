"""Inference of the columns that hold a dataset's texts, gold labels and ids."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cfdebias.core.dataset import get_default_field_names
from cfdebias.core.errors import InputError, format_unknown_name
from cfdebias.core.task_metadata import BUILT_IN_METADATA
from cfdebias.core.tasks import BUILT_IN_TASKS, Task, normalize_name
from cfdebias.io.options import DEFAULT_READ_OPTIONS, ReadOptions, format_option
from cfdebias.io.tables.chunk import (
    MAPPING_KEY_COLUMN,
    TableChunk,
    TableReadSpec,
    get_first_row_fields,
    to_list,
    to_number,
    to_text,
)

# Normalized column names that are recognized without an option: those in the published files of
# the built-in tasks, and generic ones.
PAIR_COLUMNS = (
    *(
        tuple(map(normalize_name, pair))
        for metadata in BUILT_IN_METADATA.values()
        for pair in metadata.text_columns
    ),
    ("text1", "text2"),
    ("texta", "textb"),
    ("text", "textpair"),
    ("first", "second"),
)
TEXT_COLUMNS = ("text", "sentence", "sequence")
BUILT_IN_LABEL_COLUMNS = [
    normalize_name(name)
    for metadata in BUILT_IN_METADATA.values()
    for name in metadata.label_columns
]
LABEL_COLUMNS = ("goldlabel", "label", *BUILT_IN_LABEL_COLUMNS, "gold", "labels")
ID_COLUMNS = ("pairid", "id", "idx", "uid", "index")
ID_AND_KEY_COLUMNS = (*ID_COLUMNS, MAPPING_KEY_COLUMN)
EXTRA_COLUMNS = dict(
    item for metadata in BUILT_IN_METADATA.values() for item in metadata.extra_columns.items()
)
BUILT_IN_CLASSES = [
    normalize_name(name) for task in BUILT_IN_TASKS.values() for name in task.label_names
]
ID_HEADER_PATTERN = re.compile(r"(?i:(^|[\W_])(g?u*id|qid|idx|index|key|row)s?\d?$)|[a-z]I[dD]$")
ID_CELL_PATTERN = re.compile(r"(?!-?\d*[.,]\d)[\w.:/#-]{1,80}")
# The number of rows from which the content of a column is inferred.
SAMPLE_ROWS = 200
# The column name of each text field.
TextColumns = tuple[str, ...]


class RowColumns(NamedTuple):
    """The roles of the columns in a table of rows.

    Attributes:
        text_columns: Column of each text field.
        field_names: User-facing name of each text field.
        label_column: Column of the gold labels, or None if there is none.
        extra_columns: Source column of each additional column to keep, by its name in the dataset.
    """

    text_columns: TextColumns
    field_names: tuple[str, ...]
    label_column: str | None
    extra_columns: dict[str, str]


class ScoreColumnInfo(NamedTuple):
    """Information from the scores that helps to infer the columns of the rows.

    Attributes:
        id_columns: Columns of the score table that may identify a row.
        classes: Normalized headers of the score columns, which may be class names.
        score_columns: Columns that hold scores, if the rows and scores are in one table.
    """

    id_columns: Collection[str] = ()
    classes: Collection[str] = ()
    score_columns: Collection[str] = ()


def is_id_header(header: str) -> bool:
    """Return whether `header` is a conventional name for an id column, such as "pairID"."""
    return normalize_name(header) in ID_AND_KEY_COLUMNS or bool(ID_HEADER_PATTERN.search(header))


def has_id_values(chunk: TableChunk, name: str) -> bool:
    """Return whether column `name` of `chunk` starts with unique identifiers or integers."""
    sample = list(map(to_text, to_list(chunk.columns[name][:SAMPLE_ROWS])))
    return len(set(sample)) == len(sample) > 4 and all(map(ID_CELL_PATTERN.fullmatch, sample))


def build_row_read_spec(task: Task | None, read_options: ReadOptions) -> TableReadSpec:
    """Build the specification for reading a table of rows.

    Args:
        task: The task, or None if it is not known yet.
        read_options: The user's options.

    Returns:
        A specification that recognizes a header by its text columns.

    Raises:
        InputError: If `read_options` has both `text` and one of `first` and `second`.
    """
    pair_names = [name for name in (read_options.first, read_options.second) if name is not None]
    if read_options.text and pair_names:
        raise InputError("Pass either --text, or --first and --second.")
    text_names = [name.strip() for name in read_options.text or pair_names]
    is_positional = bool(text_names) and all(map(str.isdecimal, text_names))
    named_columns = read_options.named_columns
    score_names = read_options.scores or ()

    def is_header(cells: Sequence[Any]) -> bool:
        names = [normalize_name(to_text(cell)) for cell in cells]
        if is_positional and names != list(map(str, range(len(names)))):
            return bool(find_text_columns(names, task))
        text_columns = find_text_columns(names, task, read_options)
        return bool(text_columns) and (task is None or task.texts in (None, len(text_columns)))

    has_positional_scores = any(map(str.isdecimal, score_names))
    return TableReadSpec(
        "the input",
        is_header,
        column_paths=(*named_columns, *score_names, *(task.columns if task else ())),
        has_positional_columns=is_positional,
        is_text_only=named_columns == ["0"] == text_names and not has_positional_scores,
        encoding=read_options.encoding,
    )


def find_text_columns(
    columns: Collection[str],
    task: Task | None = None,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> TextColumns:
    """Find the text columns by the options, else by the task, else by conventional names.

    Args:
        columns: Normalized column names of a table.
        task: The task, or None if it is not known yet.
        read_options: The user's options.

    Returns:
        The column of each text field, or an empty tuple if no candidate matches.
    """
    task_columns = list(map(normalize_name, _get_task_text_columns(task)))
    candidates: list[Sequence[str]]
    if read_options.text:
        text_names = read_options.resolve_text_columns(columns).text or ()
        candidates = [list(map(normalize_name, text_names))]
    elif read_options.first or read_options.second:
        pairs = [task_columns, *PAIR_COLUMNS] if len(task_columns) == 2 else PAIR_COLUMNS
        candidates = [
            (
                normalize_name(read_options.first or first),
                normalize_name(read_options.second or second),
            )
            for first, second in pairs
        ]
    elif task_columns and read_options.require_task_columns and not task_columns[0].isdecimal():
        candidates = [task_columns]
    elif task and task.texts == 1:
        candidates = [task_columns, *zip(TEXT_COLUMNS)]
    else:
        candidates = [task_columns, *PAIR_COLUMNS, *zip(TEXT_COLUMNS)]
    for candidate in candidates:
        if candidate and all(name in columns for name in candidate):
            return tuple(candidate)
    return ()


def _get_task_text_columns(task: Task | None) -> Sequence[str]:
    return task.columns[: task.texts or 2] if task else ()


def infer_row_columns(
    chunk: TableChunk, task: Task | None, read_options: ReadOptions, score_info: ScoreColumnInfo
) -> RowColumns:
    """Infer the text, label and extra columns of a table of rows.

    Args:
        chunk: The first chunk of the table.
        task: The task, or None if it is not known yet.
        read_options: The user's options, which take precedence.
        score_info: Information from the scores, if they have been read.

    Returns:
        The role of each column that is used.

    Raises:
        InputError: If a named column is missing, or the text columns are missing or ambiguous.
    """
    read_options = read_options.resolve_text_columns(chunk.columns)
    text_names = tuple(name.strip() for name in read_options.text or ())
    # Tuples have no column names, so --text assigns names to their fields instead of selecting.
    names_tuple_fields = text_names and not (chunk.headers or any(map(str.isdecimal, text_names)))
    if names_tuple_fields:
        read_options = replace(read_options, text=None)
    _check_named_columns(chunk, read_options, score_info)
    if read_options.label and normalize_name(read_options.label) in map(normalize_name, text_names):
        raise InputError(
            f"{chunk.source}: {read_options.label} cannot be both a text column and the label."
        )
    positional_label = None
    text_columns = (
        () if names_tuple_fields else find_text_columns(chunk.columns, task, read_options)
    )
    if text_columns:
        field_names = tuple(map(chunk.get_header, text_columns))
    else:
        text_columns, positional_label = _infer_positional_columns(
            chunk, task, score_info, len(text_names)
        )
        field_names = text_names or _get_tuple_field_names(task, len(text_columns))
    _check_text_columns(chunk, text_columns, field_names, task)

    non_score_columns = set(chunk.columns).difference(score_info.score_columns)
    if len(non_score_columns) == len(text_columns) and not read_options.named_columns:
        return RowColumns(text_columns, field_names, None, {})
    task_labels = task.columns[len(text_columns) :] if task else ()
    label_column = find_first_column(
        non_score_columns.difference(text_columns),
        (read_options.label, *task_labels, positional_label, *LABEL_COLUMNS),
    )
    extra_candidates = _list_extra_columns(chunk, text_columns, read_options, score_info)
    extra_columns = {
        name: source_column
        for name, candidates in extra_candidates.items()
        if (source_column := find_first_column(non_score_columns, candidates)) is not None
    }
    return RowColumns(text_columns, field_names, label_column, extra_columns)


def _check_named_columns(
    chunk: TableChunk, read_options: ReadOptions, score_info: ScoreColumnInfo
) -> None:
    """Raise if `chunk` lacks a column that `read_options` names. The id may be in the scores."""
    for name in read_options.named_columns:
        is_score_id = name == read_options.id and normalize_name(name) in score_info.id_columns
        if normalize_name(name) not in chunk.columns and not is_score_id:
            note = "Columns are numbered from 0. " if name.isdecimal() else ""
            raise InputError(
                f"{chunk.source}: {note}"
                f"{format_unknown_name('column', name, get_first_row_fields(chunk))}"
            )


def _get_tuple_field_names(task: Task | None, text_count: int) -> tuple[str, ...]:
    task_columns = tuple(_get_task_text_columns(task))
    return task_columns if len(task_columns) == text_count else get_default_field_names(text_count)


def find_first_column(columns: Collection[str], candidates: Sequence[str | None]) -> str | None:
    """Return the normalized name of the first of `candidates` that is in `columns`, or None."""
    for candidate in candidates:
        if candidate is not None and (name := normalize_name(candidate)) in columns:
            return name
    return None


def _list_extra_columns(
    chunk: TableChunk,
    text_columns: TextColumns,
    read_options: ReadOptions,
    score_info: ScoreColumnInfo,
) -> dict[str, Any]:
    """Map the dataset name of each extra column to its candidate source columns in `chunk`."""
    names = [
        *filter(None, (read_options.id, *read_options.extra_columns)),
        *(name for name in score_info.id_columns if name not in text_columns),
        *(name for name in chunk.columns if is_id_header(chunk.get_header(name))),
    ]
    if score_info.id_columns:
        names += [
            name
            for name in chunk.columns
            if name not in text_columns and has_id_values(chunk, name)
        ]
    index_name = normalize_name(getattr(chunk.index, "name", None) or "")
    return {
        "id": (read_options.id, *(name for name in ID_AND_KEY_COLUMNS if name != index_name)),
        **EXTRA_COLUMNS,
        **{f":{normalize_name(name)}": [name] for name in names},
    }


def _infer_positional_columns(
    chunk: TableChunk, task: Task | None, score_info: ScoreColumnInfo, text_count: int
) -> tuple[TextColumns, str | None]:
    """Return the text columns of a headerless `chunk`, and any label column after them.

    A `text_count` of 0 means that the user did not specify the number of texts.
    """
    names = [
        name for name in chunk.columns if name.isdecimal() and name not in score_info.score_columns
    ]
    if not names or names != list(map(str, range(len(names)))):
        raise InputError(_format_no_text_error(chunk, task))
    if not text_count:
        task_text_count = task.texts if task else None
        text_count = task_text_count or _count_text_columns(chunk, names, task, score_info.classes)
    if not text_count <= len(names) <= text_count + 1:
        raise InputError(
            f"{chunk.source} has {len(names)} value(s) per row, but needs {text_count} text(s) and "
            "at most one label. Pass the zero-based indices of the text columns, such as --text "
            "0,1 (text= in Python)."
        )
    if len(names) == text_count:
        return tuple(names), None
    *text_columns, last_column = names
    last_cells = chunk.get_texts(last_column)
    if not (
        _are_cells_short(last_cells) or _has_label_values(last_cells, task, score_info.classes)
    ):
        raise InputError(
            f"{chunk.source} has {text_count + 1} texts per row, but needs {text_count}. Pass the "
            "zero-based indices of the text columns, such as --text 0,1 (text= in Python)."
        )
    return tuple(text_columns), last_column


def _count_text_columns(
    chunk: TableChunk, names: list[str], task: Task | None, classes: Collection[str]
) -> int:
    """Count the texts among the columns `names`: all, or all but a label in the last column."""
    if (column_count := len(names)) == 1:
        return 1
    *leading_columns, last_column = names
    last_cells = chunk.get_texts(last_column)
    if column_count == 2:
        return 1 if _has_label_values(last_cells, task, classes) else 2
    known_labels = {*(task.label_by_alias if task else classes), *BUILT_IN_CLASSES, "", "-"}

    def is_label_column(name: str) -> bool:
        cells = chunk.get_texts(name)
        return (
            not any(isinstance(cell, str) for cell in chunk.columns[name])
            or (_are_cells_short(cells) and 2 * len(set(cells)) <= len(cells))
            or known_labels.issuperset(map(normalize_name, set(cells)))
        )

    if is_label_column(last_column):
        # A label column differs from the text column before it. Two similar columns may instead
        # be the two short candidate answers that a judge model compares.
        if not is_label_column(leading_columns[-1]):
            return column_count - 1
    elif not _are_cells_short(last_cells):
        return column_count
    text_option = ",".join(leading_columns)
    raise InputError(
        f"{chunk.source}: the last value of each row, such as {last_cells[0]!r}, may be a text or "
        f"a label. Pass --text {text_option},{last_column} for a text, or --text {text_option} "
        f"--label {last_column} for a label (text= and label= in Python)."
    )


def _are_cells_short(cells: list[str]) -> bool:
    return all(len(cell) <= 40 and len(cell.split()) <= 3 for cell in set(cells))


def _format_no_text_error(chunk: TableChunk, task: Task | None) -> str:
    headers = chunk.format_headers() or "none"
    if (task_columns := _get_task_text_columns(task)) and not task_columns[0].isdecimal():
        missing_columns = ", ".join(
            name for name in task_columns if normalize_name(name) not in chunk.columns
        )
        return (
            f"{chunk.source} has no column {missing_columns}, which the debiaser or task requires; "
            f"it has {headers}. Pass the columns to use for {','.join(task_columns)} to --text."
        )
    return (
        f"{chunk.source} has no recognized text column; it has {headers}. Select one with "
        f"{_suggest_text_option(chunk)}, or several with --text A,B. If it has no header, add a "
        "header, or pass zero-based column indices, such as --text 0 --label 1."
    )


def _suggest_text_option(chunk: TableChunk) -> str:
    """Format --text, with the path of the longest text in the first row if that field is nested."""
    word_counts = {
        path: len(cell.split())
        for path, cell in get_first_row_fields(chunk).items()
        if isinstance(cell, str)
    }
    path = max(word_counts, key=word_counts.__getitem__, default="")
    if path and normalize_name(path) not in chunk.columns:
        return format_option("--text", path)
    return "--text"


def _has_label_values(cells: list[str], task: Task | None, classes: Collection[str]) -> bool:
    """Return whether `cells` are classes or numbers or, without a `task`, short and repeated."""
    unique_cells = set(cells)
    values = set(map(normalize_name, unique_cells)) - {"", "-"}
    known_labels = task.label_by_alias if task else classes
    if all(value in known_labels or to_number(value) is not None for value in values):
        return True
    are_short = max(map(len, values)) <= 40 and all(len(cell.split()) < 3 for cell in unique_cells)
    return not task and are_short and 2 * len(values) <= len(cells)


def _check_text_columns(
    chunk: TableChunk, text_columns: TextColumns, field_names: TextColumns, task: Task | None
) -> None:
    """Raise if `text_columns` repeat, differ in number from the texts of `task`, or hold labels."""
    if len(set(map(normalize_name, field_names))) < len(field_names):
        raise InputError(
            f"{chunk.source}: the text columns ({', '.join(field_names)}) must be distinct."
        )
    if task and task.texts not in (None, len(text_columns)):
        raise InputError(
            f"{chunk.source} has {len(text_columns)} text(s) per row ({', '.join(field_names)}), "
            f"but the task {task.name} takes {task.texts}. Pass that many columns to --text, or "
            "pass each row as a tuple."
        )
    if task and not chunk.headers and chunk.location_unit == "line":  # A file without a header.
        last_column = text_columns[-1]
        if set(map(normalize_name, chunk.get_texts(last_column)[:100])) <= set(task.label_by_alias):
            raise InputError(
                f"{chunk.source}: column {last_column} holds labels, not texts. Columns are "
                "numbered from 0."
            )
