"""Small datasets for the tests of `cfdebias.io`, with scores that are correct on every row."""

import numpy as np
import pandas as pd

from cfdebias import audit
from tests.helpers.data import NLI_CLASSES

ROW_COUNT = 24
ROW_IDS = [f"r{i}" for i in range(ROW_COUNT)]
PERMUTATION = np.random.default_rng(1).permutation(ROW_COUNT)

# A three-class NLI dataset.
GOLD_INDICES = np.arange(ROW_COUNT) % 3
NLI_ROWS = pd.DataFrame(
    {
        "premise": [f"The cook baked {i // 3} pies." for i in range(ROW_COUNT)],
        "hypothesis": [f"Claim {i}, of sorts." for i in range(ROW_COUNT)],
        "label": [NLI_CLASSES[i] for i in GOLD_INDICES],
    }
)
NLI_TEXTS = NLI_ROWS.drop(columns="label")
NLI_PROBS = (
    np.eye(3)[GOLD_INDICES] * 0.7 + np.random.default_rng(0).dirichlet([2] * 3, ROW_COUNT) * 0.3
).round(6)
NLI_SCORES = pd.DataFrame(NLI_PROBS, columns=NLI_CLASSES)
PROB_LISTS = NLI_PROBS.tolist()
LOG_PROB_LISTS = np.log(NLI_PROBS).tolist()

# Binary datasets, in which the odd rows are positive.
POSITIVE_PROBS = np.where(np.arange(ROW_COUNT) % 2, 0.9, 0.2) - np.arange(ROW_COUNT) / 1000
BINARY_PROBS = np.column_stack([1 - POSITIVE_PROBS, POSITIVE_PROBS])
QQP_ROWS = pd.DataFrame(
    {"test_id": range(ROW_COUNT), "question1": NLI_TEXTS.premise, "question2": "Why?"}
)
REVIEW_ROWS = pd.DataFrame(
    {"text": NLI_TEXTS.hypothesis, "label": ["negative", "positive"] * (ROW_COUNT // 2)}
)
REVIEW_SCORES = pd.DataFrame(BINARY_PROBS, columns=["NEGATIVE", "POSITIVE"])

SENTIMENT_CLASSES = ["negative", "neutral", "positive"]


def build_labeled_rows(classes, row_count=ROW_COUNT):
    """Build `row_count` rows of one text, whose labels cycle through `classes`."""
    texts = [f"Ferry {i} left the pier, a little late." for i in range(row_count)]
    return pd.DataFrame({"text": texts, "label": np.resize(classes, row_count)})


# The texts of `build_labeled_rows`.
SINGLE_TEXTS = build_labeled_rows(SENTIMENT_CLASSES)["text"].tolist()


def build_correct_probs(classes, row_count=ROW_COUNT):
    """Build probabilities that are correct on `build_labeled_rows(classes, row_count)`."""
    class_count = len(classes)
    one_hot = np.eye(class_count)[np.arange(row_count) % class_count]
    noise = np.random.default_rng(0).dirichlet([2] * class_count, row_count)
    return pd.DataFrame(one_hot * 0.8 + noise * 0.2, columns=classes)


def build_ranked_probs(classes=SENTIMENT_CLASSES):
    """Return each row of `build_correct_probs(classes)` as a Series in descending order."""
    return [row.sort_values(ascending=False) for _, row in build_correct_probs(classes).iterrows()]


def build_ranked_entries(row, classes=NLI_CLASSES, keys=("label", "score")):
    """Format the scores `row` as a pipeline does: one record with `keys` per class, best first."""
    return [dict(zip(keys, (classes[i], row[i]), strict=True)) for i in np.argsort(-np.array(row))]


def build_chat_responses(tokens=SENTIMENT_CLASSES):
    """Format `build_correct_probs(tokens)` as chat API responses with top log-probabilities."""
    responses = []
    for row in build_ranked_probs(tokens):
        entries = [{"token": token, "logprob": np.log(prob)} for token, prob in row.items()]
        choice = {
            "message": {"content": entries[0]["token"]},
            "logprobs": {"content": [{**entries[0], "top_logprobs": entries}]},
        }
        responses.append({"choices": [choice]})
    return responses


def score_by_length(rows):
    """Return logits whose odds are the length of each of `rows`, indexed and sorted by its text."""
    odds = [len("".join(row)) for row in rows]
    return pd.DataFrame({"no": 1.0, "yes": np.log(odds) + 1}, index=rows).sort_index()


def get_audit_accuracy(*arguments, **options):
    """Return the accuracy in percent that `cfdebias.audit` reports."""
    return audit(*arguments, **options).attrs["accuracy"]


def assert_probs_close(parsed, expected=NLI_PROBS, atol=1e-5):
    np.testing.assert_allclose(parsed.probs, expected, atol=atol)
