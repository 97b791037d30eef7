"""`fit --choices … --ignore order`: a judge scores every rotation of a row, and may abstain."""

import json

import numpy as np
import pandas as pd
import pytest

from cfdebias import Debiaser, InputError, InputWarning
from tests.helpers.debiasing import run_command

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")
FIELD_OPTIONS = {"text": "question,left,right", "choices": "left=A,right=B"}
FIT_COMMAND = (
    "fit pairs.csv --model judge:judge --text question,left,right --choices left=A,right=B"
)
# The word counts of both choices, and the label. For `score_by_length`, the two orders agree on the
# first four rows, and the prediction for the fourth is wrong.
LENGTHS_AND_LABELS = [(9, 1, "A"), (1, 9, "B"), (2, 8, "B"), (8, 2, "B"), (4, 5, "A"), (5, 4, "B")]
PAIRS = pd.DataFrame(
    {
        "question": f"Why {index}?",
        "left": "so " * left_length,
        "right": "as " * right_length,
        "label": label,
    }
    for index, (left_length, right_length, label) in enumerate(LENGTHS_AND_LABELS)
)
EXPECTED_PREDICTIONS = ["A", "B", "B", "A", None, None]


def score_by_length(rows):
    """A judge that prefers the longer choice, with a position bias of two words for the first."""
    margins = [len(left.split()) + 2 - len(right.split()) for _, left, right in rows]
    return [{"A": 1 / (1 + np.exp(-margin)), "B": 1 / (1 + np.exp(margin))} for margin in margins]


def predict_by_length(rows):
    """The same judge, with hard labels as its output."""
    return [max(probs, key=probs.get) for probs in score_by_length(rows)]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PAIRS.to_csv("pairs.csv", index=False)
    (tmp_path / "judge.py").write_text(f"from {__name__} import score_by_length as judge")
    return tmp_path


@pytest.mark.parametrize("model", [score_by_length, predict_by_length])
def test_predict_abstains_if_orders_disagree(model):
    with pytest.warns(InputWarning, match="left out 2 of 6 rows"):
        debiaser = Debiaser(model=model, ignore="order", **FIELD_OPTIONS).fit(PAIRS)
    assert debiaser.predict(PAIRS).tolist() == EXPECTED_PREDICTIONS
    assert np.isnan(debiaser.predict_proba(PAIRS)).all(axis=1).tolist() == [False] * 4 + [True] * 2
    assert debiaser.predict([("Why?", "so " * 9, "as")]).tolist() == ["A"]
    assert debiaser.score(PAIRS) == 0.5


def test_fit_rejects_order_edit_on_three_texts_without_choices():
    with pytest.raises(InputError, match="--choices does not say which are answers"):
        Debiaser(model=score_by_length, ignore="order", text=FIELD_OPTIONS["text"]).fit(PAIRS)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_evaluate_supports_correction_on_rows_without_prediction():
    def score_texts(texts):
        return [None if text == "Hm" else {"no": 0.2, "yes": 0.8} for text in texts]

    rows = [("Fine", "yes"), ("Dull", "no"), ("Good", "yes"), ("Hm", "yes")]
    result = Debiaser(model=score_texts, shortcuts="auto").fit(rows).evaluate(rows)
    assert (result["decided"], result["debiased"]) == (75, 50)


def test_fit_warns_if_calibration_lacks_labels():
    debiaser = Debiaser(
        model=score_by_length, ignore="order", keep_probabilities=False, **FIELD_OPTIONS
    )
    with pytest.warns(InputWarning, match="Calibration needs gold labels"):
        debiaser.fit(PAIRS.drop(columns="label"))


def test_fit_rejects_averaging_of_hard_labels():
    with pytest.raises(InputError, match="only the predicted classes"):
        Debiaser(model=predict_by_length, ignore="order,gender", **FIELD_OPTIONS).fit(PAIRS)


def test_apply_and_evaluate_use_stored_fields_and_choices(working_directory, capsys):
    assert run_command(f"{FIT_COMMAND} --ignore order -o d.json") == 0
    assert run_command("apply d.json pairs.csv --allow-import -o out.csv") == 0
    assert "2 rows have no answer" in capsys.readouterr().err
    table = pd.read_csv("out.csv", keep_default_na=False)
    assert list(table)[:6] == ["question", "left", "right", "label", "plain", "debiased"]
    assert table["debiased"].tolist() == [prediction or "" for prediction in EXPECTED_PREDICTIONS]
    assert table["debiased_probability"][4:].tolist() == ["", ""]
    assert table["plain"].tolist() == list("ABBAAA")

    assert run_command("evaluate d.json pairs.csv --allow-import --json") == 0
    result = json.loads(capsys.readouterr().out)
    actual = [result[key] for key in ("plain", "debiased", "decided", "accuracy_decided")]
    assert actual == pytest.approx([400 / 6, 50, 400 / 6, 75])

    PAIRS.set_axis(["q", "x", "y", "label"], axis=1).to_csv("other.csv", index=False)
    assert run_command("apply d.json other.csv --allow-import --text q,x,y -o other-out.csv") == 0
    assert pd.read_csv("other-out.csv")["debiased"].equals(pd.read_csv("out.csv")["debiased"])


def test_evaluate_reports_no_decisions_if_judge_always_selects_first(working_directory, capsys):
    (working_directory / "judge.py").write_text(
        "judge = lambda rows: [{'A': 0.9, 'B': 0.1}] * len(rows)"
    )
    assert run_command(f"{FIT_COMMAND} --ignore order -o d.json") == 0
    assert run_command("evaluate d.json pairs.csv --allow-import --json") == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["decided"], result["accuracy_decided"], result["debiased"]) == (0, None, 0)
    assert run_command("evaluate d.json pairs.csv --allow-import") == 0
    assert "nan" not in capsys.readouterr().out


def test_explain_prefixes_field_that_collides_with_output_column():
    pairs = PAIRS.rename(columns={"left": "plain"})
    options = {key: value.replace("left", "plain") for key, value in FIELD_OPTIONS.items()}
    table = Debiaser(model=score_by_length, ignore="order", **options).fit(pairs).explain(pairs)
    assert table["text: plain"].tolist() == PAIRS["left"].tolist()
    assert table["plain"].tolist() == list("ABBAAA")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shortcuts auto", "no fitted correction"),
        ("--ignore order --shortcuts length>=5", "no fitted correction"),
        ("--ignore length", "cannot be ignored"),
        ("--ignore order --choices left=A,middle=B", "Unknown field"),
    ],
)
def test_fit_rejects_options_incompatible_with_choices(working_directory, capsys, options, message):
    assert run_command(f"{FIT_COMMAND} {options} -o d.json") == 1
    assert message in capsys.readouterr().err
