"""Tests of the model audit: its statistics, planted cues, and `shortcuts="auto"`."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from cfdebias import Debiaser, InputError, audit
from cfdebias.auditing.model_audit import run_audit
from cfdebias.cli import main
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.cues import flags
from cfdebias.cues.candidates import find_candidates
from cfdebias.cues.flagged_data import build_flagged_dataset
from cfdebias.io import read_dataset
from tests.helpers.audit_corpora import add_index_prefixes, generate_cue_corpus
from tests.helpers.data import NLI_CLASSES, REPOSITORY_ROOT

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")
TEXT_STRATEGY = st.lists(st.sampled_from(["a", "b", "No,", "c"]), max_size=5).map(" ".join)


def repeat_tables(tables, repeat_count):
    return [pd.concat([table] * repeat_count, ignore_index=True) for table in tables]


def test_audit_matches_hand_calculation_and_fisher_test():
    # Of 100 "bad" rows, 30 have the cue. The model predicts "good" for 12 of those and 3 others.
    records = [
        *[("x cue", "bad", "good")] * 12,
        *[("x cue", "bad", "bad")] * 18,
        *[("x x", "bad", "good")] * 3,
        *[("x x", "bad", "bad")] * 67,
        *[("x x", "good", "good")] * 50,
    ]
    rows = pd.DataFrame(records, columns=["text", "label", "prediction"])
    rows["text"] = add_index_prefixes(rows["text"])
    (finding,) = audit(rows[["text", "label"]], rows["prediction"].tolist()).itertuples()
    assert (finding.favours, finding.rows, finding.mistakes) == ("good", 30, 12)
    assert (finding.rate, finding.rate_elsewhere) == pytest.approx((40, 300 / 70))
    # Words have weight 3 in the false discovery rate, and phrases weight 2. The only word and one
    # of the two phrases ("x x" is the other) are significant with the same p-value. The phrase's
    # q-value is therefore p divided by its weight 2/5/2, and by its rank 2.
    p_value = stats.fisher_exact([[12, 18], [3, 67]], alternative="greater").pvalue
    assert (finding.name, finding.echoes) == ("x cue", ["cue"])
    assert finding.q == pytest.approx(p_value / (2 / 5 / 2) / 2, rel=1e-6)
    cue_interval = stats.binomtest(12, 30).proportion_ci(method="wilson")
    base_interval = stats.binomtest(3, 70).proportion_ci(method="wilson")
    expected_low = 0.4 - 3 / 70 - np.hypot(0.4 - cue_interval.low, base_interval.high - 3 / 70)
    assert finding.low == pytest.approx(100 * expected_low, abs=1e-3)


def test_audit_ignores_dataset_artifact_that_model_does_not_use():
    rows, logits = generate_cue_corpus(cue_weight=0)
    assert audit(rows, logits).empty
    debiaser = Debiaser(shortcuts="auto").fit(rows, logits)
    assert debiaser.predict(rows, logits).tolist() == logits.idxmax(axis=1).tolist()


def test_audit_ignores_cue_that_only_correlates_with_confusable_class():
    """The model confuses "unsure" with "yes" on any text, and "maybe" correlates with "unsure"."""
    rng = np.random.default_rng(0)
    gold_labels = rng.integers(3, size=3000)
    texts = np.where(rng.random(3000) < np.where(gold_labels == 1, 0.6, 0.1), "a maybe", "a b")
    predictions = np.where((gold_labels == 1) & (rng.random(3000) < 0.4), 0, gold_labels)
    classes = np.array(["yes", "unsure", "no"])
    findings = audit(add_index_prefixes(texts), classes[predictions].tolist(), classes[gold_labels])
    assert findings.empty


@pytest.mark.parametrize(
    ("cue", "classes", "group", "expected_name"),
    [
        (" Friday!", ("bad", "good"), None, "friday"),
        (" by the way", ("bad", "good"), None, "by the way"),
        ("，星期五", ("差", "好"), None, "星期五"),
        ("，我们星期五", ("差", "好"), None, "我们星期五"),
        ("", ("bad", "good"), "site", "site=Forum"),
        (" friday", tuple("abcdefg"), None, "friday"),
    ],
)
def test_planted_cue_is_ranked_first_and_removed_by_auto(
    cue, classes, group, expected_name, tmp_path
):
    rows, logits = generate_cue_corpus(cue, 3000, classes)
    findings = audit(rows, logits, group=group)
    assert (findings["name"][0], findings["favours"][0]) == (expected_name, classes[-1])
    assert (findings["favours"] == classes[-1]).sum() == 1, "redundant findings must be grouped"
    Debiaser(shortcuts="auto", group=group).fit(rows, logits).save(tmp_path / "d.json")
    test_rows, biased_logits = generate_cue_corpus(cue, 3000, classes, seed=1)
    _, unbiased_logits = generate_cue_corpus(cue, 3000, classes, seed=1, cue_weight=0)
    unbiased_accuracy = 100 * (unbiased_logits.idxmax(axis=1) == test_rows["label"]).mean()
    metrics = Debiaser.load(tmp_path / "d.json").evaluate(test_rows, biased_logits)
    gain = metrics["debiased"] - metrics["plain"]
    assert gain >= 0.7 * (unbiased_accuracy - metrics["plain"]) > 1


def test_fit_reports_cross_fitted_gain(tmp_path, capsys):
    """A cue in 20 rows is tested only if all of them are used, so no training fold finds it."""
    records = [("a cue", "good", 9.5)] * 10 + [("a cue", "bad", 1.5)] * 10
    records += [("a b", "good", 9), ("a b", "bad", -9)] * 100
    rows = pd.DataFrame(records, columns=["text", "label", "good"]).assign(bad=0)
    rows_path = tmp_path / "rows.csv"
    rows.assign(text=add_index_prefixes(rows["text"])).to_csv(rows_path, index=False)
    command = f"fit {rows_path} --logits {rows_path} --shortcuts auto -o {tmp_path}/d.json"
    assert main(command.split()) == 0
    assert Debiaser.load(tmp_path / "d.json").evaluate(rows)["debiased"] == 100
    accuracy_match = re.search(r"cross-fitted.* ([\d.]+) debiased", capsys.readouterr().err)
    assert float(accuracy_match[1]) == pytest.approx(100 * 210 / 220, abs=0.01)


@settings(max_examples=15)
@given(st.lists(st.tuples(TEXT_STRATEGY, TEXT_STRATEGY), min_size=1, max_size=8))
def test_candidate_matrix_equals_flag_masks(pairs):
    """Otherwise `fit` would correct other rows than those in which the audit found a shortcut."""
    first_texts, second_texts = (list(texts) * 20 for texts in zip(*pairs, strict=True))
    groups = {"g": [text[:1] for text in first_texts]}
    candidates = find_candidates(first_texts, second_texts, groups)
    quotation_mask = np.array(list(map(flags.is_quotation, first_texts, second_texts)))
    expected = flags.compute_flag_mask(candidates.specs, first_texts, second_texts, groups)
    np.testing.assert_array_equal(candidates.matrix.toarray() & ~quotation_mask[:, None], expected)


def test_audit_without_findings_reports_underpowered_tests(tmp_path, capsys):
    rows, logits = generate_cue_corpus(" never", row_count=60)
    rows["text"] = "the " + rows["text"]
    rows_path = str(tmp_path / "rows.csv")
    rows.assign(**logits).to_csv(rows_path, index=False)
    assert main(["audit", rows_path, "--logits", rows_path, "-o", f"{tmp_path}/page.html"]) == 0
    expected_pattern = r"No shortcut found in 60 rows.*Too few rows.*negation → good"
    for report in (capsys.readouterr().out, (tmp_path / "page.html").read_text()):
        assert re.search(expected_pattern, report, re.S)


def test_audit_rejects_empty_text_column():
    rows = pd.DataFrame({"text": "", "label": ["good", "bad"] * 20})
    with pytest.raises(InputError, match=r"Every text .* is empty"):
        audit(rows, rows["label"].tolist())


def test_audit_requires_labels():
    rows, logits = generate_cue_corpus(row_count=30)
    with pytest.raises(InputError, match="no gold labels"):
        audit(rows[["text"]], logits)


@pytest.fixture(scope="module")
def mnli_dev_datasets(real_data_directory):
    """The matched and the mismatched development set of MNLI."""
    return [
        read_dataset(real_data_directory / f"data/mnli/{split}.jsonl.gz", BUILT_IN_TASKS["mnli"])
        for split in ("dev_matched", "dev_mismatched")
    ]


@pytest.mark.xdist_group("audit on real models")
@pytest.mark.parametrize("seed", [1, 2, 3, 4, 5])
def test_audit_of_bert_finds_negation_and_overlap_and_replicates_on_other_split(
    real_data_directory, mnli_dev_datasets, seed
):
    logits_directory = real_data_directory / f"logits/bert-base-mnli/seed{seed}"
    matched_dataset, mismatched_dataset = mnli_dev_datasets
    findings = audit(matched_dataset, logits_directory / "dev_matched.csv.gz")
    top_findings = set(findings[["kind", "favours"]].head(10).itertuples(index=False, name=None))
    assert {("negation", "contradiction"), ("overlap", "entailment")} <= top_findings
    mismatched_logits = pd.read_csv(logits_directory / "dev_mismatched.csv.gz")
    predictions = mismatched_logits[NLI_CLASSES].idxmax(axis=1)
    flag_masks = flags.compute_flag_mask(
        findings["flag"].tolist(), mismatched_dataset.first, mismatched_dataset.second, {}
    )
    is_replicated = []
    for class_name, flag_mask in zip(findings["favours"], flag_masks.T, strict=True):
        negative_mask = mismatched_dataset.pair_frame["label"] != class_name
        predicted_mask = predictions == class_name
        is_replicated.append(
            predicted_mask[negative_mask & flag_mask].mean()
            > predicted_mask[negative_mask & ~flag_mask].mean()
        )
    assert np.mean(is_replicated) >= 0.8


@pytest.mark.xdist_group("audit on real models")
def test_run_audit_rarely_reports_random_errors(mnli_dev_datasets):
    task = BUILT_IN_TASKS["mnli"]
    gold_labels = mnli_dev_datasets[0].encode_labels(task)
    dataset = build_flagged_dataset(mnli_dev_datasets[0], task, np.eye(3)[gold_labels], gold_labels)
    false_alarm_count = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        error_mask = rng.random(len(dataset)) < 0.15
        predictions = (gold_labels + error_mask * rng.integers(1, 3, len(dataset))) % 3
        findings = run_audit(replace(dataset, main=np.eye(3)[predictions])).shortcuts
        false_alarm_count += not findings.empty
    assert false_alarm_count <= 2


def test_planted_benchmark_finds_and_removes_shortcuts_in_real_data(real_data_directory):
    command = [
        sys.executable,
        REPOSITORY_ROOT / "benchmarks/planted.py",
        real_data_directory / "other-data",
        "--seeds",
        "1",
    ]
    results = json.loads(subprocess.check_output([*command, "--json"]))
    first_findings = [result["first finding"] for result in results.values()]
    assert first_findings == ["tuesday", "by the way", "星期二", "source=forum"]
    assert min(result["won back"] for result in results.values()) >= 70


def test_audit_ranks_word_before_equivalent_length_flag():
    rows = [
        {"text": f"film number {i}" + " spielberg" * (i % 5 == 0), "label": ["bad", "good"][i % 2]}
        for i in range(600)
    ]
    predictions = ["good" if "spielberg" in row["text"] else row["label"] for row in rows]
    assert audit(rows, predictions)["name"].iloc[0] == "spielberg"


def test_audit_counts_duplicate_rows_once():
    tables = generate_cue_corpus(row_count=600)
    expected = audit(*tables)
    actual = audit(*repeat_tables(tables, 2))
    columns = ["name", "rows", "mistakes", "rate", "rate_elsewhere", "low"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns])
    assert (actual.attrs["rows"], actual.attrs["copies"], len(actual)) == (1200, 600, 1)


def test_audit_ignores_few_errors_with_many_duplicates():
    rows, logits = generate_cue_corpus(row_count=1000, cue_weight=0)
    error_indices = np.flatnonzero(logits.idxmax(axis=1) != rows["label"])[:4]
    rows.loc[error_indices, "text"] += " spam"
    row_indices = [*range(1000), *np.repeat(error_indices, 20)]
    tables = (table.iloc[row_indices].reset_index(drop=True) for table in (rows, logits))
    assert audit(*tables).empty


def test_fit_keeps_duplicates_in_one_fold_and_tokenizes_each_text_once(monkeypatch, tmp_path):
    tables = generate_cue_corpus(row_count=600)
    tokenized_texts = []

    def tokenize_and_record(text):
        tokenized_texts.append(text)
        return tuple(text.split())

    def compute_validation_metrics(repeat_count):
        debiaser = Debiaser(shortcuts="auto").fit(*repeat_tables(tables, repeat_count))
        debiaser.save(tmp_path / "d.json")
        return json.loads((tmp_path / "d.json").read_text())["validation"]

    monkeypatch.setattr(flags, "tokenize_unicode", tokenize_and_record)
    original_metrics = compute_validation_metrics(1)
    duplicated_metrics = compute_validation_metrics(3)
    assert duplicated_metrics["debiased"] == pytest.approx(original_metrics["debiased"], abs=0.4)
    assert original_metrics["debiased"] > original_metrics["plain"] + 1
    assert len(list(filter(None, tokenized_texts))) == 600 + 1800


@pytest.mark.parametrize(
    ("column", "fit_value", "predict_value"),
    [
        ("src", 1, "1.0"),
        ("src", "1.0", "1"),
        ("k=v", "a=b", "A=B"),
        ("src", "en->good", "en->good"),
    ],
)
def test_group_flag_matches_normalized_values(column, fit_value, predict_value):
    rows, logits = generate_cue_corpus("", 600)
    rows[column] = [fit_value if site == "Forum" else 7 for site in rows["site"]]
    debiaser = Debiaser(shortcuts="auto", group=column).fit(rows, logits)
    new_rows = pd.DataFrame({"text": "x", column: [predict_value, "10"]})
    assert debiaser.predict(new_rows, [{"bad": 0.4, "good": 0.6}] * 2).tolist() == ["bad", "good"]


def test_audit_counts_group_values_too_rare_to_test():
    rows, logits = generate_cue_corpus(row_count=300, cue_weight=0)
    summary = audit(rows.assign(user=rows.index), logits, group="user").attrs
    assert summary["rare_values"] == 300
    assert not any("user" in test["name"] for test in summary["too_few_rows"])


def test_audit_omits_english_negation_from_underpowered_tests_in_other_language(caplog):
    rows = [{"text": f"我们不喜欢 {i}", "label": "差好"[i % 2]} for i in range(60)]
    with caplog.at_level("INFO", "cfdebias.auditing"):
        summary = audit(rows, [row["label"] for row in rows]).attrs
    assert not any("negation" in test["name"] for test in summary["too_few_rows"])
    assert "negations is English" in caplog.text
