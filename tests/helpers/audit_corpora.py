"""Synthetic labeled rows, with the logits of a simulated model, for the audit tests."""

import numpy as np
import pandas as pd

NOISE_WORDS = [f"w{i}" for i in range(40)] + ["by", "the", "way"]


def generate_cue_corpus(
    cue=" friday", row_count=1500, classes=("bad", "good"), seed=0, cue_weight=3.0
):
    """Generate random texts, and logits that add `cue_weight` to the last class on rows with `cue`.

    The cue correlates with the last class, and the column `site` is "Forum" on the rows with it.
    Returns a DataFrame of rows and a DataFrame of logits.
    """
    rng = np.random.default_rng(seed)
    gold_labels = rng.integers(len(classes), size=row_count)
    cue_mask = rng.random(row_count) < np.where(gold_labels == len(classes) - 1, 0.4, 0.15)
    texts = [
        " ".join(rng.choice(NOISE_WORDS, rng.integers(4, 16))) + cue * has_cue
        for has_cue in cue_mask.tolist()
    ]
    logits = rng.normal(size=(row_count, len(classes))) + 3 * np.eye(len(classes))[gold_labels]
    logits[:, -1] += cue_weight * cue_mask
    rows = pd.DataFrame(
        {
            "text": texts,
            "label": np.array(classes)[gold_labels],
            "site": np.where(cue_mask, "Forum", "press"),
        }
    )
    return rows, pd.DataFrame(logits, columns=classes)


def generate_calibrated_corpus(class_priors, signal_strength, seed, row_count=1500):
    """Generate rows, and the exact posterior logits given a noisy observation of each label.

    The observation is the one-hot label times `signal_strength`, plus standard normal noise.
    """
    rng = np.random.default_rng(seed)
    class_count = len(class_priors)
    classes = list("abcdefg"[:class_count])
    gold_labels = rng.choice(class_count, row_count, p=class_priors)
    noise = rng.normal(size=(row_count, class_count))
    observations = noise + signal_strength * np.eye(class_count)[gold_labels]
    rows = pd.DataFrame(
        {"text": add_index_prefixes(["x"] * row_count), "label": np.array(classes)[gold_labels]}
    )
    logits = signal_strength * observations + np.log(class_priors)
    return rows, pd.DataFrame(logits, columns=classes)


def add_index_prefixes(texts):
    """Prefix each of `texts` with its index, because the audit counts duplicates only once."""
    return [f"{index} {text}" for index, text in enumerate(texts)]
