"""Tiny transformer models, token data and reference outputs for the tests of `cfdebias.models`."""

import copy
import itertools
import math
import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from cfdebias.models import losses
from cfdebias.models.classifier import PaperClassifier
from cfdebias.models.tokenization import TokenizedTexts
from cfdebias.models.training.loop import TrainingConfig
from cfdebias.models.training.step import StepMode, StepRunner, TrainingExamples
from tests.helpers.data import (
    NLI_CLASSES,
    TINY_MODEL_CONFIG,
    build_demo_tokenizer,
    generate_nli_rows,
)

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
GRAPH_MODE = StepMode(cuda_graphs=True)
TRAINING_CONFIG = TrainingConfig(2e-3, epochs=3, batch_size=16, seed=3)
TEXT_PAIRS = [(row["premise"], row["hypothesis"]) for row in generate_nli_rows(30)]
# DistilBERT's names for the fields of a BERT config.
DISTILBERT_FIELD_NAMES = {
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
}


def make_model(model_type="bert", **config_overrides):
    """Build a seeded tiny `PaperClassifier` whose biases are nonzero."""
    torch.manual_seed(0)
    config_fields = {**TINY_MODEL_CONFIG, "vocab_size": 60, **config_overrides}
    if model_type == "distilbert":
        config_fields = {
            DISTILBERT_FIELD_NAMES.get(name, name): value for name, value in config_fields.items()
        }
    config = transformers.AutoConfig.for_model(model_type, **config_fields)
    model = PaperClassifier(transformers.AutoModel.from_config(config), NLI_CLASSES)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    model.dropout.p = config_overrides.get("hidden_dropout_prob", 0.1)
    return model


def make_reference_model(model):
    """Copy `model` with the fast path disabled, so that the transformers implementation runs."""
    reference_model = copy.deepcopy(model)
    reference_model.use_fast_path = False
    return reference_model


def make_lora_model(base_directory, **lora_options):
    """Wrap the model in `base_directory` as a three-class classifier with random LoRA weights."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base_directory, num_labels=3
    )
    config = peft.LoraConfig(**{"task_type": "SEQ_CLS", "init_lora_weights": False, **lora_options})
    return peft.get_peft_model(model, config).eval()


def make_tokens(lengths, has_segments=True):
    """Generate random token sequences of `lengths`, with segment IDs if `has_segments`."""
    rng = np.random.default_rng(0)
    token_ids = rng.integers(5, 60, sum(lengths)).astype(np.int32)
    segment_ids = rng.integers(0, 2, sum(lengths) * has_segments).astype(np.int8)
    return TokenizedTexts(token_ids, segment_ids, np.array(lengths))


def make_examples(row_count=64):
    """Generate `row_count` random three-class training examples of 4 to 29 tokens."""
    rng = np.random.default_rng(1)
    tokens = make_tokens(rng.integers(4, 30, row_count))
    return TrainingExamples(tokens, rng.integers(0, 3, row_count))


def make_grouped_examples():
    """Generate 64 training examples in two groups. Every fourth example is in group 1."""
    return replace(make_examples(), groups=(np.arange(64) % 4 == 0).astype(np.int64))


def make_sigterm_loss(signal_step):
    """Build a cross-entropy loss that sends SIGTERM to this process on call `signal_step`."""
    call_numbers = itertools.count(1)

    def compute_loss(batch):
        if next(call_numbers) == signal_step:
            os.kill(os.getpid(), signal.SIGTERM)
        return losses.cross_entropy(batch)

    return compute_loss


def make_step_runner(model, examples, device, **runner_options):
    """Move `model` to `device`, and build a `StepRunner` with batches of up to 32 `examples`."""
    model.to(device.torch_device)
    step_runner = StepRunner(
        model, examples, losses.cross_entropy, device, weight_decay=0.1, **runner_options
    )
    row_count = len(examples.gold)
    step_runner.load_epoch(np.array_split(np.arange(row_count), math.ceil(row_count / 32)))
    return step_runner


def collect_step_losses(step_runner, step_count=6, learning_rate=1e-3):
    """Run `step_count` steps, cycling through the batches, and return the loss of each."""
    step_losses = []
    for step in range(step_count):
        step_runner.run_step(step % len(step_runner.batches), learning_rate)
        step_losses.append(step_runner.pop_total_loss())
    return step_losses


def run_steps(model, examples, device, step_count=6, learning_rate=1e-3, **runner_options):
    """Train `model` on `examples` for `step_count` steps, and return the loss of each."""
    step_runner = make_step_runner(model, examples, device, **runner_options)
    return collect_step_losses(step_runner, step_count, learning_rate)


def load_pretrained(directory):
    """Load the sequence classifier and the tokenizer in `directory` with transformers."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    return model, transformers.AutoTokenizer.from_pretrained(directory)


def compute_reference_logits(model_name, text_pairs):
    """Compute the logits of `text_pairs` with transformers alone, one unpadded row at a time."""
    model, tokenizer = load_pretrained(model_name)
    model.eval()
    encodings = [tokenizer([first], [second], return_tensors="pt") for first, second in text_pairs]
    with torch.no_grad():
        return torch.cat([model(**encoding).logits for encoding in encodings])


def save_architecture(directory, model_type, auto_class, **config_fields):
    """Save a seeded random model and the demo tokenizer, and return `directory` as a string."""
    torch.manual_seed(0)
    tokenizer = build_demo_tokenizer()
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), **config_fields
    )
    auto_class.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)
