"""A model's checksum covers every byte of its files, and each file is hashed once."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest

from cfdebias import InputError
from cfdebias.experiment.config import load_settings
from cfdebias.experiment.hashing import checksums
from cfdebias.experiment.hashing.checksums import SourceChecksums, verify_source_checksums
from cfdebias.experiment.keys import WorkflowKeys
from cfdebias.experiment.runs import build_runs
from tests.helpers.data import NLI_CLASSES, generate_nli_rows, save_classifier, write_jsonl
from tests.helpers.workflow import parse_job_counts, run_workflow


@pytest.fixture
def model_directory(tmp_path, monkeypatch):
    """A directory with a model's file names. File checksums are cached immediately."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checksums, "MTIME_RESOLUTION_SECONDS", -1)
    (tmp_path / "model/encoder").mkdir(parents=True)
    for name in ("model.safetensors", "config.json", "vocab.txt", "encoder/model.safetensors"):
        (tmp_path / "model" / name).write_bytes(bytes(100_000))
    return tmp_path / "model"


def change_last_byte(file):
    """Modify `file` in place and keep its size and modification time, as `cp -p` would."""
    original_stat = file.stat()
    while file.stat().st_ctime_ns == original_stat.st_ctime_ns:
        with file.open("r+b") as stream:
            stream.seek(-1, os.SEEK_END)
            stream.write(b"\1")
    os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


def compute_logits_key(name):
    settings = load_settings({"experiment": "existing", "hub_models": name})
    return WorkflowKeys(settings).get_logits_key(build_runs(settings)[0], "hans")


@pytest.mark.parametrize(
    "file", ["model.safetensors", "config.json", "vocab.txt", "encoder/model.safetensors"]
)
def test_logits_key_changes_with_one_byte_of_any_model_file(model_directory, file):
    original_key = compute_logits_key("model")
    assert (
        compute_logits_key(str(shutil.copytree(model_directory, model_directory.with_name("copy"))))
        == original_key
    )
    change_last_byte(model_directory / file)
    assert compute_logits_key("model") != original_key


def test_logits_key_of_adapter_covers_base_model(model_directory, tmp_path):
    (tmp_path / "adapter").mkdir()
    adapter_config = {"base_model_name_or_path": "model"}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(adapter_config))
    original_key = compute_logits_key("adapter")
    change_last_byte(model_directory / "model.safetensors")
    assert compute_logits_key("adapter") != original_key


def test_logits_key_differs_from_third_release_only_for_local_models(model_directory):
    """Version 0.3 could store stale logits under these keys, unless the model was on the Hub."""
    assert compute_logits_key("model") != "8442e20be2"
    assert compute_logits_key("facebook/bart-large-mnli") == "78bde2e073"


def test_verify_source_checksums_rehashes_only_modified_files(
    model_directory, tmp_path, monkeypatch
):
    hashed_filenames = []
    compute_file_sha256 = checksums.compute_file_sha256

    def record_and_hash(file):
        hashed_filenames.append(file.name)
        return compute_file_sha256(file)

    monkeypatch.setattr(checksums, "compute_file_sha256", record_and_hash)
    source_checksums = SourceChecksums(tmp_path / "checksums")
    source_checksums.get_checksum(model_directory)
    for _ in range(3):
        verify_source_checksums(source_checksums.save())
    assert len(hashed_filenames) == 4
    change_last_byte(model_directory / "vocab.txt")
    with pytest.raises(InputError, match="model changed while the workflow was running"):
        verify_source_checksums(source_checksums.save())
    assert hashed_filenames[4:] == ["vocab.txt"]


def test_get_checksum_does_not_cache_recently_written_file(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "MTIME_RESOLUTION_SECONDS", 600)
    SourceChecksums(tmp_path / "checksums").get_checksum(model_directory)
    assert not (tmp_path / "checksums").exists()


@pytest.mark.workflow
def test_workflow_reruns_model_with_changed_embeddings(tmp_path):
    """The prediction cache that the job for the previous weights left must not be reused."""
    import torch
    import transformers

    model_directory = save_classifier(tmp_path / "model", NLI_CLASSES)
    rows = generate_nli_rows(30)
    write_jsonl(tmp_path / "data/mnli/hans.jsonl", rows)
    settings = ["experiment=existing", "hub_models=model", "generated_rows=64", "data_dir=data"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    texts = ([row[name] for row in rows] for name in ("premise", "hypothesis"))
    batch = tokenizer(*texts, padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory).eval()
    logits_per_run = []
    for _ in range(2):
        output = run_workflow(tmp_path, "--until", "predict", "--config", *settings, "threads=1")
        assert parse_job_counts(output)["predict"] == 3
        newest_logits_path = max(
            tmp_path.glob("results/existing/runs/**/hans-*.gz"), key=os.path.getmtime
        )
        logits_per_run.append(pd.read_csv(newest_logits_path)[NLI_CLASSES].to_numpy())
        with torch.no_grad():
            np.testing.assert_allclose(logits_per_run[-1], model(**batch).logits, atol=1e-3)
            model.get_input_embeddings().weight[128:] *= -1  # all but its first 4,096 values
        model.save_pretrained(model_directory)
    assert np.abs(logits_per_run[0] - logits_per_run[1]).max() > 0.1
