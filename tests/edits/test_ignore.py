"""`InvariantScorer`: a model's output does not depend on the edits that it ignores."""

import hashlib
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfdebias import InputError
from cfdebias.core.choices import ChoiceMapping
from cfdebias.core.scorer import Scorer
from cfdebias.edits.ignore import InvariantScorer
from cfdebias.edits.registry import resolve_edit
from tests.helpers.edit_strategies import (
    EDIT_BY_NAME,
    PARAGRAPHS,
    SEEDS,
    SWAP_NAMES,
    build_row_strategy,
)

IGNORABLE_EDIT_NAMES = [name for name, edit in EDIT_BY_NAME.items() if edit.can_ignore]


class HashScorer(Scorer):
    """Derives its logits from a hash of the row, so that every character affects them."""

    classes = ("a", "b", "c")

    def __init__(self):
        self.received_rows = []

    def logits(self, texts):
        self.received_rows += texts
        return np.array([list(hashlib.md5(repr(row).encode()).digest()[:3]) for row in texts]) / 50


class LookupScorer(Scorer):
    """Looks up the probability of class a in `prob_by_row`. An unlisted row has no prediction."""

    classes = ("a", "b")

    def __init__(self, prob_by_row):
        self.prob_by_row = prob_by_row

    def logits(self, texts):
        probs = np.array([self.prob_by_row.get(row, np.nan) for row in texts])
        return np.log(np.column_stack([probs, 1 - probs]))


@pytest.mark.parametrize("edit_name", IGNORABLE_EDIT_NAMES)
@settings(max_examples=60)
@given(row=build_row_strategy(PARAGRAPHS), seed=SEEDS)
def test_logits_are_invariant_to_ignored_edit(edit_name, row, seed):
    edit = EDIT_BY_NAME[edit_name]
    if change := edit.sample_change(row, Random(seed)):
        assert change.before != change.after
        scorer = InvariantScorer(HashScorer(), [edit])
        old_logits, new_logits = scorer.logits([change.before, change.after])
        assert old_logits.tolist() == new_logits.tolist()


@settings(max_examples=40)
@given(
    row=build_row_strategy(PARAGRAPHS),
    seed=SEEDS,
    edit_name=st.sampled_from([*SWAP_NAMES, "order"]),
)
def test_build_versions_covers_all_swaps_with_four_versions(row, seed, edit_name):
    swaps = [EDIT_BY_NAME[name] for name in SWAP_NAMES]
    scorer = InvariantScorer(HashScorer(), [*swaps, EDIT_BY_NAME["order"]])
    assert len(InvariantScorer(HashScorer(), swaps).build_versions(row)) <= 4
    assert len(scorer.build_versions(row)) <= scorer.max_versions == 8
    change = EDIT_BY_NAME[edit_name].sample_change(row, Random(seed))
    if change and not change.uses_template:
        assert scorer.build_versions(change.before) == scorer.build_versions(change.after)


def test_predict_probabilities_scores_only_changed_rows():
    model = HashScorer()
    rows = [("honestly, fine",), ("fine too",), ("Honestly fine",)]
    original_probs = np.full((3, 3), 1 / 3)
    probs = InvariantScorer(model, ["word:honestly"]).predict_probabilities(rows, original_probs)
    assert model.received_rows == [("fine",)]
    assert probs[1] == pytest.approx(original_probs[1], abs=1e-15)


def test_predict_probabilities_excludes_versions_without_prediction():
    model = LookupScorer({("He won.",): 0.9, ("She won.",): 0.5, ("He lost.",): 0.2})
    probs = InvariantScorer(model, ["gender"]).predict_probabilities(
        [("He won.",), ("She lost.",), ("He ran.",)]
    )
    np.testing.assert_allclose(probs[:, 0], [0.7, 0.2, np.nan])


def test_predict_probabilities_abstains_unless_both_orders_agree():
    judge = LookupScorer(
        {("x", "y"): 0.9, ("y", "x"): 0.3, ("u", "v"): 0.9, ("v", "u"): 0.6, ("s", "t"): 0.9}
    )
    order_edit = resolve_edit("order", ChoiceMapping((0, 1), (0, 1), 2))
    probs = InvariantScorer(judge, [order_edit]).predict_probabilities(
        [("x", "y"), ("u", "v"), ("s", "t")]
    )
    np.testing.assert_allclose(probs[:, 0], [0.8, np.nan, np.nan])


def test_logits_average_raw_scores_of_single_output_model():
    model = LookupScorer({("He won.",): 1 / (1 + np.exp(2)), ("She won.",): 1 / (1 + np.exp(10))})
    model.has_single_output = True
    ((first_logit, second_logit),) = InvariantScorer(model, ["gender"]).logits([("He won.",)])
    assert second_logit - first_logit == pytest.approx(6)


def test_invariant_scorer_suggests_repair_for_non_invertible_edit():
    with pytest.raises(InputError, match=r"cfdebias repair .* --ignore filler"):
        InvariantScorer(HashScorer(), ["filler"])
