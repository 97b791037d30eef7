"""Tests of `ClassifierPredictor` against transformers, and of the inference parity check."""

import json
import os

import numpy as np
import pytest
import torch
import transformers

from cfdebias import Debiaser, InputError, InputWarning
from cfdebias.cli import main
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.io import read_dataset
from cfdebias.models import hub, inference
from cfdebias.models.devices import CPU
from cfdebias.models.fast.attention import TokenLayout
from cfdebias.models.fast.inference import InferenceLayer
from cfdebias.models.inference import ClassifierPredictor, check_inference_parity
from tests.helpers.data import NLI_CLASSES, TINY_MODEL_CONFIG, save_classifier, write_jsonl
from tests.helpers.models import (
    TEXT_PAIRS,
    compute_reference_logits,
    load_pretrained,
    make_model,
    make_tokens,
    save_architecture,
)

CONFIG_FIELDS_BY_MODEL_TYPE = {
    "bert": TINY_MODEL_CONFIG,
    "roberta": {**TINY_MODEL_CONFIG, "type_vocab_size": 1, "pad_token_id": 0},
    "distilbert": TINY_MODEL_CONFIG,
    "bart": {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "init_std": 0.3,
        "encoder_ffn_dim": 16,
        "decoder_ffn_dim": 16,
        "pad_token_id": 0,
        "eos_token_id": 3,
    },
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2},
}
LARGE_MODEL_MARK = pytest.mark.skipif(
    not os.environ.get("CFDEBIAS_TEST_LARGE"), reason="1.5 GB each: set CFDEBIAS_TEST_LARGE=1"
)


def save_nli_classifier(directory, model_type):
    """Save a tiny NLI classifier. Only BERT's tokenizer returns token type IDs."""
    model_name = save_architecture(
        directory,
        model_type,
        transformers.AutoModelForSequenceClassification,
        **CONFIG_FIELDS_BY_MODEL_TYPE[model_type],
        id2label=dict(enumerate(NLI_CLASSES)),
    )
    if model_type != "bert":
        config_path = directory / "tokenizer_config.json"
        tokenizer_config = json.loads(config_path.read_text())
        tokenizer_config["model_input_names"] = ["input_ids", "attention_mask"]
        config_path.write_text(json.dumps(tokenizer_config))
    return model_name


@pytest.mark.parametrize("model_type", sorted(CONFIG_FIELDS_BY_MODEL_TYPE))
def test_predictor_logits_match_transformers(tmp_path, model_type):
    model_name = save_nli_classifier(tmp_path, model_type)
    predictor = ClassifierPredictor(model_name)
    text_pairs = [*TEXT_PAIRS, TEXT_PAIRS[0], ("", "")]
    expected = compute_reference_logits(model_name, text_pairs)
    np.testing.assert_allclose(predictor.predict(text_pairs), expected, atol=1e-4)
    assert predictor.model.use_fast_path == (model_type in ("bert", "roberta", "distilbert"))


def test_predictor_supports_single_text_rows_and_single_output(tmp_path):
    model, tokenizer = load_pretrained(save_classifier(tmp_path, ["score"]))
    texts = [premise for premise, _ in TEXT_PAIRS]
    expected = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.detach()
    predictor = ClassifierPredictor(tmp_path)
    np.testing.assert_allclose(predictor.predict([(text,) for text in texts]), expected, atol=1e-4)
    assert predictor.predict([]).shape == (0, 1)


def test_predictor_encodes_special_token_in_text_as_ordinary_text(tmp_path):
    # In this BART, [SEP] has the role of </s>.
    predictor = ClassifierPredictor(save_nli_classifier(tmp_path, "bart"))
    logits = predictor.predict(
        [("the [SEP] baker", "the pilot"), ("the [ sep ] baker", "the pilot")]
    )
    np.testing.assert_allclose(logits[0], logits[1], atol=1e-6)


def test_predictor_truncates_and_counts_rows_over_max_length(nli_dir):
    pair_at_limit = ("baker " * 508, "pilot")
    pair_over_limit = ("baker " * 509, "pilot")
    debiaser = Debiaser("mnli", model=nli_dir, query="log_te", sharpness=0)
    with pytest.warns(InputWarning, match="Truncated 1 over-long"):
        debiaser.fit([pair_at_limit, pair_over_limit, TEXT_PAIRS[0]])


@pytest.mark.parametrize("model_type", ["convbert", "fnet"])
@pytest.mark.parametrize("is_listed", [True, False])
def test_predictor_disables_padding_if_padding_changes_logits(tmp_path, model_type, is_listed):
    model_name = save_architecture(
        tmp_path,
        model_type,
        transformers.AutoModelForSequenceClassification,
        **TINY_MODEL_CONFIG,
        embedding_size=32,
        pad_token_id=0,
    )
    predictor = ClassifierPredictor(model_name)
    # The parity check must detect such a model even if `Classifier` does not list its type.
    predictor.model.can_pad |= not is_listed
    expected = compute_reference_logits(model_name, TEXT_PAIRS)
    np.testing.assert_allclose(predictor.predict(TEXT_PAIRS), expected, atol=1e-4)


def test_predict_command_resumes_and_removes_its_cache(
    tmp_path, nli_dir, resume_directory, monkeypatch
):
    monkeypatch.setattr(inference.TextModel, "chunk_size", 10)
    monkeypatch.setattr(inference, "check_inference_parity", lambda *_: None)
    rows = [{"premise": f"the baker {index}", "hypothesis": "the pilot"} for index in range(50)]
    rows_path = write_jsonl(tmp_path / "rows.jsonl", rows)
    command = ["predict", str(rows_path), "--model", str(nli_dir), "-o"]
    expected_path = tmp_path / "expected.csv"
    output_path = tmp_path / "output.csv"
    main([*command, str(expected_path)])
    calls = []
    original_infer_logits = inference.infer_logits

    def interrupt_fourth_call(*arguments):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return original_infer_logits(*arguments)

    monkeypatch.setattr(inference, "infer_logits", interrupt_fourth_call)
    assert main([*command, str(output_path)]) == 130
    assert not output_path.exists()
    assert main([*command, str(output_path)]) == 0
    assert len(calls) == 4 + 2
    assert output_path.read_text() == expected_path.read_text()
    assert sorted(os.listdir(tmp_path)) == ["expected.csv", "output.csv", "rows.jsonl"]
    assert not list(resume_directory.iterdir())


def test_predictor_identity_depends_on_weights_config_tokenizer_and_precision(nli_dir):
    def compute_identity(modify_model=None, **predictor_options):
        model, tokenizer = load_pretrained(nli_dir)
        if modify_model:
            with torch.no_grad():
                modify_model(model, tokenizer)
        return ClassifierPredictor((model, tokenizer), **predictor_options).identity

    identities = [
        compute_identity(),
        compute_identity(lambda model, _: model.get_input_embeddings().weight[-1, -1].add_(1e-3)),
        compute_identity(lambda model, _: setattr(model.config, "layer_norm_eps", 0.1)),
        compute_identity(lambda _, tokenizer: tokenizer.add_tokens(["the baker"])),
        compute_identity(precision="bf16"),
    ]
    assert len(set(identities)) == 5
    assert compute_identity() == identities[0]


def test_model_with_placeholder_class_names_requires_labels(tmp_path):
    model_directory = save_classifier(tmp_path, ["LABEL_0", "LABEL_1", "LABEL_2"])
    with pytest.raises(InputError, match="--labels"):
        Debiaser("mnli", model=model_directory).fit(TEXT_PAIRS)
    labels = ["neutral", "contradiction", "entailment"]
    debiaser = Debiaser("mnli", model=model_directory, labels=labels, query="log_te", sharpness=0)
    predictions = debiaser.fit(TEXT_PAIRS).predict(TEXT_PAIRS)
    expected_indices = compute_reference_logits(model_directory, TEXT_PAIRS).argmax(1)
    assert predictions.tolist() == [labels[index] for index in expected_indices]


@pytest.mark.parametrize("lengths", [[6] * 40 + [9, 20], [12] * 4])
@pytest.mark.parametrize("fault", ["padding is not masked", "attention crosses sequences"])
def test_check_inference_parity_detects_faults_hidden_by_equal_lengths(monkeypatch, lengths, fault):
    model = make_model()
    tokens = make_tokens(lengths)
    check_inference_parity(model, tokens, CPU)
    assert model.use_fast_path
    if fault == "padding is not masked":
        monkeypatch.setattr(
            TokenLayout, "attention_bias", property(lambda self: 0.0 * self.mask[:, None, None])
        )
    else:
        original_attention = InferenceLayer._apply_attention

        def attend_across_sequences(self, hidden_states, length_groups):
            if len(length_groups) > 1:
                length_groups = [(sum(length * count for length, count in length_groups), 1)]
            return original_attention(self, hidden_states, length_groups)

        monkeypatch.setattr(InferenceLayer, "_apply_attention", attend_across_sequences)
    check_inference_parity(model, tokens, CPU)
    assert not model.use_fast_path


@pytest.mark.parametrize(
    "model_name",
    [
        "cross-encoder/nli-MiniLM2-L6-H768",
        pytest.param("FacebookAI/roberta-large-mnli", marks=LARGE_MODEL_MARK),
        pytest.param("facebook/bart-large-mnli", marks=LARGE_MODEL_MARK),
    ],
)
def test_hub_model_exceeds_80_percent_accuracy_without_labels_option(
    real_data_directory, model_name
):
    if not hub.is_reachable(model_name):
        pytest.skip("needs the Hugging Face Hub")
    dataset = read_dataset(
        real_data_directory / "data/mnli/dev_matched.jsonl.gz", BUILT_IN_TASKS["mnli"]
    ).select_rows(np.arange(150))
    debiaser = Debiaser("mnli", model=model_name, query="log_te", sharpness=0).fit(dataset)
    accuracy = debiaser._state.validation_summary["plain"]
    print(model_name, accuracy)
    assert accuracy > 80
    text_pairs = dataset.get_texts()[:12]
    actual = ClassifierPredictor(model_name).predict([*text_pairs, ("a </s> b", "c <s>")])[:-1]
    np.testing.assert_allclose(actual, compute_reference_logits(model_name, text_pairs), atol=1e-3)
