"""Tests of reading rows with any number of named text fields."""

import hashlib

import pandas as pd
import pytest

from cfdebias import InputError, InputWarning
from cfdebias.core.tasks import BUILT_IN_TASKS, Task, load_task, parse_task
from cfdebias.io import (
    LoadSpec,
    ReadOptions,
    read_dataset,
    read_labeled_dataset,
    read_scored_dataset,
)

JUDGE_ROWS = [
    ("Why is the sky blue?", "Air scatters blue light the most.", "It reflects the sea, I think."),
    ("Why is ice slippery?", "It is very cold to the touch.", "A thin layer of it is liquid."),
]
JUDGE_TABLE = pd.DataFrame(JUDGE_ROWS, columns=["question", "a", "b"])


@pytest.mark.parametrize("text", ["question,a,b", "question, a, b", ["Question", "A", "B"]])
def test_read_dataset_orders_fields_by_text_option(text):
    dataset = read_dataset(JUDGE_TABLE[["b", "question", "a"]], read_options=ReadOptions(text=text))
    assert dataset.fields == ("question", "a", "b")
    assert dataset.get_texts() == JUDGE_ROWS


def test_read_dataset_treats_header_with_comma_as_one_field():
    table = pd.DataFrame({"Likes, dislikes": ["All of it."], "Likes": ["x"], "dislikes": ["y"]})
    assert read_dataset(table, read_options=ReadOptions(text="Likes, dislikes")).get_texts() == [
        ("All of it.",)
    ]


def test_text_field_is_never_used_as_label():
    table = JUDGE_TABLE.set_axis(["question", "gold", "answer"], axis=1).assign(
        labels=["no", "yes"]
    )
    assert read_labeled_dataset(table, None, ReadOptions(text="question,gold,answer"))[
        0
    ].classes == ("no", "yes")
    with pytest.raises(InputError, match="gold cannot be both"):
        read_dataset(table, None, ReadOptions(text="question,gold", label="gold"))


def test_first_and_second_views_split_after_first_field():
    dataset = read_dataset([("q", "a b c d", "e f g h")])
    assert (dataset.first, dataset.second) == (["q"], ["a b c d\ne f g h"])
    edited_dataset = dataset.replace_texts([("x", "y", "z")])
    assert edited_dataset.pair_frame[["first", "second"]].to_numpy().tolist() == [["x", "y\nz"]]
    assert (read_dataset(["one"]).first, read_dataset(["one"]).second) == ([""], ["one"])


@pytest.mark.parametrize(
    ("row", "hash_input"),
    [((" a ",), b"\0a"), (("a", " b"), b"a\0b"), (("a", "b", "c d e f"), b"a\0b\0c d e f")],
)
def test_row_key_is_hash_of_texts(row, hash_input):
    assert read_dataset([row]).compute_row_keys() == [
        "k" + hashlib.blake2b(hash_input, digest_size=6).hexdigest()
    ]


def test_read_dataset_distinguishes_trailing_text_from_label():
    assert read_dataset(JUDGE_ROWS).get_texts() == JUDGE_ROWS
    labeled_rows = [(*row, label) for row, label in zip(JUDGE_ROWS, "AB", strict=True)]
    task, dataset = read_labeled_dataset(labeled_rows * 2, None)
    assert (task.texts, task.classes, dataset.get_texts()) == (3, ("A", "B"), JUDGE_ROWS * 2)
    for labels in (["not enough info", "refutes"], [7, None]):
        claim_rows = [(*row[:2], label) for row, label in zip(JUDGE_ROWS, labels, strict=True)]
        assert read_dataset(claim_rows).get_texts() == [row[:2] for row in JUDGE_ROWS]


def test_read_dataset_requires_text_option_for_short_last_value():
    arithmetic_rows = [("What is two and two?", "4", "5"), ("What is half of six?", "2", "3")]
    with pytest.raises(InputError, match="--text 0,1,2 for a text, or --text 0,1 --label 2"):
        read_dataset(arithmetic_rows)
    for short_text in ("Paris.", "42"):
        with pytest.raises(InputError, match="may be a text or a label"):
            read_dataset([(*JUDGE_ROWS[0][:2], short_text)])
    assert (
        read_dataset(arithmetic_rows, read_options=ReadOptions(text="0,1,2")).get_texts()
        == arithmetic_rows
    )
    assert read_labeled_dataset(arithmetic_rows, None, ReadOptions(text="0,1", label=2))[
        0
    ].classes == ("3", "5")
    dataset = read_dataset(arithmetic_rows, read_options=ReadOptions(text="question,a,b"))
    assert (dataset.fields, dataset.get_texts()) == (("question", "a", "b"), arithmetic_rows)


def test_read_dataset_rejects_third_text_for_pair_task():
    with pytest.raises(InputError, match="has 3 texts per row, but needs 2"):
        read_dataset(JUDGE_ROWS, BUILT_IN_TASKS["mnli"])


def test_scores_are_matched_by_all_fields():
    rows = pd.DataFrame([("q", "x", "y"), ("q", "x", "z")], columns=JUDGE_TABLE.columns)
    scores = rows.assign(left=[0.9, 0.2], right=[0.1, 0.8])[::-1].reset_index(drop=True)
    scored_dataset = read_scored_dataset(
        rows, scores, LoadSpec(read_options=ReadOptions(text="question,a,b"))
    )
    assert scored_dataset.probs[:, 0] == pytest.approx([0.9, 0.2])
    assert scored_dataset.task.texts == 3


def test_task_file_supports_any_field_count(tmp_path):
    (tmp_path / "judge.yaml").write_text("classes: [A, B]\ntexts: 3\ncolumns: [question, a, b]")
    task = load_task(tmp_path / "judge.yaml")
    assert parse_task(task.to_dict() | {"aliases": {}}) == task
    assert read_dataset(JUDGE_TABLE, task).get_texts() == JUDGE_ROWS
    assert read_dataset(JUDGE_ROWS[0], task).fields == ("question", "a", "b")


def test_require_task_columns_rejects_substitute_column():
    task = Task("custom", ("bad", "good"), "bad", columns=("review",), texts=1)
    rows = pd.DataFrame({"text": ["A title"], "body": ["The review"]})
    with pytest.raises(InputError, match=r"no column review.*--text"):
        read_dataset(rows, task, ReadOptions(require_task_columns=True))
    assert read_dataset(
        rows, task, ReadOptions(text="body", require_task_columns=True)
    ).get_texts() == [("The review",)]


def test_label_policy_controls_unknown_labels():
    rows = [("a", "good"), ("b", "mixed"), ("c", ""), ("d", "mixed")]
    rows = pd.DataFrame(rows, columns=["text", "label"]).assign(bad=0.2, good=0.8)
    with pytest.warns(InputWarning, match=r"2 row\(s\) count as unlabeled.*no class mixed"):
        assert read_scored_dataset(rows, None, LoadSpec(label_policy="known")).gold.tolist() == [
            1,
            -1,
            -1,
            -1,
        ]
    with pytest.raises(InputError, match="mixed"):
        read_scored_dataset(rows, None, LoadSpec(label_policy="checked"))
    assert read_scored_dataset(rows[::2], None, LoadSpec(label_policy="checked")).gold.tolist() == [
        1,
        -1,
    ]
