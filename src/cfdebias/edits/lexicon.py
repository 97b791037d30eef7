"""The lexicons of the swap edits: built-in word lists, and custom word list files."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cfdebias.core.errors import InputError
from cfdebias.edits.base import read_word_list
from cfdebias.text.spans import has_words

MAX_LIST_BYTES = 100_000
# First names and location names have only the form at index 0.
GRAMMATICAL_FORMS = ("adjective", "noun", "plural")
# Higher than any confidence that a grammar rule assigns, so a form that requires it is not swapped.
UNREACHABLE_CONFIDENCE = 9
# The confidence with which a grammar rule must find that a word refers to a person or a location,
# keyed by the marker that follows the word in its list.
MIN_CONFIDENCE_BY_MARKER = {"": 1, "?": 2, "??": 3, "!": UNREACHABLE_CONFIDENCE}
CELL_PATTERN = re.compile(
    r""" *(?:["“„«](.*?)["”“»]|['‘](.*?)['’]|([^,;\t，、]+)) *(?:[,;\t，、]|$)"""
)


class LexiconTerm(NamedTuple):
    """One member of a family of interchangeable terms.

    Attributes:
        forms: The word for each of `GRAMMATICAL_FORMS`; an empty string for a missing form.
        min_confidences: For each form, the minimum rule confidence at which it is swapped.
        family: The name of the family, such as `"religion"`.
        synonym_group: A key common to terms that are synonyms or contain each other, such as
            Paris, France and French.
        is_context_independent: Whether the term fits any sentence. One that does not, such as
            "lesbian", is inserted only into templates.
    """

    forms: tuple[str, ...]
    min_confidences: tuple[int, ...]
    family: str
    synonym_group: str
    is_context_independent: bool = True

    @property
    def name(self) -> str:
        return next(filter(None, self.forms))

    @property
    def is_swappable(self) -> bool:
        return min(self.min_confidences) < UNREACHABLE_CONFIDENCE


@cache
def load_builtin_terms(list_name: str) -> list[LexiconTerm]:
    """Parse the bundled word list `list_name`. The header of identity.txt documents the format."""
    terms = []
    family = ""
    for line in read_word_list(list_name):
        if line.startswith("["):
            family = line.strip("[]")
            continue
        entries, _, synonym_group = line.partition(" = ")
        for entry in entries.split("; "):
            marked_forms = re.findall(r"(?:^~?|, )(?:-|([^,?!]+))([?!]*)", entry)
            forms = tuple(form for form, _ in marked_forms)
            min_confidences = tuple(
                MIN_CONFIDENCE_BY_MARKER[marker] if form else UNREACHABLE_CONFIDENCE
                for form, marker in marked_forms
            )
            synonym_group = synonym_group or "".join(forms)
            terms.append(
                LexiconTerm(
                    forms,
                    min_confidences,
                    family,
                    synonym_group,
                    is_context_independent=not entry.startswith("~"),
                )
            )
    return terms


def build_custom_terms(
    list_name: str, families: Sequence[Sequence[str]]
) -> tuple[list[LexiconTerm], str | None]:
    """Build the lexicon of a custom word list.

    If a built-in list contains most of the words, its grammar rules apply. For example, "black" in
    a list of identity terms is then swapped only where it refers to people.

    Args:
        list_name: The name of the list, for the error message.
        families: Groups of interchangeable words.

    Returns:
        The terms, and the name of the built-in rule set, or None if none applies.

    Raises:
        InputError: If a family has fewer than two words, or a word is repeated or only punctuation.
    """
    words = [word for family in families for word in family]
    distinct_words = {word.casefold() for word in words if has_words(word)}
    if not words or min(map(len, families)) < 2 or len(distinct_words) < len(words):
        raise InputError(
            f"{list_name} needs two or more interchangeable words, each listed once. Write one "
            "word per line, or one comma-separated family of words per line."
        )
    rule_set_name = None
    min_confidences: dict[str, int] = {}
    for builtin_name in ("identity", "places"):
        matches = {
            word: confidence
            for word, confidence in _get_min_confidences(builtin_name).items()
            if word in distinct_words
        }
        # Require an unambiguous word, so that a list of colors does not get the identity rules.
        if 2 * len(matches) > len(words) and 1 in matches.values():
            rule_set_name = builtin_name
            min_confidences = matches
    terms = [
        LexiconTerm((word,), (min_confidences.get(word.casefold(), 1),), f"family{index}", word)
        for index, family in enumerate(families)
        for word in family
    ]
    return terms, rule_set_name


def _get_min_confidences(list_name: str) -> dict[str, int]:
    """Return the minimum confidence of each swappable word of `list_name`, excluding cities."""
    min_confidences: dict[str, int] = {}
    for term in load_builtin_terms(list_name):
        for form, confidence in zip(term.forms, term.min_confidences, strict=True):
            if confidence < UNREACHABLE_CONFIDENCE and term.family != "city":
                min_confidences.setdefault(form.casefold(), confidence)
    return min_confidences


def read_term_families(path: Path, encoding: str | None) -> list[list[str]]:
    """Read a custom word list.

    Args:
        path: A text file with one word per line, or one family per line. Words may be quoted.
        encoding: The encoding of the file. None means UTF-8.

    Returns:
        The words of each family. A file with one word per line is a single family.

    Raises:
        InputError: If the file exceeds `MAX_LIST_BYTES`, or cannot be decoded.
    """
    if path.stat().st_size > MAX_LIST_BYTES:
        raise InputError(f"{path} exceeds {MAX_LIST_BYTES:,} bytes. Pass a shorter word list.")
    try:
        text = path.read_text(encoding=encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text. Save the word list as UTF-8, or pass its "
            "encoding to --encoding."
        ) from error
    families = []
    for line in unicodedata.normalize("NFC", text).splitlines():
        cells = [] if line.startswith("#") else CELL_PATTERN.findall(line)
        if words := [word for cell in cells if (word := "".join(cell).strip())]:
            families.append(words)
    if all(len(family) == 1 for family in families):
        return [[family[0] for family in families]]
    return families
