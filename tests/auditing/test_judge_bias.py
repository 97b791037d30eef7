"""Tests of the audit's position-bias and length-bias tests for judges."""

import pandas as pd
import pytest

from cfdebias import audit
from cfdebias.cli import main


def generate_judged_rows(predict_label, duplication_factor=1):
    """Generate 80 rows of two answers, with `predict_label(row)` in the column `prediction`."""
    rows = [
        {"q": str(i), "a": str(i).zfill(3 + 6 * (i % 4 < 2)), "b": f"{i:05}", "label": "ab"[i % 2]}
        for i in range(80 // duplication_factor)
    ] * duplication_factor
    return pd.DataFrame(rows).assign(prediction=list(map(predict_label, rows)))


def predict_first_answer(texts):
    return ["a"] * len(texts)


def test_judge_audit_reports_accuracy_by_position_and_length():
    rows = []
    predictions = []
    for i in range(80):
        label = "ab"[i % 2]
        correct_answer = "x" * (9 if i % 4 < 2 else 3)
        answers = [correct_answer, "y" * 5]
        first_answer, last_answer = answers if label == "a" else reversed(answers)
        rows.append({"q": str(i), "first": first_answer, "last": last_answer, "label": label})
        predictions.append("a" if len(first_answer) > len(last_answer) else "b")
    summary = audit(rows, predictions, text="q,first,last", choices="first=a,last=b").attrs
    assert summary["position"] == {
        "rows": {"first": 40, "last": 40},
        "accuracy": {"first": 50, "last": 50},
        "p": 1,
    }
    assert summary["length"]["accuracy"] == {"longest": 100, "shorter": 0}
    assert summary["length"]["p"] < 1e-10


def test_audit_command_reports_length_bias_and_position_bias(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    generate_judged_rows(lambda row: "ab"[len(row["a"]) < 5]).to_csv("rows.csv", index=False)
    command = ["audit", "rows.csv", "--text", "q,a,b", "--choices", "a=a,b=b"]
    assert main([*command, "--logits", "rows.csv"]) == 0
    assert capsys.readouterr().out.splitlines()[0].endswith("go with the right answer's length.")
    assert main([*command, "--model", f"{__name__}:predict_first_answer"]) == 0
    assert "--ignore order -o" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.filterwarnings("ignore:.*one class only")
def test_judge_audit_counts_duplicate_rows_once():
    rows = generate_judged_rows(lambda row: "a", duplication_factor=20)
    summary = audit(rows, rows["prediction"], text="q,a,b", choices="a=a,b=b").attrs
    assert summary["position"]["rows"] == {"a": 2, "b": 2}
