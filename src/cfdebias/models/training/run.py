"""A resumable training run in its own directory: train, save the weights, and export logits."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from cfdebias.core.plugins import load_loss
from cfdebias.core.scorer import TextRow
from cfdebias.core.storage import read_json, remove_path, write_json
from cfdebias.models.checkpoints import CheckpointManager, read_checkpoint_identity
from cfdebias.models.classifier import (
    Classifier,
    DefaultHeadClassifier,
    PaperClassifier,
    TrainableClassifier,
)
from cfdebias.models.devices import Device
from cfdebias.models.fast import cuda_graphs
from cfdebias.models.inference import Logits, check_inference_parity, infer_logits
from cfdebias.models.loading import (
    LoadedClassifier,
    load_classifier,
    load_encoder,
    load_with_default_head,
)
from cfdebias.models.losses import Loss
from cfdebias.models.methods import TrainingMethod
from cfdebias.models.tokenization import MAX_LENGTH, TokenizedTexts, load_max_length, load_tokenizer
from cfdebias.models.training import loop
from cfdebias.models.training.loop import TrainingConfig
from cfdebias.models.training.step import TrainingExamples

# The entries of a run's directory.
WEIGHTS_DIRECTORY = "weights"
HISTORY_FILE = "history.json"
CHECKPOINT_FILE = "checkpoint.safetensors"
WORK_DIRECTORY = "scratch"

TrainingHistory = dict[str, Any]  # the contents of `HISTORY_FILE`


@dataclass(frozen=True)
class BaselineContext:
    """The input of a method that modifies a trained baseline instead of training a new model.

    Attributes:
        loaded_classifier: The baseline, already on `device`.
        validation: The validation rows.
        device: The device and precision to use.
        seed: Seed of the run.
        texts: Texts of the training rows.
        work_directory: Directory for intermediate files, which is deleted when the run finishes.
    """

    loaded_classifier: LoadedClassifier
    validation: TrainingExamples
    device: Device
    seed: int
    texts: Sequence[TextRow] = ()
    work_directory: Path | None = None


# Modifies the baseline in place. Returns history entries, and the new validation logits or None.
Adjustment = Callable[[BaselineContext], tuple[TrainingHistory, Logits | None]]


@dataclass(frozen=True)
class TrainingRun:
    """The specification of one training run.

    Attributes:
        directory: Directory for the weights, the history and the checkpoint.
        key: Fingerprint of every input that determines the weights. A checkpoint with a different
            key is ignored.
        encoder: Directory or Hub ID of the pretrained encoder. With an `adjustment`, the directory
            of the baseline's weights.
        classes: Class names, in the order of the logits.
        config: The hyperparameters.
        loss: The per-example loss.
        max_length: Requested maximum tokens per row. The model's own limit may be lower.
        fast_path: Whether the fast path may be used.
        checkpoint_minutes: Time between checkpoints.
        keep_weights: Whether to keep the weights after the logits are exported.
        use_default_head: Use transformers' head instead of the paper's, so that transformers can
            load the saved model.
        stop_at_step: Step at which to simulate SIGTERM, or None.
        adjustment: If not None, modifies the baseline, and no model is trained with `loss`.
        texts: Texts of the training rows, for `adjustment`.
    """

    directory: Path
    key: str
    encoder: str
    classes: Sequence[str]
    config: TrainingConfig
    loss: Loss
    max_length: int = MAX_LENGTH
    fast_path: bool = True
    checkpoint_minutes: float = 10
    keep_weights: bool = True
    use_default_head: bool = False
    stop_at_step: int | None = None
    adjustment: Adjustment | None = None
    texts: Sequence[TextRow] = ()


@dataclass(frozen=True)
class LogitsExport:
    """A logits file to write after training.

    Attributes:
        path: The output file. The export is skipped if it exists.
        tokens: The rows to score.
        write: Writes its argument to `path` atomically. It may run in a subprocess, so it must be
            picklable: a module-level function or a partial of one.
    """

    path: Path
    tokens: TokenizedTexts
    write: Callable[[Logits], object]


def apply_method(
    method: TrainingMethod,
    run: TrainingRun,
    examples: TrainingExamples,
    baseline_weights: Path | None,
    params: dict[str, Any],
) -> tuple[TrainingRun, TrainingExamples]:
    """Set up the final run of a method, after its teacher or baseline has been trained.

    Args:
        method: The method, whose sampler and adjustment are loaded if it has them.
        run: The run that trains with the method's loss.
        examples: The training rows, with the teacher's logits if `method` uses them.
        baseline_weights: Directory of the baseline's weights, if `method` adjusts a baseline.
        params: Keyword arguments for the function at `method.params_target_path`. They are
            ignored here if that is the loss.

    Returns:
        `run` with the adjustment and its baseline, and `examples` with the sample weights.
    """
    if method.sampler_path:
        is_params_target = method.sampler_path == method.params_target_path
        sampler = load_loss(method.sampler_path, params if is_params_target else {})
        examples = replace(examples, sample_weights=sampler(examples))
    if method.adjustment_path and baseline_weights:
        adjustment = load_loss(method.adjustment_path, params)
        run = replace(run, encoder=str(baseline_weights), adjustment=adjustment)
    return run, examples


def run_training(
    run: TrainingRun,
    examples: TrainingExamples,
    validation: TrainingExamples,
    device: Device,
    exports: Sequence[LogitsExport] = (),
) -> TrainingHistory:
    """Train a model, save it, and export its logits.

    Each stage writes its output atomically, so a restarted run skips the finished stages.

    Args:
        run: The specification of the run.
        examples: The training rows.
        validation: The rows that select the best epoch.
        device: The device and precision to use.
        exports: The logits files to write.

    Returns:
        The run's history.

    Raises:
        InputError: If the encoder cannot be loaded, or the loss becomes NaN or infinite.
        SystemExit: On SIGTERM, after a checkpoint has been saved.
    """
    return cuda_graphs.call_with_capture_fallback(
        _run_pending_stages, run, examples, validation, device, exports
    )


def _run_pending_stages(
    run: TrainingRun,
    examples: TrainingExamples,
    validation: TrainingExamples,
    device: Device,
    exports: list[LogitsExport],
) -> TrainingHistory:
    weights_directory = run.directory / WEIGHTS_DIRECTORY
    history_path = run.directory / HISTORY_FILE
    for partial_path in list(run.directory.glob("**/.partial-*")):
        remove_path(partial_path)
    pending_exports = [export for export in exports if not export.path.exists()]
    needs_weights = pending_exports or (run.keep_weights and not exports)
    if not history_path.exists() or (needs_weights and not weights_directory.exists()):
        model, validation_logits = _fit_and_save_model(run, examples, validation, device)
    elif pending_exports:
        model = load_classifier(str(weights_directory)).classifier.to(device.torch_device)
        validation_logits = None
        model.use_fast_path &= read_json(history_path)["fast_path"]
        check_inference_parity(model, validation.tokens, device)
    for export in pending_exports:
        if validation_logits is not None and export.tokens.has_same_tokens(validation.tokens):
            export.write(validation_logits)
        else:
            export.write(infer_logits(model, export.tokens, device))
    remove_path(run.directory / CHECKPOINT_FILE)
    remove_path(run.directory / WORK_DIRECTORY)
    if not run.keep_weights:
        remove_path(weights_directory)
    return read_history(run.directory)


def read_history(run_directory: Path) -> TrainingHistory:
    """Read the history in `run_directory`.

    Version 0.1 wrote no `precision`, so it is derived from the last word of `device` if missing.
    """
    history = read_json(run_directory / HISTORY_FILE)
    dtype_name = history["device"].rpartition(" ")[2]
    precision_by_dtype = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
    return {"precision": precision_by_dtype.get(dtype_name), **history}


def _fit_and_save_model(
    run: TrainingRun, examples: TrainingExamples, validation: TrainingExamples, device: Device
) -> tuple[Classifier, Logits | None]:
    """Train or adjust the model of `run`, and return it with its validation logits, if known."""
    start_time = time.monotonic()
    start_cpu_time = time.process_time()
    torch.manual_seed(run.config.seed)
    model, tokenizer, max_length = _load_initial_model(run)
    model.to(device.torch_device)
    # A run that started without the fast path resumes without it, even if the fast path now
    # supports the model. `_train_with_checkpoints` defines the format of the identity.
    model.use_fast_path &= (
        run.fast_path
        and read_checkpoint_identity(run.directory / CHECKPOINT_FILE) != f"{run.key} False"
    )
    check_inference_parity(model, validation.tokens, device)
    if run.adjustment:
        baseline = BaselineContext(
            loaded_classifier=LoadedClassifier(model, tokenizer, max_length),
            validation=validation,
            device=device,
            seed=run.config.seed,
            texts=run.texts,
            work_directory=run.directory / WORK_DIRECTORY,
        )
        history, validation_logits = run.adjustment(baseline)
    else:
        history, validation_logits = _train_with_checkpoints(
            run, model, examples, validation, device
        )
    history |= {
        "seconds": round(time.monotonic() - start_time, 1),
        "cpu_seconds": round(time.process_time() - start_cpu_time, 1),
        "device": device.format_description(),
        "precision": device.precision,
        "fast_path": model.use_fast_path,
        "torch": torch.__version__,
    }
    write_json(run.directory / HISTORY_FILE, history)
    model.save(run.directory / WEIGHTS_DIRECTORY, tokenizer, max_length)
    return model, validation_logits


def _load_initial_model(run: TrainingRun) -> tuple[TrainableClassifier, Any, int]:
    """Load the initial model of `run`, its tokenizer, and the maximum tokens per row."""
    model: Any
    if run.adjustment:
        baseline = load_classifier(run.encoder)
        model = baseline.classifier
        if run.use_default_head:
            model = DefaultHeadClassifier(model.model, baseline.tokenizer)
        return model, baseline.tokenizer, baseline.max_length
    if run.use_default_head:
        model = load_with_default_head(run.encoder, list(run.classes))
    else:
        model = PaperClassifier(load_encoder(run.encoder), list(run.classes))
    tokenizer = load_tokenizer(run.encoder)
    return model, tokenizer, load_max_length(run.encoder, tokenizer, run.max_length)


def _train_with_checkpoints(
    run: TrainingRun,
    model: TrainableClassifier,
    examples: TrainingExamples,
    validation: TrainingExamples,
    device: Device,
) -> tuple[TrainingHistory, Logits | None]:
    checkpoints = CheckpointManager(
        run.directory / CHECKPOINT_FILE,
        # The fast path trains a smaller embedding table, so its checkpoints are incompatible.
        identity=f"{run.key} {model.use_fast_path}",
        interval_seconds=60 * run.checkpoint_minutes,
        stop_at_step=run.stop_at_step,
    )
    result = loop.fit(model, examples, validation, run.loss, run.config, device, checkpoints)
    history = {"train_rows": len(examples.gold), "validation_accuracy": result.accuracies}
    if result.worst_group_accuracies:
        history["validation_worst_group"] = result.worst_group_accuracies
    history |= {
        "kept_epoch": result.best_epoch,
        "resumed_from_step": checkpoints.resumed_from_step,
        "resumed_from_precision": result.resumed_from_precision,
        "cuda_graphs": result.cuda_graph_count,
    }
    return history, result.validation_logits
