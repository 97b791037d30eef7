"""Tests of splitting text files into rows and cells."""

import pytest

from tests.helpers.io_samples import NLI_SCORES, SENTIMENT_CLASSES, SINGLE_TEXTS, build_labeled_rows
from tests.helpers.readers import parse_input_rows, parse_with_debiaser

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")


def test_quoted_line_break_joins_complete_looking_lines(file_writer):
    rows = file_writer('premise,hypothesis\n"Dear cook, hello\nand goodbye",B\nC,D\n')
    assert parse_with_debiaser(rows, NLI_SCORES[:2]).texts == [
        ("Dear cook, hello\nand goodbye", "B"),
        ("C", "D"),
    ]


@pytest.mark.parametrize(
    "lines",
    [
        ["the ferry left", "well, it waited", "no boat"],
        ["yes, it left", "no, it waited"],
        ['"Stop," she said', '"open', "a; b | c", 'shut"', "1,000 boats"],
        ["It cost $1,000 and I loved it", "It cost $2,000 and I hated it"],
        ["text", "sep=,", "a\tb", "c\x1fd"],
        ["<html> is a tag"],
        ["[sic] it left", "{name} waited"],
    ],
)
def test_text_0_reads_each_txt_line_unsplit(cli, lines):
    cli.write_input("a.txt", "\n".join(lines))
    cli.write_input(
        "constant.py", "def model(texts):\n    return [{'a': 0.4, 'b': 0.6}] * len(texts)"
    )
    for options in ("", "--scores a,b"):
        assert cli.run(f"predict a.txt --text 0 --model constant:model {options}") == 0, cli.stderr
        assert len(cli.stdout.splitlines()) == 1 + len(lines)
    assert parse_input_rows("a.txt", None, text="0").texts == list(zip(lines))


@pytest.mark.parametrize("delimiter", ",\t")
def test_txt_file_is_delimited_if_another_column_is_named(cli, delimiter):
    cli.write_input(
        "a.txt",
        build_labeled_rows(SENTIMENT_CLASSES).to_csv(sep=delimiter, header=False, index=False),
    )
    assert parse_input_rows("a.txt", None, text="0", label="1").texts == list(zip(SINGLE_TEXTS))
