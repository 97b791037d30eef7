"""Tests of scale detection and of missing scores."""

import numpy as np
import pandas as pd
import pytest

from cfdebias import InputError
from tests.helpers.data import NLI_CLASSES
from tests.helpers.io_samples import (
    LOG_PROB_LISTS,
    NLI_PROBS,
    NLI_ROWS,
    NLI_SCORES,
    NLI_TEXTS,
    POSITIVE_PROBS,
    PROB_LISTS,
    ROW_COUNT,
    assert_probs_close,
    build_ranked_entries,
)
from tests.helpers.readers import fit_and_parse_input

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")


@pytest.mark.parametrize(
    ("task", "scores", "message"),
    [
        ("mnli", POSITIVE_PROBS, "one score per row"),
        (
            "qqp",
            pd.DataFrame({"not_duplicate": "", "duplicate": POSITIVE_PROBS}),
            "not_duplicate is missing",
        ),
        ("qqp", 100 * POSITIVE_PROBS, "a percentage"),
        ("qqp", np.where(np.arange(ROW_COUNT) == 4, -1, POSITIVE_PROBS), "row 5 contains -1"),
        ("qqp", [{"label": "duplicate", "score": 0.9}] * ROW_COUNT, "debiasing needs scores"),
        ("mnli", [row[:1] for row in map(build_ranked_entries, PROB_LISTS)], "top_k=None"),
        ("mnli", np.where(np.arange(ROW_COUNT)[:, None] == 4, -1, NLI_PROBS), "row 5 contains -1"),
        ("mnli", np.where(np.arange(ROW_COUNT)[:, None] == 4, 0, NLI_PROBS), "row 5 sums to 0"),
        (
            "mnli",
            np.where(np.arange(ROW_COUNT)[:, None] == 4, -1, np.log(NLI_PROBS)),
            "row 5 is all -1",
        ),
        (
            "mnli",
            NLI_SCORES.mask(NLI_PROBS[4].max() == NLI_SCORES),
            "row 5: the value for neutral is missing",
        ),
        ("mnli", [*PROB_LISTS[:4], None, *PROB_LISTS[5:]], "row 5"),
        ("mnli", np.column_stack([NLI_PROBS, NLI_PROBS]) / 2, "6 numbers per row"),
    ],
)
def test_invalid_scores_raise_input_error(task, scores, message):
    with pytest.raises(InputError, match=message):
        fit_and_parse_input(NLI_TEXTS, scores, task)


def test_negative_rounding_error_is_clipped():
    probs = NLI_PROBS.copy()
    probs[3] = [0.75, 0.25, -1e-8]
    assert_probs_close(fit_and_parse_input(NLI_ROWS, probs), probs)


def test_class_missing_from_top_k_has_near_zero_probability(file_writer):
    top_k = [
        {entry["label"]: entry["score"] for entry in build_ranked_entries(row)[:2]}
        for row in LOG_PROB_LISTS
    ]
    expected = np.where(NLI_PROBS.min(axis=1, keepdims=True) == NLI_PROBS, 0, NLI_PROBS)
    with np.errstate(divide="ignore"):
        infinite_scores = pd.DataFrame(np.log(expected), columns=NLI_CLASSES)
    halved_top_k = [{name: log_prob - np.log(2) for name, log_prob in row.items()} for row in top_k]
    token_scores = [
        {**row, **{f" {name.title()}": log_prob for name, log_prob in row.items()}, "The": -9}
        for row in halved_top_k
    ]
    for scores in (
        top_k,
        token_scores,
        [{"top": row} for row in token_scores],
        file_writer(pd.DataFrame(top_k)),
        infinite_scores,
    ):
        assert_probs_close(
            fit_and_parse_input(NLI_ROWS, scores), expected / expected.sum(axis=1, keepdims=True)
        )
    assert_probs_close(
        fit_and_parse_input(NLI_TEXTS[:1], [{"entailment": np.log(0.75), "neutral": np.log(0.25)}]),
        [[0.75, 0.25, 0]],
    )
