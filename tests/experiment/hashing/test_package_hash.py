"""Which edits to the package's code rerun scoring or the report."""

import shutil
import subprocess
import sys

import pytest

from cfdebias.experiment.config import load_settings
from cfdebias.experiment.execution.rerun_triggers import STAMPED_RULE_SOURCES
from cfdebias.experiment.hashing import package_hash
from cfdebias.experiment.hashing.package_hash import find_package_files, hash_package_files
from cfdebias.experiment.keys import SCORING_CODE_PATTERNS, WorkflowKeys
from cfdebias.experiment.resources import PACKAGE_DIRECTORY
from cfdebias.experiment.runs import build_runs


@pytest.fixture
def package_copy(tmp_path, monkeypatch):
    """A copy of the package, from which the keys are computed."""
    ignore_patterns = shutil.ignore_patterns("__pycache__", "_workflow")
    directory = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "cfdebias", ignore=ignore_patterns)
    monkeypatch.setattr(package_hash, "PACKAGE_DIRECTORY", directory)
    monkeypatch.chdir(tmp_path)
    return directory


def append_newline(file):
    file.write_text(file.read_text() + "\n")


def test_reader_edit_changes_scores_key_but_not_training_key(package_copy):
    def compute_keys():
        workflow_keys = WorkflowKeys(load_settings({"experiment": "paper", "tasks": "qqp"}))
        run = build_runs(workflow_keys.settings)[0]
        return (
            workflow_keys.get_scores_key(run),
            workflow_keys.get_audit_key([run]),
            workflow_keys.get_training_key(run.training_spec),
        )

    for file in ("io/__init__.py", "core/built_in_tasks/qqp.toml", "datasets/splits.py"):
        before = compute_keys()
        append_newline(package_copy / file)
        assert [old == new for old, new in zip(before, compute_keys(), strict=True)] == [
            False,
            False,
            True,
        ]
    before = compute_keys()
    append_newline(package_copy / "experiment/report/plots.py")
    assert compute_keys() == before


@pytest.mark.parametrize(
    "file",
    [
        "render/templates/table.tex.j2",
        "experiment/report/published.csv",
        "stats/seed_intervals.py",
        "models/methods.py",
    ],
)
def test_report_hash_covers_data_files_and_other_packages(package_copy, file):
    before = hash_package_files(*STAMPED_RULE_SOURCES["report"])
    append_newline(package_copy / file)
    assert hash_package_files(*STAMPED_RULE_SOURCES["report"]) != before


def test_find_package_files_covers_every_loaded_module():
    patterns_by_step = {"score": SCORING_CODE_PATTERNS, **STAMPED_RULE_SOURCES}
    script = (
        "import importlib, sys\n"
        "for step in sys.argv[1:]:\n"
        "    importlib.import_module(f'cfdebias.experiment.steps.{step}')\n"
        "    module_names = [name for name in sys.modules if name.startswith('cfdebias.')]\n"
        "    print(*(sys.modules.pop(name).__file__ for name in module_names), sep='|')"
    )
    lines = subprocess.check_output(
        [sys.executable, "-c", script, *patterns_by_step], text=True
    ).splitlines()
    for patterns, line in zip(patterns_by_step.values(), lines, strict=True):
        loaded_files = {file for file in line.split("|") if not file.endswith("__init__.py")}
        assert loaded_files
        assert loaded_files <= set(map(str, find_package_files(*patterns)))


def test_hash_package_files_rejects_unmatched_pattern():
    with pytest.raises(FileNotFoundError, match=r"matches moved/\*\.py"):
        hash_package_files("core/*.py", "moved/*.py")


def test_word_list_edit_changes_logits_key_of_ignore_run(package_copy):
    def compute_keys():
        overrides = {"methods": [], "systems": {"blind": {"ignore": "gender"}}}
        workflow_keys = WorkflowKeys(
            load_settings({"experiment": "paper", "tasks": "qqp", **overrides})
        )
        run = build_runs(workflow_keys.settings)[0]
        return workflow_keys.get_logits_key(run, "paws"), workflow_keys.get_training_key(
            run.training_spec
        )

    before = compute_keys()
    append_newline(package_copy / "edits/word_lists/gender.txt")
    assert [old == new for old, new in zip(before, compute_keys(), strict=True)] == [False, True]
