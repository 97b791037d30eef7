"""The bound that `--dry-run` prints, compared with the calls that a command really makes."""

import re

import pandas as pd
import pytest

from cfdebias import audit
from cfdebias.cli import main
from tests.helpers.logged_model import (
    MODEL_SOURCE,
    MODEL_SPEC,
    enter_model_directory,
    read_logged_batches,
    run_with_logged_model,
)


@pytest.fixture(autouse=True)
def model_directory(tmp_path, monkeypatch):
    enter_model_directory(tmp_path, monkeypatch)


def parse_call_bound(output):
    return int(re.search(r"at most ([\d,]+)", output)[1].replace(",", ""))


@pytest.mark.parametrize(
    "command",
    [
        "predict rows.csv -o out.csv",
        "audit rows.csv",
        "probe rows.csv --max-calls 300",
        "fit rows.csv --ignore punctuation,word:review -o d.json",
    ],
)
def test_dry_run_sends_nothing_and_bounds_call_count(command, capsys):
    assert run_with_logged_model(f"{command} --dry-run") == (0, [])
    call_bound = parse_call_bound(capsys.readouterr().out)
    exit_status, batches = run_with_logged_model(command)
    assert exit_status == 0
    assert call_bound / 4 < sum(map(len, batches)) <= call_bound


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")
def test_dry_run_bounds_call_count_of_debiaser_and_judge(tmp_path, capsys):
    run_with_logged_model("fit rows.csv --ignore word:review -o d.json")
    rows = [{"q": f"Why {i}?", "a": f"It is {i}. So.", "b": "No. Not so."} for i in range(60)]
    pd.DataFrame(rows).to_csv("pairs.csv", index=False)
    logging_source = MODEL_SOURCE.partition("    if os")[0]
    judge_source = logging_source + "    return ['AB'[a < b] for _, a, b in texts]"
    (tmp_path / "judge.py").write_text(judge_source)
    judge_args = "pairs.csv --model judge:classify_texts --text q,a,b --choices a=A,b=B"
    assert main(f"fit {judge_args} --ignore order -o order.json".split()) == 0
    labeled_rows = [{**row, "label": "AB"[i % 2]} for i, row in enumerate(rows)]
    assert "position" in audit(labeled_rows, model="order.json", allow_import=True).attrs
    for command in (
        "predict pairs.csv --model order.json --allow-import -o out.csv",
        "predict rows.csv --model d.json --allow-import -o out.csv",
        f"probe {judge_args}",
    ):
        (tmp_path / "batches.jsonl").write_text("")
        capsys.readouterr()
        assert main([*command.split(), "--dry-run"]) == 0
        call_bound = parse_call_bound(capsys.readouterr().out)
        assert main(command.split()) == 0
        assert call_bound / 4 < sum(map(len, read_logged_batches())) <= call_bound


def test_dry_run_bounds_call_count_of_compare_with_edits(capsys):
    command = f"compare rows.csv {MODEL_SPEC} {MODEL_SPEC} --edits case".split()
    assert main([*command, "--dry-run"]) == 0
    call_bound = parse_call_bound(capsys.readouterr().out)
    assert call_bound == 2 * (2000 + 4 * 2000)
    assert main(command) == 0
    assert 2 * 2000 < sum(map(len, read_logged_batches())) <= call_bound
