"""Tests of CSV output."""

import csv

import pytest

from cfdebias import InputError
from cfdebias.io import write_rows

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")


def test_write_rows_rejects_unsupported_compression_suffix(tmp_path):
    with pytest.raises(InputError, match=r"\.csv or \.csv\.gz"):
        write_rows(tmp_path / "out.csv.xz", [["a"], ["b"]])
    assert not list(tmp_path.iterdir())


def test_write_rows_escapes_formulas(tmp_path):
    cells = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "a\r=1", "-1.5", "-2", "fine"]
    write_rows(tmp_path / "out.csv", [cells, cells])
    with (tmp_path / "out.csv").open(newline="") as stream:
        expected = [*(f"'{cell}" for cell in cells[:6]), "a\r=1", "-1.5", "-2", "fine"]
        assert list(csv.reader(stream)) == [expected, expected]
