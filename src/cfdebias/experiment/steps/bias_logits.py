"""The step `bias_logits`: a bias model's predictions on one split."""

from pathlib import Path

import numpy as np

from cfdebias.bias_model.model import BiasModel
from cfdebias.datasets.splits import read_prepared_split
from cfdebias.experiment.steps.features import load_sparse_matrix
from cfdebias.io import build_logits_frame, write_csv


def bias_logits(
    model_path: Path, dataset_path: Path, output: Path, matrix_path: Path | None = None
) -> None:
    """Write a bias model's logits on one split.

    Args:
        model_path: The output of the step `bias_model`.
        dataset_path: The split.
        output: The CSV file to write.
        matrix_path: The split's feature matrix, if the step `features` has already extracted it.
    """
    model = BiasModel.load(model_path)
    dataset = read_prepared_split(dataset_path)
    if matrix_path:
        logits = load_sparse_matrix(np.load(matrix_path)) @ model.weights + model.intercept
    else:
        logits = model.compute_logits(dataset.pair_frame)
    write_csv(output, [build_logits_frame(dataset, logits, model.classes)])
