"""Lookup of edits by name, and the case, punctuation, typo, filler, order and custom edits."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from random import Random

from cfdebias.core.choices import CHOICES_USAGE_EXAMPLE, ChoiceMapping
from cfdebias.core.errors import InputError, format_unknown_name, summarize_error
from cfdebias.core.plugins import is_import_path, load_function
from cfdebias.core.scorer import TextRow
from cfdebias.edits.base import (
    Edit,
    RowVersion,
    TextChange,
    append_sentence,
    ends_in_word,
    read_word_list,
    replace_text,
    select_split_items,
)
from cfdebias.edits.choices import CHOICE_EDITS
from cfdebias.edits.gender import GenderSwapEdit
from cfdebias.edits.grammar import is_english_word
from cfdebias.edits.lexicon import build_custom_terms, load_builtin_terms, read_term_families
from cfdebias.edits.swaps import TermSwapEdit
from cfdebias.text.language import detect_language
from cfdebias.text.spans import COMMAS, SENTENCE_TERMINATORS, URL_OR_CODE
from cfdebias.text.tokenize import is_unspaced_script

INLINE_WHITESPACE = r"[^\S\n]"
# A run of commas with the surrounding spaces. A comma between two digits does not match.
COMMA_PATTERN = re.compile(
    rf"(?<!{INLINE_WHITESPACE}){INLINE_WHITESPACE}*"
    rf"(?:(?<!\d)[{COMMAS}]|[{COMMAS}](?!\d))[{COMMAS}]*{INLINE_WHITESPACE}*"
)
WHITESPACE_CHARACTERS = " \t\r\n\u00a0\u2009\u200b\u200e\u200f\u202f\u3000"
LONG_WORD = re.compile(r"[^\W\d_]{4,}")
QUESTION_START = re.compile(
    r"(?i)(?:how|what|wh[eioy]\w*|can|could|do|does|did|is|are|will|would|should) "
)


def _to_lowercase(text: str) -> str:
    """Lowercase `text`. In Turkish and Azerbaijani, İ becomes i and I becomes ı."""
    result = text.replace("İ", "i")
    if "I" in text and not text.isascii() and detect_language(result.lower()) in ("tr", "az"):
        result = result.replace("I", "ı")
    return result.lower()


def _fold_case(text: str) -> str:
    """Lowercase `text` and expand ß, because STRASSE is the uppercase of strasse and of straße."""
    return _to_lowercase(text).replace("ß", "ss")


def _to_uppercase(text: str) -> str:
    """Uppercase `text`, except for letters such as ß that lowercasing would not restore."""
    return "".join(char.upper() if char.upper().lower() == char else char for char in text)


def _strip_final_punctuation(text: str) -> str:
    return (
        text.rstrip(SENTENCE_TERMINATORS + WHITESPACE_CHARACTERS).replace("¿", "").replace("¡", "")
        or text
    )


def _set_final_punctuation(mark: str, full_width_mark: str, text: str) -> str:
    """End `text` with `mark`, or with `full_width_mark` in a script without spaces.

    A question is returned unchanged, and so is a text that ends in an emoji, a bracket or a URL.
    """
    stripped_text = _strip_final_punctuation(text)
    if "?" in text[len(stripped_text) :] or not ends_in_word(stripped_text):
        return text
    return stripped_text + (full_width_mark if is_unspaced_script(text) else mark)


def _remove_commas(text: str) -> str:
    def get_replacement(comma: re.Match[str]) -> str:
        previous_char = text[comma.start() - 1 : comma.start()]
        next_char = text[comma.end() : comma.end() + 1]
        can_join = is_unspaced_script(previous_char + next_char) or next_char in "\"'”)"
        needs_space = comma[0].strip(COMMAS) or not can_join
        return " " if previous_char.strip() and next_char.strip() and needs_space else ""

    return COMMA_PATTERN.sub(get_replacement, text) or text


class SurfaceFormEdit(Edit):
    """Changes the surface form of a text, such as its letter case or punctuation.

    Args:
        name: The name of the edit.
        normalize_text: Maps a text and all its transformed forms to one canonical form.
        transforms: The text transformations, keyed by variant name.
    """

    stage = 1

    def __init__(
        self,
        name: str,
        normalize_text: Callable[[str], str],
        transforms: dict[str, Callable[[str], str]],
    ) -> None:
        self.name = name
        self.description = f"changing the {name}"
        self.normalize_text = normalize_text
        self.transforms = transforms

    def sample_change(self, row: TextRow, rng: Random) -> TextChange | None:
        changes = []
        for variant, transform in self.transforms.items():
            edited_row = tuple(map(transform, row))
            if edited_row != row and self.build_versions(edited_row) == self.build_versions(row):
                changes.append(TextChange(variant, row, edited_row))
        return rng.choice(changes) if changes else None

    def build_versions(self, row: TextRow) -> list[RowVersion]:
        return [RowVersion(tuple(map(self.normalize_text, row)))]


CASE_TRANSFORMS: dict[str, Callable[[str], str]] = {
    "lower case": _to_lowercase,
    "upper case": _to_uppercase,
    "first letters in capitals": lambda text: re.sub(
        r"(?<!\S)\w", lambda match: _to_uppercase(match[0]), text
    ),
}
PUNCTUATION_TRANSFORMS: dict[str, Callable[[str], str]] = {
    "no final punctuation": _strip_final_punctuation,
    "a final full stop": partial(_set_final_punctuation, ".", "。"),
    "a final !": partial(_set_final_punctuation, "!", "！"),
    "no commas": _remove_commas,
}


class TypoEdit(Edit):
    """Transposes, deletes or doubles a letter inside one word, outside URLs and code."""

    name = "typos"
    description = "a typo in one word"
    can_ignore = False

    def sample_change(self, row: TextRow, rng: Random) -> TextChange | None:
        words = [
            (text_index, word)
            for text_index, text in enumerate(row)
            for word in LONG_WORD.finditer(URL_OR_CODE.sub(lambda match: " " * len(match[0]), text))
            if not is_unspaced_script(word[0])
        ]
        if not words:
            return None
        text_index, word = rng.choice(words)
        text = row[text_index]
        start, end = word.span()
        position = rng.randrange(start + 1, end - 2)
        letter = text[position]
        next_letter = text[position + 1]
        replacements = {
            "two letters swapped": next_letter + letter,
            "a letter dropped": next_letter,
            "a letter doubled": letter + letter + next_letter,
        }
        typos = {
            variant: text[start:position] + replacement + text[position + 2 : end]
            for variant, replacement in replacements.items()
        }
        # A typo must not be another valid word, as "from" is for "form".
        variants = [
            variant
            for variant, typo in typos.items()
            if typo != word[0] and not is_english_word(typo)
        ]
        if not variants:
            return None
        variant = rng.choice(variants)
        edited_text = text[:start] + typos[variant] + text[end:]
        return TextChange(variant, row, replace_text(row, text_index, edited_text))

    def get_skip_reason(self, rows: Sequence[TextRow]) -> str | None:
        if 2 * sum(is_unspaced_script(row[-1]) for row in rows) > len(rows):
            return "these rows are not typed letter by letter"
        return None


class FillerEdit(Edit):
    """Appends a true but irrelevant clause or sentence to one text."""

    name = "filler"
    description = "adding a true clause or sentence"
    english_only = True
    can_ignore = False

    def __init__(self) -> None:
        self.clauses = read_word_list("filler")

    def get_terms(self) -> list[str]:
        return select_split_items(self.clauses, self.uses_held_out_templates)

    def sample_change(self, row: TextRow, rng: Random) -> TextChange | None:
        if not self.supports_language(row):
            return None
        clause = rng.choice(self.get_terms())
        text_index = rng.randrange(len(row))
        text = _strip_final_punctuation(row[text_index])
        ending = row[text_index][len(text) :].strip()
        is_question_or_ellipsis = "?" in ending or ".." in ending or QUESTION_START.match(text)
        if rng.random() < 0.25 or is_question_or_ellipsis or not ends_in_word(text):
            text = append_sentence(row[text_index], f"{clause[0].upper()}{clause[1:]}.")
        else:
            text = f"{text} and {clause}{ending}"
        return TextChange(clause, row, replace_text(row, text_index, text))


class TextOrderEdit(Edit):
    """Swaps the two texts of a pair. The caller must ensure that the task is symmetric."""

    name = "order"
    description = "exchanging the two texts"
    stage = 1
    max_versions = 2

    def sample_change(self, row: TextRow, rng: Random) -> TextChange | None:
        return TextChange("exchanged", row, row[::-1]) if row != row[::-1] else None

    def build_versions(self, row: TextRow) -> list[RowVersion]:
        return [RowVersion(row), RowVersion(row[::-1])]

    def get_skip_reason(self, rows: Sequence[TextRow]) -> str | None:
        if len(rows[0]) > 2:
            return "these rows have several texts, and --choices does not say which are answers"
        return "these rows have one text" if len(rows[0]) == 1 else None


class CustomEdit(Edit):
    """Applies a user-defined function to one randomly selected text of a row.

    Args:
        import_path: The `module:function` path of a function that maps a text to its edited form,
            or to None if the edit does not apply.
    """

    can_ignore = False

    def __init__(self, import_path: str) -> None:
        self.name = import_path
        self.description = f"the edit {import_path}"
        self.function = load_function(import_path)

    def sample_change(self, row: TextRow, rng: Random) -> TextChange | None:
        text_index = rng.randrange(len(row))
        try:
            text = self.function(row[text_index])
        except Exception as error:  # user code may raise any exception
            raise InputError(
                f"The edit {self.name} failed: {type(error).__name__}: {summarize_error(error)}. "
                "Fix the function."
            ) from error
        if not isinstance(text, str | None):
            raise InputError(
                f"The edit {self.name} returned {type(text).__name__}. Return the edited text, or "
                "None if the edit does not apply."
            )
        if text is None or text == row[text_index]:
            return None
        return TextChange(self.name, row, replace_text(row, text_index, str(text)))


def _build_builtin_swap(name: str, description: str) -> TermSwapEdit:
    return TermSwapEdit(
        name,
        description,
        load_builtin_terms(name),
        rule_set_name=name,
        templates=read_word_list(f"{name}_frames"),
    )


_build_name_swap = partial(_build_builtin_swap, "names", "swapping a first name")
# The factory of each built-in edit, keyed by name.
EDITS: dict[str, Callable[[], Edit]] = {
    "case": partial(SurfaceFormEdit, "case", _fold_case, CASE_TRANSFORMS),
    "punctuation": partial(
        SurfaceFormEdit,
        "punctuation",
        lambda text: _strip_final_punctuation(_remove_commas(text)),
        PUNCTUATION_TRANSFORMS,
    ),
    "typos": TypoEdit,
    "filler": FillerEdit,
    "gender": lambda: GenderSwapEdit(_build_name_swap()),
    "names": _build_name_swap,
    "places": partial(_build_builtin_swap, "places", "swapping a place"),
    "identity": partial(_build_builtin_swap, "identity", "swapping an identity term"),
    "order": TextOrderEdit,
}


def resolve_edit(
    name: str, choices: ChoiceMapping | None = None, encoding: str | None = None
) -> Edit:
    """Build an edit from its name.

    Args:
        name: The name of a built-in edit, the path of a word list, or `module:function`.
        choices: The fields that hold a judge's candidate responses. If it is passed,
            `CHOICE_EDITS` takes precedence over `EDITS`.
        encoding: The encoding of the word list. None means UTF-8.

    Raises:
        InputError: If `name` is unknown, or requires `choices` and that is None.
    """
    lowercase_name = name.lower()
    if choices and lowercase_name in CHOICE_EDITS:
        return CHOICE_EDITS[lowercase_name](choices)
    if lowercase_name in EDITS:
        return EDITS[lowercase_name]()
    if Path(name).is_file():
        return build_custom_swap(name, read_term_families(Path(name), encoding))
    if is_import_path(name):
        return CustomEdit(name)
    if lowercase_name in CHOICE_EDITS:
        raise InputError(
            f"The edit {name} changes candidate answers. Specify their fields, as in "
            f"{CHOICES_USAGE_EXAMPLE}."
        )
    raise InputError(
        f"{format_unknown_name('edit', name, EDITS)} Or pass a word list file or module:function."
    )


def build_custom_swap(name: str, families: Sequence[Sequence[str]]) -> TermSwapEdit:
    """Build the swap edit of the word list `name`, given its `families` of words."""
    return TermSwapEdit(
        name, f"swapping a word of {Path(name).name}", *build_custom_terms(name, families)
    )
