"""The step `predict`: logits of an existing model or a finished run on one split."""

import logging
import time
from pathlib import Path

import numpy as np

from cfdebias.core.arrays import clipped_log, softmax
from cfdebias.core.cache import CachingScorer, PredictionCache
from cfdebias.core.tasks import load_task
from cfdebias.datasets.splits import read_prepared_split, read_split_metadata
from cfdebias.edits.ignore import InvariantScorer
from cfdebias.experiment.records import (
    locate_model_directory,
    locate_saved_weights,
    resolve_logits_path,
)
from cfdebias.io import build_logits_frame, check_model_classes, read_all_class_logits, write_csv
from cfdebias.models.devices import tune_process
from cfdebias.models.inference import ClassifierPredictor

logger = logging.getLogger(__name__)


def predict(
    model_record: Path,
    dataset_path: Path,
    output: Path,
    model_name: str | None = None,
    task_source: str | None = None,
    labels: tuple[str, ...] = (),
    ignore: tuple[str, ...] = (),
    original_logits: Path | None = None,
    precision: str = "auto",
) -> None:
    """Write a model's logits on one split.

    Args:
        model_record: A run's `training.json`, or the `fetch_model` output for `model_name`.
        dataset_path: The split.
        output: The CSV file to write.
        model_name: The existing model's name. None for a trained run.
        task_source: A built-in task's name or a task file. If set, a model whose classes do not
            match the task is rejected before it runs.
        labels: The model's class order, if its outputs are unnamed.
        ignore: Features to edit out of each row. Requires `task_source` and `original_logits`.
        original_logits: The same model's logits on the unedited rows, or its `training.json`.
        precision: `auto`, `fp32` or `bf16`.
    """
    dataset = read_prepared_split(dataset_path)
    model_directory = (
        locate_model_directory(model_record, model_name)
        if model_name
        else str(locate_saved_weights(model_record, f"Scoring {dataset.source}"))
    )
    tune_process()
    predictor = ClassifierPredictor(model_directory, precision=precision)
    # The output's name includes the key of the weights, so no job needs to hash them. The cache is
    # kept afterwards, because Snakemake deletes the output of a job that is stopped as it ends.
    cache_path = output.with_name(f".{output.name}.answers")
    scorer = CachingScorer(
        predictor, PredictionCache(cache_path, f"{output.name} {predictor.device.precision}")
    )
    logger.info("Predicting %d rows on %s.", len(dataset), predictor.device.format_description())
    task = load_task(task_source) if task_source else None
    if task:
        check_model_classes(
            scorer.classes, model_name or model_directory, dataset, task, labels or None
        )
    start_time = time.process_time()
    texts = dataset.get_texts()
    if task and original_logits:
        path = resolve_logits_path(original_logits, read_split_metadata(dataset_path)["split"])
        original_probs = softmax(read_all_class_logits(path, dataset, task))
        logits = clipped_log(
            InvariantScorer(scorer, ignore).predict_probabilities(texts, original_probs)
        )
    else:
        logits = scorer.logits(texts).astype(np.float32)
    logger.info("Prediction took %.1f seconds of CPU time.", time.process_time() - start_time)
    predictor.emit_warnings()
    write_csv(output, [build_logits_frame(dataset, logits, scorer.classes)])
