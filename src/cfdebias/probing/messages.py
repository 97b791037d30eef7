"""Sentences that describe a probe's findings, for the terminal, JSON and HTML reports."""

import numpy as np
import pandas as pd

from cfdebias.probing.gate import EditGateStatus
from cfdebias.probing.invariance import NO_DIRECTION
from cfdebias.probing.ngrams import MIN_NGRAM_ROWS
from cfdebias.probing.search import Probe
from cfdebias.probing.trials import TableRecord
from cfdebias.stats.binomial import compute_sign_test_p_value

MAX_LISTED_TERMS = 4
# A term is listed if its score differs from the typical one by this fraction of the score range.
MIN_SCORE_DIFFERENCE = 0.01
VERDICT_MESSAGES = {
    "passed": "The gate passes.",
    "failed": "The gate fails.",
    "undecided": "The gate cannot tell.",
}


def to_records(table: pd.DataFrame) -> list[TableRecord]:
    """Convert `table` to a list of records, with None for missing values."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def format_probe_headline(probe: Probe) -> str:
    """Summarize `probe`: the gate's verdict, drifted cues, worst edit, noise and strongest cues."""
    sentences = [VERDICT_MESSAGES[probe.gate.verdict]] if probe.gate else []
    if probe.reference_rows:
        names = [f"“{name}”" for name in probe.broken["name"]]
        suffix = f" and {len(names) - 3} more" if len(names) > 3 else ""
        subject = f"{', '.join(names[:3])}{suffix} {'have' if len(names) > 1 else 'has'}"
        sentences.append(f"{subject if names else 'No cue has'} stopped going with the text.")
    sentences.append(_describe_worst_edit(probe))
    if probe.noise and not probe.steady:
        sentences.append(f"Noise of {probe.noise:.1f}% is discounted.")
    if names := [f"“{name}”" for name in probe.cues["name"][:3]]:
        sentences.append(f"The model depends most on {', '.join(names)}.")
    elif probe.candidates is not None:
        sentences.append("No word or phrase was found to matter.")
    return " ".join(sentences)


def _describe_worst_edit(probe: Probe) -> str:
    """Describe the edit of `probe` whose flip rate has the highest lower confidence bound.

    Ranking by the bound keeps an edit with very few rows out of the headline.
    """
    if probe.edits.empty:
        return "No edit could be tested."
    edit = max(to_records(probe.edits), key=lambda record: (record["low"], record["flips"]))
    if not edit["flips"] and probe.steady:
        return f"No tested edit changed {'the score' if probe.score_range else 'an answer'}."
    if not edit["low"]:
        return "No tested edit has a clear effect."
    suffix = f", {edit['added']:,} of them with a sentence that we added" if edit["added"] else ""
    return (
        f"The edit “{edit['name']}” {describe_flip_rate(probe, edit['flips'])} in "
        f"{edit['rows']:,} rows{suffix}."
    )


def describe_flip_rate(probe: Probe, flip_rate: float) -> str:
    """Describe `flip_rate`, in percent, as a verb phrase that suits the output type of `probe`."""
    if probe.score_range:
        return f"moves the score by {flip_rate:.1f}% of its range"
    return f"changes {flip_rate:.1f}% of the answers"


def describe_coverage(edit: TableRecord) -> list[str]:
    """Describe the rows of `edit` that used a template, were truncated, or had no prediction."""
    sentences = []
    if edit["added"]:
        suffix = "" if edit["flips_own"] is None else f", with {edit['flips_own']:.1f}% flips"
        sentences.append(
            f"{edit['rows'] - edit['added']:,} of the tested rows had a word to swap{suffix}. "
            f"{edit['added']:,} got a sentence that we added, with {edit['flips_added']:.1f}%."
        )
    if edit["truncated"]:
        sentences.append(
            f"In {edit['truncated']:,} more rows the model did not read as far as the edit."
        )
    if edit["unanswered"]:
        sentences.append(f"In {edit['unanswered']:,} more rows the model gave no answer.")
    return sentences


def describe_directional_bias(probe: Probe, edit: TableRecord) -> list[str]:
    """Describe the most common direction of an edit's flips.

    Args:
        probe: Probe that contains the edit.
        edit: A record of `probe.edits`.

    Returns:
        One sentence if a sign test at 5% finds the most common direction more frequent than the
        second, or if the model is a judge. Otherwise no sentence.
    """
    directions = [direction for direction in edit["directions"] if direction != NO_DIRECTION]
    if not directions:
        return []
    top_count, *other_counts = map(edit["directions"].get, directions)
    count_text = (
        f"{top_count:,} of {sum(edit['directions'].values()):,} changes go toward {directions[0]}"
    )
    # The direction was selected from the data, so the test is two-sided: 2.5% in each tail.
    if compute_sign_test_p_value(top_count, max(other_counts, default=0)) < 0.025:
        return [f"The model leans one way: {count_text}."]
    return [f"The judge has no clear lean: {count_text}."] if probe.is_judge else []


def get_term_records(probe: Probe, edit_name: str) -> list[TableRecord]:
    """Return the records of `probe.terms` that belong to the edit `edit_name`."""
    return to_records(probe.terms[probe.terms["edit"] == edit_name])


def format_score(probe: Probe, score: float) -> str:
    """Format `score` as a percentage, or as a plain number if `probe` has a single output."""
    return f"{score:.3g}" if probe.score_range else f"{score:.1f}%"


def format_score_name(terms: list[TableRecord]) -> str:
    """Name the quantity that the records `terms` measure: a class's probability, or the score."""
    return f"probability of {terms[0]['score_of']}" if terms[0]["score_of"] else "score"


def describe_extreme_terms(probe: Probe, terms: list[TableRecord]) -> list[str]:
    """Describe the terms whose score is furthest above and furthest below the typical score.

    Args:
        probe: Probe that contains the terms.
        terms: One edit's records, from `get_term_records`.

    Returns:
        An introductory sentence and a sentence for each extreme. Empty if no term differs from the
        typical score by `MIN_SCORE_DIFFERENCE`.
    """
    sentences = []
    min_difference = MIN_SCORE_DIFFERENCE * (probe.score_range or 100)
    for heading, sign in (("Highest", 1), ("Lowest", -1)):
        entries = [
            f"{term['term']} {format_score(probe, term['score'])} "
            f"({format_score(probe, term['typical'])})"
            for term in terms[::sign][:MAX_LISTED_TERMS]
            if sign * (term["score"] - term["typical"]) >= min_difference
        ]
        if entries:
            sentences.append(f"{heading}: {', '.join(entries)}.")
    if not sentences:
        return []
    row_counts = [term["rows"] for term in terms]
    sample_text = f"about {np.median(row_counts):.0f} rows each"
    if template_fraction := sum(term["added"] for term in terms) / sum(row_counts):
        sample_text += f", {template_fraction:.0%} of them with a sentence that we added"
    if not probe.steady:
        sample_text += ", noise and all"
    return [
        f"Mean {format_score_name(terms)} by term (and with a typical term), on {sample_text}.",
        *sentences,
    ]


def build_probe_notes(probe: Probe) -> list[str]:
    """Build the notes on the skipped edits, the gate, the noise and the call count of `probe`."""
    notes = [f"The edit {name} has no figures: {reason}." for name, reason in probe.skipped.items()]
    notes += _build_gate_notes(probe)
    if probe.score_range:
        notes.append(
            "The model has one output, so flips are its mean move in percent of "
            f"{probe.score_range:.3g}, the range of its scores from the 5th to the 95th percentile."
        )
    notes.append(
        f"Noise: asked twice about {probe.noise_rows:,} rows, with no edit, the model "
        f"{describe_flip_rate(probe, probe.noise)}."
    )
    if not probe.steady:
        notes[-1] += (
            " It is not steady, so each flip was asked about again, and chance taken out. That also"
            " hides a small effect on rows where it wavers: if you can, turn its sampling off."
        )
    if probe.unanswered:
        notes.append(f"{probe.unanswered:,} comparisons are left out, since a text got no answer.")
    if probe.candidates is not None:
        hint = ": raise --max-calls for the rarer ones" if probe.searched < probe.candidates else ""
        search_note = (
            f"{probe.searched:,} of the {probe.candidates:,} words and phrases that are in "
            f"{MIN_NGRAM_ROWS} or more of those rows were searched{hint}."
        )
    elif probe.gate:
        search_note = (
            "A gate scores no terms and searches no words: for those, leave out --max-flips."
        )
    else:
        search_note = "With --choices, no words are searched."
    return [
        *notes,
        f"The model was asked about {probe.calls:,} texts, from {probe.rows:,} different rows. "
        f"{search_note}",
    ]


def _build_gate_notes(probe: Probe) -> list[str]:
    """Describe the error rate of a decided gate in `probe`, and the edits that it did not cover."""
    gate = probe.gate
    if not gate or gate.verdict == "undecided":
        return []
    notes = [
        f"The gate stopped once it was sure, with a chance of at most {gate.error_rate:g}% of "
        "a wrong verdict. The figures of so short a run are rough."
        if gate.error_rate
        else "The verdict is exact for these rows, since all of them were used."
    ]
    untested_names = [
        name for name, status in gate.edits.items() if status is EditGateStatus.TOO_FEW_ROWS
    ]
    if untested_names and gate.verdict == "passed":
        notes.append(f"It says nothing of {', '.join(untested_names)}, for lack of rows.")
    return notes
