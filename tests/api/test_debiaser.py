"""The public `Debiaser` class."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.utils.validation import check_is_fitted

from cfdebias import Debiaser, InputError, InputWarning
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.debias import state
from cfdebias.io import read_dataset
from tests.helpers.data import NLI_CLASSES, REPOSITORY_ROOT, generate_logits, generate_nli_rows

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")
ROWS = generate_nli_rows(300)
TEXT_PAIRS = [(row["premise"], row["hypothesis"]) for row in ROWS]
LOGITS = generate_logits(ROWS)
STORED_DIRECTORY = REPOSITORY_ROOT / "tests" / "stored"
FULL_OVERLAP_PAIRS = [("The cook saw the judge .", "The judge saw the cook .")]


def build_table(logits):
    """Return `ROWS` as a DataFrame, with one column of `logits` per class."""
    return pd.DataFrame(ROWS).join(pd.DataFrame(logits, columns=NLI_CLASSES))


def test_effects_match_hand_calculation_with_packaged_bias_model():
    debiaser = Debiaser("mnli", query="te", sharpness=0.5).fit(ROWS, LOGITS)
    expected = np.array([0.5, 0.3, 0.2]) - 0.5 * np.array([0.7322, 0.0904, 0.1773])
    actual = debiaser.effects(FULL_OVERLAP_PAIRS, [[0.5, 0.3, 0.2]])
    assert actual.loc[0, NLI_CLASSES].tolist() == pytest.approx(expected, abs=1e-3)
    assert debiaser.predict(FULL_OVERLAP_PAIRS, [[0.5, 0.3, 0.2]]).tolist() == ["neutral"]


def test_fit_gives_same_result_for_every_container():
    import datasets

    triples = [(row["premise"], row["hypothesis"], row["label"]) for row in ROWS]
    class_label = datasets.ClassLabel(names=sorted(NLI_CLASSES))  # differs from MNLI's order
    dataset = datasets.Dataset.from_list(ROWS).cast_column("label", class_label)
    expected = Debiaser("mnli").fit(ROWS, LOGITS).evaluate(ROWS, LOGITS)
    for rows in (triples, np.array(triples), pd.DataFrame(ROWS).set_index("id"), dataset):
        assert Debiaser("mnli").fit(rows, LOGITS.tolist()).evaluate(rows, LOGITS) == expected
    y = np.array([NLI_CLASSES.index(row["label"]) for row in ROWS])
    assert Debiaser("mnli").fit(TEXT_PAIRS, LOGITS, y).evaluate(TEXT_PAIRS, LOGITS, y) == expected


def test_debiaser_supports_sklearn_clone_score_and_grid_search():
    logits = generate_logits(ROWS, gold_margin=4)
    inputs = build_table(logits)
    y = inputs.pop("label")
    debiaser = Debiaser("mnli", tolerance=100).fit(inputs, y)
    check_is_fitted(debiaser)
    assert debiaser.predict(inputs).tolist() == debiaser.predict(ROWS, logits).tolist()
    assert debiaser.score(inputs, y) == pytest.approx(accuracy_score(y, debiaser.predict(inputs)))
    cloned_debiaser = clone(debiaser)
    assert cloned_debiaser.tolerance == 100
    assert not hasattr(cloned_debiaser, "c_")
    with pytest.raises(NotFittedError):
        check_is_fitted(cloned_debiaser)
    with pytest.raises(InputError, match="not fitted"):
        cloned_debiaser.predict(inputs)
    grid = {"tolerance": [100, 0]}
    search = GridSearchCV(cloned_debiaser, grid, cv=KFold(3), error_score="raise").fit(inputs, y)
    corrected_score, uncorrected_score = search.cv_results_["mean_test_score"]
    original_accuracy = accuracy_score(y, inputs[NLI_CLASSES].idxmax(axis=1))
    assert corrected_score < uncorrected_score == pytest.approx(original_accuracy)
    assert search.best_params_ == {"tolerance": 0}


@pytest.mark.parametrize("class_order", [NLI_CLASSES, NLI_CLASSES[::-1]])
def test_debiaser_supports_sklearn_metrics_on_integer_labels(class_order):
    inputs = build_table(LOGITS).drop(columns="label")
    y = np.array([class_order.index(row["label"]) for row in ROWS])
    debiaser = Debiaser("mnli", tolerance=0, gold_labels=class_order)
    scores = cross_val_score(
        debiaser, inputs, y, cv=KFold(3), scoring="accuracy", error_score="raise"
    )
    original_predictions = inputs[NLI_CLASSES].idxmax(axis=1).map(class_order.index)
    assert scores.mean() == pytest.approx(accuracy_score(y, original_predictions))
    assert debiaser.fit(inputs, y).classes_.tolist() == [0, 1, 2]
    assert set(debiaser.fit(inputs, LOGITS, y=y).predict(inputs, LOGITS)) == set(NLI_CLASSES)


@pytest.mark.parametrize("query", ["guarded", "te", "tie"])
def test_predict_proba_agrees_with_predict_and_calibrates_overconfidence(query):
    rows = generate_nli_rows(3000)
    logits = 3 * generate_logits(rows, gold_margin=1.5)
    debiaser = Debiaser(query=query, keep_probabilities=False).fit(rows[:1500], logits[:1500])
    probs = debiaser.predict_proba(rows[1500:], logits[1500:])
    predictions = debiaser.predict(rows[1500:], logits[1500:])
    assert debiaser.classes_[probs.argmax(axis=1)].tolist() == predictions.tolist()
    np.testing.assert_allclose(probs.sum(axis=1), 1)
    accuracy = accuracy_score([row["label"] for row in rows[1500:]], predictions)
    assert probs.max(axis=1).mean() == pytest.approx(accuracy, abs=0.03)
    assert softmax(logits, axis=1).max(axis=1).mean() > accuracy + 0.08


def test_fit_accepts_function_as_model():
    logits_by_pair = dict(zip(TEXT_PAIRS, LOGITS, strict=True))

    def look_up_logits(pairs):
        return [logits_by_pair[pair] for pair in pairs]

    logits = look_up_logits(TEXT_PAIRS)
    expected = Debiaser("mnli", query="log_te", budget=3).fit(ROWS, logits).evaluate(ROWS, logits)
    debiaser = Debiaser(model=look_up_logits, query="log_te", budget=3).fit(ROWS)
    assert debiaser.evaluate(ROWS) == expected


def test_explain_preserves_dataframe_index():
    table = build_table(LOGITS).sample(50, random_state=0)
    table["plain"] = Debiaser("mnli").fit(ROWS, LOGITS).explain(table)["plain"]
    assert table["plain"].tolist() == table[NLI_CLASSES].idxmax(axis=1).tolist()


def test_explain_and_predict_are_independent_of_chunk_size(monkeypatch):
    debiaser = Debiaser(tolerance=20).fit(ROWS, LOGITS)
    expected = debiaser.explain(ROWS, LOGITS)
    monkeypatch.setattr(state, "CHUNK_ROWS", 70)
    pd.testing.assert_frame_equal(debiaser.explain(ROWS, LOGITS), expected)
    assert debiaser.predict(ROWS, LOGITS).tolist() == expected["debiased"].tolist()
    assert expected["debiased"].tolist() != expected["plain"].tolist()


@pytest.mark.parametrize(
    "stored_case",
    json.loads((STORED_DIRECTORY / "explicit-settings-v1.json").read_text()),
    ids=lambda stored_case: str(stored_case["options"]),
)
def test_fit_with_explicit_options_matches_first_release(stored_case, tmp_path):
    options = stored_case["options"]
    default_query = "te" if options.get("sharpness") == "as_written" else "log_te"
    debiaser = Debiaser(**{"query": default_query} | options, max_loss=100).fit(ROWS, LOGITS)
    metrics = debiaser.evaluate(ROWS, LOGITS)
    assert list(metrics.pop("classes")) == NLI_CLASSES
    assert metrics.pop("low") <= metrics["debiased"] - metrics["plain"] <= metrics.pop("high")
    assert metrics == pytest.approx(stored_case["evaluate"])
    effects = debiaser.effects(ROWS[:2], LOGITS[:2])
    assert effects.values.ravel() == pytest.approx(stored_case["effects"])
    debiaser.save(tmp_path / "d.json")
    actual_record = json.loads((tmp_path / "d.json").read_text())
    expected_record = json.loads((STORED_DIRECTORY / "debiaser-v1.json").read_text())
    assert list(actual_record) == list(expected_record)
    assert actual_record["format_version"] == 1


def test_fit_refits_loaded_debiaser_of_custom_task():
    """The first release fitted it on `ROWS`. Its task file and training rows no longer exist."""
    debiaser = Debiaser.load(STORED_DIRECTORY / "debiaser-own-task-v1.json")
    stored_strength = debiaser.c_
    assert debiaser.set_params(budget=9).fit(ROWS, LOGITS).c_ > stored_strength
    assert debiaser.set_params(budget=3).fit(ROWS, LOGITS).c_ == stored_strength


@settings(max_examples=12)
@given(
    st.sampled_from(["tie", "te", "log_te"]),
    st.sampled_from(["as_released", "extended", "second_sentence"]),
    st.sampled_from(["off", "budget"]) | st.floats(0, 2),
    st.permutations(NLI_CLASSES),
)
def test_save_and_load_round_trip(tmp_path, query, features, sharpness, class_order):
    logits = generate_logits(ROWS, classes=class_order)
    debiaser = Debiaser(query=query, features=features, sharpness=sharpness, labels=class_order)
    debiaser.set_params(max_loss=100).fit(ROWS, logits).save(tmp_path / "d.json")
    loaded_debiaser = Debiaser.load(tmp_path / "d.json")
    expected = debiaser.effects(ROWS, logits)
    pd.testing.assert_frame_equal(loaded_debiaser.effects(ROWS, logits), expected)
    loaded_debiaser.save(tmp_path / "resaved.json")
    assert (tmp_path / "resaved.json").read_text() == (tmp_path / "d.json").read_text()


def test_load_reads_format_version_1():
    """The first release wrote these files. Never regenerate them."""
    debiaser = Debiaser.load(STORED_DIRECTORY / "debiaser-v1.json")
    pairs = [*FULL_OVERLAP_PAIRS, ("The cook slept .", "Somebody rested .")]
    predictions = debiaser.predict(pairs, STORED_DIRECTORY / "logits-v1.csv")
    assert predictions.tolist() == ["neutral", "entailment"]


def test_effects_sum_non_entailment_classes_for_binary_nli_model():
    binary_logits = pd.DataFrame(
        {"NOT_ENTAILMENT": LOGITS[:, 1:].max(axis=1), "entailment": LOGITS[:, 0]}
    )
    debiaser = Debiaser(query="te", sharpness=1).fit(ROWS, binary_logits)
    assert debiaser.classes_.tolist() == ["entailment", "non-entailment"]
    effects = debiaser.effects(FULL_OVERLAP_PAIRS, [{"entailment": 0.6, "not entailment": 0.4}])
    assert effects.loc[0].tolist() == pytest.approx([0.6 - 0.7322, 0.4 - 0.2678], abs=1e-3)
    entailment_mask = binary_logits["entailment"] >= binary_logits["NOT_ENTAILMENT"]
    correct_mask = entailment_mask == [row["label"] == "entailment" for row in ROWS]
    metrics = debiaser.evaluate(ROWS, binary_logits)
    assert metrics["plain"] == pytest.approx(100 * correct_mask.mean())


@pytest.mark.parametrize(
    ("options", "logits", "expected_message"),
    [
        ({}, LOGITS[:, [2, 0, 1]], "with --labels contradiction,entailment,neutral"),
        ({}, LOGITS + np.array([50, 0, 0]), "predicts one class only, entailment"),
        ({"query": "te"}, LOGITS, "300 rows where the paper used 9,815"),
        ({"query": "te", "sharpness": 3}, LOGITS, "unreachable"),
    ],
)
def test_fit_warns_of_suspicious_input(options, logits, expected_message):
    with pytest.warns(InputWarning, match=expected_message):
        Debiaser("mnli", **options).fit(ROWS, logits)


def test_evaluate_warns_of_constant_model_on_challenge_set():
    rows = generate_nli_rows(24, challenge=True)
    with pytest.warns(InputWarning, match="one class only, neutral"):
        Debiaser("mnli").fit(ROWS, LOGITS).evaluate(rows, [[0.1, 0.8, 0.1]] * len(rows))


def test_fit_suggests_working_gold_labels_for_permuted_integers():
    class_order = ["neutral", "contradiction", "entailment"]
    y = [class_order.index(row["label"]) for row in ROWS]
    logits = pd.DataFrame(LOGITS, columns=NLI_CLASSES)
    with pytest.warns(InputWarning, match=f"--gold-labels {','.join(class_order)}"):
        debiaser = Debiaser("mnli").fit(TEXT_PAIRS, logits, y)
    actual = debiaser.evaluate(TEXT_PAIRS, logits, y, gold_labels=class_order)
    assert actual == debiaser.evaluate(ROWS, logits)


def test_debiaser_flags_unspaced_text_by_default_and_warns_with_bias_model():
    pairs = [("医生看见了律师", "律师看见了医生")]
    probs = [[0.4, 0.3, 0.3]]
    explanations = Debiaser("mnli").fit(ROWS, LOGITS).explain(pairs, probs)
    assert explanations["shortcuts"].tolist() == ["overlap_all"]
    with pytest.warns(InputWarning, match="text without spaces"):
        Debiaser(query="log_te").fit(ROWS, LOGITS).predict(pairs, probs)


def test_fit_applies_budget_without_labels():
    small_strength = Debiaser("mnli", query="log_te", budget=3).fit(TEXT_PAIRS, LOGITS).c_
    large_strength = Debiaser("mnli", query="log_te", budget=9).fit(TEXT_PAIRS, LOGITS).c_
    assert 0 < small_strength < large_strength


def test_fit_trains_bias_model_on_train_rows():
    # In these rows full overlap indicates contradiction, whereas in MNLI it indicates entailment.
    train_rows = [
        ("a b", "a b", "contradiction"),
        ("a b", "c", "entailment"),
        ("a b", "d", "neutral"),
    ] * 30
    debiaser = Debiaser(query="log_te", train=train_rows, sharpness=1).fit(ROWS, LOGITS)
    explanations = debiaser.explain(FULL_OVERLAP_PAIRS, [[0.3, 0.3, 0.4]])
    assert explanations["bias"].tolist() == ["contradiction"]


@pytest.fixture(scope="module")
def mnli_datasets(real_data_directory):
    return {
        split: read_dataset(
            real_data_directory / f"data/mnli/{split}.jsonl.gz", BUILT_IN_TASKS["mnli"]
        )
        for split in ("dev_matched", "dev_mismatched", "hans")
    }


def compute_mean_metrics(real_data_directory, mnli_datasets, **options):
    """Fit a debiaser with `options` for each of five BERT-base seeds, and average the metrics."""
    seed_metrics = []
    for logits_directory in sorted(real_data_directory.glob("logits/bert-base-mnli/seed*")):
        inputs = {
            split: (dataset, logits_directory / f"{split}.csv.gz")
            for split, dataset in mnli_datasets.items()
        }
        debiaser = Debiaser("mnli", **options).fit(*inputs["dev_matched"])
        dev_metrics = debiaser.evaluate(*inputs["dev_mismatched"])
        hans_metrics = debiaser.evaluate(*inputs["hans"])
        hans_keys = ("plain", "debiased", "atie_plain", "atie_debiased")
        seed_metrics.append(
            {"c": debiaser.c_, "dev": dev_metrics["debiased"]}
            | {key: hans_metrics[key] for key in hans_keys}
        )
    assert len(seed_metrics) == 5
    return pd.DataFrame(seed_metrics).mean()


@pytest.mark.slow
@pytest.mark.xdist_group("real models")
@pytest.mark.parametrize(
    ("query", "sharpness", "strength", "dev_accuracy", "hans_accuracy", "atie"),
    [
        ("tie", "as_released", 0.109, 84.78, 63.52, 0.0157),
        ("te", "as_released", 0.529, 84.76, 65.14, 0.0427),
        ("tie", "off", 0.333, 84.82, 62.65, 0.0185),
        ("te", "off", 1, 84.58, 68.73, 0.0156),
        ("tie", "as_written", -0.974, 84.52, 70.09, 0.0010),
        ("te", "as_written", 3.07, 72.43, 50.00, -0.0772),
    ],
)
def test_evaluate_matches_reference_values_on_five_real_models(
    real_data_directory,
    mnli_datasets,
    query,
    sharpness,
    strength,
    dev_accuracy,
    hans_accuracy,
    atie,
):
    """The expected values were computed independently, with the authors' bias model."""
    metrics = compute_mean_metrics(
        real_data_directory, mnli_datasets, query=query, sharpness=sharpness
    )
    accuracies = metrics[["plain", "dev", "debiased"]].tolist()
    assert accuracies == pytest.approx([62.36, dev_accuracy, hans_accuracy], abs=0.1)
    assert metrics["c"] == pytest.approx(strength, abs=0.03)
    indirect_effects = metrics[["atie_plain", "atie_debiased"]].tolist()
    assert indirect_effects == pytest.approx([0.2157, atie], abs=2e-3)


@pytest.mark.slow
@pytest.mark.xdist_group("real models")
def test_evaluate_log_te_matches_first_release(real_data_directory, mnli_datasets):
    metrics = compute_mean_metrics(real_data_directory, mnli_datasets, query="log_te")
    assert metrics[["debiased", "dev"]].tolist() == pytest.approx([77.29, 84.84 - 0.36], abs=0.01)
