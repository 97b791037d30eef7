"""The tables of the audits: dataset artifacts, and the shortcuts that each system relies on."""

import pandas as pd

from cfdebias.experiment.records import TaskArtifacts
from cfdebias.experiment.report.captions import (
    build_ungrouped_columns,
    describe_data,
    describe_setup,
)
from cfdebias.experiment.report.manifest import ARTIFACTS_FILE, TABLE_TITLES
from cfdebias.experiment.report.results import ExperimentResults
from cfdebias.render.tables import NumericCell, ReportTable, TableCell, TableRow

MAX_ARTIFACTS_PER_TASK = 12
MAX_SHORTCUTS_PER_TASK = 25
MAX_REDUNDANT_FEATURES = 3
# A system relies on a shortcut if the audit detects it in at least this fraction of the seeds.
MIN_DETECTION_RATE = 0.5
ARTIFACTS_COLUMNS = build_ungrouped_columns(
    "Artifact", "Label", "Rows", "Its share with (%)", "without (%)", "Alike"
)
ARTIFACTS_CAPTION = (
    "The words, phrases and features that go with a label in the training rows, at a false "
    "discovery rate of 5%, and that label's share of the rows with and without each. Those alike "
    f"mark much the same rows. The strongest come first, and {ARTIFACTS_FILE} has more. A telling "
    "word may be an honest one, such as “excellent” in a review. The accuracy from one text alone "
    "is on held-out training rows."
)


def build_artifacts_table(results: ExperimentResults) -> ReportTable:
    """Tabulate the features that predict a label in the training rows of each task in `results`."""
    rows: list[TableRow] = []
    for audit in results.artifacts:
        rows.append(f"{results.format_task_title(audit.task)}: {_format_task_summary(audit)}")
        rows += [
            [
                artifact["name"],
                artifact["label"],
                NumericCell(artifact["rows"], format_spec=",.0f"),
                NumericCell(artifact["share"], format_spec=".1f"),
                NumericCell(artifact["share_elsewhere"], format_spec=".1f"),
                ", ".join(artifact["echoes"][:MAX_REDUNDANT_FEATURES]),
            ]
            for artifact in audit.artifacts[:MAX_ARTIFACTS_PER_TASK]
        ] or [_build_placeholder_row(len(ARTIFACTS_COLUMNS))]
    return ReportTable(
        TABLE_TITLES["artifacts"],
        ARTIFACTS_CAPTION,
        ARTIFACTS_COLUMNS,
        rows,
        describe_data(results, results.tasks),
    )


def _build_placeholder_row(column_count: int) -> list[TableCell]:
    return ["None found", *[None] * (column_count - 1)]


def _format_task_summary(audit: TaskArtifacts) -> str:
    """State the partial-input and majority-class accuracies of `audit`, and its duplicates."""
    accuracies = [
        f"{field} alone {score:.1f}" for field, score in audit.alone.items() if score is not None
    ]
    accuracies.append(f"commonest class {audit.majority:.1f}")
    return (
        f"{', '.join(accuracies)}; {audit.copies:,} copies, "
        f"{audit.conflicts:,} texts with two labels"
    )


def build_shortcuts_table(results: ExperimentResults) -> ReportTable | None:
    """Tabulate which shortcuts each system removes or keeps, relative to the baseline.

    Return None if `results` has no audit of its runs.
    """
    audit = results.shortcuts
    if audit is None:
        return None
    # `rate_gap` is the false-positive rate with the cue minus that without it, in points.
    audit = audit.assign(
        rate_gap=audit["rate"] - audit["rate_elsewhere"],
        detection_rate=audit["found"] == "True",
        listed=audit["listed"] == "True",
    )
    columns = build_ungrouped_columns(
        "Shortcut", "Favours", *(system.title for system in results.systems)
    )
    rows: list[TableRow] = []
    for name, task in results.tasks.items():
        task_rows = _build_shortcut_rows(results, audit[audit["task"] == name])
        heading = (
            f"{results.format_task_title(name)}, on {results.format_split_title(name, task.test)}"
        )
        if len(task_rows) > MAX_SHORTCUTS_PER_TASK:
            heading += f": the {MAX_SHORTCUTS_PER_TASK} largest of {len(task_rows)}"
        rows.append(heading)
        rows += task_rows[:MAX_SHORTCUTS_PER_TASK] or [_build_placeholder_row(len(columns))]
    caption = (
        "Among rows where the favoured class is wrong, how many points more often a system says "
        "it with the shortcut's cue than without, in the mean over seeds. A system leans on a "
        "shortcut if the audit finds it in at least half of its seeds. Against the baseline, a "
        "shortcut remains, is new, or is removed: no longer found, and under half its size. One "
        "that is no longer found but is still larger than that is unclear. shortcuts.csv has every "
        "run. The largest come first."
    )
    return ReportTable(TABLE_TITLES["shortcuts"], caption, columns, rows, describe_setup(results))


def _build_shortcut_rows(results: ExperimentResults, audit: pd.DataFrame) -> list[TableRow]:
    """Build a row for each shortcut in `audit` that a system relies on, the largest first."""
    seed_means = audit.groupby(["name", "favours", "model", "method"])[
        ["rate_gap", "detection_rate", "listed"]
    ].mean()
    baseline = next(iter(results.get_systems_by_method("baseline")), None)
    rows_with_gaps = []
    for (shortcut, favored_class), system_means in seed_means.groupby(level=[0, 1]):
        # Keyed by model and method, which compare equal to a `ScoredSystem`.
        findings = {finding.Index[2:]: finding for finding in system_means.itertuples()}
        if not any(
            finding.detection_rate >= MIN_DETECTION_RATE and finding.listed
            for finding in findings.values()
        ):
            continue
        cells = [
            _format_shortcut_cell(
                findings[system],
                findings.get(baseline) if system.is_trained and system != baseline else None,
            )
            if system in findings
            else None
            for system in results.systems
        ]
        max_gap = system_means["rate_gap"][
            system_means["detection_rate"] >= MIN_DETECTION_RATE
        ].max()
        rows_with_gaps.append((max_gap, [shortcut, favored_class, *cells]))
    rows_with_gaps.sort(key=lambda entry: entry[0], reverse=True)
    return [row for _, row in rows_with_gaps]


def _format_shortcut_cell(finding: pd.Series, baseline_finding: "pd.Series | None") -> str:
    """Format the rate gap of `finding`, with its status relative to `baseline_finding`."""
    is_detected = finding.detection_rate >= MIN_DETECTION_RATE
    if baseline_finding is None:
        status = "leans" if is_detected else ""
    elif baseline_finding.detection_rate < MIN_DETECTION_RATE:
        status = "new" if is_detected else ""
    elif is_detected:
        status = "remains"
    else:
        status = "removed" if finding.rate_gap < baseline_finding.rate_gap / 2 else "unclear"
    return f"{finding.rate_gap:z.1f} {status}".strip()
