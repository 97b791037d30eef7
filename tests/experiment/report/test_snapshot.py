"""Snapshots of an experiment that include its logits."""

import json
import shutil

import pytest

from cfdebias import InputError
from cfdebias.cli import main
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.experiment.inputs import find_imported_runs
from cfdebias.experiment.report import snapshot
from cfdebias.experiment.report.manifest import LOGITS_INDEX, SCORE_FILES
from tests.helpers.experiment_results import LAPTOP_DIRECTORY


@pytest.fixture(autouse=True)
def _disable_report(monkeypatch):
    monkeypatch.setattr(snapshot, "write_report", lambda directory: None)


def write_experiment(parent_directory, *runs):
    """Write a finished experiment with seed 2 of each (task, model, method) in `runs`.

    Each logits file contains its own name, `<index in runs>-<split>`.
    """
    directory = parent_directory / "run"
    (directory / "work").mkdir(parents=True)
    for name in SCORE_FILES:
        shutil.copy(LAPTOP_DIRECTORY / name, directory)
    entries = []
    for index, (task, model, method) in enumerate(runs):
        splits = () if method == "imported" else BUILT_IN_TASKS[task].scored_splits
        logits_files = {split: f"{index}-{split}" for split in splits}
        for file in logits_files.values():
            (directory / file).write_text(file)
        entries.append(
            {"task": task, "model": model, "method": method, "seed": 2, "logits": logits_files}
        )
    (directory / LOGITS_INDEX).write_text(json.dumps(entries))
    return directory


def test_snapshot_command_writes_logits_in_logits_dir_layout(tmp_path):
    hub_runs = [("mnli", model, "existing") for model in ("a/large", "a/base", "b/base")]
    directory = write_experiment(
        tmp_path, ("mnli", "tiny", "poe"), *hub_runs, ("mnli", "external", "imported")
    )
    assert main(["snapshot", str(directory), "-o", str(tmp_path / "snapshot"), "--logits"]) == 0
    runs = find_imported_runs([tmp_path / "snapshot/logits"], [BUILT_IN_TASKS["mnli"]])
    assert {(run.model, run.seed): run.files["hans"].read_text() for run in runs} == {
        ("poe", 2): "0-hans",
        ("large", 2): "1-hans",
        ("a-base", 2): "2-hans",
        ("b-base", 2): "3-hans",
    }


def test_take_snapshot_separates_tasks_with_same_split_name(tmp_path):
    directory = write_experiment(tmp_path, ("fever", "tiny", "poe"), ("qqp", "tiny", "poe"))
    snapshot.take_snapshot(directory, tmp_path / "snapshot", include_logits=True)
    actual = {
        path.parts[-3]: path.read_text()
        for path in tmp_path.glob("snapshot/logits/*/seed2/dev.csv.gz")
    }
    assert actual == {"poe-fever": "0-dev", "poe-qqp": "1-dev"}


@pytest.mark.parametrize(
    ("missing_file", "message"), [("0-hans", "is missing"), (LOGITS_INDEX, "no valid index")]
)
def test_take_snapshot_writes_nothing_if_logits_are_missing(tmp_path, missing_file, message):
    directory = write_experiment(tmp_path, ("mnli", "tiny", "poe"))
    (directory / missing_file).unlink()
    with pytest.raises(InputError, match=message):
        snapshot.take_snapshot(directory, tmp_path / "snapshot", include_logits=True)
    assert not (tmp_path / "snapshot").exists()
