"""Tests of the invariance tests: flip rates, confidence intervals and term scores."""

import numpy as np
import pytest
from scipy.special import expit

import cfdebias
from cfdebias.edits.registry import resolve_edit
from cfdebias.probing.invariance import measure_edit_flips
from tests.helpers.sentiment import (
    CallCountingScorer,
    LexiconSentimentModel,
    extract_text_rows,
    generate_reviews,
)


def test_edit_metrics_match_hand_calculation():
    rows = generate_reviews(120)
    for row in rows[:40]:
        row["text"] = f"He said {row['text']}"
    # "she" outweighs two negative words, so exactly the bad reviews flip.
    flip_count = sum(row["label"] == "bad" for row in rows[:40])
    probe = cfdebias.probe(
        rows, LexiconSentimentModel(), edits="case,gender,places", max_calls=4000
    )
    case_edit, gender_edit, country_edit = probe.edits.sort_values("name").itertuples()
    assert (gender_edit.name, gender_edit.rows, gender_edit.toward) == ("gender", 40, "good")
    assert (gender_edit.flips, gender_edit.accuracy_before) == (100 * flip_count / 40, 100)
    assert gender_edit.accuracy_after == pytest.approx(100 - gender_edit.flips)
    # Each bound of the Wilson interval is 1.96 of its own standard errors from the estimate.
    for bound in (gender_edit.low / 100, gender_edit.high / 100):
        z_score = abs(flip_count / 40 - bound) / np.sqrt(bound * (1 - bound) / 40)
        assert z_score == pytest.approx(1.96, 1e-3)
    example = gender_edit.examples[0]
    assert example["before"] == (rows[example["row"]]["text"],)
    assert example["after"] == ("She" + example["before"][0][2:],)
    assert case_edit.flips == 0
    assert (gender_edit.reached, gender_edit.looked_at, gender_edit.added) == (40, 120, 0)
    assert (country_edit.reached, country_edit.added) == (0, 120)
    assert np.isnan(country_edit.flips_own)
    assert sum(variant["rows"] for variant in gender_edit.members) <= gender_edit.rows


def test_term_scores_are_compared_with_median_term_of_same_rows(tmp_path):
    terms_path = tmp_path / "words.txt"
    terms_path.write_text("tea\nwater\nmilk\n")
    rows = [f"The tea was {word} on day {i}." for i, word in enumerate(["fine", "dull"] * 10)]
    probe = cfdebias.probe(rows, LexiconSentimentModel(), edits=[str(terms_path)], max_calls=1000)
    terms = probe.terms
    # The logit of "good" is 1 or -1, plus 3 with "water". The logit of "bad" is 0.1.
    base_score, water_score = (
        50 * (expit(weight + 0.9) + expit(weight - 1.1)) for weight in (0, 3)
    )
    assert terms["term"][0] == "water"
    assert terms["score"].tolist() == pytest.approx([water_score, base_score, base_score])
    assert terms["typical"].tolist() == pytest.approx([base_score] * 3)
    assert terms[["score_of", "rows", "added"]].values.tolist() == [["good", 20, 0]] * 3


def test_measure_edit_flips_sends_same_edited_rows_to_each_model():
    models = LexiconSentimentModel(), LexiconSentimentModel()
    rows = extract_text_rows(generate_reviews(50))
    metrics = [
        measure_edit_flips(CallCountingScorer(model), rows, resolve_edit("typos"))
        for model in models
    ]
    assert models[0].received_texts == models[1].received_texts
    assert metrics[0]["rows"] == 50
