"""Tests of the drift search, on synthetic rows in which the drifted cues are known."""

from random import Random

import pytest

from cfdebias.probing.call_budget import CallBudget
from cfdebias.probing.drift import find_drift_candidates, find_drifted_cues
from tests.helpers.sentiment import (
    NEGATIVE_WORDS,
    NEUTRAL_WORDS,
    POSITIVE_WORDS,
    SYNONYM_PHRASES,
    CallCountingScorer,
    LexiconSentimentModel,
    extract_text_rows,
    generate_reviews,
)


def find_drifted_phrases(current_rows, reference_rows, model=None):
    drifted_specs, _ = find_drift_candidates(
        CallCountingScorer(model or LexiconSentimentModel()),
        extract_text_rows(current_rows),
        extract_text_rows(reference_rows),
        max_calls=4000,
    )
    return {spec.partition(":")[2] for spec in drifted_specs}


def generate_sentiment_rows(word_count, seed, positive_fraction=0.5, cue_rates=(0, 0)):
    """Generate 300 rows, each with `word_count` distinct sentiment words of its class."""
    rng = Random(seed)
    rows = []
    for _ in range(300):
        is_good = rng.random() < positive_fraction
        words = rng.choices(NEUTRAL_WORDS, k=5)
        words += rng.sample(POSITIVE_WORDS if is_good else NEGATIVE_WORDS, word_count)
        if rng.random() < cue_rates[is_good]:
            words.append("honestly")
        rows.append({"text": " ".join(rng.sample(words, len(words)))})
    return rows


@pytest.mark.parametrize(("positive_fraction", "cue_rates"), [(0.5, (0.05, 0.6)), (0.1, (0, 1))])
def test_find_drifted_cues_reports_only_reversed_cue(positive_fraction, cue_rates):
    reference_reviews = generate_reviews(200, 1, positive_fraction, cue_rates=cue_rates)
    current_reviews = generate_reviews(200, 0, positive_fraction, cue_rates=cue_rates[::-1])
    current_rows = extract_text_rows(current_reviews)
    budget = CallBudget(CallCountingScorer(LexiconSentimentModel()), 4000, current_rows)
    (finding,) = find_drifted_cues(budget, current_rows, extract_text_rows(reference_reviews), 4000)
    assert finding["flag"] == "word:honestly"
    assert finding["before"] > 70 > 30 > finding["now"]


def test_drift_search_finds_family_of_rare_synonyms():
    options = {"positive_fraction": 0.15, "cues": SYNONYM_PHRASES}
    reference_rows = generate_reviews(300, seed=1, cue_rates=(0, 0.7), **options)
    current_rows = generate_reviews(300, cue_rates=(0.8, 0), **options)
    phrases = find_drifted_phrases(current_rows, reference_rows)
    assert phrases <= set(SYNONYM_PHRASES)
    assert len(phrases) >= 10


@pytest.mark.parametrize("positive_fraction", [0.5, 0.1, 0.9])
def test_drift_search_ignores_label_shift(positive_fraction):
    reference_rows = generate_reviews(400, 0, 0.5, cue_rates=(0.2, 0.6))
    current_rows = generate_reviews(400, 1, positive_fraction, cue_rates=(0.2, 0.6))
    assert not find_drifted_phrases(current_rows, reference_rows)


@pytest.mark.parametrize("positive_fraction", [0.5, 0.8])
def test_drift_search_ignores_shorter_texts(positive_fraction):
    reference_rows = generate_sentiment_rows(2, seed=1, positive_fraction=positive_fraction)
    current_rows = generate_sentiment_rows(1, seed=0, positive_fraction=positive_fraction)
    assert not find_drifted_phrases(current_rows, reference_rows)


def test_drift_search_finds_reversed_cue_in_shorter_texts():
    reference_rows = generate_sentiment_rows(2, seed=1, cue_rates=(0, 0.3))
    current_rows = generate_sentiment_rows(1, seed=0, cue_rates=(0.3, 0))
    assert find_drifted_phrases(current_rows, reference_rows) == {"honestly"}


def test_drift_search_ignores_memorized_reference_rows():
    reference_rows = generate_reviews(300, seed=1)
    for row_id, row in enumerate(reference_rows):
        row["text"] += f" {row_id}"

    class MemorizingModel(LexiconSentimentModel):
        """Adds 1 to the logit of the gold label of each reference row."""

        def logits(self, texts):
            logits = super().logits(texts)
            for index, (text,) in enumerate(texts):
                if (row_id := text.split()[-1]).isdecimal():
                    logits[index, int(reference_rows[int(row_id)]["label"] == "good")] += 1
            return logits

    assert not find_drifted_phrases(generate_reviews(300), reference_rows, MemorizingModel())


def test_find_drift_candidates_lists_cue_missing_from_reference_as_weak():
    current_rows = extract_text_rows(generate_reviews(200, cue_rates=(0.3, 0)))
    reference_rows = extract_text_rows(generate_reviews(200, seed=1))
    drifted_specs, weak_specs = find_drift_candidates(
        CallCountingScorer(LexiconSentimentModel()), current_rows, reference_rows, max_calls=4000
    )
    assert "word:honestly" not in drifted_specs
    assert weak_specs[0] == "word:honestly"
