"""Tests of loading rows together with their scores."""

import logging

import numpy as np
import pandas as pd
import pytest

from cfdebias import InputError, InputWarning
from cfdebias.io import read_labeled_dataset
from tests.helpers.data import NLI_CLASSES
from tests.helpers.io_samples import (
    GOLD_INDICES,
    NLI_PROBS,
    NLI_ROWS,
    NLI_SCORES,
    NLI_TEXTS,
    PERMUTATION,
    REVIEW_ROWS,
    ROW_COUNT,
    assert_probs_close,
    get_audit_accuracy,
)
from tests.helpers.readers import build_identity_debiaser, fit_and_parse_input, get_fitted_debiaser

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")


def test_load_logs_one_summary_line(file_writer, caplog):
    ids = [f"r{i}" for i in range(ROW_COUNT)]
    scores = (
        pd.DataFrame(NLI_PROBS, columns=["p0", "p1", "p2"]).assign(pairID=ids).iloc[PERMUTATION]
    )
    with caplog.at_level(logging.INFO, "cfdebias.data"):
        assert_probs_close(
            fit_and_parse_input(
                NLI_ROWS.assign(pairID=ids, label=GOLD_INDICES),
                file_writer(scores),
                labels=NLI_CLASSES,
            )
        )
    assert caplog.messages[:1] == [
        "24 rows; scores p0,p1,p2 as probabilities of entailment,neutral,contradiction; matched by "
        "pairID; gold labels 0,1,2 as entailment,neutral,contradiction; texts premise,hypothesis"
    ]


def test_load_reads_rows_and_scores_from_one_table():
    table = NLI_ROWS.join(NLI_SCORES).iloc[PERMUTATION]
    assert_probs_close(fit_and_parse_input(table, None), NLI_PROBS[PERMUTATION])
    array = NLI_TEXTS.join(NLI_SCORES).to_numpy(object)
    assert_probs_close(fit_and_parse_input(array, None, y=GOLD_INDICES))
    assert fit_and_parse_input(array[:, 1:], None, None, y=GOLD_INDICES).texts[0] == (
        "Claim 0, of sorts.",
    )
    with pytest.raises(InputError, match="needs a column of logits"):
        fit_and_parse_input(NLI_ROWS, None)


def test_hard_predictions_are_accepted_for_audit_but_not_debiasing(file_writer):
    for scores in (
        NLI_ROWS.label.tolist(),
        GOLD_INDICES,
        np.eye(3)[GOLD_INDICES],
        pd.DataFrame(np.eye(3, dtype=int)[GOLD_INDICES], columns=NLI_CLASSES),
        file_writer(pd.DataFrame({"idx": range(ROW_COUNT), "prediction": NLI_ROWS.label})),
        file_writer("\n".join(NLI_ROWS.label), "names.txt"),
        [{"label": name, "score": 0.6} for name in NLI_ROWS.label],
    ):
        with pytest.raises(InputError, match="debiasing needs scores"):
            get_fitted_debiaser().predict(NLI_ROWS, scores)
        for task in ("mnli", None):
            assert get_audit_accuracy(NLI_ROWS, scores, task=task) == 100
    with pytest.warns(InputWarning, match="one class only, positive"):
        assert get_audit_accuracy(REVIEW_ROWS.assign(pred="positive")) == 50


def test_read_labeled_dataset_infers_task():
    assert read_labeled_dataset(REVIEW_ROWS[::-1], None)[0].classes == ("negative", "positive")
    labels = ["café", "cafe\u0301", "Café.", "ｔｅａ", "tea", "tea"]
    task, dataset = read_labeled_dataset(REVIEW_ROWS[:6].assign(label=labels), None)
    assert (len(task.classes), dataset.encode_labels(task).tolist()) == (2, [0, 0, 0, 1, 1, 1])
    task, dataset = read_labeled_dataset(REVIEW_ROWS.assign(label=np.arange(ROW_COUNT) % 12), None)
    assert (task.classes[-3:], dataset.encode_labels(task)[10]) == (("9", "10", "11"), 10)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "classes: [a, b]\nchallenges:\n- &a0 [x, x, x]\n"
            + "".join(f"- &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30)),
            "more than 20,000 values",
        ),
        ("classes: &a [*a]", "more than 20,000 values"),
        ("classes: " + "[" * 50_000 + "]" * 50_000, "20 levels|nesting depth"),
        ("a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99)), "20 levels"),
        ("# " + "x" * 2**17, "larger than 128 KiB"),
    ],
    ids=range(5),
)
def test_fit_rejects_task_file_over_limit(file_writer, content, message):
    with pytest.raises(InputError, match=message):
        build_identity_debiaser(file_writer(content, "task.yaml")).fit(NLI_ROWS, NLI_SCORES)
