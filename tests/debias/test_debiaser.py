"""A fitted `Debiaser`: drift warnings, scikit-learn compatibility, and stored column names."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict, cross_val_score

from cfdebias import Debiaser, InputError, InputWarning
from tests.helpers.data import NLI_CLASSES, generate_logits
from tests.helpers.debiasing import NLI_LABELS, NLI_LOGITS, NLI_ROWS, run_command

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")


@pytest.mark.parametrize("method_name", ["predict", "explain", "evaluate"])
def test_debiaser_warns_of_drifted_flag_rate(method_name):
    reference_rows = [*NLI_ROWS, *[{**NLI_ROWS[0], "hypothesis": "Zebras graze."}] * 900]
    reference_logits = generate_logits(reference_rows, gold_margin=3)
    debiaser = Debiaser(tolerance=30).fit(reference_rows, reference_logits)
    shifted_rows = [
        (f"The cook saw {i} judges", "The judges saw the cook", "neutral") for i in range(60)
    ]
    with pytest.warns(InputWarning, match="overlap_all matches 100% .* fit the debiaser on rows"):
        getattr(debiaser, method_name)(shifted_rows, NLI_LOGITS[:60])
    with warnings.catch_warnings(action="error"):
        getattr(debiaser, method_name)(reference_rows, reference_logits)
        debiaser.predict(shifted_rows[:5], NLI_LOGITS[:5])


def test_explain_reports_probability_of_debiased_class(nli_debiaser):
    actual = nli_debiaser.explain(NLI_ROWS, NLI_LOGITS)["debiased_probability"]
    expected = nli_debiaser.predict_proba(NLI_ROWS, NLI_LOGITS).max(axis=1)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("format_label", [str, str.upper])
def test_cross_validation_is_equal_for_string_and_integer_labels(format_label):
    logits_frame = pd.DataFrame(NLI_LOGITS, columns=NLI_CLASSES)
    inputs = pd.DataFrame(NLI_ROWS).drop(columns="label").join(logits_frame)
    string_labels = pd.Series(NLI_LABELS).map(format_label)
    integer_labels = np.array([NLI_CLASSES.index(label) for label in NLI_LABELS])
    arguments = {"estimator": Debiaser("mnli", tolerance=30), "X": inputs, "cv": KFold(2)}
    for scoring in ("roc_auc_ovr", "neg_log_loss", "f1_macro"):
        np.testing.assert_allclose(
            cross_val_score(y=string_labels, scoring=scoring, **arguments),
            cross_val_score(y=integer_labels, scoring=scoring, **arguments),
            equal_nan=False,
        )
    string_probs = cross_val_predict(y=string_labels, method="predict_proba", **arguments)
    integer_probs = cross_val_predict(y=integer_labels, method="predict_proba", **arguments)
    np.testing.assert_allclose(string_probs, integer_probs[:, np.argsort(NLI_CLASSES)])
    assert roc_auc_score(string_labels, string_probs, multi_class="ovr") > 0.9
    assert Debiaser("mnli").fit(NLI_ROWS, NLI_LOGITS).classes_.tolist() == NLI_CLASSES


def test_score_accepts_sample_weight(nli_debiaser):
    weights = np.arange(300) % 7
    predictions = nli_debiaser.predict(NLI_ROWS, NLI_LOGITS)
    expected = accuracy_score(NLI_LABELS, predictions, sample_weight=weights)
    actual = nli_debiaser.score(NLI_ROWS, NLI_LOGITS, sample_weight=weights)
    assert actual == pytest.approx(expected)
    assert expected != pytest.approx(f1_score(NLI_LABELS, predictions, average="micro"))
    with pytest.raises(InputError, match="Unknown argument 'sample_weights'"):
        nli_debiaser.score(NLI_ROWS, NLI_LOGITS, sample_weights=weights)


@pytest.mark.parametrize(
    "column_options", ["--first sentence2 --second sentence1 --label truth", "--label truth"]
)
def test_evaluate_uses_column_names_from_fit(nli_debiaser, nli_directory, capsys, column_options):
    new_names = {"label": "truth"}
    if "--first" in column_options:
        new_names |= {"premise": "sentence2", "hypothesis": "sentence1"}
    table = pd.DataFrame(NLI_ROWS).rename(columns=new_names)
    table.assign(label="neutral").to_csv("rows.csv", index=False)
    fit_command = "fit rows.csv --logits dev.csv --task mnli --tolerance 30 -o d.json"
    assert run_command(f"{fit_command} {column_options}") == 0
    for input_arguments in ("rows.csv", "dev.jsonl --text premise,hypothesis"):
        assert run_command(f"evaluate d.json {input_arguments} --logits dev.csv --json") == 0
        assert json.loads(capsys.readouterr().out) == nli_debiaser.evaluate(NLI_ROWS, NLI_LOGITS)


def test_apply_rejects_input_without_fitted_columns(nli_directory, capsys):
    table = pd.DataFrame(NLI_ROWS)
    table.assign(a=table["hypothesis"], b=table["premise"]).to_csv("rows.csv", index=False)
    assert run_command("fit rows.csv --logits dev.csv --task mnli --text a,b -o d.json") == 0
    assert run_command("apply d.json dev.jsonl --logits dev.csv -o out.csv") == 1
    assert "dev.jsonl has no column a, b" in capsys.readouterr().err
    assert not (nli_directory / "out.csv").exists()
