"""Loading of a dataset with a model's scores, for the commands, the library and the workflow.

The steps depend on each other in this order:

1. The first chunk of the rows provides the names that score columns may have.
2. The scores show which columns of the rows are ids.
3. The names of the score columns and the gold labels determine the classes.
4. The gold labels validate any class order that was only assumed.
"""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cfdebias.core.arrays import FloatArray, softmax
from cfdebias.core.dataset import ScoredDataset, TextDataset, encode_label_names
from cfdebias.core.errors import InputError, warn_user
from cfdebias.core.tasks import Task, normalize_name
from cfdebias.io.align.classes import ClassMapping, infer_task_from_labels, resolve_class_mapping
from cfdebias.io.align.rows import RowMatcher
from cfdebias.io.align.single_row import read_single_row
from cfdebias.io.align.validation import check_class_names_match, check_class_order
from cfdebias.io.options import (
    DEFAULT_READ_OPTIONS,
    GOLD_LABELS_OPTION,
    MATCH_BY_INDEX,
    MATCH_BY_POSITION,
    LoadSpec,
    ReadOptions,
    format_name_list,
    format_option,
)
from cfdebias.io.rows.columns import (
    LABEL_COLUMNS,
    ScoreColumnInfo,
    find_first_column,
    find_text_columns,
)
from cfdebias.io.rows.labels import LabelColumn, resolve_gold_labels, sort_if_numeric
from cfdebias.io.rows.reader import ParsedRows, RowReader
from cfdebias.io.scores.cells import is_numeric_column
from cfdebias.io.scores.column_inference import infer_score_layout
from cfdebias.io.scores.layout import ScoreContext
from cfdebias.io.scores.reader import ParsedScores, extract_scores, read_scores
from cfdebias.io.tables.chunk import MAPPING_KEY_COLUMN, ROW_INDEX_COLUMN, to_text
from cfdebias.io.tables.formats import is_path

logger = logging.getLogger("cfdebias.data")
BYTES_LITERAL_PATTERN = re.compile(r"""b(['"]).*\1""")
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class LabeledRows:
    """The rows that the label policy keeps, with their gold labels mapped to classes.

    Attributes:
        class_mapping: The task and the class of each score column.
        dataset: The selected rows.
        selected_indices: Their indices among all rows that were read, or `ALL_ROWS`.
        gold: Each row's index into `class_mapping.scored_task.label_names`, or -1 for no label.
        label_to_class: Class of each normalized gold label.
    """

    class_mapping: ClassMapping
    dataset: TextDataset
    selected_indices: Any
    gold: NDArray[np.int64]
    label_to_class: dict[str, str]


def read_scored_dataset(data: Any, output: Any, load_spec: LoadSpec) -> ScoredDataset:
    """Read a dataset and a model's scores, align them, and log how they were interpreted.

    Args:
        data: The rows: a path, an in-memory table, a single row or a `TextDataset`.
        output: Path or container of the scores, or None if `data` contains them.
        load_spec: The task, the options and the label policy.

    Returns:
        The rows that the label policy keeps, with their probabilities and gold labels.

    Raises:
        InputError: If either input is invalid, or their rows or classes cannot be matched.
    """
    return _read_rows_and_scores(data, output, load_spec)[0]


def read_aligned_logits(
    output: Any, dataset: TextDataset, task: Task, labels: Any = None
) -> tuple[ParsedScores, Task]:
    """Read the logits for every row of a workflow split.

    Args:
        output: Path or container of the scores.
        dataset: The rows that were scored.
        task: The workflow's task.
        labels: Class of each score column, or None to infer it.

    Returns:
        The logits in the row order of `dataset`, and the task that defines their columns: `task`
        or its binary form.

    Raises:
        InputError: If the scores do not match `dataset` and `task`, or a row has none.
    """
    load_spec = LoadSpec(task, ReadOptions(labels=labels))
    scored_dataset, logits = _read_rows_and_scores(dataset, output, load_spec)
    source = scored_dataset.source
    scored_task = scored_dataset.model_task
    for row_index in np.flatnonzero(np.isnan(logits[:, 0])):
        raise InputError(
            f"{source} has no scores for row {row_index + 1:,} of {dataset.source}, but the "
            "workflow needs scores for every row. Run the model on that row again."
        )
    return ParsedScores(source, logits, scored_task.classes, "logits"), scored_task


def read_all_class_logits(output: Any, dataset: TextDataset, task: Task) -> FloatArray:
    """Read the logits of a bias model or a teacher, which must score every class.

    Args:
        output: Path or container of the scores.
        dataset: The rows that were scored.
        task: The workflow's task.

    Returns:
        Shape [rows, classes], in the order of `dataset` and `task.classes`.

    Raises:
        InputError: If the scores do not match `dataset`, or lack a class or a row.
    """
    scores, scored_task = read_aligned_logits(output, dataset, task)
    if scored_task.classes != task.classes:
        raise InputError(f"{scores.source} needs a column for each of {', '.join(task.classes)}.")
    return scores.values


def _read_rows_and_scores(
    data: Any, output: Any, load_spec: LoadSpec
) -> tuple[ScoredDataset, FloatArray]:
    """Return the result of `read_scored_dataset`, and the aligned logits."""
    task = load_spec.task
    read_options = load_spec.read_options
    if (
        task
        and load_spec.y is None
        and (single_row := read_single_row(data, output, task, read_options))
    ):
        rows, scores = single_row
        return join_scores(label_rows(rows, scores, load_spec), scores, load_spec)
    reader = RowReader(data, task, read_options, load_spec.y)
    if output is None or output is data or (is_path(data) and str(data) == str(output)):
        return _read_combined_table(reader, load_spec)
    scores = read_scores(output, reader.first_chunk, _build_score_context(reader, output))
    id_columns = list(scores.id_table.columns)
    if scores.id_table.index is not None or MAPPING_KEY_COLUMN in id_columns:
        id_columns.append(ROW_INDEX_COLUMN)
    id_option = read_options.id
    if id_option == MATCH_BY_POSITION or (id_option == MATCH_BY_INDEX and id_columns):
        id_columns.append(id_option)
    rows = reader.read_rows(ScoreColumnInfo(id_columns, list(map(normalize_name, scores.headers))))
    labeled_rows = label_rows(rows, scores, load_spec)
    score_indices, matched_by = RowMatcher(scores, labeled_rows.dataset).match_rows(id_option)
    return join_scores(labeled_rows, scores, load_spec, score_indices, matched_by)


def _read_combined_table(
    reader: RowReader, load_spec: LoadSpec
) -> tuple[ScoredDataset, FloatArray]:
    """Read the rows and the scores from the table of `reader` in one pass."""
    first_chunk = reader.first_chunk
    context = _build_score_context(reader, None)
    layout = infer_score_layout(first_chunk, context)
    score_info = ScoreColumnInfo(
        classes=list(map(normalize_name, layout.extract_class_columns(first_chunk, context, 9))),
        score_columns=layout.columns + layout.class_name_columns,
    )
    scores = extract_scores(reader.collect_chunks(score_info), first_chunk, layout, context)
    labeled_rows = label_rows(reader.read_rows(), scores, load_spec)
    scored_dataset, logits = join_scores(
        labeled_rows, scores, load_spec, labeled_rows.selected_indices
    )
    # A `transformers` pipeline names its prediction `label`, and that class's probability `score`.
    if (
        reader.columns.label_column == "label"
        and "score" in first_chunk.columns
        and load_spec.y is None
        and not load_spec.read_options.label
        and (logits.argmax(axis=1) == labeled_rows.gold).all()
    ):
        warn_user(
            f"{first_chunk.source}: the column label equals the model's prediction in every row. "
            "If it does not hold the gold labels, select their column with --label."
        )
    return scored_dataset, logits


def _build_score_context(reader: RowReader, output: Any) -> ScoreContext:
    """Build the context for `output` from the first chunk of `reader`; None means one table."""
    chunk = reader.first_chunk
    task = reader.task
    read_options = reader.read_options
    label_column = find_first_column(
        chunk.columns, LABEL_COLUMNS if read_options.label is None else [read_options.label]
    )
    labels = [
        *chunk.class_names.get(label_column or "", ()),
        *chunk.get_text_series(label_column).unique(),
    ]
    if reader.separate_labels:
        labels += reader.separate_labels.first_locations
    if output is not None:
        return ScoreContext(
            task,
            read_options,
            labels,
            row_columns=list(chunk.columns),
            is_from_file=is_path(output),
            numeric_row_columns=[
                name for name, cells in chunk.columns.items() if is_numeric_column(cells[:9])
            ],
        )
    named_columns = (read_options.id, *read_options.extra_columns, *(task.columns if task else ()))
    reserved_columns = {
        *find_text_columns(chunk.columns, task, read_options),
        *map(normalize_name, filter(None, named_columns)),
    }
    # A list in the label column may be the class names for a list of scores.
    if label_column is not None and not isinstance(chunk.columns[label_column][0], list):
        reserved_columns.add(label_column)
    return ScoreContext(
        task,
        read_options,
        labels,
        reserved_columns=reserved_columns,
        is_from_file=is_path(reader.data),
    )


def label_rows(rows: ParsedRows, scores: ParsedScores, load_spec: LoadSpec) -> LabeledRows:
    """Determine the classes, map the gold labels to them, and apply the label policy.

    Args:
        rows: The dataset with its raw gold labels.
        scores: The model's output, of which only the columns are used.
        load_spec: The task, the options and the label policy.

    Returns:
        The selected rows with their labels and the class mapping.

    Raises:
        InputError: If the classes cannot be determined, a label violates the label policy, or
            `scores` has only predicted classes and `load_spec` does not allow that.
    """
    if scores.is_hard and not load_spec.allow_hard_predictions:
        raise InputError(
            f"{scores.source} has only the predicted classes, which suffice for `cfdebias audit`, "
            "but debiasing needs scores for every class, as a pipeline returns with top_k=None."
        )
    gold = rows.gold
    mapping = resolve_class_mapping(scores, gold, len(rows.dataset.fields), load_spec)
    label_classes = resolve_gold_labels(
        gold, mapping.task, load_spec, is_two_class_model=mapping.scored_task is not mapping.task
    )
    if load_spec.label_policy == "known":
        _warn_of_unknown_labels(gold, label_classes)
    label_to_class = _map_labels_to_classes(gold, label_classes)
    if scores.is_partial and load_spec.task is None and not load_spec.read_options.labels:
        check_class_names_match(scores.source, mapping.column_classes, label_to_class)
    dataset, selected_indices = select_labeled_rows(rows, label_classes, load_spec, mapping.task)
    targets = encode_label_names(label_classes, mapping.scored_task)[gold.codes[selected_indices]]
    return LabeledRows(mapping, dataset, selected_indices, targets, label_to_class)


def _warn_of_unknown_labels(gold: LabelColumn, label_classes: list[str]) -> None:
    """Warn if a valid label in `gold` has no class in `label_classes`."""
    valid_labels = gold.valid_labels
    unknown_labels = {
        code: valid_labels[key][:40]
        for code, key in enumerate(gold.normalized_labels)
        if key in valid_labels and not label_classes[code]
    }
    if unknown_labels:
        warn_user(
            f"{gold.source}: {np.isin(gold.codes, list(unknown_labels)).sum():,} row(s) count as "
            "unlabeled, because the model has no class "
            f"{format_name_list(list(unknown_labels.values())[:20])}. If it has that class under "
            f"another name, map the label with {GOLD_LABELS_OPTION}."
        )


def _map_labels_to_classes(gold: LabelColumn, label_classes: list[str]) -> dict[str, str]:
    """Return the nonempty `label_classes` by the normalized labels of `gold`, in sorted order."""
    mapping = {
        key: name for key, name in zip(gold.normalized_labels, label_classes, strict=True) if name
    }
    return {key: mapping[key] for key in sort_if_numeric(sorted(mapping))}


def select_labeled_rows(
    rows: ParsedRows, label_classes: list[str], load_spec: LoadSpec, task: Task | None
) -> tuple[TextDataset, Any]:
    """Assign classes to the rows, and drop unlabeled rows if the label policy requires it.

    Args:
        rows: The dataset with its raw gold labels.
        label_classes: Class for each label code, or "" for none.
        load_spec: Provides the label policy.
        task: The final task. None means a preliminary selection, which does not warn of dropped
            rows.

    Returns:
        The selected rows, and their indices among all rows or `ALL_ROWS`.

    Raises:
        InputError: If labels are required but missing, or if every text is empty.
    """
    dataset = rows.dataset.replace_labels(label_classes, rows.gold.codes)
    policy = load_spec.label_policy
    if policy == "needed" and not any(label_classes):
        option = _suggest_label_option(rows.first_row_fields, task.label_by_alias if task else ())
        raise InputError(f"{dataset.source} has no gold labels. Select their column with {option}.")
    if policy != "unused" and dataset.is_single_text and not any(map(str.strip, dataset.second)):
        raise InputError(
            f"Every text in {dataset.source} is empty. Select the text column with --text."
        )
    if policy not in ("needed", "optional") or all(label_classes) or not any(label_classes):
        return dataset, ALL_ROWS
    indices = np.flatnonzero(np.array(list(map(bool, label_classes)))[rows.gold.codes])
    if task:
        warn_user(
            f"{dataset.source}: left out {len(dataset) - len(indices):,} row(s) without a gold "
            "label."
        )
    return dataset.select_rows(indices), indices


def _suggest_label_option(fields: dict[str, Any], classes: Collection[str]) -> str:
    """Format --label with the first nested path in `fields` that has a label name or a class."""
    for path, cell in fields.items():
        value = normalize_name(to_text(cell))
        _, separator, key = path.rpartition(".")
        if separator and (
            normalize_name(key) in LABEL_COLUMNS or (value in classes and value.isalpha())
        ):
            return format_option("--label", path)
    return "--label"


def join_scores(
    labeled_rows: LabeledRows,
    scores: ParsedScores,
    load_spec: LoadSpec,
    score_indices: Any = ALL_ROWS,
    matched_by: str = MATCH_BY_POSITION,
) -> tuple[ScoredDataset, FloatArray]:
    """Combine rows with their scores, validate the class order, and log a summary.

    Args:
        labeled_rows: The selected rows and the class mapping.
        scores: The model's output.
        load_spec: Provides the task and the label policy.
        score_indices: For each selected row, its row index in `scores`.
        matched_by: Description of how the rows were matched, for the log.

    Returns:
        The scored dataset, and the logits of shape [rows, classes] behind its probabilities.

    Raises:
        InputError: If the row counts differ, or the gold labels contradict an assumed class order.
    """
    mapping = labeled_rows.class_mapping
    dataset = labeled_rows.dataset
    logits = mapping.align_scores(scores)[score_indices]
    if len(logits) != len(dataset):
        raise InputError(f"{scores.source} has {len(logits):,} rows, not {len(dataset):,}.")
    scored_dataset = ScoredDataset(
        mapping.task,
        mapping.scored_task,
        dataset,
        probs=logits if scores.is_hard else softmax(logits),
        gold=labeled_rows.gold,
        column_classes=mapping.export_column_classes(),
        source=scores.source,
        has_hard_predictions=scores.is_hard,
        scale=scores.scale,
    )
    label_to_class = labeled_rows.label_to_class
    if mapping.order_option or load_spec.label_policy != "unused":
        check_class_order(
            scored_dataset, mapping, label_to_class, is_task_inferred=load_spec.task is None
        )
    if len(dataset) > 1 and all(map(BYTES_LITERAL_PATTERN.fullmatch, dataset.get_row_texts(0))):
        warn_user(
            f"{dataset.source} has its texts printed as Python bytes literals, as in PAWS, and "
            "they are read unchanged. Decode each with ast.literal_eval(text).decode()."
        )
    if logger.isEnabledFor(logging.INFO):
        columns = format_name_list(scores.columns_description.split(","), ",")
        # The first column of a single score is its complement, which was not in the input.
        classes = list(mapping.column_classes.values())[scores.is_single_score :]
        _log_read_summary(
            dataset,
            label_to_class,
            f"scores {columns} as {scores.scale} of {format_name_list(classes, ',')}",
            f"matched by {matched_by}",
        )
    return scored_dataset, logits


def read_labeled_dataset(
    data: Any, task: Task | None, read_options: ReadOptions = DEFAULT_READ_OPTIONS, y: Any = None
) -> tuple[Task, TextDataset]:
    """Read a dataset for training. Rows without a gold label are dropped with a warning.

    Args:
        data: A path, an in-memory table or a `TextDataset`.
        task: The task, or None to infer it from the gold labels.
        read_options: The user's options.
        y: The gold labels or the name of their column. None finds the column by `read_options`.

    Returns:
        The task with the dataset's number of texts, and the labeled rows.

    Raises:
        InputError: If the table is invalid, has no gold labels, or has an unknown label.
    """
    load_spec = LoadSpec(task, read_options, "needed", y)
    rows = RowReader(data, task, load_spec.read_options, load_spec.y).read_rows()
    text_count = len(rows.dataset.fields)
    if task:
        task = task.replace_text_count(text_count)
    else:
        task = infer_task_from_labels(rows.gold, text_count, read_options)
    label_classes = resolve_gold_labels(rows.gold, task, load_spec)
    dataset, _ = select_labeled_rows(rows, label_classes, load_spec, task)
    _log_read_summary(dataset, _map_labels_to_classes(rows.gold, label_classes))
    return task, dataset


def _log_read_summary(dataset: TextDataset, label_to_class: dict[str, str], *details: str) -> None:
    """Log one line with the size of `dataset`, `details`, any renamed labels and the fields."""
    row_count = len(dataset)
    parts = [f"{row_count:,} {'row' if row_count == 1 else 'rows'}", *details]
    if renames := {
        key: name for key, name in label_to_class.items() if normalize_name(name) != key
    }:
        parts.append(
            f"gold labels {format_name_list(renames, ',')} as "
            f"{format_name_list(renames.values(), ',')}"
        )
    parts.append(
        f"{'text in column' if dataset.is_single_text else 'texts'} {','.join(dataset.fields)}"
    )
    logger.info("%s", "; ".join(" ".join(part.split()) for part in parts))
