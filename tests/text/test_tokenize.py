"""Tests of the Treebank and Unicode tokenizers."""

import pytest

from cfdebias.text.tokenize import tokenize_by_script, tokenize_treebank, tokenize_unicode


@pytest.mark.parametrize(
    "sentence",
    [
        "She can't and won't pay 1,000.50 for Bob's well-known car, they're told.",
        "I cannot say (really) that O'Neill isn't at 10:30 and/or later!",
    ],
)
def test_tokenize_treebank_matches_nltk(sentence):
    from nltk.tokenize import TreebankWordTokenizer

    nltk_tokens = TreebankWordTokenizer().tokenize(sentence.lower())
    expected = [token for token in nltk_tokens if any(map(str.isalnum, token))]
    assert list(tokenize_treebank(sentence)) == expected


def test_tokenize_unicode_segments_thai_before_normalization():
    assert tokenize_unicode("เขากำลังทำงาน") == ("เขา", "กำลัง", "ทำงาน")


def test_tokenize_by_script_splits_thai_from_latin_unlike_tokenize_unicode():
    """Stored flags depend on the output of `tokenize_unicode`, so it must not split them."""
    assert tokenize_by_script("ฉันซื้อiPhoneใหม่") == ("ฉัน", "ซื้อ", "iphone", "ใหม่")
    assert tokenize_unicode("ฉันซื้อiPhoneใหม่") == ("ฉัน", "ซื้อiphoneใหม่")
