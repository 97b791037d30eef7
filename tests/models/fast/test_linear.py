"""Tests of the CPU linear layers in bf16, and of row count rounding."""

import numpy as np
import pytest
import torch

from cfdebias.models.batching import DeviceTokens
from cfdebias.models.devices import CPU, Device
from cfdebias.models.fast import linear
from cfdebias.models.inference import infer_logits
from tests.helpers.models import make_examples, make_model


@pytest.fixture(params=["emulated", "oneDNN"])
def bf16_device(request, monkeypatch):
    """A bf16 CPU device. With only AVX-512, oneDNN still runs the native bf16 calls, but slowly."""
    is_native = request.param == "oneDNN"
    if is_native and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("needs AVX-512")
    monkeypatch.setattr(linear, "has_native_bf16", lambda: is_native)
    return Device(CPU.torch_device, torch.bfloat16)


def test_bf16_logits_and_gradients_are_close_to_fp32_but_not_equal(bf16_device, monkeypatch):
    monkeypatch.setattr(linear, "round_up_row_count", lambda row_count, **_: row_count + 3)
    model = make_model(initializer_range=0.1).train()
    tokens = make_examples().tokens
    batch = DeviceTokens(tokens, 0, CPU.torch_device).build_batch(torch.arange(64), 30)

    def compute_gradients(device):
        torch.manual_seed(0)  # so that both precisions get the same dropout masks
        model.zero_grad()
        with device.autocast():
            logits = model(batch)
        logits.float().square().sum().backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.encoder.parameters()])

    fp32_gradients = compute_gradients(CPU)
    bf16_gradients = compute_gradients(bf16_device)
    assert 1e-4 < (bf16_gradients - fp32_gradients).norm() / fp32_gradients.norm() < 0.02
    logit_errors = infer_logits(model, tokens, bf16_device) - infer_logits(model, tokens, CPU)
    assert 1e-4 < np.abs(logit_errors).max() < 0.02


def test_round_up_row_count_adds_few_rows_and_yields_few_sizes():
    rounded_counts = {
        count: linear.round_up_row_count(count, uses_onednn=True) for count in range(1, 3073)
    }
    assert len(set(rounded_counts.values())) <= 80
    for count, rounded_count in rounded_counts.items():
        assert count <= rounded_count < max(count + 32, 1.035 * count)
