"""Search for drifted cues, by comparing the current rows with reference rows.

A cue (a word or phrase) has drifted if the model depends on it, but the rest of the text agrees
with it less in the current rows than in the reference rows. Reports call it a "broken" cue.
"""

from collections.abc import Sequence
from random import Random

from scipy import stats

from cfdebias.core.progress import show_progress_bar
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.probing.call_budget import MAX_CALLS, CallBudget
from cfdebias.probing.drift_tests import DriftTester
from cfdebias.probing.ngrams import NgramCue, find_frequent_cues
from cfdebias.probing.sensitivity import (
    CALLS_PER_CANDIDATE,
    compute_cue_strength,
    iter_deletion_trials,
)
from cfdebias.probing.trials import TableRecord, TrialResult
from cfdebias.text import spans

DRIFT_COLUMNS = ["name", "flag", "q", "favours", "before", "now", "reference_rows", "rows"]
FALSE_DISCOVERY_RATE = 0.05
MAX_TESTED_CUES = 40
MAX_WEAK_CANDIDATES = 16


def find_drift_candidates(
    scorer: Scorer,
    current_rows: Sequence[TextRow],
    reference_rows: Sequence[TextRow],
    max_calls: int = MAX_CALLS,
) -> tuple[list[str], list[str]]:
    """Find the cues that have drifted, and those that may have.

    Args:
        scorer: The probed model.
        current_rows: Distinct rows in random order.
        reference_rows: Distinct rows of the reference distribution, in random order.
        max_calls: Maximum number of model calls.

    Returns:
        The flag specs of the drifted cues, most significant first, and the specs of up to
        `MAX_WEAK_CANDIDATES` cues whose drift is not significant.
    """
    with show_progress_bar("Searching for drifted cues, at most", max_calls) as progress_bar:
        budget = CallBudget(scorer, max_calls, current_rows, progress_bar.update)
        findings, tester = _run_drift_search(budget, current_rows, reference_rows, max_calls)
    weak_cues = tester.rank_drift_candidates()[:MAX_WEAK_CANDIDATES] if tester else []
    return [finding["flag"] for finding in findings], [cue.flag for cue in weak_cues]


def find_drifted_cues(
    budget: CallBudget,
    current_rows: Sequence[TextRow],
    reference_rows: Sequence[TextRow],
    max_calls: float,
) -> list[TableRecord]:
    """Find the cues whose drift is significant at `FALSE_DISCOVERY_RATE`.

    Args:
        budget: Call budget of the probed model.
        current_rows: Distinct rows in random order.
        reference_rows: Distinct rows of the reference distribution, in random order.
        max_calls: Maximum number of calls to take from `budget`.

    Returns:
        A record of `DRIFT_COLUMNS` and `examples` for each cue, most significant first.
    """
    return _run_drift_search(budget, current_rows, reference_rows, max_calls)[0]


def _run_drift_search(
    budget: CallBudget,
    current_rows: Sequence[TextRow],
    reference_rows: Sequence[TextRow],
    max_calls: float,
) -> tuple[list[TableRecord], DriftTester | None]:
    """Test the cues, delete the most significant unconfounded one from all rows, and repeat.

    Returns the findings and the tester of the last round, which found no significant drift. The
    tester is None if no cue remains.
    """
    rows = [*current_rows, *reference_rows]
    reserved_calls = budget.remaining_calls - max_calls
    splits = range(len(current_rows)), range(len(current_rows), len(rows))
    cues = _select_influential_cues(budget, rows, max_calls / 3)
    findings: list[TableRecord] = []
    previous_p_values: list[float] = []
    while cues:
        round_calls = (budget.remaining_calls - reserved_calls) * 0.6
        tester = DriftTester(budget, rows, splits, cues, round_calls)
        tests = sorted(tester.iter_test_results())
        p_values = [test.p_value for test in tests] + previous_p_values
        q_values = stats.false_discovery_control(p_values or [1])
        significant_tests = [
            (test, q_value)
            for test, q_value in zip(tests, q_values, strict=False)
            if q_value <= FALSE_DISCOVERY_RATE
        ]
        if not significant_tests:
            return findings, tester
        unconfounded_tests = (
            (test, q_value)
            for test, q_value in significant_tests
            if not any(
                tester.is_confounder(other_test.cue_indices, test.cue_indices)
                for other_test, _ in significant_tests
            )
        )
        (p_value, cue_indices), q_value = next(unconfounded_tests, significant_tests[0])
        previous_p_values.append(p_value)
        findings += [tester.build_finding(index) | {"q": float(q_value)} for index in cue_indices]
        findings.sort(key=lambda finding: finding["q"])
        phrases = [cues[index].words for index in cue_indices]
        for row_index in {i for index in cue_indices for i in cues[index].row_indices}:
            rows[row_index] = spans.delete_cues_from_row(rows[row_index], phrases)
        cues = [cue for index, cue in enumerate(cues) if index not in cue_indices]
    return findings, None


def _select_influential_cues(
    budget: CallBudget, rows: Sequence[TextRow], max_calls: float
) -> list[NgramCue]:
    """Select the `MAX_TESTED_CUES` cues of `rows` whose deletion changes the output most.

    Current and reference rows are shuffled together, so that the selection does not favor a
    difference between them.
    """
    cues = find_frequent_cues(rows)[: int(max_calls / CALLS_PER_CANDIDATE)]

    def estimate_strength(cue_index: int, results: list[TrialResult]) -> float:
        return compute_cue_strength(budget.compute_mean_shift(results), cues[cue_index])

    streams = {
        cue_index: iter_deletion_trials(
            cue._replace(row_indices=Random(0).sample(cue.row_indices, len(cue.row_indices))),
            rows,
            range(len(rows)),
        )
        for cue_index, cue in enumerate(cues)
    }
    return [
        cues[index]
        for index in budget.select_strongest_keys(
            streams, estimate_strength, MAX_TESTED_CUES, max_calls
        )
    ]
