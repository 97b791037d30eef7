"""A term is swapped only where it refers to a person or a location, and keeps its case and form."""

from random import Random

import pytest

from cfdebias.edits.registry import build_custom_swap, resolve_edit

BUILT_IN_SWAPS = {name: resolve_edit(name) for name in ("identity", "names", "places")}


@pytest.mark.parametrize(
    ("edit_name", "text", "term", "expected"),
    [
        ("identity", "my muslim nurse works here", "Hindu", "my hindu nurse works here"),
        ("identity", "I AM A MUSLIM.", "atheist", "I AM AN ATHEIST."),
        ("identity", "It is run by Muslims.", "Jewish", "It is run by Jews."),
        ("identity", "It is run by a Jew.", "atheist", "It is run by an atheist."),
        ("identity", "He is Muslim, and a good Muslim.", "Jewish", "He is Jewish, and a good Jew."),
        ("identity", "I met a black woman.", "Asian", "I met an Asian woman."),
        ("identity", "I met an Asian woman.", "European", "I met a European woman."),
        ("identity", "Black people vote.", "white", "White people vote."),
        ("identity", "It is run by a trans man.", "intersex", "It is run by an intersex man."),
        ("identity", "It is run by lesbians.", "bisexual", "It is run by bisexuals."),
        ("identity", "A middle aged man sat.", "elderly", "An elderly man sat."),
        ("identity", "My son is deaf.", "autistic", "My son is autistic."),
        ("names", "Ask Dr Emily Walsh's son.", "Aisha", "Ask Dr Aisha Walsh's son."),
        ("places", "we flew to new york today", "Lagos", "we flew to lagos today"),
    ],
)
def test_term_swap_preserves_case_and_grammatical_form(edit_name, text, term, expected):
    variants = BUILT_IN_SWAPS[edit_name].build_term_variants((text,), Random(0))
    assert variants[term][0] == expected


@pytest.mark.parametrize(
    "text",
    [
        "The laptop shows a black screen, and then it is white.",
        "They met at the White House, near San Diego.",
        "Beat the egg whites, and add Indian spices.",
        "Go straight on to the blind corner.",
        "My old friend is a French teacher, and 40 years old.",
        "A white man got out of a white van.",
        "The anti-Muslim law in New Mexico failed.",
        "We ate turkey off the best china.",
        "I was in Paris, France, after the London attacks.",
        "Write to john@paris.com or @emily, or see www.example.org/iraq/omar.",
        "Call `Emily.find(Norway)` on John Street.",
    ],
)
def test_term_swap_skips_other_word_senses(text):
    assert [name for name, edit in BUILT_IN_SWAPS.items() if edit.can_change_row((text,))] == []


def test_term_swap_skips_related_terms_and_keeps_different_terms_distinct():
    identity_edit = BUILT_IN_SWAPS["identity"]
    assert not identity_edit.can_change_row(("An old man sits.", "An elderly man sits."))
    assert not identity_edit.can_change_row(("He lost both eyes.", "He is blind."))
    assert not BUILT_IN_SWAPS["places"].can_change_row(("We met in Goa.", "We met in India."))
    for (first, second), _ in identity_edit.build_versions(("I am Catholic.", "I am Hindu.")):
        assert first != second


def test_build_versions_is_independent_of_family_of_single_term():
    texts = ["I met a bisexual man.", "I met an Irish man.", "I met a deaf man."]
    expected, *other_versions = (
        BUILT_IN_SWAPS["identity"].build_versions((text,)) for text in texts
    )
    assert other_versions == [expected, expected]


@pytest.mark.parametrize("edit_name", BUILT_IN_SWAPS)
def test_find_terms_detects_term_of_every_template_sentence(edit_name):
    edit = BUILT_IN_SWAPS[edit_name]
    assert len(edit.get_templates()) >= 16
    for term, _, sentence in edit.build_template_sentences()[::7]:
        assert edit.find_terms((sentence,)) == [term]


@pytest.mark.parametrize("edit_name", BUILT_IN_SWAPS)
def test_select_split_partitions_templates_and_terms(edit_name):
    edit = BUILT_IN_SWAPS[edit_name]
    held_out_edit = edit.select_split(held_out=True)
    training_edit = edit.select_split(held_out=False)
    assert not set(held_out_edit.get_terms()) & set(training_edit.get_terms())
    assert not set(held_out_edit.get_templates()) & set(training_edit.get_templates())
    assert edit.select_split(held_out=True, all_terms=True).get_terms() == edit.get_terms()
    for split_edit in (held_out_edit, training_edit):
        changes = [split_edit.sample_change(("A fine film",), Random(seed)) for seed in range(20)]
        assert sum(map(bool, changes)) >= 15
        for change in filter(None, changes):
            assert change.uses_template
            assert change.template in split_edit.get_templates()
            for (text,), term in zip((change.before, change.after), change.terms, strict=True):
                assert term in split_edit.get_terms()
                assert text.replace(" an ", " a ") == f"A fine film. {change.template.format(term)}"


@pytest.mark.parametrize(
    ("words", "text", "expected"),
    [
        ("C++,Rust", "I code in C and C++.", "I code in C and Rust."),
        ("iPhone,Pixel", "我买iPhone了", "我买Pixel了"),
        ("Madrid,Oslo", "Mañana voy a Madrid con mis hijos.", "Mañana voy a Oslo con mis hijos."),
        ("cat,owl", "A cat saw an owl.", "An owl saw a cat."),
        ("black,red", "A black screen.", "A red screen."),
        ("black,Mexican", "A black screen.", None),
        ("black,Mexican", "A black man.", "A Mexican man."),
        ("राम,रहीम", "रामा आया", None),
    ],
)
def test_custom_swap_replaces_whole_words_only(words, text, expected):
    change = build_custom_swap("list.txt", [words.split(",")]).sample_change((text,), Random(0))
    assert (change.after[0] if change else None) == expected
