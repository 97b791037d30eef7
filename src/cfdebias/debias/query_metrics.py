"""Metrics of a query: task scores, the trade-off curve, and the average total indirect effect."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cfdebias.core.arrays import Probs, Scores, softmax
from cfdebias.core.metrics import compute_task_metric, is_prediction_correct
from cfdebias.cues.flagged_data import FlaggedDataset
from cfdebias.debias.accuracy_budget import compute_expected_score
from cfdebias.debias.effects import fuse
from cfdebias.debias.queries.base import Query

RowSubset = NDArray[np.intp] | NDArray[np.bool_] | slice
ALL_ROWS = slice(None)


class QueryMetrics(NamedTuple):
    """The metrics of a query on one subset of the rows.

    Attributes:
        group: The name of the subset.
        score: The task metric, in percent.
        accuracy: Accuracy, in percent.
        atie: The average total indirect effect on the bias class.
    """

    group: str
    score: float
    accuracy: float
    atie: float


def compute_preference(scores: Scores, bias_class_index: int) -> Scores:
    """Compute the preference B for the bias class in each row (Eq. 15).

    B is the softmax probability of `scores` at `bias_class_index`, divided by that of the
    highest-scoring other class.
    """
    max_other_scores = np.delete(scores, bias_class_index, axis=1).max(axis=1)
    return np.exp(scores[:, bias_class_index] - max_other_scores)


def compute_indirect_effects(main_probs: Probs, bias_probs: Probs, bias_class_index: int) -> Scores:
    """Compute each row's term of Eq. 16, whose mean is the ATIE.

    The counterfactual constant is 1 / number of classes, never a fitted c.

    Args:
        main_probs: Main model probabilities, of shape [rows, classes].
        bias_probs: Bias model probabilities, of the same shape.
        bias_class_index: The column of the bias class.
    """
    factual = compute_preference(fuse(bias_probs, main_probs), bias_class_index)
    counterfactual = compute_preference(fuse(bias_probs, 1 / main_probs.shape[1]), bias_class_index)
    return factual / counterfactual - 1


def iter_query_metrics(
    dataset: FlaggedDataset, query: Query | None, subsets: Mapping[str, RowSubset]
) -> Iterator[QueryMetrics]:
    """Score a query on subsets of a dataset.

    Args:
        dataset: Labeled rows.
        query: A fitted query, or None for the uncorrected model.
        subsets: Row selections, keyed by name.

    Yields:
        The metrics of each subset that is not empty.
    """
    task = dataset.task
    labels = dataset.gold
    assert labels is not None
    effects = probs = dataset.main
    if query is not None:
        effects = query.effects(dataset)
        probs = softmax(effects)
    predictions = effects.argmax(axis=1)
    correct_mask = is_prediction_correct(predictions, labels, task)
    indirect_effects = compute_indirect_effects(probs, dataset.bias, task.bias_class_index)
    for name, subset in subsets.items():
        if len(labels[subset]):
            yield QueryMetrics(
                group=name,
                score=compute_task_metric(predictions[subset], labels[subset], task),
                accuracy=float(100 * correct_mask[subset].mean()),
                atie=float(indirect_effects[subset].mean()),
            )


def compute_tradeoff_curve(dataset: FlaggedDataset, query: Query) -> list[float]:
    """Compute the task metric on `dataset` at each strength in `query.strength_grid`."""
    return [
        round(compute_expected_score(dataset, query.copy_with_strength(c).effects(dataset)), 4)
        for c in query.strength_grid
    ]
