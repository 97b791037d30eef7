"""Runs that versions 0.1 to 0.3 trained with a user's code are reused until it changes."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from cfdebias import InputError
from tests.helpers.data import REPOSITORY_ROOT
from tests.helpers.user_code import (
    CASES,
    DIRECT_CASES,
    LOSS_SETTINGS,
    STATE_SOURCE,
    add_docstrings,
    build_case,
    compute_training_key,
    prepare_directory,
)

# The training key of each of USAGES under version 0.3.0.
THIRD_RELEASE_KEYS = json.loads(
    (REPOSITORY_ROOT / "tests/stored/user-code-keys-0.3.0.json").read_text()
)
BUILT_IN_IMPORT_CASE = build_case(
    "from cfdebias.models.losses import GroupDRO, Prediction, cross_entropy",
    "(GroupDRO, Prediction, cross_entropy, 111)",
)
# The settings and modules for other uses of custom code: a bias feature, and an edit for `repair`.
OTHER_USAGES = {
    "a feature": ({"tasks": "own.yaml", "methods": "poe"}, CASES["one file"]),
    "a feature and a loss": ({"tasks": "own.yaml", **LOSS_SETTINGS}, CASES["a module's function"]),
    "an edit": (
        {"methods": [], "systems": {"r": {"method": "repair", "ignore": "u_loss:loss"}}},
        CASES["one file"],
    ),
    "a loss that uses ours": (LOSS_SETTINGS, BUILT_IN_IMPORT_CASE),
}
USAGES = {**{name: (LOSS_SETTINGS, modules) for name, modules in CASES.items()}, **OTHER_USAGES}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    prepare_directory(tmp_path, monkeypatch)


def write_finished_run(key, task="qqp", seconds_ago=-60):
    """Write the `training.json` of a run with `key`, by default newer than the modules."""
    record_path = Path(f"results/paper/runs/{task}/mine/seed1-{key}/training.json")
    record_path.parent.mkdir(parents=True)
    record_path.write_text("{}")
    os.utime(record_path, (time.time() - seconds_ago,) * 2)
    return record_path


@pytest.mark.parametrize("name", USAGES)
def test_third_release_run_is_reused_until_code_is_edited(name):
    overrides, modules = USAGES[name]
    write_finished_run(THIRD_RELEASE_KEYS[name], "own" if "tasks" in overrides else "qqp")
    assert compute_training_key(modules, "111", "222", overrides) != THIRD_RELEASE_KEYS[name]
    assert compute_training_key(modules, overrides=overrides) == THIRD_RELEASE_KEYS[name]
    assert (
        compute_training_key(add_docstrings(modules), overrides=overrides)
        == THIRD_RELEASE_KEYS[name]
    )
    assert compute_training_key(modules, "111", "222", overrides) != THIRD_RELEASE_KEYS[name]


@pytest.mark.parametrize("name", DIRECT_CASES)
def test_second_release_run_is_reused(name):
    released_key, modules = DIRECT_CASES[name]
    write_finished_run(released_key)
    assert compute_training_key(modules) == released_key


RECONFIGURED_CASE = build_case(
    "from u_help import configure, weight\nconfigure(222)", "weight()", u_help=STATE_SOURCE
)
UNCONFIGURED_CASE = build_case(
    "from u_help import configure, weight", "weight()", u_help=STATE_SOURCE
)


def test_reused_run_is_retrained_after_edit_that_legacy_key_misses():
    write_finished_run(
        THIRD_RELEASE_KEYS["unconfigured"], seconds_ago=60
    )  # older than the modules, as after a Git checkout
    assert compute_training_key(UNCONFIGURED_CASE) == THIRD_RELEASE_KEYS["unconfigured"]
    assert compute_training_key(RECONFIGURED_CASE) != THIRD_RELEASE_KEYS["unconfigured"]


def test_unhashed_edit_before_upgrade_fails_until_record_is_touched():
    record_path = write_finished_run(THIRD_RELEASE_KEYS["unconfigured"], seconds_ago=60)
    with pytest.raises(InputError, match="modified since") as error_info:
        compute_training_key(RECONFIGURED_CASE)
    assert not list(record_path.parent.glob("key-*"))
    subprocess.run(re.search("`(.*)`", str(error_info.value))[1], shell=True, check=True)
    assert compute_training_key(RECONFIGURED_CASE) == THIRD_RELEASE_KEYS["unconfigured"]


def test_first_release_run_is_reused_despite_unhashed_module():
    write_finished_run("9e73696d13")
    assert compute_training_key(CASES["a module's function"]) == "9e73696d13"
    assert compute_training_key(CASES["a module's function"], "111", "222") != "9e73696d13"
