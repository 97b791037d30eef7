"""The training data of a repair."""

from cfdebias.edits.ignore import resolve_edits
from cfdebias.models.repair import augmentation
from tests.helpers.data import generate_nli_rows


def test_held_out_rows_and_fillers_are_disjoint_from_training():
    pairs = [(row["premise"], row["hypothesis"]) for row in generate_nli_rows(150)]
    training_rows, held_out_rows = augmentation.split_held_out_rows(pairs * 2, None, 1)
    assert sorted(training_rows + held_out_rows) == sorted(set(pairs))
    training_rows, _ = augmentation.split_held_out_rows(pairs, pairs[:9], 1)
    assert not set(training_rows) & set(pairs[:9])

    (edit,) = resolve_edits(["filler"])
    training_fillers, held_out_fillers = (
        {
            change.variant
            for change in augmentation.sample_changes(edit, pairs, 1, held_out=held_out).values()
        }
        for held_out in (False, True)
    )
    assert training_fillers
    assert held_out_fillers
    assert not training_fillers & held_out_fillers


def test_template_sentences_put_identity_terms_in_neutral_and_hostile_contexts():
    (edit,) = resolve_edits(["identity"])
    neutral_sentences = {sentence for _, _, sentence in edit.build_template_sentences()}
    rows = augmentation.sample_template_sentences(edit, 1)
    for term in ("Muslim", "gay", "black", "elderly", "deaf"):
        term_sentences = [text for (text,) in rows if f" {term} " in f" {text[:-1]} "]
        assert 0 < len(neutral_sentences.intersection(term_sentences)) < len(term_sentences)
