"""The bias model: a logistic regression on bias features, with its fitting and JSON format."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cfdebias.bias_model.config import BiasModelConfig, get_bias_model_config
from cfdebias.bias_model.features import FeatureExtractor, validate_feature_name
from cfdebias.core.arrays import FloatArray
from cfdebias.core.dataset import TextDataset
from cfdebias.core.errors import InputError
from cfdebias.core.metrics import ClassIndices
from cfdebias.core.storage import PathLike, read_versioned_json, write_versioned_json
from cfdebias.core.tasks import BUILT_IN_TASKS, Task

BUNDLED_MODEL_DIRECTORY = Path(__file__).parent / "shipped"
BIAS_MODEL_VERSION = 1


@dataclass(frozen=True)
class BiasModel:
    """A fitted linear classifier on bias features.

    Attributes:
        classes: The class names, in the order of the logit columns.
        extractor: Computes the feature matrix.
        weights: Coefficients of shape (feature columns, classes).
        intercept: Intercepts of shape (classes,).
        metadata: A description of the training data, the training accuracy, and the most
            influential features.
    """

    classes: tuple[str, ...]
    extractor: FeatureExtractor
    weights: FloatArray
    intercept: FloatArray
    metadata: Mapping[str, Any]

    def compute_logits(self, pair_frame: pd.DataFrame) -> FloatArray:
        """Return logits of shape (rows, classes) for the texts in `pair_frame`."""
        products = [
            chunk @ self.weights for chunk in self.extractor.iter_feature_chunks(pair_frame)
        ]
        return np.concatenate(products) + self.intercept

    def to_dict(self) -> dict[str, Any]:
        """Serialize the model to the JSON-compatible form that `from_dict` reads."""
        return {
            "about": dict(self.metadata),
            "classes": list(self.classes),
            "features": list(self.extractor.feature_names),
            "intercept": self.intercept.tolist(),
            "weights": dict(zip(self.extractor.column_names, self.weights.tolist(), strict=True)),
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "BiasModel":
        """Restore a model from `content`, which `to_dict` produced.

        Raises:
            InputError: If a feature name is unknown.
            ValueError: If the coefficients have the wrong shape or are not finite.
        """
        for name in content["features"]:
            validate_feature_name(name)
        extractor = FeatureExtractor.from_columns(content["features"], list(content["weights"]))
        classes = tuple(content["classes"])
        rows = [content["weights"][column] for column in extractor.column_names]
        weights = np.asarray_chkfinite(rows, np.float64).reshape(len(rows), len(classes))
        intercept = np.asarray_chkfinite(content["intercept"], np.float64).reshape(len(classes))
        return cls(classes, extractor, weights, intercept, metadata=content["about"])

    def save(self, path: PathLike) -> None:
        """Write the model to the JSON file `path`."""
        write_versioned_json(path, "bias model", BIAS_MODEL_VERSION, self.to_dict())

    @classmethod
    def load(cls, path: PathLike) -> "BiasModel":
        """Read the model that `save` wrote to `path`."""
        return cls.from_dict(read_versioned_json(path, "bias model", BIAS_MODEL_VERSION))


def load_bundled_bias_model(task: Task, feature_set: str) -> BiasModel:
    """Load the pretrained bias model that the package includes for `task` and `feature_set`.

    Raises:
        InputError: If `feature_set` is unknown, or the package has no such model.
    """
    # A feature set that is identical to as_released has no separate file.
    if get_bias_model_config(task, feature_set) == get_bias_model_config(task, "as_released"):
        feature_set = "as_released"
    path = BUNDLED_MODEL_DIRECTORY / f"{task.name}-{feature_set}.json"
    if task.name not in BUILT_IN_TASKS or not path.exists():
        raise InputError(
            f"No bias model is bundled for the task {task.name}. Pass its training data with "
            "--train (train= in Python), or under files: train in the task file. --shortcuts auto "
            "needs no bias model."
        )
    return BiasModel.load(path)


def encode_training_labels(dataset: TextDataset, task: Task) -> ClassIndices:
    """Return the index in `task.classes` of each label of the training `dataset`.

    Raises:
        InputError: If a class has no rows, or a row is labeled as the rest class.
    """
    gold = dataset.encode_labels(task)
    missing_classes = [name for index, name in enumerate(task.classes) if index not in gold]
    if missing_classes or (gold >= len(task.classes)).any():
        problem = f"no {missing_classes[0]!r}" if missing_classes else repr(task.rest_class)
        raise InputError(
            f"{dataset.source} has {problem} rows. Training data needs labels from exactly these "
            f"classes: {', '.join(task.classes)}."
        )
    return gold


def extract_training_features(
    dataset: TextDataset, task: Task, config: BiasModelConfig
) -> tuple[FeatureExtractor, Any]:
    """Select the n-grams on the training `dataset`, and compute the features that `config` lists.

    Returns:
        The fitted extractor, and a sparse CSR matrix of shape (rows, feature columns).

    Raises:
        InputError: If a feature is unknown or fails, or the labels do not match `task.classes`.
    """
    from scipy import sparse

    for name in config.features:
        validate_feature_name(name)
    labels = encode_training_labels(dataset, task).tolist()
    extractor = FeatureExtractor.fit(config.features, dataset.pair_frame, labels, config.top_ngrams)
    chunks = list(map(sparse.csr_array, extractor.iter_feature_chunks(dataset.pair_frame)))
    return extractor, sparse.vstack(chunks, format="csr")


def fit_logistic_regression(
    extractor: FeatureExtractor,
    matrix: Any,
    labels: ClassIndices,
    task: Task,
    config: BiasModelConfig,
) -> BiasModel:
    """Fit a bias model on precomputed features.

    Args:
        extractor: The extractor that computed `matrix`.
        matrix: Sparse features of shape (rows, feature columns).
        labels: Each row's index into `task.classes`.
        task: The task that names the classes.
        config: The regularization, class weighting and scaling settings.

    Returns:
        The model. Its weights apply to unscaled features, and are rounded to 6 decimals.
    """
    from sklearn.linear_model import LogisticRegression

    # Min-max scaling needs no shift: the intercept is not penalized, so it absorbs it exactly.
    ranges = np.ravel((matrix.max(axis=0) - matrix.min(axis=0)).toarray())
    scales = 1 / np.where(ranges > 0, ranges, 1) if config.scaled else np.ones_like(ranges)
    regression = LogisticRegression(
        C=config.inverse_penalty * (config.reference_rows or len(labels)) / len(labels),
        class_weight="balanced" if config.balanced else None,
        solver="newton-cg",
        tol=1e-7,
        max_iter=500,
    ).fit(matrix.multiply(scales).tocsr(), labels)
    weights = (regression.coef_ * scales).T
    intercept = regression.intercept_
    if len(task.classes) == 2:
        # scikit-learn fits one log-odds column, which is split evenly into two logits.
        weights = weights * [-0.5, 0.5]
        intercept = intercept * [-0.5, 0.5]
    weights = weights.round(6)
    intercept = intercept.round(6)
    correct_mask = (matrix @ weights + intercept).argmax(axis=1) == labels
    feature_sds = np.sqrt(np.maximum(matrix.power(2).mean(axis=0) - matrix.mean(axis=0) ** 2, 0))
    metadata = {
        "train_rows": len(labels),
        "train_accuracy": round(100 * float(correct_mask.mean()), 2),
        "strongest": _find_top_features(
            weights * feature_sds[:, None], extractor.column_names, task
        ),
    }
    return BiasModel(task.classes, extractor, weights, intercept, metadata)


def _find_top_features(
    standardized_weights: FloatArray, column_names: list[str], task: Task
) -> list[dict[str, Any]]:
    """Describe the five columns whose `standardized_weights` differ most between classes."""
    log_odds = np.ptp(standardized_weights, axis=1)
    return [
        {
            "feature": column_names[index],
            "favours": task.classes[int(standardized_weights[index].argmax())],
            "log_odds_per_sd": round(float(log_odds[index]), 3),
        }
        for index in np.argsort(-log_odds, kind="stable")[:5]
    ]


def fit_bias_model(dataset: TextDataset, task: Task, config: BiasModelConfig) -> BiasModel:
    """Extract the features of `config` from the training `dataset`, and fit a bias model."""
    extractor, matrix = extract_training_features(dataset, task, config)
    return fit_logistic_regression(extractor, matrix, dataset.encode_labels(task), task, config)
