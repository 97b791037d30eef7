"""The step `bias_model`: logistic regression on a feature matrix."""

import json
import logging
from pathlib import Path

import numpy as np

from cfdebias.bias_model.config import get_bias_model_config
from cfdebias.bias_model.features import FeatureExtractor
from cfdebias.bias_model.model import fit_logistic_regression
from cfdebias.core.tasks import load_task
from cfdebias.experiment.steps.features import load_sparse_matrix

logger = logging.getLogger(__name__)


def bias_model(
    task_source: str, matrix_path: Path, feature_set: str, entities: str, output: Path
) -> None:
    """Fit a bias model on the training split's features.

    Args:
        task_source: A built-in task's name or a task file.
        matrix_path: The output of the step `features`.
        feature_set: The feature set of that matrix.
        entities: The entity recognizer that was used, `rule` or `spacy`.
        output: The JSON file to write.
    """
    arrays = np.load(matrix_path)
    task = load_task(task_source).replace_text_count(int(arrays.get("texts", 2)))
    config = get_bias_model_config(task, feature_set, entities)
    extractor = FeatureExtractor.from_columns(config.features, json.loads(str(arrays["columns"])))
    model = fit_logistic_regression(
        extractor, load_sparse_matrix(arrays), arrays["gold"], task, config
    )
    logger.info("%s", model.metadata)
    model.save(output)
