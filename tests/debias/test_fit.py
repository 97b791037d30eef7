"""`fit`: calibration, the regression check, and rows without a prediction."""

import json
import re

import numpy as np
import pytest
from scipy.special import softmax

from cfdebias import Debiaser, InputWarning
from cfdebias.core.errors import WorseError
from cfdebias.io import build_logits_frame, read_dataset, write_csv
from tests.helpers.data import NLI_CLASSES
from tests.helpers.debiasing import NLI_LABELS, NLI_LOGITS, NLI_ROWS, run_command

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")
FIT_COMMAND = "fit dev.jsonl --logits dev.csv --task mnli -o d.json"


def test_fit_keeps_probabilities_of_unflagged_rows_unless_calibrating(nli_debiaser, nli_directory):
    original_probs = softmax(NLI_LOGITS, axis=1)
    unflagged_mask = nli_debiaser.explain(NLI_ROWS, NLI_LOGITS)["shortcuts"] == ""
    expected_predictions = nli_debiaser.predict(NLI_ROWS, NLI_LOGITS).tolist()
    for option, is_unchanged in (
        ("", True),
        ("--keep-probabilities", True),
        ("--no-keep-probabilities", False),
    ):
        assert run_command(f"{FIT_COMMAND} --tolerance 30 {option}") == 0
        probs = Debiaser.load("d.json").predict_proba(NLI_ROWS, NLI_LOGITS)
        assert np.allclose(probs[unflagged_mask], original_probs[unflagged_mask]) == is_unchanged
        assert np.take(NLI_CLASSES, probs.argmax(axis=1)).tolist() == expected_predictions


def test_harmful_correction_can_be_evaluated_but_not_saved(nli_directory, capsys):
    (nli_directory / "d.json").write_text("previous")
    command = f"{FIT_COMMAND} --query te --sharpness 3"
    assert run_command(command) == 3
    assert (nli_directory / "d.json").read_text() == "previous"
    suggested_option = re.search(r"--max-loss \d+", capsys.readouterr().err)[0]
    assert run_command(f"{command} {suggested_option}") == 0
    with pytest.warns(InputWarning, match="makes the model worse"):
        debiaser = Debiaser(query="te", sharpness=3).fit(NLI_ROWS, NLI_LOGITS)
    assert debiaser.evaluate(NLI_ROWS, NLI_LOGITS)["high"] < 0
    with pytest.raises(WorseError):
        debiaser.save("d.json")


def test_fit_applies_max_loss_to_guarded_query(nli_directory):
    assert run_command(f"{FIT_COMMAND} --tolerance 100") == 0
    assert run_command(f"{FIT_COMMAND} --tolerance 100 --max-loss 0") == 3


def test_rows_without_scores_are_excluded_from_fit_and_get_no_class(nli_debiaser, nli_directory):
    partial_logits = np.where(np.arange(300)[:, None] < 30, np.nan, NLI_LOGITS)
    logits_path = "partial.csv"
    write_csv(
        logits_path, [build_logits_frame(read_dataset("dev.jsonl"), partial_logits, NLI_CLASSES)]
    )
    with pytest.warns(InputWarning, match="left out 30 of 300 rows"):
        debiaser = Debiaser(tolerance=30).fit(NLI_ROWS, logits_path)
    scored_inputs = (NLI_ROWS[30:], NLI_LOGITS[30:])
    expected = Debiaser(tolerance=30).fit(*scored_inputs).predict(*scored_inputs)
    assert debiaser.predict(NLI_ROWS, logits_path).tolist() == [None] * 30 + expected.tolist()
    table = debiaser.explain(NLI_ROWS, logits_path)
    assert table[["plain", "debiased"]][:30].isna().all(axis=None)
    correct_count = (expected == NLI_LABELS[30:]).sum()
    result = json.loads(json.dumps(debiaser.evaluate(NLI_ROWS, logits_path), allow_nan=False))
    actual = [result[key] for key in ("decided", "accuracy_decided", "debiased")]
    assert actual == pytest.approx([90, correct_count / 2.7, correct_count / 3])
    assert debiaser.score(NLI_ROWS, logits_path) == pytest.approx(correct_count / 300)
    assert "decided" not in nli_debiaser.evaluate(NLI_ROWS, NLI_LOGITS)
