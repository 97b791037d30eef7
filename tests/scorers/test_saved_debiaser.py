"""A debiaser file that is passed as `--model`."""

import json

import numpy as np
import pytest

from cfdebias.cli import main
from tests.helpers.logged_model import (
    enter_model_directory,
    read_positive_probs,
    run_with_logged_model,
)


def test_debiaser_file_works_as_model_in_every_command(tmp_path, monkeypatch, capsys):
    enter_model_directory(tmp_path, monkeypatch)
    assert run_with_logged_model("fit rows.csv --ignore word:good --max-loss 100 -o d.json")[0] == 0
    input_args = ["rows.csv", "--model", "d.json"]
    assert main(["predict", *input_args]) == 1
    assert "--allow-import" in capsys.readouterr().err
    input_args.append("--allow-import")
    assert main(["predict", *input_args, "-o", "out.csv"]) == 0
    np.testing.assert_allclose(read_positive_probs(), 0.1, atol=1e-4)
    capsys.readouterr()
    assert main(["audit", *input_args, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(33.35)
    assert main(["probe", *input_args, "--json", "--max-calls", "600"]) == 0
    assert json.loads(capsys.readouterr().out)["cues"] == []
    assert main(["repair", *input_args, "--ignore", "case", "-o", "repaired"]) == 1
    assert "Cannot load" not in capsys.readouterr().err
