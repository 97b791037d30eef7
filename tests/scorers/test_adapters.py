"""Each type of model through the commands and the library, and models with unusual outputs."""

import json
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
import transformers
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC

from cfdebias import Debiaser, InputError, audit
from cfdebias.cli import main
from cfdebias.core.arrays import softmax
from cfdebias.core.cache import CachingScorer
from cfdebias.io import LoadSpec
from cfdebias.models import inference
from cfdebias.models.inference import ClassifierPredictor
from cfdebias.models.tokenization import tokenize_texts
from cfdebias.scorers import loading
from cfdebias.scorers.adapters import ModelAdapter
from tests.helpers.data import (
    NLI_CLASSES,
    TINY_MODEL_CONFIG,
    build_demo_tokenizer,
    generate_nli_rows,
    save_classifier,
    write_jsonl,
)
from tests.helpers.models import (
    TEXT_PAIRS,
    compute_reference_logits,
    load_pretrained,
    save_architecture,
)

TEXTS = list(dict.fromkeys(row["premise"] for row in generate_nli_rows(40)))
OUTPUT_NAMES = ["obscene", "toxic", "insult"]


def build_labeled_rows(labels):
    return [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]


def run_predict(directory, *args):
    """Run `cfdebias predict` on `TEXTS` with `args`, and return the columns of logits."""
    rows_path = write_jsonl(directory / "rows.jsonl", build_labeled_rows(TEXTS))
    output_path = directory / "out.csv"
    assert main(["predict", str(rows_path), *map(str, args), "-o", str(output_path)]) == 0
    return pd.read_csv(output_path).iloc[:, 1:]


def save_model_with_problem_type(directory, output_names, problem_type):
    model, tokenizer = load_pretrained(save_classifier(directory, output_names))
    with torch.no_grad():  # center the logits, so that each is positive for about half of TEXTS
        inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
        model.classifier.bias -= model(**inputs).logits.mean(0)
    model.config.problem_type = problem_type
    model.save_pretrained(directory)
    return str(directory)


def compute_toxic_probs(model_directory, texts):
    """Compute the probability of `toxic` for each of `texts` with a transformers pipeline."""
    outputs = transformers.pipeline("text-classification", model_directory, top_k=None)(texts)
    return np.array([item["score"] for row in outputs for item in row if item["label"] == "toxic"])


def fit_pipeline(estimator, labels):
    return make_pipeline(TfidfVectorizer(), estimator).fit(TEXTS, labels)


@pytest.fixture(scope="module")
def multi_label_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("multi_label")
    return save_model_with_problem_type(directory, OUTPUT_NAMES, "multi_label_classification")


@pytest.fixture(scope="module")
def toxic_probs(multi_label_directory):
    return compute_toxic_probs(multi_label_directory, TEXTS)


def test_predict_writes_selected_output_and_its_complement(
    multi_label_directory, toxic_probs, tmp_path
):
    logits = run_predict(tmp_path, "--model", multi_label_directory, "--scores", "toxic")
    assert list(logits) == ["not_toxic", "toxic"]
    np.testing.assert_allclose(softmax(logits.to_numpy())[:, 1], toxic_probs, atol=1e-4)


@pytest.mark.parametrize(
    ("gold_values", "labels"),
    [
        ([0, 1], None),
        ([False, True], None),
        (["wholesome", "Toxic"], None),
        (["ok", "bad"], ["ok", "bad"]),
    ],
)
def test_audit_maps_selected_output_to_any_binary_labels(
    multi_label_directory, toxic_probs, gold_values, labels
):
    rows = build_labeled_rows([gold_values[int(prob > 0.5)] for prob in toxic_probs])
    findings = audit(rows, model=multi_label_directory, scores="toxic", labels=labels)
    assert findings.attrs["accuracy"] == 100


def test_debiaser_file_stores_selected_output(multi_label_directory, toxic_probs, tmp_path):
    labels = np.where(toxic_probs > 0.5, "toxic", "clean").tolist()
    debiaser = Debiaser(model=multi_label_directory, scores="toxic", shortcuts="auto")
    debiaser.fit(build_labeled_rows(labels)).save(tmp_path / "debiaser")
    assert Debiaser.load(tmp_path / "debiaser").predict(TEXTS).tolist() == labels


def test_cache_is_keyed_by_selected_output(multi_label_directory, tmp_path):
    args = ["--model", multi_label_directory, "--cache", tmp_path / "cache"]
    toxic_logits = run_predict(tmp_path, *args, "--scores", "toxic").to_numpy()
    insult_logits = run_predict(tmp_path, *args, "--scores", "insult").to_numpy()
    assert not np.allclose(toxic_logits, insult_logits)


def test_audit_rejects_outputs_that_are_not_classes(multi_label_directory, nli_dir, tmp_path):
    regression_directory = save_model_with_problem_type(tmp_path, ["similarity"], "regression")
    rows = build_labeled_rows([i % 2 for i in range(len(TEXTS))])
    for model, scores, expected_message in [
        (multi_label_directory, None, "outputs obscene, toxic, insult. .* --scores obscene"),
        (load_pretrained(multi_label_directory), "toxic,insult", "Pick one"),
        (multi_label_directory, "toxik", "Did you mean 'toxic'"),
        (nli_dir, "entailment", "--scores has no effect"),
        (regression_directory, None, "is a regression model"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            audit(rows, model=model, scores=scores)


def test_audit_matches_pipeline_on_real_multi_label_model(real_data_directory, capsys):
    rows_path = real_data_directory / "inputs/multi-label/rows.csv"
    model_directory = str(rows_path.with_name("model"))
    argv = ["audit", str(rows_path), "--label", "toxic", "--model", model_directory]
    assert main(argv) == 1
    assert "--scores toxic" in capsys.readouterr().err
    assert main([*argv, "--scores", "toxic", "--json"]) == 0
    rows = pd.read_csv(rows_path)
    toxic_mask = compute_toxic_probs(model_directory, rows["text"].tolist()) > 0.5
    accuracy = json.loads(capsys.readouterr().out)["accuracy"]
    assert accuracy == pytest.approx(100 * (rows["toxic"] == toxic_mask).mean(), abs=0.1)


@pytest.mark.parametrize("is_special", [True, False])
def test_tokenize_texts_keeps_added_tokens_and_splits_structural_tokens(is_special):
    tokenizer = build_demo_tokenizer()
    tokenizer.add_tokens(["[E1]", "[/E1]"], special_tokens=is_special)
    pairs = [("the [E1] baker [/E1]", "the [MASK]"), ("[E1] a [SEP] b", "[CLS] [/E1]")]
    expected = tokenizer([pairs[0][0], "[E1] a [ sep ] b"], [pairs[0][1], "[ cls ] [/E1]"])
    actual = tokenize_texts(tokenizer, pairs, 512)
    assert actual.ids.tolist() == np.concatenate(expected["input_ids"]).tolist()
    assert actual.segments.tolist() == np.concatenate(expected["token_type_ids"]).tolist()
    assert (actual.ids == tokenizer.convert_tokens_to_ids("[E1]")).sum() == 2


def test_tokenize_texts_splits_structural_token_that_subwords_can_form():
    vocabulary = [("<unk>", 0.0), ("</s>", 0.0), *((character, -3.0) for character in "a</s>")]
    unigram_model = tokenizers.models.Unigram(vocabulary, 0)
    bpe_model = tokenizers.models.BPE(
        {token: i for i, (token, _) in enumerate([*vocabulary, ("</", 0), ("s>", 0)])},
        [("<", "/"), ("s", ">"), ("</", "s>")],
    )
    for model, expected_ids in [(unigram_model, [2, 3, 4, 5, 6]), (bpe_model, [2, 7, 8])]:
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(model), eos_token="</s>"
        )
        assert tokenize_texts(tokenizer, [("a</s>",)], 9).ids.tolist() == expected_ids


@pytest.mark.filterwarnings("ignore:This CPU has no bf16", "ignore::DeprecationWarning")
def test_predictor_runs_and_trains_deberta_v1_in_half_precision(tmp_path):
    config_fields = {
        **TINY_MODEL_CONFIG,
        "initializer_range": 0.1,
        "pooler_hidden_size": 32,
        "type_vocab_size": 2,
    }
    model_directory = save_architecture(
        tmp_path, "deberta", transformers.AutoModelForSequenceClassification, **config_fields
    )
    predictor = ClassifierPredictor(model_directory, precision="bf16")
    actual = predictor.predict(TEXT_PAIRS[:4])
    expected = compute_reference_logits(model_directory, TEXT_PAIRS[:4]).numpy()
    assert 0 < np.abs(actual - expected).max() < 0.03
    with torch.autocast("cpu", torch.float16):
        predictor.model.model.train()(torch.tensor([[2, 7, 3]])).logits.sum().backward()
    assert predictor.model.encoder.encoder.layer[0].attention.self.q_bias.grad.isfinite().all()


def test_predictor_disables_flash_attention_only_in_its_copy(nli_dir):
    model, tokenizer = load_pretrained(nli_dir)
    model.config._attn_implementation = "flash_attention_2"
    actual = ClassifierPredictor((model, tokenizer)).predict(TEXT_PAIRS[:4])
    np.testing.assert_allclose(actual, compute_reference_logits(nli_dir, TEXT_PAIRS[:4]), atol=1e-4)
    assert model.config._attn_implementation == "flash_attention_2"


@pytest.mark.parametrize("estimator", [LogisticRegression(C=100), LinearSVC()])
@pytest.mark.parametrize("classes", [["b_b", "ba"], ["Z", "a", "m"], [2, 10, 1], [True, False]])
def test_sklearn_adapter_preserves_pipeline_predictions(estimator, classes):
    labels = [classes[i % len(classes)] for i in range(len(TEXTS))]
    pipeline = fit_pipeline(estimator, labels)
    accuracy = audit(build_labeled_rows(labels), model=pipeline).attrs["accuracy"]
    assert accuracy == pytest.approx(100 * pipeline.score(TEXTS, labels), abs=0.1)
    assert accuracy > 75


def test_sklearn_adapter_rejects_unfitted_regression_and_multi_label_models():
    labels = np.arange(len(TEXTS)) % 2
    for model, expected_message in [
        (make_pipeline(TfidfVectorizer(), LogisticRegression()), "is not fitted"),
        (fit_pipeline(Ridge(), labels), "or a function from a list of texts"),
        (fit_pipeline(OneVsRestClassifier(LinearSVC()), np.c_[labels, labels]), "is a multi-label"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            audit(build_labeled_rows(labels.tolist()), model=model)


def test_sklearn_adapter_rejects_one_vs_one_classifier():
    labels = [i % 3 for i in range(len(TEXTS))]
    pipeline = fit_pipeline(SVC(decision_function_shape="ovo"), labels)
    with pytest.raises(InputError, match='decision_function_shape to "ovr"'):
        audit(build_labeled_rows(labels), model=pipeline)


def test_predict_runs_imported_function_and_sklearn_pipeline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_model.py").write_text(f"""
from {__name__} import TEXTS, LogisticRegression, fit_pipeline
pipeline = fit_pipeline(LogisticRegression(), [len(text) % 3 for text in TEXTS])
def predict_ranked(texts):
    rows = [sorted(zip(probs, "xyz"), reverse=True) for probs in pipeline.predict_proba(texts)]
    return [[dict(label=label, score=prob) for prob, label in row] for row in rows]
def predict_array(texts):
    return pipeline.predict_proba(texts)
""")
    pipeline = fit_pipeline(LogisticRegression(), [len(text) % 3 for text in TEXTS])
    expected = pipeline.predict_proba(TEXTS)
    for model_args, classes in [
        (["my_model:pipeline"], "012"),
        (["my_model:predict_ranked"], "xyz"),
        (["my_model:predict_array", "--labels", "c,a,b"], "cab"),
    ]:
        logits = run_predict(tmp_path, "--model", *model_args)[list(classes)]
        np.testing.assert_allclose(softmax(logits.to_numpy()), expected, atol=1e-4)


def test_adapter_classes_entry_adds_new_model_type(tmp_path, monkeypatch):
    class KeywordAdapter(ModelAdapter):
        classes = ("absent", "present")

        def __init__(self, model, name, options):
            self.name = name
            self.keyword = name.removeprefix("word=")

        @staticmethod
        def can_run_model(model, options):
            return str(model).startswith("word=")

        def compute_identity(self):
            return self.keyword

        def iter_outputs(self, texts, progress):
            progress(len(texts))
            yield range(len(texts)), [[0.5, self.keyword in row[0]] for row in texts]

    monkeypatch.setattr(loading, "ADAPTER_CLASSES", [KeywordAdapter, *loading.ADAPTER_CLASSES])
    labels = ["present" if "baker" in text else "absent" for text in TEXTS]
    rows = build_labeled_rows(labels)
    assert run_predict(tmp_path, "--model", "word=baker").idxmax(axis=1).tolist() == labels
    assert audit(rows, model="word=baker").attrs["accuracy"] == 100
    Debiaser(model="word=baker", shortcuts="auto").fit(rows).save(tmp_path / "debiaser")
    assert Debiaser.load(tmp_path / "debiaser").predict(TEXTS).tolist() == labels


def test_transformer_adapter_validates_prepares_and_warns_once(nli_dir, monkeypatch):
    setup_spies = []
    for name in ("check_inference_parity", "InferenceEncoder"):
        setup_spies.append(mock.Mock(wraps=getattr(inference, name)))
        monkeypatch.setattr(inference, name, setup_spies[-1])
    _, scorer, _ = loading.build_lazy_model(nli_dir).open_scorer(TEXT_PAIRS, LoadSpec())
    assert list(scorer.classes) == NLI_CLASSES
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        scorer.logits(TEXT_PAIRS[:2])
        initial_call_count = sum(spy.call_count for spy in setup_spies)
        for row_count in (1, 2):
            scorer.logits([("baker " * 600, str(i)) for i in range(row_count)])
    assert sum(spy.call_count for spy in setup_spies) == initial_call_count > 0
    assert [str(warning.message)[:21] for warning in caught_warnings] == ["Truncated 1 or more o"]


def test_predictor_weights_progress_by_row_length(nli_dir, monkeypatch):
    monkeypatch.setitem(inference.MAX_BATCH_TOKENS, "cpu", 400)
    rows = [("baker " * 398,), *((f"the {letter}",) for letter in "abcdefghijklmnopqrstuvwxy" * 4)]
    increments = []
    CachingScorer(ClassifierPredictor(nli_dir)).get_outputs(rows, increments.append)
    assert increments == [75, 20, 6]  # the first row has 400 of the 500 tokens of distinct rows
