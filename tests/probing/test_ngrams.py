"""Tests of the extraction of frequent words and phrases."""

import pytest

from cfdebias.probing.ngrams import find_frequent_cues
from tests.helpers.sentiment import (
    NEGATIVE_WORDS,
    NEUTRAL_WORDS,
    POSITIVE_WORDS,
    extract_text_rows,
    generate_reviews,
)


@pytest.mark.parametrize(
    "phrase", ["sent from my iphone", "it was a very film", "frankly speaking", "发自我的手机"]
)
def test_find_frequent_cues_returns_whole_phrase_of_frequent_words(phrase):
    phrases = [phrase, "plainly speaking"]
    rows = extract_text_rows(generate_reviews(200, cues=phrases, cue_rates=(0.3, 0.3)))
    row_counts = {cue.name: len(cue.row_indices) for cue in find_frequent_cues(rows)}
    assert set(row_counts) - {*NEUTRAL_WORDS, *POSITIVE_WORDS, *NEGATIVE_WORDS} == set(phrases)
    assert row_counts[phrase] == sum(phrase in text for (text,) in rows)


def test_find_frequent_cues_does_not_join_word_to_template_across_comma():
    rows = [(f"{'Honestly, ' if i % 2 else ''}the film was {i}",) for i in range(40)]
    assert [cue.name for cue in find_frequent_cues(rows)] == ["the film was", "honestly"]
