"""Flags, against rows whose expected flags are listed explicitly."""

from itertools import compress

import pytest

from cfdebias.cues.flags import NAMED_FLAGS, compute_flag_mask


def find_matching_flags(first, second, specs=tuple(NAMED_FLAGS)):
    (flag_mask,) = compute_flag_mask(specs, [first], [second], {})
    assert len(flag_mask) == len(specs)
    return set(compress(specs, flag_mask))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (
            "The cook saw the judge.",
            "The judge saw the cook.",
            {"overlap_all", "overlap_scattered", "overlap_same"},
        ),
        ("If the cook slept, we ate.", "The cook slept.", {"overlap_all", "overlap_run"}),
        ("The cook slept.", "The old cook slept.", {"overlap_more"}),
        ("The cook slept.", "Nobody slept.", {"negation", "negation_new"}),
        ("The cook didn’t sleep.", "NOBODY slept.", {"negation", "negation_shared"}),
        ("The cook slept.", "He does n't only snore", {"negation_not", "exclusive"}),
        ("The cook slept.", "Notes know nothingness.", set()),
        ("The cook slept.", "", set()),
        ("医生看见了律师", "律师看见了医生", {"overlap_all", "overlap_scattered", "overlap_same"}),
    ],
)
def test_named_flags_match_expected_rows(first, second, expected):
    assert find_matching_flags(first, second) == expected


def test_word_flag_distinguishes_thai_tone_marks():
    assert find_matching_flags("", "ฉันไม่กิน", ["word:ไม่", "word:ไม้"]) == {"word:ไม่"}


def test_phrase_flag_matches_whole_words_in_order():
    specs = ["phrase:by the way", "word:way", "length<=3", "length>=5"]
    assert find_matching_flags("", "By the way, yes", specs) == {"phrase:by the way", "word:way"}
    assert find_matching_flags("", "Baby, the wayward", specs) == {"length<=3"}
