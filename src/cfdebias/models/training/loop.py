"""The paper's training loop: learning rate schedule, batches, validation and checkpoints."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cfdebias.core.errors import InputError
from cfdebias.models import losses
from cfdebias.models.batching import IndexArray, build_training_batches
from cfdebias.models.checkpoints import CheckpointManager
from cfdebias.models.classifier import TrainableClassifier
from cfdebias.models.devices import Device
from cfdebias.models.fast.cuda_graphs import is_capture_enabled
from cfdebias.models.inference import Logits, infer_logits
from cfdebias.models.training import parity_check
from cfdebias.models.training.compact_embeddings import CompactEmbeddings
from cfdebias.models.training.step import StepMode, StepRunner, TrainingExamples

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 15


@dataclass(frozen=True)
class TrainingConfig:
    """The hyperparameters of a training run.

    Attributes:
        learning_rate: Peak learning rate.
        epochs: Number of epochs.
        batch_size: Rows per step.
        weight_decay: AdamW's weight decay.
        warmup: Fraction of the steps during which the learning rate increases.
        seed: Seed of the head's initialization, the batches and dropout.
    """

    learning_rate: float
    epochs: int = 3
    batch_size: int = 32
    weight_decay: float = 0.1
    warmup: float = 0.06
    seed: int = 1

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as training.json stores them and checkpoint keys hash them."""
        return {
            "learning_rate": self.learning_rate,
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "weight_decay": self.weight_decay,
            "warmup": self.warmup,
            "seed": self.seed,
        }


@dataclass(frozen=True)
class TrainingResult:
    """The result of `fit`.

    Attributes:
        accuracies: Validation accuracy after each epoch, in percent.
        worst_group_accuracies: The same for the worst group. Empty if there are no groups.
        validation_logits: Logits of the best epoch, or None if an old checkpoint lacked them.
        resumed_from_precision: Precision of the checkpoint that the run resumed from, if known.
        cuda_graph_count: Number of CUDA graphs that were captured.
    """

    accuracies: list[float]
    worst_group_accuracies: list[float]
    validation_logits: Logits | None
    resumed_from_precision: str | None
    cuda_graph_count: int

    @property
    def best_epoch(self) -> int:
        """The one-based number of the best epoch, by worst-group accuracy if there are groups."""
        return int(np.argmax(self.worst_group_accuracies or self.accuracies)) + 1


@dataclass
class EpochTracker:
    """The validation results of the finished epochs, which checkpoints include.

    Attributes:
        accuracies: Validation accuracy after each epoch, in percent.
        worst_group_accuracies: The same for the worst group. Empty if there are no groups.
        best_weights: The model's state dict after the best epoch, on the CPU.
        best_logits: The validation logits of the best epoch.
    """

    accuracies: list[float] = field(default_factory=list)
    worst_group_accuracies: list[float] = field(default_factory=list)
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)
    best_logits: torch.Tensor | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys that checkpoints use."""
        return {
            "accuracies": self.accuracies,
            "worst_groups": self.worst_group_accuracies,
            "best": self.best_weights,
            "best_logits": self.best_logits,
        }

    @classmethod
    def from_dict(cls, checkpoint: dict[str, Any]) -> "EpochTracker":
        """Read the fields of `checkpoint`. Early releases lack `worst_groups` and `best_logits`."""
        return cls(
            accuracies=checkpoint["accuracies"],
            worst_group_accuracies=checkpoint.get("worst_groups", []),
            best_weights=checkpoint["best"],
            best_logits=checkpoint.get("best_logits"),
        )

    def record_epoch(
        self, model: TrainableClassifier, logits: Logits, validation: TrainingExamples
    ) -> None:
        """Score `logits` on `validation`, and copy the weights of `model` if the epoch is best."""
        correct_mask = logits.argmax(axis=1) == validation.gold
        accuracy = float(100 * correct_mask.mean())
        self.accuracies.append(accuracy)
        summary = f"validation accuracy {accuracy:.2f}"
        if validation.groups is not None:
            worst_group_accuracy = compute_worst_group_accuracy(correct_mask, validation.groups)
            self.worst_group_accuracies.append(worst_group_accuracy)
            summary += f", worst group {worst_group_accuracy:.2f}"
        log.info("Epoch %d: %s.", len(self.accuracies), summary)
        *previous_scores, latest_score = self.worst_group_accuracies or self.accuracies
        if latest_score > max(previous_scores, default=-1):
            self.best_weights.clear()  # so that two copies are never in memory at once
            self.best_weights |= {
                name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()
            }
            self.best_logits = torch.from_numpy(logits)


def compute_worst_group_accuracy(correct_mask: NDArray[np.bool_], groups: IndexArray) -> float:
    """Compute the lowest mean of `correct_mask` among the non-empty `groups`, in percent."""
    group_sizes = np.bincount(groups)
    nonempty_mask = group_sizes > 0
    correct_counts = np.bincount(groups, correct_mask)
    return float(100 * (correct_counts[nonempty_mask] / group_sizes[nonempty_mask]).min())


def compute_learning_rate(step: int, total_steps: int, config: TrainingConfig) -> float:
    """Compute the learning rate at the zero-based `step` of `total_steps`.

    The slanted triangular schedule rises linearly from 1/32 of `config.learning_rate` to the full
    value during the warm-up, and then falls linearly back to 1/32.
    """
    warmup_steps = int(config.warmup * total_steps)
    if step < warmup_steps:
        fraction = step / warmup_steps
    else:
        fraction = 1 - (step - warmup_steps) / (total_steps - warmup_steps)
    return config.learning_rate * (1 + 31 * fraction) / 32


def build_epoch_batches(
    examples: TrainingExamples, config: TrainingConfig, epoch: int
) -> list[IndexArray]:
    """Build the batches of one epoch.

    Args:
        examples: The training rows. Without `sample_weights`, each row occurs once. With them, the
            same number of rows is sampled with replacement.
        config: Supplies the batch size and the seed.
        epoch: Zero-based epoch index.

    Returns:
        The row indices of each batch.
    """
    row_indices = np.arange(len(examples.gold))
    weights = examples.sample_weights
    if weights is not None:
        rng = np.random.default_rng([config.seed, epoch, 1])
        row_indices = rng.choice(row_indices, len(row_indices), p=weights / weights.sum())
    lengths = examples.tokens.lengths[row_indices]
    return [
        row_indices[batch]
        for batch in build_training_batches(lengths, config.batch_size, config.seed, epoch)
    ]


def is_graph_capturable(loss: losses.Loss) -> bool:
    """Return whether `loss` is built in, and so is safe to capture in a CUDA graph.

    A user's loss may copy values from the GPU to the host, which a graph cannot replay.
    """
    while isinstance(loss, partial):
        loss = loss.func
    return getattr(loss, "__module__", None) == losses.__name__


def build_step_runner(
    model: TrainableClassifier,
    examples: TrainingExamples,
    loss: losses.Loss,
    config: TrainingConfig,
    device: Device,
) -> StepRunner:
    """Build a step runner in the fastest mode that passes the parity check.

    Args:
        model: The model to train. It is moved to `device`.
        examples: The training rows.
        loss: The per-example loss.
        config: Supplies the weight decay.
        device: The device and precision to train in.

    Raises:
        GraphCaptureError: If a CUDA graph capture fails during the parity check.
    """
    model.to(device.torch_device)
    mode = StepMode()
    if device.is_cuda and model.use_fast_path:
        requested_mode = StepMode(cuda_graphs=is_capture_enabled() and is_graph_capturable(loss))
        mode = parity_check.select_step_mode(model, examples, loss, device, requested_mode)
    step_runner = StepRunner(
        model, examples, loss, device, weight_decay=config.weight_decay, mode=mode
    )
    log.info("Training on %s: %s.", device.format_description(), step_runner.path_name)
    return step_runner


def fit(
    model: TrainableClassifier,
    examples: TrainingExamples,
    validation: TrainingExamples,
    loss: losses.Loss,
    config: TrainingConfig,
    device: Device,
    checkpoints: CheckpointManager | None = None,
) -> TrainingResult:
    """Train a model, and leave it with the weights of its best epoch.

    Args:
        model: The model, which is modified in place.
        examples: The training rows.
        validation: The rows that select the best epoch: by worst-group accuracy if they have
            groups, and otherwise by accuracy.
        loss: The per-example loss.
        config: The hyperparameters.
        device: The device and precision to train in.
        checkpoints: Saves checkpoints and resumes from an existing one. None disables both.

    Returns:
        The validation results.

    Raises:
        InputError: If the loss becomes NaN or infinite.
        TrainingInterrupted: On SIGTERM, after a checkpoint has been saved.
    """
    compact_embeddings = None
    if model.use_fast_path:
        compact_embeddings = CompactEmbeddings(model, examples.tokens, validation.tokens)
        examples = replace(examples, tokens=compact_embeddings.remap_tokens(examples.tokens))
        validation = replace(validation, tokens=compact_embeddings.remap_tokens(validation.tokens))
    steps_per_epoch = math.ceil(len(examples.gold) / config.batch_size)
    total_steps = steps_per_epoch * config.epochs
    step_runner = build_step_runner(model, examples, loss, config, device)

    start_step = 0
    tracker = EpochTracker()
    resumed_from_precision = None
    if checkpoints and (checkpoint := checkpoints.load()):
        start_step = checkpoint["step"]
        resumed_from_precision = checkpoint.get("precision")
        tracker = EpochTracker.from_dict(checkpoint)
        model.load_state_dict(checkpoint.pop("model"))
        step_runner.load_state_dict(checkpoint.pop("stepper"))

    def get_state() -> dict[str, Any]:
        return {"precision": device.precision, **tracker.to_dict(), "model": model.state_dict()}

    def validate_model() -> None:
        tracker.record_epoch(model, infer_logits(model, validation.tokens, device), validation)

    run_steps(step_runner, examples, config, start_step, checkpoints, get_state, validate_model)
    model.load_state_dict(tracker.best_weights)
    result = TrainingResult(
        accuracies=tracker.accuracies,
        worst_group_accuracies=tracker.worst_group_accuracies,
        validation_logits=None if tracker.best_logits is None else tracker.best_logits.numpy(),
        resumed_from_precision=resumed_from_precision,
        cuda_graph_count=len(step_runner.graph_cache),
    )
    if compact_embeddings:
        decay_factor = math.prod(
            1 - compute_learning_rate(step, total_steps, config) * config.weight_decay
            for step in range(result.best_epoch * steps_per_epoch)
        )
        compact_embeddings.restore_embeddings(decay_factor)
    return result


def run_steps(
    step_runner: StepRunner,
    examples: TrainingExamples,
    config: TrainingConfig,
    start_step: int,
    checkpoints: CheckpointManager | None,
    get_state: Callable[[], dict[str, Any]],
    on_epoch_end: Callable[[], None] | None = None,
) -> None:
    """Run the remaining steps of a training run.

    Args:
        step_runner: Holds the model and the optimizer.
        examples: The training rows with which `step_runner` was built.
        config: The hyperparameters.
        start_step: Number of steps that are already finished.
        checkpoints: Saves checkpoints at intervals and on SIGTERM. None disables checkpoints.
        get_state: Returns the entries to save in a checkpoint, besides `"step"` and `"stepper"`,
            which is the state of `step_runner`.
        on_epoch_end: Called after the last step of each epoch, before any checkpoint is saved.

    Raises:
        InputError: If the loss becomes NaN or infinite.
        TrainingInterrupted: On SIGTERM, after a checkpoint has been saved.
    """
    steps_per_epoch = math.ceil(len(examples.gold) / config.batch_size)
    total_steps = steps_per_epoch * config.epochs
    if start_step:
        log.info("Resuming from step %d of %d.", start_step, total_steps)
    progress_logger = TrainingProgressLogger(step_runner, start_step, total_steps)
    torch.manual_seed(_derive_step_seed(config.seed, start_step))

    with checkpoints.defer_sigterm() if checkpoints else nullcontext():
        for step in range(start_step, total_steps):
            epoch, batch_index = divmod(step, steps_per_epoch)
            if batch_index == 0 or step == start_step:
                step_runner.load_epoch(build_epoch_batches(examples, config, epoch))
                step_runner.model.train()
            # On a CPU, dropout then depends only on the step, so a resumed run gets the same masks.
            torch.default_generator.manual_seed(_derive_step_seed(config.seed, step))
            step_runner.run_step(batch_index, compute_learning_rate(step, total_steps, config))

            finished_steps = step + 1
            is_epoch_end = batch_index == steps_per_epoch - 1
            is_save_due = checkpoints.is_save_due(finished_steps) if checkpoints else False
            progress_logger.log_step(finished_steps, force=is_epoch_end or is_save_due)
            if is_epoch_end and on_epoch_end:
                on_epoch_end()
            if checkpoints and is_save_due:
                checkpoints.save(
                    {"step": finished_steps, **get_state(), "stepper": step_runner.state_dict()}
                )


def _derive_step_seed(seed: int, step: int) -> int:
    return int(np.random.SeedSequence([seed, step]).generate_state(1)[0])


class TrainingProgressLogger:
    """Periodically logs the mean loss and the remaining time, and checks that the loss is finite.

    The first step includes allocation and warm-up, so the time estimate excludes it.

    Args:
        step_runner: Supplies the accumulated loss.
        start_step: Number of steps that were finished before this process started training.
        total_steps: Number of steps in the whole run.
    """

    def __init__(self, step_runner: StepRunner, start_step: int, total_steps: int) -> None:
        self.step_runner = step_runner
        self.start_step = self.last_logged_step = start_step
        self.total_steps = total_steps
        self.start_time = self.last_log_time = time.monotonic()

    def log_step(self, step: int, *, force: bool) -> None:
        """Log the progress after the first step, and then every `LOG_INTERVAL_SECONDS`.

        Args:
            step: Number of finished steps.
            force: Whether to log even if the interval has not elapsed.

        Raises:
            InputError: If the mean loss since the last log line is NaN or infinite.
        """
        now = time.monotonic()
        timed_step_count = step - self.start_step - 1
        if timed_step_count and not force and now - self.last_log_time < LOG_INTERVAL_SECONDS:
            return
        loss = self.step_runner.pop_total_loss() / (step - self.last_logged_step)
        if not math.isfinite(loss):
            raise InputError(
                f"The loss became {loss} by step {step:,}. Lower learning_rate. If you use a "
                "custom loss or custom bias probabilities, check them for zeros and infinities."
            )
        if timed_step_count:
            seconds_per_step = (now - self.start_time) / timed_step_count
            remaining_time = timedelta(seconds=round(seconds_per_step * (self.total_steps - step)))
            log.info(
                "Step %d of %d: loss %.4f, %s left.", step, self.total_steps, loss, remaining_time
            )
        else:
            self.start_time = now
            log.info("Step %d of %d: loss %.4f.", step, self.total_steps, loss)
        self.last_log_time = now
        self.last_logged_step = step
