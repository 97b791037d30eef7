"""The paper's claims, the verdict on each, and the tables that report those verdicts.

A claim consists of cases, such as one model on one test set. In each case, a gain must exceed the
claim's threshold.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from cfdebias.experiment.report.captions import (
    build_ungrouped_columns,
    describe_intervals,
    describe_setup,
)
from cfdebias.experiment.report.contrasts import (
    AT_CHANCE,
    Contrast,
    SystemQuery,
    compute_contrast,
    compute_gain,
)
from cfdebias.experiment.report.manifest import TABLE_TITLES
from cfdebias.experiment.report.paper_tables import (
    get_sharpness_control_rule,
    select_analyzed_entries,
)
from cfdebias.experiment.report.results import (
    PAPER_QUERIES,
    ExperimentResults,
    ScoredSystem,
    TaskSplit,
)
from cfdebias.models.methods import PAPER_METHODS, TABLE_5_ONLY
from cfdebias.render.tables import ReportTable, TableRow
from cfdebias.stats.seed_intervals import ClaimVerdict

MAX_COST_POINTS = 0.5
QUERY_GAIN_DESCRIPTION = "The gain over plain inference."
VERDICT_ORDER: tuple[ClaimVerdict, ...] = ("fails", "inconclusive", "holds")
VERDICT_RULE_NOTE = (
    "A claim has a case for each model and test set, and the table counts those that hold. The "
    "claim holds if all do, fails if any fails, and is otherwise inconclusive."
)

# Yields each case's name and gain. The gain is None if the experiment lacks the scores for it.
CaseIterator = Iterator[tuple[str, Contrast | None]]


class Claim(NamedTuple):
    """A claim of the paper.

    Attributes:
        text: The claim, as the report states it.
        metric_description: Sentence that defines the gain of a case.
        iter_cases: Computes the cases from an experiment's scores.
        threshold: Value that each gain must exceed, in percentage points.
    """

    text: str
    metric_description: str
    iter_cases: Callable[[ExperimentResults], CaseIterator]
    threshold: float = 0


class ClaimCase(NamedTuple):
    """One comparison that tests a claim, with its name in the report, its gain and its verdict."""

    name: str
    gain: Contrast
    verdict: ClaimVerdict


CasesByClaim = Mapping[Claim, Sequence[ClaimCase]]


def _get_existing_systems(results: ExperimentResults) -> list[ScoredSystem]:
    return [system for system in results.systems if not system.is_trained]


def _get_paper_systems(results: ExperimentResults) -> list[ScoredSystem]:
    return results.get_systems_by_method(*PAPER_METHODS) or _get_existing_systems(results)


def _get_paper_challenge_splits(results: ExperimentResults) -> list[TaskSplit]:
    """List the challenge sets in `results` except added ones, on which the paper claims nothing."""
    return [
        task_split
        for task_split in results.list_challenge_splits()
        if not results.is_extra_challenge_set(*task_split)
    ]


def _get_in_distribution_splits(results: ExperimentResults) -> list[TaskSplit]:
    return [(name, task.test) for name, task in results.tasks.items()]


def _format_case_name(
    results: ExperimentResults, system: ScoredSystem, query: str, task: str, split: str
) -> str:
    task_prefix = f"{results.format_task_title(task)} " if len(results.tasks) > 1 else ""
    title = results.format_row_title(system, query, short=True)
    return f"{title} on {task_prefix}{results.format_split_title(task, split)}"


def _iter_gain_cases(
    results: ExperimentResults,
    systems: list[ScoredSystem],
    queries: Sequence[str] = PAPER_QUERIES,
    list_splits: Callable[[ExperimentResults], list[TaskSplit]] = _get_paper_challenge_splits,
) -> CaseIterator:
    """Yield the gain of each of `systems` under each of `queries` on each of `list_splits`."""
    for system, task_split, query in product(systems, list_splits(results), queries):
        yield (
            _format_case_name(results, system, query, *task_split),
            compute_gain(results, system, *task_split, query),
        )


def _iter_query_gain_cases(results: ExperimentResults) -> CaseIterator:
    systems = results.get_systems_by_method("baseline") or _get_existing_systems(results)
    return _iter_gain_cases(results, systems)


def _iter_te_vs_tie_cases(results: ExperimentResults) -> CaseIterator:
    for system, task_split in product(
        _get_paper_systems(results), _get_paper_challenge_splits(results)
    ):
        contrast = compute_contrast(
            results, *task_split, [SystemQuery(system, "te")], [SystemQuery(system, "tie")]
        )
        yield _format_case_name(results, system, "plain", *task_split), contrast


def _iter_tie_cost_cases(results: ExperimentResults) -> CaseIterator:
    return _iter_gain_cases(
        results, _get_paper_systems(results), ["tie"], _get_in_distribution_splits
    )


def _iter_training_gain_cases(results: ExperimentResults) -> CaseIterator:
    return _iter_gain_cases(results, results.get_systems_by_method(*PAPER_METHODS[1:]), ["plain"])


def _iter_combined_gain_cases(results: ExperimentResults) -> CaseIterator:
    return _iter_gain_cases(results, results.get_systems_by_method(*PAPER_METHODS[1:]))


def _iter_existing_model_cases(results: ExperimentResults) -> CaseIterator:
    return _iter_gain_cases(results, _get_existing_systems(results))


def _iter_atie_accuracy_cases(results: ExperimentResults) -> CaseIterator:
    """For each heuristic in `results`, compare the entries with the lowest and highest ATIE."""
    task, split, heuristics = results.find_groups("heuristic") or ("", "", [])
    for heuristic in heuristics:
        group = f"heuristic={heuristic}"
        mean_aties = {}
        for system, query in select_analyzed_entries(results, task):
            atie = results.get_values(system, task, split, query, metric="group_atie", group=group)
            if len(atie) and query not in results.settings.queries:
                mean_aties[SystemQuery(system, query)] = atie.mean()
        entries = sorted(mean_aties, key=mean_aties.__getitem__)
        if len(entries) >= 3:
            half_count = len(entries) // 2
            yield (
                f"{heuristic.replace('_', ' ')} on {results.format_split_title(task, split)}",
                compute_contrast(
                    results, task, split, entries[:half_count], entries[-half_count:], group
                ),
            )


def _iter_ipw_comparison_cases(results: ExperimentResults) -> CaseIterator:
    for ipw_system, other_system in product(
        results.get_systems_by_method("reweighting"), results.get_systems_by_method(*TABLE_5_ONLY)
    ):
        contrast = compute_contrast(
            results, "mnli", "hans", [SystemQuery(ipw_system)], [SystemQuery(other_system)]
        )
        yield f"against {other_system.title}", contrast


def _iter_sharpness_control_cases(results: ExperimentResults) -> CaseIterator:
    for system, task_split in product(
        _get_paper_systems(results), _get_in_distribution_splits(results)
    ):
        contrast = compute_contrast(
            results,
            *task_split,
            treatment=[SystemQuery(system, "te", get_sharpness_control_rule(results))],
            reference=[SystemQuery(system, "te", "off")],
        )
        yield _format_case_name(results, system, "te", *task_split), contrast


CLAIMS = (
    Claim("TIE and TE help on challenge sets", QUERY_GAIN_DESCRIPTION, _iter_query_gain_cases),
    Claim("TE gains more than TIE", "TE's score less TIE's.", _iter_te_vs_tie_cases),
    Claim(
        f"TIE costs under {MAX_COST_POINTS} in distribution",
        "The change from plain inference.",
        _iter_tie_cost_cases,
        threshold=-MAX_COST_POINTS,
    ),
    Claim("Debiased training helps", "The gain over the baseline.", _iter_training_gain_cases),
    Claim("Queries add to debiased training", QUERY_GAIN_DESCRIPTION, _iter_combined_gain_cases),
    Claim("Queries help existing models", QUERY_GAIN_DESCRIPTION, _iter_existing_model_cases),
    Claim(
        "Lower ATIE, higher accuracy",
        "The mean accuracy of the half of Table 2's methods with the lowest ATIE, less that of the "
        "half with the highest.",
        _iter_atie_accuracy_cases,
    ),
    Claim(
        "IPW is the best reweighting",
        "IPW's challenge score less the other's.",
        _iter_ipw_comparison_cases,
    ),
    Claim(
        "Sharpness control cuts TE's cost",
        "TE's in-distribution score with the control, less its score without.",
        _iter_sharpness_control_cases,
    ),
)


def _evaluate_claim(claim: Claim, results: ExperimentResults) -> list[ClaimCase]:
    return [
        ClaimCase(name, gain, gain.get_verdict(claim.threshold))
        for name, gain in claim.iter_cases(results)
        if gain
    ]


def evaluate_claims(results: ExperimentResults) -> CasesByClaim:
    """Evaluate every claim's cases on `results`, omitting the claims that it has no scores for."""
    return {claim: cases for claim in CLAIMS if (cases := _evaluate_claim(claim, results))}


def _find_deciding_case(cases: Sequence[ClaimCase]) -> ClaimCase:
    """Return the weakest of `cases`, whose verdict is the verdict of the claim."""

    def get_sort_key(case: ClaimCase) -> tuple[int, bool, float]:
        _, low, high = case.gain.interval
        bound = high if case.verdict == "fails" else low
        return VERDICT_ORDER.index(case.verdict), not case.gain.inconclusive_reason, bound

    return min(cases, key=get_sort_key)


def _format_verdict_counts(cases: Iterable[ClaimCase]) -> str:
    """Count the verdicts of `cases`, as in "2 hold, 1 fails"."""
    counts = Counter(case.verdict for case in cases)
    return ", ".join(
        f"{count} {verdict if count == 1 else verdict.removesuffix('s')}"
        for verdict in ("holds", "fails", "inconclusive")
        if (count := counts[verdict])
    )


def summarize_verdicts(cases_by_claim: CasesByClaim) -> str:
    """State how many of the claims in `cases_by_claim` hold, fail or are inconclusive."""
    if not cases_by_claim:
        return "This run tests none of the paper's claims."
    verdict_counts = _format_verdict_counts(map(_find_deciding_case, cases_by_claim.values()))
    tested_count = len(cases_by_claim) if len(cases_by_claim) < len(CLAIMS) else "all"
    summary = (
        f"On its own data and models, this run tests {tested_count} of the paper's {len(CLAIMS)} "
        f"claims: {verdict_counts}."
    )
    reasons = [case.gain.inconclusive_reason for cases in cases_by_claim.values() for case in cases]
    if at_chance_count := reasons.count(AT_CHANCE):
        summary += f" In {at_chance_count} of their {len(reasons)} cases the models are at chance."
    return summary


def build_claims_table(
    results: ExperimentResults, cases_by_claim: CasesByClaim
) -> ReportTable | None:
    """Build the table with each claim's verdict and weakest case.

    Args:
        results: The experiment's scores.
        cases_by_claim: Result of `evaluate_claims`.

    Returns:
        The table, or None if no claim was tested.
    """
    if not cases_by_claim:
        return None
    rows: list[TableRow] = []
    for claim, cases in cases_by_claim.items():
        case_name, gain, verdict = _find_deciding_case(cases)
        holding_count = sum(case.verdict == "holds" for case in cases)
        if gain.inconclusive_reason:
            case_name += f": {gain.inconclusive_reason}"
        rows.append(
            [claim.text, verdict, f"{holding_count} of {len(cases)}", case_name, gain.table_cell]
        )
    return ReportTable(
        TABLE_TITLES["claims"],
        f"{summarize_verdicts(cases_by_claim)} {VERDICT_RULE_NOTE} {describe_intervals(results)}",
        build_ungrouped_columns("Claim", "Verdict", "Cases", "Weakest case", "Difference [95%]"),
        rows,
        describe_setup(results),
    )


def build_case_tables(
    results: ExperimentResults, cases_by_claim: CasesByClaim
) -> list[ReportTable]:
    """Build a table of all cases for each claim in `cases_by_claim`, evaluated on `results`."""
    return [
        ReportTable(
            claim.text,
            f"{claim.metric_description} It must be above {claim.threshold:g}. "
            f"Cases: {_format_verdict_counts(cases)}.",
            build_ungrouped_columns("Case", "Difference [95%]", "Verdict"),
            [
                [name, gain.table_cell, gain.format_verdict(claim.threshold)]
                for name, gain, _ in cases
            ],
            notes=[describe_intervals(results)],
        )
        for claim, cases in cases_by_claim.items()
    ]
