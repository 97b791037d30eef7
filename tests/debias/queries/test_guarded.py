"""The query `guarded`: its tolerance, its options, and its results on real models."""

import json
import string
import warnings
from math import log

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from cfdebias import Debiaser, InputError, InputWarning
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.cues.class_counts import TASK_FLAGS
from cfdebias.datasets.demo import generate_rows
from cfdebias.io import read_dataset
from tests.helpers.data import NLI_CLASSES, REPOSITORY_ROOT, generate_logits, generate_nli_rows

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")
ROWS = generate_nli_rows(600)
LOGITS = generate_logits(ROWS, gold_margin=6)
# The texts have the same words, but the first does not entail the second.
OVERLAP_PAIR = ("The cook saw the judge.", "The judge saw the cook.")
LOW_CONFIDENCE_PROBS = [0.4, 0.3, 0.3]
SENTENCES = st.lists(
    st.sampled_from(["no", "cook", "never", "don't", "U.S.", "well-known", "saw", "3.5", "é"]),
    min_size=1,
    max_size=6,
).map(" ".join)


@pytest.fixture(scope="module")
def max_tolerance_debiaser():
    return Debiaser(tolerance=100).fit(ROWS, LOGITS)


def remove_punctuation(text):
    return text.translate(str.maketrans("", "", string.punctuation))


@given(
    SENTENCES,
    st.sampled_from([str.upper, str.title, remove_punctuation]),
    st.sampled_from(["{}", "{}!", "It rained. {}. We left?", "{}. We left.", 'She wrote: "{}."']),
)
def test_predict_never_corrects_quoted_sentence(max_tolerance_debiaser, text, transform, template):
    pairs = [(template.format(text), transform(text) + "."), OVERLAP_PAIR]
    predictions = max_tolerance_debiaser.predict(pairs, [LOW_CONFIDENCE_PROBS] * 2)
    assert predictions.tolist() == ["entailment", "neutral"]


def build_bias_aligned_data(margins):
    """Return entailed pairs with one flag, their logits, and training rows.

    The training rows give the flag weights that differ by 2 log 2 between the classes, so the
    prediction for a pair changes when c exceeds its entry of `margins`.
    """
    aligned_row = ("a b", "b a", NLI_CLASSES[0])
    training_rows = [aligned_row] * 3 + [("a", "b", label) for label in NLI_CLASSES[1:]] * 3
    logits = [[2 * log(2) * margin, 0, 0] for margin in margins]
    return [aligned_row] * len(margins), logits, training_rows


def test_fit_selects_largest_strength_within_tolerance():
    # Of 100 rows, 5 may regress. The sixth would regress at c = 0.605.
    rows, logits, training_rows = build_bias_aligned_data(0.005 + np.arange(1, 101) / 10)
    debiaser = Debiaser("mnli", shortcuts="overlap_all", train=training_rows).fit(rows, logits)
    assert debiaser.c_ == 0.6
    assert debiaser.evaluate(rows, logits)["shortcuts"]["overlap_all"]["worse"] == 5


@settings(max_examples=15)
@given(st.integers(0, 999), st.floats(0, 30), st.floats(1, 5), st.booleans())
def test_fit_keeps_unflagged_rows_and_bounds_loss_on_bias_aligned_rows(
    seed, tolerance, gold_margin, has_overlapping_flags
):
    logits = generate_logits(ROWS, gold_margin, seed)
    favored_classes = {
        "overlap_all": NLI_CLASSES[0],
        "overlap_run": NLI_CLASSES[0],
        "negation_new": NLI_CLASSES[2],
    }
    if has_overlapping_flags:
        favored_classes |= {"negation": NLI_CLASSES[2], "overlap>=0.5": NLI_CLASSES[0]}
    debiaser = Debiaser(shortcuts=list(favored_classes), tolerance=tolerance, train=ROWS)
    table = debiaser.fit(ROWS, logits).explain(ROWS, logits)
    assert not table["changed"][table["shortcuts"] == ""].any()
    for spec, label in favored_classes.items():
        flagged_rows = table[[spec in specs.split("; ") for specs in table["shortcuts"]]]
        aligned_rows = flagged_rows[flagged_rows["label"] == label]
        regressed_mask = (aligned_rows["plain"] == label) & (aligned_rows["debiased"] != label)
        assert 100 * regressed_mask.mean() <= tolerance + 1e-6
    assert debiaser.c_ > 0 or tolerance < 10


@pytest.mark.parametrize("tolerance", [5, 0])
def test_fit_warns_and_skips_shortcut_with_too_few_bias_aligned_rows(tolerance):
    rows, logits, training_rows = build_bias_aligned_data([9] * 19)
    debiaser = Debiaser("mnli", shortcuts="overlap_all", tolerance=tolerance, train=training_rows)
    pattern = r"overlap_all was not removed: only 19 .* 20 are|at tolerance 0"
    with pytest.warns(InputWarning, match=pattern) as warning_records:
        debiaser.fit(rows, logits)
    assert debiaser.predict([OVERLAP_PAIR], [LOW_CONFIDENCE_PROBS]).tolist() == ["entailment"]
    assert warning_records[0].filename == __file__


def test_fit_uses_model_probabilities_without_labels():
    pairs = [(row["premise"], row["hypothesis"]) for row in ROWS]
    debiaser = Debiaser("mnli", keep_probabilities=False).fit(pairs, LOGITS)
    assert debiaser.predict([OVERLAP_PAIR], [LOW_CONFIDENCE_PROBS]).tolist() == ["neutral"]
    assert debiaser.evaluate(ROWS, LOGITS)["shortcuts"]["overlap_all"]["worse"] < 0.05 * 600 / 3
    with pytest.warns(InputWarning, match="not calibrated"):
        debiaser.predict_proba(pairs, LOGITS)


def test_fit_supports_binary_model():
    binary_logits = pd.DataFrame(
        {"not_entailment": LOGITS[:, 1:].max(axis=1), "entailment": LOGITS[:, 0]}
    )
    debiaser = Debiaser().fit(ROWS, binary_logits)
    predictions = debiaser.predict([OVERLAP_PAIR], [{"entailment": 0.6, "not_entailment": 0.4}])
    assert predictions.tolist() == ["non-entailment"]
    with pytest.raises(InputError, match="Fit one debiaser per model"):
        debiaser.predict(ROWS, pd.DataFrame(LOGITS, columns=NLI_CLASSES))


def test_shortcut_applies_only_within_fitted_length_limit(tmp_path, caplog):
    def build_pair(word_count):
        return " ".join(["a", "b", *["c"] * (word_count - 2)]), "b a"

    path = tmp_path / "d.json"
    word_counts = np.arange(3, 103)  # the 95th percentile is 98
    rows = [(*build_pair(word_count), NLI_CLASSES[0]) for word_count in word_counts]
    Debiaser("mnli", shortcuts="overlap_all").fit(rows, [[9, 0, 0]] * 100).save(path)
    content = json.loads(path.read_text())
    assert (content["format_version"], content["shortcuts"][0]["max_words"]) == (4, [98, 2])
    # The second pair exceeds the limit of the first text, and the third that of the second text.
    pairs = [build_pair(98), build_pair(99), (build_pair(9)[0], "b a c")]
    with caplog.at_level("INFO", "cfdebias.data"):
        table = Debiaser.load(path).explain(pairs, [LOW_CONFIDENCE_PROBS] * 3)
    assert "2 flagged rows are too long" in caplog.text
    assert table["shortcuts"].tolist() == ["overlap_all", "", ""]
    assert table["debiased"].tolist() == ["neutral", "entailment", "entailment"]
    assert table["debiased_probability"][1:].tolist() == [0.4, 0.4]
    with warnings.catch_warnings(action="error"):
        Debiaser.load(path).predict([build_pair(300)] * 60, [LOW_CONFIDENCE_PROBS] * 60)


@pytest.mark.parametrize(
    ("task_name", "pair", "probs", "expected"),
    [
        ("fever", ("It opened in Oslo.", "It is not in Lima."), [0.4, 0.1, 0.5], "supports"),
        ("qqp", ("From Oslo to Lima?", "From Lima to Oslo?"), [0.4, 0.6], "not paraphrase"),
    ],
)
def test_fit_uses_task_specific_default_flags(task_name, pair, probs, expected):
    rows = generate_rows(task_name, "dev", 400)
    logits = generate_logits(rows, 7, classes=BUILT_IN_TASKS[task_name].classes)
    assert Debiaser(task_name).fit(rows, logits).predict([pair], [probs]).tolist() == [expected]


@pytest.mark.parametrize("task_name", ["fever", "qqp"])
def test_fit_warns_of_default_flags_unless_they_beat_control_in_every_seed(task_name, recwarn):
    task = BUILT_IN_TASKS[task_name]
    scores = pd.read_csv(REPOSITORY_ROOT / "results/reference/base/scores.csv").query(
        "task == @task_name and method == 'baseline' and group.isna()"
    )
    scores = scores[scores["split"].isin(task.challenges) & (scores["metric"] == task.metric)]
    scores_by_query = scores.pivot_table("value", ["split", "seed"], "query")
    baseline_scores = scores_by_query[["plain", "control_guarded"]].max(axis=1)
    is_better = (scores_by_query["guarded"] > baseline_scores).all()

    rows = generate_rows(task_name, "dev", 400)
    logits = generate_logits(rows, 7, classes=task.classes)

    def emits_warning(**options):
        recwarn.clear()
        Debiaser(task_name, **options).fit(rows, logits)
        return any("than a constant penalty" in str(warning.message) for warning in recwarn)

    assert emits_warning(tolerance=5) == emits_warning() == (not is_better)
    assert not emits_warning(shortcuts=list(TASK_FLAGS[task_name]))
    assert not emits_warning(query="log_te")


def test_load_accepts_removed_shortcut_and_rejects_unknown_flag(max_tolerance_debiaser, tmp_path):
    path = tmp_path / "d.json"
    max_tolerance_debiaser.save(path)
    content = json.loads(path.read_text())
    assert [entry["flag"] for entry in content["shortcuts"]] == list(TASK_FLAGS["mnli"])
    assert Debiaser.load(path).predict([OVERLAP_PAIR], [LOW_CONFIDENCE_PROBS]) == "neutral"
    path.write_text(json.dumps({**content, "shortcuts": content["shortcuts"][1:]}))
    assert Debiaser.load(path).predict([OVERLAP_PAIR], [LOW_CONFIDENCE_PROBS]) == "entailment"
    content["shortcuts"][0]["flag"] = "os:system"
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"damaged.*Unknown shortcut"):
        Debiaser.load(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query": "te", "tolerance": 3}, "tolerance has no effect on the query te"),
        ({"budget": 1}, "budget has no effect on the query guarded. Add --query log_te"),
        ({"query": "te", "keep_probabilities": True}, "keep_probabilities has no effect"),
        ({"max_loss": -1}, "from 0 to 100"),
        ({"query": "guarded", "sharpness": 1}, "sharpness has no effect"),
        ({"group": "id"}, "Add shortcuts auto"),
        ({"shortcuts": "auto", "train": ROWS}, "Omit train"),
        ({"shortcuts": "negaton"}, "Did you mean 'negation'"),
        ({"shortcuts": "word:zebra"}, "No validation row has"),
        ({"shortcuts": "auto,negation"}, "auto alone"),
        ({"tolerance": float("nan")}, "from 0 to 100"),
    ],
)
def test_fit_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        Debiaser("mnli", **options).fit(ROWS, LOGITS)


@pytest.mark.parametrize("row_count", [1, 2])
def test_predict_reads_scores_in_unit_interval_on_fitted_scale(row_count, tmp_path):
    pairs = [("A man sleeps.", "Somebody rests.")] * row_count
    small_logits = [[0.4, 0.5, 0.44]] * row_count
    Debiaser("mnli").fit(ROWS, LOGITS).save(tmp_path / "d.json")
    assert set(Debiaser.load(tmp_path / "d.json").predict(pairs, small_logits)) == {"neutral"}
    probability_debiaser = Debiaser("mnli").fit(ROWS, softmax(LOGITS, axis=1))
    with pytest.raises(InputError, match=r"sums to 1\.34"):
        probability_debiaser.predict(pairs, small_logits)


@pytest.fixture(scope="module")
def mnli_splits(real_data_directory):
    return {
        name: read_dataset(
            real_data_directory / f"data/mnli/{name}.jsonl.gz", BUILT_IN_TASKS["mnli"]
        )
        for name in ("dev_matched", "dev_mismatched", "hans")
    }


def evaluate_real_model(mnli_splits, logits_directory):
    """Fit on dev_matched, and return metrics on HANS and dev_mismatched."""
    matched_inputs, mismatched_inputs, hans_inputs = (
        (dataset, logits_directory / f"{name}.csv.gz") for name, dataset in mnli_splits.items()
    )
    debiaser = Debiaser(keep_probabilities=False).fit(*matched_inputs)
    hans_result = debiaser.evaluate(*hans_inputs)
    table = debiaser.explain(*mismatched_inputs)
    correct_mask = table["debiased"] == table["label"]
    confidences = debiaser.predict_proba(*mismatched_inputs).max(1)
    negation_mask = table["second"].str.contains(r"\b(?:no|never|nobody|nothing)\b", case=False)
    bin_indices = np.minimum(confidences * 15, 14).astype(int)
    calibration_gaps = (correct_mask - confidences).groupby(bin_indices).sum()
    return {
        "hans_accuracy": hans_result["debiased"],
        "hans_gain": hans_result["debiased"] - hans_result["plain"],
        "hans_entailment_accuracy": hans_result["classes"]["entailment"]["debiased"],
        "worst_group_accuracy": (
            100 * correct_mask.groupby([negation_mask, table["label"]]).mean().min()
        ),
        "dev_gain": 100 * (correct_mask.mean() - (table["plain"] == table["label"]).mean()),
        "calibration_error": calibration_gaps.abs().sum() / len(table),
    }


@pytest.mark.slow
@pytest.mark.xdist_group("guarded on real models")
def test_default_query_meets_thresholds_on_five_bert_seeds(real_data_directory, mnli_splits):
    directories = real_data_directory.glob("logits/bert-base-mnli/seed*")
    metrics = pd.DataFrame(evaluate_real_model(mnli_splits, directory) for directory in directories)
    thresholds = pd.Series(
        {
            "hans_accuracy": 74,
            "hans_entailment_accuracy": 89,
            "worst_group_accuracy": 71,
            "dev_gain": -0.3,
        }
    )
    assert len(metrics) == 5
    assert (metrics.mean()[thresholds.index] >= thresholds).all(), metrics.mean()
    assert metrics["calibration_error"].max() <= 0.02


@pytest.mark.slow
@pytest.mark.xdist_group("guarded on real models")
@pytest.mark.parametrize("model_name", ["roberta-large-mnli", "bart-large-mnli"])
def test_default_query_improves_large_models_and_keeps_entailments(mnli_splits, model_name):
    directory = REPOSITORY_ROOT / "results/reference/existing/logits" / model_name / "seed0"
    metrics = evaluate_real_model(mnli_splits, directory)
    assert metrics["hans_gain"] >= 6
    assert metrics["hans_entailment_accuracy"] >= 93


@pytest.mark.slow
@pytest.mark.filterwarnings("error::cfdebias.InputWarning")
def test_default_query_preserves_accuracy_on_long_passages(real_data_directory, mnli_splits):
    directory = REPOSITORY_ROOT / "results/reference/scoreboard/logits/nli-MiniLM2-L6-H768/seed0"
    debiaser = Debiaser("mnli").fit(mnli_splits["dev_matched"], directory / "dev_matched.csv.gz")
    result = debiaser.evaluate(
        real_data_directory / "data/mnli/qags.jsonl.gz", directory / "qags.csv.gz"
    )
    assert result["debiased"] - result["plain"] >= -0.5
