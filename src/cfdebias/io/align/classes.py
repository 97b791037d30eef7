"""Mapping of score columns to classes, and inference of the task if none is specified."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cfdebias.core.arrays import FloatArray
from cfdebias.core.errors import InputError, format_unknown_name, warn_user
from cfdebias.core.tasks import BUILT_IN_TASKS, Task, infer_task, normalize_name
from cfdebias.io.options import (
    GOLD_LABELS_OPTION,
    LABELS_OPTION,
    LoadSpec,
    ReadOptions,
    format_name_list,
    format_option,
    suggest_classes,
)
from cfdebias.io.rows.labels import (
    BOOLEAN_LABELS,
    DECIMAL_PATTERN,
    LabelColumn,
    check_ambiguous_minus_one,
    get_explicit_classes,
    sort_if_numeric,
)
from cfdebias.io.scores.column_names import (
    normalize_column_name,
    parse_class_name,
    strip_common_affix,
)
from cfdebias.io.scores.normalize import replace_infinite_logits
from cfdebias.io.scores.reader import ParsedScores
from cfdebias.io.tables.chunk import MAX_COLUMNS

# The class of each score column by its `normalize_column_name`, in column order.
ColumnClasses = dict[str, str]
# The class of each unnamed score column, or None if the order is not known.
ColumnClassOrder = Sequence[str] | None


@dataclass(frozen=True)
class ClassMapping:
    """The correspondence between a model's score columns and the classes of a task.

    Attributes:
        task: The specified or inferred task.
        scored_task: `task`, or its binary form if the model scores only that.
        column_classes: Class of each score column, in column order.
        order_option: If the class order was only assumed, the option that would specify it.
        is_ranked: Whether each row of the output is sorted by score.
        has_named_columns: Whether the classes came from the names of the columns.
    """

    task: Task
    scored_task: Task
    column_classes: ColumnClasses
    order_option: str | None = None
    is_ranked: bool = False
    has_named_columns: bool = False

    def align_scores(self, scores: ParsedScores) -> FloatArray:
        """Arrange score columns in the class order of `scored_task`.

        Args:
            scores: Scores with the columns of `column_classes`.

        Returns:
            Logits, or one-hot predictions, of shape [rows, classes]. Columns of the same class are
            merged, and a class without a column gets a negligible probability.
        """
        column_classes = list(self.column_classes.values())
        classes = self.scored_task.classes
        if sorted(column_classes) == sorted(classes):
            return scores.values[:, list(map(column_classes.index, classes))]
        groups = [
            scores.values[:, [column_class == name for column_class in column_classes]]
            for name in classes
        ]
        if scores.is_hard:
            return np.column_stack([group.sum(axis=1) for group in groups])
        return replace_infinite_logits(
            np.column_stack([np.logaddexp.reduce(group, axis=1) for group in groups])
        )

    def export_column_classes(self) -> ColumnClasses:
        """Return `column_classes` as a debiaser stores them, in the order that --labels uses."""
        column_classes = self.column_classes
        classes = self.scored_task.classes
        if sorted(column_classes.values()) != sorted(classes):
            return {normalize_name(name): name for name in classes}
        if self.is_ranked and not all(map(str.isdecimal, column_classes)):
            return dict(sorted(column_classes.items(), key=lambda item: classes.index(item[1])))
        return {name: column_classes[name] for name in sort_if_numeric(column_classes)}


def resolve_class_mapping(
    scores: ParsedScores, gold: LabelColumn, text_count: int, load_spec: LoadSpec
) -> ClassMapping:
    """Determine the class of each score column, and the task if `load_spec` has none.

    In order of precedence, the classes come from --labels, a debiaser's saved column classes, the
    column names, or a conventional order.

    Args:
        scores: The model's output.
        gold: The raw gold labels.
        text_count: Number of text fields per row.
        load_spec: Provides the task, the options and the saved column classes.

    Returns:
        The task and the class of each column.

    Raises:
        InputError: If the classes cannot be determined, or do not match the task.
    """
    task = load_spec.task
    read_options = load_spec.read_options
    class_order = order_option = None
    if task is None:
        task, class_order, order_option = _infer_task_from_scores(
            scores, gold, text_count, read_options
        )
    task = task.replace_text_count(text_count)
    saved_classes = {
        normalize_column_name(header): class_name
        for header, class_name in load_spec.saved_column_classes.items()
    }
    is_order_assumed = False
    if scores.is_single_score:
        column_classes, is_order_assumed = _map_single_score(
            scores, task, read_options.labels or class_order, saved_classes
        )
    elif read_options.labels is not None:
        column_classes = _map_columns_from_option(scores, task, read_options)
    else:
        if scores.has_integer_predictions and not class_order:
            explicit_classes = get_explicit_classes(gold, read_options.gold_labels)
            class_order = explicit_classes or _get_numbered_classes(scores, task)
        column_classes, is_order_assumed = _infer_column_classes(
            scores, task, class_order, saved_classes
        )
    return ClassMapping(
        task,
        scored_task=_resolve_scored_task(scores, task, list(column_classes.values())),
        column_classes=column_classes,
        order_option=order_option or (LABELS_OPTION if is_order_assumed else None),
        is_ranked=scores.is_ranked,
        has_named_columns=not (scores.has_numbered_columns or read_options.labels),
    )


def _resolve_scored_task(scores: ParsedScores, task: Task, classes: list[str]) -> Task:
    """Return `task` or its binary form, whichever has the `classes` of the score columns."""
    is_binary = task.rest_class in classes and set(classes) <= {task.bias_class, task.rest_class}
    scored_task = task.to_binary() if is_binary and task.rest_class not in task.classes else task
    is_valid_subset = scores.is_partial and set(classes) <= set(scored_task.classes)
    if sorted(classes) != sorted(scored_task.classes) and not is_valid_subset:
        raise InputError(
            f"{scores.source} has scores for {', '.join(classes)}, but {task.name} needs one "
            f"column each for {', '.join(task.classes)}. Check the task, or correct the names with "
            f"{LABELS_OPTION}."
        )
    return scored_task


def _look_up_class(label: object, task: Task) -> str:
    if (alias := normalize_name(label)) not in task.label_by_alias:
        raise InputError(format_unknown_name("class among the labels", label, task.label_names))
    return task.label_by_alias[alias]


def _map_columns_by_order(
    scores: ParsedScores, labels: Sequence[str], task: Task
) -> ColumnClasses | None:
    """Assign `labels` to the columns of `scores` in order, or return None if the counts differ."""
    names = scores.column_names
    classes = [_look_up_class(label, task) for label in labels]
    # Some classes may never be predicted, and then have no column.
    if scores.has_integer_predictions and max(map(int, names)) < len(classes):
        return {name: classes[int(name)] for name in names}
    class_by_name = dict(zip(sort_if_numeric(names), classes, strict=False))
    return {name: class_by_name[name] for name in names} if len(names) == len(classes) else None


def _map_columns_by_name(scores: ParsedScores, task: Task) -> ColumnClasses | None:
    """Map each column of `scores` to the class in its header, or return None if one has none."""
    column_classes = {}
    for name, header in zip(scores.column_names, scores.headers, strict=True):
        if not (match := parse_class_name(normalize_name(header), task.label_by_alias)):
            return None
        column_classes[name] = match[1]
    return column_classes


def _map_columns_from_option(
    scores: ParsedScores, task: Task, read_options: ReadOptions
) -> ColumnClasses:
    """Map the columns of `scores` to classes by `read_options.labels`."""
    labels = read_options.labels or ()
    column_classes = _map_columns_by_order(scores, labels, task)
    header_classes = None if scores.has_numbered_columns else _map_columns_by_name(scores, task)
    if scores.is_ranked and header_classes:
        warn_user(
            f"{scores.source} names the class of every score, so {LABELS_OPTION} has no effect."
        )
        return header_classes
    if column_classes is None:
        raise InputError(
            f"{scores.source} has {len(scores.headers)} columns of scores "
            f"({format_name_list(scores.headers)}), but {len(labels)} labels were passed. Pass one "
            "label per column, or select the columns with --scores."
        )
    # --scores and --labels of equal length correspond item by item, even for numbered columns.
    if len(read_options.scores or ()) == len(labels):
        classes = (_look_up_class(label, task) for label in labels)
        column_classes = dict(zip(column_classes, classes, strict=True))
    if header_classes not in (None, column_classes):
        warn_user(f"The specified labels override the class names in {scores.source}.")
    return column_classes


def _infer_column_classes(
    scores: ParsedScores, task: Task, class_order: ColumnClassOrder, saved_classes: ColumnClasses
) -> tuple[ColumnClasses, bool]:
    """Return the class of each column of `scores`, and whether their order is only assumed."""
    names = scores.column_names
    is_array = scores.is_unnamed and not scores.has_integer_predictions
    if saved_classes.keys() >= set(names) and (
        scores.is_partial or len(names) == len(saved_classes)
    ):
        return {name: saved_classes[name] for name in names}, False
    if not is_array and (column_classes := _map_columns_by_name(scores, task)):
        return column_classes, False
    if is_array and class_order is None:
        scored_task = task.to_binary() if task.rest_class and len(names) == 2 else task
        saved_order = [saved_classes[name] for name in sort_if_numeric(saved_classes)]
        class_order = saved_order or scored_task.classes
    if class_order and (column_classes := _map_columns_by_order(scores, class_order, task)):
        return column_classes, True
    if is_array:
        raise InputError(
            f"{scores.source} has {len(names)} numbers per row, but needs one for each of "
            f"{', '.join(class_order or ())}. Check the task, and remove any id column."
        )
    suggested_classes = (
        task.classes
        if scores.has_numbered_columns
        else suggest_classes(names, task.classes).values()
    )
    raise InputError(
        f"Cannot infer the class of each column of {scores.source} "
        f"({format_name_list(scores.headers)}). Pass the classes in order with {LABELS_OPTION}, "
        f"such as {format_option('--labels', *suggested_classes)}. If these columns are not the "
        "scores, select the scores with --scores."
    )


def _get_numbered_classes(scores: ParsedScores, task: Task) -> ColumnClassOrder:
    """Return the classes of `task` by integer label, or None if `scores` may be binary."""
    classes = [task.label_by_alias.get(str(i), "") for i in range(len(task.classes))]
    may_be_binary = task.rest_class and scores.column_names == ["0", "1"]
    return classes if all(classes) and not may_be_binary else None


def _map_single_score(
    scores: ParsedScores, task: Task, class_order: ColumnClassOrder, saved_classes: ColumnClasses
) -> tuple[ColumnClasses, bool]:
    """Map the two columns that a single score per row expands to: its complement and the score.

    By default, the score belongs to the class that its header names, or else to class 1.

    Returns:
        The class of each of the two columns, and whether their order is only assumed.
    """
    classes = task.classes if len(task.classes) == 2 else task.to_binary().classes
    name = scores.column_names[0]
    header = normalize_name(scores.headers[0])
    match = None if header.isdecimal() else parse_class_name(header, task.label_by_alias)
    if name == "0" and not header.isdecimal():  # A header such as prob_0.
        names = ["1", "0"]
        match = None
    else:
        names = [f"not{name}", name] if match else ["0", "1"]
    score_name = names[1]
    scored_class = match[1] if match else None
    is_assumed = False
    if class_order and len(class_order) <= 2:
        scored_class = _look_up_class(class_order[0 if score_name == "0" else -1], task)
    elif score_name in saved_classes and len(saved_classes) == 2:
        scored_class = saved_classes[score_name]
    elif not match and len(task.classes) == 2 and not class_order:
        scored_class = task.label_by_alias.get(score_name, classes[int(score_name)])
        is_assumed = score_name not in task.label_by_alias
    if scored_class not in classes or (len(task.classes) > 2 and task.rest_class is None):
        option = format_option("--labels", *classes[::-1])
        suggestion = f" If it is the score of {classes[0]}, pass {option}."
        raise InputError(
            f"{scores.source} has one score per row, but {task.name} needs a column of logits or "
            f"probabilities for each class ({format_name_list(task.classes)})."
            f"{suggestion if task.rest_class else ''}"
        )
    other_class = classes[scored_class == classes[0]]
    return dict(zip(names, (other_class, scored_class), strict=True)), is_assumed


def _infer_task_from_scores(
    scores: ParsedScores, gold: LabelColumn, text_count: int, read_options: ReadOptions
) -> tuple[Task, ColumnClassOrder, str | None]:
    """Infer the task from `scores` and `gold`.

    Returns:
        The task, the class order if the columns have no names, and, if an order was only assumed,
        the option that would specify it.
    """
    gold_labels = gold.valid_labels
    explicit_classes = get_explicit_classes(gold, read_options.gold_labels)
    gold_classes = explicit_classes or _get_gold_class_names(scores, gold_labels, read_options)
    has_class_names = read_options.labels or not (
        scores.is_single_score or scores.has_numbered_columns
    )
    class_order = None
    if has_class_names:
        classes = _infer_named_classes(scores, gold_classes, read_options)
    elif gold_classes:
        classes = gold_classes
        class_order = _infer_class_order(scores, gold_classes, explicit_classes)
    else:
        classes, class_order = _infer_numbered_classes(scores, list(gold_labels))
    if len(set(map(normalize_name, classes))) < max(2, len(classes)):
        raise InputError(
            f"{scores.source} does not have two or more distinct classes ({', '.join(classes)}). "
            f"Pass the classes with {LABELS_OPTION}, or pass a task."
        )
    task = infer_task(classes, text_count)
    if task.name in BUILT_IN_TASKS:
        # A built-in task defines its class order and its integer labels.
        return task, class_order if explicit_classes else None, None
    if not (
        gold_classes
        or gold_labels.keys() <= task.label_by_alias.keys()
        or "".join(classes).isdecimal()
    ):
        # With named scores, integer gold labels are column indices, as in a model's `id2label`.
        aliases = {str(i): name for i, name in enumerate(classes)}
        return replace(task, aliases=aliases), class_order, GOLD_LABELS_OPTION
    is_order_assumed = not has_class_names and (class_order is not None or not gold_classes)
    return task, class_order, LABELS_OPTION if is_order_assumed and gold_labels else None


def _get_gold_class_names(
    scores: ParsedScores, gold_labels: dict[str, str], read_options: ReadOptions
) -> list[str]:
    """Return `gold_labels` as class names, or none if they are indices or continuous values."""
    if all(key.isdecimal() or key in BOOLEAN_LABELS for key in gold_labels):
        return []
    fractions = set(filter(DECIMAL_PATTERN.fullmatch, gold_labels))
    if (
        fractions
        and fractions.isdisjoint(map(normalize_name, read_options.labels or scores.headers))
        and (scores.is_partial or len(gold_labels) != scores.values.shape[1])
    ):
        return []
    return [gold_labels[key] for key in sort_if_numeric(sorted(gold_labels))]


def _infer_named_classes(
    scores: ParsedScores, gold_classes: list[str], read_options: ReadOptions
) -> list[str]:
    """Return the classes from --labels or the headers of `scores`, spelled like `gold_classes`."""
    gold_by_key = {normalize_name(name): name for name in gold_classes}
    are_gold_classes = gold_by_key.keys() >= set(map(normalize_name, scores.headers))
    names = read_options.labels or (
        scores.headers if are_gold_classes else strip_common_affix(scores.headers)
    )
    classes = [gold_by_key.get(normalize_name(name), name) for name in names]
    if scores.is_partial or len(classes) == 1:
        classes = sorted({*classes, *gold_classes}, key=normalize_name)
    if scores.is_ranked and not read_options.labels:
        classes.sort(key=normalize_name)
    return sort_if_numeric(classes)


def _infer_class_order(
    scores: ParsedScores, classes: list[str], explicit_classes: list[str]
) -> ColumnClassOrder:
    """Return the conventional order of `classes` for the unnamed columns of `scores`, if any."""
    if scores.is_single_score:
        aliases = {normalize_name(name): name for name in classes}
        return None if parse_class_name(normalize_name(scores.headers[0]), aliases) else classes
    if explicit_classes:
        return explicit_classes
    # scikit-learn orders its columns by the sorted class labels.
    return sort_if_numeric(sorted(classes)) if scores.is_unnamed or scores.is_hard else None


def _infer_numbered_classes(
    scores: ParsedScores, gold_labels: list[str]
) -> tuple[list[str], ColumnClassOrder]:
    """Return the classes and any assumed order when the columns and `gold_labels` are numbers."""
    names = ["0", "1"] if scores.is_single_score else scores.column_names
    if scores.is_partial:
        return sort_if_numeric({*names, *filter(str.isdecimal, gold_labels)}), None
    if (
        len(gold_labels) == len(names)
        and all(map(str.isdecimal, gold_labels))
        and set(gold_labels) != set(names)
    ):
        # The labels are not the column indices, as with ratings of 1 to 5 stars.
        classes = sort_if_numeric(gold_labels)
        return classes, classes
    return sort_if_numeric(set(names)), None


def infer_task_from_labels(gold: LabelColumn, text_count: int, read_options: ReadOptions) -> Task:
    """Infer the task of a dataset that has no scores.

    Args:
        gold: The raw gold labels.
        text_count: Number of text fields per row.
        read_options: Provides --gold-labels.

    Returns:
        A built-in task if the classes match one, and otherwise a custom task.

    Raises:
        InputError: If there are fewer than 2 or more than `MAX_COLUMNS` classes, or if the label
            -1 is ambiguous.
    """
    gold_labels = gold.valid_labels
    if not (classes := get_explicit_classes(gold, read_options.gold_labels)):
        check_ambiguous_minus_one(gold, sort_if_numeric({*gold_labels, "-1"}))
        classes = sort_if_numeric(
            [key if key.isdecimal() else gold_labels[key] for key in sorted(gold_labels)]
        )
        if any(map(DECIMAL_PATTERN.fullmatch, gold_labels)):
            # `resolve_gold_labels` then raises an error that suggests ranges for these classes.
            classes = ["0", "1"]
    if not 2 <= len(classes) <= MAX_COLUMNS:
        raise InputError(
            f"{gold.source} needs gold labels of 2 to {MAX_COLUMNS:,} classes, but has "
            f"{format_name_list(classes) or 'none'}. Select the label column with --label."
        )
    return infer_task(classes, text_count)
