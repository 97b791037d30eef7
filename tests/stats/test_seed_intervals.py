"""Confidence intervals over seeds and examples, against hand calculations and other libraries."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.stats.seed_intervals import (
    GainInterval,
    SeedScores,
    compute_chance_score,
    compute_gain_interval,
    compute_jackknife_scores,
    is_above_chance,
)

QQP = BUILT_IN_TASKS["qqp"]
# Tabulated 97.5% quantiles of the t distribution, by degrees of freedom, and of the normal.
T_QUANTILE_2 = 4.302653
T_QUANTILE_3 = 3.182446
Z_QUANTILE = 1.959964


def build_scores(seed_values, row_count=10**12, pairing_key="same"):
    return SeedScores(np.array(seed_values, dtype=float), pairing_key, row_count)


def score_predictions(predictions_by_seed, gold, metric="accuracy"):
    """Compute the scores and jackknife folds that the workflow would store."""
    compute_metric = {
        "accuracy": lambda predictions: np.mean(predictions == gold),
        "macro_f1": lambda predictions: f1_score(gold, predictions, average="macro"),
    }[metric]
    jackknife_scores = np.mean(
        [
            compute_jackknife_scores(predictions, gold, QQP, metric)
            for predictions in predictions_by_seed
        ],
        axis=0,
    )
    seed_values = 100 * np.array([*map(compute_metric, predictions_by_seed)])
    return SeedScores(seed_values, "same", len(gold), jackknife_scores)


def get_margin(interval):
    """Return the half-width of `interval`, which must be symmetric."""
    assert interval.high - interval.estimate == pytest.approx(interval.estimate - interval.low)
    return interval.high - interval.estimate


@pytest.fixture(scope="module")
def large_sample():
    """Gold labels, a model's predictions, and those predictions with 4% flipped."""
    rng = np.random.RandomState(1)
    gold = (rng.rand(5000) < 0.3).astype(np.int64)
    before = np.where(rng.rand(5000) < 0.7, gold, 1 - gold)
    return gold, before, np.where(rng.rand(5000) < 0.04, 1 - before, before)


def test_gain_interval_equals_paired_t_interval_on_unlimited_rows():
    after = [63.1, 61.9, 64.8, 62.2, 65.0]
    before = [62.0, 61.5, 63.9, 62.4, 63.7]
    expected = stats.ttest_rel(after, before).confidence_interval()
    actual = compute_gain_interval([build_scores(after)], [build_scores(before)])
    assert actual[1:] == pytest.approx(expected, abs=1e-5)


def test_gain_interval_does_not_pair_seeds_of_different_models():
    interval = compute_gain_interval(
        [build_scores([61, 62, 63])], [build_scores([51, 52, 53], pairing_key="other")]
    )
    assert get_margin(interval) == pytest.approx(T_QUANTILE_2 * (1 / 3 + 1 / 3) ** 0.5)


def test_gain_interval_treats_rows_as_independent_samples_without_folds():
    interval = compute_gain_interval(
        [build_scores([79, 80, 81], 400)], [build_scores([50, 50, 50], 400)]
    )
    example_margin = Z_QUANTILE * (80 * 20 / 400 + 50 * 50 / 400) ** 0.5
    expected_margin = np.hypot(T_QUANTILE_2 / 3**0.5, example_margin)
    assert (interval.estimate, get_margin(interval)) == pytest.approx((30, expected_margin))


def test_gain_interval_matches_hand_calculation_on_four_rows():
    # The rows gain 100, 100, 0 and -100: a mean of 25, and a variance of 27,500 / 3.
    gold, after, before = np.array([[0, 0, 1, 1], [0, 0, 1, 0], [1, 1, 1, 1]])
    interval = compute_gain_interval(
        [score_predictions([after], gold)], [score_predictions([before], gold)]
    )
    expected_margin = T_QUANTILE_3 * (27_500 / 3 / 4) ** 0.5
    assert (interval.estimate, get_margin(interval)) == pytest.approx((25, expected_margin))


def test_gain_interval_matches_mcnemar_margin(large_sample):
    gold, before, after = large_sample
    fixed_count = np.sum((after == gold) & (before != gold))
    regressed_count = np.sum((after != gold) & (before == gold))
    variance = fixed_count + regressed_count - (fixed_count - regressed_count) ** 2 / 5000
    interval = compute_gain_interval(
        [score_predictions([after], gold)], [score_predictions([before], gold)]
    )
    assert get_margin(interval) == pytest.approx(Z_QUANTILE * 100 * variance**0.5 / 5000, rel=0.2)


def test_gain_interval_matches_bootstrap_of_macro_f1(large_sample):
    gold, before, after = large_sample

    def compute_macro_f1(predictions, indices):
        true_positives = np.bincount(gold[indices], predictions[indices] == gold[indices])
        totals = np.bincount(gold[indices]) + np.bincount(predictions[indices])
        return 100 * np.mean(2 * true_positives / totals)

    resamples = np.random.RandomState(2).randint(5000, size=(400, 5000))
    standard_error = np.std(
        [
            compute_macro_f1(after, indices) - compute_macro_f1(before, indices)
            for indices in resamples
        ]
    )
    interval = compute_gain_interval(
        [score_predictions([after], gold, "macro_f1")],
        [score_predictions([before], gold, "macro_f1")],
    )
    assert get_margin(interval) == pytest.approx(Z_QUANTILE * standard_error, rel=0.2)


def test_gain_interval_covers_true_gain_when_seeds_and_rows_vary():
    rng = np.random.RandomState(3)
    gold = np.zeros(200, dtype=np.int64)
    zero_scores = score_predictions([1 - gold] * 3, gold)
    coverage_mask = []
    for _ in range(200):
        # A row effect is shared by all seeds, and a seed effect by all rows. The mean score is 50.
        correct_probs = 0.5 + rng.choice([-0.35, 0.35], 200) + rng.uniform(-0.06, 0.06, (3, 1))
        predictions = (rng.rand(3, 200) > correct_probs).astype(np.int64)
        interval = compute_gain_interval([score_predictions(predictions, gold)], [zero_scores])
        coverage_mask.append(interval.low < 50 < interval.high)
    assert np.mean(coverage_mask) >= 0.95


def test_gain_interval_is_inconclusive_on_twenty_unchanged_rows():
    gold = np.arange(20) % 2
    scores = score_predictions([gold], gold)
    assert compute_gain_interval([scores], [scores]).get_verdict(-0.5) == "inconclusive"


@pytest.mark.parametrize(
    ("low", "high", "threshold", "expected"),
    [
        (0.1, 2, 0, "holds"),
        (-2, -0.1, 0, "fails"),
        (-0.1, 2, 0, "inconclusive"),
        (0.004, 2, 0, "inconclusive"),  # the lower bound is printed as +0.00
        (-0.4, -0.1, -0.5, "holds"),
        (-0.9, -0.6, -0.5, "fails"),
    ],
)
def test_get_verdict_requires_whole_interval_on_one_side(low, high, threshold, expected):
    assert GainInterval((low + high) / 2, low, high).get_verdict(threshold) == expected


def test_chance_score_is_best_expected_score_without_text():
    assert compute_chance_score(np.array([0, 0, 0, 1]), QQP, "accuracy") == 75
    assert compute_chance_score(np.array([0, 0, 0, 1]), QQP, "macro_f1") == 50
    # On HANS, "neutral" is correct for every pair that is not entailed.
    assert compute_chance_score(np.array([0, 3, 3, 3, 3]), BUILT_IN_TASKS["mnli"], "accuracy") == 80
    assert [is_above_chance(score, 50, 30_000) for score in (50.9, 51.1)] == [False, True]
    # On 100 rows, the sampling margin is ± 9.8.
    assert [is_above_chance(score, 50, 100) for score in (59, 60)] == [False, True]
