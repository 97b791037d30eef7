"""Tests of the bias features and n-gram selection against hand-computed values."""

import math

import pandas as pd
import pytest

from cfdebias.bias_model.features import (
    FEATURES,
    count_ngrams,
    local_mutual_information,
    select_top_ngrams,
)


@pytest.mark.parametrize(
    ("name", "first", "second", "expected"),
    [
        ("overlap", "The cat sat .", "the cat ran ?", 2 / 3),
        ("overlap", "The cat sat.", "the cat sat", 2 / 3),  # punctuation stays attached
        ("overlap", "A cat", "", 0),
        ("word_overlap", "The cat sat.", "the cat sat", 1),
        ("subsequence", "a big cat sat .", "Cat sat .", 1),
        ("subsequence", "a bobcat sat", "cat sat", 0),
        ("word_subsequence", "Well, the cat sat.", "the cat sat!", 1),
        ("word_subsequence", "a cat", "...", 0),
        ("all_words", "Ann saw Bob.", "Bob saw Ann", 1),
        ("same_words", "Ann saw Bob today", "Bob saw Ann", 0),
        ("negations_second", "no no no", "It isn't, and never was", 2),
        ("negations_first", "Nothing, not a knot", "no", 2),
        ("matching_tokens", "the cat and the dog .", "The dog", 3 / 5),
        (
            "entity_overlap",
            "The Alder Hall opened in Oslo in 1921 .",
            "Alder Hall is in Lima, 1921",
            2,
        ),
    ],
)
def test_feature_matches_hand_computed_value(name, first, second, expected):
    pair_frame = pd.DataFrame({"first": [first], "second": [second]})
    assert FEATURES[name](pair_frame) == [pytest.approx(expected)]


def test_ngram_selection_matches_hand_computed_lmi():
    # There are five occurrences: a, a, b in class 0, and b, c in class 1.
    scores = local_mutual_information(["a a b", "b c"], [0, 1], 1)
    assert scores[0]["a"] == pytest.approx(2 / 5 * math.log(1 / (3 / 5)))
    assert scores[0]["b"] == pytest.approx(1 / 5 * math.log(0.5 / (3 / 5)))
    assert scores[1]["c"] == pytest.approx(1 / 5 * math.log(1 / (2 / 5)))
    assert select_top_ngrams(["a a b", "b c"], [0, 1], top_k=1) == ["a", "c", "a a", "b c"]
    assert count_ngrams(["A a b"], ["a", "a b", "c"]).tolist() == [[2, 1, 0]]


@pytest.mark.parametrize(
    ("name", "expected"), [("matching_tokens", 200_000), ("entity_overlap", 200_000**2)]
)
def test_feature_counts_equal_pairs_in_linear_time(name, expected):
    """The row has 4·10¹⁰ equal pairs, which are too many to enumerate."""
    pair_frame = pd.DataFrame({"first": ["Bo, " * 200_000], "second": ["Bo, " * 200_000]})
    assert FEATURES[name](pair_frame) == [expected]
