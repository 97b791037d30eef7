"""Content keys: which changes retrain which runs."""

import os
import shutil
from collections import Counter
from pathlib import Path

import pytest

from cfdebias.experiment import keys
from cfdebias.experiment.config import load_settings
from cfdebias.experiment.hashing import source_hash
from cfdebias.experiment.runs import build_runs
from cfdebias.models import losses
from tests.helpers.data import generate_nli_rows, write_jsonl


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def compute_training_keys(**overrides):
    """Return the training keys of the experiment `paper`, by (task, system, seed)."""
    settings = load_settings({"experiment": "paper", **overrides})
    workflow_keys = keys.WorkflowKeys(settings)
    runs = [run for run in build_runs(settings) if run.training_spec]
    return {
        (run.task, run.system, f"seed{run.seed}"): workflow_keys.get_training_key(run.training_spec)
        for run in runs
    }


def find_retrained_systems(before, after):
    return {run_id[:2] for run_id in before if run_id in after and after[run_id] != before[run_id]}


def test_training_key_matches_first_release():
    """Conf-Reg depends on every preceding step. Only a change to REVISIONS may change its keys."""
    actual = [
        compute_training_keys()[task, "conf_reg", "seed1"] for task in ("mnli", "fever", "qqp")
    ]
    assert actual == ["8401a235f1", "ad7f90398e", "a91bea9090"]
    settings = load_settings({"experiment": "paper", "features": "weak_learner", "methods": "poe"})
    assert (
        keys.WorkflowKeys(settings).get_logits_key(build_runs(settings)[0], "dev_matched")
        == "948fdfe2db"
    )


def test_released_losses_match_current_source():
    """After an edit that should retrain all users' runs, remove the loss from RELEASED_LOSSES."""
    for key, name in keys.RELEASED_LOSSES.items():
        assert source_hash.ParsedCallable(f"cfdebias.models.losses:{name}").key == key


def test_paper_experiment_has_70_training_jobs():
    assert Counter(task for task, *_ in compute_training_keys()) == {
        "mnli": 30,
        "fever": 20,
        "qqp": 20,
    }


@pytest.mark.parametrize(
    "overrides",
    [
        {"seeds": [1, 2, 3, 4, 5, 6]},
        {"methods": ["poe", "conf_reg", "learned_mixin"]},
        {"tasks": ["qqp"]},
        {"sharpness": "off", "budget": 2, "data_note": "A note."},
        {"hub_models": [], "threads": 1, "jobs_per_gpu": 3, "keep_weights": False},
        {"precision": "bf16", "shortcuts": "auto", "tolerance": 1},
        {"systems": {"other": {"method": "poe", "epochs": 1, "encoder": "another"}}},
        {"results_dir": "elsewhere"},
        {"test_rows": 100},
        {"seeds": ["1"], "learning_rate": {"mnli": "5e-5"}},
    ],
)
def test_training_key_ignores_unrelated_settings(overrides):
    before = compute_training_keys()
    after = compute_training_keys(**overrides)
    assert before.keys() & after.keys()
    assert find_retrained_systems(before, after) == set()


@pytest.mark.parametrize(
    ("name", "value"), [("learning_rate", 1e-4), ("train_rows", "900"), ("batch_size", 16)]
)
def test_training_key_changes_only_for_overridden_task(name, value):
    after = compute_training_keys(**{name: {"qqp": value}})
    changed = find_retrained_systems(compute_training_keys(), after)
    assert changed == {("qqp", method) for method in ("baseline", "reweighting", "poe", "conf_reg")}
    assert compute_training_keys(tasks="qqp", **{name: value}).items() <= after.items()


@pytest.mark.parametrize("features", ["extended", "second_sentence", "weak_learner"])
def test_training_key_of_baseline_ignores_bias_model(features):
    changed = find_retrained_systems(
        compute_training_keys(), compute_training_keys(features={"fever": features})
    )
    assert changed == {("fever", method) for method in ("reweighting", "poe", "conf_reg")}


def test_training_key_depends_only_on_training_data_content(tmp_path):
    train_path = write_jsonl(tmp_path / "data/mnli/train.jsonl", generate_nli_rows(20))
    before = compute_training_keys(data_dir="data")
    os.utime(train_path, (0, 0))
    shutil.copytree("data", "copy")
    write_jsonl(tmp_path / "copy/mnli/hans.jsonl", generate_nli_rows(5))
    assert compute_training_keys(data_dir="copy") == before
    write_jsonl(train_path, generate_nli_rows(21))
    assert {
        task for task, _ in find_retrained_systems(before, compute_training_keys(data_dir="data"))
    } == {"mnli"}


def test_training_key_changes_with_revision(monkeypatch):
    before = compute_training_keys()
    assert len(find_retrained_systems(before, compute_training_keys(training_revision=1))) == 14
    monkeypatch.setitem(keys.REVISIONS, "train", 99)
    assert len(find_retrained_systems(before, compute_training_keys())) == 14


def test_training_key_is_shared_by_equivalent_systems():
    systems = {
        "focal_1": {"method": "focal", "params": {"gamma": 1}},
        "again": {"method": "focal", "params": {"gamma": 1.0}},
        "focal_2": {"method": "focal", "params": {"gamma": 2}},
        "other_bias_model": {"method": "baseline", "features": "second_sentence"},
        "slow": {"learning_rate": {"qqp": 1e-6}},
    }
    training_keys = compute_training_keys(systems=systems, seeds=[1])
    mnli_keys = {system: key for (task, system, _), key in training_keys.items() if task == "mnli"}
    assert mnli_keys["focal_1"] == mnli_keys["again"] != mnli_keys["focal_2"] == mnli_keys["focal"]
    assert mnli_keys["other_bias_model"] == mnli_keys["slow"] == mnli_keys["baseline"]
    assert training_keys["qqp", "slow", "seed1"] != training_keys["qqp", "baseline", "seed1"]


def test_logits_key_distinguishes_bf16():
    def compute_logits_key(precision):
        settings = load_settings({"experiment": "existing", "precision": precision})
        return keys.WorkflowKeys(settings).get_logits_key(build_runs(settings)[0], "hans")

    assert compute_logits_key("auto") == compute_logits_key("fp32") != compute_logits_key("bf16")


LOSS_MODULE_SOURCE = '''
"""Old docstring."""
import logging
import torch

log = logging.getLogger(__name__)
RATE = 2
TABLE = {"a": 10}


class LossClass:
    """Old docstring."""

    size = 14
    """Old docstring."""

    def __call__(self, p):
        """Old docstring."""
        return self.size * p


def scaled(p):
    """Old docstring."""
    return RATE * p


def with_table(p):
    return torch.exp(TABLE["a"] * p)


def unused(p):
    return 24


if __name__ == "__main__":
    result = scaled(16)
'''


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("RATE = 2", "RATE = 3", {"scaled"}),
        ("14", "99", {"LossClass"}),
        ("10", "99", {"with_table"}),
        ("import torch", "import numpy as torch", {"with_table"}),
        *((number, "99", set()) for number in ("16", "24")),
        ("\ndef ", "\n# A comment.\ndef ", set()),
        ("Old docstring", "New docstring", set()),
        ('"""Old docstring."""', "", set()),
    ],
)
def test_training_key_changes_only_for_reachable_edits(tmp_path, old, new, expected):
    names = ["scaled", "with_table", "LossClass"]
    settings = {
        "losses": {name: f"key_losses:{name}" for name in names},
        "methods": [*names, "poe"],
    }

    def compute_keys_with_replacement(text):
        (tmp_path / "key_losses.py").write_text(LOSS_MODULE_SOURCE.replace(old, text))
        return compute_training_keys(**settings, tasks="qqp", seeds=1)

    assert {
        system
        for _, system in find_retrained_systems(
            compute_keys_with_replacement(old), compute_keys_with_replacement(new)
        )
    } == expected


@pytest.fixture
def loss_editor(tmp_path, monkeypatch):
    """The built-in losses' source, and a function that lists the systems that an edit retrains."""
    (tmp_path / "derived_loss.py").write_text(
        "from cfdebias.models.losses import product_of_experts as poe\ndef custom(p): return poe(p)"
    )
    settings = {"tasks": "mnli", "seeds": 1, "losses": {"custom": "derived_loss:custom"}}
    settings["systems"] = {"custom": {"method": "custom"}}
    before = compute_training_keys(**settings)
    find_source_file = source_hash._find_source_file

    def apply_edit(**module_sources):
        files = {f"cfdebias.models.{name}": tmp_path / f"{name}.py" for name in module_sources}
        for file in files.values():
            file.write_text(module_sources[file.stem])
        monkeypatch.setattr(
            source_hash, "_find_source_file", lambda name: files.get(name) or find_source_file(name)
        )
        return {
            system
            for _, system in find_retrained_systems(before, compute_training_keys(**settings))
        }

    return Path(losses.__file__).read_text(), apply_edit


def test_training_key_changes_with_built_in_loss_code(loss_editor):
    source, apply_edit = loss_editor
    assert apply_edit(losses=source.replace("** gamma", "** (gamma + 1)")) == {"focal"}
    assert apply_edit(losses=source.replace("+ batch.log_bias)", "+ 2 * batch.log_bias)")) == {
        "poe",
        "custom",
    }
    bias_error_users = {"focal", "clark_reweighting", "conf_reg"}
    assert apply_edit(losses=source.replace(".expm1()", ".exp()")) == bias_error_users


def test_training_key_ignores_built_in_loss_docstrings(loss_editor):
    source, apply_edit = loss_editor
    reworded_source = source.replace("Eq. 17.", "Equation 17.").replace(
        "-> Tensor:", ":  # a comment"
    )
    assert apply_edit(losses=reworded_source) == set()
    assert apply_edit(losses=source.replace("(Sagawa et al., 2020)", "")) == set()


def test_group_dro_hash_maps_to_third_release():
    current_hash = source_hash.ParsedCallable("cfdebias.models.losses:GroupDRO").key
    assert keys.RELEASED_LOSS_HASHES[current_hash] == "a51bed9102"
