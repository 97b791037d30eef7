"""Estimates of how much a correction lowers the task metric on the validation split.

Without gold labels, the main model's probabilities serve as soft labels. An overconfident model
then overestimates the drop, so the estimate is conservative.
"""

import numpy as np

from cfdebias.core.arrays import Scores
from cfdebias.core.metrics import (
    METRIC_FUNCTIONS,
    METRIC_GRADIENTS,
    ClassIndices,
    ConfusionMatrix,
    compute_confusion_matrix,
    merge_rest_class,
)
from cfdebias.cues.flagged_data import FlaggedDataset

# The 95th percentile of the standard normal distribution.
Z_95_ONE_SIDED = 1.645


def compute_expected_score(dataset: FlaggedDataset, effects: Scores) -> float:
    """Compute the task metric, in percent, of predicting the argmax of `effects` on `dataset`."""
    return METRIC_FUNCTIONS[dataset.task.metric](_compute_confusion(dataset, effects)[0])


def estimate_score_drop(dataset: FlaggedDataset, effects: Scores) -> tuple[float, float]:
    """Estimate the drop in the task metric relative to the uncorrected model.

    Args:
        dataset: The rows, with or without gold labels. `dataset.main` is the baseline.
        effects: Corrected scores, of shape [rows, classes].

    Returns:
        The drop and its standard error, both in percentage points.
    """
    compute_metric = METRIC_FUNCTIONS[dataset.task.metric]
    compute_gradient = METRIC_GRADIENTS[dataset.task.metric]
    old_confusion, old_classes = _compute_confusion(dataset, dataset.main)
    new_confusion, new_classes = _compute_confusion(dataset, effects)
    # Delta method: a row's influence is the change in the drop if that row were added once more.
    old_gradient = compute_gradient(old_confusion)
    new_gradient = compute_gradient(new_confusion)
    labels = dataset.gold
    if labels is None:
        influences = (old_gradient[:, old_classes] - new_gradient[:, new_classes]).T
        weights = dataset.main
    else:
        influences = old_gradient[labels, old_classes] - new_gradient[labels, new_classes]
        weights = np.ones(len(labels))
    variance = (weights * (influences - np.average(influences, weights=weights)) ** 2).sum()
    return compute_metric(old_confusion) - compute_metric(new_confusion), float(np.sqrt(variance))


def is_within_budget(dataset: FlaggedDataset, effects: Scores, budget: float) -> bool:
    """Return whether `effects` costs at most `budget` points on `dataset`, with 95% confidence."""
    score_drop, standard_error = estimate_score_drop(dataset, effects)
    return score_drop + Z_95_ONE_SIDED * standard_error <= budget + 1e-9


def _compute_confusion(
    dataset: FlaggedDataset, effects: Scores
) -> tuple[ConfusionMatrix, ClassIndices]:
    """Return the confusion matrix of `effects` on `dataset`, and each row's column in it."""
    predictions = effects.argmax(axis=1)
    if dataset.gold is None:
        soft_counts = [
            np.bincount(predictions, class_probs, effects.shape[1])
            for class_probs in dataset.main.T
        ]
        return np.array(soft_counts), predictions
    return (
        compute_confusion_matrix(predictions, dataset.gold, dataset.task),
        merge_rest_class(predictions, dataset.gold, dataset.task),
    )
