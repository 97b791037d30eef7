"""Tests of deep feature reweighting."""

import copy
from dataclasses import replace
from math import log

import numpy as np
import torch

from cfdebias.models.devices import CPU
from cfdebias.models.inference import infer_logits
from cfdebias.models.loading import LoadedClassifier
from cfdebias.models.training import dfr
from cfdebias.models.training.run import BaselineContext
from tests.helpers.models import make_examples, make_model


def test_logistic_regression_matches_closed_form():
    """With x = ±1 in 10 rows, w minimizes |w| + 10 C log(1 + exp(−w)), so exp(w) = 10 C − 1."""
    features = np.array([[1.0], [-1.0]] * 5)
    labels = np.array([1, 0] * 5)
    half_weight = log(4) / 2
    actual = dfr._fit_logistic_regression(features, labels, 0.5)
    np.testing.assert_allclose(actual, [[-half_weight, 0], [half_weight, 0]], atol=1e-3)


def test_sample_balanced_indices_draws_distinct_rows_equally_from_groups():
    groups = np.repeat([0, 1, 2], [7, 2, 4])
    row_indices = dfr.sample_balanced_indices(groups, np.random.default_rng(0))
    assert groups[row_indices].tolist() == [0, 0, 1, 1, 2, 2]
    assert len(set(row_indices)) == 6


def test_refit_last_layer_changes_only_output_layer_and_returns_new_logits():
    model = make_model()
    examples = make_examples()
    initial_weights = copy.deepcopy(model.state_dict())
    validation = replace(examples, groups=examples.gold)
    baseline = BaselineContext(LoadedClassifier(model, None, 30), validation, CPU, seed=1)

    history, logits = dfr.refit_last_layer(baseline, c=1, fits=2)

    changed_names = {
        name
        for name, tensor in model.state_dict().items()
        if not torch.equal(tensor, initial_weights[name])
    }
    assert changed_names == {"head.output.weight", "head.output.bias"}
    np.testing.assert_allclose(infer_logits(model, examples.tokens, CPU), logits, atol=1e-3)
    assert history["validation_worst_group"][0] > 50
