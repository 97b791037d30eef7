"""Terminal and HTML reports of a data audit."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cfdebias.auditing import text_report
from cfdebias.auditing.data_audit import DataAudit
from cfdebias.auditing.html_report import (
    EXAMPLES_PER_FINDING,
    LEGEND,
    RANKING_NOTE,
    build_cue_example,
    format_q_and_redundant_names,
    select_shortest_rows,
)
from cfdebias.auditing.text_report import FixSuggestion
from cfdebias.cues.highlight import HighlightedExample
from cfdebias.render.html import HtmlFinding, HtmlPage, HtmlSection
from cfdebias.render.terminal import wrap_paragraph

INTRODUCTION = (
    f"An artifact is a cue that gives a label away. Each is shown as cue → label. {RANKING_NOTE}"
)
AXIS_LABEL = (
    "How much more often the rows with the cue have the label, in points, with a 95% interval"
)
VALID_FEATURE_CAVEAT = (
    "A telling word may be an honest one, such as “excellent” in a review. No count can tell the "
    "two apart, so read the rows."
)


def _describe_artifact(audit: DataAudit, artifact: Any) -> str:
    condition = text_report.describe_flag_condition(artifact.flag, len(audit.dataset.fields))
    return (
        f"When {condition}, the label is {artifact.label} {artifact.share:.0f}% of the time, "
        f"against {artifact.share_elsewhere:.0f}% otherwise."
    )


def format_data_audit_headline(audit: DataAudit) -> str:
    """Format the number of artifacts in `audit`, followed by a description of the strongest."""
    artifact_count = len(audit.artifacts)
    row_count_text = text_report.format_row_count(audit.distinct_mask)
    if not artifact_count:
        return f"No artifact found in {row_count_text}."
    return (
        f"{artifact_count} {'artifact' if artifact_count == 1 else 'artifacts'} found in "
        f"{row_count_text}. {_describe_artifact(audit, next(audit.artifacts.itertuples()))}"
    )


def _describe_partial_input(summary: dict[str, Any]) -> str:
    accuracies = [
        f"{field_name}: {'too few texts' if accuracy is None else f'{accuracy:.1f}%'}"
        for field_name, accuracy in summary["alone"].items()
    ]
    return (
        f"Accuracy from each field alone, on held-out rows. {'; '.join(accuracies)}. The commonest "
        f"class is the label of {summary['majority']:.1f}%."
    )


def _describe_duplicates(summary: dict[str, Any]) -> str:
    leak_note = (
        f" Rows that --against has too: {summary['leaked']:,}." if "leaked" in summary else ""
    )
    return (
        f"Rows that repeat an earlier one, but for case and punctuation: {summary['copies']:,}. "
        f"Texts whose copies have conflicting labels: {summary['conflicts']:,}.{leak_note}"
    )


def _build_notes(audit: DataAudit, summary: dict[str, Any]) -> list[str]:
    return [
        *([] if audit.artifacts.empty else [VALID_FEATURE_CAVEAT]),
        text_report.describe_test_count(summary),
        *text_report.format_nonzero_counts(summary, ("rare_words", "rare_values", "unlisted")),
    ]


def format_data_audit(audit: DataAudit, suggestion: FixSuggestion) -> str:
    """Format a data audit for the terminal.

    Args:
        audit: Audit to report.
        suggestion: Training command, which is printed last if the audit has artifacts.

    Returns:
        The headline, a table of the strongest artifacts, and the notes.
    """
    summary = audit.build_summary()
    notes = map(
        wrap_paragraph,
        [
            _describe_partial_input(summary),
            _describe_duplicates(summary),
            *_build_notes(audit, summary),
        ],
    )
    headline = wrap_paragraph(format_data_audit_headline(audit))
    if audit.artifacts.empty:
        return "\n".join([headline, *notes])
    headers = ["artifact", "label", "rows", "share with", "without", "q"]
    table_rows = [
        [
            text_report.format_short_name(artifact),
            artifact.label,
            f"{artifact.rows:,}",
            f"{artifact.share:.1f}%",
            f"{artifact.share_elsewhere:.1f}%",
            f"{artifact.q:.1g}",
        ]
        for artifact in audit.artifacts.itertuples()
    ]
    table = text_report.format_truncated_table(headers, table_rows)
    return "\n".join([headline, "", table, "", *notes, *suggestion.format_lines()])


def build_data_audit_page(
    audit: DataAudit, source_name: str, suggestion: FixSuggestion
) -> HtmlPage:
    """Build the HTML report of a data audit.

    Args:
        audit: Audit to report.
        source_name: Name of the audited file, for the title.
        suggestion: Training command, which is shown if the audit has artifacts.

    Returns:
        A page with sections for artifacts (if any), partial-input accuracy and duplicates.
    """
    summary = audit.build_summary()
    findings = [
        HtmlFinding(
            title=f"{artifact.name} → {artifact.label}",
            summary=_describe_artifact(audit, artifact),
            estimate=(artifact.share - artifact.share_elsewhere, artifact.low, artifact.high),
            metrics={
                "Rows with the cue": f"{artifact.rows:,}",
                **format_q_and_redundant_names(artifact),
            },
            examples=_build_artifact_examples(audit, artifact),
        )
        for artifact in audit.artifacts.itertuples()
    ]
    sections = [
        HtmlSection("One field alone", _describe_partial_input(summary)),
        HtmlSection("Copies", _describe_duplicates(summary), list(_iter_duplicate_findings(audit))),
    ]
    if findings:
        sections.insert(
            0,
            HtmlSection(
                title="Artifacts",
                introduction=INTRODUCTION,
                findings=findings,
                axis_label=AXIS_LABEL,
                advice=suggestion.advice,
                command=suggestion.command,
            ),
        )
    return HtmlPage(
        title=f"Audit of the data in {source_name}",
        headline=format_data_audit_headline(audit),
        sections=sections,
        notes=_build_notes(audit, summary),
        legend=LEGEND,
    )


def _build_artifact_examples(audit: DataAudit, artifact: Any) -> list[HighlightedExample]:
    """Highlight the shortest rows that have both the cue and the label of `artifact`."""
    cue_mask = audit.candidates.get_flag_masks([artifact.flag])[artifact.flag]
    label_mask = audit.gold_labels == audit.task.label_names.index(artifact.label)
    row_indices = np.flatnonzero(cue_mask & label_mask & audit.distinct_mask).tolist()
    return [
        _build_labeled_example(audit, row_index, artifact.flag)
        for row_index in select_shortest_rows(audit.dataset, row_indices)
    ]


def _iter_duplicate_findings(audit: DataAudit) -> Iterator[HtmlFinding]:
    """Yield the conflicting and the leaked rows of `audit`, with duplicates next to each other."""
    row_masks = {"Conflicting labels": audit.conflict_mask, "Also in --against": audit.leaked_mask}
    for title, row_mask in row_masks.items():
        if row_mask is not None and row_mask.any():
            row_indices = np.flatnonzero(row_mask)
            order = np.argsort(audit.duplicate_group_ids[row_indices], kind="stable")
            examples = [
                _build_labeled_example(audit, row_index, "everywhere")
                for row_index in row_indices[order][: 5 * EXAMPLES_PER_FINDING]
            ]
            yield HtmlFinding(
                title, f"Rows: {len(row_indices):,}. --json lists them all.", examples=examples
            )


def _build_labeled_example(audit: DataAudit, row_index: int, spec: str) -> HighlightedExample:
    label = audit.task.label_names[audit.gold_labels[row_index]]
    return build_cue_example(audit.dataset, row_index, spec, f"Labelled {label}.")
