"""Tests that microbatches, fixed widths, mixed precision and CUDA graphs preserve the losses."""

import copy

import pytest
import torch

from cfdebias.models.batching import round_up_width
from cfdebias.models.devices import CPU, Device
from cfdebias.models.training import step
from tests.helpers.models import (
    GRAPH_MODE,
    NO_DROPOUT,
    collect_step_losses,
    make_examples,
    make_model,
    make_step_runner,
    run_steps,
)


@pytest.mark.parametrize("use_fast_path", [True, False])
def test_microbatch_losses_match_full_batch(monkeypatch, use_fast_path):
    model = make_model(**NO_DROPOUT, initializer_range=0.05).train()
    model.use_fast_path = use_fast_path
    examples = make_examples()
    expected = run_steps(copy.deepcopy(model), examples, CPU)
    monkeypatch.setattr(step, "MAX_MICROBATCH_TOKENS", 300)
    assert run_steps(model, examples, CPU) == pytest.approx(expected, abs=1e-4)


def test_microbatch_recomputation_uses_same_dropout_masks(monkeypatch):
    monkeypatch.setattr(step, "MAX_MICROBATCH_TOKENS", 300)
    expected = run_steps(make_model().train(), make_examples(), CPU, step_count=3)
    monkeypatch.setattr(step, "checkpoint", lambda function, indices, **_: function(indices))
    assert run_steps(make_model().train(), make_examples(), CPU, step_count=3) == expected


def test_fixed_widths_are_few_and_preserve_losses():
    widths = {round_up_width(length, 512) for length in range(1, 513)}
    assert len(widths) <= 20
    assert all(length <= round_up_width(length, 512) for length in range(1, 513))
    model = make_model(**NO_DROPOUT).train()
    examples = make_examples()
    expected = run_steps(copy.deepcopy(model), examples, CPU)
    assert run_steps(model, examples, CPU, mode=GRAPH_MODE) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_losses_match_fp32(dtype):
    model = make_model(**NO_DROPOUT, initializer_range=0.05).train()
    examples = make_examples()
    expected = run_steps(copy.deepcopy(model), examples, CPU)
    actual = run_steps(model, examples, Device(CPU.torch_device, dtype))
    assert actual == pytest.approx(expected, rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_cuda_graph_losses_match_cpu(dtype):
    model = make_model(**NO_DROPOUT, initializer_range=0.05).train()
    examples = make_examples()
    expected = run_steps(copy.deepcopy(model), examples, CPU, step_count=12)
    device = Device(torch.device("cuda"), dtype)
    step_runner = make_step_runner(model, examples, device, mode=GRAPH_MODE)

    actual = collect_step_losses(step_runner, step_count=12)

    assert len(step_runner.graph_cache) > 0
    assert actual == pytest.approx(expected, rel=0.03)
