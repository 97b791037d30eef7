"""Tests of reading one row with its scores."""

import pandas as pd
import pytest

from cfdebias import InputError
from tests.helpers.io_samples import (
    NLI_PROBS,
    NLI_SCORES,
    PROB_LISTS,
    assert_probs_close,
    build_ranked_entries,
)
from tests.helpers.readers import fit_and_parse_input, get_fitted_debiaser, parse_with_debiaser

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")


@pytest.mark.parametrize(
    "row",
    [
        ("a", "b"),
        [("a", "b")],
        {"premise": "a", "hypothesis": "b"},
        pd.Series({"premise": "a", "hypothesis": "b"}),
    ],
)
@pytest.mark.parametrize(
    "scores",
    [
        PROB_LISTS[0],
        NLI_PROBS[0],
        NLI_PROBS[:1],
        NLI_SCORES.iloc[0],
        dict(NLI_SCORES.iloc[0]),
        build_ranked_entries(PROB_LISTS[0]),
    ],
)
def test_single_row_is_read_from_any_container(row, scores):
    parsed = parse_with_debiaser(row, scores, get_fitted_debiaser(use_unnamed_scores=True))
    assert_probs_close(parsed, NLI_PROBS[:1])
    assert parsed.texts == [("a", "b")]


def test_single_row_rejects_scores_for_several_rows():
    with pytest.raises(InputError, match="2 rows but the input has 1"):
        fit_and_parse_input(("a", "b"), NLI_SCORES[:2].to_dict("records"))
