"""ATIE and the task metrics of a query, against hand calculations and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import f1_score

from cfdebias.core.metrics import compute_task_metric
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.cues.flagged_data import FlaggedDataset
from cfdebias.debias.query_metrics import compute_indirect_effects, iter_query_metrics
from tests.helpers.debiasing import BIAS_PROBS, MAIN_PROBS, MNLI, QQP


def test_compute_indirect_effects_matches_hand_calculation():
    # The best other class is neutral (0.1 + 0.3) in the factual case, and contradiction otherwise.
    factual = expit(1.3) / expit(0.4)
    counterfactual = expit(0.7 + 1 / 3) / expit(0.2 + 1 / 3)
    actual = compute_indirect_effects(MAIN_PROBS, BIAS_PROBS, 0)[0]
    assert actual == pytest.approx(factual / counterfactual - 1)


def test_iter_query_metrics_takes_argmax_before_merging_classes():
    """Merging first would predict non-entailment for the first row, with 0.6 against 0.4."""
    probs = np.array([[0.4, 0.3, 0.3], [0.3, 0.3, 0.4], [0.3, 0.4, 0.3], [0.4, 0.3, 0.3]])
    dataset = FlaggedDataset(MNLI, probs, probs, np.array([0, 3, 3, 3]))
    subsets = {str(index): np.array([index]) for index in range(4)}
    actual = [
        (metrics.score, metrics.accuracy) for metrics in iter_query_metrics(dataset, None, subsets)
    ]
    assert actual == [(100, 100)] * 3 + [(0, 0)]


def test_task_metric_counts_not_enough_info_as_error_on_binary_split():
    predictions = np.array([0, 1, 2, 1])
    labels = np.array([0, 0, 2, 2])
    assert compute_task_metric(predictions, labels, BUILT_IN_TASKS["fever"]) == 50


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1)), min_size=1))
def test_macro_f1_matches_scikit_learn(rows):
    labels, predictions = np.array(rows).T
    expected = 100 * f1_score(labels, predictions, average="macro")
    assert compute_task_metric(predictions, labels, QQP) == pytest.approx(expected)
