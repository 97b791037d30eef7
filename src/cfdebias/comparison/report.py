"""The result of comparing two models, and its terminal, JSON and HTML reports."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from cfdebias.cues.highlight import build_highlighted_example
from cfdebias.probing.messages import to_records
from cfdebias.probing.trials import TableRecord
from cfdebias.render import terminal
from cfdebias.render.html import HtmlFinding, HtmlPage, HtmlSection, HtmlTable
from cfdebias.stats.paired_gain import PairedCounts

MAX_EXAMPLES_PER_CATEGORY = 25
CATEGORY_DESCRIPTIONS = {
    "Broken": "The old answer was right.",
    "Mended": "The new answer is right.",
    "Neither": "Both answers are wrong, or the label does not tell them apart.",
    "No label": "Either answer may be right.",
}
CATEGORY_BY_GAIN = {-1: "Broken", 1: "Mended", 0: "Neither"}
EDIT_HEADINGS = ("edit", "reached", "added", "old flips", "new flips")
LEGEND = {
    "gain": "the new model's accuracy less the old one's, in points, on rows like these",
    "reached, added": "the rows whose own text was edited, and those that got a sentence of ours",
    "flips": "the share of those rows whose answer changed, but for any that got no answer",
}


@dataclass(frozen=True)
class Comparison:
    """The result of `cfdebias.compare`. See docs/comparing.md for the columns of the tables.

    Attributes:
        rows: Number of compared rows.
        changed: Number of rows on which the two models' predictions differ.
        labelled: Number of changed rows with a label: a random sample, or all of them.
        mended: Number of those labeled rows that the new model fixes.
        broken: Number of those labeled rows on which the new model regresses.
        gain: The new model's accuracy minus the old model's, in points. None without labels.
        low: Lower bound of the confidence interval of `gain`.
        high: Upper bound of that interval.
        confidence: Confidence level of that interval, in percent.
        verdict: "better", "worse" or "undecided".
        needs: Description of the labels or rows that would decide an undecided comparison.
        unanswered: Number of rows with no prediction, under the keys "old" and "new".
        edits: Both models' flip rates under each edit, in percent.
        changes: The changed rows, with their texts, both predictions and their labels.
        fields: Names of the text fields in `changes`.
    """

    rows: int
    changed: int
    labelled: int
    mended: int
    broken: int
    gain: float | None
    low: float
    high: float
    confidence: float
    verdict: str
    needs: str
    unanswered: dict[str, int]
    edits: pd.DataFrame
    changes: pd.DataFrame
    fields: tuple[str, ...]


def describe_required_labels(counts: PairedCounts, next_step: str) -> str:
    """Describe how many labels or rows would decide a comparison.

    Args:
        counts: Counts of the changed, labeled, fixed and regressed rows.
        next_step: Instruction that follows this text. If it is not empty, the missing labels of
            the current sample are not mentioned again.

    Returns:
        The description. It is empty if the comparison is decided or has no labels yet.
    """
    if counts.verdict != "undecided" or not counts.labeled_count:
        return ""
    if (label_count := counts.estimate_required_labels()) is None:
        return "The labels are level. Four times as many would halve the interval."
    if label_count <= counts.sampled_count:
        return (
            "" if next_step else f"The {counts.unlabeled_count:,} missing label(s) could decide it."
        )
    if label_count <= counts.changed_count:
        return f"If more labels go the same way, about {label_count:,} in all would decide."
    row_count = math.ceil(label_count * counts.row_count / counts.changed_count)
    return (
        f"At this rate it would take about {row_count:,} rows, and {label_count:,} labels, "
        "to decide."
    )


def format_comparison_headline(comparison: Comparison) -> str:
    """Format the verdict and the gain of `comparison`, or its count of changed rows."""
    if not comparison.changed:
        return f"The two give the same answer to all {comparison.rows:,} rows."
    if comparison.gain is None:
        return (
            f"{comparison.changed:,} of {comparison.rows:,} answers change. "
            "Labels must say which is right."
        )
    verdict = (
        "Undecided"
        if comparison.verdict == "undecided"
        else f"The new model is {comparison.verdict}"
    )
    return (
        f"{verdict}: {comparison.gain:+.1f} points of accuracy "
        f"({comparison.confidence:g}% interval {comparison.low:+.1f} to {comparison.high:+.1f})."
    )


def _describe_counts(comparison: Comparison) -> list[str]:
    sentences = []
    if comparison.labelled:
        sentences.append(
            f"{comparison.changed:,} of {comparison.rows:,} answers change. Of the "
            f"{comparison.labelled:,} with a label, the new model mends {comparison.mended:,} and "
            f"breaks {comparison.broken:,}."
        )
    if any(comparison.unanswered.values()):
        template = (
            "Rows with no answer count as wrong: {old:,} in the old model, {new:,} in the new."
        )
        sentences.append(template.format(**comparison.unanswered))
    return sentences


def _format_edit_rows(comparison: Comparison) -> list[list[str]]:
    """Format the cells under `EDIT_HEADINGS` for each edit of `comparison`."""

    def format_flip_rate(flip_rate: float | None, row_count: int) -> str:
        return "untested" if flip_rate is None else f"{flip_rate:.1f}% of {row_count:,}"

    return [
        [
            edit["name"],
            f"{edit['reached']:,}",
            f"{edit['added']:,}",
            format_flip_rate(edit["old"], edit["rows"]),
            format_flip_rate(edit["new"], edit["new_rows"]),
        ]
        for edit in to_records(comparison.edits)
    ]


def build_comparison_summary(comparison: Comparison) -> dict[str, Any]:
    """Build the object that `--json` prints for `comparison`. It contains no text of the rows."""
    return {
        "answer": format_comparison_headline(comparison),
        "rows": comparison.rows,
        "changed": comparison.changed,
        "labelled": comparison.labelled,
        "mended": comparison.mended,
        "broken": comparison.broken,
        "gain": comparison.gain,
        "low": comparison.low,
        "high": comparison.high,
        "confidence": comparison.confidence,
        "verdict": comparison.verdict,
        "needs": comparison.needs,
        "unanswered": comparison.unanswered,
        "edits": to_records(comparison.edits),
    }


def format_comparison(comparison: Comparison) -> str:
    """Format `comparison` for the terminal: the headline, the counts and any table of edits."""
    paragraphs = [format_comparison_headline(comparison), *_describe_counts(comparison)]
    lines = list(map(terminal.wrap_paragraph, paragraphs))
    if edit_rows := _format_edit_rows(comparison):
        lines += ["", terminal.format_terminal_table(EDIT_HEADINGS, edit_rows)]
        lines += (f"{term}: {LEGEND[term]}." for term in LEGEND if term != "gain")
    return "\n".join(lines)


def build_comparison_page(comparison: Comparison, source_names: str) -> HtmlPage:
    """Build the HTML report of a comparison.

    Args:
        comparison: Comparison to report.
        source_names: Names of the two models and the dataset, for the title.

    Returns:
        A page with sections for the gain, the edits and the changed rows, where these exist.
    """
    sections = []
    count_sentences = _describe_counts(comparison)
    if comparison.gain is not None and comparison.changed:
        calculation = (
            f"{100 * comparison.changed / comparison.rows:.1f}% of the answers change, times "
            f"({comparison.mended:,} mended less {comparison.broken:,} broken) of "
            f"{comparison.labelled:,} labelled, is {comparison.gain:+.1f} points."
        )
        estimate = comparison.gain, comparison.low, comparison.high
        sections.append(
            HtmlSection(
                title="The gain",
                introduction=" ".join(count_sentences),
                findings=[HtmlFinding("Gain", calculation, estimate)],
                axis_label=f"Points of accuracy, with a {comparison.confidence:g}% interval",
            )
        )
    if edit_rows := _format_edit_rows(comparison):
        sections.append(
            HtmlSection(
                title="Edits that should not change the answer",
                introduction="Both models were asked about the same edited rows.",
                table=HtmlTable("Flips under each edit", EDIT_HEADINGS, edit_rows),
            )
        )
    changes_by_category = {category: list[TableRecord]() for category in CATEGORY_DESCRIPTIONS}
    for change in to_records(comparison.changes):
        category = CATEGORY_BY_GAIN[change["gain"]] if change["label"] else "No label"
        changes_by_category[category].append(change)
    findings = [
        _build_category_finding(category, changes, comparison.fields)
        for category, changes in changes_by_category.items()
        if changes
    ]
    if findings:
        introduction = "On the other rows the two agree, so these make all the difference."
        sections.append(HtmlSection("The changed rows", introduction, findings))
    notes = [] if comparison.labelled else count_sentences
    return HtmlPage(
        title=f"Comparison of {source_names}",
        headline=format_comparison_headline(comparison),
        sections=sections,
        notes=[*notes, comparison.needs] if comparison.needs else notes,
        legend=LEGEND,
    )


def _build_category_finding(
    category: str, changes: list[TableRecord], field_names: tuple[str, ...]
) -> HtmlFinding:
    """Quote the first `MAX_EXAMPLES_PER_CATEGORY` of the `changes` in `category`."""
    empty_spans = [()] * len(field_names)
    examples = []
    for change in changes[:MAX_EXAMPLES_PER_CATEGORY]:
        note = f"Old: {change['old'] or 'no answer'}. New: {change['new'] or 'no answer'}."
        if change["label"]:
            note += f" Label: {change['label']}."
        examples.append(
            build_highlighted_example(
                change["row"], change["texts"], empty_spans, note, field_names
            )
        )
    summary = f"{len(changes):,} of them. {CATEGORY_DESCRIPTIONS[category]}"
    if len(changes) > MAX_EXAMPLES_PER_CATEGORY:
        summary += f" The first {MAX_EXAMPLES_PER_CATEGORY} are shown."
    return HtmlFinding(category, summary, examples=examples)
