"""Tests of cells that hold all scores of a row."""

import pandas as pd
import pytest

from tests.helpers.data import NLI_CLASSES
from tests.helpers.io_samples import NLI_ROWS, PROB_LISTS, assert_probs_close, build_ranked_entries
from tests.helpers.readers import fit_and_parse_input

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")


@pytest.mark.parametrize("keys", [("Name", "Score"), ("label", "confidence"), ("class", "prob")])
def test_ranked_entries_are_parsed_with_alternative_keys(keys):
    assert_probs_close(
        fit_and_parse_input(
            NLI_ROWS, [{"Classes": build_ranked_entries(row, keys=keys)} for row in PROB_LISTS]
        )
    )


@pytest.mark.parametrize("key", ["label", "displayNames"])
def test_class_list_names_sorted_score_list(key):
    ranked_scores = [pd.Series(row, NLI_CLASSES).sort_values(ascending=False) for row in PROB_LISTS]
    assert_probs_close(
        fit_and_parse_input(
            NLI_ROWS, [{key: list(row.index), "probs": list(row)} for row in ranked_scores]
        )
    )


def test_input_tokens_do_not_name_scores():
    records = [
        {"probs": row, "tokens": list("abcdef"[: 3 + i % 4])} for i, row in enumerate(PROB_LISTS)
    ]
    assert_probs_close(fit_and_parse_input(NLI_ROWS, records, labels=NLI_CLASSES))
