"""Tests of parsing the return value of a model function."""

import numpy as np
import pytest

from cfdebias import Debiaser, InputError, audit
from tests.helpers.io_samples import build_labeled_rows, get_audit_accuracy, score_by_length

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")


def test_float_counts_with_constant_column_are_class_scores():
    def count_sentiment_words(texts):
        return [
            {
                "negative": float(text.count("bad")),
                "neutral": 0.5,
                "positive": float(text.count("good")),
            }
            for text in texts
        ]

    texts = ["bad, bad", "plain", "good, good"]
    predictions = (
        Debiaser(model=count_sentiment_words, ignore="case").fit([*texts, "Good"]).predict(texts)
    )
    assert predictions.tolist() == ["negative", "neutral", "positive"]


def test_integer_output_without_class_names_requires_scores_option():
    def score_texts(texts):
        return [{"bad": 0.5, "good": 3 * (int(text.split()[1]) % 2)} for text in texts]

    with pytest.raises(InputError, match="--scores bad,good or --scores bad"):
        audit(build_labeled_rows([0, 1]), score_texts)
    assert get_audit_accuracy(build_labeled_rows([0, 1]), score_texts, scores="bad,good") == 100
    assert get_audit_accuracy(build_labeled_rows(["bad", "good"]), score_texts) == 100


@pytest.mark.parametrize(
    "rows", [["c b", "d", "aa", "d"], [("c", "b c"), ("c", "a"), ("a", "ddd")]]
)
def test_output_indexed_by_texts_is_reordered(rows):
    debiaser = Debiaser(model=score_by_length, ignore="word:b").fit(rows)
    odds = np.array([len("".join(row)) for row in rows])
    actual = debiaser.explain(rows)["plain_probability"]
    np.testing.assert_allclose(actual, odds / (odds + 1), atol=1e-4)
