"""The sign test and the Wilson interval, compared with SciPy."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from cfdebias.stats.binomial import compute_sign_test_p_value, compute_wilson_interval


def test_compute_sign_test_p_value_matches_scipy():
    for win_count, loss_count in product([0, 1, 5, 6, 17, 900], [1, 2, 9, 850]):
        expected = stats.binomtest(win_count, win_count + loss_count, alternative="greater").pvalue
        assert compute_sign_test_p_value(win_count, loss_count) == pytest.approx(expected)


@pytest.mark.parametrize(("win_count", "expected"), [(0, 1), (1, 1 / 2), (5, 1 / 32)])
def test_compute_sign_test_p_value_without_losses(win_count, expected):
    assert compute_sign_test_p_value(win_count, 0) == pytest.approx(expected)


def test_compute_sign_test_p_value_at_half_level_matches_two_sided_test():
    for win_count in range(1, 40):
        for loss_count in range(win_count + 1):
            is_significant = stats.binomtest(win_count, win_count + loss_count).pvalue < 0.05
            assert (compute_sign_test_p_value(win_count, loss_count) < 0.025) == is_significant


@pytest.mark.parametrize(("count", "total"), [(0, 1), (0, 30), (12, 30), (30, 30), (7, 100_000)])
def test_compute_wilson_interval_matches_scipy(count, total):
    interval = stats.binomtest(count, total).proportion_ci(method="wilson")
    expected = (count / total, *interval)
    assert compute_wilson_interval(count, total) == pytest.approx(expected, rel=1e-7)


def test_compute_wilson_interval_contains_rates_of_zero_and_one():
    """A probe reports an edit as having no clear effect only if the lower bound is exactly 0."""
    totals = np.arange(1, 20_000)
    assert (compute_wilson_interval(0, totals)[1] == 0).all()
    assert (compute_wilson_interval(totals, totals)[2] >= 1).all()


def test_compute_wilson_interval_accepts_series_with_zero_total():
    rate, _, high = compute_wilson_interval(pd.Series([0, 3], [7, 9]), pd.Series([0, 4], [7, 9]))
    assert rate.to_dict() == {7: 0, 9: 0.75}
    assert high.notna().all()
