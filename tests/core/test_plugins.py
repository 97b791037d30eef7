"""Tests of loading user-defined functions and classes by import path."""

import logging

import pytest

from cfdebias import InputError
from cfdebias.core import plugins

PLUGIN_SOURCE = """
from functools import partial
from os import system

def scale_batch(batch, by=1):
    return by * batch

class ShiftedLoss:
    def __init__(self, by):
        self.by = by

    def __call__(self, batch):
        return batch + self.by

double_batch = partial(scale_batch, by=2)
"""


@pytest.fixture(autouse=True)
def plugin_module(tmp_path, monkeypatch):
    (tmp_path / "custom_plugins.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)


def test_load_loss_passes_params_to_function_or_constructor():
    assert plugins.load_loss("custom_plugins:scale_batch", {"by": 3})(5) == 15
    assert plugins.load_loss("custom_plugins:ShiftedLoss", {"by": 3})(5) == 8
    assert plugins.load_loss("custom_plugins:double_batch", {})(5) == 10
    with pytest.raises(InputError, match=r"cannot take the params.*'by'"):
        plugins.load_loss("custom_plugins:ShiftedLoss", {})


@pytest.mark.parametrize("import_path", ["builtins:exec", "os.path:join", "custom_plugins:system"])
def test_load_function_rejects_standard_library(import_path):
    with pytest.raises(InputError, match="standard library"):
        plugins.load_function(import_path)


def test_load_function_logs_module_import_once(caplog):
    with caplog.at_level(logging.INFO, "cfdebias.plugins"):
        for _ in range(2):
            plugins.load_function("custom_plugins:scale_batch")
    assert caplog.messages == [
        "Importing the module custom_plugins, for custom_plugins:scale_batch."
    ]
