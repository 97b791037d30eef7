"""Tests of mapping gold labels to classes."""

import json

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from cfdebias import Debiaser, InputError, InputWarning
from tests.helpers.data import NLI_CLASSES
from tests.helpers.io_files import set_chunk_rows
from tests.helpers.io_samples import (
    GOLD_INDICES,
    NLI_PROBS,
    NLI_ROWS,
    NLI_SCORES,
    NLI_TEXTS,
    PERMUTATION,
    POSITIVE_PROBS,
    QQP_ROWS,
    ROW_COUNT,
    ROW_IDS,
    SENTIMENT_CLASSES,
    SINGLE_TEXTS,
    build_correct_probs,
    build_labeled_rows,
    get_audit_accuracy,
)
from tests.helpers.readers import fit_and_parse_input, get_fitted_debiaser, parse_with_debiaser

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")
BINARY_NLI_LABELS = ["entailment", "non-entailment", "non-entailment"] * (ROW_COUNT // 3)


@pytest.mark.parametrize(
    ("raw_labels", "gold_labels"),
    [
        ([0, 1, 1], ["entailment", "not_entailment"]),
        ([1, 0, 0], ["not_entailment", "entailment"]),
        (["entailment", "neutral", "neutral"], ["entailment", "non-entailment"]),
        (["yes", "no", "no"], ["yes=entailment", "no=non-entailment"]),
    ],
)
def test_two_class_labels_require_gold_labels_option(raw_labels, gold_labels):
    labels = raw_labels * (ROW_COUNT // 3)
    for rows, y in ((NLI_ROWS.assign(label=labels), None), (NLI_TEXTS, labels)):
        with pytest.raises(InputError, match="--gold-labels"):
            fit_and_parse_input(rows, NLI_SCORES, y=y)
        metrics = get_fitted_debiaser().evaluate(rows, NLI_SCORES, y, gold_labels=gold_labels)
        row_counts = {
            name: class_metrics["rows"] for name, class_metrics in metrics["classes"].items()
        }
        assert (metrics["plain"], row_counts) == (100, {"entailment": 8, "non-entailment": 16})


def test_two_class_labels_are_resolved_by_other_evidence():
    integer_rows = NLI_ROWS.assign(label=np.minimum(GOLD_INDICES, 1))
    scitail_rows = NLI_ROWS.assign(label=["entails", "neutral", "neutral"] * (ROW_COUNT // 3))
    binary_scores = pd.DataFrame(
        {"entailment": NLI_PROBS[:, 0], "not_entailment": 1 - NLI_PROBS[:, 0]}
    )
    for rows, scores in (
        (scitail_rows, NLI_SCORES),
        (integer_rows.assign(heuristic="a"), NLI_SCORES),
        (integer_rows, binary_scores),
    ):
        class_metrics = get_fitted_debiaser().evaluate(rows, scores)["classes"]
        assert [class_metrics[name]["rows"] for name in BINARY_NLI_LABELS[:2]] == [8, 16]
    parsed = fit_and_parse_input(integer_rows, NLI_SCORES, gold_labels=NLI_CLASSES)
    assert parsed.gold_labels[:3] == [*NLI_CLASSES[:2], "neutral"]
    with pytest.warns(InputWarning, match="--gold-labels"):
        assert fit_and_parse_input(integer_rows[:2], NLI_SCORES[:2]).gold_labels == NLI_CLASSES[:2]


@pytest.mark.parametrize(
    ("class_names", "labels", "expected"),
    [
        (["entailment", "not_entailment"], [0, 1, 1], BINARY_NLI_LABELS[:3]),
        (["entails", "neutral"], [0, 1, 1], BINARY_NLI_LABELS[:3]),
        (["entailment", "contradiction", "neutral"], [0, 2, 1], NLI_CLASSES),
        (NLI_CLASSES, [0, 1, 1], [*NLI_CLASSES[:2], "neutral"]),
    ],
)
def test_integer_labels_use_parquet_class_names(tmp_path, class_names, labels, expected):
    table = pyarrow.Table.from_pandas(NLI_ROWS.assign(label=labels * (ROW_COUNT // 3)))
    metadata = {"info": {"features": {"label": {"names": class_names, "_type": "ClassLabel"}}}}
    table = table.replace_schema_metadata({"huggingface": json.dumps(metadata)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert fit_and_parse_input(tmp_path / "a.parquet", NLI_SCORES).gold_labels == expected * (
        ROW_COUNT // 3
    )


def test_labels_minus_one_and_one_require_gold_labels_option():
    rows = QQP_ROWS.assign(label=[-1, 1] * (ROW_COUNT // 2))
    with pytest.raises(InputError, match="-1 and 1"):
        fit_and_parse_input(rows, POSITIVE_PROBS, "qqp")
    assert fit_and_parse_input(rows, POSITIVE_PROBS, "qqp", gold_labels="-1=no,1=yes").gold_labels[
        :2
    ] == ["not paraphrase", "paraphrase"]


def test_anli_labels_are_mapped_and_placeholders_are_missing():
    anli_rows = NLI_ROWS.rename(columns={"premise": "context"}).assign(
        label=list("enc") * (ROW_COUNT // 3)
    )
    assert (
        fit_and_parse_input(anli_rows.assign(model_label="n"), NLI_SCORES).gold_labels
        == NLI_ROWS.label.tolist()
    )
    unlabeled_rows = anli_rows.rename(columns={"hypothesis": "query"}).assign(label="hidden")
    assert (
        fit_and_parse_input(unlabeled_rows, NLI_SCORES).table["first"].tolist()
        == NLI_ROWS.premise.tolist()
    )
    assert parse_with_debiaser(unlabeled_rows.assign(label="tbd"), NLI_SCORES).gold_labels == []
    with pytest.raises(InputError, match="no gold labels"):
        get_fitted_debiaser().score(unlabeled_rows, NLI_SCORES)


def test_integer_labels_use_label_text_column(monkeypatch):
    set_chunk_rows(monkeypatch, 2)
    rows = NLI_ROWS.assign(label=2 - GOLD_INDICES, label_text=NLI_ROWS.label)
    assert fit_and_parse_input(rows, NLI_SCORES).gold_labels == list(NLI_ROWS.label)
    unrelated_text_rows = NLI_ROWS.assign(label=GOLD_INDICES, label_text=ROW_IDS)
    monkeypatch.undo()
    assert fit_and_parse_input(unrelated_text_rows, NLI_SCORES).gold_labels == list(NLI_ROWS.label)


def test_y_accepts_column_name_and_warns_of_reordered_index():
    rows = NLI_ROWS.rename(columns={"label": "verdict"})
    assert get_fitted_debiaser().score(rows, NLI_SCORES, "verdict") == 1
    with pytest.warns(InputWarning, match="matched by position"):
        get_fitted_debiaser().score(
            NLI_TEXTS.iloc[PERMUTATION], NLI_SCORES.iloc[PERMUTATION], y=NLI_ROWS.label
        )


def test_fractional_labels_are_binned_by_ranges(cli):
    fractions = np.resize([0, 0.6, 0.2, 0.5, 0.49, 1], ROW_COUNT)
    cli.write_input("a.csv", pd.DataFrame({"text": SINGLE_TEXTS, "toxicity": fractions}))
    for scores, option in (
        ("0\n1\n" * (ROW_COUNT // 2), "0..0.5=0,0.5..1=1"),
        (build_correct_probs(["no", "prob"])[["prob"]], "0..0.5=0,0.5..1=1"),
        (build_correct_probs(["fine", "toxic"]), "0..0.5=fine,0.5..1=toxic"),
    ):
        arguments = f"a.csv --label toxicity --logits {cli.write_input('b.csv', scores)}"
        assert cli.is_fixed_by(arguments, f"--gold-labels {option}")


def test_fractional_labels_may_be_classes_of_scores():
    ratings = [0.5, 1.5, 2.5]
    for scores in (build_correct_probs(ratings), build_correct_probs(ratings).to_numpy()):
        assert get_audit_accuracy(build_labeled_rows(ratings), scores) == 100


def test_label_minus_one_may_be_class(cli):
    cli.write_input("a.csv", build_labeled_rows([-1, 0, 1]))
    option = "--gold-labels=-1=negative,0=neutral,1=positive"
    assert cli.is_fixed_by("a.csv --logits probs.csv", option)
    assert cli.run("audit a.csv --logits probs.csv --gold-labels negative,neutral,positive") == 1
    assert option in cli.stderr
    cli.run("audit a.csv --logits probs.csv --gold-labels 0=neutral,1=positive")
    assert "left out 8 row(s)" in cli.stderr


@pytest.mark.slow
def test_train_rejects_ambiguous_label_minus_one(cli, encoder_dir, tmp_path):
    arguments = f"train {cli.write_input('a.csv', build_labeled_rows([-1, 0, 1]))} -o out"
    arguments += f" --encoder {encoder_dir} --epochs 1 --max-length 16"
    assert cli.run(arguments) == 1
    assert (option := "--gold-labels=-1=-1,0=0,1=1") in cli.stderr
    assert cli.run(f"{arguments} {option}") == 0, cli.stderr
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert list(config["id2label"].values()) == ["-1", "0", "1"]


@pytest.mark.parametrize("classes", [[-1, 0, 1], [-2, 0, 2], [-2, -1, 0, 1, 2], [0, 2, 4]])
def test_labels_may_be_any_integers(cli, classes):
    cli.write_input("a.csv", build_labeled_rows(classes))
    for scores in (
        build_correct_probs(classes),
        build_labeled_rows(classes)[["label"]].set_axis(["pred"], axis=1),
    ):
        assert cli.get_accuracy(f"a.csv --logits {cli.write_input('b.csv', scores)}") == 100
    names = list("abcde"[: len(classes)])
    mapping = ",".join(f"{number}={name}" for number, name in zip(classes, names, strict=True))
    option = f"--gold-labels{'=' if classes[0] else ' '}{mapping}"
    assert cli.is_fixed_by(
        f"a.csv --logits {cli.write_input('b.csv', build_correct_probs(names))}", option
    )
    table = build_correct_probs(classes).assign(text=SINGLE_TEXTS)
    y = np.resize(classes, ROW_COUNT)
    assert Debiaser(shortcuts="auto").fit(table, y).predict(table).tolist() == y.tolist()


def test_rejected_labels_are_dropped_and_counted(cli):
    rows = build_labeled_rows(SENTIMENT_CLASSES).assign(answer="accept")
    rows.loc[[0, 3, 6], ["label", "answer"]] = ["positive", "reject"]
    assert (
        cli.get_accuracy(
            f"{cli.write_input('a.jsonl', rows.to_dict('records'))} --logits probs.csv"
        )
        == 100
    )
    assert "answer rejects or ignores 3 label(s)" in cli.stderr
    rows = build_labeled_rows(SENTIMENT_CLASSES).assign(
        answer=np.resize(["reject", "a boat"], ROW_COUNT)
    )
    assert cli.get_accuracy(f"{cli.write_input('a.csv', rows)} --logits probs.csv") == 100
    assert not cli.stderr.count("warning")


def test_label_list_must_have_one_item(cli):
    rows = [
        {"text": row.text, "accept": [row.label]}
        for row in build_labeled_rows(SENTIMENT_CLASSES).itertuples()
    ]
    arguments = "a.jsonl --label accept --logits probs.csv"
    cli.write_input("a.jsonl", rows)
    assert cli.get_accuracy(arguments) == 100
    cli.write_input("a.jsonl", [*rows[:-1], {"text": "Both.", "accept": SENTIMENT_CLASSES[:2]}])
    assert cli.run(f"audit {arguments}") == 1
    assert "line 24 has several labels" in cli.stderr
