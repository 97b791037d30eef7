"""The start-up of `main`, and the messages that it prints for operating system errors."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cfdebias.cli import main
from cfdebias.core.storage import write_atomically


def run_failing_command(handler, output, monkeypatch, capsys):
    """Run `handler` as a command with `-o output`, and return the error message."""
    monkeypatch.setattr("cfdebias.cli._dispatch_command", lambda _: handler())
    assert main(["predict", "rows.csv", "--model", "model", "-o", output]) == 1
    return capsys.readouterr().err.removeprefix("error: ").strip()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_main_names_input_file_that_fails_during_write(monkeypatch, capsys):
    def read_during_write():
        with write_atomically("out.csv"):
            Path("vocab.txt").read_text()

    message = run_failing_command(read_during_write, "out.csv", monkeypatch, capsys)
    assert message == "Cannot access vocab.txt: No such file or directory. Check the path."


@pytest.mark.parametrize("failed_name", ["out.csv", "plot.png"])
def test_main_names_target_of_temporary_file(failed_name, monkeypatch, capsys):
    def deny_write():
        with write_atomically(failed_name) as temporary_path:
            raise OSError(errno.EACCES, "Permission denied", str(temporary_path))

    expected_path = Path(failed_name).resolve()
    message = run_failing_command(deny_write, "out.csv", monkeypatch, capsys)
    assert message == f"Cannot write {expected_path}: Permission denied. Check the path."


def test_main_names_output_parent_that_is_a_file(monkeypatch, capsys):
    Path("parent").touch()
    output = "parent/out.csv"
    message = run_failing_command(write_atomically(output).__enter__, output, monkeypatch, capsys)
    assert message.startswith(f"Cannot access {Path.cwd()}/parent: ")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (
            OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
            "Cannot write out.csv: No space left on device. Free some disk space.",
        ),
        (OSError("The tokenizer is missing."), "The tokenizer is missing."),
    ],
)
def test_main_reports_error_without_filename(error, expected, monkeypatch, capsys):
    def raise_error():
        raise error

    assert run_failing_command(raise_error, "out.csv", monkeypatch, capsys) == expected


def test_help_imports_no_third_party_library():
    command = [sys.executable, "-X", "importtime", "-m", "cfdebias", "--help"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "cfdebias.cli.parser" in imported_modules
    assert imported_modules.isdisjoint({"numpy", "pandas", "pydantic", "torch", "yaml"})
