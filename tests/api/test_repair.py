"""`cfdebias repair` on tiny models. With random weights, their logits depend on every word."""

import json
import os
import signal
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import cfdebias
from cfdebias import InputError, InputWarning, cli
from cfdebias.core.errors import UndecidedError, WorseError
from cfdebias.core.storage import compute_file_sha256
from cfdebias.edits.ignore import resolve_edits
from cfdebias.models import loading
from cfdebias.models.classifier import PaperClassifier
from cfdebias.models.devices import CPU, select_device
from cfdebias.models.repair import top_layers
from cfdebias.models.repair.config import RepairConfig
from cfdebias.models.repair.trainer import RepairTrainer
from cfdebias.models.training.step import StepRunner
from tests.helpers.data import (
    NLI_CLASSES,
    TINY_MODEL_CONFIG,
    build_demo_tokenizer,
    generate_nli_rows,
    write_jsonl,
)

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")

ROWS = generate_nli_rows(150)
PAIRS = [(row["premise"], row["hypothesis"]) for row in ROWS]
CUES = ["word:never"]
FAST_OPTIONS = {"ignore": CUES, "epochs": 1, "learning_rate": 1e-3}
SUBJECTS = ("cook", "judge")
FILLER_WORDS = sorted(
    word
    for word in build_demo_tokenizer().vocab
    if word.isalpha() and len(word) > 3 and word not in ("never", *SUBJECTS)
)[:30]


def load_with_transformers(directory):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    return model, transformers.AutoTokenizer.from_pretrained(directory)


@torch.no_grad()
def compute_logits(model, tokenizer, rows):
    inputs = tokenizer(*map(list, zip(*rows, strict=True)), padding=True, return_tensors="pt")
    return model(**inputs).logits.numpy()


def hash_files(directory):
    return {path.name: compute_file_sha256(path) for path in directory.iterdir()}


def build_tiny_model(model_type, **config_overrides):
    torch.manual_seed(0)
    tokenizer = build_demo_tokenizer()
    config = transformers.AutoConfig.for_model(
        model_type,
        **TINY_MODEL_CONFIG | config_overrides,
        vocab_size=len(tokenizer),
        id2label=dict(enumerate(NLI_CLASSES)),
    )
    return transformers.AutoModelForSequenceClassification.from_config(config).eval(), tokenizer


def build_trainer(model_directory, device=CPU, **hyperparameters):
    classifier = loading.load_classifier(str(model_directory))
    return RepairTrainer(classifier, RepairConfig(**hyperparameters), device)


@pytest.fixture(scope="module")
def biased_model_directory(tmp_path_factory):
    """A model that predicts contradiction for "never", else neutral for "cook", else entailment."""
    model, tokenizer = build_tiny_model("bert", initializer_range=0.05)
    texts = [f"{subject} and {filler}" for subject in SUBJECTS for filler in FILLER_WORDS]
    texts += [f"{text} never" for text in texts] + [f"never {text}" for text in texts]
    gold = torch.tensor([2 if "never" in text else int("cook" in text) for text in texts])
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(40):
        optimizer.zero_grad()
        model(**inputs, labels=gold).loss.backward()
        optimizer.step()
    directory = tmp_path_factory.mktemp("models") / "biased"
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def test_repair_command_removes_cue_and_report_matches_transformers(
    biased_model_directory, tmp_path, capsys
):
    def build_rows(fillers):
        examples = [
            (f"{subject} and {filler}", NLI_CLASSES[subject == "cook"])
            for subject in SUBJECTS
            for filler in fillers
        ]
        return [
            {"text": text + " never" * (i % 3 == 0), "label": label}
            for i, (text, label) in enumerate(examples)
        ]

    unlabeled_rows = [{"text": row["text"]} for row in build_rows(FILLER_WORDS[:20])]
    held_out_rows = build_rows(FILLER_WORDS[20:])
    original_hashes = hash_files(biased_model_directory)
    output_directory = tmp_path / "new"
    args = ["repair", str(write_jsonl(tmp_path / "rows.jsonl", unlabeled_rows))]
    args += ["--model", str(biased_model_directory), "--ignore", "word:never"]
    args += ["--validation", str(write_jsonl(tmp_path / "dev.jsonl", held_out_rows))]
    args += ["--learning-rate", "3e-3", "--epochs", "20", "--layers", "3"]
    assert cli.main([*args, "-o", str(output_directory)]) == 0

    original_model, original_tokenizer = load_with_transformers(biased_model_directory)
    repaired_model, repaired_tokenizer = load_with_transformers(output_directory)
    texts = [(row["text"],) for row in held_out_rows]
    gold = [NLI_CLASSES.index(row["label"]) for row in held_out_rows]
    assert (
        np.mean(compute_logits(original_model, original_tokenizer, texts).argmax(1) == gold)
        == 13 / 20
    )
    assert np.mean(compute_logits(repaired_model, repaired_tokenizer, texts).argmax(1) == gold) == 1
    report = json.loads((output_directory / "repair.json").read_text())
    assert report["accuracy"] == {"rows": 20, "before": 65, "after": 100, "mended": 7, "broken": 0}
    assert report["agreement"] == {"rows": 20, "percent": 65}
    assert report["untouched"] == {"rows": 13, "percent": 100}
    assert report["edits"][0]["before"] > 80
    assert report["edits"][0]["after"] == 0
    assert type(repaired_model) is type(original_model)
    assert repaired_model.config.id2label == original_model.config.id2label
    assert hash_files(biased_model_directory) == original_hashes
    assert sorted(os.listdir(tmp_path)) == ["dev.jsonl", "new", "rows.jsonl"]
    stdout = capsys.readouterr().out
    accuracy_line = next(line for line in stdout.splitlines() if line.startswith("Accuracy"))
    assert accuracy_line.split() == ["Accuracy", "20", "65.0", "100.0"]
    assert accuracy_line in (output_directory / "README.md").read_text()


def test_repair_accepts_changed_predictions_unless_labels_show_regression(
    biased_model_directory, tmp_path
):
    rows = [
        {"text": f"cook and {filler} never", "label": NLI_CLASSES[2]} for filler in FILLER_WORDS
    ]
    options = FAST_OPTIONS | {"epochs": 20, "learning_rate": 3e-3, "output": tmp_path / "a"}
    with pytest.warns(InputWarning, match="changes 100.0% of the predictions on the held-out rows"):
        cfdebias.repair([row["text"] for row in rows], biased_model_directory, **options)
    # Five regressed rows give p = 1/32, and six give p = 1/64.
    with pytest.warns(InputWarning, match="costs 100.0 points of accuracy"):
        cfdebias.repair(rows, biased_model_directory, validation=rows[:5], **options)
    previous_hashes = hash_files(tmp_path / "a")
    with pytest.raises(WorseError, match=r"0 held-out row\(s\) were fixed and 6 regressed"):
        cfdebias.repair(rows, biased_model_directory, validation=rows[:6], **options)
    assert hash_files(tmp_path / "a") == previous_hashes
    assert os.listdir(tmp_path) == ["a"]
    report = cfdebias.repair(
        rows, biased_model_directory, validation=rows[:6], max_loss=100, **options
    )
    assert report["accuracy"]["broken"] == 6


def test_repair_command_exits_with_3_and_replaces_nothing_on_collapse(
    biased_model_directory, tmp_path, capsys
):
    rows = [{"text": f"{subject} and {filler}"} for subject in SUBJECTS for filler in FILLER_WORDS]
    args = ["repair", str(write_jsonl(tmp_path / "rows.jsonl", rows))]
    args += ["--model", str(biased_model_directory), "--ignore", "word:never"]
    args += ["--epochs", "2", "-o", str(tmp_path / "new")]
    assert cli.main(args) == 0
    previous_hashes = hash_files(tmp_path / "new")
    assert cli.main([*args, "--learning-rate", "0.5"]) == 3
    assert "Lower --learning-rate from 0.5" in " ".join(capsys.readouterr().err.split())
    assert hash_files(tmp_path / "new") == previous_hashes
    assert sorted(os.listdir(tmp_path)) == ["new", "rows.jsonl"]


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "electra", "albert"])
def test_repair_changes_only_top_layers_of_copy(model_type, tmp_path):
    model, tokenizer = build_tiny_model(model_type, pad_token_id=0)
    original_weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    cfdebias.repair(
        ROWS[:40], (model, tokenizer), output=tmp_path / "new", layers=1, **FAST_OPTIONS
    )
    assert all(
        torch.equal(original_weights[name], weight) for name, weight in model.state_dict().items()
    )
    assert all(weight.requires_grad for weight in model.parameters())
    repaired_weights = load_with_transformers(tmp_path / "new")[0].state_dict()
    changed_names = {
        name
        for name, weight in original_weights.items()
        if not torch.equal(weight, repaired_weights[name])
    }
    assert any("layer.2." in name or "albert_layers" in name for name in changed_names)
    frozen_modules = ("layer.0", "layer.1", "embeddings")
    assert not any(module in name for name in changed_names for module in frozen_modules)


@pytest.mark.parametrize(("layer_count", "cache_bytes"), [(1, 2**30), (2, 20_000), (3, 0)])
def test_trainer_logits_match_transformers_with_any_cache_size(
    nli_dir, monkeypatch, layer_count, cache_bytes
):
    monkeypatch.setattr(top_layers, "MAX_CACHE_BYTES", cache_bytes)
    trainer = build_trainer(nli_dir, layers=layer_count)
    for pairs in (PAIRS[:5], PAIRS[3:40], PAIRS[:40]):
        expected = compute_logits(*load_with_transformers(nli_dir), pairs)
        np.testing.assert_allclose(trainer.compute_logits(pairs), expected, atol=1e-4)
    assert sum(state.nbytes for state in trainer.model.hidden_state_cache.values()) <= cache_bytes


def test_trainer_runs_frozen_layers_once_per_text(nli_dir, monkeypatch):
    trainer = build_trainer(nli_dir, epochs=2)
    original_run_frozen_layers = trainer.model._run_frozen_layers
    batch_sizes = []

    def record_batch_size(batch):
        batch_sizes.append(len(batch.ids))
        return original_run_frozen_layers(batch)

    monkeypatch.setattr(trainer.model, "_run_frozen_layers", record_batch_size)
    result = trainer.run_repair(PAIRS[:40], resolve_edits(["filler"]))
    assert sum(batch_sizes) == result.metrics["training"]["texts"] + 2 * len(result.held_out_rows)


def test_repair_resumes_after_sigterm_to_same_weights(nli_dir, tmp_path, monkeypatch):
    cfdebias.repair(ROWS[:60], nli_dir, output=tmp_path / "uninterrupted", **FAST_OPTIONS)
    original_run_step = StepRunner.run_step
    batch_indices = []

    def interrupt_third_step(self, batch_index, learning_rate):
        batch_indices.append(batch_index)
        if len(batch_indices) == 3:
            signal.raise_signal(signal.SIGTERM)
        original_run_step(self, batch_index, learning_rate)

    monkeypatch.setattr(StepRunner, "run_step", interrupt_third_step)
    with pytest.raises(SystemExit):
        cfdebias.repair(ROWS[:60], nli_dir, output=tmp_path / "new", **FAST_OPTIONS)
    assert not (tmp_path / "new").exists()
    report = cfdebias.repair(ROWS[:60], nli_dir, output=tmp_path / "new", **FAST_OPTIONS)
    assert report["training"]["resumed_from_step"] == 3
    assert batch_indices == list(range(len(batch_indices)))
    expected = load_with_transformers(tmp_path / "uninterrupted")[0].state_dict()
    actual = load_with_transformers(tmp_path / "new")[0].state_dict()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_repair_saves_workflow_weights_in_same_format(encoder_dir, tmp_path):
    original_model = PaperClassifier(loading.load_encoder(str(encoder_dir)), NLI_CLASSES)
    original_model.save(tmp_path / "weights", build_demo_tokenizer(), 64)
    options = FAST_OPTIONS | {"learning_rate": 1e-7, "precision": "fp32"}
    cfdebias.repair(ROWS[:30], tmp_path / "weights", output=tmp_path / "new", **options)
    repaired_model = loading.load_classifier(str(tmp_path / "new")).classifier
    assert repaired_model.classes == NLI_CLASSES
    assert not torch.equal(
        repaired_model.head["output"].weight, original_model.head["output"].weight
    )


def test_repair_auto_writes_nothing_without_drift(nli_dir, tmp_path):
    with pytest.warns(InputWarning, match="nothing to repair"):
        cfdebias.repair(ROWS[:25], nli_dir, ignore="auto", against=ROWS[:25], output=tmp_path / "a")
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_repair_auto_selects_drifted_word(tmp_path, biased_model_directory):
    def build_rows(cue_label):
        """Build rows in which half of those labeled `cue_label` contain "never"."""
        return [
            {
                "text": f"{subject} and {filler} {last_filler}"
                + " never" * (subject == cue_label and filler in FILLER_WORDS[::2]),
                "label": subject,
            }
            for subject in SUBJECTS
            for filler in FILLER_WORDS
            for last_filler in FILLER_WORDS[:2]
        ]

    model, tokenizer = load_with_transformers(biased_model_directory)
    model.classifier.weight.data[1] += model.classifier.weight.data[2].clone()
    model.classifier.weight.data[2] = 0
    model.config.id2label = dict(enumerate(["judge", "cook", "other"]))
    rows = build_rows("judge")
    options = {"ignore": "auto", "against": build_rows("cook"), "epochs": 1}
    report = cfdebias.repair(rows, (model, tokenizer), output=tmp_path / "new", **options)
    assert report["ignore"] == CUES

    label_by_text = {row["text"]: row["label"] for row in rows}
    repair_unlabeled_rows = partial(
        cfdebias.repair,
        list(label_by_text),
        (model, tokenizer),
        output=tmp_path / "other",
        **options,
    )
    with pytest.raises(UndecidedError, match=r"other\.review\.csv"):
        repair_unlabeled_rows()
    assert sorted(os.listdir(tmp_path)) == ["new", "other.review.csv"]
    review = pd.read_csv(tmp_path / "other.review.csv")
    review["label"] = review["text"].map(label_by_text)
    review.to_csv(tmp_path / "other.review.csv", index=False)
    assert repair_unlabeled_rows()["ignore"] == CUES


def test_repair_warns_of_cue_absent_from_rows(nli_dir, tmp_path):
    options = {"ignore": "word:the,word:nevre", "epochs": 1, "learning_rate": 1e-7}
    with pytest.warns(InputWarning) as warning_records:
        cfdebias.repair(ROWS[:25], nli_dir, output=tmp_path / "new", **options)
    messages = [str(record.message) for record in warning_records]
    assert [message for message in messages if "No row has" in message] == [
        "No row has word:nevre, so it is only inserted. Check its spelling."
    ]


def test_repair_suggests_fit_ignore_for_untrainable_model(tmp_path):
    decoder = build_tiny_model("gpt2", pad_token_id=None, bos_token_id=0, eos_token_id=0)
    for model in (lambda rows: np.ones((len(rows), 3)) / 3, decoder):
        with pytest.raises(InputError, match=r"cfdebias fit .* --ignore"):
            cfdebias.repair(ROWS, model, ignore=CUES, output=tmp_path / "new")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("invalid_args", "message"),
    [
        (["--ignore", "fillr"], "Did you mean 'filler'"),
        (["--ignore", "auto"], "--against"),
        (["--against", "rows.jsonl"], "--ignore auto"),
        (["--layers", "4"], "has 3 layer(s)"),
        (["--epochs", "0"], "an integer of at least 1"),
        (["--learning-rate", "nan"], "between 0 and 1"),
        (["--validation", "rows.jsonl"], "there are 0"),
        (["--prompt", "{text}", "--answers", "a,b"], "--ignore"),
        (["--choices", "premise=neutral,hypothesis=entailment"], "judge of --choices"),
        (["--review", "review.csv"], "--review has no effect"),
        (["--cache", "answers"], "--cache has no effect"),
        (["--scores", "neutral"], "not multi-label"),
        (["--ignore", "gender"], "gender changes none of the rows"),
        (["--max-loss", "-1"], "from 0 to 100"),
        (["-o", "MODEL"], "in use"),
        (["-o", "rows.jsonl"], "is a file"),
        (["-o", "notes"], "contains mine.txt"),
    ],
)
def test_repair_command_rejects_invalid_options(
    nli_dir, tmp_path, monkeypatch, capsys, invalid_args, message
):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", ROWS[:30])
    write_jsonl(tmp_path / "notes" / "mine.txt", [])
    args = ["repair", "rows.jsonl", "--model", str(nli_dir), "--ignore", "filler", "-o", "new"]
    args += [str(nli_dir) if arg == "MODEL" else arg for arg in invalid_args]
    assert cli.main(args) == 1
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["notes", "rows.jsonl"]


def test_repair_help_lists_no_unsupported_option(capsys):
    with pytest.raises(SystemExit):
        cli.main(["repair", "--help"])
    help_words = set(capsys.readouterr().out.split())
    assert {"--scores", "--review"} <= help_words
    assert not {"--prompt", "--answers", "--api", "--choices"} & help_words


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_trainer_on_gpu_matches_cpu(nli_dir, precision):
    gpu_device = select_device(precision)
    assert gpu_device.is_cuda
    cpu_result, gpu_result = (
        build_trainer(nli_dir, device, learning_rate=1e-3).run_repair(PAIRS, resolve_edits(CUES))
        for device in (CPU, gpu_device)
    )
    training_change = np.abs(cpu_result.logits_after - cpu_result.logits_before).mean()
    assert np.abs(gpu_result.logits_after - cpu_result.logits_after).mean() < training_change / 2
