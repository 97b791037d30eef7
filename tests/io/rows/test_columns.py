"""Tests of inferring the text columns."""

import pytest

from cfdebias import InputError
from cfdebias.core.tasks import load_task
from cfdebias.io import read_labeled_dataset
from tests.helpers.io_samples import NLI_ROWS, NLI_SCORES, REVIEW_ROWS
from tests.helpers.readers import fit_and_parse_input

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")


def test_headerless_file_requires_column_indices(file_writer):
    rows = file_writer(NLI_ROWS, "a.tsv", sep="\t", header=False)
    with pytest.raises(InputError, match="add a header"):
        fit_and_parse_input(rows, NLI_SCORES)
    assert (
        fit_and_parse_input(rows, NLI_SCORES, first="0", second="1", label="2").gold_labels
        == NLI_ROWS.label.tolist()
    )
    with pytest.raises(InputError, match="numbered from 0"):
        fit_and_parse_input(rows, NLI_SCORES, first="1", second="2")


def test_text_count_must_match_task():
    with pytest.raises(InputError, match=r"1 text\(s\) per row.*takes 2.*--text"):
        fit_and_parse_input(REVIEW_ROWS, NLI_SCORES)


@pytest.mark.parametrize(
    ("content", "text_count"),
    [
        ("", None),
        ("texts: 1", 1),
        ("columns: [a]", 1),
        ("columns: [a, b]", 2),
        ("texts: 1\ncolumns: [a, b]", 1),
    ],
)
def test_text_count_comes_from_task_file_or_data(file_writer, content, text_count):
    task = load_task(file_writer(f"classes: [negative, positive]\n{content}", "moods.yaml"))
    assert (task.texts, task.bias_class) == (text_count, "negative")
    rows = REVIEW_ROWS.assign(a=REVIEW_ROWS.text, b=REVIEW_ROWS.label)
    assert read_labeled_dataset(rows, task)[0].texts == (text_count or 1)
