"""The checks of `cfdebias check`, which test a machine without datasets or network access.

Each check returns one line to print, or raises `DiagnosticError`.
"""

import copy
import signal
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor

from cfdebias.core.errors import InputError
from cfdebias.models import losses, random_init, timing
from cfdebias.models.batching import DeviceTokens
from cfdebias.models.classifier import PaperClassifier
from cfdebias.models.devices import Device, disable_cudnn_attention
from cfdebias.models.fast import packed
from cfdebias.models.fast.cuda_graphs import call_with_capture_fallback
from cfdebias.models.inference import ClassifierPredictor, infer_logits
from cfdebias.models.loading import load_encoder
from cfdebias.models.tokenization import MAX_LENGTH, Texts, TokenizedTexts, tokenize_texts
from cfdebias.models.training.loop import TrainingConfig
from cfdebias.models.training.parity_check import disable_dropout
from cfdebias.models.training.run import WEIGHTS_DIRECTORY, TrainingRun, run_training
from cfdebias.models.training.step import TrainingExamples

# The training row count and the run count of each task of the experiment `paper`.
PAPER_WORKLOAD = {"mnli": (392_702, 30), "fever": (237_911, 20), "qqp": (394_287, 20)}
CLASSES = ["red", "green", "blue"]
FILLER_WORDS = [f"word{number}" for number in range(40)]
VOCABULARY = CLASSES + FILLER_WORDS
CHECK_TRAINING_CONFIG = TrainingConfig(1e-3, epochs=2)
TRAIN_ROW_COUNT = 1280
STOP_AT_STEP = 50
LIBRARY_VERSIONS = f"torch {torch.__version__}, transformers {transformers.__version__}"
MIN_ACCURACY_PERCENT = 90  # chance level is 33


class DiagnosticError(InputError):
    """A check failed, so real runs on this machine would fail or give wrong results."""


def run_diagnostics(
    device: Device, directory: Path, encoder_name: str | None
) -> Iterator[tuple[str, str]]:
    """Check training, prediction and the fast path, and then measure the throughput.

    Args:
        device: The device to test.
        directory: Temporary directory for the models that the checks create.
        encoder_name: Directory or Hub ID of the encoder for the parity check and the timings, or
            None for a randomly initialized BERT-base. Training is always checked on BERT-tiny.

    Yields:
        The name and the result line of each check, as soon as the check has finished.

    Raises:
        DiagnosticError: If a check fails.
    """
    transformers.logging.disable_progress_bar()
    tiny_encoder_directory = directory / "tiny"
    random_init.save_random_encoder(tiny_encoder_directory, VOCABULARY)
    run = TrainingRun(
        directory=directory / "run",
        key="check",
        encoder=str(tiny_encoder_directory),
        classes=CLASSES,
        config=CHECK_TRAINING_CONFIG,
        loss=losses.cross_entropy,
    )
    yield "training", check_training(run, device)
    yield (
        "prediction",
        call_with_capture_fallback(check_prediction, run.directory / WEIGHTS_DIRECTORY),
    )

    if encoder_name is None:
        encoder_name = str(directory / "base")
        random_init.build_random_encoder().save_pretrained(encoder_name)
    yield "stock model", call_with_capture_fallback(check_fast_path_parity, encoder_name, device)

    throughput = timing.measure_training_throughput(encoder_name, device)
    inference_rate = call_with_capture_fallback(measure_inference_throughput, encoder_name, device)
    yield (
        "speed",
        f"trains on {throughput.examples_per_second:,.1f} pairs a second ({throughput.path_name}) "
        f"and scores {inference_rate:,.1f}, at {timing.TIMED_SEQUENCE_LENGTH} tokens a pair",
    )

    run_seconds = []
    for task, (row_count, run_count) in PAPER_WORKLOAD.items():
        seconds = throughput.estimate_seconds(row_count, TrainingConfig.epochs, task)
        run_seconds += [seconds] * run_count
    yield (
        "paper",
        f"{len(run_seconds)} runs, about {timing.format_duration(sum(run_seconds))} one at "
        f"a time; the longest takes {timing.format_duration(max(run_seconds))}",
    )


def _generate_examples(row_count: int, seed: int) -> tuple[list[Texts], np.ndarray]:
    """Generate `row_count` labeled pairs of varying length. The second text contains the label."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, len(CLASSES), row_count)

    def generate_text(*extra_words: str) -> str:
        return " ".join(
            rng.permutation([*rng.choice(FILLER_WORDS, rng.integers(1, 9)), *extra_words])
        )

    return [(generate_text(), generate_text(CLASSES[label])) for label in labels], labels


def check_training(run: TrainingRun, device: Device) -> str:
    """Check that a run that is interrupted and resumed learns a trivial task.

    On a CPU, its weights must also equal those of an uninterrupted run.

    Args:
        run: A run whose encoder has the tokenizer of `VOCABULARY`.
        device: The device to train on.

    Returns:
        The result line.

    Raises:
        DiagnosticError: If the run does not resume, does not learn, or ends with other weights.
    """
    tokenizer = random_init.build_word_tokenizer(VOCABULARY)
    examples, validation = (
        TrainingExamples(tokenize_texts(tokenizer, texts, MAX_LENGTH), labels)
        for texts, labels in (_generate_examples(TRAIN_ROW_COUNT, 0), _generate_examples(200, 1))
    )
    execute_run = partial(run_training, examples=examples, validation=validation, device=device)
    try:
        execute_run(replace(run, stop_at_step=STOP_AT_STEP))
    except SystemExit as interruption:
        if interruption.code != 128 + signal.SIGTERM:
            raise
    history = execute_run(run)
    if history["resumed_from_step"] != STOP_AT_STEP:
        raise DiagnosticError(
            f"A run that was interrupted at step {STOP_AT_STEP} did not resume from that step."
        )
    accuracy = max(history["validation_accuracy"])
    _require_min_accuracy(accuracy, "Training")
    summary = (
        f"a small model, stopped at step {STOP_AT_STEP} and resumed, learned ({accuracy:.0f}%)"
    )
    if device.is_cuda:  # dropout and reductions on a GPU are not exactly reproducible
        return summary

    reference_directory = run.directory.with_name("uninterrupted")
    execute_run(replace(run, directory=reference_directory))
    head_file = Path(WEIGHTS_DIRECTORY, "head.safetensors")
    if (run.directory / head_file).read_bytes() != (reference_directory / head_file).read_bytes():
        raise DiagnosticError(
            "The final weights of a resumed run differ from those of an uninterrupted run."
        )
    return f"{summary}, and equals one that never stopped"


def _require_min_accuracy(accuracy: float, stage_name: str) -> None:
    if not accuracy >= MIN_ACCURACY_PERCENT:
        raise DiagnosticError(
            f"{stage_name} reached only {accuracy:.0f}% accuracy on a trivial task. Try "
            "--precision fp32, and then another build of torch."
        )


def check_prediction(weights_directory: Path) -> str:
    """Check the model in `weights_directory` on new examples, and return the result line."""
    texts, labels = _generate_examples(200, 2)
    logits = ClassifierPredictor(weights_directory).predict(texts)
    accuracy = 100 * (logits.argmax(axis=1) == labels).mean()
    _require_min_accuracy(accuracy, "The saved model")
    return f"its saved weights are right on {accuracy:.0f}% of new pairs"


def check_fast_path_parity(encoder_name: str, device: Device) -> str:
    """Compare the fast path's logits and gradients with those of transformers in fp32.

    The tolerance is 1e-3 plus three times the relative error that the precision of `device` causes
    in transformers itself.

    Args:
        encoder_name: Directory or Hub ID of the encoder.
        device: The device and precision to test.

    Returns:
        The result line.

    Raises:
        DiagnosticError: If a relative error exceeds the tolerance.
    """
    torch.manual_seed(0)
    model = PaperClassifier(load_encoder(encoder_name), CLASSES).to(device.torch_device)
    disable_dropout(model)
    if not model.use_fast_path:
        return "this encoder runs as the stock model"
    reference_model = copy.copy(model)
    reference_model.use_fast_path = False
    tokens = timing.generate_random_tokens(model.encoder, np.array([64, 33, 17, 5]))
    summaries = []
    for quantity, compute_values in (
        ("logits", _compute_logits),
        ("gradients", _compute_gradients),
    ):
        expected = compute_values(reference_model, tokens, Device(device.torch_device))
        tolerance = 1e-3
        if device.dtype != torch.float32:
            precision_error = compute_values(reference_model, tokens, device) - expected
            tolerance += 3 * float(precision_error.norm() / expected.norm())
        actual = compute_values(model, tokens, device)
        relative_error = float((actual - expected).norm() / expected.norm())
        if not relative_error <= tolerance:
            raise DiagnosticError(
                f"The fast path's {quantity} differ from the stock model's, with a relative error "
                f"of {relative_error:.2g}. Set fast_path: false, and report this as a bug."
            )
        summaries.append(f"{quantity} within {relative_error:.0e}")
    return f"{' and '.join(summaries)} of its own, on a batch of uneven rows"


def _compute_logits(model: PaperClassifier, tokens: TokenizedTexts, device: Device) -> Tensor:
    return torch.from_numpy(infer_logits(model, tokens, device))


@disable_cudnn_attention()
def _compute_gradients(model: PaperClassifier, tokens: TokenizedTexts, device: Device) -> Tensor:
    """Compute the flattened gradients of the first layer of `model` on one batch of `tokens`."""
    row_indices = torch.arange(len(tokens), device=device.torch_device)
    batch = DeviceTokens(tokens, model.pad_id, device.torch_device).build_batch(
        row_indices, int(tokens.lengths.max())
    )
    with device.autocast():
        logits = model.train()(batch)
    loss = torch.nn.functional.cross_entropy(logits.float(), row_indices % len(CLASSES))
    # These gradients pass through all other layers. Scaling the loss prevents fp16 underflow.
    parameters = [*packed.get_encoder_blocks(model.encoder)[0].parameters()]
    return torch.cat(
        [gradient.flatten() for gradient in torch.autograd.grad(256 * loss, parameters)]
    )


def measure_inference_throughput(encoder_name: str, device: Device) -> float:
    """Measure how many rows per second the encoder `encoder_name` scores on `device`."""
    model = PaperClassifier(load_encoder(encoder_name), CLASSES).to(device.torch_device)
    row_count = 8000 if device.is_cuda else 100
    lengths = np.full(row_count, timing.TIMED_SEQUENCE_LENGTH)
    tokens = timing.generate_random_tokens(model.encoder, lengths)
    infer_logits(model, tokens.select_rows(np.arange(row_count // 16)), device)  # warm-up
    start_time = time.monotonic()
    infer_logits(model, tokens, device)
    return row_count / (time.monotonic() - start_time)
