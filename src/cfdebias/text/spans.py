"""Matching, deletion and insertion of phrases in any script, preserving the rest of the text."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from random import Random

from cfdebias.core.scorer import TextRow
from cfdebias.text.tokenize import (
    THAI_LAO_RANGE,
    TOKEN_CACHE_SIZE,
    Words,
    WordSpan,
    iter_word_spans,
    join_words,
)

COMMAS = ",，、،､﹐՝፣"
SENTENCE_TERMINATORS = ".!?…。！？｡．؟۔।॥։።፧။។‼⁇⁈⁉\N{GREEK QUESTION MARK}"
CLOSING_BRACKETS = dict(re.findall("(.)(.)", "()[]{}<>“”„“‘’«»（）【】「」『』《》\"\"''**__``||"))
# Deleting a phrase can create a new match from the adjacent words. Real text needs fewer passes.
MAX_DELETION_PASSES = 8

NON_WHITESPACE_RUN_PATTERN = re.compile(r"\S+")
SENTENCE_START_PATTERN = re.compile(r"(?:^|(?<=[.!?] ))\S")
# ICU treats some strings as one word that a model's tokenizer splits. This pattern splits the text
# at those positions before ICU does.
SEGMENT_PATTERN = re.compile(
    rf"""[{THAI_LAO_RANGE}]+ | (?: [^{THAI_LAO_RANGE}'’.:_]
    | [.:](?![A-Z][a-z])  # but not in "fine.Honestly"
    | (?<=[^\W_])_(?=[^\W_])  # but not in "_honestly_"
    | ['’](?=[tT]\b)  # "can't" must not match "can"
    | (?<!\w{{4}})(?<!\b[ldjLDJ])(?<!\bqu)['’](?!(?i:s|m|d|re|ve|ll)\b)  # nor "ma'am" "am"
    )+""",
    re.VERBOSE,
)
EMOJI_VARIANT_PATTERN = re.compile("[\U0001f3fb-\U0001f3ff\ufe0f]|\u200d[♀♂]")
NAME_SUFFIX_PATTERN = re.compile(r"\+\+|#(?!\w)")  # C must not match C++ or C#
URL_OR_CODE = re.compile(
    r"""\b(?:https?://|www\.)\S+ | (?<![\w.+-])[\w.+-]+@[\w.-]+ | (?<!\w)[@\#$]\w+
    | (?<![\w.-])[\w.-]+\.(?:com|org|net|edu|gov|io|co|uk|de|html?|pdf|txt|csv|py|js|jpg|png)\b\S*
    | (?<!\S)(?:[~.]{0,2}/\w|\w:\\)\S+ | (?<![\w.])[\w.]+(?:\([^\s()]*\)|\[[^\s\[\]]*\]|=\S+)
    | ```(?s:.*?)(?:```|\Z) | (?<!`)`[^`\n]+`(?!\w) | </?\w[^<>\n]*> | \{[^{}\n]*\}""",
    re.VERBOSE,
)
CLITIC_PATTERN = re.compile(r"['’]\w+")
# The delimiters that are deleted with a cue, as patterns for the text before it and after it. The
# first pair that matches applies.
DELIMITER_PATTERNS = [
    (re.compile(f"(?:{before})\\Z"), re.compile(after))
    for before, after in (
        # The cue is a whole sentence.
        (
            rf"\A(?=\s*\Z)|(?<=[{SENTENCE_TERMINATORS}]\s)|(?<=\n)",
            rf"[{SENTENCE_TERMINATORS}]+(?!\w)",
        ),
        # "fine, honestly."
        (rf"[{COMMAS}](?=\s?\Z)\s?", rf"(?=[{SENTENCE_TERMINATORS})]|\Z)"),
        # "it is, honestly, fine"
        (rf"[{COMMAS}]\s?", rf"[{COMMAS}](?=\s)"),
        # "honestly, fine" or "well-known"
        ("", rf"[{COMMAS}]|:(?=\s)|[-/](?=\w)"),
        # "well-known" or "l'hôtel", where the cue is the second word
        (r"(?<=\w)[-/]|\b\w{1,2}['’]", ""),
    )
]


@lru_cache(maxsize=TOKEN_CACHE_SIZE)
def _locate_segment_words(substring: str) -> tuple[WordSpan, ...]:
    """Locate the words of `substring`, which contains no whitespace."""
    return tuple(
        (segment.start() + start, segment.start() + end, EMOJI_VARIANT_PATTERN.sub("", word))
        for segment in SEGMENT_PATTERN.finditer(substring)
        for start, end, word in iter_word_spans(segment[0])
    )


def _locate_words(text: str) -> list[WordSpan]:
    return [
        (match.start() + start, match.start() + end, word)
        for match in NON_WHITESPACE_RUN_PATTERN.finditer(text)
        for start, end, word in _locate_segment_words(match[0])
    ]


def has_words(text: str) -> bool:
    """Return whether `text` contains at least one word or emoji."""
    return any(map(_locate_segment_words, text.split()))


class PhraseMatcher:
    """A case-insensitive matcher of phrases at word boundaries.

    Args:
        phrases: The phrases to find. Leading and trailing symbols, as in `#ad` or `c++`, must match
            too. A phrase without any word is ignored.
    """

    def __init__(self, phrases: Iterable[str]) -> None:
        self.phrases_by_first_word = defaultdict(list)
        for phrase in sorted(phrases, key=len, reverse=True):
            if word_spans := _locate_words(phrase):
                words = [word for _, _, word in word_spans]
                prefix = phrase[: word_spans[0][0]]
                suffix = phrase[word_spans[-1][1] :].rstrip(".,")
                self.phrases_by_first_word[words[0]].append((phrase, prefix, words, suffix))

    def find_matches(self, text: str) -> Iterator[WordSpan]:
        """Find the non-overlapping matches in `text`, preferring the longest phrase.

        Yields:
            The start offset, the end offset and the phrase of each match, from left to right.
        """
        phrases_by_first_word = self.phrases_by_first_word
        if not any(
            word in phrases_by_first_word
            for substring in text.split()
            for _, _, word in _locate_segment_words(substring)
        ):
            return
        word_spans = _locate_words(text)
        match_end = 0
        for index, (start, _, first_word) in enumerate(word_spans):
            for phrase, prefix, words, suffix in phrases_by_first_word.get(first_word, ()):
                window = word_spans[index : index + len(words)]
                end = window[-1][1]
                if (
                    [word for _, _, word in window] == words
                    and text.endswith(prefix, match_end, start)
                    and text.startswith(suffix, end)
                    and not NAME_SUFFIX_PATTERN.match(text, end + len(suffix))
                ):
                    match_end = end + len(suffix)
                    yield start - len(prefix), match_end, phrase
                    break


_get_phrase_matcher = lru_cache(maxsize=1024)(PhraseMatcher)


def delete_cues_from_row(row: TextRow, cues: Collection[Words]) -> TextRow:
    """Delete `cues` from each text of `row`."""
    return tuple(delete_cues(text, cues) for text in row)


def delete_cues(text: str, cues: Collection[Words]) -> str:
    """Delete phrases from a text, with the brackets, commas and spaces that delimit them.

    Args:
        text: The text to edit.
        cues: The words of each phrase to delete.

    Returns:
        The edited text, or `text` unchanged if no word would remain.
    """
    matcher = _get_phrase_matcher(frozenset(map(" ".join, cues)))
    edited_text = text
    for _ in range(MAX_DELETION_PASSES):
        if not (matches := list(matcher.find_matches(edited_text))):
            break
        retained_parts = [""]
        cursor = 0
        for start, end, _ in matches:
            if start >= cursor:
                start, end = _extend_span_to_delimiters(edited_text, start, end, cursor)
                if start > cursor:
                    retained_parts.append(edited_text[cursor:start])
                elif start < cursor:
                    # The previous deletion included the space between the two cues, so delete
                    # the space before both.
                    retained_parts[-1] = retained_parts[-1].removesuffix(" ")
                cursor = end
        edited_text = "".join([*retained_parts, edited_text[cursor:]])
    return edited_text if has_words(edited_text) else text


def _extend_span_to_delimiters(text: str, start: int, end: int, cursor: int) -> tuple[int, int]:
    """Extend `text[start:end]` over its delimiters. The text before `cursor` is already edited."""
    if clitic := CLITIC_PATTERN.match(text, end):
        end = clitic.end()
    if text.endswith(("#", "@"), 0, start):
        start -= 1
    while (
        start
        and (closing_bracket := CLOSING_BRACKETS.get(text[start - 1]))
        and text.startswith(closing_bracket, end)
    ):
        start -= 1
        end += 1
    for before_pattern, after_pattern in DELIMITER_PATTERNS:
        before_match = before_pattern.search(text, max(start - 3, cursor), start)
        if before_match and (after_match := after_pattern.match(text, end)):
            start -= len(before_match[0])
            end = after_match.end()
            break
    previous_character = text[start - 1 : start]
    next_character = text[end : end + 1]
    if next_character == " " and (previous_character.isspace() or previous_character in "([{“"):
        return start, end + 1
    if (
        previous_character.isspace()
        and not next_character.isalnum()
        and next_character not in CLOSING_BRACKETS
    ):
        return start - 1, end
    return start, end


def insert_cue(text: str, cue: Words, rng: Random, *, as_parenthetical: bool = False) -> str:
    """Insert a phrase into a text at a random position.

    Args:
        text: The text to edit.
        cue: The words of the phrase.
        rng: Chooses the position: the start of `text`, its end, or one of its spaces.
        as_parenthetical: Whether to insert the phrase only at the start of a sentence, followed by
            a comma, as in "honestly, it works".

    Returns:
        The edited text.
    """
    pattern = SENTENCE_START_PATTERN if as_parenthetical else NON_WHITESPACE_RUN_PATTERN
    offsets = [match.start() for match in pattern.finditer(text)]
    offset = rng.choice(offsets if as_parenthetical and offsets else [*offsets, len(text)])
    phrase = join_words(cue)
    if not any(_get_phrase_matcher(frozenset([" ".join(cue)])).find_matches(phrase)):
        phrase = " ".join(cue)  # without spaces, the phrase would be segmented into other words
    if offset == len(text):
        return f"{text} {phrase}"
    return f"{text[:offset]}{phrase}{',' if as_parenthetical else ''} {text[offset:]}"
