"""Example rows for HTML reports: with a cue highlighted, or as a diff of an edit."""

from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

from cfdebias.core.scorer import TextRow
from cfdebias.text.tokenize import segment_text

# Characters shown on each side of the first highlight in a long text.
CONTEXT_CHARS = 160
# Start and end offsets, in characters.
CharSpan = tuple[int, int]


class ExampleLine(NamedTuple):
    """One text of an example.

    Attributes:
        heading: The label of the line; may be empty.
        html_tag: The HTML element that wraps the highlighted segments.
        segments: Consecutive substrings, each with whether it is highlighted.
    """

    heading: str
    html_tag: str
    segments: list[tuple[str, bool]]


class HighlightedExample(NamedTuple):
    """A row that is ready to render.

    Attributes:
        row_index: Zero-based index of the row in the input file.
        lines: The row's texts.
        note: A caption for the example.
    """

    row_index: int
    lines: list[ExampleLine]
    note: str


def _get_headings(texts: TextRow, field_names: Sequence[str]) -> Sequence[str]:
    return ("",) if len(texts) == 1 else field_names


def build_highlighted_example(
    row_index: int,
    texts: TextRow,
    spans: Sequence[Iterable[CharSpan]],
    note: str,
    field_names: Sequence[str],
) -> HighlightedExample:
    """Build an example with highlighted spans.

    Args:
        row_index: Zero-based index of the row in the input file.
        texts: The row's texts.
        spans: For each of `texts`, the spans to highlight.
        note: A caption for the example.
        field_names: The heading of each text; unused for a single-text row.
    """
    lines = [
        ExampleLine(heading, "mark", _split_at_spans(text, text_spans))
        for heading, text, text_spans in zip(
            _get_headings(texts, field_names), texts, spans, strict=True
        )
    ]
    return HighlightedExample(row_index, lines, note)


def build_diff_example(
    row_index: int, before: TextRow, after: TextRow, note: str, field_names: Sequence[str]
) -> HighlightedExample:
    """Build an example that highlights the words that an edit changed.

    Args:
        row_index: Zero-based index of the row in the input file.
        before: The row's texts before the edit.
        after: The row's texts after the edit.
        note: A caption for the example.
        field_names: The heading of each text; unused for a single-text row.
    """
    lines = []
    headings = _get_headings(before, field_names)
    for heading, old_text, new_text in zip(headings, before, after, strict=True):
        if old_text == new_text:
            lines.append(ExampleLine(heading, "mark", _split_at_spans(old_text, [])))
            continue
        removed_spans, added_spans = _find_diff_spans(old_text, new_text)
        lines += [
            ExampleLine(
                f"{heading}, before" if heading else "Before",
                "del",
                _split_at_spans(old_text, removed_spans),
            ),
            ExampleLine(
                f"{heading}, after" if heading else "After",
                "ins",
                _split_at_spans(new_text, added_spans),
            ),
        ]
    return HighlightedExample(row_index, lines, note)


def _find_diff_spans(old_text: str, new_text: str) -> tuple[list[CharSpan], list[CharSpan]]:
    """Return the spans removed from `old_text`, and the spans added to `new_text`.

    Only a window around the first difference is compared, because the diff takes quadratic time
    and the rest of the text is not displayed.
    """
    mismatch_offsets = (
        offset
        for offset, (old_char, new_char) in enumerate(zip(old_text, new_text, strict=False))
        if old_char != new_char
    )
    start = max(0, next(mismatch_offsets, min(len(old_text), len(new_text))) - CONTEXT_CHARS)
    segments = [
        segment_text(text[start : start + 8 * CONTEXT_CHARS]) for text in (old_text, new_text)
    ]
    old_offsets, new_offsets = (
        list(accumulate(map(len, text_segments), initial=start)) for text_segments in segments
    )
    opcodes = SequenceMatcher(None, segments[0], segments[1], autojunk=False).get_opcodes()
    changes = [opcode[1:] for opcode in opcodes if opcode[0] != "equal"]
    return (
        [(old_offsets[i], old_offsets[j]) for i, j, _, _ in changes],
        [(new_offsets[i], new_offsets[j]) for _, _, i, j in changes],
    )


def _split_at_spans(text: str, spans: Iterable[CharSpan]) -> list[tuple[str, bool]]:
    """Split `text` at the bounds of `spans`, cropping a long text around the first span."""
    spans = sorted(spans)
    window_start = max(
        0, min(spans[0][0] - CONTEXT_CHARS if spans else 0, len(text) - 2 * CONTEXT_CHARS)
    )
    window_end = window_start + 2 * CONTEXT_CHARS
    segments = [("… ", False)] if window_start else []
    position = window_start
    for start, end in spans:
        start = min(max(start, position), window_end)
        end = min(max(end, position), window_end)
        segments += [(text[position:start], False), (text[start:end], True)]
        position = end
    segments.append((text[position:window_end] + (" …" if window_end < len(text) else ""), False))
    return [segment for segment in segments if segment[0]]
