"""Confidence intervals of a gain over both seeds and examples (docs/method.md, Verdicts).

The variance over examples comes from a jackknife: every run is scored again without each of the
same 50 folds. These scores contain no row data, yet they allow a paired comparison of any two runs
or queries after the logits have been deleted.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import stats

from cfdebias.core.arrays import FloatArray
from cfdebias.core.groups import GroupAssignment, find_worst_group
from cfdebias.core.metrics import (
    METRIC_FUNCTIONS,
    ClassIndices,
    compute_confusion_matrix,
    is_prediction_correct,
    merge_rest_class,
)
from cfdebias.core.tasks import Task
from cfdebias.stats.aso import CONFIDENCE_LEVEL

ClaimVerdict = Literal["holds", "fails", "inconclusive"]

# On 30,000 rows, a smaller margin over chance can be statistically significant yet negligible.
MIN_POINTS_ABOVE_CHANCE = 1.0
FOLD_COUNT = 50
FOLD_COLUMNS = [f"without_{fold}" for fold in range(FOLD_COUNT)]


@dataclass(frozen=True)
class SeedScores:
    """The scores, in percent, of one system with one inference method on one set of rows.

    Attributes:
        by_seed: The score of each seed.
        pairing_key: Scores with equal keys are paired by seed.
        row_count: The number of rows that were scored.
        jackknife_scores: The score without each fold, averaged over seeds, or None if unavailable.
    """

    by_seed: FloatArray
    pairing_key: Hashable
    row_count: int
    jackknife_scores: FloatArray | None = None


class GainInterval(NamedTuple):
    """A gain with its confidence bounds, in percentage points."""

    estimate: float
    low: float
    high: float

    def get_verdict(self, threshold: float = 0) -> ClaimVerdict:
        """Test the claim that the gain exceeds `threshold`, with the bounds rounded as printed."""
        if round(self.low, 2) > threshold:
            return "holds"
        return "fails" if round(self.high, 2) < threshold else "inconclusive"


@cache
def _compute_t_quantile(degrees_of_freedom: float = np.inf) -> float:
    return float(stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, degrees_of_freedom))


def _compute_binomial_variance(percent: float, row_count: int) -> float:
    return percent * (100 - percent) / row_count


def _compute_mean_score(systems: Sequence[SeedScores]) -> float:
    return float(np.mean([scores.by_seed.mean() for scores in systems]))


def _iter_seed_margins(
    systems: Sequence[SeedScores], baselines: Sequence[SeedScores]
) -> Iterator[float]:
    """Yield the margin of error over seeds for each `pairing_key` that has two or more seeds."""
    gains_by_key: dict[Hashable, Any] = defaultdict(float)
    for sign, group in ((1, systems), (-1, baselines)):
        for scores in group:
            gains_by_key[scores.pairing_key] += sign * scores.by_seed / len(group)
    for gains in gains_by_key.values():
        if (seed_count := len(gains)) > 1:
            yield (
                _compute_t_quantile(seed_count - 1) * float(np.std(gains, ddof=1)) / seed_count**0.5
            )


def _compute_example_margin(
    systems: Sequence[SeedScores], baselines: Sequence[SeedScores]
) -> float:
    """Return the margin of error over examples: by jackknife if possible, or else binomial."""
    row_count = systems[0].row_count
    # The variance of one changed row. A sample without changes does not prove a variance of 0.
    min_variance = (100 / row_count) ** 2
    if any(scores.jackknife_scores is None for scores in (*systems, *baselines)):
        variance = sum(
            _compute_binomial_variance(_compute_mean_score(group), row_count)
            for group in (systems, baselines)
        )
        return _compute_t_quantile() * max(variance, min_variance) ** 0.5
    system_means, baseline_means = (
        np.array([scores.jackknife_scores for scores in group]).mean(0)
        for group in (systems, baselines)
    )
    degrees_of_freedom = len(system_means) - 1
    variance = degrees_of_freedom * float(np.var(system_means - baseline_means))
    return _compute_t_quantile(degrees_of_freedom) * max(variance, min_variance) ** 0.5


def compute_gain_interval(
    systems: Sequence[SeedScores], baselines: Sequence[SeedScores]
) -> GainInterval:
    """Estimate the mean score of `systems` minus that of `baselines`, all on the same rows.

    Returns:
        The gain and its confidence interval, whose margin combines the margins over seeds and over
        examples in quadrature.
    """
    gain = _compute_mean_score(systems) - _compute_mean_score(baselines)
    margins = [*_iter_seed_margins(systems, baselines), _compute_example_margin(systems, baselines)]
    margin = float(np.linalg.norm(margins))
    return GainInterval(gain, gain - margin, gain + margin)


def is_above_chance(score: float, chance_score: float, row_count: int) -> bool:
    """Return whether `score` exceeds `chance_score`, both in percent, by a meaningful margin.

    The difference must exceed both `MIN_POINTS_ABOVE_CHANCE` and the margin of error of random
    guessing on `row_count` rows.
    """
    margin = _compute_t_quantile() * _compute_binomial_variance(chance_score, row_count) ** 0.5
    return score - chance_score > max(MIN_POINTS_ABOVE_CHANCE, margin)


def compute_jackknife_scores(
    predicted: ClassIndices, gold: ClassIndices, task: Task, metric: str
) -> list[float]:
    """Score the predictions once without each fold.

    Args:
        predicted: Each row's predicted class.
        gold: Each row's label.
        task: The task that defines the labels.
        metric: A key of `METRIC_FUNCTIONS`.

    Returns:
        One score in percent for each fold. See `_build_fold_indices` for the number of folds.
    """
    # Whether classes are merged depends on all labels, and a fold may lack the rest class.
    predicted = merge_rest_class(predicted, gold, task)
    confusion = compute_confusion_matrix(predicted, gold, task)
    return [
        METRIC_FUNCTIONS[metric](
            confusion - compute_confusion_matrix(predicted[fold], gold[fold], task)
        )
        for fold in _build_fold_indices(len(gold))
    ]


def jackknife_worst_group(
    predicted: ClassIndices, gold: ClassIndices, groups: GroupAssignment, task: Task
) -> list[float]:
    """Compute the worst-group accuracy of `predicted` over `groups`, once without each fold.

    The worst group is selected again for each fold, so that the confidence interval includes the
    variance of that selection.
    """
    subsamples = (np.delete(np.arange(len(gold)), fold) for fold in _build_fold_indices(len(gold)))
    return [
        find_worst_group(
            predicted[indices], gold[indices], groups._replace(ids=groups.ids[indices]), task
        ).accuracy
        for indices in subsamples
    ]


def _build_fold_indices(row_count: int) -> list[ClassIndices]:
    """Split the row indices into `min(FOLD_COUNT, row_count)` folds, or none for a single row."""
    # NumPy guarantees a stable stream across versions for RandomState, but not for Generator.
    permutation = np.random.RandomState(0).permutation(row_count)
    return np.array_split(permutation, min(FOLD_COUNT, row_count)) if row_count > 1 else []


def compute_chance_score(gold: ClassIndices, task: Task, metric: str) -> float:
    """Return the best expected `metric` on `gold`, in percent, of a model that ignores the text.

    For accuracy, that model predicts the majority class. For macro-F1, it predicts each class with
    its frequency in `gold`.
    """
    if metric == "macro_f1":
        return 100 / len(np.unique(gold))
    return 100 * max(
        float(is_prediction_correct(np.full(len(gold), class_index), gold, task).mean())
        for class_index in range(len(task.classes))
    )
