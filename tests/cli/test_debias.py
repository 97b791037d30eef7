"""`cfdebias fit`, `apply` and `evaluate` on saved logits."""

import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cfdebias.cli import main
from tests.helpers.data import (
    NLI_CLASSES,
    generate_logits,
    generate_nli_rows,
    write_jsonl,
    write_logits,
)

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")
ROWS = generate_nli_rows(300)
LOGITS = generate_logits(ROWS)
FIT_COMMAND = "fit dev.jsonl --logits dev.csv --task mnli -o d.json"
APPLY_COMMAND = "apply d.json dev.jsonl --logits dev.csv"


def run_command(command):
    return main(command.split())


def update_debiaser_file(**changes):
    path = Path("d.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


# Each function corrupts an input file, and its key is a part of the expected error message.
CORRUPTIONS = {
    "finite number": lambda: write_logits(Path("dev.csv"), np.where(LOGITS > 3, np.nan, LOGITS)),
    "299 rows but dev.jsonl has 300": lambda: write_logits(Path("dev.csv"), LOGITS[1:]),
    "is empty": lambda: Path("dev.jsonl").write_text(""),
    "newer cfdebias": lambda: update_debiaser_file(format_version=5),
    "is damaged": lambda: update_debiaser_file(c="much"),
    "not JSON": lambda: Path("d.json").write_bytes(b"\x80\x04"),
    "No such file": lambda: Path("dev.csv").unlink(),
}


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    """Rows, their logits and a fitted debiaser, in a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "dev.jsonl", ROWS)
    write_logits(tmp_path / "dev.csv", LOGITS)
    assert run_command(FIT_COMMAND) == 0


def test_apply_preserves_order_and_ids_and_agrees_with_evaluate(capsys):
    assert run_command(f"{FIT_COMMAND} --query log_te --sharpness 1 --max-loss 50") == 0
    assert run_command(APPLY_COMMAND) == 0
    output_rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["id"] for row in output_rows] == [row["id"] for row in ROWS]
    assert [row["plain"] for row in output_rows] == [NLI_CLASSES[i] for i in LOGITS.argmax(axis=1)]
    evaluate_command = "evaluate d.json dev.jsonl --logits dev.csv --json --by Label --plot t.png"
    assert run_command(evaluate_command) == 0
    metrics = json.loads(capsys.readouterr().out)
    fixed_count = sum(row["debiased"] == row["label"] != row["plain"] for row in output_rows)
    regressed_count = sum(row["plain"] == row["label"] != row["debiased"] for row in output_rows)
    assert metrics["rows"] == 300
    assert (metrics["better"], metrics["worse"]) == (fixed_count, regressed_count)
    expected_gain = (fixed_count - regressed_count) / 3
    assert metrics["debiased"] - metrics["plain"] == pytest.approx(expected_gain)
    assert sum(group["worse"] for group in metrics["by"].values()) == regressed_count > 0
    assert Path("t.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("expected_message", CORRUPTIONS)
def test_apply_reports_corrupt_input_in_one_line_and_keeps_previous_output(
    capsys, expected_message
):
    Path("out.csv").write_text("previous")
    CORRUPTIONS[expected_message]()
    capsys.readouterr()
    expected_files = sorted(os.listdir())
    assert run_command(f"{APPLY_COMMAND} -o out.csv") == 1
    captured = capsys.readouterr()
    assert captured.out == ""
    assert captured.err.count("\n") == 1
    assert expected_message in captured.err
    assert Path("out.csv").read_text() == "previous"
    assert sorted(os.listdir()) == expected_files


def test_apply_does_not_overwrite_input(capsys):
    assert run_command(f"{APPLY_COMMAND} -o dev.csv") == 1
    assert "also an input" in capsys.readouterr().err


def test_apply_imports_stored_feature_only_with_allow_import():
    Path("marker.py").write_text(
        "open('imported', 'w').close()\nlength = lambda _, text: len(text)"
    )
    bias_model = {
        "about": {},
        "classes": NLI_CLASSES,
        "features": ["marker:length"],
        "intercept": [0, 0, 0],
        "weights": {"marker:length": [0, 0, 0]},
    }
    assert run_command(f"{FIT_COMMAND} --query log_te") == 0
    update_debiaser_file(bias_model=bias_model)
    assert run_command(APPLY_COMMAND) == 1
    assert not Path("imported").exists()
    assert run_command(f"{APPLY_COMMAND} --allow-import") == 0


@pytest.mark.parametrize(
    ("feature", "extra_args", "expected_message"),
    [
        ("builtins:exec", "", "standard library"),
        ("builtins:exec", "--shortcuts auto", "standard library"),
        ("all_words", "", "Add --query log_te"),
        ("all_words", "--query log_te", "--train"),
    ],
)
def test_fit_rejects_unusable_features_of_task_file(capsys, feature, extra_args, expected_message):
    Path("task.yaml").write_text(f"classes: {NLI_CLASSES}\nfeatures: ['{feature}']")
    command = f"fit dev.jsonl --logits dev.csv --task task.yaml {extra_args} -o custom.json"
    assert run_command(command) == 1
    assert expected_message in capsys.readouterr().err


@pytest.mark.slow
def test_commands_on_logits_do_not_import_torch():
    script = """
import sys
from cfdebias.cli import main
for command in ("fit --task mnli -o d.json", "apply d.json", "evaluate d.json", "audit"):
    assert main([*command.split(), "dev.jsonl", "--logits", "dev.csv"]) == 0
sys.exit("torch" in sys.modules or "transformers" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
