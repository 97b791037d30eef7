"""The formulas of the causal queries, against hand calculations."""

import math

import numpy as np
import pytest
from scipy.special import expit

from cfdebias.debias.effects import (
    decompose_total_effect,
    log_total_effect,
    total_effect,
    total_indirect_effect,
)
from tests.helpers.debiasing import BIAS_PROBS, MAIN_PROBS


def test_effect_formulas_match_hand_calculation():
    expected_tie = [math.log(expit(a) / expit(b)) for a, b in [(1.3, 0.9), (0.4, 0.3), (0.3, 0.4)]]
    assert total_indirect_effect(MAIN_PROBS, BIAS_PROBS, 0.2)[0] == pytest.approx(expected_tie)
    assert total_effect(MAIN_PROBS, BIAS_PROBS, 0.5)[0] == pytest.approx([0.25, 0.25, 0.0])
    assert np.exp(log_total_effect(MAIN_PROBS, BIAS_PROBS, 1))[0] == pytest.approx([6 / 7, 3, 0.5])


def test_decompose_total_effect_matches_hand_calculation():
    untreated, direct, factual = (math.log(expit(x)) for x in (1 / 3 + 0.2, 0.7 + 0.2, 0.7 + 0.6))
    components = decompose_total_effect(MAIN_PROBS, BIAS_PROBS, 0.2)
    actual = {name: effects[0, 0] for name, effects in components.items()}
    expected = {"te": factual - untreated, "pde": direct - untreated, "tie": factual - direct}
    assert actual == pytest.approx(expected)
