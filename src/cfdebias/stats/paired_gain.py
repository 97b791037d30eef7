"""The accuracy gain of a new model over an old one, from labels on rows whose prediction changed.

The gain is a product of three factors: the fraction of rows that changed; among those, the fraction
of discordant rows, on which exactly one model is correct; and among those, the fraction fixed minus
the fraction regressed. Each has an exact binomial interval, and the intervals are melded as in Fay
and Lumbard (2021). The result excludes 0 exactly when the exact sign (McNemar) test is significant.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy  # its submodules load lazily, which keeps the start-up of `apply` fast
from numpy.typing import NDArray

from cfdebias.core.arrays import FloatArray
from cfdebias.core.metrics import ClassIndices, is_prediction_correct
from cfdebias.core.tasks import Task
from cfdebias.stats.binomial import compute_sign_test_p_value

TAIL_PROBABILITY = 0.025  # on each side of the confidence interval
NO_PREDICTION = -1
QUANTILES = (np.arange(100) + 0.5) / 100  # the grid for integrating over a fraction's distribution


@dataclass(frozen=True)
class PairedCounts:
    """The counts from comparing two models on the same rows.

    Attributes:
        row_count: The total number of rows.
        changed_count: The number of rows on which the predictions differ.
        sampled_count: The size of the random sample of changed rows that was drawn for labeling.
        labeled_count: The number of sampled rows that have a label.
        fixed_count: The number of labeled rows on which only the new model is correct.
        regressed_count: The number of labeled rows on which only the old model is correct.
        tail_probability: The error rate on each side of the confidence interval.
    """

    row_count: int
    changed_count: int
    sampled_count: int
    labeled_count: int
    fixed_count: int
    regressed_count: int
    tail_probability: float = TAIL_PROBABILITY

    @property
    def unlabeled_count(self) -> int:
        """The number of sampled rows without a label.

        Annotators tend to skip difficult rows, so these count against either verdict.
        """
        return self.sampled_count - self.labeled_count

    @property
    def verdict(self) -> str:
        """The result of `compute_paired_verdict` for these counts."""
        return compute_paired_verdict(
            self.fixed_count, self.regressed_count, self.unlabeled_count, self.tail_probability
        )

    @property
    def gain(self) -> float | None:
        """The gain over all rows in percentage points. None if rows changed but none is labeled."""
        if not self.labeled_count:
            return None if self.changed_count else 0.0
        changed_percent = 100 * self.changed_count / self.row_count
        return changed_percent * (self.fixed_count - self.regressed_count) / self.labeled_count

    def compute_confidence_interval(self) -> tuple[float, float]:
        """Return the lower and upper confidence bound of `gain`, in percentage points."""
        low = self._compute_lower_bound(
            self.fixed_count, self.regressed_count + self.unlabeled_count
        )
        high = -self._compute_lower_bound(
            self.regressed_count, self.fixed_count + self.unlabeled_count
        )
        return 100 * low, 100 * high

    def estimate_required_labels(self) -> int | None:
        """Estimate the number of labels that gives the test 80% power at the observed rates.

        Returns:
            The total number of labels, or None if `fixed_count` equals `regressed_count`.
        """
        net_count = self.fixed_count - self.regressed_count
        if not net_count:
            return None
        z = scipy.special.ndtri(1 - self.tail_probability) + scipy.special.ndtri(0.8)
        variance = (self.fixed_count + self.regressed_count) * self.labeled_count
        return math.ceil(z**2 * variance / net_count**2)

    def _compute_lower_bound(self, win_count: int, loss_count: int) -> float:
        """Return the lower bound, as a fraction of all rows, of the gain from these counts."""
        # Small fractions are the conservative case for a gain, and large fractions for a loss.
        is_gain = compute_sign_test_p_value(win_count, loss_count) < self.tail_probability
        discordant_fractions = np.outer(
            _compute_proportion_quantiles(self.changed_count, self.row_count, is_gain),
            _compute_proportion_quantiles(win_count + loss_count, self.sampled_count, is_gain),
        )
        if not win_count:
            return -float(
                np.quantile(discordant_fractions, 1 - self.tail_probability, method="hazen")
            )

        def compute_excess_probability(gain: float) -> float:
            """Return the melded CDF at `gain` minus `tail_probability`, which is 0 at the bound."""
            win_rates = np.clip((gain / discordant_fractions + 1) / 2, 0, 1)
            return (
                float(scipy.special.betainc(win_count, loss_count + 1, win_rates).mean())
                - self.tail_probability
            )

        return float(
            scipy.optimize.brentq(compute_excess_probability, 0, 1 if is_gain else -1, xtol=1e-9)
        )


def compute_paired_verdict(
    fixed_count: int,
    regressed_count: int,
    unlabeled_count: int = 0,
    tail_probability: float = TAIL_PROBABILITY,
) -> str:
    """Compare a new model with an old one by an exact sign test in each direction.

    Args:
        fixed_count: The number of rows on which only the new model is correct.
        regressed_count: The number of rows on which only the old model is correct.
        unlabeled_count: The number of sampled rows without a label, which count against either
            verdict.
        tail_probability: The significance level of each one-sided test.

    Returns:
        `"better"` or `"worse"` for the new model, or `"undecided"`.
    """
    if compute_sign_test_p_value(fixed_count, regressed_count + unlabeled_count) < tail_probability:
        return "better"
    if compute_sign_test_p_value(regressed_count, fixed_count + unlabeled_count) < tail_probability:
        return "worse"
    return "undecided"


def _compute_proportion_quantiles(count: int, total: int, is_lower: bool) -> FloatArray:
    """Return the Clopper-Pearson lower or upper limits of `count / total` at `QUANTILES`."""
    if count == total and not is_lower:
        return np.ones(1)
    return scipy.special.betaincinv(count + (not is_lower), total - count + is_lower, QUANTILES)


def compute_predicted_classes(scores: FloatArray) -> ClassIndices:
    """Return the argmax of each row of `scores`, or `NO_PREDICTION` if the row contains NaN."""
    return np.where(np.isnan(scores).any(axis=1), NO_PREDICTION, scores.argmax(axis=1))


def compute_row_gains(
    old_predicted: ClassIndices, new_predicted: ClassIndices, gold: ClassIndices, task: Task
) -> NDArray[np.int64]:
    """Compare `new_predicted` with `old_predicted` against `gold`, row by row.

    Returns:
        1 for a fixed row, -1 for a regressed row, and otherwise 0. `NO_PREDICTION` is never
        correct, even for the rest class of `task`.
    """
    old_correct_mask, new_correct_mask = (
        is_prediction_correct(predicted, gold, task) & (predicted != NO_PREDICTION)
        for predicted in (old_predicted, new_predicted)
    )
    return new_correct_mask.astype(int) - old_correct_mask
