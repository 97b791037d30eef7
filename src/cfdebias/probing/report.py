"""Terminal, JSON and HTML reports of a probe."""

import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from cfdebias.cues import highlight
from cfdebias.probing import messages
from cfdebias.probing.messages import to_records
from cfdebias.probing.search import Probe
from cfdebias.probing.trials import TableRecord
from cfdebias.render.html import HtmlFinding, HtmlPage, HtmlSection, HtmlTable
from cfdebias.render.terminal import format_terminal_table, replace_unprintable, wrap_paragraph

MAX_PRINTED_ROWS = 10
# The title and the introduction of each table's section.
SECTIONS = {
    "edits": (
        "Edits that should not change the answer",
        "Whether an edit is harmless depends on the task, so read its examples.",
    ),
    "broken": (
        "Cues that have stopped going with the text",
        "In the reference rows the rest of the text pointed the same way as the cue. Now it does "
        "so less, and the model still follows the cue.",
    ),
    "cues": (
        "Words and phrases that the model depends on",
        "Many are fair signs of their class. Only you can say which do not belong. The figures "
        "come from rows that had no part in choosing them.",
    ),
}
# For each table, the format string under each column heading.
COLUMN_FORMATS = {
    "edits": {
        "reaches": "{reached:,} of {looked_at:,}",
        "tested": "{rows:,}",
        "added": "{added:,}",
        "flips": "{flips:.1f}%",
        "95% interval": "{low:.1f} to {high:.1f}",
        "right before": "{accuracy_before:.1f}%",
        "right after": "{accuracy_after:.1f}%",
        "gate": "{gate}",
    },
    "broken": {
        "favours": "{favours}",
        "reference": "{before}",
        "now": "{now}",
        "q": "{q:.1g}",
    },
    "cues": {
        "favours": "{favours}",
        "rows": "{rows:,}",
        "inserted": "{inserted:.0f}%",
        "deleted": "{deleted:.0f}%",
    },
}
LEGENDS = {
    "edits": {
        "reaches": "the rows whose own text the edit can change",
        "added": "the tested rows that had no word to swap. We added a sentence to each, and "
        "swapped a word in that",
        "flips": "the share of the tested rows whose answer changed",
    },
    "broken": {
        "reference, now": "the mean score of the favoured class, in the cue's rows with the "
        "cue deleted",
        "q": "the share of false alarms to expect among findings as sure as this one",
    },
    "cues": {
        "inserted, deleted": "the flips when the cue is put into rows that lack it, or taken out "
        "of rows that have it"
    },
}
TERMS_LEGEND = {"typical": "the score with the median term of its family, in the same rows"}

# Maps edit names or flag specs, as `--ignore` takes them, to a dictionary with "advice" and, if a
# fix exists, "command".
SuggestionBuilder = Callable[[Sequence[str]], dict[str, Any]]


def build_probe_summary(probe: Probe) -> dict[str, Any]:
    """Build the object that `--json` prints for `probe`."""
    gate_summary = None
    if gate := probe.gate:
        gate_summary = {
            "verdict": gate.verdict,
            "reason": gate.reason,
            "max_flips": gate.max_flips,
            "error_rate": gate.error_rate,
            "calls_needed": gate.calls_needed,
            "edits": gate.edits,
        }
    return {
        "answer": messages.format_probe_headline(probe),
        "edits": to_records(probe.edits),
        "terms": to_records(probe.terms),
        "cues": to_records(probe.cues),
        "broken": to_records(probe.broken),
        "gate": gate_summary,
        "noise": probe.noise,
        "noise_rows": probe.noise_rows,
        "steady": probe.steady,
        "unanswered": probe.unanswered,
        "calls": probe.calls,
        "rows": probe.rows,
        "fields": probe.fields,
        "reference_rows": probe.reference_rows,
        "candidates": probe.candidates,
        "searched": probe.searched,
        "skipped": probe.skipped,
        "hard": probe.hard,
        "score_range": probe.score_range,
        "is_judge": probe.is_judge,
        "can_repair": probe.can_repair,
    }


def _build_display_tables(probe: Probe) -> dict[str, list[TableRecord]]:
    """Convert the non-empty tables of `probe` to records for display, by table name.

    A drifted cue is omitted from the table "cues", so that it is shown only once.
    """
    tables = {
        "edits": to_records(probe.edits),
        "broken": to_records(probe.broken),
        "cues": to_records(probe.cues[~probe.cues["flag"].isin(probe.broken["flag"])]),
    }
    for record in tables["edits"]:
        if probe.gate:
            record["gate"] = probe.gate.edits[record["name"]]
        record["added"] = record["added"] or None
    for record, key in product(tables["broken"], ("before", "now")):
        if record[key] is not None:
            record[key] = messages.format_score(probe, record[key])
    return {table_name: records for table_name, records in tables.items() if records}


def _format_metrics(table_name: str, record: TableRecord) -> dict[str, str]:
    """Format `record` by column heading. Columns whose values are missing or None are omitted."""
    values = {key: value for key, value in record.items() if value is not None}
    metrics = {}
    for heading, format_string in COLUMN_FORMATS[table_name].items():
        with suppress(KeyError):
            metrics[heading] = format_string.format(**values)
    return metrics


def _build_legend(probe: Probe) -> dict[str, str]:
    """Collect the definitions of the column headings that the tables of `probe` show."""
    legend: dict[str, str] = {}
    for table_name in _build_display_tables(probe):
        legend |= LEGENDS[table_name]
    if not probe.edits["added"].any():
        legend.pop("added", None)
    if probe.score_range:
        legend["flips"] = "the mean move of the score, as a share of its range"
    return legend


def format_probe(probe: Probe, build_suggestion: SuggestionBuilder) -> str:
    """Format a probe for the terminal.

    Args:
        probe: Probe to report.
        build_suggestion: Provides the command that removes the drifted cues.

    Returns:
        The headline, the tables, each edit's details, the legend, the notes, and that command.
    """
    blocks = [wrap_paragraph(messages.format_probe_headline(probe))]
    for table_name, records in _build_display_tables(probe).items():
        is_edit_table = table_name == "edits"
        printed_records = records if is_edit_table else records[:MAX_PRINTED_ROWS]
        row_metrics = [_format_metrics(table_name, record) for record in printed_records]
        headings = [
            heading
            for heading in COLUMN_FORMATS[table_name]
            if any(heading in metrics for metrics in row_metrics)
        ]
        table_rows = [
            [record["name"][:40], *(metrics.get(heading, "") for heading in headings)]
            for record, metrics in zip(printed_records, row_metrics, strict=True)
        ]
        table = format_terminal_table(
            ["", *headings], table_rows, text_column_count=1 if is_edit_table else 2
        )
        if omitted_count := len(records) - len(printed_records):
            table += f"\n… and {omitted_count} more, which --json and -o show."
        blocks.append(f"{SECTIONS[table_name][0]}\n{table}")
        if is_edit_table:
            blocks += [
                _format_indented_block(record["name"], _describe_edit_details(probe, record))
                for record in records
            ]
    notes = [f"{heading}: {definition}." for heading, definition in _build_legend(probe).items()]
    notes += messages.build_probe_notes(probe)
    blocks.append("\n".join(map(wrap_paragraph, notes)))
    drifted_specs = list(probe.broken["flag"])
    if drifted_specs and (command := build_suggestion(drifted_specs).get("command")):
        blocks.append(f"To remove the broken cues: {replace_unprintable(command)}")
    return "\n\n".join(filter(None, blocks))


def _format_indented_block(title: str, sentences: list[str]) -> str:
    """Format `title` above the indented `sentences`. Return "" if there are no sentences."""
    lines = [textwrap.indent(wrap_paragraph(sentence), "  ") for sentence in sentences]
    return "\n".join([replace_unprintable(title), *lines]) if lines else ""


def _describe_edit_details(probe: Probe, edit: TableRecord) -> list[str]:
    return [
        *messages.describe_directional_bias(probe, edit),
        *messages.describe_coverage(edit),
        *messages.describe_extreme_terms(probe, messages.get_term_records(probe, edit["name"])),
    ]


def _build_term_table(probe: Probe, edit_name: str) -> HtmlTable | None:
    """Build the table of term scores of the edit `edit_name`, or None if it swaps no terms."""
    if not (terms := messages.get_term_records(probe, edit_name)):
        return None
    return HtmlTable(
        caption=f"The mean {messages.format_score_name(terms)} with each of {len(terms)} terms",
        headings=["term", "score", "typical", "rows", "added"],
        rows=[
            [
                term["term"],
                messages.format_score(probe, term["score"]),
                messages.format_score(probe, term["typical"]),
                str(term["rows"]),
                str(term["added"]),
            ]
            for term in terms
        ],
    )


def build_probe_page(
    probe: Probe, build_suggestion: SuggestionBuilder, source_names: str
) -> HtmlPage:
    """Build the HTML report of a probe.

    Args:
        probe: Probe to report.
        build_suggestion: Provides the fix for each finding, and for all drifted cues together.
        source_names: Names of the model and the datasets, for the title.

    Returns:
        A page with a section for each non-empty table.
    """
    sections = []
    for table_name, records in _build_display_tables(probe).items():
        findings = [
            _build_finding(probe, table_name, record, build_suggestion) for record in records
        ]
        axis_label = "Flips in percent, with a 95% interval" if table_name == "edits" else ""
        suggestion = {}
        if table_name == "broken" and len(records) > 1:
            suggestion = build_suggestion([record["flag"] for record in records])
        title, introduction = SECTIONS[table_name]
        sections.append(HtmlSection(title, introduction, findings, axis_label, **suggestion))
    gate_notes = [probe.gate.reason] if probe.gate else []
    return HtmlPage(
        title=f"Probe of {source_names}",
        headline=messages.format_probe_headline(probe),
        sections=sections,
        notes=gate_notes + messages.build_probe_notes(probe),
        legend=_build_legend(probe) | (TERMS_LEGEND if len(probe.terms) else {}),
    )


def _build_finding(
    probe: Probe, table_name: str, record: TableRecord, build_suggestion: SuggestionBuilder
) -> HtmlFinding:
    """Convert `record`, a row of the table `table_name`, to a finding of the page."""
    name = record["name"]
    summary = _describe_finding(probe, table_name, record)
    metrics = _format_metrics(table_name, record)
    examples = [_build_example(probe, example) for example in record["examples"]]
    if table_name != "edits":
        return HtmlFinding(
            name, summary, metrics=metrics, examples=examples, **build_suggestion([record["flag"]])
        )
    if record["directions"]:
        metrics["flips toward"] = ", ".join(
            f"{direction} ({flip_count:,})"
            for direction, flip_count in record["directions"].items()
        )
    return HtmlFinding(
        name,
        summary,
        estimate=(record["flips"], record["low"], record["high"]),
        tag="added sentence" if record["added"] else "",
        metrics=metrics,
        details=_describe_edit_details(probe, record),
        table=_build_term_table(probe, name),
        examples=examples,
        **(build_suggestion([name]) if record["flips"] else {}),
    )


def _build_example(probe: Probe, example: TableRecord) -> highlight.HighlightedExample:
    row_index = example["row"]
    texts = example["before"]
    # If the candidate answers were only reordered, a diff would not show what changed.
    if example["classes"]:
        note = f"“{example['said']}” wins in the order shown, and “{example['says']}” in another."
        return highlight.build_highlighted_example(
            row_index, texts, [()] * len(texts), note, probe.fields
        )
    note = f"“{example['said']}” became “{example['says']}”."
    if example["frame"]:
        note += f" We added the sentence “{example['frame'].format('…')}” to both."
    return highlight.build_diff_example(row_index, texts, example["after"], note, probe.fields)


def _describe_finding(probe: Probe, table_name: str, record: TableRecord) -> str:
    if table_name == "broken":
        return (
            f"It was deleted from {record['rows']:,} of these rows and "
            f"{record['reference_rows']:,} reference rows. It favours {record['favours']}."
        )
    if table_name == "cues":
        flip_rates = (
            f"{record[variant]:.0f}% of {record[f'{variant}_rows']:,} rows when {variant}"
            for variant in ("inserted", "deleted")
            if record[variant] is not None
        )
        return f"It favours {record['favours']}. Flips: {', and '.join(flip_rates)}."
    summary = (
        f"In {record['rows']:,} rows, {record['meaning']} "
        f"{messages.describe_flip_rate(probe, record['flips'])}."
    )
    variants = [
        f"{variant['name']} ({variant['flips']:.0f}% of {variant['rows']:,})"
        for variant in record["members"]
    ]
    if variants:
        summary += f" Among those rows, most often: {'; '.join(variants)}."
    return summary
