"""Selection of how many cues to delete from a ranked list.

The candidates are the prefixes of the list: no cue, the first cue, the first two, and so on.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cfdebias.core.arrays import FloatArray
from cfdebias.core.metrics import ClassIndices
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.edits.ignore import DeletionEdit
from cfdebias.stats.paired_gain import compute_predicted_classes
from cfdebias.text import spans
from cfdebias.text.tokenize import Words, contains_phrase, tokenize_by_script

# Probability of selecting a non-empty prefix when no prefix improves accuracy.
FAMILY_WISE_ERROR_RATE = 0.05
RESAMPLE_COUNT = 20_000


def predict_per_cue_prefix(
    scorer: Scorer, rows: Sequence[TextRow], specs: Sequence[str], max_calls: int
) -> ClassIndices:
    """Predict each row's class with each prefix of a ranked list of cues deleted.

    Args:
        scorer: Model that makes the predictions.
        rows: Rows to score, in order, until `max_calls` is reached.
        specs: Flag specs of the cues, in rank order.
        max_calls: Maximum number of row variants to score.

    Returns:
        Class indices of shape [cues + 1, scored rows]. At index k, the first k cues are deleted.
    """
    cues = DeletionEdit(specs).cues
    variants_per_row = []
    for row in rows:
        variants = _delete_cue_prefixes(row, cues)
        max_calls -= len(set(variants))
        if max_calls < 0:
            break
        variants_per_row.append(variants)
    distinct_rows = list(dict.fromkeys(row for variants in variants_per_row for row in variants))
    predictions = dict(
        zip(distinct_rows, compute_predicted_classes(scorer.logits(distinct_rows)), strict=True)
    )
    return np.array([[predictions[row] for row in variants] for variants in variants_per_row]).T


def _delete_cue_prefixes(row: TextRow, cues: Sequence[Words]) -> list[TextRow]:
    """Return `row` with the first k of `cues` deleted, for k from 0 to `len(cues)`."""
    words = tokenize_by_script(" ".join(row))
    variants = [row]
    for prefix_length, cue in enumerate(cues, start=1):
        variants.append(
            spans.delete_cues_from_row(row, cues[:prefix_length])
            if contains_phrase(words, cue)
            else variants[-1]
        )
    return variants


def select_best_prefix(row_gains: NDArray[np.int64], drifted_count: int) -> tuple[int, float]:
    """Select the prefix with the largest significant accuracy gain.

    Each of the first `drifted_count` cues gets a bonus of one row, because there is already
    independent evidence against it. Later cues are added only if they gain more than one row.

    Args:
        row_gains: Shape [cues + 1, rows]. At [k, row], 1 if deleting the first k cues fixes the
            row's prediction, -1 if the prediction regresses, and 0 otherwise.
        drifted_count: Number of leading cues whose drift is significant.

    Returns:
        The number of cues to delete, and the adjusted p-value of that prefix. If no prefix is
        significant, 0 and the smallest adjusted p-value.
    """
    p_values = _compute_adjusted_p_values(row_gains)
    prefix_lengths = np.arange(len(row_gains))
    scores = np.where(
        p_values <= FAMILY_WISE_ERROR_RATE,
        row_gains.sum(axis=1) + np.minimum(prefix_lengths, drifted_count),
        0,
    )
    min_length = min(int(scores.argmax()), drifted_count)
    best_length = int(((scores >= scores.max() - 1) & (prefix_lengths >= min_length)).argmax())
    return best_length, float(p_values[best_length] if best_length else p_values.min())


def _compute_adjusted_p_values(row_gains: NDArray[np.int64]) -> FloatArray:
    """Run a max-statistic permutation test (Westfall–Young) on each prefix of `row_gains`.

    Each resample flips the sign of a row's gains, for all prefixes together, with probability 0.5.
    """
    patterns, counts = np.unique(row_gains, axis=1, return_counts=True)
    standard_deviations = np.sqrt(np.maximum(abs(patterns) @ counts, 1))
    positive_counts = np.random.default_rng(0).binomial(counts, 0.5, (RESAMPLE_COUNT, len(counts)))
    max_statistics = ((2 * positive_counts - counts) @ patterns.T / standard_deviations).max(axis=1)
    return (max_statistics[:, None] >= patterns @ counts / standard_deviations).mean(axis=0)
