"""Terminal report of a model audit, and the sentences that the HTML reports and the log reuse."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from cfdebias.auditing.association import Mask
from cfdebias.auditing.judge_bias import describe_judge_biases, find_significant_biases
from cfdebias.auditing.model_audit import MIN_DETECTABLE_EFFECT, ModelAudit
from cfdebias.cues import flags
from cfdebias.cues.candidates import MIN_ROWS
from cfdebias.render.terminal import format_terminal_table, wrap_paragraph

MAX_UNDERPOWERED_LISTED = 6
MAX_PRINTED_FINDINGS = 10
SCORES_REQUIRED_MESSAGE = (
    "Removing a shortcut needs the model's scores, and these are only its predicted classes. "
    "Give its logits or probabilities, or --model."
)
ROLE_DESCRIPTIONS = {
    "cause": "Deleting the cue stops more of the mistakes than deleting other words does.",
    "bystander": "Deleting the cue stops few of the mistakes, so something else in those rows "
    "causes them.",
    "unclear": "Deleting the cue settled nothing, since there were too few mistakes to try.",
}
# The description of each count in an audit's summary, by key.
COUNT_DESCRIPTIONS = {
    "copies": "Rows that repeat an earlier row, and are not counted again",
    "unanswered": "Rows that are left out, since the model named no answer",
    "rare_words": f"Words in too few rows to test (under {MIN_ROWS})",
    "rare_values": f"Values of the groups in too few rows to test (under {MIN_ROWS})",
    "unlisted": "Weaker findings that are left out",
    "calls": "Edited texts sent to the model, to tell causes from bystanders",
}


class FixSuggestion(NamedTuple):
    """A suggested fix for one or more findings.

    Attributes:
        advice: What `command` does, or why there is no command.
        command: Shell command that applies the fix. Empty if there is none.
    """

    advice: str
    command: str = ""

    def format_lines(self) -> list[str]:
        """Return the wrapped `advice`, followed by the unwrapped `command` if there is one."""
        return [wrap_paragraph(self.advice), *filter(None, [self.command])]


NO_FIX_SUGGESTION = FixSuggestion(
    "No change to the scores removes any of them. -o writes a page that says why."
)


def describe_flag_condition(spec: str, field_count: int | None) -> str:
    """Describe the condition under which a row has a flag.

    Args:
        spec: Flag spec, such as `"word:no"`.
        field_count: Number of text fields per row. None is treated as 2.

    Returns:
        A clause such as `the text has “no”`.
    """
    flag = flags.parse_flag(spec)
    if flag.group or field_count == 1:
        return f"the {'row' if flag.group else 'text'} {flag.description}"
    subject = "the second text" if field_count in (2, None) else "the text after the first field"
    return f"{subject} {flag.description}{flag.pair_description_suffix}"


def format_row_count(included_mask: Mask) -> str:
    """Format the count of `included_mask` as "N rows", or "N distinct rows" if it excludes any."""
    return f"{included_mask.sum():,} {'rows' if included_mask.all() else 'distinct rows'}"


def describe_test_count(summary: Mapping[str, Any]) -> str:
    """Describe the number of tests and the false discovery rate in an audit's `summary`."""
    return (
        f"{summary['tests']:,} tests were run, "
        f"at a false discovery rate of {summary['false_discovery_rate']:.0%}."
    )


def format_nonzero_counts(summary: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """Format a sentence for each of `keys` whose count in `summary` is not 0."""
    return [f"{COUNT_DESCRIPTIONS[key]}: {summary[key]:,}." for key in keys if summary[key]]


def format_short_name(finding: Any) -> str:
    """Format the truncated name of `finding`, with the number of its redundant findings."""
    return finding.name[:40] + (f" (+{len(finding.echoes)} alike)" if finding.echoes else "")


def format_truncated_table(headers: list[str], rows: list[list[str]]) -> str:
    """Format the first `MAX_PRINTED_FINDINGS` of `rows` under `headers`, and count the rest."""
    table = format_terminal_table(headers, rows[:MAX_PRINTED_FINDINGS], text_column_count=2)
    if len(rows) > MAX_PRINTED_FINDINGS:
        table += f"\n… and {len(rows) - MAX_PRINTED_FINDINGS} more, which --json and -o show."
    return table


def describe_finding(audit: ModelAudit, finding: Any) -> str:
    """Describe a finding precisely enough for a reader to recompute its rates.

    Args:
        audit: Audit that contains the finding.
        finding: An item of `audit.shortcuts.itertuples()`.

    Returns:
        The false-positive rates with and without the flag. For a class bias, the prediction and
        label rates of the over-predicted and the under-predicted class.
    """
    if not finding.shuns:
        condition = describe_flag_condition(finding.flag, audit.flagged_dataset.task.texts)
        return (
            f"Among rows for which {finding.favours} is wrong, the model says it "
            f"{finding.rate:.0f}% of the time when {condition}, against "
            f"{finding.rate_elsewhere:.0f}% otherwise."
        )
    predictions = audit.predictions
    class_index = audit.flagged_dataset.classes.index(finding.shuns)
    prediction_rate, label_rate = (
        (class_indices[predictions.included_mask] == class_index).mean()
        for class_indices in (predictions.predicted_classes, predictions.gold_labels)
    )
    return (
        f"The model favours {finding.favours} everywhere: it says it on {finding.rate:.0f}% of the "
        f"rows, and it is the label of {finding.rate_elsewhere:.0f}%. It says {finding.shuns} on "
        f"{prediction_rate:.0%}, and that is the label of {label_rate:.0%}."
    )


def format_model_audit_headline(audit: ModelAudit) -> str:
    """Format the number of shortcuts in `audit` and the strongest, or else any judge bias."""
    row_count_text = format_row_count(audit.predictions.included_mask)
    if shortcut_count := len(audit.shortcuts):
        return (
            f"{shortcut_count} {'shortcut' if shortcut_count == 1 else 'shortcuts'} found in "
            f"{row_count_text}. {describe_finding(audit, next(audit.shortcuts.itertuples()))}"
        )
    if bias_names := find_significant_biases(audit.judge_biases):
        return (
            f"In {row_count_text}, the judge's mistakes go with the right answer's "
            f"{' and '.join(bias_names)}."
        )
    return f"No shortcut found in {row_count_text}."


def build_caveats(audit: ModelAudit) -> list[str]:
    """Build the notes on how much `audit` tested, and on what it could not test."""
    summary = audit.build_summary()
    test_descriptions = [
        f"{test['name']} → {test['favours']} (needs {test['rows_needed']} rows, has {test['rows']})"
        for test in audit.underpowered_tests
    ]
    if (omitted_count := len(test_descriptions) - MAX_UNDERPOWERED_LISTED) > 0:
        test_descriptions[MAX_UNDERPOWERED_LISTED:] = [f"and {omitted_count:,} more"]
    notes = [
        f"The model is right on {summary['accuracy']:.1f}% of the rows. "
        f"{describe_test_count(summary)}",
        *describe_judge_biases(audit.judge_biases),
    ]
    if test_descriptions:
        notes.append(
            f"Too few rows to see a rise of {MIN_DETECTABLE_EFFECT} points: "
            f"{', '.join(test_descriptions)}."
        )
    if not audit.is_english:
        notes.append(
            "Our list of negations is English, and these texts seem not to be. Their own words for "
            "no and not are tested like any other word."
        )
    return notes + format_nonzero_counts(summary, COUNT_DESCRIPTIONS)


def format_model_audit(audit: ModelAudit, suggestions: Iterable[FixSuggestion]) -> str:
    """Format a model audit for the terminal.

    Args:
        audit: Audit to report.
        suggestions: Suggested fixes. The iterable is consumed only up to the one that is printed.

    Returns:
        The headline, a table of the strongest findings, the caveats, and the first of
        `suggestions` that has a command.
    """
    shortcuts = audit.shortcuts
    headline = format_model_audit_headline(audit)
    notes = list(map(wrap_paragraph, build_caveats(audit)))
    if audit.judge_biases:
        # The suggestion for a judge removes position bias only, and needs no scores.
        if "position" in find_significant_biases(audit.judge_biases):
            notes += next(iter(suggestions)).format_lines()
    elif not shortcuts.empty:
        if audit.has_scores:
            fixes = (suggestion for suggestion in suggestions if suggestion.command)
            notes += next(fixes, NO_FIX_SUGGESTION).format_lines()
        else:
            notes.append(wrap_paragraph(SCORES_REQUIRED_MESSAGE))
    if shortcuts.empty:
        return "\n".join([headline, *notes])
    headers = ["shortcut", "favours", "rows", "wrong with", "without", "q"]
    table_rows = [
        [
            format_short_name(finding),
            finding.favours,
            f"{finding.rows:,}",
            "–" if finding.shuns else f"{finding.rate:.1f}%",
            "–" if finding.shuns else f"{finding.rate_elsewhere:.1f}%",
            f"{finding.q:.1g}",
        ]
        for finding in shortcuts.itertuples()
    ]
    if audit.ablations:
        headers.append("deleting it")
        for table_row, role in zip(table_rows, shortcuts["role"], strict=True):
            table_row.append(role or "–")
        notes[:0] = [
            wrap_paragraph(f"{role}: {description}")
            for role, description in ROLE_DESCRIPTIONS.items()
            if role in set(shortcuts["role"][:MAX_PRINTED_FINDINGS])
        ]
    table = format_truncated_table(headers, table_rows)
    return "\n".join([wrap_paragraph(headline), "", table, "", *notes])
