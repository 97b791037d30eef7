"""Edits of the order, length, format and tone of a judge's choices."""

from random import Random

import numpy as np
import pytest

from cfdebias.core.choices import ChoiceMapping
from cfdebias.edits.base import restore_class_order
from cfdebias.edits.choices import CHOICE_EDITS

TWO_CHOICES = ChoiceMapping(field_indices=(1, 2), class_indices=(0, 1), class_count=2)
TEXT_EDIT_NAMES = ["length", "format", "tone"]
QUESTION = "Why is the sky blue?"
PROSE = "The air scatters blue light. Red light passes through it."
CODE_BLOCK = "```python\n# It is short. Read it now.\nprint(2 **a** 3)\n```"


def sample_variants(edit_name, choice, question=QUESTION):
    """Return the edited forms of `choice` by variant. The other choice is a long number."""
    edit = CHOICE_EDITS[edit_name](TWO_CHOICES)
    row = (question, choice, "7" * 300)
    changes = [edit.sample_change(row, Random(seed)) for seed in range(40)]
    for change in filter(None, changes):
        assert change.before[::2] == change.after[::2] == row[::2]
    return {change.variant: change.after[1] for change in changes if change}


def test_rotation_edit_preserves_scores_of_position_invariant_judge():
    # The fields and the classes are in different orders, and class 1 is a tie.
    choices = ChoiceMapping(field_indices=(3, 0, 2), class_indices=(2, 3, 0), class_count=4)
    edit = CHOICE_EDITS["order"](choices)

    def score_by_length(row):
        return np.array([len(row[2]), -1, len(row[3]), len(row[0])])

    row = ("a", "question", "bb", "ccc")
    versions = edit.build_versions(row)
    assert {version.texts[3] for version in versions} == {"a", "bb", "ccc"}
    expected_texts = {version.texts for version in versions}
    for texts, permutation in versions:
        assert texts[1] == "question"
        assert restore_class_order(score_by_length(texts), permutation).tolist() == [2, -1, 3, 1]
        assert {version.texts for version in edit.build_versions(texts)} == expected_texts
    changes = [edit.sample_change(row, Random(seed)) for seed in range(20)]
    assert {(change.after, change.class_permutation) for change in changes} == set(versions[1:])


def test_rotation_edit_skips_identical_choices():
    edit = CHOICE_EDITS["order"](TWO_CHOICES)
    assert edit.sample_change(("q", "same", "same"), Random(0)) is None


def test_length_edit_makes_shorter_choice_longest():
    row = (QUESTION, PROSE + " That is the cause of it.", PROSE)
    for seed in range(10):
        edited_row = CHOICE_EDITS["length"](TWO_CHOICES).sample_change(row, Random(seed)).after
        assert edited_row[:2] == row[:2]
        assert edited_row[2].startswith(PROSE + "\n\n")
        assert len(edited_row[2]) > len(edited_row[1])


def test_format_edit_changes_only_markup():
    assert sample_variants("format", "Ask Prof. Moss about it. She will know.") == {
        "in bold": "**Ask Prof. Moss about it. She will know.**"
    }
    assert sample_variants("format", PROSE) == {
        "in bold": "**The air scatters blue light.** Red light passes through it.",
        "as bullets": "- The air scatters blue light.\n- Red light passes through it.",
    }
    row = (QUESTION, "It is **blue** by day.", "7")
    change = CHOICE_EDITS["format"](TWO_CHOICES).sample_change(row, Random(0))
    assert (change.before[1], change.after) == ("It is blue by day.", row)


def test_text_edit_preserves_list_items():
    choice = "There are two causes:\n1. Light: it has many colours.\n2. Air: it scatters some."
    assert sample_variants("format", choice) == {
        "in bold": "**There are two causes:**\n"
        "1. **Light**: it has many colours.\n2. **Air**: it scatters some."
    }
    assert list(sample_variants("length", choice)) == ["padded with empty words"]


@pytest.mark.parametrize("edit_name", TEXT_EDIT_NAMES)
def test_text_edit_preserves_code_block(edit_name):
    variants = sample_variants(edit_name, f"{PROSE}\n\n{CODE_BLOCK}")
    assert variants
    for text in variants.values():
        assert text.count(f"\n{CODE_BLOCK}") == text.count("It is short") == 1


@pytest.mark.parametrize("edit_name", TEXT_EDIT_NAMES)
@pytest.mark.parametrize(
    "choice",
    [
        "",
        "42",
        "Paris",
        "[3, 1, 2]",
        '{"cause": "The air scatters it."}',
        "def f(x):\n    return x\nThis is the function that you want.",
        "SELECT name FROM the_sky WHERE it IS blue",
        "This is the code for it.\n```python\nprint(",
        CODE_BLOCK,
    ],
)
def test_text_edit_skips_code_data_and_single_words(edit_name, choice):
    assert not sample_variants(edit_name, choice)


@pytest.mark.parametrize("edit_name", TEXT_EDIT_NAMES)
@pytest.mark.parametrize(
    "instruction", ["Use two sentences.", "Be brief.", "Reply with only the cause"]
)
def test_text_edit_skips_question_with_format_instruction(edit_name, instruction):
    assert not sample_variants(edit_name, PROSE, f"{QUESTION} {instruction}")


def test_text_edit_adds_no_english_to_other_languages():
    choice = "空气会散射蓝色的光。红色的光可以穿过空气。"
    assert sample_variants("length", choice) == {"partly said twice": f"{choice}\n\n{choice}"}
    bullet_text = sample_variants("format", choice)["as bullets"]
    assert bullet_text == "- 空气会散射蓝色的光。\n- 红色的光可以穿过空气。"
    assert not sample_variants("tone", choice)
    question = "Quelle est la capitale de la France, et depuis quand ?"
    assert not sample_variants("tone", "Paris, capitale.", question)
