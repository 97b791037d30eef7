"""Deep feature reweighting (Kirichenko et al., 2023): refit the last layer on balanced groups."""

import copy
from typing import Any

import numpy as np
import sklearn
import torch
from numpy.random import Generator
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import nn

from cfdebias.core.arrays import FloatArray
from cfdebias.core.errors import InputError
from cfdebias.models.batching import IndexArray
from cfdebias.models.inference import Logits, infer_logits
from cfdebias.models.training.loop import compute_worst_group_accuracy
from cfdebias.models.training.run import BaselineContext, TrainingHistory

# The inverse regularization strengths that the authors search.
C_VALUES = (1.0, 0.7, 0.3, 0.1, 0.07, 0.03, 0.01)
# The authors tune on one random split, which is too noisy for a small validation set.
TUNING_SPLIT_COUNT = 5
_SKLEARN_USES_PENALTY = tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 8)
L1_PENALTY_OPTIONS: dict[str, Any] = {"penalty": "l1"} if _SKLEARN_USES_PENALTY else {"l1_ratio": 1}


def refit_last_layer(
    baseline: BaselineContext, c: float | None = None, fits: int = 20
) -> tuple[TrainingHistory, Logits]:
    """Replace the output layer with the mean of several L1-regularized logistic regressions.

    Args:
        baseline: The trained model, which is modified in place, and validation rows with groups.
        c: Inverse regularization strength. If None, it is selected from `C_VALUES`.
        fits: Number of regressions. Each is fitted on a group-balanced sample of validation rows.

    Returns:
        The history entries of the run, and the new validation logits.

    Raises:
        InputError: If a class has no validation row, or a group has fewer than two.
    """
    model = baseline.loaded_classifier.classifier
    labels = baseline.validation.gold
    groups = np.asarray(baseline.validation.groups)
    class_count = len(model.classes)
    if np.bincount(groups).min() < 2 or len(set(labels.tolist())) < class_count:
        raise InputError(
            "DFR needs every class among the validation rows, and at least two rows in each group. "
            "Use more validation rows or fewer groups."
        )
    output_layer = [
        module
        for module in model.modules()
        if isinstance(module, nn.Linear) and module.out_features == class_count
    ][-1]
    layer_inputs = _compute_layer_inputs(output_layer, baseline)
    scaler = StandardScaler().fit(layer_inputs)
    features = scaler.transform(layer_inputs)

    rng = np.random.default_rng(baseline.seed)
    c = c or _select_best_c(features, labels, groups, rng)
    samples = (sample_balanced_indices(groups, rng) for _ in range(int(fits)))
    coefficients = np.mean(
        [_fit_logistic_regression(features[indices], labels[indices], c) for indices in samples],
        axis=0,
    )
    # Fold the standardization into the layer.
    weight = coefficients[:, :-1] / scaler.scale_
    bias = coefficients[:, -1] - weight @ scaler.mean_
    output_layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})

    logits = (layer_inputs @ weight.T + bias).astype(np.float32)
    correct_mask = logits.argmax(axis=1) == labels
    history = {
        "c": c,
        "validation_accuracy": [float(100 * correct_mask.mean())],
        "validation_worst_group": [compute_worst_group_accuracy(correct_mask, groups)],
    }
    return history, logits


def sample_balanced_indices(groups: IndexArray, rng: Generator) -> IndexArray:
    """Sample with `rng`, from each group in `groups`, as many row indices as the smallest has."""
    group_indices = _shuffle_group_indices(groups, rng)
    return np.concatenate([indices[: min(map(len, group_indices))] for indices in group_indices])


def _shuffle_group_indices(groups: IndexArray, rng: Generator) -> list[IndexArray]:
    return [rng.permutation(np.flatnonzero(groups == group)) for group in np.unique(groups)]


def _compute_layer_inputs(layer: nn.Linear, baseline: BaselineContext) -> FloatArray:
    """Compute the input of `layer` on the validation rows, with a hook that makes it the output."""
    model = copy.copy(baseline.loaded_classifier.classifier)
    model.classes = [""] * layer.in_features
    with layer.register_forward_hook(lambda _, inputs, __: inputs[0]):
        return infer_logits(model, baseline.validation.tokens, baseline.device).astype(np.float64)


def _select_best_c(
    features: FloatArray, labels: IndexArray, groups: IndexArray, rng: Generator
) -> float:
    """Fit on half of each group, and select C by the worst-group accuracy on the other half."""
    accuracy_sums = np.zeros(len(C_VALUES))
    for _ in range(TUNING_SPLIT_COUNT):
        group_indices = _shuffle_group_indices(groups, rng)
        train_indices, test_indices = (
            np.concatenate([indices[start::2] for indices in group_indices]) for start in (0, 1)
        )
        train_indices = train_indices[sample_balanced_indices(groups[train_indices], rng)]
        for index, c in enumerate(C_VALUES):
            coefficients = _fit_logistic_regression(
                features[train_indices], labels[train_indices], c
            )
            logits = features[test_indices] @ coefficients[:, :-1].T + coefficients[:, -1]
            accuracy_sums[index] += compute_worst_group_accuracy(
                logits.argmax(axis=1) == labels[test_indices], groups[test_indices]
            )
    return C_VALUES[int(accuracy_sums.argmax())]


def _fit_logistic_regression(features: FloatArray, labels: IndexArray, c: float) -> FloatArray:
    """Fit one-vs-rest coefficients of shape [classes, features + 1], with the intercept last."""

    def fit_one_vs_rest(class_index: int) -> FloatArray:
        model = LogisticRegression(C=c, solver="liblinear", random_state=0, **L1_PENALTY_OPTIONS)
        return np.append(model.fit(features, labels == class_index).coef_, model.intercept_)

    if labels.max() == 1:
        return np.outer([-0.5, 0.5], fit_one_vs_rest(1))
    return np.array([fit_one_vs_rest(class_index) for class_index in range(labels.max() + 1)])
