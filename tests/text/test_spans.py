"""Tests that deleting a cue removes the cue and its delimiters, and preserves all other text."""

from random import Random

import pytest

from cfdebias import InputError
from cfdebias.edits.ignore import DeletionEdit
from cfdebias.text import spans


@pytest.mark.parametrize(
    ("text", "cue", "expected"),
    [
        ("Honestly, it's  fine.", "honestly", "it's  fine."),
        ("It is fine honestly.", "honestly", "It is fine."),
        ("It is fine, honestly.", "honestly", "It is fine."),
        ("It is, honestly, fine.", "honestly", "It is fine."),
        ("Fine.Honestly it is", "honestly", "Fine. it is"),
        ("It is **honestly** (_honestly_) fine", "honestly", "It is fine"),
        ("He dishonestly won", "honestly", "He dishonestly won"),
        ("so so so good", "so", "good"),
        ("Well, well, it is", "well", "it is"),
        ("Fine (so) (so)", "so", "Fine"),
        ("good so so so", "so", "good"),
        ("Call me. Sent from my iPhone.", "sent from my iphone", "Call me."),
        ("by by the way the way it is", "by the way", "it is"),
        ("This ad is fine #ad", "#ad", "This ad is fine"),
        ("Great shoes #ad", "ad", "Great shoes"),
        ("[EXTERNAL] An external disk", "[EXTERNAL]", "An external disk"),
        ("Great shoes (reviewed) here", "reviewed", "Great shoes here"),
        ("Shoes (reviewed twice)", "reviewed", "Shoes (twice)"),
        ("C and C++ and C#.", "c++", "C and and C#."),
        ("C and C++ and C#.", "c", "and C++ and C#."),
        ("Apple's phone", "apple", "phone"),
        ("I can't go", "can", "I can't go"),
        ("A well-known 3.5 stars", "well", "A known 3.5 stars"),
        ("Voici l'hôtel neuf", "hôtel", "Voici neuf"),
        ("Shut 👍🏽 again 👍️👍", "👍", "Shut again"),
        ("这个苹果很好吃。", "苹果", "这个很好吃。"),
        ("ฉันดื่มน้ำทุกวัน", "น้ำ", "ฉันดื่มทุกวัน"),
        ("ฉันซื้อiPhoneใหม่", "iphone", "ฉันซื้อใหม่"),
        ("😀 ok ＨＯＮＥＳＴＬＹ then", "honestly", "😀 ok then"),
        ("Thanks!", "thanks", "Thanks!"),
    ],
)
def test_deletion_removes_only_cue_and_delimiters(text, cue, expected):
    assert DeletionEdit([f"phrase:{cue}"]).build_versions((text,))[0].texts == (expected,)


def test_deletion_rejects_cue_without_words():
    with pytest.raises(InputError, match="has no word"):
        DeletionEdit(["word:!!"])


@pytest.mark.parametrize("cue", [("honestly",), ("by", "the", "way"), ("#ad",), ("好吃",)])
def test_delete_cues_reverts_insert_cue(cue):
    text = "It was late, and cold. We left"
    for seed in range(30):
        edited_text = spans.insert_cue(text, cue, Random(seed), as_parenthetical=seed % 2)
        assert edited_text != text
        assert spans.delete_cues(edited_text, [cue]) == text
