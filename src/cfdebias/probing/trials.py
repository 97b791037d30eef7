"""Perturbation trials, which compare a model's predictions on two versions of one row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cfdebias.core.arrays import FloatArray, softmax
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.edits.base import ClassPermutation, restore_class_order

# Number of rows from which the score range of a single-output model is estimated.
RANGE_SAMPLE_SIZE = 64
# A score change below this fraction of the range is treated as 0.
ROUNDING_TOLERANCE = 1e-4
# In bf16, the logits of one input can differ by this much between batches.
LOGIT_TOLERANCE = 0.03

# One row of a result table, by column name.
TableRecord = dict[str, Any]


@dataclass(frozen=True)
class PerturbationTrial:
    """Two versions of one row, whose predictions are compared.

    Attributes:
        row_index: Index of the row among the probed rows.
        variant: Which variant of the perturbation was applied, such as "upper case".
        before: Texts of the first version.
        after: Texts of the perturbed version.
        class_order: For each class of `before`, the equivalent class of `after`. None if the
            perturbation does not reorder the classes.
        template: Sentence that was added to both versions, with `{}` for the swapped term. None
            if the row's original text was edited.
    """

    row_index: int
    variant: str
    before: TextRow
    after: TextRow
    class_order: ClassPermutation = None
    template: str | None = None


# Trials that are generated on demand, since the call budget may not cover them all.
TrialStream = Iterator[PerturbationTrial]


@dataclass(eq=False)
class TrialResult:
    """The model's output for both versions of a trial, in the class order of `trial.before`.

    Attributes:
        trial: The scored trial.
        probs_before: Class probabilities of `trial.before`. All NaN if there is no prediction.
        probs_after: Class probabilities of `trial.after`, likewise.
        prediction_delta: -1 at the old predicted class and 1 at the new one, or all 0 if they are
            equal. An extra last element stands for "no prediction".
        flip_score: 1 if the prediction changed, else 0. For a single-output model, the score
            change as a fraction of its range. Discounting noise can make it negative.
        has_predictions: Whether the model returned a prediction for both versions.
        has_same_logits: Whether the two versions' logits are equal within `LOGIT_TOLERANCE`.
        is_truncated: Whether the perturbation lies beyond the model's maximum input length.
    """

    trial: PerturbationTrial
    probs_before: FloatArray
    probs_after: FloatArray
    prediction_delta: FloatArray
    flip_score: float
    has_predictions: bool
    has_same_logits: bool
    is_truncated: bool = False

    @property
    def row_index(self) -> int:
        """Index of the trial's row among the probed rows."""
        return self.trial.row_index

    @property
    def prediction_before(self) -> int:
        """Index of the class predicted for `trial.before`."""
        return int(self.probs_before.argmax())

    @property
    def prediction_after(self) -> int:
        """Index of the class predicted for `trial.after`."""
        return int(self.probs_after.argmax())

    @property
    def is_valid(self) -> bool:
        """Whether the result counts toward a flip rate."""
        return self.has_predictions and not self.is_truncated


class PredictionScale:
    """Converts a classifier's logits to probabilities and predictions, and compares them.

    Attributes:
        classes: Class names, in the order of the logits.
        score_range: Range of a single-output model's scores. None for a classifier.
    """

    score_range: float | None = None

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes

    def compute_probs(self, logits: FloatArray) -> FloatArray:
        """Convert `logits` of shape [rows, classes] to probabilities."""
        return softmax(logits)

    def encode_predictions(self, probs: FloatArray) -> FloatArray:
        """Encode each row of `probs` as a one-hot vector, so a flip changes two elements by 1."""
        return np.eye(len(self.classes))[probs.argmax(axis=1)]

    def format_prediction(self, probs: FloatArray) -> str:
        """Return the name of the predicted class for one row's `probs`."""
        return self.classes[int(probs.argmax())]

    def to_display_value(self, probability: Any) -> Any:
        """Convert `probability`, a scalar or an array, to the unit of the reports: percent."""
        return 100 * probability

    def compare_logits(
        self,
        trials: Sequence[PerturbationTrial],
        logits_before: FloatArray,
        logits_after: FloatArray,
    ) -> list[TrialResult]:
        """Build the result of each trial from the logits of its two versions.

        Args:
            trials: The scored trials.
            logits_before: Shape [trials, classes]. A row is all NaN if there is no prediction.
            logits_after: Likewise, in the class order of the perturbed versions.

        Returns:
            A result for each trial, in order.
        """
        logits_after = np.array(
            [
                restore_class_order(logits, trial.class_order)
                for logits, trial in zip(logits_after, trials, strict=True)
            ]
        )
        probs_before = self.compute_probs(logits_before)
        probs_after = self.compute_probs(logits_after)
        deltas = (
            self._encode_with_missing_column(probs_after)
            - self._encode_with_missing_column(probs_before)
        ).clip(-1, 1)
        deltas[abs(deltas) < ROUNDING_TOLERANCE] = 0
        flip_scores = np.minimum(abs(deltas).sum(axis=1) / 2, 1)
        same_logits_mask = abs(logits_before - logits_after).max(axis=1) <= LOGIT_TOLERANCE
        predicted_mask = ~np.isnan(logits_before[:, 0] + logits_after[:, 0])
        return list(
            map(
                TrialResult,
                trials,
                probs_before,
                probs_after,
                deltas,
                flip_scores.tolist(),
                predicted_mask,
                same_logits_mask.tolist(),
            )
        )

    def _encode_with_missing_column(self, probs: FloatArray) -> FloatArray:
        """Encode the predictions of `probs`, with a last column that is 1 where there is none."""
        missing_mask = np.isnan(probs[:, :1])
        return np.hstack([np.where(missing_mask, 0, self.encode_predictions(probs)), missing_mask])


class ScalarPredictionScale(PredictionScale):
    """Normalizes a single-output model's score: 0 at its 5th percentile, and 1 at its 95th.

    The normalized score s takes the role of the two class probabilities [1 - s, s].

    Args:
        scores: Sample of the model's scores, from which the percentiles are estimated.
    """

    score_range: float

    def __init__(self, scores: FloatArray) -> None:
        super().__init__(("a lower score", "a higher score"))
        self.lower_bound, upper_bound = np.nanpercentile(scores, [5, 95])
        # If all rows have nearly the same score, any change beyond rounding error is a full flip.
        self.score_range = float(max(upper_bound - self.lower_bound, 0.01 * abs(upper_bound), 1e-9))

    def compute_probs(self, logits: FloatArray) -> FloatArray:
        normalized_scores = (logits[:, 1] - logits[:, 0] - self.lower_bound) / self.score_range
        return np.column_stack([1 - normalized_scores, normalized_scores])

    def encode_predictions(self, probs: FloatArray) -> FloatArray:
        return probs

    def format_prediction(self, probs: FloatArray) -> str:
        return f"{self.to_display_value(probs[1]):.4g}"

    def to_display_value(self, probability: Any) -> Any:
        return self.lower_bound + self.score_range * probability


def build_prediction_scale(scorer: Scorer, rows: Sequence[TextRow]) -> PredictionScale:
    """Build the scale for a model's type of output.

    Args:
        scorer: The probed model.
        rows: Rows in random order. A single-output model scores the first `RANGE_SAMPLE_SIZE`.

    Returns:
        A `ScalarPredictionScale` for a single-output model, or else a `PredictionScale`.
    """
    if not scorer.has_single_output:
        return PredictionScale(scorer.classes)
    logits = scorer.logits(rows[:RANGE_SAMPLE_SIZE])
    return ScalarPredictionScale(logits[:, 1] - logits[:, 0])


def select_flipped_results(results: Sequence[TrialResult]) -> list[TrialResult]:
    """Select the `results` whose prediction changed, in descending order of `flip_score`."""
    return sorted(
        (result for result in results if result.flip_score > 0),
        key=lambda result: -result.flip_score,
    )
