"""Editing a helper retrains a user's loss, however the loss reaches that helper."""

import importlib
import sys

import pytest

from tests.helpers.user_code import (
    CASES,
    add_docstrings,
    compute_training_key,
    prepare_directory,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    prepare_directory(tmp_path, monkeypatch)


def evaluate_loss():
    """Import the user's modules again, and return the value of the loss."""
    for name in [name for name in sys.modules if name.startswith("u_")]:
        del sys.modules[name]
    return importlib.import_module("u_loss").loss(None)


@pytest.mark.parametrize("name", CASES)
def test_training_key_changes_with_edit_of_any_reachable_code(name):
    key = compute_training_key(CASES[name])
    assert evaluate_loss() == 111
    assert compute_training_key(CASES[name], "111", "222") != key
    assert evaluate_loss() == 222


@pytest.mark.parametrize("name", CASES)
def test_training_key_ignores_docstrings_and_comments(name):
    assert compute_training_key(CASES[name]) == compute_training_key(add_docstrings(CASES[name]))


def test_training_key_ignores_module_that_is_not_imported():
    assert compute_training_key(CASES["getattr"]) == compute_training_key(
        {**CASES["getattr"], "u_plots": "SIZE = 3"}
    )
