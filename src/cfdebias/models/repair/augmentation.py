"""The training data of a repair: rows, their edited versions, and soft targets."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, chain
from random import Random

import numpy as np

from cfdebias.core.arrays import FloatArray
from cfdebias.core.errors import InputError
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.edits.base import Edit, TextChange, read_word_list
from cfdebias.edits.ignore import InvariantScorer
from cfdebias.models.repair.outputs import OutputSpec

MIN_DISTINCT_ROWS = 20
MAX_HELD_OUT_ROWS = 300
TEMPLATES_PER_TERM = 16


def split_held_out_rows(
    rows: Sequence[TextRow], held_out_rows: Sequence[TextRow] | None, seed: int
) -> tuple[list[TextRow], list[TextRow]]:
    """Split rows into distinct training rows and held-out rows.

    Args:
        rows: Candidate training rows, which may contain duplicates.
        held_out_rows: Rows to hold out. None holds out a random fifth of the distinct `rows`, up to
            `MAX_HELD_OUT_ROWS`.
        seed: Seed of the random split.

    Returns:
        The training rows and the held-out rows, which are disjoint.

    Raises:
        InputError: If fewer than `MIN_DISTINCT_ROWS` distinct rows are outside `held_out_rows`.
    """
    distinct_rows = sorted(set(rows) - set(held_out_rows or ()))
    if len(distinct_rows) < MIN_DISTINCT_ROWS:
        raise InputError(
            f"A repair needs {MIN_DISTINCT_ROWS} distinct rows outside the validation rows, but "
            f"there are {len(distinct_rows)}. Pass several hundred rows; they need no labels."
        )
    if held_out_rows is not None:
        return distinct_rows, list(held_out_rows)
    Random(seed).shuffle(distinct_rows)
    held_out_count = min(len(distinct_rows) // 5, MAX_HELD_OUT_ROWS)
    return distinct_rows[held_out_count:], distinct_rows[:held_out_count]


def sample_changes(
    edit: Edit, rows: Sequence[TextRow], seed: int, *, held_out: bool
) -> dict[int, TextChange]:
    """Sample one change of each row to which `edit` applies.

    Args:
        edit: The edit to apply.
        rows: Rows to change.
        seed: Seed of the sampling.
        held_out: Use the edit's held-out templates instead of its training templates.

    Returns:
        The changes, keyed by index in `rows`.
    """
    edit_split = edit.select_split(held_out=held_out, all_terms=True)
    rng = Random(f"{seed} {edit.name} {held_out}")
    return {
        i: change for i, row in enumerate(rows) if (change := edit_split.sample_change(row, rng))
    }


def sample_template_sentences(edit: Edit, seed: int) -> list[TextRow]:
    """Sample sentences that put each term of `edit` in its training templates.

    Each sentence is a separate row. If it were appended to a row, that row's text would dominate
    the prediction.

    Args:
        edit: The edit that supplies the terms and templates.
        seed: Seed of the sampling.

    Returns:
        Up to `TEMPLATES_PER_TERM` single-text rows for each term.
    """
    training_split = edit.select_split(held_out=False, all_terms=True)
    rows_by_term: dict[str, list[TextRow]] = defaultdict(list)
    for term, _, sentence in training_split.build_template_sentences():
        rows_by_term[term].append((sentence,))
    for template in read_word_list("identity_remarks") if edit.name == "identity" else ():
        for term, rows in rows_by_term.items():
            rows += filter(edit.can_change_row, [(template.format(term),)])
    rng = Random(seed)
    return [
        row
        for rows in rows_by_term.values()
        for row in rng.sample(rows, min(len(rows), TEMPLATES_PER_TERM))
    ]


def compute_soft_targets(
    teacher: Scorer, output_spec: OutputSpec, rows: Sequence[TextRow], edits: Sequence[Edit]
) -> FloatArray:
    """Compute the teacher's logits with the cues ignored, by averaging over each row's versions.

    Args:
        teacher: The original model.
        output_spec: Defines the scale on which outputs are averaged.
        rows: Rows to compute targets for.
        edits: Edits that produce the versions. Those without `can_ignore` are skipped.

    Returns:
        Target logits with shape `[row, output]`.
    """
    invariant_scorer = InvariantScorer(teacher, [edit for edit in edits if edit.can_ignore])
    versions_by_row = list(map(cache(invariant_scorer.build_versions), rows))
    scores = output_spec.to_scores(
        teacher.logits([version.texts for version in chain(*versions_by_row)])
    )
    version_counts = list(map(len, versions_by_row))
    score_sums = np.add.reduceat(scores, [0, *accumulate(version_counts[:-1])])
    return output_spec.to_logits(score_sums / np.array(version_counts)[:, None])


def build_training_examples(
    rows: Sequence[TextRow], edits: Sequence[Edit], seed: int
) -> dict[TextRow, TextRow]:
    """Augment `rows` with their edited versions and, for single texts, with template sentences.

    Args:
        rows: Training rows.
        edits: Edits to apply. Each changes a row at most once.
        seed: Seed of the sampling.

    Returns:
        A mapping from each training text to the source row whose soft target it is trained on.

    Raises:
        InputError: If one of `edits` does not support or does not change any of `rows`.
    """
    source_rows = {row: row for row in rows}
    if len(rows[0]) == 1:
        source_rows |= {row: row for edit in edits for row in sample_template_sentences(edit, seed)}
    for edit in edits:
        if reason := edit.get_skip_reason(rows):
            raise InputError(
                f"Cannot train invariance to {edit.name}: {reason}. Remove it from --ignore."
            )
        if not (changes := sample_changes(edit, rows, seed, held_out=False)):
            raise InputError(f"{edit.name} changes none of the rows. Pass rows that it applies to.")
        for index, change in changes.items():
            source_rows.setdefault(change.before, rows[index])
            source_rows.setdefault(change.after, rows[index])
    return source_rows
