"""Fixtures for the tests of `cfdebias.io`."""

import json
import shlex

import pandas as pd
import pytest

from cfdebias.cli import main
from tests.helpers.io_files import HEADER, ROWS, set_chunk_rows, to_records
from tests.helpers.io_samples import (
    ROW_IDS,
    SENTIMENT_CLASSES,
    build_correct_probs,
    build_labeled_rows,
)


@pytest.fixture
def file_writer(tmp_path):
    """A function that writes a DataFrame as CSV, a string unchanged, and anything else as JSON."""

    def write_content(content, name="a.csv", **csv_options):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(**{"index": False, **csv_options})
        elif not isinstance(content, str):
            lines = content if name.endswith(".jsonl") else [content]
            content = "\n".join(map(json.dumps, lines))
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return write_content


class CliRunner:
    """Runs `cfdebias` in the working directory, and keeps the last `stdout` and `stderr`."""

    def __init__(self, file_writer, capsys):
        self.file_writer = file_writer
        self.capsys = capsys

    def write_input(self, name, content):
        """Write `content` to the file `name` in the working directory, and return `name`."""
        return self.file_writer(content, name).name

    def run(self, arguments):
        """Run the command line `arguments`, and return the exit status."""
        exit_status = main(shlex.split(arguments))
        self.stdout, self.stderr = self.capsys.readouterr()
        return exit_status

    def get_accuracy(self, arguments):
        """Return the accuracy in percent that `audit` reports for `arguments`."""
        assert self.run(f"audit {arguments} --json") == 0, self.stderr
        return json.loads(self.stdout)["accuracy"]

    def is_fixed_by(self, arguments, *options):
        """Return whether `audit` reports 100% accuracy and no warning with all `options` added.

        Before each option is added, the command must fail with a message that suggests it.
        """
        for option in options:
            assert self.run(f"audit {arguments}") == 1
            assert option in self.stderr
            arguments += f" {option}"
        return self.get_accuracy(arguments) == 100 and "warning" not in self.stderr


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, file_writer):
    """A `CliRunner` in a directory with the sentiment files rows.csv, ids.csv and probs.csv."""
    monkeypatch.chdir(tmp_path)
    runner = CliRunner(file_writer, capsys)
    runner.write_input("rows.csv", build_labeled_rows(SENTIMENT_CLASSES))
    runner.write_input("ids.csv", build_labeled_rows(SENTIMENT_CLASSES).assign(id=ROW_IDS))
    runner.write_input("probs.csv", build_correct_probs(SENTIMENT_CLASSES))
    return runner


@pytest.fixture
def records():
    """The rows of `tests.helpers.io_files` as dictionaries."""
    return to_records([HEADER, *ROWS])


@pytest.fixture
def small_chunks(monkeypatch):
    """A chunk size of two rows, so that small inputs span several chunks."""
    set_chunk_rows(monkeypatch, 2)
