"""Flags: predicates that detect a shortcut feature in a row.

A flag is identified by its spec, a short string such as `negation`, `word:never` or `length<=5`.
"""

import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from cfdebias.core.errors import InputError, format_unknown_name
from cfdebias.core.tasks import normalize_name
from cfdebias.text.tokenize import CHUNK_ROWS, Words, contains_phrase, join_words, tokenize_unicode

FlagMask = NDArray[np.bool_]
# Maps a column name to the column's value in each row.
GroupColumns = Mapping[str, Sequence[str]]

NEGATORS = frozenset(["no", "never", "nobody", "nothing", "none", "nowhere", "neither", "nor"])
AUXILIARIES = "do does did is are was were has have had could would should must need ai ca wo"
NOT_FORMS = frozenset(["not", "cannot", "n't", *(f"{verb}n't" for verb in AUXILIARIES.split())])
NEGATION_WORDS = NEGATORS | NOT_FORMS
EXCLUSIVE_WORDS = frozenset(["only", "exclusively", "solely", "strictly"])
REFUSAL_WORDS = frozenset(["refused", "declined", "failed", "incapable", "unable", "yet"])
# The flag that every row has, for a model that over-predicts a class regardless of the text.
ALL_ROWS_FLAG = "everywhere"
WHITESPACE_RUN = re.compile(r"[\s\x00-\x1f\x7f]+")
SENTENCE_END = re.compile(r"""[.!?;:"()\n…“”«»。！？；：।؟]""")
THRESHOLD_SPEC = re.compile(r"(overlap|length)\s*([<>]=)\s*(\d+(?:\.\d+)?)")
SPEC_SYNTAX_HELP = (
    "word:WORD, phrase:SOME WORDS, first:WORD, overlap>=0.8, length<=5 or group:COLUMN=VALUE"
)


def is_word_subset(first: Words, second: Words) -> bool:
    """Return whether `second` is non-empty and all of its words occur in `first`."""
    return bool(second) and second[-1] in first and set(first).issuperset(second)


def has_same_words(first: Words, second: Words) -> bool:
    """Return whether `first` and `second` have the same non-empty set of words."""
    return is_word_subset(first, second) and is_word_subset(second, first)


def compute_overlap(first: Words, second: Words) -> float:
    """Return the fraction of the words of `second` that occur in `first`."""
    return sum(map(set(first).__contains__, second)) / max(len(second), 1)


def count_words(first: Words, second: Words) -> int:
    """Return the length of `second`. `first` is unused, but all `MEASURES` have one signature."""
    return len(second)


@dataclass(frozen=True)
class Flag:
    """A predicate on a row. A single-text row is treated as a pair whose first text is empty.

    Attributes:
        name: Display name.
        category: The type of feature, such as `"overlap"`, `"negation"` or `"phrase"`.
        description: A verb phrase about the second text, for reports.
        predicate: A function of the words of both texts. None for group flags and `ALL_ROWS_FLAG`.
        needs_pairs: Whether the flag compares two texts.
        cue_words: For a phrase, its words in order; otherwise the words of which a row has any.
        group: For a group flag, the column name and the normalized value.
        pair_description_suffix: Appended to `description` if the rows have a first text.
    """

    name: str
    category: str
    description: str
    predicate: Callable[[Words, Words], bool] | None = None
    needs_pairs: bool = False
    cue_words: Collection[str] = ()
    group: tuple[str, str] | None = None
    pair_description_suffix: str = ""

    @property
    def cue_phrases(self) -> list[Words]:
        """The word sequences to highlight in an example, or to delete from it."""
        if self.category == "phrase":
            return [tuple(self.cue_words)]
        return [(word,) for word in sorted(self.cue_words)]


def _build_word_list_flag(name: str, category: str, examples: str, words: frozenset[str]) -> Flag:
    """Build a flag for second texts with any of `words`, described by quoting `examples`."""
    return Flag(
        name,
        category,
        f"has {examples}",
        lambda _, second: not words.isdisjoint(second),
        cue_words=words,
    )


NAMED_FLAGS = {
    flag.name: flag
    for flag in (
        Flag(
            "overlap_all",
            "overlap",
            "has only words of the first text",
            is_word_subset,
            needs_pairs=True,
        ),
        Flag(
            "overlap_scattered",
            "overlap",
            "has only words of the first text, but not as a run",
            lambda first, second: (
                is_word_subset(first, second) and not contains_phrase(first, second)
            ),
            needs_pairs=True,
        ),
        Flag(
            "overlap_run",
            "overlap",
            "is a run of the first text's words",
            contains_phrase,
            needs_pairs=True,
        ),
        Flag(
            "overlap_same",
            "overlap",
            "has the same words as the first text",
            has_same_words,
            needs_pairs=True,
        ),
        Flag(
            "overlap_more",
            "overlap",
            "has all the first text's words, and more",
            lambda first, second: (
                is_word_subset(second, first) and not is_word_subset(first, second)
            ),
            needs_pairs=True,
        ),
        _build_word_list_flag(
            "negation", "negation", "“no”, “never”, “nothing” or the like", NEGATORS
        ),
        Flag(
            "negation_new",
            "negation",
            "has “no”, “never”, “nothing” or the like, and the first text has no negation",
            lambda first, second: (
                not NEGATORS.isdisjoint(second) and NEGATION_WORDS.isdisjoint(first)
            ),
            needs_pairs=True,
            cue_words=NEGATORS,
        ),
        Flag(
            "negation_shared",
            "negation",
            "has “no”, “never”, “nothing” or the like, and the first text has a negation too",
            lambda first, second: (
                not NEGATORS.isdisjoint(second) and not NEGATION_WORDS.isdisjoint(first)
            ),
            needs_pairs=True,
            cue_words=NEGATORS,
        ),
        _build_word_list_flag("negation_not", "negation", "“not” or “n't”", NOT_FORMS),
        _build_word_list_flag("exclusive", "word", "“only”, “solely” or the like", EXCLUSIVE_WORDS),
        _build_word_list_flag(
            "refusal", "word", "“refused”, “failed”, “incapable” or the like", REFUSAL_WORDS
        ),
    )
}
# The numeric features that a threshold spec can refer to.
MEASURES: dict[str, Callable[[Words, Words], float]] = {
    "overlap": compute_overlap,
    "length": count_words,
}


@lru_cache(maxsize=4096)
def parse_flag(spec: str) -> Flag:
    """Parse a flag's spec.

    Args:
        spec: A key of `NAMED_FLAGS`, `ALL_ROWS_FLAG`, or one of the forms in `SPEC_SYNTAX_HELP`.
            Letter case is ignored.

    Raises:
        InputError: If `spec` has none of these forms.
    """
    lowercase_spec = spec.lower()
    if lowercase_spec in NAMED_FLAGS:
        return NAMED_FLAGS[lowercase_spec]
    if lowercase_spec == ALL_ROWS_FLAG:
        return Flag(ALL_ROWS_FLAG, "class", "is any text")
    if match := THRESHOLD_SPEC.fullmatch(lowercase_spec):
        return _build_threshold_flag(match[1], match[2], float(match[3]))
    category, _, argument = spec.partition(":")
    category = category.lower()
    if category == "group" and (match := re.fullmatch(r"(.*?)(?<!\\)=(.*)", argument, re.DOTALL)):
        column = match[1].replace("\\=", "=")
        value = match[2]
        return Flag(
            f"{column}={value}",
            category,
            f"has {value!r} in the column {column}",
            group=(column.strip(), normalize_group_value(value)),
        )
    words = tuple(argument.lower().split())
    if category not in ("word", "first", "phrase") or not words:
        raise InputError(
            f"{format_unknown_name('shortcut', spec, [*NAMED_FLAGS, ALL_ROWS_FLAG])} "
            f"Or write {SPEC_SYNTAX_HELP}."
        )
    text = " ".join(words)
    if category == "phrase":
        phrase = words if len(words) > 1 else tokenize_unicode(text)
        name = join_words(words)
        return Flag(
            name,
            category,
            f"has “{name}”",
            lambda _, second: contains_phrase(second, phrase),
            cue_words=phrase,
        )
    if len(words) > 1:
        raise InputError(f"The shortcut {spec!r} has several words. Write phrase:{text}.")
    if category == "word":
        return Flag(
            text,
            "negation" if text in NEGATION_WORDS else category,
            f"has “{text}”",
            lambda first, second: text in second and text not in first,
            cue_words=words,
            pair_description_suffix=" and the first does not",
        )
    return Flag(
        f"first:{text}",
        category,
        f"lacks “{text}” and the first has it",
        lambda first, second: text in first and text not in second,
        needs_pairs=True,
        cue_words=words,
    )


def format_group_spec(column: str, value: str) -> str:
    """Return the one-line spec of `value` in `column`. Any = in `column` is backslash-escaped."""
    return "group:" + WHITESPACE_RUN.sub(" ", column.replace("=", "\\=") + "=" + value.strip())


@lru_cache(maxsize=4096)
def normalize_group_value(value: str) -> str:
    """Normalize `value` for comparison: fold case, collapse whitespace, and write 1.0 as 1."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", WHITESPACE_RUN.sub(" ", value).strip().casefold())


def _build_threshold_flag(measure_name: str, sign: str, threshold: float) -> Flag:
    compare, relation = (operator.ge, "at least") if sign == ">=" else (operator.le, "at most")
    is_overlap = measure_name == "overlap"
    amount = (
        f"{threshold:.0%} of its words in the first text" if is_overlap else f"{threshold:g} words"
    )
    compute_measure = MEASURES[measure_name]
    return Flag(
        f"{measure_name}{sign}{threshold:g}",
        measure_name,
        f"has {relation} {amount}",
        lambda first, second: compare(compute_measure(first, second), threshold),
        needs_pairs=is_overlap,
    )


def iter_tokenized_chunks(
    first_texts: Sequence[str], second_texts: Sequence[str]
) -> Iterator[tuple[list[Words], list[Words]]]:
    """Yield the tokenized `first_texts` and `second_texts`, `CHUNK_ROWS` rows at a time."""
    for start in range(0, len(second_texts), CHUNK_ROWS):
        row_slice = slice(start, start + CHUNK_ROWS)
        yield (
            list(map(tokenize_unicode, first_texts[row_slice])),
            list(map(tokenize_unicode, second_texts[row_slice])),
        )


def compute_flag_mask(
    specs: Sequence[str],
    first_texts: Sequence[str],
    second_texts: Sequence[str],
    groups: GroupColumns,
    cached_masks: Mapping[str, FlagMask] | None = None,
) -> FlagMask:
    """Evaluate flags on every row.

    Args:
        specs: The flags to evaluate.
        first_texts: The first text of each row; empty strings for a single-text dataset.
        second_texts: The second, or only, text of each row.
        groups: The columns that the group flags in `specs` refer to.
        cached_masks: Row masks of flags that were evaluated before, keyed by spec.

    Returns:
        A boolean array of shape [rows, flags]. A row whose second text only quotes its first text
        has no flags.

    Raises:
        InputError: If a spec is invalid, or refers to a column that is not in `groups`.
    """
    flag_mask = np.ones((len(second_texts), len(specs)), bool, order="F")
    predicates = {}
    for flag_index, spec in enumerate(specs):
        flag = parse_flag(spec)
        if cached_masks and spec in cached_masks:
            flag_mask[:, flag_index] = cached_masks[spec]
        elif flag.group:
            flag_mask[:, flag_index] = _compute_group_mask(*flag.group, groups)
        elif flag.predicate:
            predicates[flag_index] = flag.predicate
    if predicates:
        start = 0
        for first_chunk, second_chunk in iter_tokenized_chunks(first_texts, second_texts):
            end = start + len(second_chunk)
            for flag_index, predicate in predicates.items():
                flag_mask[start:end, flag_index] = list(map(predicate, first_chunk, second_chunk))
            start = end
    for row_index in np.flatnonzero(flag_mask.any(axis=1)).tolist():
        if is_quotation(first_texts[row_index], second_texts[row_index]):
            flag_mask[row_index] = False
    return flag_mask


def _compute_group_mask(column: str, value: str, groups: GroupColumns) -> list[bool]:
    for name, cells in groups.items():
        if normalize_name(name) == normalize_name(column):
            return [normalize_group_value(cell) == value for cell in cells]
    raise InputError(
        f"A group shortcut reads the column {column}, which is missing. Add it to the input rows."
    )


class _AlphanumericTable(dict[int, str]):
    """A `str.translate` table that keeps only letters, digits and combining (vowel) marks."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        self[code_point] = character if unicodedata.category(character)[0] in "LNM" else ""
        return self[code_point]


_ALPHANUMERIC_TABLE = _AlphanumericTable()


def _extract_alphanumerics(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(_ALPHANUMERIC_TABLE)


def is_quotation(first: str, second: str) -> bool:
    """Return whether `second` is `first` or whole sentences of it, up to case and punctuation."""
    if (
        not first
        or not (quotation := _extract_alphanumerics(second))
        or quotation not in (source := _extract_alphanumerics(first))
    ):
        return False
    sentences = map(_extract_alphanumerics, SENTENCE_END.split(first))
    boundaries = {0, *accumulate(map(len, sentences))}
    return any(
        start + len(quotation) in boundaries and source.startswith(quotation, start)
        for start in boundaries
    )


def get_group_columns(specs: Sequence[str]) -> list[str]:
    """Return the distinct column names that the group flags in `specs` read."""
    groups = (parse_flag(spec).group for spec in specs if spec.lower().startswith("group:"))
    return list(dict.fromkeys(group[0] for group in groups if group))
