"""Tests of loading in-memory models, PEFT adapters and encoders."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers

from cfdebias import Debiaser, InputError
from cfdebias.models import loading
from cfdebias.models.devices import CPU
from cfdebias.models.inference import ClassifierPredictor, infer_logits
from tests.helpers.data import NLI_CLASSES, TINY_MODEL_CONFIG, build_demo_tokenizer
from tests.helpers.models import (
    TEXT_PAIRS,
    compute_reference_logits,
    load_pretrained,
    make_lora_model,
    save_architecture,
)


def load_pipeline(directory):
    return transformers.pipeline("text-classification", str(directory))


def load_cross_encoder(directory):
    return pytest.importorskip("sentence_transformers").CrossEncoder(str(directory))


@pytest.mark.parametrize("load_model", [load_pretrained, load_pipeline, load_cross_encoder])
def test_in_memory_model_logits_match_transformers(nli_dir, load_model):
    model_spec = load_model(nli_dir)
    predictor = ClassifierPredictor(model_spec)
    logits = predictor.predict(TEXT_PAIRS)
    np.testing.assert_allclose(logits, compute_reference_logits(nli_dir, TEXT_PAIRS), atol=1e-4)
    assert predictor.model.classes == ["CONTRADICTION", "entailment", "Neutral"]
    assert predictor.model.use_fast_path

    debiaser = Debiaser("mnli", model=model_spec, query="log_te", sharpness=0).fit(TEXT_PAIRS)
    expected_labels = [NLI_CLASSES[[2, 0, 1][column]] for column in logits.argmax(axis=1)]
    assert debiaser.predict(TEXT_PAIRS).tolist() == expected_labels


@pytest.mark.filterwarnings("ignore:This CPU has no bf16")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_in_memory_model_is_not_modified(nli_dir, dtype, precision):
    model, tokenizer = load_pretrained(nli_dir)
    model.to(dtype).train().classifier.eval()
    initial_weights = copy.deepcopy(model.state_dict())
    initial_training_flags = [module.training for module in model.modules()]

    predictor = ClassifierPredictor((model, tokenizer), precision=precision)

    np.testing.assert_array_equal(predictor.predict(TEXT_PAIRS), predictor.predict(TEXT_PAIRS))
    torch.testing.assert_close(model.state_dict(), initial_weights, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == initial_training_flags
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert tokenizer.backend_tokenizer.truncation is None


def test_in_memory_object_is_rejected_unless_sequence_classifier(encoder_dir):
    with pytest.raises(InputError, match=r"Cannot run a Linear .* \(model, tokenizer\)"):
        ClassifierPredictor(torch.nn.Linear(1, 1))
    encoder = transformers.AutoModel.from_pretrained(encoder_dir)
    with pytest.raises(InputError, match="A BertModel is not a sequence classifier"):
        ClassifierPredictor((encoder, build_demo_tokenizer()))


def test_load_classifier_rejects_encoder_without_trained_head(encoder_dir):
    with pytest.raises(InputError, match="not a trained sequence classifier"):
        ClassifierPredictor(str(encoder_dir))


def test_load_classifier_runs_no_remote_code_by_default(tmp_path):
    auto_map = {
        "AutoConfig": "custom.Config",
        "AutoModelForSequenceClassification": "custom.Model",
    }
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": auto_map})
    )
    marker_path = tmp_path / "was_imported"
    (tmp_path / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    with pytest.raises(InputError, match="--trust-remote-code"):
        ClassifierPredictor(str(tmp_path))
    assert not marker_path.exists()


@pytest.mark.parametrize("base_fixture", ["encoder_dir", "nli_dir"])
def test_peft_adapter_loads_from_directory_and_from_memory(request, tmp_path, base_fixture):
    model = make_lora_model(request.getfixturevalue(base_fixture))
    model.save_pretrained(tmp_path)  # peft writes no tokenizer and no config.json
    tokenizer = build_demo_tokenizer()
    premises, hypotheses = map(list, zip(*TEXT_PAIRS, strict=True))
    inputs = tokenizer(premises, hypotheses, padding=True, return_tensors="pt")
    for model_spec in (tmp_path, (model, build_demo_tokenizer())):
        actual = ClassifierPredictor(model_spec).predict(TEXT_PAIRS)
        np.testing.assert_allclose(actual, model(**inputs).logits.detach(), atol=1e-4)

    model.config.id2label = dict(enumerate(NLI_CLASSES))
    model.config.save_pretrained(tmp_path)
    assert ClassifierPredictor(tmp_path).model.classes == NLI_CLASSES


def test_peft_adapter_errors_name_cause_or_fix(encoder_dir, tmp_path, monkeypatch):
    make_lora_model(encoder_dir, task_type=None).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"no weights for classifier\.bias"):
        ClassifierPredictor(tmp_path)
    with pytest.raises(InputError, match="merge_and_unload"):
        loading.load_encoder(str(tmp_path))

    config_path = tmp_path / "adapter_config.json"
    adapter_config = json.loads(config_path.read_text()) | {"base_model_name_or_path": "/missing"}
    config_path.write_text(json.dumps(adapter_config))
    with pytest.raises(InputError, match="/missing, the base of the adapter"):
        ClassifierPredictor(tmp_path)

    monkeypatch.setattr(loading.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install peft"):
        ClassifierPredictor(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "config_fields", "expected_message"),
    [
        ("gpt2", {"n_embd": 16, "n_layer": 1, "n_head": 2}, "is a decoder"),
        ("llama", TINY_MODEL_CONFIG, "is a decoder"),
        ("bert", {**TINY_MODEL_CONFIG, "is_decoder": True}, "is a decoder"),
        ("t5", {"d_model": 16, "d_ff": 16, "num_layers": 1}, "t5 model, which cannot encode"),
    ],
)
def test_load_encoder_rejects_non_encoder(tmp_path, model_type, config_fields, expected_message):
    model_name = save_architecture(tmp_path, model_type, transformers.AutoModel, **config_fields)
    with pytest.raises(InputError, match=f"{expected_message}.*Choose an encoder such as BERT"):
        loading.load_encoder(model_name)


def test_load_encoder_accepts_encoder_without_fast_path(tmp_path):
    model_name = save_architecture(tmp_path, "electra", transformers.AutoModel, **TINY_MODEL_CONFIG)
    assert loading.load_encoder(model_name).config.model_type == "electra"


def test_load_model_applies_cross_encoder_default_prompt(nli_dir, tmp_path):
    cross_encoder = load_cross_encoder(nli_dir)
    unprompted_logits = cross_encoder.predict(TEXT_PAIRS)
    cross_encoder.prompts["query"] = "the judge said "
    cross_encoder.default_prompt_name = "query"
    cross_encoder.save(str(tmp_path), create_model_card=False)
    expected = cross_encoder.predict(TEXT_PAIRS)
    assert np.abs(expected - unprompted_logits).max() > 0.1
    for model_spec in (cross_encoder, tmp_path):
        loaded_classifier = loading.load_model(model_spec, CPU.torch_device)
        tokens = loaded_classifier.tokenize_rows(TEXT_PAIRS)
        actual = infer_logits(loaded_classifier.classifier, tokens, CPU)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_loaded_models_never_download_hub_kernels(encoder_dir, nli_dir, monkeypatch):
    pytest.importorskip("kernels")
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    user_model, tokenizer = load_pretrained(nli_dir)
    if not user_model.use_kernels:
        pytest.skip("this version of transformers disables Hub kernels by default")
    wrapped_model = ClassifierPredictor((user_model, tokenizer)).model
    assert user_model.use_kernels
    monkeypatch.setattr(
        transformers.modeling_utils,
        "kernelize",
        lambda *_, **__: pytest.fail("requested kernels from the Hub"),
    )
    loading.load_encoder(str(encoder_dir)).train()
    loading.load_with_default_head(str(encoder_dir), ["a", "b"]).train()
    ClassifierPredictor(nli_dir).model.train()
    wrapped_model.train()
