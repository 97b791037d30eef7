"""Rows that are to be scored by a model, and the parsing of that model's outputs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cfdebias.core.arrays import FloatArray, clipped_log
from cfdebias.core.cache import RawOutput
from cfdebias.core.dataset import ScoredDataset, TextDataset
from cfdebias.core.errors import InputError
from cfdebias.core.scorer import TextRow
from cfdebias.core.tasks import Task, normalize_name
from cfdebias.io.align.classes import resolve_class_mapping
from cfdebias.io.align.load import LabeledRows, join_scores, label_rows, select_labeled_rows
from cfdebias.io.options import LABELS_OPTION, LoadSpec, ReadOptions, format_option
from cfdebias.io.rows.labels import ClassNames, LabelColumn, resolve_gold_labels
from cfdebias.io.rows.reader import RowReader
from cfdebias.io.scores.function_output import (
    are_raw_scores,
    get_output_values,
    parse_function_outputs,
    split_function_output,
)
from cfdebias.io.scores.layout import ScoreContext
from cfdebias.io.scores.reader import ParsedScores, wrap_model_logits
from cfdebias.io.tables.chunk import MAX_COLUMNS

MAX_REFERENCE_OUTPUTS = 64


class ModelInputRows:
    """A dataset that a model will score, and the state needed to parse the model's outputs.

    The caller runs the model, and calls `resolve_classes` with the model's class names or its
    first outputs. That call sets the attributes below.

    Args:
        data: The rows: a path, an in-memory table, a single row or a `TextDataset`.
        load_spec: The task, the options and the label policy.

    Attributes:
        labeled_rows: The selected rows with their labels and the class mapping.
        first_scores: The parsed first outputs, which fix the columns and the scale.
        reference_outputs: A sample of the first outputs. It is parsed together with each later
            batch, because a small batch alone may not determine the layout.
        has_raw_scores: Whether the function returns one unbounded number per row, such as a reward.
    """

    labeled_rows: LabeledRows
    first_scores: ParsedScores
    reference_outputs: Sequence[RawOutput] = ()
    has_raw_scores = False

    def __init__(self, data: Any, load_spec: LoadSpec) -> None:
        self.load_spec = load_spec
        reader = RowReader(data, load_spec.task, load_spec.read_options, load_spec.y)
        self.parsed_rows = reader.read_rows()
        self.sample_labels = list(self.parsed_rows.gold.first_locations)[:MAX_COLUMNS]

    def select_rows_to_score(self) -> TextDataset:
        """Return the rows that the label policy keeps, as far as is known without the classes."""
        gold = self.parsed_rows.gold
        if task := self.load_spec.task:
            # The model may turn out to be binary, so two-class labels are not an error yet.
            label_classes = resolve_gold_labels(gold, task, self.load_spec, is_two_class_model=True)
        else:
            valid_labels = gold.valid_labels
            label_classes = [key if key in valid_labels else "" for key in gold.normalized_labels]
        return select_labeled_rows(self.parsed_rows, label_classes, self.load_spec, None)[0]

    def split_output(self, output: Any, texts: Sequence[TextRow], source: str) -> list[RawOutput]:
        """Split the `output` of the function named `source` into one output per row of `texts`."""
        return split_function_output(output, texts, source, self._build_score_context())

    @staticmethod
    def validate_logits(
        output: Any, row_count: int, classes: ClassNames, source: str
    ) -> FloatArray:
        """Validate the output of a model that declares its classes.

        Args:
            output: The logits that the model returned.
            row_count: Number of rows that were passed to the model.
            classes: The model's class names.
            source: Name of the model in messages.

        Returns:
            The logits as an array of shape [row_count, classes].

        Raises:
            InputError: If `output` has another shape, or a value that is not finite.
        """
        logits = wrap_model_logits(classes, source, output).values
        if len(logits) != row_count:
            raise InputError(
                f"{source} has {len(logits):,} rows for {row_count:,} texts. Return one row of "
                "scores for each text, in order."
            )
        return logits[:, -len(classes) :]

    def parse_outputs(
        self, outputs: Sequence[RawOutput], source: str, classes: ClassNames
    ) -> ParsedScores:
        """Parse per-row model outputs as one table of scores.

        Args:
            outputs: Rows of logits if `classes` is not empty. Otherwise results of `split_output`,
                or None for a row without a prediction.
            source: Name of the model in messages.
            classes: The model's class names, or empty if it declares none.

        Returns:
            One row of scores per output, which is NaN for a row without a prediction.

        Raises:
            InputError: If all outputs are None, or they are not valid scores or predictions.
        """
        if classes:
            logits = np.array(outputs, np.float64).reshape(len(outputs), len(classes))
            scores = wrap_model_logits(classes, source, np.nan_to_num(logits))
            scores.values[np.isnan(logits).any(axis=1)] = np.nan
            return scores
        valid_indices = [i for i, output in enumerate(outputs) if output is not None]
        batch = [*(outputs[i] for i in valid_indices), *self.reference_outputs]
        if not batch:
            raise InputError(f"{source} is None for every row. Return scores, or a class.")
        if self.has_raw_scores:
            scores = wrap_model_logits(["score"], source, list(map(get_output_values, batch)))
        else:
            scores = parse_function_outputs(batch, source, self._build_score_context())
        values = np.full((len(outputs), scores.values.shape[1]), np.nan)
        values[valid_indices] = scores.values[: len(valid_indices)]
        return replace(scores, values=values)

    def _build_score_context(self) -> ScoreContext:
        scale = self.first_scores.scale if hasattr(self, "first_scores") else None
        return ScoreContext(
            self.load_spec.task,
            replace(self.load_spec.read_options, expected_scale=scale),
            self.sample_labels,
        )

    def resolve_classes(
        self, outputs: Sequence[RawOutput], source: str, classes: ClassNames
    ) -> None:
        """Determine the classes, their order and the scale for all later outputs.

        Args:
            outputs: The model's first outputs. May be empty if `classes` is not.
            source: Name of the model in messages.
            classes: The model's class names, or empty if it declares none.

        Raises:
            InputError: If the outputs are invalid, or do not match the task or the gold labels.
        """
        load_spec = self.load_spec
        read_options = load_spec.read_options
        valid_outputs = [] if classes else [output for output in outputs if output is not None]
        allows_raw_scores = load_spec.allow_hard_predictions and load_spec.label_policy != "needed"
        self.has_raw_scores = allows_raw_scores and are_raw_scores(valid_outputs)
        scores = self.parse_outputs(outputs, source, classes)
        if scores.is_hard and scores.is_partial:
            labels = read_options.labels or ()
            are_labels = set(map(normalize_name, scores.headers)) <= set(
                map(normalize_name, labels)
            )
            if are_labels and not scores.has_numbered_columns:
                # The predictions are class names, so --labels only adds the classes not predicted.
                scores = _add_missing_classes(scores, labels)
                load_spec = replace(load_spec, read_options=replace(read_options, labels=None))
            scores = _add_missing_classes(scores, (read_options.choices or {}).values())
        self.first_scores = scores
        self.reference_outputs = valid_outputs[:: 1 + len(valid_outputs) // MAX_REFERENCE_OUTPUTS]
        self.labeled_rows = label_rows(self.parsed_rows, scores, load_spec)

    def align_logits(self, scores: ParsedScores) -> FloatArray:
        """Arrange any output of the same model by the classes that `resolve_classes` determined.

        Args:
            scores: A result of `parse_outputs`.

        Returns:
            Logits of shape [rows, classes]. Predicted classes become clipped log-probabilities.

        Raises:
            InputError: If `scores` has a class that the first outputs and the task lack.
        """
        mapping = self.labeled_rows.class_mapping
        if scores.is_hard and not scores.has_numbered_columns:
            known_names = {*self.first_scores.column_names, *mapping.task.label_by_alias}
            if new_names := [name for name in scores.column_names if name not in known_names]:
                option = format_option("--labels", *mapping.scored_task.classes, *new_names)
                raise InputError(
                    f"{scores.source} now has {new_names[0]!r}, which was not among its first "
                    f"predictions. List every class with {LABELS_OPTION}, such as {option}."
                )
        # The columns differ between batches of ranked lists or of predicted classes.
        if scores.headers != self.first_scores.headers:
            load_spec = LoadSpec(
                mapping.task,
                replace(self.load_spec.read_options, labels=None),
                saved_column_classes=mapping.export_column_classes() | mapping.column_classes,
            )
            rows = self.parsed_rows
            mapping = resolve_class_mapping(scores, rows.gold, len(rows.dataset.fields), load_spec)
        values = mapping.align_scores(scores)
        return clipped_log(values) if scores.is_hard else values

    def build_scored_dataset(self, scores: ParsedScores) -> ScoredDataset:
        """Combine the selected rows with `scores`, which has one row for each of them."""
        return join_scores(self.labeled_rows, scores, self.load_spec)[0]


def _add_missing_classes(predictions: ParsedScores, classes: Iterable[str]) -> ParsedScores:
    """Add a zero column to the one-hot `predictions` for each of `classes` that never occurs."""
    predicted_classes = set(map(normalize_name, predictions.headers))
    missing_classes = [name for name in classes if normalize_name(name) not in predicted_classes]
    values = np.pad(predictions.values, ((0, 0), (0, len(missing_classes))))
    return replace(predictions, values=values, headers=(*predictions.headers, *missing_classes))


def check_model_classes(
    classes: ClassNames, model_name: str, dataset: TextDataset, task: Task, labels: Any
) -> None:
    """Check, before a model is run, that its outputs can be mapped to the classes of a task.

    Args:
        classes: Name of each output of the model.
        model_name: Name of the model in messages.
        dataset: The rows to score.
        task: The task.
        labels: Class of each output, or None to infer it from `classes`.

    Raises:
        InputError: If the outputs do not match the classes of `task`.
    """
    resolve_class_mapping(
        wrap_model_logits(classes, model_name),
        LabelColumn(dataset.source),
        len(dataset.fields),
        LoadSpec(task, ReadOptions(labels=labels)),
    )
