"""Tests of the dropout masks, and of the explicit backward passes against finite differences."""

import pytest
import torch

from cfdebias.models.fast.attention import (
    DropoutMaskGenerator,
    ResidualDropout,
    TokenLayout,
    TrainingAttention,
)


def test_sample_mask_drops_requested_fraction_and_preserves_mean():
    keep_mask, scale = DropoutMaskGenerator().sample_mask(torch.empty(1000, 1001), 0.1)
    assert float(keep_mask.mean()) == pytest.approx(0.9, abs=0.0015)
    assert scale == pytest.approx(1 / 0.9, rel=1e-4)


def test_residual_dropout_gradients_match_finite_differences():
    keep_mask = (torch.rand(4, 5) < 0.7).double()
    residual = torch.randn(4, 5).double().requires_grad_()
    inputs = torch.randn(4, 5).double().requires_grad_()
    assert torch.autograd.gradcheck(ResidualDropout.apply, (residual, inputs, keep_mask, 1.4))
    torch.testing.assert_close(
        ResidualDropout.apply(residual, inputs, keep_mask, 1.4), residual + 1.4 * keep_mask * inputs
    )


def test_training_attention_gradients_with_dropout_match_finite_differences():
    mask = torch.arange(4) < torch.tensor([[4], [2], [3]])

    def apply_attention(qkv):
        torch.manual_seed(0)
        return TrainingAttention.apply(qkv, TokenLayout(mask, 9), 2, DropoutMaskGenerator(), 0.3)

    assert torch.autograd.gradcheck(apply_attention, torch.randn(9, 12).double().requires_grad_())
