"""Training of one model outside the workflow, saved in a directory that transformers can load."""

import hashlib
import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cfdebias.core import __version__
from cfdebias.core.storage import (
    compute_fingerprint,
    select_files,
    write_atomically,
    write_versioned_json,
)
from cfdebias.models import losses
from cfdebias.models.devices import Device
from cfdebias.models.inference import Logits
from cfdebias.models.methods import TrainingMethod
from cfdebias.models.training.run import (
    WEIGHTS_DIRECTORY,
    LogitsExport,
    TrainingHistory,
    TrainingRun,
    apply_method,
    run_training,
)
from cfdebias.models.training.step import TrainingExamples

log = logging.getLogger(__name__)

RECORD_FILE = "training.json"
RECORD_VERSION = 1


def compute_run_key(
    run: TrainingRun, examples: TrainingExamples, validation: TrainingExamples
) -> str:
    """Hash every input that determines the weights, so that only an identical command resumes.

    Args:
        run: The run, whose `encoder` must be a directory. The name, size and modification time of
            each file in it are hashed.
        examples: The training rows.
        validation: The validation rows.
    """
    data_digest = hashlib.sha256()
    for split in (examples, validation):
        for array in (
            *split.tokens.to_dict().values(),
            split.gold,
            split.bias_logits,
            split.teacher_logits,
        ):
            data_digest.update(b"|" if array is None else np.asarray(array).tobytes())
        for array in (split.groups, split.sample_weights):
            data_digest.update(b"" if array is None else array.tobytes())
    encoder_stats = [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns)
        for path in select_files(Path(run.encoder).iterdir())
    ]
    settings = run.config.to_dict(), list(run.classes), getattr(run.loss, "__name__", None)
    return compute_fingerprint(data_digest.hexdigest(), encoder_stats, settings)


def train_standalone(
    run: TrainingRun,
    examples: TrainingExamples,
    validation: TrainingExamples,
    device: Device,
    *,
    method: TrainingMethod,
    metadata: dict[str, Any],
) -> tuple[Path, TrainingHistory]:
    """Train a model with transformers' default head, after a baseline if the method needs one.

    Args:
        run: The specification of the run. Each model is trained in a subdirectory of
            `run.directory` that is named after its key, so an identical call resumes there.
        examples: The training rows.
        validation: The rows that select the best epoch.
        device: The device and precision to train in.
        method: The training method.
        metadata: Additional entries for `RECORD_FILE`.

    Returns:
        The directory that holds the finished model and its `RECORD_FILE`, and the run's history.
    """
    baseline_weights = None
    if method.uses_teacher or method.adjustment_path:
        log.info("Training the baseline with the same seed first.")
        baseline_examples = TrainingExamples(examples.tokens, examples.gold)
        baseline_validation = replace(validation, groups=None)
        baseline_config = replace(run.config, epochs=method.teacher_epochs or run.config.epochs)
        baseline_run = _assign_run_key(
            replace(run, loss=losses.cross_entropy, config=baseline_config),
            baseline_examples,
            baseline_validation,
        )
        if method.adjustment_path:
            run_training(baseline_run, baseline_examples, baseline_validation, device)
            baseline_weights = baseline_run.directory / WEIGHTS_DIRECTORY
        else:
            logits_path = baseline_run.directory / "train.npy"
            export = LogitsExport(logits_path, examples.tokens, partial(_save_logits, logits_path))
            teacher_run = replace(baseline_run, keep_weights=False)
            run_training(teacher_run, baseline_examples, baseline_validation, device, [export])
            examples = replace(examples, teacher_logits=np.load(logits_path))
        log.info("Training the final model.")
    run, examples = apply_method(method, run, examples, baseline_weights, params={})
    final_run = _assign_run_key(run, examples, validation)
    history = run_training(final_run, examples, validation, device)
    weights_directory = final_run.directory / WEIGHTS_DIRECTORY
    record = {"cfdebias": __version__, **metadata, **run.config.to_dict(), **history}
    record["files"] = sorted({*os.listdir(weights_directory), RECORD_FILE})
    write_versioned_json(weights_directory / RECORD_FILE, "training record", RECORD_VERSION, record)
    return weights_directory, history


def _assign_run_key(
    run: TrainingRun, examples: TrainingExamples, validation: TrainingExamples
) -> TrainingRun:
    """Copy `run` with its key, a subdirectory named after the key, and the default head."""
    key = compute_run_key(run, examples, validation)
    return replace(run, directory=run.directory / key, key=key, use_default_head=True)


def _save_logits(path: Path, logits: Logits) -> None:
    with write_atomically(path) as temporary_path:
        np.save(temporary_path, logits)
