"""Detection of a class that a model over-predicts or under-predicts regardless of the text.

A well-calibrated model also over-predicts frequent classes. A gap between a class's prediction
rate and its label rate is therefore a finding only if the score shift that closes the gap also
increases accuracy.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from cfdebias.auditing.association import FALSE_DISCOVERY_RATE, LabeledPredictions, Mask
from cfdebias.core.arrays import FloatArray, Scores

# Significance level of the test of the accuracy gain.
SIGNIFICANCE_LEVEL = 0.01
MIN_ACCURACY_GAIN = 0.01
# Minimum ratio between a class's prediction rate and its label rate, in either direction.
MIN_RATE_RATIO = 1.25
MIN_GAP_WITHOUT_SCORES = 0.15
# The penalties are fitted on at most this many scores (rows times classes).
MAX_SCORE_ELEMENTS = 1_000_000
ITERATION_COUNT = 20


def _compute_class_rates(
    predictions: LabeledPredictions,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each class's prediction rate, its label rate, and the standard error of their gap."""
    predicted_classes = predictions.predicted_classes[predictions.included_mask]
    gold_labels = predictions.gold_labels[predictions.included_mask]
    class_count = len(predictions.task.classes)
    # Two-class labels do not determine the label rates of a three-class model, so report no gap.
    if (gold_labels == class_count).any():
        gold_labels = predicted_classes
    correct_labels = gold_labels[predicted_classes == gold_labels]
    prediction_rates, label_rates, correct_rates = (
        np.bincount(class_indices, minlength=class_count) / len(gold_labels)
        for class_indices in (predicted_classes, gold_labels, correct_labels)
    )
    variances = (prediction_rates + label_rates - 2 * correct_rates) / len(gold_labels)
    return prediction_rates, label_rates, np.sqrt(variances)


def _find_biased_classes(
    prediction_rates: FloatArray, label_rates: FloatArray, standard_errors: FloatArray
) -> Mask:
    """Mark the classes whose two rates differ, by McNemar's test with Bonferroni's correction."""
    critical_z = stats.norm.isf(FALSE_DISCOVERY_RATE / 2 / len(prediction_rates))
    return abs(prediction_rates - label_rates) > standard_errors * critical_z


def compute_class_rate_gaps(predictions: LabeledPredictions) -> FloatArray:
    """Return each class's prediction rate minus its label rate in `predictions`, in points."""
    prediction_rates, label_rates, _ = _compute_class_rates(predictions)
    return 100 * (prediction_rates - label_rates)


def compute_balancing_penalties(scores: Scores, predictions: LabeledPredictions) -> FloatArray:
    """Fit the score shift that makes each biased class's prediction rate equal its label rate.

    Args:
        scores: Class scores of shape [rows, classes].
        predictions: Predicted classes and gold labels of the same rows.

    Returns:
        The amount to subtract from each class's score. It is 0 for a class with no significant gap.
    """
    _, label_rates, _ = class_rates = _compute_class_rates(predictions)
    row_indices = np.random.default_rng(0).permutation(np.flatnonzero(predictions.included_mask))
    scores = scores[row_indices[: MAX_SCORE_ELEMENTS // len(label_rates)]]
    penalties = np.zeros(len(label_rates))
    for _ in range(ITERATION_COUNT):
        shifted_scores = scores - penalties
        second_scores, top_scores = np.partition(shifted_scores, -2, axis=1)[:, -2:].T
        for k in np.flatnonzero(_find_biased_classes(*class_rates)):
            class_scores = shifted_scores[:, k]
            margins = class_scores - np.where(class_scores == top_scores, second_scores, top_scores)
            # Take half a step, because the penalties of the competing classes change as well.
            penalties[k] += np.quantile(margins, 1 - label_rates[k]) / 2
    return penalties.round(4)


def find_class_bias(
    scores: Scores | None, predictions: LabeledPredictions, cue_counts: NDArray[np.intp]
) -> dict[str, Any] | None:
    """Test whether the model over-predicts one class and under-predicts another on all rows.

    Args:
        scores: Log-probabilities of shape [rows, classes], or None for hard predictions.
        predictions: Predicted classes and gold labels of the same rows.
        cue_counts: For each row, the number of the audit's other findings that flag it.

    Returns:
        A record for `ModelAudit.shortcuts`, or None if there is no class bias. `favours` is the
        over-predicted class, `rate` its prediction rate and `rate_elsewhere` its label rate, in
        percent. `shuns` is the under-predicted class.
    """
    prediction_rates, label_rates, standard_errors = _compute_class_rates(predictions)
    biased_mask = _find_biased_classes(prediction_rates, label_rates, standard_errors)
    gaps = prediction_rates - label_rates
    overpredicted = int(gaps.argmax())
    underpredicted = int(gaps.argmin())
    min_rates, max_rates = np.sort([prediction_rates, label_rates], axis=0)
    if not (biased_mask & (max_rates >= MIN_RATE_RATIO * min_rates)).any():
        return None
    predicted_classes = predictions.predicted_classes
    gold_labels = predictions.gold_labels
    if scores is not None:
        penalties = compute_balancing_penalties(scores, predictions)
        balanced_classes = (scores - penalties).argmax(axis=1)
        row_gains = 1.0 * (balanced_classes == gold_labels) - (predicted_classes == gold_labels)
    elif (
        abs(gaps).max() >= MIN_GAP_WITHOUT_SCORES
        and label_rates[underpredicted] >= 0.75 * label_rates[overpredicted]
    ):
        # No shift can be tested without scores, so the gap must be one that class imbalance cannot
        # explain.
        row_gains = np.sign(gaps)[predicted_classes] - np.sign(gaps)[gold_labels]
    else:
        return None
    row_gains = row_gains[predictions.included_mask]
    cue_counts = cue_counts[predictions.included_mask]
    p_value = stats.norm.sf(row_gains.sum() / max(np.linalg.norm(row_gains), 1))
    gain = row_gains.mean()
    gain_without_cues = row_gains[cue_counts <= np.quantile(cue_counts, 0.25)].mean()
    # Reject a gain that is not significant, is small, or comes from the other findings' cues.
    if p_value > SIGNIFICANCE_LEVEL or gain < MIN_ACCURACY_GAIN or gain_without_cues < gain / 2:
        return None
    negative_mask = predictions.compute_negative_mask(overpredicted)
    return {
        "favours": predictions.task.classes[overpredicted],
        "shuns": predictions.task.classes[underpredicted],
        "rows": len(row_gains),
        "mistakes": int((negative_mask & (predicted_classes == overpredicted)).sum()),
        "rate": 100 * prediction_rates[overpredicted],
        "rate_elsewhere": 100 * label_rates[overpredicted],
        "low": 100 * (gaps[overpredicted] - 1.96 * standard_errors[overpredicted]),
        "high": 100 * (gaps[overpredicted] + 1.96 * standard_errors[overpredicted]),
        "q": p_value,
    }
