"""`evaluate`: the confidence interval of the gain, and results by group."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.helpers.data import NLI_CLASSES
from tests.helpers.debiasing import NLI_LABELS, NLI_LOGITS, NLI_ROWS, run_command

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")


def test_evaluate_returns_paired_confidence_interval(nli_debiaser):
    old_correct_mask = np.array(NLI_CLASSES)[NLI_LOGITS.argmax(axis=1)] == NLI_LABELS
    new_correct_mask = nli_debiaser.predict(NLI_ROWS, NLI_LOGITS) == NLI_LABELS
    gains = 100.0 * new_correct_mask - 100.0 * old_correct_mask
    expected = stats.norm.interval(0.95, gains.mean(), gains.std() / np.sqrt(len(gains)))
    result = nli_debiaser.evaluate(NLI_ROWS, NLI_LOGITS)
    assert (result["low"], result["high"]) == pytest.approx(expected, abs=1e-3)
    assert result["low"] < result["high"]


def test_evaluate_by_crosses_columns_and_reports_worst_group(nli_debiaser, nli_directory, capsys):
    table = pd.DataFrame(NLI_ROWS).assign(a=np.arange(300) % 2, b=np.arange(300) // 150)
    table.to_csv("rows.csv", index=False)
    nli_debiaser.save("d.json")
    assert run_command("evaluate d.json rows.csv --logits dev.csv --by a --by b --json") == 0
    result = json.loads(capsys.readouterr().out)
    row_counts = {name: metrics["rows"] for name, metrics in result["by"].items()}
    assert row_counts == dict.fromkeys(["0, 0", "0, 1", "1, 0", "1, 1"], 75)

    table["correct"] = nli_debiaser.predict(NLI_ROWS, NLI_LOGITS) == NLI_LABELS
    groups = table.groupby(["a", "b", "label"])
    accuracies = groups["correct"].mean()
    a_value, b_value, label = accuracies.idxmin()
    worst_group = result["worst_group"]
    assert worst_group["debiased"] == pytest.approx(100 * accuracies.min())
    assert worst_group["debiased_group"] == f"a={a_value}, b={b_value}, label={label}"
    assert worst_group["debiased_rows"] == groups.size()[a_value, b_value, label]

    assert run_command("evaluate d.json rows.csv --logits dev.csv --by a") == 0
    stdout = capsys.readouterr().out
    assert "Worst group, debiased" in stdout
    assert "ATIE" not in stdout
