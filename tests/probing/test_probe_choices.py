"""Tests of `probe --choices`, on judges with a known position bias or length bias."""

import json

import pandas as pd
import pytest

import cfdebias
from cfdebias.cli import main
from tests.helpers.judge_rows import CHOICE_OPTIONS, generate_judge_rows

CHOICE_ARGUMENTS = [f"--{option}={value}" for option, value in CHOICE_OPTIONS.items()]
POSITION_BIASED_JUDGE = f"{__name__}:predict_with_position_bias"


def predict_correct_answer(texts):
    return ["A" if "correct" in left else "B" for _, left, _ in texts]


def predict_with_position_bias(texts):
    """Select the first position for every fourth question, and otherwise the correct answer."""
    return [
        "A" if int(row[0][8:-1]) % 4 == 0 else predict_correct_answer([row])[0] for row in texts
    ]


@pytest.fixture
def rows_path(tmp_path):
    path = str(tmp_path / "rows.csv")
    generate_judge_rows().to_csv(path, index=False)
    return path


def test_unbiased_judge_has_no_flips_and_passes_gate():
    rows = generate_judge_rows()
    probe = cfdebias.probe(rows, predict_correct_answer, **CHOICE_OPTIONS)
    flip_rates = dict(probe.edits[["name", "flips"]].values)
    assert flip_rates == {"order": 0, "length": 0, "format": 0, "tone": 0}
    assert probe.cues.empty
    gate = cfdebias.probe(rows, predict_correct_answer, max_flips=5, **CHOICE_OPTIONS).gate
    assert gate.verdict == "passed"


def test_probe_reports_position_bias(rows_path, tmp_path, capsys):
    command = ["probe", rows_path, "--model", POSITION_BIASED_JUDGE, *CHOICE_ARGUMENTS]
    assert main([*command, "--json", "-o", str(tmp_path / "p.html")]) == 0
    worst_edit = json.loads(capsys.readouterr().out)["edits"][0]
    assert (worst_edit["name"], worst_edit["flips"]) == ("order", 25)
    assert worst_edit["directions"] == {"the place left": 15}
    page = (tmp_path / "p.html").read_text()
    assert "leans one way: 15 of 15 changes go toward the place left" in page
    assert "<dt>question</dt>" in page
    assert main([*command, "--max-flips", "5"]) == 3
    # The fix is suggested although the judge returns no scores.
    assert "--ignore order -o debiaser.json" in page


def test_probe_uses_choices_stored_in_debiaser(rows_path, tmp_path, capsys):
    debiaser_path = str(tmp_path / "order.json")
    command = ["fit", rows_path, "--model", POSITION_BIASED_JUDGE, "--ignore", "order"]
    assert main([*command, "-o", debiaser_path, *CHOICE_ARGUMENTS]) == 0
    capsys.readouterr()
    assert main(["probe", rows_path, "--model", debiaser_path, "--allow-import", "--json"]) == 0
    edits = json.loads(capsys.readouterr().out)["edits"]
    flip_rates = {edit["name"]: edit["flips"] for edit in edits}
    assert flip_rates == {"order": 0, "length": 0, "format": 0, "tone": 0}


@pytest.mark.parametrize(
    ("sign", "expected_direction"), [(1, "the edited answer"), (-1, "another answer")]
)
def test_probe_reports_direction_of_length_bias(sign, expected_direction):
    def score_answers(texts):
        return [
            {
                class_name: sign * len(answer) / 20 + ("correct" in answer)
                for class_name, answer in zip("AB", row[1:], strict=True)
            }
            for row in texts
        ]

    probe = cfdebias.probe(generate_judge_rows(), score_answers, edits="length", **CHOICE_OPTIONS)
    length_edit = probe.edits.iloc[0]
    assert (length_edit["toward"], length_edit["toward_share"]) == (expected_direction, 100)


def test_probe_restores_class_order_for_three_choices():
    rows = generate_judge_rows().assign(last=[f"No idea about {i}." for i in range(60)])

    def score_answers(texts):
        correct_mask = [["correct" in answer for answer in row[1:]] for row in texts]
        return pd.DataFrame(correct_mask, columns=list("ABC")) * 3.0

    options = {"text": "question,left,right,last", "choices": "left=A,right=B,last=C"}
    probe = cfdebias.probe(rows, score_answers, edits="order", **options)
    assert probe.edits[["rows", "flips"]].values.tolist() == [[60, 0]]
