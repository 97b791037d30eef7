"""The directory that `repair` writes: which libraries load it, and its state after a failure."""

import json
import os
import resource
import shutil
import tarfile

import numpy as np
import pytest
from huggingface_hub import ModelCard
from tokenizers import Tokenizer
from torch import nn

import cfdebias
from cfdebias import InputError, cli
from cfdebias.models.inference import ClassifierPredictor
from cfdebias.models.training.step import StepRunner
from tests.helpers.data import REPOSITORY_ROOT, generate_nli_rows, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")

PAIRS = [(row["premise"], row["hypothesis"]) for row in generate_nli_rows(25)]
# A repair that barely changes the weights.
MINIMAL_OPTIONS = {"ignore": "word:never", "epochs": 1, "learning_rate": 1e-7, "precision": "fp32"}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_repaired_model_from_release_0_3_loads_and_can_be_replaced(nli_dir, tmp_path):
    with tarfile.open(REPOSITORY_ROOT / "tests/stored/repaired-0.3.0.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    directory = tmp_path / "repaired"
    logits = ClassifierPredictor(directory).predict([("the film is very good",), ("never bad",)])
    np.testing.assert_allclose(logits, [[-0.88642, -0.28389], [-0.58628, -0.91999]], atol=1e-4)
    cfdebias.repair(PAIRS, nli_dir, output=directory, **MINIMAL_OPTIONS)
    assert json.loads((directory / "repair.json").read_text())["model"] == nli_dir.name


def test_repair_copies_model_card_metadata_license_and_tokenizer(nli_dir, tmp_path):
    source_directory = shutil.copytree(nli_dir, tmp_path / "mine: v2")
    (source_directory / "README.md").write_text("---\nlicense: mit\nmetrics: [f1]\n---\nMine")
    (source_directory / "LICENSE").write_text("Terms")
    cfdebias.repair(PAIRS, source_directory, output=tmp_path / "new", **MINIMAL_OPTIONS)
    metadata = ModelCard.load(tmp_path / "new/README.md").data
    assert (metadata.base_model, metadata.license, metadata.metrics) == ("mine: v2", "mit", None)
    assert (tmp_path / "new/LICENSE").read_text() == "Terms"
    assert Tokenizer.from_file(str(tmp_path / "new/tokenizer.json")).truncation is None


@pytest.mark.slow
@pytest.mark.parametrize("from_directory", [False, True])
def test_repair_preserves_cross_encoder_activation_and_prompt(nli_dir, tmp_path, from_directory):
    cross_encoder_class = pytest.importorskip("sentence_transformers").CrossEncoder
    original_model = cross_encoder_class(
        str(nli_dir),
        activation_fn=nn.Tanh(),
        prompts={"ask": "the judge said "},
        default_prompt_name="ask",
    )
    original_model.save(str(tmp_path / "old"), create_model_card=False)
    model_spec = tmp_path / "old" if from_directory else original_model
    cfdebias.repair(PAIRS, model_spec, output=tmp_path / "new", **MINIMAL_OPTIONS)
    expected = original_model.predict(PAIRS)
    actual = cross_encoder_class(str(tmp_path / "new")).predict(PAIRS)
    assert 0 < np.abs(actual - expected).max() < 0.01
    np.testing.assert_allclose(
        np.tanh(ClassifierPredictor(model_spec).predict(PAIRS)), expected, atol=1e-4
    )


def test_repair_rejects_concurrent_repair_into_same_directory(nli_dir, tmp_path, monkeypatch):
    original_run_step = StepRunner.run_step
    errors = []

    def run_step_with_concurrent_repair(self, batch_index, learning_rate):
        with pytest.raises(InputError, match="Another command is writing") as error:
            cfdebias.repair(PAIRS, nli_dir, output=tmp_path / "new", **MINIMAL_OPTIONS, seed=2)
        errors.append(error)
        original_run_step(self, batch_index, learning_rate)

    monkeypatch.setattr(StepRunner, "run_step", run_step_with_concurrent_repair)
    cfdebias.repair(PAIRS, nli_dir, output=tmp_path / "new", **MINIMAL_OPTIONS)
    assert len(errors) > 1
    assert json.loads((tmp_path / "new/repair.json").read_text())["training"]["seed"] == 1
    assert os.listdir(tmp_path) == ["new"]


def test_repair_command_keeps_previous_output_if_write_fails(nli_dir, tmp_path, capsys):
    rows_path = write_jsonl(tmp_path / "rows.jsonl", generate_nli_rows(25))
    args = ["repair", str(rows_path), "--model", str(nli_dir), "--ignore", "word:never"]
    args += ["--epochs", "1", "--learning-rate", "1e-7", "-o", str(tmp_path / "new")]
    assert cli.main(args) == 0
    previous_files = read_files(tmp_path / "new")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    weights_size = len(previous_files["model.safetensors"])
    resource.setrlimit(resource.RLIMIT_FSIZE, (weights_size - 1, hard_limit))
    try:
        exit_code = cli.main(args)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert exit_code == 1
    assert "File too large. Nothing was replaced" in capsys.readouterr().err
    assert read_files(tmp_path / "new") == previous_files
    assert cli.main(args) == 0
    assert sorted(os.listdir(tmp_path)) == ["new", "rows.jsonl"]
