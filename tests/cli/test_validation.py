"""The validation of output paths."""

import pytest

from cfdebias.cli import main
from tests.helpers.logged_model import MODEL_SPEC, enter_model_directory


@pytest.mark.parametrize(
    "command",
    [
        "predict rows.csv -o user_model.py",
        "predict rows.csv -o rows.csv",
        "predict rows.csv -o new.csv --cache ./new.csv",
        "fit rows.csv --ignore case,confidence.txt -o confidence.txt",
        "fit rows.csv --shortcuts auto -o classifier/../classifier/config.json --model classifier",
    ],
)
def test_validate_output_paths_rejects_input_file(command, tmp_path, monkeypatch, capsys):
    enter_model_directory(tmp_path, monkeypatch)
    (tmp_path / "classifier").mkdir()
    (tmp_path / "classifier/config.json").write_text("{}")
    argv = command.split()
    assert main([*argv[:2], "--model", MODEL_SPEC, *argv[2:]]) == 1
    assert "is also an input" in capsys.readouterr().err
