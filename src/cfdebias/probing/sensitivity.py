"""Search for the cues (words and phrases) that a model depends on, by deletion and insertion."""

import heapq
import math
from collections.abc import Sequence
from itertools import count
from random import Random

import numpy as np
from scipy import stats

from cfdebias.core.arrays import FloatArray
from cfdebias.core.scorer import TextRow
from cfdebias.edits.base import replace_text
from cfdebias.probing.call_budget import CallBudget
from cfdebias.probing.invariance import compute_flip_rate
from cfdebias.probing.ngrams import MIN_COOCCURRENCE_FRACTION, NgramCue
from cfdebias.probing.trials import (
    PerturbationTrial,
    TableRecord,
    TrialResult,
    TrialStream,
    select_flipped_results,
)
from cfdebias.text import spans
from cfdebias.text.tokenize import contains_phrase

MAX_REPORTED_CUES = 20
# Fraction of the calls that selects the cues. The remaining calls measure the selected cues.
SEARCH_CALL_FRACTION = 0.6
CALLS_PER_CANDIDATE = 8
# Probability that noise alone causes any cue to be reported.
FAMILY_WISE_ERROR_RATE = 0.05
# Values of `PerturbationTrial.variant`.
DELETED = "deleted"
INSERTED = "inserted"


def iter_deletion_trials(cue: NgramCue, rows: Sequence[TextRow], index_range: range) -> TrialStream:
    """Yield a trial that deletes `cue`, for each of `rows` in `index_range` that contains it."""
    for row_index in filter(index_range.__contains__, cue.row_indices):
        row = rows[row_index]
        ablated_row = spans.delete_cues_from_row(row, [cue.words])
        if ablated_row != row:
            yield PerturbationTrial(row_index, DELETED, row, ablated_row)


def iter_insertion_trials(
    cue: NgramCue, rows: Sequence[TextRow], index_range: range
) -> TrialStream:
    """Yield a trial that inserts `cue`, for each of `rows` in `index_range` that lacks it.

    The row index seeds the insertion point, so all cues are inserted at the same positions of the
    same rows. That makes their effects easier to compare.
    """
    containing_indices = set(cue.row_indices)
    for row_index in index_range:
        if row_index not in containing_indices:
            row = rows[row_index]
            text = spans.insert_cue(row[cue.field_index], cue.words, Random(row_index))
            if text != row[cue.field_index]:
                yield PerturbationTrial(
                    row_index, INSERTED, row, replace_text(row, cue.field_index, text)
                )


def _iter_mixed_trials(cue: NgramCue, rows: Sequence[TextRow], index_range: range) -> TrialStream:
    """Interleave deletions and insertions in about the ratio of `rows` with and without `cue`."""
    deletion_rate = min(max(len(cue.row_indices) / len(rows), 0.2), 0.8)
    streams = [
        (deletion_rate, iter_deletion_trials(cue, rows, index_range)),
        (1 - deletion_rate, iter_insertion_trials(cue, rows, index_range)),
    ]
    # The nth trial of a stream has the sort key n / rate.
    keyed_streams = [
        zip(count(1 / rate, 1 / rate), stream, strict=False) for rate, stream in streams
    ]
    return (trial for _, trial in heapq.merge(*keyed_streams, key=lambda entry: entry[0]))


def _compute_cue_effect(
    budget: CallBudget, cue: NgramCue, row_count: int, results: Sequence[TrialResult]
) -> FloatArray:
    """Estimate from `results` what `cue` adds to each class's probability, over all rows."""
    cue_frequency = len(cue.row_indices) / row_count
    insertion_shift = budget.compute_mean_shift(_filter_by_variant(INSERTED, results))
    deletion_shift = budget.compute_mean_shift(_filter_by_variant(DELETED, results))
    return (1 - cue_frequency) * insertion_shift - cue_frequency * deletion_shift


def _filter_by_variant(variant: str, results: Sequence[TrialResult]) -> list[TrialResult]:
    return [result for result in results if result.trial.variant == variant]


def compute_cue_strength(effect: FloatArray, cue: NgramCue) -> float:
    """Return the largest change in `effect`, weighted by the log row count of `cue`.

    The weight gives frequent cues priority over rare ones.
    """
    return float(abs(effect).max()) * math.log(len(cue.row_indices))


def find_strongest_cues(
    budget: CallBudget,
    rows: Sequence[TextRow],
    cues: Sequence[NgramCue],
    selection_range: range,
    measurement_range: range,
) -> tuple[list[TableRecord], int]:
    """Select the cues that change the model's output most, and measure them on held-out rows.

    Args:
        budget: Call budget of the probed model. All of its remaining calls may be used.
        rows: Distinct rows in random order.
        cues: Candidate cues, most frequent first.
        selection_range: Indices of the rows on which cues are selected.
        measurement_range: Indices of the rows on which the selected cues are measured.

    Returns:
        The records for `Probe.cues`, strongest first, and the number of leading `cues` that the
        calls sufficed to search.
    """
    search_calls = SEARCH_CALL_FRACTION * budget.remaining_calls
    cues = cues[: int(search_calls / CALLS_PER_CANDIDATE)]
    max_cues = min(MAX_REPORTED_CUES, max(5, budget.remaining_calls // 200))

    def estimate_strength(cue_index: int, results: list[TrialResult]) -> float:
        cue = cues[cue_index]
        return compute_cue_strength(_compute_cue_effect(budget, cue, len(rows), results), cue)

    streams = {i: _iter_mixed_trials(cue, rows, selection_range) for i, cue in enumerate(cues)}
    selected_indices = budget.select_strongest_keys(
        streams, estimate_strength, max_cues, search_calls
    )
    streams = {i: _iter_mixed_trials(cues[i], rows, measurement_range) for i in selected_indices}
    valid_results = {
        i: [result for result in results if result.is_valid]
        for i, results in budget.measure_trials(streams, budget.remaining_calls).items()
    }
    reported_indices: list[int] = []
    for i in sorted(selected_indices, key=lambda i: -estimate_strength(i, valid_results[i])):
        is_redundant = any(_is_redundant_cue(cues[i], cues[j]) for j in reported_indices)
        if _is_above_noise(budget, valid_results[i], max_cues) and not is_redundant:
            reported_indices.append(i)
    findings = [
        _build_cue_finding(budget, cues[i], len(rows), valid_results[i]) for i in reported_indices
    ]
    return findings, len(cues)


def _is_above_noise(budget: CallBudget, results: Sequence[TrialResult], test_count: int) -> bool:
    """Run a sign test on the flip scores of `results`, corrected for `test_count` tests.

    Under the null hypothesis, noise reverses a flip as often as it reproduces one.
    """
    flip_scores = np.array([result.flip_score for result in results])
    critical_z = (
        0 if budget.is_deterministic else stats.norm.isf(FAMILY_WISE_ERROR_RATE / test_count)
    )
    return bool(flip_scores.sum() > critical_z * np.linalg.norm(flip_scores))


def _is_redundant_cue(cue: NgramCue, stronger_cue: NgramCue) -> bool:
    """Check whether one of the two cues is a part of the other, and occurs mostly within it."""
    shorter_cue, longer_cue = sorted([cue, stronger_cue], key=lambda cue: len(cue.words))
    return contains_phrase(longer_cue.words, shorter_cue.words) and (
        len(longer_cue.row_indices) >= MIN_COOCCURRENCE_FRACTION * len(shorter_cue.row_indices)
    )


def _build_cue_finding(
    budget: CallBudget, cue: NgramCue, row_count: int, results: list[TrialResult]
) -> TableRecord:
    """Build the record of `cue` for `Probe.cues`. `row_count` is the number of probed rows."""
    effect = _compute_cue_effect(budget, cue, row_count, results)
    finding: TableRecord = {
        "name": cue.name,
        "flag": cue.flag,
        "rows": len(cue.row_indices),
        "favours": budget.scale.classes[int(effect.argmax())],
        "shift": 100 * float(abs(effect).max()),
        "examples": [],
    }
    for variant in (DELETED, INSERTED):
        variant_results = _filter_by_variant(variant, results)
        finding[variant] = compute_flip_rate(variant_results)["flips"]
        finding[f"{variant}_rows"] = len(variant_results)
        finding["examples"] += select_flipped_results(variant_results)[:2]
    return finding
