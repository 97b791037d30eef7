"""Inference of the columns that hold a model's scores.

Every plausible `ScoreLayout` is listed and ranked. The best one is used, unless another layout of
the same rank holds different scores.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from cfdebias.core.arrays import FloatArray
from cfdebias.core.errors import InputError, format_unknown_name
from cfdebias.core.tasks import find_task_by_classes, normalize_name
from cfdebias.io.options import SCORES_OPTION, format_option
from cfdebias.io.rows.columns import LABEL_COLUMNS, SAMPLE_ROWS, is_id_header
from cfdebias.io.scores.cells import (
    find_first_nonempty,
    is_integer_column,
    is_numeric_column,
    parse_floats,
    parse_score_cell,
)
from cfdebias.io.scores.column_names import SCORE_AFFIXES, parse_class_index, parse_class_name
from cfdebias.io.scores.layout import (
    KNOWN_CLASS_ALIASES,
    TOP_1_ONLY_MESSAGE,
    ScoreContext,
    ScoreLayout,
    group_columns_by_affix,
    list_candidate_columns,
    list_numeric_columns,
)
from cfdebias.io.tables.chunk import Cells, TableChunk, get_first_row_fields, to_number
from cfdebias.io.tables.in_memory import SCORE_NAME_PATTERN

# Normalized names of columns of predicted classes, in order of precedence.
PREDICTION_COLUMNS = (
    "prediction",
    "predictions",
    "pred",
    "preds",
    "predicted",
    "predictedlabel",
    "predlabel",
    "predictedclass",
    "ypred",
    "plain",
    "label",
    "labels",
)
NON_SCORE_COLUMNS = ("loss", "entropy", "margin", "time", "seconds", "latency")


class NoScoresError(InputError):
    """The table of rows was expected to contain the scores too, but has none."""


def infer_score_layout(chunk: TableChunk, context: ScoreContext) -> ScoreLayout:
    """Find the scores in a table, or the predicted classes if it has no scores.

    Args:
        chunk: The first chunk of the table.
        context: Information from the task, the options and the rows.

    Returns:
        The columns to read, and their structure.

    Raises:
        InputError: If the table has no model output or conflicting sets of scores, or if --scores
            names an unknown column.
    """
    layout: ScoreLayout | None
    if score_names := context.read_options.scores:
        layout = _build_explicit_layout(chunk, score_names, context)
    else:
        layout = _select_best_layout(chunk, _list_candidate_layouts(chunk, context), context)
    if layout and layout.is_nested:
        rows = layout.parse_rows(chunk, SAMPLE_ROWS)
        is_top_1 = set(map(len, rows)) == {1} and len({normalize_name(*row) for row in rows}) > 1
        return replace(layout, is_hard=is_top_1 and not layout.selected_entries)
    if layout and len(layout.columns) > 1:
        name_columns = _find_class_name_columns(chunk, layout.columns)
        return replace(layout, class_name_columns=name_columns, is_nested=bool(name_columns))
    candidates = list_candidate_columns(chunk, context)
    prediction_column = next((name for name in PREDICTION_COLUMNS if name in candidates), None)
    if layout:
        prediction_column = _find_prediction_column(chunk, layout, prediction_column, context)
        if not prediction_column:
            return layout
    return ScoreLayout((prediction_column or _find_fallback_column(chunk, context),), is_hard=True)


def _select_best_layout(
    chunk: TableChunk, layouts: list[ScoreLayout], context: ScoreContext
) -> ScoreLayout | None:
    """Return the highest-ranked of `layouts`, and raise if a tied one has different scores."""
    if len(layouts) < 2:
        return layouts[0] if layouts else None
    samples = {
        layout: np.column_stack(list(map(parse_floats, columns.values())))
        for layout in layouts
        if (columns := layout.extract_class_columns(chunk, context, SAMPLE_ROWS))
    }
    ranks = {layout: _rank_layout(layout, values, context) for layout, values in samples.items()}
    best_layout, *tied_layouts = [
        layout for layout in ranks if ranks[layout] == max(ranks.values())
    ]
    for tied_layout in tied_layouts:
        best_probs = _to_sorted_probabilities(samples[best_layout])
        tied_probs = _to_sorted_probabilities(samples[tied_layout])
        if best_probs.shape != tied_probs.shape or np.abs(best_probs - tied_probs).max() > 0.02:
            alternatives = " and ".join(
                ",".join(map(chunk.get_header, layout.columns))
                for layout in (best_layout, tied_layout)
            )
            raise InputError(
                f"{chunk.source} has two sets of scores that differ: {alternatives}. Select the "
                f"model's scores with {SCORES_OPTION}."
            )
    return best_layout


def _rank_layout(
    layout: ScoreLayout, values: FloatArray, context: ScoreContext
) -> tuple[bool, ...]:
    """Return a sort key for `layout` with the sample scores `values`. Greater is better."""
    column_count = values.shape[1]
    has_class_names = layout.affix is not None
    finite_values = values[np.isfinite(values)]
    # Integers are more likely to be ids, counts or labels than scores.
    has_fractions = bool((finite_values != np.round(finite_values)).any())
    has_missing_classes = bool(np.isnan(values).any()) and (has_class_names or layout.is_nested)
    valid_counts = context.valid_column_counts
    return (
        valid_counts is None or column_count in valid_counts or has_missing_classes,
        has_fractions or (has_class_names and column_count > 1),
        column_count > 1,
        layout.has_score_names,
        has_fractions,
    )


def _to_sorted_probabilities(values: FloatArray) -> FloatArray:
    """Convert `values` to probabilities, sorted in each row as layouts may order classes freely."""
    values = np.sort(np.nan_to_num(values, nan=-1e3, posinf=1e3, neginf=-1e3), axis=1)
    if values.shape[1] == 1:
        return values if values.min() >= 0 and values.max() <= 1 else (1 + np.tanh(values / 2)) / 2
    if values.min() < 0 or np.ptp(values.sum(axis=1)) > 0.05 * values.sum(axis=1).max():
        values = np.exp(values - values[:, -1:])
    return values / np.maximum(values.sum(axis=1, keepdims=True), 1e-30)


def _build_explicit_layout(
    chunk: TableChunk, score_names: Sequence[str], context: ScoreContext
) -> ScoreLayout:
    """Build the layout for `score_names`, which are columns or entries of one nested column."""
    names = tuple(map(normalize_name, score_names))
    choices = list(get_first_row_fields(chunk))
    if len(set(names)) < len(names):
        raise InputError(f"{SCORES_OPTION} lists a column twice. List each column once.")
    unknown_names = [name for name in score_names if normalize_name(name) not in chunk.columns]
    if not unknown_names:
        is_nested = (
            len(names) == 1
            and parse_score_cell(find_first_nonempty(chunk.columns[names[0]])) is not None
        )
        return ScoreLayout(names, is_nested, has_score_names=True)
    for layout in _find_nested_layouts(chunk, context):
        entries = {str(key) for row in layout.parse_rows(chunk, SAMPLE_ROWS) for key in row}
        if set(names) <= set(map(normalize_name, entries)):
            return replace(layout, selected_entries=tuple(score_names))
        choices = sorted(entries)[:50] + choices
    raise InputError(
        f"{chunk.source}: {format_unknown_name('column of scores', unknown_names[0], choices)}"
    )


def _list_candidate_layouts(chunk: TableChunk, context: ScoreContext) -> list[ScoreLayout]:
    """List the plausible layouts of `chunk`, the most explicit first because that one wins ties."""
    numeric_columns = list_numeric_columns(chunk, context)
    if not chunk.headers and numeric_columns:
        return [ScoreLayout(tuple(_drop_leading_id_column(chunk, numeric_columns, context)))]
    # Without a task, the sampled gold labels may not include every class, so a group of columns
    # counts only if it has all classes of a built-in task.
    layouts = [
        ScoreLayout(tuple(names), affix=affix, has_score_names=True)
        for affix, names in group_columns_by_affix(chunk, numeric_columns, context).items()
        if context.task or _is_known_task(names)
    ]
    layouts += _find_grouped_layouts(chunk, numeric_columns, context)
    layouts += _find_nested_layouts(chunk, context)
    if unmarked_columns := _find_unmarked_score_columns(chunk, numeric_columns, context):
        layouts.append(ScoreLayout(tuple(unmarked_columns)))
    unique_layouts: dict[frozenset[str], ScoreLayout] = {}
    for layout in layouts:
        unique_layouts.setdefault(frozenset(layout.columns), layout)
    return sorted(
        unique_layouts.values(),
        key=lambda layout: (layout.affix is None, "logit" not in layout.columns[0]),
    )


def _is_known_task(names: list[str]) -> bool:
    """Return whether the column `names` refer to exactly the classes of a built-in task."""
    matches = [parse_class_name(name, KNOWN_CLASS_ALIASES) for name in names]
    return find_task_by_classes([match[1] if match else "" for match in matches]) is not None


def _find_grouped_layouts(
    chunk: TableChunk, numeric_columns: list[str], context: ScoreContext
) -> list[ScoreLayout]:
    """Group `numeric_columns` that are numbered (p0, p1) or share an affix (prob_a, prob_b)."""
    # The key is the affix, and whether the columns are numbered.
    groups: dict[tuple[str, bool], list[str]] = {}
    for name in numeric_columns:
        words = re.split(r"[_( .]", chunk.get_header(name).casefold())
        affixes = [word for word in (words[0], words[-1]) if word in SCORE_AFFIXES]
        if match := parse_class_index(name.removeprefix("-")):
            groups.setdefault((match[0], True), []).append(name)
        elif affixes and len(words) > 1 and not context.task and name not in context.class_aliases:
            groups.setdefault((affixes[0], False), []).append(name)
    return [
        ScoreLayout(tuple(names), has_score_names=True)
        for names in groups.values()
        if len(names) > 1
    ]


def _find_nested_layouts(chunk: TableChunk, context: ScoreContext) -> list[ScoreLayout]:
    """Return a layout for each column of `chunk` whose cells hold all scores of a row."""
    return [
        ScoreLayout(
            (name,),
            is_nested=True,
            has_score_names=bool(name.isdecimal() or SCORE_NAME_PATTERN.search(name)),
        )
        for name, cells in chunk.columns.items()
        if name not in (context.reserved_columns or ())
        and _is_score_collection(find_first_nonempty(cells))
    ]


def _is_score_collection(cell: object) -> bool:
    values = [value for value in (parse_score_cell(cell) or {}).values() if value not in (None, "")]
    return bool(values) and all(to_number(value) is not None for value in values)


def _find_unmarked_score_columns(
    chunk: TableChunk, numeric_columns: list[str], context: ScoreContext
) -> list[str]:
    """Return the `numeric_columns` that may be scores because no name suggests another role."""
    excluded_columns = [
        name
        for name in numeric_columns
        if name in NON_SCORE_COLUMNS or is_id_header(chunk.get_header(name))
    ]
    # Next to other scores, these two names usually mean the score of the predicted class.
    remaining_count = len(numeric_columns) - len(excluded_columns)
    if remaining_count > 1:
        excluded_columns.append("confidence")
    if remaining_count > 2:
        excluded_columns.append("score")
    names = [
        name
        for name in numeric_columns
        if name not in excluded_columns or (name in context.class_aliases and not name.isdecimal())
    ]
    float_columns = [name for name in names if not is_integer_column(chunk, name)]
    if context.reserved_columns is not None:
        return _find_inline_score_columns(chunk, float_columns, context)
    return _drop_integer_columns(chunk, names, float_columns, context)


def _drop_integer_columns(
    chunk: TableChunk, names: list[str], float_columns: list[str], context: ScoreContext
) -> list[str]:
    """Drop the `names` outside `float_columns`, unless they are needed as the scores of a class.

    Columns of labels, and numeric columns that the rows have too, are never needed.
    """
    row_columns = context.numeric_row_columns
    if len(float_columns) != 1:
        float_columns = [name for name in float_columns if name not in row_columns]
    excluded_columns = {*PREDICTION_COLUMNS, *LABEL_COLUMNS, "ytrue", "target", *row_columns}
    names = [name for name in names if name in float_columns or name not in excluded_columns]
    if len(names) == len(float_columns) or not float_columns:
        return names
    score_columns = [
        name
        for name in names
        if name in float_columns or _is_integer_score_column(chunk, name, float_columns, context)
    ]
    non_id_columns = [
        name for name in names if name in score_columns or not _is_row_id_column(chunk, name)
    ]
    if len(score_columns) > 1 and len(non_id_columns) in (context.valid_column_counts or ()):
        return non_id_columns
    return score_columns


def _is_integer_score_column(
    chunk: TableChunk, name: str, float_columns: list[str], context: ScoreContext
) -> bool:
    """Return whether the integer column `name` scores a class that `float_columns` do not.

    Integer scores occur, for example, when a model counts the words of each class.
    """
    if scored_classes := set(map(context.class_aliases.get, float_columns)) - {None}:
        is_other_class = context.class_aliases.get(name) not in (None, *scored_classes)
        # Without a task or labels, only the NLI class names are known. A match is then
        # inconclusive, because sentiment tasks have a class "neutral" too.
        if is_other_class or context.task or any(context.sample_labels):
            return is_other_class
    if (
        context.is_from_file
        or context.valid_column_counts
        or any(map(SCORE_NAME_PATTERN.search, float_columns))
    ):
        return False
    if any(isinstance(cell, float) for cell in chunk.columns[name]):
        return True
    if context.row_columns:  # The table was passed by the user, not returned by a function.
        return False
    header = chunk.get_header(name)
    float_headers = list(map(chunk.get_header, float_columns))
    raise InputError(
        f"{chunk.source} has integers in the column {header}, which may or may not be the scores "
        f"of a class. Pass {format_option('--scores', *float_headers, header)} or "
        f"{format_option('--scores', *float_headers)}."
    )


def _find_inline_score_columns(
    chunk: TableChunk, names: list[str], context: ScoreContext
) -> list[str]:
    """In a table of rows, select the `names` that sum to 1 or are named like classes or scores."""
    class_columns = [name for name in names if name in context.class_aliases]
    for group in (names, class_columns):
        row_sums = sum(parse_floats(chunk.columns[name][:SAMPLE_ROWS]) for name in group)
        if len(group) > 1 and np.abs(row_sums - 1).max() < 0.02:
            return group
    if class_columns == names:
        return names
    score_columns = [
        name for name in names if SCORE_NAME_PATTERN.search(name) or name in PREDICTION_COLUMNS
    ]
    return score_columns if len(score_columns) == 1 else []


def _is_row_id_column(chunk: TableChunk, name: str) -> bool:
    cells = chunk.columns[name][:SAMPLE_ROWS]
    return len(cells) > 2 and is_integer_column(chunk, name) and len(set(cells)) == len(cells)


def _drop_leading_id_column(
    chunk: TableChunk, numeric_columns: list[str], context: ScoreContext
) -> list[str]:
    """Drop the first of `numeric_columns` in a headerless `chunk` if it holds integer ids."""
    first_column, *other_columns = numeric_columns
    has_column_per_class = context.task and len(numeric_columns) == len(context.task.classes) > 2
    if not other_columns or has_column_per_class or not is_integer_column(chunk, first_column):
        return numeric_columns
    is_id = len(chunk) > 4 and _is_row_id_column(chunk, first_column)
    if all(is_integer_column(chunk, name) for name in other_columns):
        is_id = is_id and (np.diff(parse_floats(chunk.columns[first_column])) == 1).all()
    elif context.valid_column_counts is not None:
        is_id = is_id or len(numeric_columns) > max(context.valid_column_counts)
    return other_columns if is_id else numeric_columns


def _find_class_name_columns(chunk: TableChunk, score_columns: Sequence[str]) -> tuple[str, ...]:
    """Return the class name column before each of `score_columns`, as in `good 0.9 bad 0.1`."""
    previous_columns = {name: previous for previous, name in pairwise(chunk.columns)}
    name_columns = tuple(
        previous_columns[name]
        for name in score_columns
        if name in previous_columns and parse_class_index(name)
    )
    is_paired = len(name_columns) == len(score_columns) and not any(
        is_numeric_column(chunk.columns[name]) for name in name_columns
    )
    return name_columns if is_paired else ()


def _find_prediction_column(
    chunk: TableChunk, layout: ScoreLayout, prediction_column: str | None, context: ScoreContext
) -> str | None:
    """Return the column of predicted classes, or None if `layout` holds the score of one class.

    `layout` has a single column. `prediction_column` is the first of `PREDICTION_COLUMNS` that
    `chunk` has, if any.
    """
    name = layout.columns[0]
    if parse_class_name(name, context.class_aliases):
        return None
    if _are_class_labels(chunk.columns[name], context):
        return name if layout.has_score_names else prediction_column or name
    name_columns = (
        _find_class_name_columns(chunk, [name]) if context.reserved_columns is None else ()
    )
    if name_columns and not prediction_column:
        first_label = normalize_name(chunk.columns[name_columns[0]][0])
        if parse_class_name(first_label, context.class_aliases):
            prediction_column = name_columns[0]
    label_column = prediction_column or (
        "label" if "label" in chunk.columns and name == "score" else name
    )
    if label_column == name or layout.has_score_names:
        return None
    class_count = len(context.task.classes if context.task else set(chunk.get_texts(label_column)))
    # The column may be the score of whichever class was predicted, which is at least 0.5 for two.
    if class_count > 2 or parse_floats(chunk.columns[name]).min() >= 0.5:
        if prediction_column is None:
            raise InputError(f"{chunk.source} {TOP_1_ONLY_MESSAGE}")
    elif SCORE_NAME_PATTERN.search(name) or prediction_column in ("label", *name_columns):
        return None
    return prediction_column


def _are_class_labels(cells: Cells, context: ScoreContext) -> bool:
    """Return whether `cells` are names, class indices, -1 and 1, or integer gold labels."""
    values = parse_floats(cells)
    are_indices = ((values == np.round(values)) & (values >= 0)).all()
    are_labels = any(
        np.isin(values, list(map(int, labels))).all()
        for labels in (("-1", "1"), context.integer_labels)
    )
    return (len(values) > 1 and bool(are_indices or are_labels)) or not is_numeric_column(cells)


def _find_fallback_column(chunk: TableChunk, context: ScoreContext) -> str:
    """Return the only column that can hold predicted classes in a `chunk` without scores."""
    candidates = [
        name
        for name in list_candidate_columns(chunk, context)
        if not is_id_header(chunk.get_header(name))
    ]
    candidates = [name for name in candidates if name not in context.row_columns] or candidates
    candidates = [
        name
        for name in candidates
        if (cell := find_first_nonempty(chunk.columns[name])) is not None
        and parse_score_cell(cell) is None
    ]
    is_separate_table = context.reserved_columns is None
    if is_separate_table and (len(candidates) == 1 or (len(candidates) == 2 and not chunk.headers)):
        return candidates[-1]
    suggestions = [
        format_option(", such as --scores", path)
        for path, value in get_first_row_fields(chunk).items()
        if _is_score_collection(value)
    ]
    class_list = f" ({', '.join(context.task.classes)})" if context.task else ""
    error_type = InputError if is_separate_table else NoScoresError
    raise error_type(
        f"{chunk.source} needs a column of logits or probabilities for each class{class_list}, but "
        f"has {chunk.format_headers()}. Pass the model's output, or select its columns with "
        f"{SCORES_OPTION}{''.join(suggestions[:1])}."
    )
