"""The step `features`: the bias model's feature matrix of a training split."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from cfdebias.bias_model.config import get_bias_model_config
from cfdebias.bias_model.model import extract_training_features
from cfdebias.core.storage import write_atomically
from cfdebias.core.tasks import load_task
from cfdebias.datasets.splits import read_prepared_split


def features(
    task_source: str, dataset_path: Path, feature_set: str, entities: str, output: Path
) -> None:
    """Extract the bias features of a training split.

    Args:
        task_source: A built-in task's name or a task file.
        dataset_path: The training split.
        feature_set: Name of the feature set.
        entities: The entity recognizer, `rule` or `spacy`.
        output: The `.npz` file to write: a CSR matrix, its column names, and the gold labels.
    """
    dataset = read_prepared_split(dataset_path)
    task = load_task(task_source).replace_text_count(len(dataset.fields))
    extractor, matrix = extract_training_features(
        dataset, task, get_bias_model_config(task, feature_set, entities)
    )
    arrays = {name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}
    arrays |= {"gold": dataset.encode_labels(task), "texts": task.texts}
    with write_atomically(output) as temporary_path:
        np.savez(temporary_path, columns=json.dumps(extractor.column_names), **arrays)


def load_sparse_matrix(arrays: Any) -> Any:
    """Build the CSR matrix from `arrays`, the loaded output of the step `features`."""
    from scipy.sparse import csr_array

    return csr_array((arrays["data"], arrays["indices"], arrays["indptr"]), arrays["shape"])
