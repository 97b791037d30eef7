"""Tests of the CPU inference path against the transformers implementation."""

import numpy as np
import pytest
import torch

from cfdebias.models.batching import DeviceTokens
from cfdebias.models.devices import CPU
from cfdebias.models.fast import linear
from cfdebias.models.inference import infer_logits
from tests.helpers.models import make_model, make_tokens


@pytest.mark.parametrize("library", ["mkl", "onednn"])
@pytest.mark.parametrize("config_overrides", [{}, {"hidden_act": "relu"}, {"num_hidden_layers": 1}])
@pytest.mark.parametrize(
    ("model_type", "use_fast_path"), [("bert", True), ("bert", False), ("distilbert", True)]
)
def test_batched_inference_matches_reference_on_single_rows(
    library, config_overrides, model_type, use_fast_path, monkeypatch
):
    monkeypatch.setenv(linear.MATMUL_VARIABLE, library)
    model = make_model(model_type, **config_overrides).eval()
    tokens = make_tokens([9, 3, 12, 1, 9, 9, 3])
    model.use_fast_path = False
    device_tokens = DeviceTokens(tokens, 0, CPU.torch_device)
    row_logits = [
        model(device_tokens.build_batch(torch.tensor([index]), length))
        for index, length in enumerate(tokens.lengths)
    ]
    model.use_fast_path = use_fast_path

    actual = infer_logits(model, tokens, CPU)

    np.testing.assert_allclose(actual, torch.cat(row_logits).detach(), atol=1e-4)
