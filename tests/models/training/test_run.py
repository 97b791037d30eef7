"""Tests of a complete training run: its output files, and resuming it."""

import os
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from cfdebias.core.storage import read_json, write_json
from cfdebias.models import classifier, losses
from cfdebias.models.checkpoints import TrainingInterrupted
from cfdebias.models.devices import CPU, Device
from cfdebias.models.inference import infer_logits
from cfdebias.models.loading import load_classifier
from cfdebias.models.training.loop import TrainingConfig
from cfdebias.models.training.run import CHECKPOINT_FILE, LogitsExport, TrainingRun, run_training
from tests.helpers.data import NLI_CLASSES, REPOSITORY_ROOT
from tests.helpers.models import NO_DROPOUT, make_examples, make_sigterm_loss, save_architecture

BF16_DEVICE = Device(CPU.torch_device, torch.bfloat16)
# The encoder of tests/stored/checkpoint-v1.safetensors.
STORED_ENCODER_CONFIG = {
    "hidden_size": 4,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 4,
    "max_position_embeddings": 32,
    **NO_DROPOUT,
}
TRAIN_EXAMPLES = make_examples(48)
VALIDATION_EXAMPLES = make_examples(20)


def make_run(directory, encoder_name, loss=losses.cross_entropy):
    config = TrainingConfig(1e-3, epochs=2, batch_size=16)
    return TrainingRun(directory, "key", str(encoder_name), NLI_CLASSES, config, loss)


def execute_run(run, device=CPU):
    """Execute `run`, and return its history and its exported training and validation logits."""
    examples_by_path = {
        run.directory / "train.npy": TRAIN_EXAMPLES,
        run.directory / "validation.npy": VALIDATION_EXAMPLES,
    }
    exports = [
        LogitsExport(path, examples.tokens, partial(np.save, path))
        for path, examples in examples_by_path.items()
    ]
    history = run_training(run, TRAIN_EXAMPLES, VALIDATION_EXAMPLES, device, exports)
    return history, [np.load(path) for path in examples_by_path]


def test_run_exports_logits_of_saved_weights_without_rescoring_validation(
    tmp_path, encoder_dir, monkeypatch
):
    scored_row_counts = []

    def record_inference(model, tokens, device):
        scored_row_counts.append(len(tokens))
        return infer_logits(model, tokens, device)

    monkeypatch.setattr("cfdebias.models.training.run.infer_logits", record_inference)

    history, split_logits = execute_run(make_run(tmp_path, encoder_dir))

    model = load_classifier(str(tmp_path / "weights")).classifier
    for logits, examples in zip(split_logits, (TRAIN_EXAMPLES, VALIDATION_EXAMPLES), strict=True):
        np.testing.assert_array_equal(logits, infer_logits(model, examples.tokens, CPU))
    assert scored_row_counts == [48]
    assert (history["precision"], history["train_rows"]) == ("fp32", 48)
    expected_files = ["history.json", "train.npy", "validation.npy", "weights"]
    assert sorted(os.listdir(tmp_path)) == expected_files


def test_bf16_run_resumes_exactly_after_sigterm(tmp_path, encoder_dir):
    signal_step = 2
    _, expected = execute_run(make_run(tmp_path / "reference", encoder_dir), BF16_DEVICE)
    run = make_run(tmp_path / "interrupted", encoder_dir)
    with pytest.raises(TrainingInterrupted):
        execute_run(replace(run, loss=make_sigterm_loss(signal_step)), BF16_DEVICE)

    history, actual = execute_run(run, BF16_DEVICE)

    assert (history["precision"], history["resumed_from_step"]) == ("bf16", signal_step)
    np.testing.assert_array_equal(np.concatenate(actual), np.concatenate(expected))


def test_bf16_run_resumes_exactly_after_crash(tmp_path, encoder_dir):
    remaining_steps = iter(range(4))

    def crash_on_fifth_step(batch):
        next(remaining_steps)
        return losses.cross_entropy(batch)

    _, expected = execute_run(make_run(tmp_path / "reference", encoder_dir), BF16_DEVICE)
    run = make_run(tmp_path / "interrupted", encoder_dir)
    with pytest.raises(StopIteration):
        execute_run(replace(run, loss=crash_on_fifth_step, checkpoint_minutes=0), BF16_DEVICE)

    history, actual = execute_run(run, BF16_DEVICE)

    assert history["resumed_from_step"] == 4
    np.testing.assert_array_equal(np.concatenate(actual), np.concatenate(expected))


def test_run_resumes_from_checkpoint_of_version_0_1(tmp_path, monkeypatch):
    """The training loop of version 0.1 saved this checkpoint after step 4 of 6."""
    monkeypatch.setattr(classifier, "HEAD_DROPOUT", 0.0)
    shutil.copy(
        REPOSITORY_ROOT / "tests/stored/checkpoint-v1.safetensors", tmp_path / CHECKPOINT_FILE
    )
    encoder_name = save_architecture(
        tmp_path / "encoder", "bert", transformers.AutoModel, **STORED_ENCODER_CONFIG
    )
    history, (_, validation_logits) = execute_run(make_run(tmp_path, encoder_name))
    assert history["resumed_from_step"] == 4
    np.testing.assert_allclose(validation_logits[0], [0.271238, 0.153854, 0.538475], atol=1e-5)


def test_run_resumed_in_other_precision_records_both(tmp_path, encoder_dir):
    with pytest.raises(TrainingInterrupted):
        execute_run(make_run(tmp_path, encoder_dir, make_sigterm_loss(2)))
    history, _ = execute_run(make_run(tmp_path, encoder_dir), BF16_DEVICE)
    assert (history["resumed_from_precision"], history["precision"]) == ("fp32", "bf16")


def test_finished_run_is_not_retrained_for_new_precision_or_missing_export(tmp_path, encoder_dir):
    run = make_run(tmp_path, encoder_dir)
    _, (expected_train_logits, _) = execute_run(run)
    legacy_history = read_json(tmp_path / "history.json")
    del legacy_history["precision"]  # version 0.1 did not write this key
    write_json(tmp_path / "history.json", {**legacy_history, "device": "CPU, 1 thread(s), float32"})
    untrainable_run = replace(run, loss=lambda _: pytest.fail("the run was retrained"))

    history, _ = execute_run(untrainable_run, BF16_DEVICE)
    assert history["precision"] == "fp32"

    (tmp_path / "train.npy").unlink()
    _, (actual_train_logits, _) = execute_run(untrainable_run)
    np.testing.assert_array_equal(actual_train_logits, expected_train_logits)
