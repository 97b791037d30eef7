"""The output types that a repair supports: exclusive classes, independent labels, or one score.

For the last two types, a column of zeros is prepended to the logits. The logits can then be
recovered from their log-softmax, so the training step for classes works for these types too.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.special import expit, logit
from torch import Tensor

from cfdebias.core.arrays import FloatArray, clipped_log, softmax
from cfdebias.core.errors import InputError
from cfdebias.models.classifier import MULTI_LABEL, Classifier
from cfdebias.models.losses import Prediction

RANKING_COMPARISON_COUNT = 8  # number of rows with which each row's scalar score is compared


@dataclass(frozen=True)
class OutputSpec:
    """Outputs that are mutually exclusive classes, and the base class of the other output types.

    Attributes:
        names: Name of each output.
        selected_index: Output of a multi-label model to report metrics for. None means all.
        output_type: Value of `outputs` in `repair.json`.
        zero_column_count: Number of zero columns that precede the logits.
        display_scale: Factor by which scores are multiplied in reports.
    """

    names: list[str]
    selected_index: int | None = None
    output_type = "classes"
    zero_column_count = 0
    display_scale = 100

    def to_scores(self, logits: FloatArray) -> FloatArray:
        """Convert `logits` to the scale on which outputs are averaged and shown: probabilities."""
        return softmax(logits)

    def to_logits(self, scores: FloatArray) -> FloatArray:
        """Convert `scores` back to logits, as the inverse of `to_scores`."""
        return clipped_log(scores)

    def compute_loss(self, batch: Prediction) -> Tensor:
        """Compute the distillation loss of each row of `batch` against its soft target."""
        return _kl_divergence(batch.log_teacher, batch.log_main)

    def compute_decisions(self, logits: FloatArray) -> NDArray[Any]:
        """Convert `logits` to all of the model's discrete decisions, shaped `[row, decision]`."""
        return logits.argmax(axis=1, keepdims=True)

    def compute_reported_decisions(self, logits: FloatArray) -> NDArray[Any]:
        """Convert `logits` to decisions, keeping only that of `selected_index` if it is set."""
        decisions = self.compute_decisions(logits)
        return decisions if self.selected_index is None else decisions[:, [self.selected_index]]

    def predict_classes(self, logits: FloatArray) -> NDArray[Any]:
        """Return the class index of each row of `logits`.

        A scalar or selected output is treated as the logit of the second of two classes.
        """
        columns = logits if self.selected_index is None else logits[:, [0, 1 + self.selected_index]]
        return columns.argmax(axis=1)

    def compute_flips(
        self, logits: FloatArray, edited_logits: FloatArray, reference_logits: FloatArray
    ) -> FloatArray:
        """Measure how much an edit changes the prediction for each row.

        Args:
            logits: Logits before the edit, with shape `[row, output]`.
            edited_logits: Logits after the edit.
            reference_logits: Logits of a sample of rows, which define a scalar output's range.

        Returns:
            For each row, 1 if a reported decision changes and 0 otherwise.
        """
        decisions, edited_decisions = map(self.compute_reported_decisions, (logits, edited_logits))
        return (decisions != edited_decisions).any(axis=1).astype(float)


class MultiLabelOutputSpec(OutputSpec):
    """Independent labels, each with a sigmoid."""

    output_type = "labels"
    zero_column_count = 1

    def to_scores(self, logits: FloatArray) -> FloatArray:
        return expit(logits[:, 1:])

    def to_logits(self, scores: FloatArray) -> FloatArray:
        return np.insert(logit(scores.clip(1e-12, 1 - 1e-12)), 0, 0, axis=1)

    def compute_loss(self, batch: Prediction) -> Tensor:
        log_target, log_predicted = (
            F.pad(_recover_logits(log_probs)[..., None], (1, 0)).log_softmax(-1)
            for log_probs in (batch.log_teacher, batch.log_main)
        )
        return _kl_divergence(log_target, log_predicted).sum(1)

    def compute_decisions(self, logits: FloatArray) -> NDArray[Any]:
        return logits[:, 1:] > 0


class ScalarOutputSpec(OutputSpec):
    """One score, as from a reranker or a reward model. Its sign may be meaningless."""

    output_type = "score"
    display_scale = 1
    zero_column_count = 1

    def to_scores(self, logits: FloatArray) -> FloatArray:
        return logits[:, 1:]

    def to_logits(self, scores: FloatArray) -> FloatArray:
        return np.insert(scores, 0, 0, axis=1)

    def compute_loss(self, batch: Prediction) -> Tensor:
        errors = _recover_logits(batch.log_main) - _recover_logits(batch.log_teacher)
        return errors.square().sum(1)

    def compute_decisions(self, logits: FloatArray) -> NDArray[Any]:
        """Return whether each row of `logits` ranks above each of the next few rows."""
        scores = logits[:, 1]
        offsets = range(1, min(RANKING_COMPARISON_COUNT, len(scores) - 1) + 1) or [0]
        return np.column_stack([scores > np.roll(scores, -offset) for offset in offsets])

    def compute_flips(
        self, logits: FloatArray, edited_logits: FloatArray, reference_logits: FloatArray
    ) -> FloatArray:
        """Return each score's change as a fraction of the score range, as `probe` does.

        The range is from the 5th to the 95th percentile of `reference_logits`.
        """
        low, high = np.percentile(reference_logits[:, 1], [5, 95])
        score_range = max(high - low, 0.01 * abs(high), 1e-9)
        return np.minimum(np.abs(logits - edited_logits)[:, 1] / score_range, 1)


def build_output_spec(classifier: Classifier, selected_output: str | None) -> OutputSpec:
    """Build the output spec for a classifier's problem type.

    Args:
        classifier: The classifier to repair.
        selected_output: Output of a multi-label model to report metrics for. None means all.

    Returns:
        A multi-label, scalar or exclusive-class spec.

    Raises:
        InputError: If `classifier` is a regression model with several outputs.
    """
    names = classifier.classes
    if classifier.problem_type == MULTI_LABEL:
        return MultiLabelOutputSpec(
            names, names.index(selected_output) if selected_output else None
        )
    if len(names) == 1:
        return ScalarOutputSpec(names)
    if classifier.problem_type == "regression":
        raise InputError(
            "A regression model with several outputs cannot be repaired. Pass another model."
        )
    return OutputSpec(names)


def _recover_logits(log_probs: Tensor) -> Tensor:
    """Invert the log-softmax `log_probs` of logits that follow a zero column."""
    return log_probs[:, 1:] - log_probs[:, :1]


def _kl_divergence(log_target: Tensor, log_predicted: Tensor) -> Tensor:
    """Compute KL(target ‖ predicted) over the last axis, from log-probabilities."""
    return (log_target.exp() * (log_target - log_predicted)).sum(-1)
