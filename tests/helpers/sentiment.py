"""Synthetic reviews and a lexicon model with known shortcuts, for the probing tests."""

import re
from random import Random

import numpy as np

from cfdebias.core.scorer import Scorer

POSITIVE_WORDS = ["fine", "great", "lovely"]
NEGATIVE_WORDS = ["awful", "dull", "poor"]
NEUTRAL_WORDS = re.split(
    " ", "the a film plot was is and of it this story cast with very rather quite"
)
SYNONYM_PHRASES = [
    f"{noun} {verb}"
    for noun in ("truth", "point", "fact", "case")
    for verb in ("told", "made", "put")
]
# Each word's contribution to the logit of "good". All but the sentiment words are shortcuts.
WORD_WEIGHTS = {
    **dict.fromkeys(POSITIVE_WORDS, 1.0),
    **dict.fromkeys(NEGATIVE_WORDS, -1.0),
    **dict.fromkeys(["honestly", "iphone", "water", "手机", "told", "made", "put"], 3.0),
    "she": 2.5,
    "afghanistan": -3.0,
}


class LexiconSentimentModel:
    """Sums the `WORD_WEIGHTS` of each row, and records its inputs in `received_texts`."""

    classes = ("bad", "good")

    def __init__(self):
        self.received_texts = []

    def logits(self, texts):
        self.received_texts += texts
        tokenized_rows = (re.findall("手机|[a-z]+", " ".join(row).lower()) for row in texts)
        return np.array(
            [[0.1, sum(WORD_WEIGHTS.get(word, 0) for word in words)] for words in tokenized_rows]
        )


def generate_reviews(
    count, seed=0, positive_fraction=0.5, cues=("honestly",), cue_rates=(0.0, 0.0)
):
    """Generate `count` labeled reviews, each with two sentiment words of its class.

    `cue_rates` holds the fractions of bad and of good reviews that start with one of `cues`.
    """
    rng = Random(seed)
    rows = []
    for _ in range(count):
        is_good = rng.random() < positive_fraction
        words = rng.choices(NEUTRAL_WORDS, k=6)
        words += rng.choices(POSITIVE_WORDS if is_good else NEGATIVE_WORDS, k=2)
        text = " ".join(rng.sample(words, len(words))) + "."
        if rng.random() < cue_rates[is_good]:
            text = f"{rng.choice(cues)}, {text}"
        rows.append({"text": text, "label": "good" if is_good else "bad"})
    return rows


def extract_text_rows(rows):
    """Convert the review dictionaries `rows` to the one-field tuples that a scorer takes."""
    return [(row["text"],) for row in rows]


class CallCountingScorer(Scorer):
    """Wraps a `model` that has `classes` and `logits`, and counts a call for each distinct row."""

    def __init__(self, model):
        self.model = model
        self.classes = model.classes
        self.seen_texts = set()

    def logits(self, texts):
        self.call_count += len(set(texts) - self.seen_texts)
        self.seen_texts.update(texts)
        return self.model.logits(texts)

    def recompute_logits(self, texts):
        self.call_count += len(texts)
        return self.model.logits(texts)
