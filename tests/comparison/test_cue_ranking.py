"""Tests of the permutation test that selects a prefix of a ranked list of cues."""

import numpy as np
import pytest
from scipy import stats

from cfdebias.comparison.cue_ranking import select_best_prefix


def build_prefix_outcomes(signs, cue_indices):
    """Return [prefix length, row] outcomes: a row's sign if the prefix includes its cue, else 0."""
    return np.array([signs * (cue_indices < length) for length in range(cue_indices.max() + 2)])


def test_select_best_prefix_controls_error_rate_over_sixteen_prefixes(monkeypatch):
    monkeypatch.setattr("cfdebias.comparison.cue_ranking.RESAMPLE_COUNT", 400)
    rng = np.random.default_rng(0)
    false_positive_count = 0
    uncorrected_false_positive_count = 0
    for _ in range(600):
        outcomes = build_prefix_outcomes(rng.choice([-1, 1], 40), rng.integers(16, size=40))
        false_positive_count += select_best_prefix(outcomes, 0)[0] > 0
        fixed_counts = (outcomes > 0).sum(axis=1)
        changed_counts = abs(outcomes).sum(axis=1)
        p_values = stats.binom.sf(fixed_counts - 1, changed_counts, 0.5)
        uncorrected_false_positive_count += p_values.min() <= 0.05
    assert false_positive_count / 600 < 0.065 < uncorrected_false_positive_count / 600


def test_select_best_prefix_matches_sign_test_and_excludes_regressing_cue():
    signs = np.repeat([1, -1, -1], [12, 2, 6])
    cue_indices = np.repeat([0, 0, 1], [12, 2, 6])
    outcomes = build_prefix_outcomes(signs, cue_indices)
    prefix_length, p_value = select_best_prefix(outcomes[:2], 0)
    assert prefix_length == 1
    assert p_value == pytest.approx(106 / 2**14, abs=0.002)
    assert select_best_prefix(outcomes, 2)[0] == 1


@pytest.mark.parametrize(
    ("extra_fixed_count", "favored_count", "expected"), [(1, 1, 1), (2, 1, 2), (0, 2, 2)]
)
def test_select_best_prefix_adds_cue_if_favored_or_it_fixes_two_rows(
    extra_fixed_count, favored_count, expected
):
    outcomes = np.array(
        [
            [0] * 20,
            [1] * 18 + [0] * 2,
            [1] * (18 + extra_fixed_count) + [0] * (2 - extra_fixed_count),
        ]
    )
    assert select_best_prefix(outcomes, favored_count)[0] == expected
