"""Estimates of training time, extrapolated from a few timed steps on this machine."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from cfdebias.core.task_metadata import get_task_metadata
from cfdebias.models import losses
from cfdebias.models.batching import IndexArray
from cfdebias.models.classifier import PaperClassifier
from cfdebias.models.devices import Device
from cfdebias.models.fast import cuda_graphs
from cfdebias.models.loading import load_encoder
from cfdebias.models.random_init import TINY_BERT_CONFIG, build_random_encoder
from cfdebias.models.tokenization import TokenizedTexts
from cfdebias.models.training.compact_embeddings import CompactEmbeddings
from cfdebias.models.training.loop import TrainingConfig, build_step_runner
from cfdebias.models.training.step import TrainingExamples

DEMO_SEQUENCE_LENGTH = 20  # mean tokens per row of the demo's corpus
TIMED_SEQUENCE_LENGTH = 40
SCORING_TIME_FRACTION = 0.15  # time for validation and logits files, relative to training time
TIMING_SECONDS = 5


@dataclass(frozen=True)
class TrainingThroughput:
    """A measured training speed.

    Attributes:
        examples_per_second: Throughput on rows of `TIMED_SEQUENCE_LENGTH` tokens.
        path_name: Name of the implementation that was timed, for messages.
    """

    examples_per_second: float
    path_name: str = "fast path"

    def estimate_seconds(self, row_count: int, epochs: int, task: str) -> float:
        """Estimate the time that one run needs for training and scoring.

        Args:
            row_count: Number of training rows.
            epochs: Number of epochs.
            task: Task name, which determines the mean row length, or `generated` for demo data.
        """
        mean_length = (
            DEMO_SEQUENCE_LENGTH if task == "generated" else get_task_metadata(task).mean_tokens
        )
        length_ratio = mean_length / TIMED_SEQUENCE_LENGTH
        return (
            row_count
            * epochs
            * length_ratio
            / self.examples_per_second
            * (1 + SCORING_TIME_FRACTION)
        )


def measure_training_throughput(
    encoder_name: str | None,
    device: Device,
    batch_size: int = 32,
    *,
    fast_path: bool = True,
    small_vocabulary: bool = False,
) -> TrainingThroughput:
    """Time up to 12 training steps on random tokens.

    Args:
        encoder_name: Directory or Hub ID, or None for the demo's randomly initialized BERT-tiny.
        device: The device and precision to time.
        batch_size: Rows per step.
        fast_path: Whether the fast path may be used.
        small_vocabulary: Whether the planned run uses few distinct tokens, as the demo does.

    Returns:
        The throughput of the fastest step.
    """
    # 1,000 random rows use about as much of the vocabulary as a real task does.
    row_count = max(batch_size, 0 if small_vocabulary else 1000)
    return cuda_graphs.call_with_capture_fallback(
        _time_training_steps, encoder_name, device, batch_size, fast_path, row_count
    )


def generate_random_tokens(encoder: Any, lengths: IndexArray) -> TokenizedTexts:
    """Generate rows with the token counts in `lengths`, from the vocabulary of `encoder`."""
    token_ids = np.random.default_rng(0).integers(5, encoder.config.vocab_size, lengths.sum())
    return TokenizedTexts(token_ids.astype(np.int32), np.empty(0, np.int8), lengths)


def _time_training_steps(
    encoder_name: str | None,
    device: Device,
    batch_size: int,
    fast_path: bool,
    row_count: int,
) -> TrainingThroughput:
    encoder = (
        build_random_encoder(**TINY_BERT_CONFIG)
        if encoder_name is None
        else load_encoder(encoder_name)
    )
    model = PaperClassifier(encoder, ["a", "b"]).train()
    model.use_fast_path &= fast_path
    tokens = generate_random_tokens(encoder, np.full(row_count, TIMED_SEQUENCE_LENGTH))
    if model.use_fast_path:
        tokens = CompactEmbeddings(model, tokens).remap_tokens(tokens)
    examples = TrainingExamples(tokens, np.zeros(row_count, np.int64))
    step_runner = build_step_runner(
        model, examples, losses.cross_entropy, TrainingConfig(0), device
    )
    step_runner.load_epoch([np.arange(batch_size)])
    min_step_seconds = math.inf
    start_time = time.monotonic()
    for step in range(12):
        step_start_time = time.monotonic()
        step_runner.run_step(0, 0.0)
        step_runner.pop_total_loss()  # waits for the GPU
        min_step_seconds = min(min_step_seconds, time.monotonic() - step_start_time)
        is_warmed_up = step > (cuda_graphs.EAGER_STEPS_BEFORE_CAPTURE if device.is_cuda else 0)
        if is_warmed_up and time.monotonic() - start_time > TIMING_SECONDS:
            break
    return TrainingThroughput(batch_size / min_step_seconds, step_runner.path_name)


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that gives a value of at least 2, as in `3 hours`."""
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} seconds"
