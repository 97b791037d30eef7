"""Tests of Almost Stochastic Order and of the t interval over seeds."""

import numpy as np
import pytest

from cfdebias.stats.aso import compute_eps_min, compute_mean_difference

SCORES = [63.1, 61.9, 64.8, 62.2, 65.0]


@pytest.mark.parametrize(
    "baseline_scores",
    [[62.0, 61.5, 63.9, 62.4, 63.7], [62.2, 62.2, 63.0]],
    ids=["five seeds", "three seeds with ties"],
)
def test_compute_eps_min_matches_deepsig_and_preserves_global_random_state(baseline_scores):
    np.random.seed(7)
    actual = compute_eps_min(SCORES, baseline_scores)
    next_random_value = np.random.random()
    np.random.seed(7)
    assert next_random_value == np.random.random()
    import deepsig

    expected = deepsig.aso(
        SCORES, baseline_scores, confidence_level=0.95, seed=0, show_progress=False
    )
    assert 0 < expected < 1
    assert actual == pytest.approx(expected, abs=1e-12)


def test_eps_min_and_interval_are_none_with_fewer_than_three_seeds():
    assert compute_eps_min([60.01], [60.0]) is None
    assert compute_eps_min([70, 71], [60, 61]) is None
    assert compute_mean_difference([60.01], [60.0], paired=True)[1:] == (None, None)


def test_compute_mean_difference_matches_hand_computed_paired_interval():
    # The differences 1, 2, 3 have a standard deviation of 1, and t has 2 degrees of freedom.
    margin = 4.302653 / 3**0.5
    actual = compute_mean_difference([11, 22, 33], [10, 20, 30], paired=True)
    assert actual == pytest.approx((2, 2 - margin, 2 + margin))
