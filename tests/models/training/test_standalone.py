"""End-to-end test of the group robustness methods, through `cfdebias train`."""

import json

import numpy as np
import pytest
import transformers

from cfdebias.cli import main
from cfdebias.models.inference import ClassifierPredictor
from tests.helpers.data import TINY_MODEL_CONFIG, write_jsonl
from tests.helpers.models import save_architecture


def generate_rows(row_count, seed):
    """Generate rows whose core word matches the label in 80% of rows, and spurious word in 90%.

    The last word prevents duplicates between splits, and is not in the tokenizer's vocabulary.
    """
    rng = np.random.default_rng(seed)
    rows = []
    for label in rng.integers(2, size=row_count):
        core_word = ("baker", "pilot")[label ^ (rng.random() < 0.2)]
        spurious_word = ("poet", "miner")[label ^ (rng.random() < 0.1)]
        text = f"the {core_word} the {spurious_word} x{seed}"
        rows.append({"text": text, "label": "ab"[label], "spurious": spurious_word})
    return rows


@pytest.mark.parametrize("method", ["baseline", "group_dro", "jtt", "dfr"])
def test_group_methods_learn_core_feature_and_baseline_learns_spurious_feature(tmp_path, method):
    config_fields = {**TINY_MODEL_CONFIG, "num_hidden_layers": 1, "initializer_range": 0.1}
    encoder_name = save_architecture(
        tmp_path / "encoder", "bert", transformers.AutoModel, **config_fields
    )
    train_path = write_jsonl(tmp_path / "train.jsonl", generate_rows(1000, 0))
    validation_path = write_jsonl(tmp_path / "dev.jsonl", generate_rows(600, 1))
    output_directory = tmp_path / "model"
    command = ["train", train_path, "--validation", validation_path, "--encoder", encoder_name]
    command += ["--method", method, "--learning-rate", "5e-3", "-o", output_directory]
    if method != "baseline":
        command += ["--groups", "spurious"]

    assert main(list(map(str, command))) == 0

    predictor = ClassifierPredictor(output_directory)
    logits = predictor.predict([("the baker the miner x2",), ("the pilot the poet x2",)])
    predictions = [predictor.model.classes[index] for index in logits.argmax(axis=1)]
    assert predictions == (["b", "a"] if method == "baseline" else ["a", "b"])
    record = json.loads((output_directory / "training.json").read_text())
    assert record["groups"] == ([] if method == "baseline" else ["spurious"])
