"""Tests of the check that selects the step mode before training."""

import copy
import logging
from functools import partial

import numpy as np
import pytest
import torch

from cfdebias.models import losses
from cfdebias.models.devices import CPU, select_device
from cfdebias.models.fast import packed
from cfdebias.models.fast.attention import TokenLayout
from cfdebias.models.fast.cuda_graphs import GraphCaptureError
from cfdebias.models.inference import check_inference_parity, infer_logits
from cfdebias.models.training import parity_check
from cfdebias.models.training.parity_check import select_step_mode
from cfdebias.models.training.step import StepMode, TrainingExamples
from tests.helpers.models import (
    GRAPH_MODE,
    make_examples,
    make_grouped_examples,
    make_model,
    make_tokens,
)


def test_select_step_mode_accepts_correct_fast_path_without_changing_weights():
    model = make_model()
    initial_weights = copy.deepcopy(model.state_dict())
    mode = select_step_mode(model, make_examples(), losses.cross_entropy, CPU, GRAPH_MODE)
    assert mode == GRAPH_MODE
    assert model.use_fast_path
    torch.testing.assert_close(model.state_dict(), initial_weights, rtol=0, atol=0)


def test_select_step_mode_does_not_modify_stateful_loss():
    loss = losses.GroupDRO(step_size=1)
    model = make_model()
    select_step_mode(model, make_grouped_examples(), loss, CPU, StepMode())
    assert loss.log_q is None
    assert model.use_fast_path


@pytest.mark.parametrize("fault", ["wrong output", "exception"])
@pytest.mark.parametrize("stage", ["training", "inference"])
def test_parity_checks_disable_faulty_fast_path_with_warning(monkeypatch, caplog, fault, stage):
    original_run_last_layer = packed.run_last_layer
    faulty_functions = {
        "wrong output": lambda *arguments: -5 * original_run_last_layer(*arguments),
        "exception": lambda *_: 1 / 0,
    }
    monkeypatch.setattr(packed, "run_last_layer", faulty_functions[fault])
    model = make_model()
    examples = make_examples()
    with caplog.at_level(logging.WARNING):
        if stage == "training":
            mode = select_step_mode(model, examples, losses.cross_entropy, CPU, GRAPH_MODE)
            assert mode == StepMode()
        else:
            check_inference_parity(model, examples.tokens, CPU)
    assert not model.use_fast_path
    assert "failed its check" in caplog.text


def test_select_step_mode_detects_unmasked_padding(monkeypatch, caplog):
    # As in a real split, the shortest rows have one length, and so do the rows near the median.
    tokens = make_tokens([4] * 20 + [12] * 60 + [30] * 20)
    examples = TrainingExamples(tokens, np.arange(100) % 3)
    monkeypatch.setattr(
        packed, "encode_first_token", partial(packed.encode_first_token, pack=False)
    )
    monkeypatch.setattr(
        packed, "TokenLayout", lambda mask, row_count: TokenLayout(mask | True, row_count)
    )
    model = make_model()
    with caplog.at_level(logging.WARNING):
        select_step_mode(model, examples, losses.cross_entropy, CPU, StepMode())
    assert not model.use_fast_path
    assert "losses differ" in caplog.text


def test_select_step_mode_propagates_failed_capture(monkeypatch):
    def compute_trial_losses(*_, mode, **__):
        if mode.cuda_graphs:
            raise GraphCaptureError
        return np.ones(2)

    monkeypatch.setattr(parity_check, "_compute_trial_losses", compute_trial_losses)
    with pytest.raises(GraphCaptureError):
        select_step_mode(make_model(), None, None, CPU, GRAPH_MODE)


@pytest.mark.gpu
def test_gpu_passes_parity_check_and_matches_cpu_logits():
    model = make_model(initializer_range=0.05)
    examples = make_examples()
    device = select_device()
    expected = infer_logits(model, examples.tokens, CPU)
    model.to(device.torch_device)
    assert select_step_mode(model, examples, losses.cross_entropy, device, GRAPH_MODE) == GRAPH_MODE
    np.testing.assert_allclose(infer_logits(model, examples.tokens, device), expected, atol=0.03)
