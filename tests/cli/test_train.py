"""End-to-end tests of `cfdebias train` and `cfdebias check`."""

import json
import os
import re
import shlex
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from cfdebias.cli import main
from cfdebias.models import diagnostics
from cfdebias.models.checkpoints import CheckpointManager, TrainingInterrupted
from cfdebias.models.devices import CPU
from cfdebias.models.fast import packed
from cfdebias.models.inference import ClassifierPredictor, infer_logits
from cfdebias.models.methods import METHODS
from cfdebias.models.tokenization import tokenize_texts
from cfdebias.models.training import loop
from tests.helpers.data import (
    NLI_CLASSES,
    REPOSITORY_ROOT,
    TINY_MODEL_CONFIG,
    build_demo_tokenizer,
    generate_nli_rows,
    write_jsonl,
)
from tests.helpers.models import TEXT_PAIRS, compute_reference_logits, save_architecture

# Runs the command line, after making the modules named in its first argument fail to import.
BLOCKED_IMPORTS_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
from cfdebias.cli import main
sys.exit(main())
"""
BLOCKED_MODULES = (
    "snakemake datasets pydantic pooch icu4py charset_normalizer tabulate accelerate kernels peft"
)


@pytest.fixture(scope="module")
def small_encoder(tmp_path_factory):
    config_fields = {**TINY_MODEL_CONFIG, "initializer_range": 0.05}
    directory = tmp_path_factory.mktemp("small_encoder")
    return save_architecture(directory, "bert", transformers.AutoModel, **config_fields)


@pytest.fixture
def train_command(tmp_path, small_encoder):
    """A function that runs `cfdebias train` on train.jsonl and dev.jsonl in `tmp_path`."""
    train_path = write_jsonl(tmp_path / "train.jsonl", generate_nli_rows(96, "train"))
    validation_path = write_jsonl(tmp_path / "dev.jsonl", generate_nli_rows(30))

    def run_train(*extra_args, output="model", task_args=("--task", "mnli")):
        data_args = [train_path, "--validation", validation_path, *task_args]
        default_args = ["--encoder", small_encoder, "--epochs", "1", "--learning-rate", "2e-3"]
        argv = ["train", *data_args, *default_args, "-o", tmp_path / output, *extra_args]
        return main(list(map(str, argv)))

    return run_train


def read_weights(model_directory):
    return (model_directory / "model.safetensors").read_bytes()


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert"])
def test_train_saves_model_that_transformers_loads(
    train_command, tmp_path, monkeypatch, model_type
):
    encoder = save_architecture(
        tmp_path / "encoder",
        model_type,
        transformers.AutoModel,
        **TINY_MODEL_CONFIG,
        pad_token_id=0,
    )
    fit_spy = mock.Mock(wraps=loop.fit)
    monkeypatch.setattr(loop, "fit", fit_spy)
    extra_args = ["--encoder", encoder, "--method", "learned_mixin", "--max-length", 100]
    assert train_command(*extra_args) == 0
    model_directory = tmp_path / "model"
    model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
        model_directory, output_loading_info=True
    )
    assert not any(loading_info.values())
    assert type(model).__module__.startswith("transformers.")
    assert list(model.config.id2label.values()) == NLI_CLASSES
    trained_model = fit_spy.call_args_list[0].args[0]
    tokens = tokenize_texts(build_demo_tokenizer(), TEXT_PAIRS, 100)
    expected = infer_logits(trained_model, tokens, CPU)
    reference_logits = compute_reference_logits(model_directory, TEXT_PAIRS)
    np.testing.assert_allclose(reference_logits, expected, atol=1e-4)
    predictor_logits = ClassifierPredictor(model_directory).predict(TEXT_PAIRS)
    np.testing.assert_allclose(predictor_logits, expected, atol=1e-4)
    pipeline = transformers.pipeline("text-classification", str(model_directory))
    prediction = pipeline({"text": TEXT_PAIRS[0][0], "text_pair": TEXT_PAIRS[0][1]})
    assert prediction["label"] == NLI_CLASSES[expected[0].argmax()]
    assert pipeline.tokenizer.model_max_length == 100
    assert sorted(os.listdir(tmp_path)) == ["dev.jsonl", "encoder", "model", "train.jsonl"]


def test_train_gives_distinct_weights_per_method_and_is_deterministic(train_command, tmp_path):
    methods = METHODS.keys() - {"repair"}
    write_jsonl(tmp_path / "dev.jsonl", generate_nli_rows(96))
    for method in methods:
        assert train_command("--method", method, output=method) == 0
    assert len({read_weights(tmp_path / method) for method in methods}) == len(methods)
    expected_weights = read_weights(tmp_path / "poe")
    assert train_command("--method", "poe", output="poe") == 0
    assert read_weights(tmp_path / "poe") == expected_weights
    record = json.loads((tmp_path / "poe/training.json").read_text())
    assert (record["method"], record["features"], record["seed"]) == ("poe", "as_released", 1)


def test_train_uses_baseline_as_teacher_and_resumes_after_interrupt(
    train_command, tmp_path, monkeypatch
):
    def request_stop_at_step_2(checkpoints, step):
        checkpoints.stop_requested = step == 2
        return checkpoints.stop_requested

    assert train_command(output="baseline") == 0
    assert train_command("--method", "conf_reg", output="uninterrupted") == 0
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointManager, "is_save_due", request_stop_at_step_2)
        for _ in ("teacher", "student"):
            with pytest.raises(TrainingInterrupted):
                train_command("--method", "conf_reg")
    assert not (tmp_path / "model").exists()
    pairs = [(row["premise"], row["hypothesis"]) for row in generate_nli_rows(96, "train")]
    teacher_logits = np.load(next(tmp_path.glob(".model.training/*/train.npy")))
    baseline_logits = ClassifierPredictor(tmp_path / "baseline", precision="fp32").predict(pairs)
    np.testing.assert_allclose(teacher_logits, baseline_logits, atol=0.02)
    assert train_command("--method", "conf_reg") == 0
    assert json.loads((tmp_path / "model/training.json").read_text())["resumed_from_step"] == 2
    assert read_weights(tmp_path / "model") == read_weights(tmp_path / "uninterrupted")


def test_train_learns_single_text_task_with_custom_classes(train_command, tmp_path):
    nouns = ["baker", "pilot", "poet", "miner"] * 24
    rows = [{"review": f"the {noun}", "mood": "glad" if "o" in noun else "sad"} for noun in nouns]
    write_jsonl(tmp_path / "train.jsonl", rows)
    write_jsonl(tmp_path / "dev.jsonl", [{**row, "review": f"the {row['review']}"} for row in rows])
    extra_args = ["--text", "review", "--label", "mood", "--epochs", 4, "--batch-size", 8]
    assert train_command(*extra_args, "--method", "clark_reweighting", task_args=()) == 0
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "model"))
    predictions = pipeline(["the poet", "the baker"])
    assert [prediction["label"] for prediction in predictions] == ["glad", "sad"]


def test_train_does_not_replace_directory_with_unlisted_files(train_command, tmp_path, capsys):
    assert train_command() == 0
    (tmp_path / "model/notes.txt").write_text("user notes")
    assert train_command() == 1
    assert "contains notes.txt, which would be lost" in capsys.readouterr().err
    assert (tmp_path / "model/notes.txt").read_text() == "user notes"


@pytest.mark.parametrize(
    ("extra_args", "expected_message"),
    [
        (["--method", "peo"], "Did you mean 'poe'"),
        (["--groups", "negation"], "--groups has no effect"),
        (["--method", "dfr", "--groups", "genre"], "column 'genre'"),
        (["--method", "group_dro", "--groups", "premise"], "dev.jsonl has no row of the group"),
        (["--method", "repair"], "Run cfdebias repair"),
        (["--features", "extended"], "--features has no effect"),
        (["--method", "poe", "--features", "extnded"], "Did you mean 'extended'"),
    ],
)
def test_train_rejects_invalid_options_before_writing(
    train_command, tmp_path, capsys, extra_args, expected_message
):
    assert train_command(*extra_args) == 1
    assert expected_message in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["dev.jsonl", "train.jsonl"]


def test_train_rejects_challenge_set_as_validation(train_command, tmp_path, capsys):
    write_jsonl(tmp_path / "dev.jsonl", generate_nli_rows(30, "hans", challenge=True))
    assert train_command() == 1
    assert "as a challenge set does" in capsys.readouterr().err


def test_train_drops_validation_rows_that_are_in_training_set(train_command, tmp_path, capsys):
    leaked_rows = [
        {**row, "premise": row["premise"].upper()} for row in generate_nli_rows(96, "train")[:7]
    ]
    write_jsonl(tmp_path / "dev.jsonl", [*generate_nli_rows(30), *leaked_rows])
    assert train_command() == 0
    captured = capsys.readouterr()
    assert "dropped 7 row(s) that are also in" in captured.err
    assert "on 30 validation rows" in captured.out
    write_jsonl(tmp_path / "dev.jsonl", leaked_rows)
    assert train_command() == 1
    assert "Every row of" in capsys.readouterr().err


@pytest.mark.usefixtures("train_command")
def test_train_runs_documented_example(tmp_path, small_encoder, monkeypatch, capsys):
    section = (REPOSITORY_ROOT / "docs/models.md").read_text().partition("## Training one model")[2]
    shell_command, python_code = re.findall(r"^```\w+\n(.*?)^```", section, re.M | re.S)
    argv = shlex.split(shell_command.replace("\\\n", ""))
    argv[argv.index("--encoder") + 1] = small_encoder
    monkeypatch.chdir(tmp_path)
    assert main(argv[1:]) == 0
    exec(python_code, {})
    assert re.search(f"'label': '({'|'.join(NLI_CLASSES)})'", capsys.readouterr().out)


def test_check_runs_without_data_network_or_optional_libraries(small_encoder):
    launcher = [sys.executable, "-c", BLOCKED_IMPORTS_SCRIPT, BLOCKED_MODULES]
    process = subprocess.run(
        [*launcher, "check", "--encoder", small_encoder],
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (process.returncode, process.stderr) == (0, "")
    check_names = [line[:12].strip() for line in process.stdout.splitlines()[:-1]]
    assert check_names == [
        "software",
        "device",
        "training",
        "prediction",
        "stock model",
        "speed",
        "paper",
    ]
    assert "70 runs" in process.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_check_fails_if_visible_gpu_is_unusable(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert main(["check"]) == 1
    captured = capsys.readouterr()
    assert "pip install" in captured.err
    assert "ready" not in captured.out


def test_check_detects_fast_path_that_attends_to_padding(small_encoder, monkeypatch):
    layout_class = packed.TokenLayout
    monkeypatch.setattr(
        packed, "TokenLayout", lambda mask, _: layout_class(mask | True, mask.numel())
    )
    expected_message = "gradients differ from the stock model's"
    with pytest.raises(diagnostics.DiagnosticError, match=expected_message):
        diagnostics.check_fast_path_parity(small_encoder, CPU)
