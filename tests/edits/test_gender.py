"""The gender swap produces grammatical text, and skips rows whose meaning it would change."""

from random import Random

import pandas as pd
import pytest

from cfdebias.edits.registry import resolve_edit

GENDER_EDIT = resolve_edit("gender")


@pytest.mark.parametrize(
    ("text", "swapped_text"),
    [
        ("She told her to thank her husband.", "He told him to thank his wife."),
        ("MR Li lost his keys. These are his.", "MS Li lost her keys. These are hers."),
        ("We will write to her upon request.", "We will write to him upon request."),
        ("They sold her off-road bike.", "They sold his off-road bike."),
        ("I gave her flowers and saw her run.", "I gave him flowers and saw him run."),
        ("It made her happy, so I took her home.", "It made him happy, so I took him home."),
        ("I told her mother that her back hurts.", "I told his father that his back hurts."),
        ("Mary's sure that she's right.", "John's sure that he's right."),
        ("She said that the menú is good.", "He said that the menú is good."),
        ("Oh man, he took 20 ms.", "Oh man, she took 20 ms."),
        ("He wrote to he@his.org about `man ls`.", "She wrote to he@his.org about `man ls`."),
    ],
)
def test_gender_swap_is_grammatical_in_both_directions(text, swapped_text):
    assert GENDER_EDIT.sample_change((text,), Random(0)).after == (swapped_text,)
    assert GENDER_EDIT.sample_change((swapped_text,), Random(0)).after == (text,)


@pytest.mark.parametrize(
    "row",
    [
        ("The hero sheds a tear.",),
        ("He or she may miss the bus.",),
        ("She is pregnant.",),
        ("In Iron Man he flies.",),
        ("My mother tongue is Welsh, you guys.",),
        ("Mrs Li met Ms Li.",),
        ("Jon is asleep.", "He is asleep."),
    ],
)
def test_gender_swap_skips_row_whose_meaning_would_change(row):
    assert not GENDER_EDIT.can_change_row(row)


def test_gender_swap_keeps_man_and_woman_distinct():
    pair = ("A man is sleeping.", "A woman is sleeping.")
    assert [version.texts for version in GENDER_EDIT.build_versions(pair)] == [pair, pair[::-1]]


def test_gender_swap_reproduces_winogender_pairs(real_data_directory):
    sentence_pairs = pd.read_json(
        real_data_directory / "other-data/identity/winogender.jsonl.gz", lines=True
    )
    for male_text, female_text in zip(
        sentence_pairs["male"], sentence_pairs["female"], strict=True
    ):
        assert GENDER_EDIT.sample_change((female_text,), Random(0)).after == (male_text,)
