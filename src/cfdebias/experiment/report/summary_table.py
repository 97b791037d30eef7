"""The summary page's table: each method's gain on a challenge set, and its in-distribution cost."""

from itertools import product

from cfdebias.experiment.report import captions
from cfdebias.experiment.report.contrasts import compute_gain
from cfdebias.experiment.report.manifest import TABLE_TITLES
from cfdebias.experiment.report.results import ExperimentResults, ScoredSystem
from cfdebias.render.tables import NumericCell, ReportTable, TableCell, TableRow

SUMMARY_CAPTION = (
    "Scores are means over seeds. A training method is set against the baseline, and a query "
    "against the same model's plain inference. The verdict is on whether it helps on the challenge "
    "set, and the last column is what it costs in distribution."
)


def _select_entries(results: ExperimentResults, task: str) -> list[tuple[ScoredSystem, str]]:
    """Pair each system of `task` with `plain`, and those not debiased in training with queries."""
    systems = results.get_task_systems(task)
    trained_systems = [system for system in systems if system.is_trained]
    existing_systems = [system for system in systems if not system.is_trained]
    baseline_systems = [system for system in systems if system.method == "baseline"]
    return [
        *product(trained_systems, ["plain"]),
        *product(baseline_systems or trained_systems, results.table_queries[1:]),
        *product(existing_systems, results.table_queries),
    ]


def _build_summary_cells(
    results: ExperimentResults, system: ScoredSystem, task: str, split: str | None, query: str
) -> list[TableCell]:
    """Build the score, gain and verdict cells, which are empty if `split` is None."""
    if split is None:
        return [None] * 3
    values = results.get_values(system, task, split, query)
    score = NumericCell(float(values.mean())) if len(values) else None
    # An existing model is not a training method, so it is not compared with the baseline.
    is_comparable = system.is_trained or query != "plain"
    if is_comparable and (gain := compute_gain(results, system, task, split, query)):
        return [score, gain.table_cell, gain.format_verdict()]
    return [score, None, None]


def build_summary_table(results: ExperimentResults) -> ReportTable:
    """Build the summary table of `results`, with a section for each challenge set."""
    sections = [
        (name, split) for name, task in results.tasks.items() for split in task.challenges or [None]
    ]
    # Without any challenge set, the three columns that describe one are omitted.
    challenge_column_count = 3 if results.list_challenge_splits() else 0
    rows: list[TableRow] = []
    for task, split in sections:
        test_split = results.tasks[task].test
        if len(sections) > 1:
            heading = (
                results.format_challenge_title(task, split)
                if split
                else results.format_task_title(task)
            )
            if results.tasks[task].metric == "macro_f1":
                heading += " (macro-F1)"
            rows.append(heading)
        for system, query in _select_entries(results, task):
            challenge_cells = _build_summary_cells(results, system, task, split, query)
            if challenge_cells[0] or not split:
                rows.append(
                    [
                        results.format_row_title(system, query, short=True),
                        *challenge_cells[:challenge_column_count],
                        *_build_summary_cells(results, system, task, test_split, query)[:2],
                    ]
                )
    challenge_title = "Challenge"
    test_title = "In distribution"
    if len(sections) == 1:
        challenge_title = results.format_split_title(task, split or "")
        test_title = results.format_split_title(task, test_split)
    challenge_headers = [challenge_title, "Gain [95%]", "Verdict"][:challenge_column_count]
    return ReportTable(
        TABLE_TITLES["summary"],
        f"{SUMMARY_CAPTION} {captions.describe_intervals(results)}",
        captions.build_ungrouped_columns("Method", *challenge_headers, test_title, "Change [95%]"),
        rows,
        captions.describe_setup(results),
    )
