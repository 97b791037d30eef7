"""Tests of the constituent and entity features, with and without spaCy."""

import importlib.util

import pandas as pd
import pytest

from cfdebias import InputError
from cfdebias.bias_model import syntax
from cfdebias.io import read_dataset

HAS_SPACY = importlib.util.find_spec(syntax.SPACY_MODEL) is not None


def test_constituent_feature_matches_only_bracketed_phrases():
    parse = "( ( If ( ( the cook ) slept ) ) ( , ( ( the judge ) ( ran . ) ) ) )"
    premise = "If the cook slept , the judge ran ."
    hypotheses = ["The cook slept .", "slept , the judge", "The judge slept ."]
    pair_frame = pd.DataFrame({"first": premise, "second": hypotheses, "first_parse": parse})
    assert syntax.compute_constituent_feature(pair_frame) == [1, 0, 0]


def test_constituent_feature_matches_hans_heuristic(real_data_directory):
    frame = read_dataset(real_data_directory / "formats/hans.txt").pair_frame
    # HANS lists this subcase under subsequence, but its hypothesis is the premise's subject.
    expected = (frame["heuristic"] == "constituent") | (frame["subcase"] == "sn_past_participle")
    assert syntax.compute_constituent_feature(frame) == expected.tolist()


@pytest.mark.skipif(HAS_SPACY, reason="spaCy is installed")
def test_constituent_feature_without_parses_or_spacy_raises_install_hint():
    with pytest.raises(InputError, match="spacy download en_core_web_sm"):
        syntax.compute_constituent_feature(pd.DataFrame({"first": ["a b"], "second": ["c"]}))


@pytest.mark.skipif(not HAS_SPACY, reason="needs spaCy's en_core_web_sm, as in envs/conda.yaml")
def test_spacy_features_detect_constituents_and_entities():
    premise = "The doctor visited the old museum in Paris in 1999 ."
    hypotheses = ["the doctor", "visited the old", "He left Paris in 2005 ."]
    pair_frame = pd.DataFrame({"first": premise, "second": hypotheses})
    assert syntax.compute_constituent_feature(pair_frame) == [1, 0, 0]
    assert syntax.compute_spacy_entity_overlap(pair_frame) == [0, 0, 1]
