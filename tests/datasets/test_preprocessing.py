"""Tests of the rule that builds the stress tests of Naik et al. (2018)."""

import pytest

from cfdebias.datasets.preprocessing import insert_clause


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It rains.", "It rains and so."),
        ("Was quick", "Was quick and so"),
        ("Mr. Brown left.", "Mr and so. "),
        ('"Why?" he asked.', '"Why and so?'),
        ("See www.gao.gov", "See www.gao.gov and so"),
    ],
)
def test_insert_clause_follows_published_rule(text, expected):
    assert insert_clause(text, " and so") == expected
