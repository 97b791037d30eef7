"""Tests of the files that `write_atomically` leaves when its writer fails or is killed."""

import errno
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from cfdebias.core import storage

# Writes the directory argv[1], and exits without cleanup when it calls the function argv[2].
INTERRUPTED_WRITE_SCRIPT = """
import os, shutil, sys
from cfdebias.core import storage
with storage.write_atomically(sys.argv[1]) as temporary_path:
    temporary_path.mkdir()
    (temporary_path / "weights").write_text("new")
    module, function = sys.argv[2].split(".")
    setattr(sys.modules[module], function, lambda *_: os._exit(9))
"""


@pytest.fixture
def model_directory(tmp_path):
    storage.write_text(tmp_path / "model" / "weights", "old")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("exit_function", "expected"),
    [("os.fsync", "old"), ("os.replace", "old"), ("shutil.rmtree", "new")],
)
def test_recover_interrupted_writes_leaves_complete_directory(
    model_directory, exit_function, expected
):
    command = [sys.executable, "-c", INTERRUPTED_WRITE_SCRIPT, model_directory, exit_function]
    assert subprocess.run(command).returncode == 9
    assert len(os.listdir(model_directory.parent)) == 2
    storage.recover_interrupted_writes(model_directory)
    assert os.listdir(model_directory.parent) == ["model"]
    assert (model_directory / "weights").read_text() == expected


def test_write_atomically_restores_directory_after_failed_rename(model_directory, monkeypatch):
    def raise_io_error(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "replace", raise_io_error)
    with (
        pytest.raises(OSError, match="Input/output"),
        storage.write_atomically(model_directory) as temporary_path,
    ):
        temporary_path.mkdir()
    assert os.listdir(model_directory.parent) == ["model"]
    assert (model_directory / "weights").read_text() == "old"


def test_write_atomically_removes_temporary_paths_of_dead_processes_only(model_directory):
    subprocess.run([sys.executable, "-c", INTERRUPTED_WRITE_SCRIPT, model_directory, "os.fsync"])
    with storage.write_atomically(model_directory) as outer_path:
        outer_path.mkdir()
        with storage.write_atomically(model_directory) as inner_path:
            inner_path.mkdir()
        assert sorted(os.listdir(model_directory.parent)) == [outer_path.name, "model"]


def test_write_atomically_converts_safetensors_error_to_os_error(tmp_path):
    with (
        pytest.raises(FileNotFoundError, match="model"),
        storage.write_atomically(tmp_path / "model") as temporary_path,
    ):
        safetensors.numpy.save_file(
            {"a": np.zeros(1)}, temporary_path / "absent" / "model.safetensors"
        )
