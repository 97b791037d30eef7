"""Tests of the training losses against manual calculations."""

from dataclasses import replace
from math import exp, log

import pytest
import torch

from cfdebias import InputError
from cfdebias.core import plugins
from cfdebias.models import losses
from cfdebias.models.devices import CPU
from cfdebias.models.methods import METHODS
from cfdebias.models.training import loop
from tests.helpers.models import TRAINING_CONFIG, make_examples, make_model

# The expected values for the default arguments of `make_prediction`.
SOFT_TARGET = 0.9**0.2 / (0.9**0.2 + 0.1**0.2)
GATED_BIAS = 0.8 ** log(2) / (0.8 ** log(2) + 0.2 ** log(2))  # softplus(0) = log 2
EXPECTED_LOSSES = {
    "baseline": -log(0.6),
    "reweighting": -log(0.6) / 0.8,
    "poe": -log(0.48 / (0.48 + 0.08)),
    "conf_reg": -SOFT_TARGET * log(0.6) - (1 - SOFT_TARGET) * log(0.4),
    "clark_reweighting": -0.2 * log(0.6),
    "focal": -0.04 * log(0.6),
    "learned_mixin": -log(0.6 * GATED_BIAS / (0.6 * GATED_BIAS + 0.4 * (1 - GATED_BIAS)))
    - 0.03 * (GATED_BIAS * log(GATED_BIAS) + (1 - GATED_BIAS) * log(1 - GATED_BIAS)),
}


def make_prediction(bias_probs=(0.8, 0.2)):
    """Build a batch of one example, whose gold class is 0."""
    return losses.Prediction(
        log_main=torch.tensor([[0.6, 0.4]]).log(),
        gold=torch.tensor([0]),
        log_bias=torch.tensor([bias_probs]).log(),
        log_teacher=torch.tensor([[0.9, 0.1]]).log(),
        gate=torch.tensor([[0.0]]),
    )


def make_grouped_prediction(gold_probs, groups, group_sizes):
    """Build a batch whose examples have the probabilities `gold_probs` for their gold class."""
    log_probs = torch.tensor([[prob, 1 - prob] for prob in gold_probs]).log().requires_grad_()
    return losses.Prediction(
        log_main=log_probs,
        gold=torch.zeros(len(gold_probs), dtype=int),
        log_bias=log_probs,
        log_teacher=log_probs,
        gate=log_probs,
        _groups=(torch.tensor(groups), torch.tensor(group_sizes)),
    )


@pytest.mark.parametrize("method", sorted(EXPECTED_LOSSES))
def test_loss_matches_manual_calculation(method):
    actual = plugins.load_function(METHODS[method].loss)(make_prediction())
    assert actual.tolist() == [pytest.approx(EXPECTED_LOSSES[method], rel=1e-5)]


def test_product_of_experts_ignores_uniform_bias_model():
    batch = make_prediction(bias_probs=(0.5, 0.5))
    assert exp(-losses.product_of_experts(batch)) == pytest.approx(0.6)


def test_group_dro_matches_manual_calculation():
    """The mean losses of the first two groups are log 4 and log 2. The third group has no row."""
    loss = losses.GroupDRO(step_size=1)
    batch = make_grouped_prediction([1 / 2, 1 / 8, 1 / 2], groups=[0, 0, 1], group_sizes=[9, 4, 1])
    first_step_loss = loss(batch).mean()
    assert first_step_loss.item() == pytest.approx(4 / 7 * log(4) + 2 / 7 * log(2))
    # q has no gradient, and a group's weight is divided equally among its rows.
    first_step_loss.backward()
    assert batch.log_main.grad[:, 0].tolist() == pytest.approx([-2 / 7] * 3)
    assert loss(batch).mean().item() == pytest.approx(16 / 21 * log(4) + 4 / 21 * log(2))


def test_group_dro_adjustment_upweights_small_groups():
    loss = losses.GroupDRO(step_size=1, adjustment=6)
    loss(make_grouped_prediction([0.5, 0.5], groups=[0, 1], group_sizes=[9, 4]))
    assert loss.log_q.exp()[1].item() == pytest.approx(exp(3) / (exp(2) + exp(3)))


def test_group_dro_is_graph_capturable():
    """The loss reads no value, which would fail on meta tensors, and updates q in place."""
    batch = make_grouped_prediction([0.5, 0.2], groups=[0, 1], group_sizes=[9, 4])
    meta_batch = replace(
        batch,
        log_main=batch.log_main.to("meta"),
        gold=batch.gold.to("meta"),
        _groups=tuple(tensor.to("meta") for tensor in batch._groups),
    )
    assert losses.GroupDRO()(meta_batch).shape == (2,)

    loss = losses.GroupDRO()
    loss(batch)
    state_tensor = loss.log_q
    previous_values = state_tensor.clone()
    loss(batch)
    assert loop.is_graph_capturable(loss)
    assert loss.log_q is state_tensor
    assert not torch.equal(state_tensor, previous_values)


def test_group_loss_without_groups_names_uses_groups_setting():
    examples = make_examples()
    with pytest.raises(InputError, match="uses_groups: true"):
        loop.fit(make_model(), examples, examples, losses.GroupDRO(), TRAINING_CONFIG, CPU)
