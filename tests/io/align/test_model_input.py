"""Tests of reading rows that a model scores."""

import numpy as np
import pandas as pd
import pytest

from cfdebias import Debiaser, InputError, InputWarning
from tests.helpers.data import NLI_CLASSES
from tests.helpers.io_samples import (
    GOLD_INDICES,
    NLI_PROBS,
    NLI_ROWS,
    NLI_SCORES,
    NLI_TEXTS,
    PERMUTATION,
    POSITIVE_PROBS,
    ROW_COUNT,
    SINGLE_TEXTS,
    assert_probs_close,
    build_labeled_rows,
)
from tests.helpers.readers import fit_and_parse_input, get_fitted_debiaser, parse_with_debiaser

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")


class FakeModel:
    """A model that declares `classes` and returns fixed `logits` for the rows of `NLI_TEXTS`."""

    def __init__(self, classes, logits=None):
        self.classes = classes
        self.row_logits = logits

    def logits(self, texts):
        rows = [*NLI_TEXTS.itertuples(index=False, name=None)]
        return self.row_logits[[rows.index(row) for row in texts]]

    def __call__(self):
        raise AssertionError("Expected a call of logits(), not of the model itself.")


def test_unlabeled_rows_are_dropped_before_scoring():
    rows = NLI_ROWS.assign(label=NLI_ROWS.label.mask(GOLD_INDICES == 1, "-")).set_axis(PERMUTATION)
    batch_sizes = []

    def score_texts(texts):
        batch_sizes.append(len(texts))
        return NLI_SCORES[GOLD_INDICES != 1]

    with pytest.warns(InputWarning, match="left out 8 row"):
        assert get_fitted_debiaser().score(rows, score_texts) == 1
    assert batch_sizes == [16]


def test_model_outputs_are_logits_and_need_class_names():
    with pytest.raises(InputError, match=r"Model.*--labels"):
        fit_and_parse_input(NLI_ROWS, FakeModel(["LABEL_0", "LABEL_1", "LABEL_2"]))
    expected = np.exp(NLI_PROBS) / np.exp(NLI_PROBS).sum(axis=1, keepdims=True)
    assert_probs_close(
        fit_and_parse_input(NLI_ROWS, FakeModel(NLI_CLASSES[::-1], NLI_PROBS[:, ::-1])), expected
    )
    single_output = parse_with_debiaser(
        NLI_TEXTS, FakeModel(["LABEL_0"], POSITIVE_PROBS[:, None]), get_fitted_debiaser("qqp")
    )
    np.testing.assert_allclose(single_output.probs[:, 1], 1 / (1 + np.exp(-POSITIVE_PROBS)))


@pytest.mark.parametrize(
    ("classes", "gold_labels"), [(["-1", "1"], None), (["no", "yes"], {-1: "no", 1: "yes"})]
)
def test_rows_labeled_minus_one_are_scored_if_it_is_class(classes, gold_labels):
    def score_texts(texts):
        return pd.DataFrame(
            np.eye(2)[[SINGLE_TEXTS.index(text) % 2 for text in texts]] * 3, columns=classes
        )

    rows = build_labeled_rows([-1, 1])
    debiaser = Debiaser(model=score_texts, shortcuts="auto", gold_labels=gold_labels).fit(rows)
    metrics = debiaser.evaluate(rows)
    assert (metrics["rows"], metrics["plain"]) == (ROW_COUNT, 100)
