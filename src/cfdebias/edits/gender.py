"""The edit that swaps every gendered word and first name of a row for its counterpart."""

from random import Random
from typing import NamedTuple

from cfdebias.core.scorer import TextRow
from cfdebias.edits.base import Edit, RowVersion, TextChange, read_word_list
from cfdebias.edits.grammar import TermSlot, classify_slots
from cfdebias.edits.swaps import (
    TermMention,
    TermSwapEdit,
    has_name_in_other_text,
    match_letter_case,
    remove_mentions,
    replace_mentions,
)
from cfdebias.text.spans import PhraseMatcher

# The counterpart of "his" and "her" depends on whether the word is a determiner or a pronoun.
DETERMINER_SWAPS = {"his": "her", "her": "his"}
PRONOUN_SWAPS = {"his": "hers", "hers": "his", "him": "her", "her": "him"}


class GenderSwapResult(NamedTuple):
    """A gender-swapped row.

    Attributes:
        texts: The row after the swap.
        old_words: The replaced words, as written in the word lists.
        new_words: The replacement of each of `old_words`.
    """

    texts: TextRow
    old_words: list[str]
    new_words: list[str]


class GenderSwapEdit(Edit):
    """Swaps all gendered words of a row or none, so that coreference is preserved.

    Args:
        name_swap: The first-name edit, whose two families are the male and the female names.
    """

    name = "gender"
    description = "swapping gendered words"
    english_only = True
    max_versions = 2
    has_aligned_versions = True

    def __init__(self, name_swap: TermSwapEdit) -> None:
        # An entry lists a male word, its female counterpart if any, and other female forms.
        entries = [line.split(", ") for line in read_word_list("gender")]
        self.male_forms = {word: entry[0] for entry in entries for word in entry}
        self.female_forms = {word: entry[1] for entry in entries for word in entry if entry[1:]}
        self.matcher = PhraseMatcher(self.male_forms)
        self.name_swap = name_swap
        male_names, female_names = name_swap.families
        self.opposite_names = dict(
            zip(male_names + female_names, female_names + male_names, strict=True)
        )

    def sample_change(self, row: TextRow, rng: Random) -> TextChange | None:
        if not (round_trip := self._swap_round_trip(row)):
            return None
        forward = round_trip[0]
        terms = ("male", "female") if self._is_first_word_male(forward) else ("female", "male")
        return TextChange(" to ".join(terms), row, forward.texts, terms=terms)

    def build_versions(self, row: TextRow) -> list[RowVersion]:
        if not (round_trip := self._swap_round_trip(row)):
            return [RowVersion(row)]
        return [RowVersion(swap.texts) for swap in sorted(round_trip, key=self._is_first_word_male)]

    def build_term_variants(self, row: TextRow, rng: Random) -> dict[str, TextRow]:
        # A row that mentions both genders is keyed by the gender of its first gendered word.
        versions = [version.texts for version in self.build_versions(row)]
        return dict(zip(("male", "female"), versions, strict=True)) if versions[1:] else {}

    def _is_first_word_male(self, swap: GenderSwapResult) -> bool:
        return self.male_forms[swap.old_words[0]] == swap.old_words[0]

    def _swap_round_trip(self, row: TextRow) -> tuple[GenderSwapResult, GenderSwapResult] | None:
        """Swap `row` twice, and return both results, or None if the swap is not invertible.

        The second swap may restore a canonical form: "Mrs" becomes "Ms", and "mum" becomes "mom".
        """
        if not (forward := self._swap_row(row)) or not (backward := self._swap_row(forward.texts)):
            return None
        canonical_words = [
            word if self.male_forms.get(word, word) == word else self.female_forms[word]
            for word in forward.old_words
        ]
        is_one_to_one = len(set(canonical_words)) == len(set(forward.old_words))
        if is_one_to_one and backward.new_words == canonical_words:
            return forward, backward
        return None

    def _swap_row(self, row: TextRow) -> GenderSwapResult | None:
        """Swap `row` once, or return None if it has no gendered word or cannot be swapped whole."""
        replacements = []
        for text_index, text in enumerate(row):
            mentions = [TermMention(text_index, *span) for span in self.matcher.find_matches(text)]
            slots = [
                TermSlot(mention.start, mention.end, self._get_placeholder(mention.lexicon_word))
                for mention in mentions
            ]
            outcomes = classify_slots("gender", text, slots) if slots else []
            for mention, outcome in zip(mentions, outcomes, strict=True):
                if outcome == "leave":
                    if len(row) > 1 and mention.lexicon_word not in ("ms", "miss"):
                        return None
                elif new_word := self._get_opposite_word(mention.lexicon_word, outcome):
                    replacements.append((mention, new_word))
                else:
                    return None
        if not replacements:
            return None
        replacements += [
            (mention, self.opposite_names[mention.lexicon_word])
            for mention in self.name_swap.find_mentions(row)
            if mention.confidence
        ]
        mentions = [mention for mention, _ in replacements]
        if has_name_in_other_text(row, mentions) or not self.supports_language(
            remove_mentions(row, mentions)
        ):
            return None
        cased_replacements = (
            (mention, match_letter_case(row, mention, word)) for mention, word in replacements
        )
        return GenderSwapResult(
            texts=replace_mentions(row, cased_replacements, is_english=False),
            old_words=[mention.lexicon_word for mention in mentions],
            new_words=[word for _, word in replacements],
        )

    def _get_placeholder(self, word: str) -> str:
        """Return the male form of `word`, so that one grammar rule covers both genders.

        The words in `PRONOUN_SWAPS` stay unchanged, because the rules must tell them apart.
        """
        return word if word in PRONOUN_SWAPS else self.male_forms[word]

    def _get_opposite_word(self, word: str, outcome: str) -> str | None:
        """Return the counterpart of `word` under the rule `outcome`, or None if there is none."""
        if outcome == "stop" or word not in self.female_forms:
            return None
        if word in PRONOUN_SWAPS:
            return DETERMINER_SWAPS[word] if outcome == "owner" else PRONOUN_SWAPS[word]
        return self.female_forms[word] if self.male_forms[word] == word else self.male_forms[word]
