"""Tests of the confidence interval and the verdict of a paired accuracy gain."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.stats.paired_gain import PairedCounts, compute_predicted_classes, compute_row_gains


def build_counts(
    fixed_count,
    regressed_count,
    both_wrong_count=0,
    unlabeled_count=0,
    row_count=1000,
    changed_count=100,
):
    labeled_count = fixed_count + regressed_count + both_wrong_count
    return PairedCounts(
        row_count=row_count,
        changed_count=changed_count,
        sampled_count=labeled_count + unlabeled_count,
        labeled_count=labeled_count,
        fixed_count=fixed_count,
        regressed_count=regressed_count,
    )


def test_confidence_interval_matches_clopper_pearson_if_every_row_changes():
    exact_interval = stats.binomtest(300, 400).proportion_ci()
    expected = [200 * exact_interval.low - 100, 200 * exact_interval.high - 100]
    counts = build_counts(300, 100, row_count=400, changed_count=400)
    assert counts.compute_confidence_interval() == pytest.approx(expected, abs=0.3)


def test_confidence_interval_matches_paired_t_interval_with_many_labels():
    differences = np.repeat([1, -1, 0], [3000, 2000, 45_000])
    expected = 100 * np.array(stats.ttest_1samp(differences, 0).confidence_interval())
    counts = build_counts(3000, 2000, 500, row_count=50_000, changed_count=5500)
    assert counts.gain == pytest.approx(2)
    assert counts.compute_confidence_interval() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("population", [(30, 30, 0), (45, 5, 10), (4, 20, 36), (60, 0, 0)])
def test_confidence_interval_has_95_percent_coverage(population):
    """Enumerate the samples of 10 from 60 changed rows that are (fixed, regressed, both wrong)."""
    true_gain = (population[0] - population[1]) / 6
    coverage = 0
    for fixed_count, regressed_count in product(range(11), repeat=2):
        sample = fixed_count, regressed_count, 10 - fixed_count - regressed_count
        if sample[2] < 0:
            continue
        probability = stats.multivariate_hypergeom.pmf(sample, population, 10)
        if probability > 1e-4:
            counts = build_counts(*sample, row_count=600, changed_count=60)
            low, high = counts.compute_confidence_interval()
            coverage += probability * (low <= true_gain <= high)
    assert coverage >= 0.95


@given(*[st.integers(0, 20)] * 4)
def test_confidence_interval_agrees_with_verdict_and_is_antisymmetric(
    fixed_count, regressed_count, both_wrong_count, unlabeled_count
):
    counts = build_counts(fixed_count, regressed_count, both_wrong_count, unlabeled_count)
    swapped_counts = build_counts(regressed_count, fixed_count, both_wrong_count, unlabeled_count)
    low, high = counts.compute_confidence_interval()
    assert counts.verdict == ("better" if low > 0 else "worse" if high < 0 else "undecided")
    assert swapped_counts.compute_confidence_interval() == pytest.approx((-high, -low))
    assert counts.gain is None or low <= counts.gain <= high


def test_verdict_requires_six_rows_and_penalizes_unlabeled_rows():
    assert build_counts(5, 0).verdict == "undecided"  # p = 1/32
    assert build_counts(6, 0).verdict == "better"  # p = 1/64
    assert build_counts(20, 0, unlabeled_count=20).verdict == "undecided"


def test_compute_row_gains_counts_missing_prediction_as_wrong_for_rest_class():
    old_predicted = np.array([0, 0])
    new_predicted = compute_predicted_classes(np.array([[np.nan] * 3, [0, 0, 1]]))
    gold = np.array([3, 3])  # non-entailment
    gains = compute_row_gains(old_predicted, new_predicted, gold, BUILT_IN_TASKS["mnli"])
    assert gains.tolist() == [0, 1]
