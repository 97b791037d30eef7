"""The counterfactual queries and their strength rules, against hand calculations and PyTorch."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfdebias.core.arrays import softmax
from cfdebias.core.metrics import compute_task_metric
from cfdebias.cues.flagged_data import FlaggedDataset
from cfdebias.debias.queries.counterfactual import compute_released_gradient
from cfdebias.debias.queries.registry import QUERIES
from tests.helpers.debiasing import MAIN_PROBS, MNLI, QQP, generate_calibrated_dataset

QUERY_NAMES = ["log_te", "te", "tie"]


def generate_probs(seed, row_count=50):
    """Return random main model and bias model probabilities for three classes."""
    return np.random.default_rng(seed).dirichlet(np.ones(3), (2, row_count))


def fit_strength(query_name, rule, main_probs, bias_probs):
    return QUERIES[query_name](rule).fit(FlaggedDataset(MNLI, main_probs, bias_probs)).c


@given(st.integers(0, 10_000), st.sampled_from(QUERY_NAMES), st.floats(0, 3))
def test_effects_keep_predictions_under_uniform_bias_model(seed, query_name, c):
    main_probs, _ = generate_probs(seed)
    dataset = FlaggedDataset(MNLI, main_probs, np.full_like(main_probs, 1 / 3))
    effects = QUERIES[query_name]().copy_with_strength(c).effects(dataset)
    assert (effects.argmax(axis=1) == main_probs.argmax(axis=1)).all()


@pytest.mark.slow
def test_as_released_rule_matches_torch_adam():
    import torch

    # Use a single batch, so that the result does not depend on shuffling.
    main_probs, bias_probs = generate_probs(0, row_count=64)
    c = torch.tensor(1 / 3, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([c], lr=1e-4)
    bias_tensor = torch.tensor(bias_probs)
    for step in range(16):
        optimizer.zero_grad()
        fused_probs = torch.nn.functional.logsigmoid(c + torch.tensor(main_probs)).softmax(1)
        (bias_tensor * (bias_tensor / fused_probs).log()).mean().backward()
        if step == 0:
            gradient = compute_released_gradient(1 / 3, main_probs, bias_probs)
            assert gradient == pytest.approx(float(c.grad))
        optimizer.step()
    actual = fit_strength("te", "as_released", main_probs, bias_probs)
    assert actual == pytest.approx(c.item(), abs=1e-9)


def test_as_written_rule_recovers_known_strength():
    _, bias_probs = generate_probs(1)
    te_strength = fit_strength("te", "as_written", softmax(2.5 * bias_probs), bias_probs)
    assert te_strength == pytest.approx(2.5, 1e-4)
    tie_strength = fit_strength("tie", "as_written", np.full_like(bias_probs, 1 / 3), bias_probs)
    assert tie_strength == pytest.approx(1 / 3, abs=1e-3)


def test_te_strength_limit_is_inverse_bias_gap_and_triggers_warning():
    dataset = FlaggedDataset(MNLI, MAIN_PROBS, np.array([[0.7321, 0.0922, 0.1757]]))
    query = QUERIES["te"]("off")
    assert query.find_strength_limit(dataset) == pytest.approx(1 / (0.7321 - 0.0922), abs=1e-4)
    assert "unreachable" in next(query.copy_with_strength(1.57).iter_warnings(dataset))
    assert not list(query.copy_with_strength(1.55).iter_warnings(dataset))


def test_log_te_strength_limit_is_where_penalty_exceeds_max_odds():
    main_probs = np.array([[0.99, 0.01], [0.2, 0.8]])
    bias_probs = np.array([[0.9, 0.1], [0.5, 0.5]])
    limit = QUERIES["log_te"]().find_strength_limit(FlaggedDataset(QQP, main_probs, bias_probs))
    assert limit == pytest.approx(math.log(99, 9), abs=1e-4)


@pytest.mark.parametrize("query_name", QUERY_NAMES)
@pytest.mark.parametrize("task", [MNLI, QQP], ids=["accuracy", "macro_f1"])
def test_budget_rule_bounds_loss_and_strengthens_with_budget(query_name, task):
    dataset = generate_calibrated_dataset(0, task)
    query_class = QUERIES[query_name]
    weakest_c, _ = query_class().get_strength_range(len(task.classes))
    limit = query_class().find_strength_limit(dataset)
    original_score = compute_task_metric(dataset.main.argmax(axis=1), dataset.gold, task)
    strengths = []
    for budget in (1, 3, 100):
        query = query_class("budget", budget).fit(dataset)
        predictions = query.effects(dataset).argmax(axis=1)
        assert original_score - compute_task_metric(predictions, dataset.gold, task) <= budget
        strengths.append(abs(query.c - weakest_c))
    assert strengths[0] < strengths[1] <= strengths[2]
    assert limit is None or strengths[2] < abs(limit - weakest_c)
