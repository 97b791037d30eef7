"""Tests of saving the paper's classifier."""

import os

import numpy as np
import pytest

from cfdebias.models import losses
from cfdebias.models.devices import CPU
from cfdebias.models.inference import infer_logits
from cfdebias.models.loading import load_classifier
from cfdebias.models.training import loop
from tests.helpers.data import NLI_CLASSES, build_demo_tokenizer
from tests.helpers.models import TRAINING_CONFIG, make_examples, make_model


def test_save_writes_complete_weights_that_load_as_classifier(tmp_path):
    tokenizer = build_demo_tokenizer()
    model = make_model(vocab_size=len(tokenizer))
    examples = make_examples()
    loop.fit(model, examples, examples, losses.cross_entropy, TRAINING_CONFIG, CPU)

    model.save(tmp_path / "weights", tokenizer, 128)

    loaded_model = load_classifier(str(tmp_path / "weights")).classifier
    assert loaded_model.classes == NLI_CLASSES
    assert loaded_model.encoder.get_input_embeddings().num_embeddings == len(tokenizer)
    np.testing.assert_array_equal(
        infer_logits(loaded_model, examples.tokens, CPU), infer_logits(model, examples.tokens, CPU)
    )


@pytest.mark.parametrize(
    ("umask", "expected_mode"), [(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)]
)
def test_save_sets_file_permissions_from_umask(tmp_path, umask, expected_mode):
    previous_umask = os.umask(umask)
    try:
        make_model().save(tmp_path / "weights", build_demo_tokenizer(), 128)
    finally:
        umask_after_save = os.umask(previous_umask)
    file_modes = [path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.safetensors")]
    assert file_modes == [expected_mode, expected_mode]
    assert umask_after_save == umask
