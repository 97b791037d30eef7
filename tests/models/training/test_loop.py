"""Tests of the learning rate schedule, the training loop, and resuming from checkpoints."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from cfdebias import InputError
from cfdebias.models import losses
from cfdebias.models.batching import DeviceTokens, build_training_batches
from cfdebias.models.checkpoints import CheckpointManager, TrainingInterrupted
from cfdebias.models.devices import CPU
from cfdebias.models.inference import infer_logits
from cfdebias.models.training import loop
from cfdebias.models.training.loop import TrainingConfig, compute_learning_rate
from cfdebias.models.training.sample_weights import compute_group_balanced_weights
from cfdebias.models.training.step import TrainingExamples
from tests.helpers.models import (
    NO_DROPOUT,
    TRAINING_CONFIG,
    make_examples,
    make_grouped_examples,
    make_model,
    make_reference_model,
    make_sigterm_loss,
)


def fit_model(model, loss=losses.cross_entropy, config=TRAINING_CONFIG, checkpoints=None):
    examples = make_examples()
    return loop.fit(model, examples, examples, loss, config, CPU, checkpoints)


def train_weights(**fit_options):
    model = make_model()
    fit_model(model, **fit_options)
    return model.state_dict()


@pytest.mark.parametrize(
    ("step", "expected_fraction"), [(0, 1 / 32), (30, 16.5 / 32), (60, 1), (530, 16.5 / 32)]
)
def test_compute_learning_rate_matches_manual_calculation(step, expected_fraction):
    actual = compute_learning_rate(step, 1000, TrainingConfig(5e-5))
    assert actual == pytest.approx(5e-5 * expected_fraction)


def test_is_graph_capturable_accepts_only_built_in_losses():
    assert loop.is_graph_capturable(partial(losses.debiased_focal_loss, gamma=1))
    assert not loop.is_graph_capturable(partial(lambda batch: losses.cross_entropy(batch)))


def test_fit_matches_standard_adamw_loop_on_reference_model():
    """The unused word embeddings must also have decayed exactly as they do under AdamW."""
    model = make_model(**NO_DROPOUT, vocab_size=90, initializer_range=0.05)
    reference_model = make_reference_model(model)
    examples = make_examples()

    accuracies = fit_model(model).accuracies

    optimizer = torch.optim.AdamW(
        reference_model.parameters(), betas=(0.9, 0.999), eps=1e-8, weight_decay=0.1
    )
    device_tokens = DeviceTokens(examples.tokens, 0, CPU.torch_device)
    step = 0
    for epoch in range(int(np.argmax(accuracies)) + 1):
        batches = build_training_batches(examples.tokens.lengths, 16, TRAINING_CONFIG.seed, epoch)
        for row_indices in batches:
            optimizer.param_groups[0]["lr"] = compute_learning_rate(step, 12, TRAINING_CONFIG)
            optimizer.zero_grad()
            logits = reference_model(device_tokens.build_batch(torch.tensor(row_indices), 30))
            labels = torch.tensor(examples.gold[row_indices])
            torch.nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            step += 1
    np.testing.assert_allclose(
        infer_logits(model, examples.tokens, CPU),
        infer_logits(reference_model, examples.tokens, CPU),
        atol=1e-4,
    )
    torch.testing.assert_close(
        model.encoder.get_input_embeddings().weight[60:],
        reference_model.encoder.get_input_embeddings().weight[60:],
        rtol=1e-5,
        atol=0,
    )


def test_fit_restores_weights_of_best_epoch():
    model = make_model(initializer_range=0.05)
    examples = make_examples()
    # With shifted labels, the validation accuracy falls as the model fits the training labels.
    validation = TrainingExamples(examples.tokens, (examples.gold + 1) % 3)
    config = TrainingConfig(5e-3, epochs=12, batch_size=16)

    accuracies = loop.fit(model, examples, validation, losses.cross_entropy, config, CPU).accuracies

    predictions = infer_logits(model, examples.tokens, CPU).argmax(axis=1)
    assert 100 * (predictions == validation.gold).mean() == max(accuracies) > accuracies[-1]


def test_epoch_tracker_selects_by_worst_group_if_validation_has_groups():
    labels = np.array([0, 0, 0, 0, 1, 1])
    epoch_logits = np.eye(2, dtype=np.float32)[[[0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 1, 0]]]
    for groups, expected_epoch in [(None, 0), (labels, 1)]:
        tracker = loop.EpochTracker()
        model = make_model()
        for logits in epoch_logits:
            tracker.record_epoch(model, logits, TrainingExamples(None, labels, groups=groups))
        np.testing.assert_array_equal(tracker.best_logits, epoch_logits[expected_epoch])
    assert tracker.worst_group_accuracies == [0, 50]


@pytest.mark.parametrize("signal_step", [1, 4, 6, 12])
def test_fit_resumes_exactly_after_sigterm(tmp_path, signal_step):
    path = tmp_path / "checkpoint"
    with pytest.raises(TrainingInterrupted):
        train_weights(
            loss=make_sigterm_loss(signal_step), checkpoints=CheckpointManager(path, "key")
        )
    checkpoints = CheckpointManager(path, "key")
    actual = train_weights(checkpoints=checkpoints)
    torch.testing.assert_close(actual, train_weights(), rtol=0, atol=0)
    assert checkpoints.resumed_from_step == signal_step


def test_fit_resumes_group_dro_exactly(tmp_path):
    examples = make_grouped_examples()
    examples = replace(examples, sample_weights=compute_group_balanced_weights(examples))

    def fit_group_dro(checkpoints=None):
        model = make_model()
        loss = losses.GroupDRO(step_size=1)
        result = loop.fit(model, examples, examples, loss, TRAINING_CONFIG, CPU, checkpoints)
        return model.state_dict(), torch.tensor(result.worst_group_accuracies)

    path = tmp_path / "checkpoint"
    with pytest.raises(TrainingInterrupted):
        fit_group_dro(CheckpointManager(path, "key", stop_at_step=6))
    actual = fit_group_dro(CheckpointManager(path, "key"))
    torch.testing.assert_close(actual, fit_group_dro(), rtol=0, atol=0)


def test_checkpoint_is_ignored_if_corrupt_or_identity_differs(tmp_path):
    path = tmp_path / "checkpoint"
    train_weights(checkpoints=CheckpointManager(path, "old", interval_seconds=0))
    assert CheckpointManager(path, "old").load()["step"] == 12
    assert CheckpointManager(path, "new").load() is None
    path.write_bytes(path.read_bytes()[:-9])
    assert CheckpointManager(path, "old").load() is None


def test_fit_weights_depend_on_seed():
    reseeded_weights = train_weights(config=replace(TRAINING_CONFIG, seed=4))
    assert not torch.equal(
        reseeded_weights["head.output.weight"], train_weights()["head.output.weight"]
    )


def test_fit_raises_on_nan_loss_and_names_setting():
    with pytest.raises(InputError, match=r"loss became nan by step 1\. Lower learning_rate"):
        fit_model(make_model(), lambda batch: losses.cross_entropy(batch) * torch.nan)
