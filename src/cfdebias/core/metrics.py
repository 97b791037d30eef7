"""Accuracy and macro-F1 in percent, as functions of a confusion matrix.

Throughout, `predicted` holds indices into `task.classes`, and `gold` indices into
`task.label_names`. The latter may end with the rest class, meaning any class but the bias class.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cfdebias.core.arrays import FloatArray, Probs
from cfdebias.core.tasks import Task

ClassIndices = NDArray[np.int64]
ConfusionMatrix = FloatArray  # indexed by [gold, predicted]


def accuracy(confusion: ConfusionMatrix) -> float:
    """Compute the accuracy of `confusion` in percent."""
    return float(100 * np.trace(confusion) / confusion.sum())


def macro_f1(confusion: ConfusionMatrix) -> float:
    """Compute the mean F1 in percent over the labeled or predicted classes of `confusion`."""
    class_counts = confusion.sum(axis=0) + confusion.sum(axis=1)
    present_mask = class_counts > 0
    return float(100 * np.mean(2 * np.diag(confusion)[present_mask] / class_counts[present_mask]))


def _compute_accuracy_gradient(confusion: ConfusionMatrix) -> ConfusionMatrix:
    return (100 * np.eye(len(confusion)) - accuracy(confusion)) / confusion.sum()


def _compute_macro_f1_gradient(confusion: ConfusionMatrix) -> ConfusionMatrix:
    class_counts = confusion.sum(axis=0) + confusion.sum(axis=1)
    reciprocals = np.divide(1, class_counts, where=class_counts > 0, out=np.zeros(len(confusion)))
    # By the quotient rule, every cell in a class's row or column lowers its F1 by this term.
    denominator_terms = 2 * np.diag(confusion) * reciprocals**2
    return (
        100
        * (np.diag(2 * reciprocals) - denominator_terms[:, None] - denominator_terms)
        / np.count_nonzero(reciprocals)
    )


# The derivative of each metric with respect to each cell of the confusion matrix.
METRIC_GRADIENTS = {"accuracy": _compute_accuracy_gradient, "macro_f1": _compute_macro_f1_gradient}
METRIC_FUNCTIONS = {"accuracy": accuracy, "macro_f1": macro_f1}


def merge_rest_class(predicted: ClassIndices, gold: ClassIndices, task: Task) -> ClassIndices:
    """Map predictions to the rest class where the labels only distinguish the bias class.

    Classes are merged after the argmax, and not by summing their probabilities.

    Returns:
        `predicted` unchanged if no label in `gold` is the rest class. Otherwise a copy in which,
        on rows labeled as the bias class or the rest class, every prediction other than the bias
        class is the rest class.
    """
    rest_index = len(task.classes)
    if not (gold == rest_index).any():
        return predicted
    binary_label_mask = np.isin(gold, (rest_index, task.bias_class_index))
    return np.where(binary_label_mask & (predicted != task.bias_class_index), rest_index, predicted)


def is_prediction_correct(
    predicted: ClassIndices, gold: ClassIndices, task: Task
) -> NDArray[np.bool_]:
    """Return a mask of the rows on which `predicted` matches `gold`.

    The rest class of `task` matches every prediction but the bias class. A row's result does not
    depend on the other rows, whereas that of `merge_rest_class` does.
    """
    return (predicted == gold) | (
        (gold == len(task.classes)) & (predicted != task.bias_class_index)
    )


def count_fixed_and_regressed(
    old_predicted: ClassIndices, new_predicted: ClassIndices, gold: ClassIndices, task: Task
) -> tuple[int, int]:
    """Count the rows correct only in `new_predicted`, and those correct only in `old_predicted`."""
    old_correct_mask = is_prediction_correct(old_predicted, gold, task)
    new_correct_mask = is_prediction_correct(new_predicted, gold, task)
    return (
        int((new_correct_mask > old_correct_mask).sum()),
        int((new_correct_mask < old_correct_mask).sum()),
    )


def compute_confusion_matrix(
    predicted: ClassIndices, gold: ClassIndices, task: Task, weights: Any = None
) -> ConfusionMatrix:
    """Count the rows for each combination of label and prediction.

    Args:
        predicted: Each row's predicted class, to which `merge_rest_class` is applied.
        gold: Each row's label.
        task: The task that defines the labels.
        weights: Each row's weight, or None for a weight of 1.

    Returns:
        A square matrix over `task.label_names`, indexed by [gold, predicted].
    """
    label_count = len(task.label_names)
    cell_indices = gold * label_count + merge_rest_class(predicted, gold, task)
    counts = np.bincount(cell_indices, weights, label_count**2)
    return counts.reshape(label_count, label_count).astype(np.float64)


def compute_task_metric(
    predicted: ClassIndices, gold: ClassIndices, task: Task, weights: Any = None
) -> float:
    """Compute `task.metric` of `predicted` against `gold` in percent, with optional `weights`."""
    return METRIC_FUNCTIONS[task.metric](compute_confusion_matrix(predicted, gold, task, weights))


def project_bias_probs(model_task: Task, bias_probs: Probs, task: Task) -> Probs:
    """Express the bias model's probabilities in the main model's classes.

    Args:
        model_task: `task`, or its binary form if the main model is binary.
        bias_probs: Probabilities of shape (rows, classes of `task`).
        task: The task of the bias model.

    Returns:
        `bias_probs` if both tasks have the same classes. Otherwise two columns: the probability
        of the bias class, and the sum over the other classes.
    """
    if model_task.classes == task.classes:
        return bias_probs
    other_class_probs = np.delete(bias_probs, task.bias_class_index, axis=1)
    return np.column_stack([bias_probs[:, task.bias_class_index], other_class_probs.sum(axis=1)])
