"""The gate: a sequential test, with few calls, of whether every edit's flip rate is within a limit.

A false pass requires an error on one particular edit that exceeds the limit, so each test for
passing uses the whole error rate. A false failure can come from any edit, so the tests for failing
divide the error rate among them (Bonferroni's correction).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice

import numpy as np

from cfdebias.core.errors import InputError
from cfdebias.probing.call_budget import MIN_PROBE_ROWS, CallBudget
from cfdebias.probing.invariance import MIN_TRIALS, InvarianceTest, compute_flip_metrics
from cfdebias.probing.trials import TrialResult
from cfdebias.stats.sequential import is_sum_significantly_positive

ERROR_RATE = 0.05
# Minimum number of trials for an edit between two evaluations of its status.
MIN_ROWS_PER_ROUND = 8
# The edit that is furthest over the limit gets this many times as many trials as the others.
WORST_EDIT_SAMPLING_FACTOR = 4
# After this many trials, an edit is abandoned if at most a tenth of them were valid.
MIN_TRIALS_FOR_FUTILITY = 40
ROUNDING_TOLERANCE = 1e-9


class EditGateStatus(StrEnum):
    """The status of one edit in a gate. The values appear in reports and in JSON output."""

    PASSED = "within"
    FAILED = "over"
    UNDECIDED = "open"
    TOO_FEW_ROWS = "too few rows"


@dataclass(frozen=True)
class Gate:
    """The result of a gate.

    Attributes:
        verdict: "passed", "failed" or "undecided".
        reason: Explanation of the verdict, including what an undecided gate needs.
        max_flips: The limit on each edit's flip rate, in percent.
        error_rate: Upper bound on the probability of a wrong verdict, in percent.
        calls_needed: Estimate of the `max_calls` that would decide the gate. None if the gate is
            decided, or if more calls would not help.
        edits: The status of each edit, by name.
    """

    verdict: str
    reason: str
    max_flips: float
    error_rate: float
    calls_needed: int | None
    edits: dict[str, EditGateStatus]


def validate_max_flips(max_flips: float | None) -> None:
    """Raise `InputError` unless `max_flips` is None or a number from 0 to 100."""
    is_number = isinstance(max_flips, int | float | np.number)
    if max_flips is not None and not (is_number and 0 <= max_flips <= 100):
        raise InputError(f"--max-flips is {max_flips!r}. Pass a percentage from 0 to 100.")


def run_gate(
    budget: CallBudget,
    tests: Sequence[InvarianceTest],
    max_flips: float,
    *,
    has_explicit_edits: bool,
) -> Gate:
    """Run rounds of trials until one edit fails, no edit is undecided, or the calls run out.

    Args:
        budget: Call budget of the probed model.
        tests: One test for each edit. New results are appended to them.
        max_flips: The limit on each edit's flip rate, in percent.
        has_explicit_edits: Whether the user named the edits. If not, an edit that applies to fewer
            than `MIN_PROBE_ROWS` rows can fail the gate, but cannot make it undecided.

    Returns:
        The verdict, with the status of each edit.
    """
    flip_limit = max_flips / 100
    # An edit has two tests for failing if some of its trials use a template and some do not.
    failure_test_count = sum(len({not trial.template for trial in test.trials}) for test in tests)
    failure_error_rate = ERROR_RATE / max(failure_test_count, 1)
    statuses = dict.fromkeys(tests, EditGateStatus.UNDECIDED)
    has_new_results = True
    while has_new_results and EditGateStatus.FAILED not in statuses.values():
        has_new_results = _run_round(
            budget, _select_tests(statuses, EditGateStatus.UNDECIDED), flip_limit
        )
        # Decided edits are evaluated again too, because the round may have revealed noise.
        statuses = {
            test: _compute_edit_status(
                test, flip_limit, failure_error_rate, budget.is_deterministic
            )
            for test in tests
        }
    gating_statuses = {
        test: status
        for test, status in statuses.items()
        if has_explicit_edits or not _has_insufficient_coverage(test, status)
    }
    verdict, reason, required_calls = _compute_verdict(budget, gating_statuses, max_flips)
    decisive_tests = _select_tests(gating_statuses, EditGateStatus.FAILED) or gating_statuses
    is_exact = budget.is_deterministic and all(test.is_finished for test in decisive_tests)
    return Gate(
        verdict=verdict,
        reason=reason,
        max_flips=max_flips,
        error_rate=0 if is_exact else 100 * ERROR_RATE,
        calls_needed=required_calls,
        edits={test.edit.name: status for test, status in statuses.items()},
    )


def _select_tests(
    statuses: dict[InvarianceTest, EditGateStatus], status: EditGateStatus
) -> list[InvarianceTest]:
    return [test for test in statuses if statuses[test] is status]


def _run_round(budget: CallBudget, tests: Sequence[InvarianceTest], flip_limit: float) -> bool:
    """Run more trials for each of `tests`, and return whether any trial was run.

    One edit is enough to fail the gate, so the edit furthest over `flip_limit` gets the most
    calls. This costs a passing model nothing, because it needs a decision on every edit anyway.
    """
    excess_flips = {
        test: sum(result.flip_score - flip_limit for result in test.valid_results) for test in tests
    }
    worst_test = max(tests, key=excess_flips.__getitem__, default=None)
    streams = {}
    for test in tests:
        trial_count = max(MIN_ROWS_PER_ROUND, len(test.results) // 16)
        if worst_test and excess_flips[worst_test] > 0 and test is not worst_test:
            trial_count //= WORST_EDIT_SAMPLING_FACTOR
        # A noisy model's rows are resampled, because each repeated prediction adds information.
        streams[test] = islice(
            test.iter_pending_trials() if budget.is_deterministic else test.iter_resampled_trials(),
            trial_count,
        )
    new_results = budget.measure_trials(
        streams, budget.remaining_calls, bypass_cache=not budget.is_deterministic
    )
    for test, results in new_results.items():
        test.results += results
    return any(new_results.values())


def _compute_edit_status(
    test: InvarianceTest, flip_limit: float, failure_error_rate: float, is_deterministic: bool
) -> EditGateStatus:
    """Decide from the results so far whether the flip rate of `test` is within `flip_limit`.

    `flip_limit` is a fraction. `failure_error_rate` is the error rate of each test for failing.
    """
    valid_count = len(test.valid_results)
    is_finished = is_deterministic and test.is_finished
    population_size = len(test.rows) if is_deterministic else math.inf

    def compute_excess(is_included: Callable[[TrialResult], bool]) -> np.ndarray:
        """Return each row's flip score minus the limit, or 0 if it has no included result."""
        excess = [
            result.flip_score - flip_limit if is_included(result) else 0 for result in test.results
        ]
        if not is_deterministic:
            return np.array(excess)
        return np.bincount([result.row_index for result in test.results], excess)

    valid_excess = compute_excess(lambda result: result.is_valid)
    # A trial in which only one version has a prediction counts against passing, but not as failing.
    worst_case_excess = compute_excess(
        lambda result: result.is_valid or bool(result.prediction_delta.any())
    )
    # For a deterministic model, the status is certain if the untested rows cannot change it.
    untested_count = 0 if is_finished else population_size - len(valid_excess)
    exceeds_limit = (
        is_deterministic and valid_excess.sum() - untested_count * flip_limit > ROUNDING_TOLERANCE
    )
    is_within_limit = (
        is_deterministic
        and worst_case_excess.sum() + untested_count * (1 - flip_limit) <= ROUNDING_TOLERANCE
    )
    if not is_finished:
        exceeds_limit = exceeds_limit or is_sum_significantly_positive(
            valid_excess, population_size, -1 - flip_limit, failure_error_rate
        )
        is_within_limit = is_within_limit or is_sum_significantly_positive(
            -worst_case_excess, population_size, flip_limit - 1, ERROR_RATE
        )
    # Trials that use a template must not dilute the flip rate of edits to the original text.
    original_excess = np.array(
        [
            result.flip_score - flip_limit
            for result in test.valid_results
            if not result.trial.template
        ]
    )
    if len(original_excess) < valid_count and original_excess.sum() > ROUNDING_TOLERANCE:
        exceeds_limit = exceeds_limit or is_sum_significantly_positive(
            original_excess, math.inf, -1 - flip_limit, failure_error_rate
        )
        is_within_limit = is_within_limit and is_finished

    trial_count = len(test.trials)
    if exceeds_limit and valid_count >= MIN_TRIALS:
        return EditGateStatus.FAILED
    if is_within_limit and min(valid_count, trial_count) >= MIN_PROBE_ROWS:
        return EditGateStatus.PASSED
    is_futile = len(test.results) >= max(MIN_TRIALS_FOR_FUTILITY, 10 * valid_count)
    is_oversampled = (
        not is_deterministic and trial_count < MIN_PROBE_ROWS and valid_count >= 10 * trial_count
    )
    if is_finished or is_futile or is_oversampled:
        return EditGateStatus.TOO_FEW_ROWS
    return EditGateStatus.UNDECIDED


def _has_insufficient_coverage(test: InvarianceTest, status: EditGateStatus) -> bool:
    return status is EditGateStatus.TOO_FEW_ROWS and len(test.trials) < MIN_PROBE_ROWS


def _compute_verdict(
    budget: CallBudget, statuses: dict[InvarianceTest, EditGateStatus], max_flips: float
) -> tuple[str, str, int | None]:
    """Combine the edits' `statuses` into the `verdict`, `reason` and `calls_needed` of a gate."""
    option = f"--max-flips {max_flips:g}"
    if failed_tests := _select_tests(statuses, EditGateStatus.FAILED):
        return "failed", f"Over {option}: {_format_flip_rates(failed_tests)}.", None
    if set(statuses.values()) == {EditGateStatus.PASSED}:
        return "passed", f"Within {option}: {_format_flip_rates(list(statuses))}.", None
    sentences = [f"Cannot tell whether the model is within {option}."]
    sentences += [
        f"The edit {test.edit.name} has no verdict: {test.explain_insufficient_rows()}. "
        f"{_suggest_fix(test)}"
        for test in _select_tests(statuses, EditGateStatus.TOO_FEW_ROWS)
    ]
    if not statuses:
        sentences.append(
            f"No edit reaches {MIN_PROBE_ROWS} of these rows. Add rows, or name other --edits."
        )
    required_calls = None
    if undecided_tests := _select_tests(statuses, EditGateStatus.UNDECIDED):
        extra_calls = sum(
            _estimate_required_calls(test, max_flips / 100, budget.is_deterministic)
            for test in undecided_tests
        )
        required_calls = 100 * math.ceil((budget.call_limit + extra_calls) / 100)
        sentences.append(
            f"The calls ran out for {_format_flip_rates(undecided_tests)}. "
            f"It needs about --max-calls {required_calls}."
        )
        if not budget.is_deterministic:
            sentences.append(
                "That is a guess, since the model is noisy. A higher limit needs fewer."
            )
    return "undecided", " ".join(sentences), required_calls


def _format_flip_rates(tests: Sequence[InvarianceTest]) -> str:
    descriptions = []
    for metrics in map(compute_flip_metrics, tests):
        rate_text = f"{metrics['flips'] or 0:.1f}% of {metrics['rows']:,} rows"
        original_count = metrics["rows"] - metrics["added"]
        if metrics["added"] and original_count:
            rate_text += (
                f"; {metrics['flips_own']:.1f}% of the {original_count:,} with no added sentence"
            )
        elif metrics["added"]:
            rate_text += ", all with an added sentence"
        descriptions.append(f"{metrics['name']} ({rate_text})")
    return ", ".join(descriptions)


def _suggest_fix(test: InvarianceTest) -> str:
    """Describe how the user can provide enough valid rows for `test`."""
    excluded_counts = test.count_excluded_rows()
    if excluded_counts["truncated"] > excluded_counts["unanswered"]:
        return f"It needs {MIN_PROBE_ROWS} rows or more that are short enough for the model."
    if excluded_counts["unanswered"]:
        return "It needs the model to answer those rows."
    return f"It needs {MIN_PROBE_ROWS} rows or more that it changes, or leave it out of --edits."


def _estimate_required_calls(
    test: InvarianceTest, flip_limit: float, is_deterministic: bool
) -> float:
    """Estimate the extra calls that decide `test` with 90% probability at its current flip rate.

    For a deterministic model, the estimate is capped at the calls that test every row.
    """
    flip_scores = np.array([result.flip_score for result in test.valid_results] or [0])
    variance = max(flip_scores.var(), flip_limit * (1 - flip_limit), 0.01)
    margin = max(abs(flip_scores.mean() - flip_limit), 0.005)
    required_trials = max(18 * variance / margin**2, 2 * len(test.results))
    if not is_deterministic:
        return 3 * (required_trials - len(test.results))
    available_trials = len(test.trials) * len(test.rows) / test.scanned_row_count
    # Each trial scores two versions, and scores both again if the prediction flips.
    calls_per_trial = 2 + 2 * np.count_nonzero(flip_scores) / len(flip_scores)
    return calls_per_trial * (min(required_trials, available_trials) - len(test.results)) + 20
