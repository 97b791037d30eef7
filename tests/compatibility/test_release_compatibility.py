"""What release 0.4.0 made public or stored keeps its names, and its files still open."""

import json
import re
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from cfdebias import Debiaser
from cfdebias.io import ReadOptions
from cfdebias.scorers.adapters import ModelOptions
from tests.compatibility import release_inputs as inputs
from tests.compatibility import release_snapshots as snapshots


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    inputs.prepare_directory()
    yield
    sys.modules.pop("release_user_code", None)


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_csv_equal(path, expected_path):
    pd.testing.assert_frame_equal(pd.read_csv(path), pd.read_csv(expected_path), atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "training_keys",
        "command_options",
        "python_api",
        "command_outputs",
        "training_outputs",
        pytest.param("workflow_outputs", marks=pytest.mark.workflow),
    ],
)
def test_snapshot_matches_release(name):
    """A feature may add to a stored snapshot. Changing or removing an entry breaks users."""
    actual = getattr(snapshots, f"snapshot_{name}")()
    assert actual == read_json(snapshots.get_snapshot_path(name))


def test_option_classes_have_a_field_for_each_common_keyword():
    """Keywords are routed to these classes by field name, and one with no field is dropped."""
    keywords = read_json(snapshots.get_snapshot_path("python_api"))["common keywords"]
    field_names = {field.name for field in (*fields(ReadOptions), *fields(ModelOptions))}
    assert set(keywords.split(", ")) - field_names == {"task"}


def test_debiaser_version_4_reproduces_predictions(capsys):
    inputs.extract_sample("files")
    assert read_json("debiaser.json")["format_version"] == 4
    inputs.run_command("apply debiaser.json hard.csv -o predictions.csv")
    assert_csv_equal("predictions.csv", "expected-predictions.csv")
    assert "warning" not in capsys.readouterr().err  # as there is if the fingerprint differs


def test_debiaser_version_4_is_saved_unchanged():
    inputs.extract_sample("files")
    Debiaser.load("debiaser.json").save("saved.json")
    assert read_json("saved.json") == read_json("debiaser.json")


def test_cache_is_hit_for_every_row():
    import transformers

    if transformers.__version__ != read_json("classifier/config.json")["transformers_version"]:
        pytest.skip("a cached model's identity includes the version of transformers")
    inputs.extract_sample("files")
    stored_cache = Path("cache.jsonl").read_bytes()
    inputs.run_command(inputs.PREDICT_COMMAND)
    assert Path("cache.jsonl").read_bytes() == stored_cache  # a miss would append a line
    assert_csv_equal("logits.csv", "expected-logits.csv")


def test_review_file_reproduces_comparison():
    inputs.extract_sample("files")
    actual = json.loads(inputs.run_command(f"{inputs.COMPARE_COMMAND} --json"))
    expected = read_json("expected-comparison.json")
    assert expected["labelled"] == 40
    for key in ("verdict", "changed", "labelled", "mended", "broken", "gain", "low", "high"):
        assert actual[key] == pytest.approx(expected[key])


def test_checkpoint_resumes_and_keeps_previous_best_epoch():
    """The checkpoint is of step 12 of 20, in the third epoch. The best epoch is the first."""
    inputs.extract_sample("checkpoint")
    inputs.run_command(inputs.TRAIN_COMMAND)
    actual = read_json("trained/training.json")
    expected = read_json("expected/training.json")
    assert actual["resumed_from_step"] == 12
    assert actual["kept_epoch"] == expected["kept_epoch"] == 1
    for key in ("validation_accuracy", "validation_worst_group"):
        assert actual[key][:2] == expected[key][:2]
        assert actual[key] == pytest.approx(expected[key], abs=10)  # CPUs differ in rounding
    actual_weights = load_file("trained/model.safetensors")
    for name, weights in load_file("expected/model.safetensors").items():
        np.testing.assert_allclose(actual_weights[name], weights, atol=1e-5, err_msg=name)


def test_report_reads_stored_score_files():
    inputs.extract_sample("workflow")
    inputs.run_command("report results/demo")
    assert "honestly" in Path("results/demo/tables/artifacts.md").read_text()


@pytest.mark.workflow
def test_workflow_reuses_finished_runs():
    inputs.extract_sample("workflow")
    expected = pd.read_csv("results/demo/scores.csv")
    expected_artifacts = read_json("results/demo/artifacts.json")
    output = inputs.run_workflow("--until", "collect")
    rules = set(re.findall(r"^(\w+) +\d+$", output, re.MULTILINE))
    assert rules <= {"groups", "score", "audit", "artifacts", "collect", "total"}
    pd.testing.assert_frame_equal(pd.read_csv("results/demo/scores.csv"), expected, atol=1e-3)
    actual_artifacts = read_json("results/demo/artifacts.json")
    assert snapshots.describe_json(actual_artifacts) == snapshots.describe_json(expected_artifacts)
