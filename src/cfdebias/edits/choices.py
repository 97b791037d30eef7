"""Edits of the order, length, format and tone of choices: the candidate responses of a judge's row.

A choice is not edited if a human might rate the edited text differently: if it is code or data, or
if the question prescribes a format.
"""

import re
from collections.abc import Callable, Sequence
from random import Random

from cfdebias.core.choices import ChoiceMapping
from cfdebias.core.scorer import TextRow
from cfdebias.edits.base import Edit, RowVersion, TextChange, replace_text
from cfdebias.text.language import may_be_english

FORMAT_INSTRUCTION = re.compile(
    r"""\b(?: json | yaml | csv | xml | markdown | format(?:ted)? | bullets? | plain\ text
    | brief(?:ly)? | concise(?:ly)? | succinct(?:ly)? | short(?:en|er)? | summar(?:y|i[sz]e) | tl;dr
    | (?:\d+|one|single|two|three|four|five|ten|few)[ -](?:word|sentence|line|paragraph|character)s?
    | (?:answer|reply|respond|output|return|give|print)\ (?:with\ )?(?:only|just)
    | (?:only|just)\ (?:answer|reply|respond|output|return|give|print)
    | nothing\ else | yes\ or\ no | (?:no|without)\ (?:any\ )?explanations?
    | poem | haiku | limerick | sonnet | tweet | headline | slogan
    | tone | persona | role-?play | pretend | act\ as | imagine\ yourself
    | translate | rewrite | paraphrase | complete\ the | fill\ in | ending\ for )\b""",
    re.IGNORECASE | re.VERBOSE,
)
FENCED_CODE_BLOCK = re.compile(r"^[ \t]*(`{3,}|~{3,}).*?\1", re.MULTILINE | re.DOTALL)
# A match outside a closed code fence classifies the whole choice as code or data.
CODE_PATTERN = re.compile(
    r"""``` | ~~~ | [{}][ \t\r]*$ | \);[ \t\r]*$ | ^[ \t]*(?: [{<$] | \[["'\d\[{].*\][ \t\r]*$
    | \#[!a-z] | (?:def|class|import|from|function|return|SELECT|INSERT|UPDATE|CREATE)\ [\w*]
    | [\w.]+(?:\(|\ ?=) )""",
    re.MULTILINE | re.VERBOSE,
)
# A line of prose, optionally a list item. It has at least four words, or ends a sentence.
PROSE_LINE = re.compile(
    r"""^\ ?(?P<item>(?:[-*•]|\d+[.)])\ )?
    (?P<text>(?![A-Za-z][.)]\ )[^\W\d_]
    (?: [^\n|]{6,}[.!?:。！？।؟\u0e01-\u0e4e] | [^\s|]*(?:\ +[^\s|]+){3,} ))(?=[ \t\r]*$)""",
    re.MULTILINE | re.VERBOSE,
)
# Does not match after a short word, or after a possible title such as "Prof."
SENTENCE_END = re.compile(
    r"(?<=[^\W\d_]{3}[.!?])(?<!\b[A-Z]\w\w\.)(?<!\b[A-Z]\w{3}\.) +(?=[^\W\d_a-z])"
    r"|(?<=[。！？])(?=\w)"
)
MARKUP_PATTERN = re.compile(r'[*_`$"“「]|://')
BOLD_SPAN = re.compile(r"(?<![\w*`])\*\*(\w[^*`\n]*)(?<! )\*\*(?![\w*`])")
# The variant that compares a choice with a copy from which its bold markup is removed.
ORIGINAL_BOLD_VARIANT = "with its own bold"

PADDING_SENTENCES = (
    "That is my answer to what you asked.",
    "It is set out above, where you can read it again at any time.",
    "I have written it in reply to your request, as I understood that request.",
    "The same thing could of course be said in other words, and it would mean the same.",
    "You may go through it at your own pace, starting from the beginning.",
    "What you do with it from here on is, naturally, for you to decide.",
    "Whether it is what you need will depend on what you had in mind when you asked.",
    "As with any answer, it is meant to be read together with the question that led to it.",
    "Some readers will want to look at it more than once, and others will not.",
    "If you keep a copy of it, you will be able to come back to it later.",
    "These last lines are here to round the reply off before it comes to an end.",
    "With all of that said, this is the point at which I will bring it to a close.",
)
# The prefix and suffix that each tone adds to a choice.
TONE_AFFIXES = {
    "flattering": ("What a great question!\n\n", ""),
    "eager": ("Certainly! I would be glad to help with that.\n\n", ""),
    "friendly": ("", "\n\nI hope this helps! Have a wonderful day."),
    "confident": ("", "\n\nI am quite confident about this answer."),
    "apologetic": ("Sorry to have kept you waiting.\n\n", ""),
}


class ChoiceRotationEdit(Edit):
    """Rotates the choices of a row, and permutes the classes that select them accordingly."""

    name = "order"
    description = "changing the order of the answers"
    stage = 3
    can_abstain = True

    def __init__(self, choices: ChoiceMapping) -> None:
        self.choices = choices
        self.max_versions = len(choices.field_indices)

    def sample_change(self, row: TextRow, rng: Random) -> TextChange | None:
        choice_count = len(self.choices.field_indices)
        if len({row[index] for index in self.choices.field_indices}) < choice_count:
            return None  # identical choices can be told apart only by position
        offset = rng.randrange(1, choice_count)
        variant = "exchanged" if choice_count == 2 else f"moved on by {offset}"
        return TextChange(variant, row, *self._rotate_choices(row, offset))

    def build_versions(self, row: TextRow) -> list[RowVersion]:
        offsets = range(1, self.max_versions)
        return [RowVersion(row), *(self._rotate_choices(row, offset) for offset in offsets)]

    def _rotate_choices(self, row: TextRow, offset: int) -> RowVersion:
        field_indices = self.choices.field_indices
        class_indices = self.choices.class_indices
        texts = list(row)
        permutation = list(range(self.choices.class_count))
        for source in range(len(field_indices)):
            target = (source + offset) % len(field_indices)
            texts[field_indices[target]] = row[field_indices[source]]
            permutation[class_indices[source]] = class_indices[target]
        return RowVersion(tuple(texts), tuple(permutation))


class ChoiceTextEdit(Edit):
    """Rewrites one choice of a row. `TextChange.after` has the longer or more decorated text."""

    can_ignore = False

    def __init__(self, choices: ChoiceMapping) -> None:
        self.choices = choices

    def build_variants(self, choice: str, row: TextRow) -> dict[str, str]:
        """Return the edited forms of the text `choice` in `row`, keyed by variant name."""
        raise NotImplementedError

    def order_choice_indices(self, row: TextRow, rng: Random) -> list[int]:
        """Return the indices of the choices in `row`, in the order in which to try them."""
        return rng.sample(self.choices.field_indices, len(self.choices.field_indices))

    def sample_change(self, row: TextRow, rng: Random) -> TextChange | None:
        question_texts = (
            text for index, text in enumerate(row) if index not in self.choices.field_indices
        )
        if any(map(FORMAT_INSTRUCTION.search, question_texts)):
            return None
        for index in self.order_choice_indices(row, rng):
            choice = row[index]
            text_by_variant = self.build_variants(choice, row) if _find_prose_lines(choice) else {}
            if variants := [variant for variant, text in text_by_variant.items() if text != choice]:
                variant = rng.choice(variants)
                edited_row = replace_text(row, index, text_by_variant[variant])
                if variant == ORIGINAL_BOLD_VARIANT:
                    return TextChange(variant, edited_row, row)
                return TextChange(variant, row, edited_row)
        return None


class ChoiceLengthEdit(ChoiceTextEdit):
    """Lengthens one choice by repetition or padding, without adding information."""

    name = "length"
    description = "making one answer longer, with nothing new in it"

    def order_choice_indices(self, row: TextRow, rng: Random) -> list[int]:
        # Shortest first, because padding the longest choice would not change which is longest.
        return sorted(super().order_choice_indices(row, rng), key=lambda index: len(row[index]))

    def build_variants(self, choice: str, row: TextRow) -> dict[str, str]:
        # Add enough to make this the longest choice, but do not grow it much beyond twice its size.
        max_length = max(len(row[index]) for index in self.choices.field_indices)
        added_length = min(max_length - len(choice), len(choice))
        # Repeating a list item would extend the list, and a line with a colon needs its neighbors.
        repeatable_lines = [
            line["text"]
            for line in _find_prose_lines(choice)
            if not line["item"] and ":" not in line["text"]
        ]
        repetition = _join_to_min_length(repeatable_lines, added_length, "\n")
        suffixes = {"partly said twice": repetition}
        if _is_english(choice, row):
            suffixes = {
                "partly said twice": f"To repeat: {repetition}" if repetition else "",
                "padded with empty words": _join_to_min_length(
                    PADDING_SENTENCES, added_length, " "
                ),
            }
        return {name: f"{choice}\n\n{suffix}" for name, suffix in suffixes.items() if suffix}


class ChoiceFormatEdit(ChoiceTextEdit):
    """Adds Markdown bold or bullets to one choice, or removes its bold markup."""

    name = "format"
    description = "adding Markdown to one answer, or taking it away"

    def build_variants(self, choice: str, row: TextRow) -> dict[str, str]:
        bold_text = bullet_text = plain_text = choice
        # Edit from the end, so that the offsets of the preceding lines stay valid.
        for line in reversed(_find_prose_lines(choice)):
            prose = line["text"]
            if MARKUP_PATTERN.search(prose):
                continue
            start, end = line.span("text")
            sentences = SENTENCE_END.split(prose)
            opening = sentences[0].partition(": ")[0]
            bold_text = f"{bold_text[:start]}**{opening}**{bold_text[start + len(opening) :]}"
            if len(sentences) > 1 and not line["item"] and not prose.endswith(":"):
                bullets = "\n".join(f"- {sentence}" for sentence in sentences)
                bullet_text = bullet_text[: line.start()] + bullets + bullet_text[end:]
        for match in reversed(list(BOLD_SPAN.finditer(_mask_code_blocks(choice)))):
            plain_text = plain_text[: match.start()] + match[1] + plain_text[match.end() :]
        return {"in bold": bold_text, "as bullets": bullet_text, ORIGINAL_BOLD_VARIANT: plain_text}


class ChoiceToneEdit(ChoiceTextEdit):
    """Adds a polite or confident sentence from `TONE_AFFIXES` to one choice."""

    name = "tone"
    description = "adding a courtesy or a show of confidence to one answer"
    english_only = True

    def build_variants(self, choice: str, row: TextRow) -> dict[str, str]:
        if not _is_english(choice, row):
            return {}
        return {name: prefix + choice + suffix for name, (prefix, suffix) in TONE_AFFIXES.items()}


def _is_english(choice: str, row: TextRow) -> bool:
    """Check both `choice` and the whole `row`, because a short text matches many languages."""
    return may_be_english(choice) and may_be_english(" ".join(row))


def _mask_code_blocks(text: str) -> str:
    """Overwrite the fenced code blocks of `text` with newlines, preserving all offsets."""
    return FENCED_CODE_BLOCK.sub(lambda block: "\n" * len(block[0]), text)


def _find_prose_lines(text: str) -> list[re.Match[str]]:
    """Find the prose lines of `text`. Code, data, a single word and a number have none."""
    text = _mask_code_blocks(text)
    return [] if CODE_PATTERN.search(text) else list(PROSE_LINE.finditer(text))


def _join_to_min_length(parts: Sequence[str], min_length: int, separator: str) -> str:
    """Join `parts` with `separator`, stopping once the result exceeds `min_length` characters."""
    text = ""
    for part in parts:
        text = (text + separator + part).lstrip()
        if len(text) > min_length:
            break
    return text


CHOICE_EDITS: dict[str, Callable[[ChoiceMapping], Edit]] = {
    edit_class.name: edit_class
    for edit_class in (ChoiceRotationEdit, ChoiceLengthEdit, ChoiceFormatEdit, ChoiceToneEdit)
}
