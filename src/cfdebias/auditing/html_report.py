"""HTML report of a model audit, and the highlighted examples that both audit pages show."""

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from cfdebias.auditing import text_report
from cfdebias.auditing.model_audit import ModelAudit
from cfdebias.auditing.text_report import FixSuggestion
from cfdebias.core.dataset import TextDataset
from cfdebias.cues import flags, highlight
from cfdebias.render.html import HtmlFinding, HtmlPage, HtmlSection
from cfdebias.text.tokenize import Words, iter_word_spans, tokenize_unicode

EXAMPLES_PER_FINDING = 4
RANKING_NOTE = "They are ranked by how sure and how large the difference is, both together."
INTRODUCTION = (
    "A shortcut is a cue with which the model gives one class more often, among rows for which "
    f"that class is wrong. Each is shown as cue → class. {RANKING_NOTE}"
)
AXIS_LABEL = "How much more often the model says the class, in points, with a 95% interval"
LEGEND = {
    "q": "The share of chance findings to expect, if this and all surer ones are believed.",
    "Interval": "The range in which the difference would probably lie, given many more such rows.",
    "Words": "A cue is a whole word or phrase, in any letter case. Punctuation is ignored.",
}
ASSOCIATION_CAVEAT = (
    "A finding is an association. Wrong labels, and hard cases that come with a cue, look the same "
    "as a shortcut, so read the rows."
)
NO_FINDINGS_CAVEAT = (
    "Finding nothing does not prove that there is nothing. More labelled rows show more."
)


def build_model_audit_page(
    audit: ModelAudit, source_names: str, dataset: TextDataset, suggestions: Sequence[FixSuggestion]
) -> HtmlPage:
    """Build the HTML report of a model audit.

    Args:
        audit: Audit to report.
        source_names: Names of the model and the dataset, for the title.
        dataset: The audited rows, from which examples are quoted.
        suggestions: A suggestion for all findings together, followed by one for each finding.

    Returns:
        The page. It has no sections if the audit has no findings.
    """
    title = f"Shortcut audit of {source_names}"
    headline = text_report.format_model_audit_headline(audit)
    caveats = text_report.build_caveats(audit)
    mentioned_names = [
        *(test["name"] for test in audit.underpowered_tests),
        *audit.shortcuts["echoes"].explode(),
    ]
    legend = {
        name: f"When {text_report.describe_flag_condition(name, len(dataset.fields))}."
        for name in flags.NAMED_FLAGS
        if name in mentioned_names
    }
    if audit.shortcuts.empty:
        return HtmlPage(
            title, headline, sections=[], notes=[*caveats, NO_FINDINGS_CAVEAT], legend=legend
        )
    findings = [
        HtmlFinding(
            title=f"{finding.name} → {finding.favours}",
            summary=text_report.describe_finding(audit, finding),
            estimate=(finding.rate - finding.rate_elsewhere, finding.low, finding.high),
            tag=getattr(finding, "role", None) or "",
            metrics=dict(_iter_finding_metrics(finding)) | format_q_and_redundant_names(finding),
            examples=list(_iter_finding_examples(audit, dataset, finding)),
            advice=suggestion.advice,
            command=suggestion.command,
        )
        for finding, suggestion in zip(audit.shortcuts.itertuples(), suggestions[1:], strict=True)
    ]
    section = HtmlSection(
        title="Shortcuts",
        introduction=INTRODUCTION,
        findings=findings,
        axis_label=AXIS_LABEL,
        advice=suggestions[0].advice,
        command=suggestions[0].command,
    )
    legend = LEGEND | (text_report.ROLE_DESCRIPTIONS if audit.ablations else {}) | legend
    return HtmlPage(
        title, headline, sections=[section], notes=[*caveats, ASSOCIATION_CAVEAT], legend=legend
    )


def _iter_finding_metrics(finding: Any) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each metric of `finding`."""
    flag = flags.parse_flag(finding.flag)
    row_noun = "rows" if finding.shuns else "such rows with the cue"
    yield (
        "Mistakes",
        f"It wrongly says {finding.favours} on {finding.mistakes:,} of the {finding.rows:,} "
        f"{row_noun}.",
    )
    yield (
        "Difference",
        f"{finding.rate - finding.rate_elsewhere:.1f} points "
        f"({finding.low:.1f} to {finding.high:.1f})",
    )
    if len(flag.cue_phrases) > 1:
        yield "The cue's words", ", ".join(sorted(flag.cue_words))
    if getattr(finding, "role", None):
        yield (
            "Deleting the cue",
            f"It stops {finding.stopped} of {finding.tested} mistakes that were tried. "
            f"Deleting other words stops {finding.stopped_by_others}.",
        )


def format_q_and_redundant_names(finding: Any) -> dict[str, str]:
    """Format the q-value of `finding` and the names of its redundant findings, by label."""
    metrics = {"q": f"{finding.q:.1g}" if finding.q else "Under 1e-300"}
    if finding.echoes:
        metrics["Also accounts for"] = ", ".join(finding.echoes)
    return metrics


def _iter_finding_examples(
    audit: ModelAudit, dataset: TextDataset, finding: Any
) -> Iterator[highlight.HighlightedExample]:
    """Yield the shortest false positives of `finding`.

    If ablations determined the finding's role, those that support the role are shown as diffs.
    """
    role = getattr(finding, "role", None)
    ablations = {
        ablation.row_index: ablation
        for ablation in audit.ablations.get(finding.Index, ())
        if role == ("bystander" if ablation.ablated_prediction == finding.favours else "cause")
    }
    row_indices = ablations or audit.find_false_positive_indices(finding.Index)
    for row_index in select_shortest_rows(dataset, row_indices):
        label = audit.flagged_dataset.task.label_names[audit.predictions.gold_labels[row_index]]
        note = f"Labelled {label}; the model says {finding.favours}"
        if ablation := ablations.get(row_index):
            yield highlight.build_diff_example(
                int(dataset.columns["row"][row_index]),
                dataset.get_row_texts(row_index),
                ablation.ablated_texts,
                f"{note} before the edit, and {ablation.ablated_prediction} after.",
                dataset.fields,
            )
        else:
            yield build_cue_example(dataset, row_index, finding.flag, f"{note}.")


def select_shortest_rows(dataset: TextDataset, row_indices: Iterable[int]) -> list[int]:
    """Select the `EXAMPLES_PER_FINDING` of `row_indices` with the shortest texts in `dataset`."""
    first_texts = dataset.first
    second_texts = dataset.second
    return heapq.nsmallest(
        EXAMPLES_PER_FINDING, row_indices, key=lambda i: len(first_texts[i]) + len(second_texts[i])
    )


def get_flag_field_indices(flag: flags.Flag, field_count: int) -> range:
    """Return the indices of the fields, out of `field_count`, in which `flag` matches words."""
    return range(1) if flag.category == "first" or field_count == 1 else range(1, field_count)


def build_cue_example(
    dataset: TextDataset, row_index: int, spec: str, note: str
) -> highlight.HighlightedExample:
    """Quote a row with the words of a flag highlighted.

    Args:
        dataset: The audited rows.
        row_index: Index of the row in `dataset`.
        spec: Flag spec, such as `"word:not"`. A low-overlap flag highlights the words that only
            the second text has, and any other overlap flag highlights the shared words.
        note: Caption of the example.

    Returns:
        The example, numbered by its row in the source file.
    """
    flag = flags.parse_flag(spec)
    texts = dataset.get_row_texts(row_index)
    ngrams: Collection[Words] = flag.cue_phrases
    field_indices = get_flag_field_indices(flag, len(texts))
    if flag.category == "overlap":
        first_unigrams = set(zip(tokenize_unicode(dataset.first[row_index])))
        second_unigrams = set(zip(tokenize_unicode(dataset.second[row_index])))
        if flag.name.startswith("overlap<"):
            ngrams = second_unigrams - first_unigrams
            note += " Words that the first text lacks are marked."
        else:
            ngrams = first_unigrams & second_unigrams
            field_indices = range(len(texts))
            note += " Shared words are marked."
    spans = [
        _find_ngram_spans(text, ngrams) if field_index in field_indices else []
        for field_index, text in enumerate(texts)
    ]
    return highlight.build_highlighted_example(
        int(dataset.columns["row"][row_index]), texts, spans, note, dataset.fields
    )


def _find_ngram_spans(text: str, ngrams: Collection[Words]) -> list[highlight.CharSpan]:
    """Return the character spans in `text` of `ngrams`, which all have the same length."""
    word_spans = list(iter_word_spans(text))
    ngram_length = max(map(len, ngrams), default=1)
    windows = (word_spans[start : start + ngram_length] for start in range(len(word_spans)))
    return [
        (window[0][0], window[-1][1])
        for window in windows
        if tuple(word for *_, word in window) in ngrams
    ]
