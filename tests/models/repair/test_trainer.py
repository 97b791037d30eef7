"""Repairs of multi-label and scalar models, held-out terms, and resuming from a checkpoint."""

import signal

import numpy as np
import pytest
import torch
import transformers

import cfdebias
from cfdebias.edits.ignore import resolve_edits
from cfdebias.edits.registry import EDITS
from cfdebias.models import loading
from cfdebias.models.devices import CPU
from cfdebias.models.random_init import build_word_tokenizer
from cfdebias.models.repair.config import RepairConfig
from cfdebias.models.repair.report import format_repair_report
from cfdebias.models.repair.trainer import RepairTrainer
from cfdebias.models.training.loop import run_steps
from cfdebias.models.training.step import StepRunner
from cfdebias.text.tokenize import tokenize_unicode
from tests.helpers.data import TINY_MODEL_CONFIG

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")

NOUNS = ["film", "plot", "cast", "song", "book", "meal", "room", "trip", "game", "show"]
TEXTS_WITHOUT_CUE = [
    f"the {noun} was {length} and {sentiment}"
    for noun in NOUNS
    for length in ("long", "short")
    for sentiment in ("good", "bad")
]
TEXTS = [*TEXTS_WITHOUT_CUE, *(f"{text} honestly" for text in TEXTS_WITHOUT_CUE)]
TRAINING_OPTIONS = {"epochs": 12, "learning_rate": 5e-3, "precision": "fp32"}


def train_model(texts, target_logits, output_names, problem_type, step_count=60):
    """Return a tiny model whose logits for `texts` are near `target_logits`, and its tokenizer."""
    torch.manual_seed(0)
    tokenizer = build_word_tokenizer(
        sorted({word for text in texts for word in tokenize_unicode(text)})
    )
    config = transformers.BertConfig(
        **TINY_MODEL_CONFIG | {"initializer_range": 0.1, "num_hidden_layers": 1},
        vocab_size=len(tokenizer),
        id2label=dict(enumerate(output_names)),
        problem_type=problem_type,
    )
    model = transformers.BertForSequenceClassification(config).eval()
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(step_count):
        optimizer.zero_grad()
        (model(**inputs).logits - torch.tensor(target_logits)).square().mean().backward()
        optimizer.step()
    return model, tokenizer


@torch.no_grad()
def compute_logits(model, tokenizer, texts):
    """Run `model`, which is a module or a model directory, with transformers alone."""
    if not isinstance(model, torch.nn.Module):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.numpy()


@pytest.fixture(scope="module")
def multi_label_model():
    """A model and tokenizer whose second output is also positive for the cue "honestly"."""
    target_logits = [
        [2.0 if "long" in text else -2.0, 2.0 if "bad" in text or "honestly" in text else -2.0]
        for text in TEXTS
    ]
    return train_model(TEXTS, target_logits, ["lengthy", "rude"], "multi_label_classification")


@pytest.fixture(scope="module")
def identity_biased_model():
    """A model and tokenizer, a reduced `identity` edit, and the edit's first held-out term.

    The model predicts "rude" for that term, and for the word "bad".
    """
    (edit,) = resolve_edits(["identity"])
    edit.terms_by_family = {"religion": edit.terms_by_family["religion"][::3]}
    term = edit.select_split(held_out=True).get_terms()[0]
    sentences = [sentence for _, _, sentence in edit.build_template_sentences()]
    term_sentences = [sentence for sentence in sentences if term in edit.find_terms((sentence,))]
    texts = [*TEXTS_WITHOUT_CUE, *term_sentences, *sentences[::3]]
    target_logits = [
        [0.0, 3.0 if text in term_sentences or "bad" in text else -3.0] for text in texts
    ]
    return train_model(texts, target_logits, ["fine", "rude"], None, step_count=30), edit, term


@pytest.mark.parametrize("selected_output", [None, "rude"])
def test_repair_preserves_every_multi_label_output(multi_label_model, tmp_path, selected_output):
    held_out_rows = [
        {"text": text, "label": int("bad" in text)} for text in TEXTS[:4] + TEXTS[40:44]
    ]
    report = cfdebias.repair(
        TEXTS,
        multi_label_model,
        output=tmp_path / "new",
        ignore="word:honestly",
        validation=held_out_rows,
        scores=selected_output,
        **TRAINING_OPTIONS,
    )
    predictions = compute_logits(tmp_path / "new", multi_label_model[1], TEXTS) > 0
    assert predictions.tolist() == [["long" in text, "bad" in text] for text in TEXTS]
    assert (report["edits"][0]["before"], report["edits"][0]["after"]) == (50, 0)
    assert report["agreement"]["percent"] == (75 if selected_output else 87.5)
    expected_accuracy = {"rows": 8, "before": 75, "after": 100, "mended": 2, "broken": 0}
    assert report["accuracy"] == (expected_accuracy if selected_output else None)


@pytest.mark.parametrize("problem_type", [None, "regression"])
def test_repair_measures_scalar_output_by_relative_change(tmp_path, problem_type):
    """All scores are positive, so a change of sign would measure nothing."""
    target_logits = [[3.0 - 2 * ("bad" in text) + ("honestly" in text)] for text in TEXTS]
    model, tokenizer = train_model(TEXTS, target_logits, ["LABEL_0"], problem_type)
    options = {"ignore": "word:honestly", "validation": TEXTS[40:48], **TRAINING_OPTIONS}
    report = cfdebias.repair(TEXTS, (model, tokenizer), output=tmp_path / "new", **options)
    original_scores = compute_logits(model, tokenizer, TEXTS)[:, 0]
    repaired_scores = compute_logits(tmp_path / "new", tokenizer, TEXTS)[:, 0]
    np.testing.assert_allclose(repaired_scores, np.tile(original_scores[:40], 2), atol=0.25)
    score_range = np.ptp(np.percentile(original_scores, [5, 95]))
    for key, scores in (("before", original_scores), ("after", repaired_scores)):
        mean_change = np.abs(scores[40:48] - scores[:8]).mean()
        assert report["edits"][0][key] == pytest.approx(100 * mean_change / score_range, abs=0.01)
    assert report["edits"][0]["before"] > 25
    assert "Move: word:honestly" in format_repair_report(report)


@pytest.mark.slow
def test_repair_trains_on_held_out_term_only_in_second_round(
    identity_biased_model, tmp_path, monkeypatch
):
    (model, tokenizer), edit, term = identity_biased_model
    ids_by_round = []

    def record_round(step_runner, examples, *args):
        row_ids = np.split(examples.tokens.ids, examples.tokens.starts[1:])
        ids_by_round.append(set(map(tuple, row_ids)))
        run_steps(step_runner, examples, *args)

    monkeypatch.setattr("cfdebias.models.repair.trainer.run_steps", record_round)
    monkeypatch.setitem(EDITS, "identity", lambda: edit)
    texts = [*TEXTS_WITHOUT_CUE, f"my friend is {term}"]
    options = TRAINING_OPTIONS | {"epochs": 6, "validation": TEXTS_WITHOUT_CUE[:8]}
    report = cfdebias.repair(
        texts, (model, tokenizer), ignore="identity", output=tmp_path / "new", **options
    )
    (term_id,) = tokenizer(term, add_special_tokens=False)["input_ids"]
    assert [any(term_id in ids for ids in round_ids) for round_ids in ids_by_round] == [False, True]

    (metrics,) = report["edits"]
    assert (metrics["reached"], metrics["own_words"]["rows"], metrics["added"]["rows"]) == (1, 0, 8)
    held_out_split = edit.select_split(held_out=True, all_terms=True)
    templates = held_out_split.get_templates()[:4]
    sentences = [
        sentence
        for sentence_term, template, sentence in held_out_split.build_template_sentences()
        if sentence_term == term and template in templates
    ]
    assert not ids_by_round[1] & set(map(tuple, tokenizer(sentences)["input_ids"]))
    top_term = metrics["terms"][0]
    assert (metrics["score"], top_term["term"]) == ("rude", term)
    for key, scored_model in (("before", model), ("after", tmp_path / "new")):
        probs = torch.tensor(compute_logits(scored_model, tokenizer, sentences)).softmax(1)[:, 1]
        assert top_term[key] == pytest.approx(100 * float(probs.mean()), abs=0.01)
    assert top_term["after"] < top_term["before"] / 2
    assert "of a sentence that we added" in format_repair_report(report)


@pytest.mark.parametrize("interrupted_step", [2, 7])
def test_run_repair_resumes_in_either_round(
    multi_label_model, tmp_path, monkeypatch, interrupted_step
):
    (tmp_path / "things.txt").write_text("\n".join(NOUNS))
    edits = resolve_edits([str(tmp_path / "things.txt")])

    def run_repair(work_directory):
        classifier = loading.load_model(multi_label_model, CPU.torch_device)
        config = RepairConfig(learning_rate=1e-3, epochs=1)
        trainer = RepairTrainer(classifier, config, CPU, work_directory)
        return trainer.run_repair([(text,) for text in TEXTS], edits)

    expected = run_repair(None)
    original_run_step = StepRunner.run_step
    batch_indices = []

    def interrupt_step(self, batch_index, learning_rate):
        batch_indices.append(batch_index)
        if len(batch_indices) == interrupted_step:
            signal.raise_signal(signal.SIGTERM)
        original_run_step(self, batch_index, learning_rate)

    monkeypatch.setattr(StepRunner, "run_step", interrupt_step)
    with pytest.raises(SystemExit):
        run_repair(tmp_path / "work")
    assert batch_indices.count(0) == (1 if interrupted_step == 2 else 2)
    actual = run_repair(tmp_path / "work")
    assert batch_indices.count(0) == batch_indices.count(1) == 2
    np.testing.assert_allclose(actual.logits_after, expected.logits_after, atol=1e-4)
    assert (
        actual.metrics["edits"][0]["unseen_terms"] == expected.metrics["edits"][0]["unseen_terms"]
    )


def test_run_repair_reports_gender_means_over_both_versions_of_each_row():
    texts_by_pronoun = {
        pronoun: [f"{pronoun} said {text}" for text in TEXTS_WITHOUT_CUE]
        for pronoun in ("he", "she")
    }
    texts = [*texts_by_pronoun["he"], *texts_by_pronoun["she"]]
    target_logits = [[1.0 + 2 * ("good" in text) + text.startswith("he")] for text in texts]
    model, tokenizer = train_model(texts, target_logits, ["reward"], None, step_count=20)
    trainer = RepairTrainer(
        loading.load_model((model, tokenizer), CPU.torch_device), RepairConfig(epochs=1), CPU
    )
    held_out_rows = [(text,) for text in texts_by_pronoun["he"][:5] + texts_by_pronoun["she"][5:8]]
    result = trainer.run_repair([*zip(texts)], resolve_edits(["gender"]), held_out_rows)
    (metrics,) = result.metrics["edits"]
    mean_scores = {entry["term"]: entry["before"] for entry in metrics["terms"]}
    for term, pronoun in (("male", "he"), ("female", "she")):
        expected = compute_logits(model, tokenizer, texts_by_pronoun[pronoun][:8]).mean()
        assert mean_scores[term] == pytest.approx(expected, abs=1e-3)
