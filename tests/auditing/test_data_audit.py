"""Tests of the data audit: artifacts, duplicates, and the training command that it prints."""

import json
import shlex
import sys
from random import Random

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cfdebias import InputError, audit
from cfdebias.cli import main
from cfdebias.datasets import demo
from cfdebias.io import read_dataset
from cfdebias.text.duplicates import assign_folds, find_duplicates_in
from tests.helpers.data import write_jsonl

WORDS = sorted(word for word in demo.build_vocabulary() if word.isalpha() and len(word) > 3)[:60]
CUE = WORDS.pop()


def generate_qa_rows(row_count=600, seed=0):
    """Generate random questions and answers. `CUE` is in 50% of "no" answers and 2% of others."""
    rng = Random(seed)
    rows = []
    for i in range(row_count):
        label = ["no", "yes", "yes"][i % 3]
        cue_words = [CUE] if rng.random() < (0.5 if label == "no" else 0.02) else []
        question_words = rng.sample(WORDS, 5)
        answer_words = rng.sample(WORDS, 5)[len(cue_words) :] + cue_words
        rows.append({"q": " ".join(question_words), "a": " ".join(answer_words), "label": label})
    return rows


def test_data_audit_ranks_planted_word_first_with_correct_rates():
    rows = pd.DataFrame(generate_qa_rows())
    artifacts = audit(rows, text="q,a")
    artifact = artifacts.iloc[0]
    cue_mask = rows["a"].str.contains(CUE)
    label_mask = rows["label"] == "no"
    assert (artifact["name"], artifact["flag"], artifact["label"]) == (CUE, f"word:{CUE}", "no")
    assert artifact["rows"] == cue_mask.sum()
    assert artifact["share"] == pytest.approx(100 * label_mask[cue_mask].mean())
    assert artifact["share_elsewhere"] == pytest.approx(100 * label_mask[~cue_mask].mean())
    p_value = stats.fisher_exact(pd.crosstab(cue_mask, label_mask), "greater").pvalue
    assert p_value <= artifact["q"] <= p_value * artifacts.attrs["tests"] * 10
    assert artifacts.attrs["majority"] == pytest.approx(100 * 2 / 3)
    assert artifacts.attrs["alone"]["a"] > 75 > 70 > artifacts.attrs["alone"]["q"]


def test_data_audit_rarely_finds_artifacts_with_shuffled_labels():
    rows = pd.DataFrame(generate_qa_rows(300))
    permutations = (np.random.default_rng(seed).permutation(rows["label"]) for seed in range(20))
    assert sum(not audit(rows[["a"]], y=labels, text="a").empty for labels in permutations) <= 2


def test_data_audit_counts_duplicates_once_and_keeps_them_in_one_fold():
    rng = Random(1)
    rows = [{"text": row["q"], "label": rng.choice("ab")} for row in generate_qa_rows(100)]
    artifacts = audit([{**row, "text": row["text"] + "!" * i} for row in rows for i in range(30)])
    assert artifacts.empty
    assert artifacts.attrs["copies"] == 2900
    assert artifacts.attrs["alone"]["text"] < 65


def test_data_audit_counts_duplicates_conflicts_and_leaked_rows():
    texts = [
        "It's good.",
        "it’s  GOOD",
        "Bad!",
        "bad",
        "Rated 1.5",
        "Rated 15",
        "👍",
        "👎",
        ":)",
        ":(",
    ]
    rows = [{"text": text, "label": label} for text, label in zip(texts, "aaabababab", strict=True)]
    summary = audit(rows, against=["BAD", "👍!", "rated 2"]).attrs
    assert (summary["copies"], summary["conflicts"], summary["conflicting_rows"]) == (2, 1, [3, 4])
    assert (summary["leaked"], summary["leaked_rows"]) == (3, [3, 4, 7])


@given(st.lists(st.tuples(st.text("abC d", min_size=1).filter(str.strip)), min_size=1))
def test_duplicate_detection_ignores_case_and_punctuation(rows):
    edited_rows = [(f"“{text.swapcase()}”?",) for (text,) in rows]
    assert find_duplicates_in(edited_rows, rows).all()
    folds = assign_folds([*rows, *edited_rows], 5)
    assert (folds[: len(rows)] == folds[len(rows) :]).all()


def test_audit_runs_model_audit_when_rows_have_score_columns():
    rows = []
    for row in generate_qa_rows(90):
        no_prob = 0.8 if row["label"] == "no" else 0.3
        rows.append({"text": row["a"], "label": row["label"], "no": no_prob, "yes": 1 - no_prob})
    assert audit(rows).attrs["accuracy"] == 100


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"cache": "c"}, "--cache has no effect"),
        ({"choices": "q=no,a=yes"}, "--choices has no effect"),
        ({"against": generate_qa_rows(3), "model": len}, "--against .* no effect"),
    ],
)
def test_audit_rejects_option_with_no_effect(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        audit(generate_qa_rows(30), text="q,a", **options)


@pytest.mark.slow
def test_suggested_train_command_reduces_cue_effect(tmp_path, monkeypatch, capsys, encoder_dir):
    monkeypatch.chdir(tmp_path)
    rows = generate_qa_rows()
    rows[0]["a"] = f"<b> {CUE}"
    write_jsonl(tmp_path / "my rows.jsonl", rows)
    assert main(["audit", "my rows.jsonl", "--text", "q,a", "-o", "page.html"]) == 0
    stdout = capsys.readouterr().out
    assert "may be an honest one" in " ".join(stdout.split())
    page = (tmp_path / "page.html").read_text()
    assert f"&lt;b&gt; <mark>{CUE}</mark>" in page
    command = shlex.split(stdout.splitlines()[-1])[1:]
    command += ["--encoder", str(encoder_dir), "--learning-rate", "2e-3", "--batch-size", "8"]
    test_rows = [
        {"q": row["q"], "a": f"{row['q']} {word}"}
        for row in generate_qa_rows(30, seed=5)
        for word in (CUE, WORDS[0])
    ]
    write_jsonl(tmp_path / "test.jsonl", test_rows)

    def measure_cue_effect(train_arguments):
        assert main(train_arguments) == 0
        main(["predict", "test.jsonl", "--text", "q,a", "--model", "debiased-model", "-o", "l.csv"])
        log_odds = pd.read_csv("l.csv").eval("no - yes").to_numpy()
        return (log_odds[::2] - log_odds[1::2]).mean()

    baseline_effect = measure_cue_effect(["train", "my rows.jsonl", "--text", "q,a", *command[-8:]])
    assert baseline_effect > 1
    assert measure_cue_effect(command) < baseline_effect / 2
    record = json.loads((tmp_path / "debiased-model/training.json").read_text())
    assert f"word:{CUE}" in record["shortcuts"]


@pytest.mark.slow
def test_data_audit_finds_known_mnli_artifacts_and_banking77_leak(real_data_directory):
    artifacts = audit(real_data_directory / "data/mnli/dev_matched.jsonl.gz")
    assert {"no", "never"} <= set(artifacts.query("label == 'contradiction'")["name"])
    test_dataset, train_dataset = (
        read_dataset(real_data_directory / f"other-data/banking77/{split}.jsonl.gz")
        for split in ("test", "train")
    )
    assert find_duplicates_in(test_dataset.get_texts(), train_dataset.get_texts()).sum() == 17


def test_suggested_train_command_handles_rare_classes_and_special_characters(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"text": f"row {i}", "a, b=": ['x, "y"', "it's"][i % 2], "label": "ny"[i % 2]}
        for i in range(200)
    ]
    rows += [{"text": f"rare {i}", "a, b=": "", "label": f"rare{i}"} for i in range(30)]
    write_jsonl(tmp_path / "-it's $x.jsonl", rows)
    # A data audit rejects --allow-import, which `train` does not accept.
    assert main(["audit", "./-it's $x.jsonl", "--allow-import"]) == 1
    assert main(["audit", "./-it's $x.jsonl", "--group", "a, b="]) == 0
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])[1:]
    assert "group:" in command[command.index("--shortcuts") + 1]
    monkeypatch.setattr("cfdebias.models.hub.download_model", lambda name: sys.exit("started"))
    with pytest.raises(SystemExit, match="started"):
        main(command)


def test_data_audit_suggests_no_command_for_rows_that_train_rejects(tmp_path, capsys):
    labels = ["entailment", "non-entailment"]
    rows = [
        {"premise": f"It is {i}.", "hypothesis": "No." if i % 2 else "Yes.", "label": labels[i % 2]}
        for i in range(100)
    ]
    assert main(["audit", str(write_jsonl(tmp_path / "rows.jsonl", rows)), "--task", "mnli"]) == 0
    assert "train needs rows of each of" in capsys.readouterr().out
