"""The four stored hashes of a model. Each expected value was computed by release 0.4 (c6052a4).

The hashes cover different inputs, so none can replace another without invalidating stored files.
"""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cfdebias.experiment.hashing.checksums import SourceChecksums
from cfdebias.models.inference import TextModel
from cfdebias.models.losses import cross_entropy
from cfdebias.models.tokenization import TokenizedTexts
from cfdebias.models.training.loop import TrainingConfig
from cfdebias.models.training.run import TrainingRun
from cfdebias.models.training.standalone import compute_run_key
from cfdebias.models.training.step import TrainingExamples
from cfdebias.scorers.loading import build_lazy_model

MODEL_FILES = (
    "model.safetensors",
    "config.json",
    "Vocab.txt",
    "training_args.bin",
    ".hidden.bin",
    "encoder/model.safetensors",
    "encoder/config.json",
    "onnx/model.onnx",
)


@pytest.fixture
def model_directory(tmp_path):
    """A directory of `MODEL_FILES`, each with its name as content and a fixed modification time."""
    directory = tmp_path / "model"
    for name in MODEL_FILES:
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
        os.utime(path, ns=(10**18, 10**18))
    return directory


def test_debiaser_fingerprint_matches_release(model_directory):
    assert build_lazy_model(str(model_directory)).fingerprint == "88e8c9c0d9"


def test_workflow_checksum_matches_release(model_directory, tmp_path):
    assert SourceChecksums(tmp_path / "checksums").get_checksum(model_directory) == "a950fd8600"


def test_standalone_run_key_matches_release(model_directory, tmp_path):
    tokens = TokenizedTexts(
        np.array([5, 6, 7], np.int32), np.array([], np.int8), np.array([2, 1], np.int64)
    )
    examples = TrainingExamples(tokens, np.array([0, 1], np.int64))
    run = TrainingRun(
        tmp_path, "", str(model_directory), ["neg", "pos"], TrainingConfig(2e-5), cross_entropy
    )
    assert compute_run_key(run, examples, examples) == "7d80de1888"


def test_cache_identity_matches_release():
    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[0.5, -2.0]])
    backend = SimpleNamespace(
        model=model, tokenizer=None, _get_identity_settings=lambda: ["fp32", 128]
    )
    expected = "0e700f52f7ba7a8faebd6c55edcca563e60f7ef30a6739c3998d0c6ef2e3dd8a"
    assert TextModel.compute_identity(backend) == expected
