"""Tests of dotted paths into nested records, and of the cell limits."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from cfdebias import Debiaser
from tests.helpers.io_samples import (
    ROW_COUNT,
    ROW_IDS,
    SENTIMENT_CLASSES,
    SINGLE_TEXTS,
    build_chat_responses,
    build_correct_probs,
    build_labeled_rows,
)
from tests.helpers.readers import parse_input_rows

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")


def test_path_selects_scores_in_batch_responses(cli):
    batch = [
        {
            "id": f"batch-{i}",
            "custom_id": ROW_IDS[i],
            "response": {"code": 200, "body": body},
            "error": None,
        }
        for i, body in enumerate(build_chat_responses())
    ]
    arguments = f"ids.csv --logits {cli.write_input('b.jsonl', batch[::-1])}"
    assert cli.is_fixed_by(arguments, "--scores response.body", "--id custom_id")
    path = "response.body.choices.0.message.content"
    assert cli.get_accuracy(f"{arguments} --id custom_id --scores {path}") == 100


def test_paths_select_rows_and_scores_in_harness_log(cli):
    log_probs = np.log(build_correct_probs(SENTIMENT_CLASSES).to_numpy()) - 3
    records = [
        {"doc_id": i, "doc": {"sentence": SINGLE_TEXTS[i], "label": i % 3, "idx": i}, "acc": 1.0}
        | {"resps": [[str(value), "False"] for value in log_probs[i]]}
        for i in range(ROW_COUNT)
    ]
    options = "--scores 'resps.*.0'", "--text doc.sentence", "--label doc.label"
    assert cli.is_fixed_by(f"{cli.write_input('a.jsonl', records)} --logits a.jsonl", *options)


def test_paths_into_annotation_export_are_saved_with_debiaser(cli):
    records = [
        {"id": i, "data": {"text": text}, "notes": [{"result": [{"value": {"choices": [label]}}]}]}
        for i, text, label in build_labeled_rows(SENTIMENT_CLASSES).itertuples()
    ]
    arguments = f"{cli.write_input('a.json', records)} --logits probs.csv"
    options = "--text data.text", "--label notes.0.result.0.value.choices"
    assert cli.is_fixed_by(arguments, *options)
    assert cli.run(f"audit {arguments} --text data.txt") == 1
    assert "Did you mean 'data.text'" in cli.stderr
    assert cli.run(f"fit {arguments} {' '.join(options)} --shortcuts auto -o d.json") == 0
    assert Debiaser.load("d.json").explain("a.json", "probs.csv")["text"].tolist() == SINGLE_TEXTS


def test_paths_select_texts_and_scores_in_parquet_and_records(tmp_path):
    probs = build_correct_probs(SENTIMENT_CLASSES).to_dict("records")
    rows = [
        {"pair": {"a": "Late?", "b": text}, "label": label}
        | {"out": {name: {"value": prob, "ms": 7} for name, prob in probs[i].items()}}
        for i, text, label in build_labeled_rows(SENTIMENT_CLASSES).itertuples()
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    paths = {
        "first": "pair.a",
        "second": "pair.b",
        "scores": [f"out.{name}.value" for name in SENTIMENT_CLASSES],
    }
    for data in (rows, tmp_path / "a.parquet"):
        table = Debiaser(shortcuts="auto").fit(data, **paths).explain(data, **paths)
        assert table["second"].tolist() == SINGLE_TEXTS
        assert table["plain"].tolist() == build_labeled_rows(SENTIMENT_CLASSES)["label"].tolist()


@pytest.mark.parametrize("column", ["text", "label"])
def test_cell_over_combining_mark_limit_is_rejected(cli, column):
    rows = build_labeled_rows(SENTIMENT_CLASSES)
    rows.loc[4, column] = "a" + "\u0301\u0316" * 100_000
    assert cli.run(f"audit {cli.write_input('a.csv', rows)} --logits probs.csv") == 1
    assert f"line 6: {column} has more than 1,000 consecutive combining marks" in cli.stderr
    long_text = "é\u0301 " * 2000 + "😀" * 2000
    assert parse_input_rows([long_text], None).texts == [(long_text,)]
