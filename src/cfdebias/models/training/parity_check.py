"""The check, before a GPU run, that the fast path trains like the transformers implementation."""

import copy
import logging

import numpy as np
from numpy.typing import NDArray
from torch import nn

from cfdebias.core.errors import summarize_error
from cfdebias.models.classifier import TrainableClassifier
from cfdebias.models.devices import Device
from cfdebias.models.fast.cuda_graphs import EAGER_STEPS_BEFORE_CAPTURE, GraphCaptureError
from cfdebias.models.losses import Loss
from cfdebias.models.training.step import StepMode, StepRunner, TrainingExamples

log = logging.getLogger(__name__)

CHECK_LEARNING_RATE = 2e-5
LOSS_RELATIVE_TOLERANCE = 0.03  # about ten times the error that half precision alone causes


def disable_dropout(model: nn.Module) -> None:
    """Set the rate of every dropout module in `model` to 0."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0


def _compute_trial_losses(
    model: TrainableClassifier,
    examples: TrainingExamples,
    loss: Loss,
    device: Device,
    *,
    use_fast_path: bool,
    mode: StepMode,
) -> NDArray[np.float64]:
    """Train a copy of `model` without dropout, and return the loss of each step.

    The steps alternate between two batches, so that later losses reflect the weight updates.
    """
    trial_model = copy.deepcopy(model).train()
    disable_dropout(trial_model)
    trial_model.use_fast_path = use_fast_path
    step_runner = StepRunner(trial_model, examples, loss, device, weight_decay=0.1, mode=mode)
    # A batch of equally long rows has no padding, so the second batch spans the shortest 90%.
    sorted_indices = np.argsort(examples.tokens.lengths, kind="stable")
    ranks = np.unique(np.linspace(0, 0.9 * (len(sorted_indices) - 1), 16).round().astype(int))
    step_runner.load_epoch([sorted_indices[:16], sorted_indices[ranks]])
    step_losses = []
    for batch_index in [0, 1] * (EAGER_STEPS_BEFORE_CAPTURE + 3):
        step_runner.run_step(batch_index, CHECK_LEARNING_RATE)
        step_losses.append(step_runner.pop_total_loss())
    return np.array(step_losses)


def select_step_mode(
    model: TrainableClassifier,
    examples: TrainingExamples,
    loss: Loss,
    device: Device,
    requested_mode: StepMode,
) -> StepMode:
    """Select the fastest step mode whose losses match those of the reference implementation.

    On a mismatch or an exception, CUDA graphs are disabled first, and then `model.use_fast_path`.

    Args:
        model: The model, already on `device`. Trial steps train copies of it.
        examples: The training rows.
        loss: The per-example loss.
        device: The device and precision to train in.
        requested_mode: The first mode to try.

    Returns:
        The first mode that passes, or the default mode if none does.

    Raises:
        GraphCaptureError: If a capture fails, because this process can no longer use the GPU.
    """
    expected = _compute_trial_losses(
        model, examples, loss, device, use_fast_path=False, mode=StepMode()
    )
    for mode in dict.fromkeys([requested_mode, StepMode()]):
        try:
            actual = _compute_trial_losses(
                model, examples, loss, device, use_fast_path=True, mode=mode
            )
            if np.allclose(actual, expected, rtol=LOSS_RELATIVE_TOLERANCE, atol=1e-3):
                return mode
            cause = f"its losses differ by up to {np.abs(actual - expected).max():.2g}"
        except GraphCaptureError:
            raise
        except Exception as error:  # any failure has a fallback: the reference just ran
            cause = summarize_error(error)
        log.warning(
            "The %s failed its check (%s). Using a slower path.", mode.format_description(), cause
        )
    model.use_fast_path = False
    return StepMode()
