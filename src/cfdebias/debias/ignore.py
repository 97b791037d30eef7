"""The edits that a debiaser ignores: rescoring edited rows, coverage and serialization."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cfdebias.core.choices import ChoiceMapping
from cfdebias.core.dataset import ScoredDataset
from cfdebias.core.progress import show_progress_bar
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.edits.base import Edit
from cfdebias.edits.choices import CHOICE_EDITS
from cfdebias.edits.ignore import DeletionEdit, InvariantScorer, is_cue_spec, resolve_edits
from cfdebias.edits.registry import EDITS, build_custom_swap
from cfdebias.edits.swaps import TermSwapEdit
from cfdebias.render.terminal import replace_unprintable

CHUNK_ROWS = 2000


def rescore_without_cues(
    scored_dataset: ScoredDataset, scorer: Scorer, edits: Sequence[Edit], *, replace_texts: bool
) -> ScoredDataset:
    """Score the rows again, with the model made invariant to some edits.

    Args:
        scored_dataset: The original rows and scores. Scores of unchanged rows are reused.
        scorer: The model.
        edits: The edits to ignore.
        replace_texts: Whether to replace the texts by their edited forms too, so that flags and
            bias features cannot depend on the cues either.

    Returns:
        A copy with the new probabilities, whose `original` is `scored_dataset`.
    """
    invariant_scorer = InvariantScorer(scorer, edits)
    dataset = scored_dataset.dataset
    rows = dataset.get_texts()
    probs = np.empty_like(scored_dataset.probs)
    with show_progress_bar("Running the model on edited rows", len(rows)) as progress_bar:
        for start in range(0, len(rows), CHUNK_ROWS):
            row_slice = slice(start, start + CHUNK_ROWS)
            probs[row_slice] = invariant_scorer.predict_probabilities(
                rows[row_slice], scored_dataset.probs[row_slice]
            )
            progress_bar.update(len(probs[row_slice]))
    if replace_texts:
        dataset = dataset.replace_texts(
            [invariant_scorer.build_versions(row)[0].texts for row in rows]
        )
    return replace(scored_dataset, dataset=dataset, probs=probs, original=scored_dataset)


def index_edits_by_name(edits: Sequence[Edit]) -> dict[str, Edit]:
    """Key `edits` by the names in `--ignore`, splitting a deletion into one edit for each cue."""
    edit_by_name: dict[str, Edit] = {}
    for edit in edits:
        if isinstance(edit, DeletionEdit):
            edit_by_name |= {spec: DeletionEdit([spec]) for spec in edit.flag_specs}
        else:
            edit_by_name[edit.name] = edit
    return edit_by_name


def compute_coverage_masks(edits: Sequence[Edit], rows: Sequence[TextRow]) -> dict[str, list[bool]]:
    """Return for each of `edits`, keyed by name, whether it changes each of `rows`."""
    return {
        name: list(map(edit.can_change_row, rows))
        for name, edit in index_edits_by_name(edits).items()
    }


def count_covered_rows(edits: Sequence[Edit], rows: Sequence[TextRow]) -> dict[str, int]:
    """Return for each of `edits`, keyed by name, how many of `rows` it changes."""
    return {name: sum(mask) for name, mask in compute_coverage_masks(edits, rows).items()}


def format_coverage(coverage: Mapping[str, int], row_count: int) -> str:
    """Format one line for each edit in `coverage`, with its number of rows out of `row_count`."""
    return "\n".join(
        replace_unprintable(f"Ignoring {name} reaches {count:,} of {row_count:,} rows.")
        for name, count in coverage.items()
    )


def get_custom_swaps(edits: Sequence[Edit]) -> dict[str, TermSwapEdit]:
    """Return those of `edits` that were built from a custom word list, keyed by name."""
    return {
        edit.name: edit
        for edit in edits
        if isinstance(edit, TermSwapEdit) and edit.name not in EDITS
    }


def serialize_edits(edits: Sequence[Edit]) -> list[Any]:
    """Convert `edits` to the `ignore` entries of a debiaser file.

    An edit is stored by name. A custom word list is stored in full, because its file may move or
    change.
    """
    custom_swaps = get_custom_swaps(edits)
    return [
        {"name": name, "families": custom_swaps[name].families} if name in custom_swaps else name
        for name in index_edits_by_name(edits)
    ]


def deserialize_edits(entries: Sequence[Any], choices: ChoiceMapping | None) -> list[Edit]:
    """Rebuild the edits of a debiaser file.

    A stored name is never interpreted as a file path or an import path.

    Args:
        entries: The output of `serialize_edits`.
        choices: The fields that hold a judge's candidate responses, if any.

    Raises:
        ValueError: If a name is neither a built-in edit nor a cue spec.
    """
    names = [entry for entry in entries if isinstance(entry, str)]
    for name in names:
        if name not in EDITS and not is_cue_spec(name) and not (choices and name in CHOICE_EDITS):
            raise ValueError(f"{name!r} under ignore is not a built-in edit, word:… or phrase:…")
    custom_swaps = [
        build_custom_swap(entry["name"], entry["families"])
        for entry in entries
        if not isinstance(entry, str)
    ]
    return [*resolve_edits(names, choices), *custom_swaps]
