"""Properties of all registered edits, and the case, punctuation, typo and filler edits."""

import re
import sys
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfdebias import InputError
from cfdebias.edits.base import read_word_list
from cfdebias.edits.registry import resolve_edit
from cfdebias.text.tokenize import tokenize_unicode
from tests.helpers.edit_strategies import (
    EDIT_BY_NAME,
    PARAGRAPHS,
    SEEDS,
    SENTENCES,
    SWAP_NAMES,
    build_row_strategy,
)

EDGE_CASE_TOKENS = (
    "he HIS her Mrs. a Oslo Omar gay honestly, by the way straße İYİ isn't 好吃 น้ำ 👍🏽 . ! , ()"
)
EDGE_CASE_TEXTS = st.lists(st.sampled_from(EDGE_CASE_TOKENS.split()), min_size=1, max_size=6).map(
    " ".join
)


@pytest.mark.parametrize("edit_name", SWAP_NAMES)
@settings(max_examples=40)
@given(row=build_row_strategy(PARAGRAPHS), seed=SEEDS)
def test_swap_is_invertible(edit_name, row, seed):
    edit = EDIT_BY_NAME[edit_name]
    if (change := edit.sample_change(row, Random(seed))) and not change.uses_template:
        assert change.before == row
        assert any(
            row in edit.build_term_variants(change.after, Random(inverse_seed)).values()
            for inverse_seed in range(40)
        )


@pytest.mark.parametrize("edit_name", SWAP_NAMES)
@settings(max_examples=40)
@given(first=SENTENCES, second=SENTENCES)
def test_swap_versions_preserve_equality_of_texts(edit_name, first, second):
    for row in ((first, second), (first, first)):
        for texts, _ in EDIT_BY_NAME[edit_name].build_versions(row):
            new_first, new_second = texts
            assert (new_first == new_second) == (row[0] == row[1])


@pytest.mark.parametrize("edit_name", SWAP_NAMES)
@settings(max_examples=40)
@given(row=build_row_strategy(PARAGRAPHS), seed=SEEDS)
def test_swap_changes_only_lexicon_words(edit_name, row, seed):
    other_tokens = re.compile(
        r"(?<!\w)(?:met|wrote|to|thanked|likes|never|saw|in|two|Li|@john|menú|black screen"
        r"|www\S+|[.,!?😀])(?!\w)"
    )
    change = EDIT_BY_NAME[edit_name].sample_change(row, Random(seed))
    if change and not change.uses_template:
        for old_text, new_text in zip(row, change.after, strict=True):
            assert other_tokens.findall(old_text) == other_tokens.findall(new_text)


@settings(max_examples=60)
@given(row=build_row_strategy(EDGE_CASE_TEXTS), seed=SEEDS)
def test_edit_never_empties_text_and_reports_coverage_correctly(row, seed):
    for edit_name, edit in EDIT_BY_NAME.items():
        change = edit.sample_change(row, Random(seed))
        edited_rows = [change.after if change else row]
        if edit.can_ignore:
            edited_rows += [version.texts for version in edit.build_versions(row)]
        assert all(text.strip() for texts in edited_rows for text in texts)
        if edit_name in SWAP_NAMES and change:
            assert edit.can_change_row(row) == (not change.uses_template)


@pytest.mark.parametrize("edit_name", EDIT_BY_NAME)
def test_sample_change_call_count_is_linear_in_text_length(edit_name):
    def count_profiler_events(sentence_count):
        sentence = "Honestly, Emily told her gay friend in Oslo about the cat, by the way. "
        row = (sentence * sentence_count,)
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            EDIT_BY_NAME[edit_name].sample_change(row, Random(0))
        finally:
            sys.setprofile(None)
        return len(events)

    # Warm up the caches.
    count_profiler_events(10)
    count_profiler_events(80)
    assert count_profiler_events(80) < 10 * count_profiler_events(10) + 100


@pytest.mark.parametrize(
    ("edit_name", "text", "expected"),
    [
        ("case", "FİLM ÇOK İYİ", "film çok iyi"),
        ("case", "OTELİN KAPISI ÇOK KÖTÜ", "otelin kapısı çok kötü"),
        ("case", "I love İstanbul and all of its cats", "i love istanbul and all of its cats"),
        ("case", "ΟΔΟΣ Straße STRASSE", "οδος strasse strasse"),
        ("punctuation", "dirty,loud , far, 1,000 m.", "dirty loud far 1,000 m"),
        ("punctuation", "Il est arrivé\u00a0!", "Il est arrivé"),
        ("punctuation", "¿Llegó?", "Llegó"),
        ("punctuation", "نعم، وصل؟", "نعم وصل"),
        ("punctuation", "好吃，不贵。", "好吃不贵"),
        ("punctuation", "ठीक है।", "ठीक है"),
        ("punctuation", "?!", "?!"),
    ],
)
def test_surface_form_edit_normalizes_text(edit_name, text, expected):
    assert EDIT_BY_NAME[edit_name].build_versions((text,))[0].texts == (expected,)


def test_edit_preserves_questions_and_urls():
    question_row = ("Can I pay, or not?",)
    url_row = ("Please look, at https://example.org/page",)
    for seed in range(30):
        for edit_name in ("punctuation", "filler"):
            (text,) = EDIT_BY_NAME[edit_name].sample_change(question_row, Random(seed)).after
            assert not re.search(r"not(?:[.!]| and)", text)
        for edit_name in ("punctuation", "filler", "typos"):
            change = EDIT_BY_NAME[edit_name].sample_change(url_row, Random(seed))
            assert "https://example.org/page" in change.after[0].split()


def test_typo_edit_never_produces_valid_word():
    edit = EDIT_BY_NAME["typos"]
    texts = {edit.sample_change(("a form",), Random(seed)).after[0] for seed in range(40)}
    assert texts == {"a frm", "a foorm"}


def test_filler_edit_avoids_stress_test_words_and_holds_out_one_quarter():
    assert not {"true", "false"} & set(tokenize_unicode(" ".join(read_word_list("filler"))))

    def sample_clauses(held_out):
        edit = resolve_edit("filler").select_split(held_out=held_out)
        return {edit.sample_change(("It rains.",), Random(seed)).variant for seed in range(300)}

    held_out_clauses = sample_clauses(held_out=True)
    training_clauses = sample_clauses(held_out=False)
    assert not held_out_clauses & training_clauses
    assert 3 * len(held_out_clauses) == len(training_clauses)


def test_resolve_edit_requires_choices_for_choice_edit():
    with pytest.raises(InputError, match="--choices"):
        resolve_edit("length")


@pytest.mark.parametrize(
    "text", ["他今天没有来。", "De winkel is dicht, zegt men", "Komm bitte her zu mir"]
)
def test_english_only_edit_skips_other_languages(text):
    gender_edit = EDIT_BY_NAME["gender"]
    assert "English" in gender_edit.get_skip_reason([(text,)] * 5)
    for edit_name in ("gender", "identity", "filler"):
        assert EDIT_BY_NAME[edit_name].sample_change((text,), Random(0)) is None
    assert gender_edit.get_skip_reason([("She is not here.",), (text,)] * 5) is None
