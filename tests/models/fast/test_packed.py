"""Tests of the fast path's forward and backward passes against the transformers implementation."""

from functools import partial

import numpy as np
import pytest
import torch

from cfdebias.models.batching import DeviceTokens, round_up_width
from cfdebias.models.devices import CPU
from cfdebias.models.fast import linear, packed
from cfdebias.models.training.step import TrainingExamples
from tests.helpers.models import (
    NO_DROPOUT,
    make_model,
    make_reference_model,
    make_tokens,
    run_steps,
)


def compute_logits_and_gradients(model, batch):
    logits = model(batch)
    logit_weights = torch.arange(logits.numel()).view_as(logits).sin()
    (logits * logit_weights).sum().backward()
    gradients = {
        name: parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    return logits, gradients


@pytest.mark.parametrize("model_type", sorted(packed.OFFSETS_POSITIONS_BY_PAD_ID))
@pytest.mark.parametrize("lengths", [[9, 3, 12, 1, 7], [6, 6, 6]])
@pytest.mark.parametrize("mode", ["training", "oneDNN", "evaluation", "padded as on a GPU"])
def test_fast_path_logits_and_gradients_match_reference(model_type, lengths, mode, monkeypatch):
    monkeypatch.setenv(linear.MATMUL_VARIABLE, "onednn" if mode == "oneDNN" else "mkl")
    model = make_model(model_type, **NO_DROPOUT).train(mode in ("training", "oneDNN"))
    reference_model = make_reference_model(model)
    assert model.use_fast_path
    width = max(lengths)
    if mode == "padded as on a GPU":
        monkeypatch.setattr(
            packed, "encode_first_token", partial(packed.encode_first_token, pack=False)
        )
        width = round_up_width(width, 512)
    tokens = make_tokens(lengths, has_segments=model_type == "bert")
    device_tokens = DeviceTokens(tokens, model.pad_id, CPU.torch_device)
    batch = device_tokens.build_batch(torch.arange(len(lengths)), width)

    actual = compute_logits_and_gradients(model, batch)

    expected = compute_logits_and_gradients(reference_model, batch)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["bert", "distilbert"])
def test_fast_path_dropout_matches_reference_mean_and_standard_deviation(model_type):
    model = make_model(model_type, initializer_range=0.15).train()
    reference_model = make_reference_model(model)
    device_tokens = DeviceTokens(make_tokens([5, 8]), 0, CPU.torch_device)
    batch = device_tokens.build_batch(torch.arange(6000) % 2, 8)
    with torch.no_grad():
        actual = model.compute_hidden(batch)[::2]
        expected = reference_model.compute_hidden(batch)[::2]
    assert (actual.mean(0) - expected.mean(0)).abs().max() < 0.1 * expected.std(0).mean() * 1.5
    assert float(actual.std(0).mean() / expected.std(0).mean()) == pytest.approx(1, abs=0.02)


def test_fast_path_avoids_outer_product_for_single_row_batch():
    """On a GPU, torch computes outer products with Triton, which needs a C compiler."""
    model = make_model(**NO_DROPOUT).train()
    reference_model = make_reference_model(model)
    batch = DeviceTokens(make_tokens([7]), 0, CPU.torch_device).build_batch(torch.arange(1), 7)
    with torch.profiler.profile(record_shapes=True) as profile:
        actual = compute_logits_and_gradients(model, batch)
    inner_dimensions = [
        event.input_shapes[0][2] for event in profile.events() if event.name == "aten::bmm"
    ]
    assert min(inner_dimensions) > 1
    expected = compute_logits_and_gradients(reference_model, batch)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("model_type", "is_supported"), [("distilbert", True), ("electra", False)])
def test_encoder_trains_with_or_without_fast_path_support(model_type, is_supported):
    model = make_model(model_type, initializer_range=0.02).train()
    assert model.use_fast_path == is_supported
    tokens = make_tokens([5, 7, 9, 4], has_segments=False)
    examples = TrainingExamples(tokens, np.array([0, 1, 2, 0]))
    step_losses = run_steps(model, examples, CPU, step_count=60, learning_rate=2e-3)
    assert step_losses[-1] < step_losses[0] / 2
