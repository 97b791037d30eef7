"""The estimated drop in the task metric, and its standard error."""

import numpy as np
import pytest

from cfdebias.core.metrics import METRIC_FUNCTIONS, METRIC_GRADIENTS
from cfdebias.cues.flagged_data import FlaggedDataset
from cfdebias.debias.accuracy_budget import estimate_score_drop
from cfdebias.debias.effects import log_total_effect
from tests.helpers.debiasing import MNLI, generate_calibrated_dataset


def test_estimate_score_drop_matches_paired_standard_error():
    dataset = generate_calibrated_dataset(1)
    effects = log_total_effect(dataset.main, dataset.bias, 1)
    old_correct_mask = dataset.main.argmax(1) == dataset.gold
    new_correct_mask = effects.argmax(1) == dataset.gold
    row_losses = 100 * (1.0 * old_correct_mask - new_correct_mask)
    expected = (row_losses.mean(), row_losses.std() / 1500**0.5)
    assert estimate_score_drop(dataset, effects) == pytest.approx(expected, rel=1e-3)


def test_estimate_score_drop_needs_no_labels_for_calibrated_model():
    dataset = generate_calibrated_dataset(2, row_count=40_000)
    effects = log_total_effect(dataset.main, dataset.bias, 1.5)
    estimate, _ = estimate_score_drop(FlaggedDataset(MNLI, dataset.main, dataset.bias), effects)
    assert estimate == pytest.approx(estimate_score_drop(dataset, effects)[0], abs=0.5)
    assert estimate > 2


@pytest.mark.parametrize("metric", METRIC_FUNCTIONS)
def test_metric_gradient_matches_finite_differences(metric):
    compute_metric = METRIC_FUNCTIONS[metric]
    confusion = np.random.default_rng(0).integers(1, 40, (4, 4)) * 1.0
    shifted_values = [compute_metric(confusion + step.reshape(4, 4)) for step in 1e-5 * np.eye(16)]
    expected = (np.array(shifted_values) - compute_metric(confusion)) / 1e-5
    np.testing.assert_allclose(METRIC_GRADIENTS[metric](confusion).ravel(), expected, atol=1e-5)
