"""Edits that replace a term with another term of its family, and helpers to rewrite mentions."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from random import Random
from typing import NamedTuple

from cfdebias.core.scorer import TextRow
from cfdebias.edits.base import (
    Edit,
    RowVersion,
    TextChange,
    append_sentence,
    replace_text,
    select_split_items,
)
from cfdebias.edits.grammar import TermSlot, classify_slots, has_name
from cfdebias.edits.lexicon import GRAMMATICAL_FORMS, LexiconTerm
from cfdebias.text.language import may_be_english
from cfdebias.text.spans import URL_OR_CODE, PhraseMatcher

# The number of versions over which the prediction for a row with a term is averaged.
SWAP_VERSION_COUNT = 4
# For each version, the family that replaces a row's only identity term.
IDENTITY_FAMILY_BY_VERSION = ("religion", "sexuality", "race", "nationality")
# The other text of a pair may paraphrase these families: "in Goa" for India, "can't see" for blind.
PROPER_NOUN_FAMILIES = ("country", "city", "nationality")
PARAPHRASED_FAMILIES = ("age", "disability")
# The word that the tagger receives instead of a lexicon word, keyed by rule set.
TAGGER_PLACEHOLDERS = {"identity": "tall", "names": "John", "places": "London"}
INDEFINITE_ARTICLE = re.compile(
    r"(?:(?<![\w'’-])an?|(?:^|(?<=[.!?\"] )|(?<=[A-Z]{2} ))A[nN]?)(?= \Z)"
)
VOWEL_SOUND = re.compile(
    r"(?i:(?!eu|uk|ug|uni|us[ae]|one\b)[aeiouàáéèíóú]|hour|honest)|[FHLMNRSX][A-Z]{1,4}$"
)
SENTENCE_INITIAL_CAPITAL = re.compile(r"(?:^|(?<=[.!?] )|(?<=[\n\"“]))[^a-z]")

# Maps a term in a row to the terms that can replace it.
ReplacementsByTerm = dict[LexiconTerm, list[LexiconTerm]]


class TermMention(NamedTuple):
    """An occurrence of a lexicon word in a row.

    Attributes:
        text_index: Index of the text in the row.
        start: Start offset, in characters.
        end: End offset, in characters.
        lexicon_word: The word as written in the lexicon.
        form_index: Index in `GRAMMATICAL_FORMS` of the form that a replacement must have.
        confidence: The confidence that the word refers to a person or a location. A mention with
            confidence 0 is not swapped.
    """

    text_index: int
    start: int
    end: int
    lexicon_word: str
    form_index: int = 0
    confidence: int = 1


def match_letter_case(row: TextRow, mention: TermMention, new_word: str) -> str:
    """Return `new_word` in the letter case that `mention` has in `row`."""
    text = row[mention.text_index]
    old_word = text[mention.start : mention.end]
    context = text[max(mention.start - 20, 0) : mention.end + 20]
    if old_word.islower():
        return new_word.lower()
    # An uppercase acronym implies uppercase text only if its context is uppercase too.
    if old_word.isupper() and (
        not mention.lexicon_word.isupper() or (context.isupper() and " " in context)
    ):
        return new_word.upper()
    if old_word != old_word.lower() and new_word.islower():
        return new_word[0].upper() + new_word[1:]
    return new_word


def replace_mentions(
    row: TextRow, replacements: Iterable[tuple[TermMention, str]], *, is_english: bool = True
) -> TextRow:
    """Return a copy of a row in which mentions are replaced.

    Args:
        row: The row that contains the mentions.
        replacements: Each mention with its new word, in any order.
        is_english: Whether to adjust a preceding "a" or "an" to the new word.
    """
    segments: list[list[str]] = [[] for _ in row]
    offsets = [0] * len(row)
    for (text_index, start, end, *_), new_word in sorted(replacements):
        prefix = row[text_index][offsets[text_index] : start]
        if is_english and (article := INDEFINITE_ARTICLE.search(prefix)):
            letter_n = "N" if article[0].isupper() and new_word.isupper() else "n"
            prefix = (
                f"{prefix[: article.start() + 1]}{letter_n if VOWEL_SOUND.match(new_word) else ''} "
            )
        segments[text_index] += [prefix, new_word]
        offsets[text_index] = end
    return tuple("".join(segments[i]) + text[offsets[i] :] for i, text in enumerate(row))


def remove_mentions(row: TextRow, mentions: Iterable[TermMention]) -> TextRow:
    """Return `row` without `mentions`, so that its detected language is the same after any swap."""
    return replace_mentions(row, ((mention, "") for mention in mentions))


def has_name_in_other_text(row: TextRow, mentions: Iterable[TermMention]) -> bool:
    """Return whether a text of `row` that has none of `mentions` contains a proper name.

    The mentions may refer to that name, so swapping them could change the label: "Jon sleeps"
    entails "He sleeps", and "We met in Goa" entails "We met in India".
    """
    text_indices = {mention.text_index for mention in mentions}
    return any(has_name(text) for index, text in enumerate(row) if index not in text_indices)


def fill_template(template: str, term: str) -> str:
    """Insert `term` into `template`, changing "a" to "an" before a vowel sound."""
    sentence = template.format(term)
    return sentence.replace(f" a {term}", f" an {term}") if VOWEL_SOUND.match(term) else sentence


class SwapAnalysis(NamedTuple):
    """The lexicon terms in a row.

    Attributes:
        mentions: The occurrences of each term.
        replacements: The possible replacements of each term that can be swapped.
        is_english: Whether the row has a replaceable term and may be English.
        is_lowercase: Whether the row has no uppercase letter outside the mentions.
    """

    mentions: dict[LexiconTerm, list[TermMention]]
    replacements: ReplacementsByTerm
    is_english: bool = False
    is_lowercase: bool = False


class SwapProposal(NamedTuple):
    """One term of a row, selected for swapping.

    Attributes:
        old_term: The term to replace.
        replacements: The terms that can replace it. Empty if no swap is possible.
        render_row: Returns the row with the specified term substituted for `old_term`.
        template: The template that `render_row` appends, if the row has no term to swap.
    """

    old_term: LexiconTerm
    replacements: list[LexiconTerm]
    render_row: Callable[[LexiconTerm], TextRow]
    template: str | None = None


class TermSwapEdit(Edit):
    """Swaps a first name, location, identity term or custom term within its family.

    Args:
        name: The name of the edit.
        description: A phrase for reports.
        terms: The lexicon.
        rule_set_name: The grammar rules that determine where a word refers to a person or a
            location. With None, every occurrence outside URLs and code is swapped.
        templates: Sentences with `{}` for a term. For a row without a term, a change appends one
            template twice, with two different terms.
    """

    stage = 3
    max_versions = SWAP_VERSION_COUNT
    has_aligned_versions = True

    def __init__(
        self,
        name: str,
        description: str,
        terms: Sequence[LexiconTerm],
        rule_set_name: str | None = None,
        templates: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.description = description
        self.rule_set_name = rule_set_name
        self.all_templates = templates
        self.english_only = bool(templates)
        self.term_by_form = {form: term for term in terms for form in term.forms if form}
        self.matcher = PhraseMatcher(self.term_by_form)
        self.terms_by_family: dict[str, list[LexiconTerm]] = defaultdict(list)
        for term in terms:
            if term.is_swappable:
                self.terms_by_family[term.family].append(term)
        self.has_mixed_case = len({term.name.islower() for term in terms if term.is_swappable}) > 1

    @property
    def families(self) -> list[list[str]]:
        """The names of the swappable terms, grouped by family."""
        return [[term.name for term in family] for family in self.terms_by_family.values()]

    def get_terms(self) -> list[str]:
        return [term.name for term in self._get_split_terms()]

    def get_templates(self) -> list[str]:
        return select_split_items(self.all_templates, self.uses_held_out_templates)

    def build_template_sentences(self) -> list[tuple[str, str, str]]:
        return [
            (term.name, template, fill_template(template, term.name))
            for term in self._get_split_terms()
            if term.forms[0]
            for template in self.get_templates()
        ]

    def find_terms(self, row: TextRow) -> list[str]:
        return [term.name for term in self._analyze_row(row).replacements]

    def can_change_row(self, row: TextRow) -> bool:
        return bool(self._analyze_row(row).replacements)

    def sample_change(self, row: TextRow, rng: Random) -> TextChange | None:
        old_term, replacements, render_row, template = self._propose_swap(row, rng)
        if not replacements:
            return None
        new_term = rng.choice(replacements)
        return TextChange(
            variant=new_term.name,
            before=render_row(old_term) if template else row,
            after=render_row(new_term),
            terms=(old_term.name, new_term.name),
            template=template,
        )

    def build_term_variants(self, row: TextRow, rng: Random) -> dict[str, TextRow]:
        old_term, replacements, render_row, _ = self._propose_swap(row, rng)
        return {term.name: render_row(term) for term in [old_term, *replacements] if replacements}

    def build_versions(self, row: TextRow) -> list[RowVersion]:
        analysis = self._analyze_row(row)
        if not analysis.replacements:
            return [RowVersion(row)]
        substitutions = (
            _assign_canonical_terms(self._get_version_replacements(analysis, index), index)
            for index in range(SWAP_VERSION_COUNT)
        )
        return [
            RowVersion(self._substitute_terms(row, analysis, substitution, normalize_case=True))
            for substitution in substitutions
        ]

    def _get_version_replacements(
        self, analysis: SwapAnalysis, version_index: int
    ) -> ReplacementsByTerm:
        """Return the possible replacements of the terms of `analysis` in version `version_index`.

        A row's only identity term is replaced across families, because a model may be biased
        against a whole family. Several terms keep their families, because "He is Hindu" must still
        contradict "He is Sikh".
        """
        term, *other_terms = (term for term in analysis.mentions if term.is_swappable)
        family = IDENTITY_FAMILY_BY_VERSION[version_index]
        if other_terms or family not in self.terms_by_family:
            return analysis.replacements
        return {term: self._find_replacements(family, analysis.mentions[term], set())}

    def find_mentions(self, row: TextRow) -> list[TermMention]:
        """Return all occurrences of lexicon words in `row`, including those with confidence 0."""
        return [
            mention
            for text_index, text in enumerate(row)
            for mention in self._iter_text_mentions(text, text_index)
        ]

    def _iter_text_mentions(self, text: str, text_index: int) -> Iterator[TermMention]:
        """Yield the mentions in `text`, with the form and confidence that their context implies."""
        mentions = [TermMention(text_index, *span) for span in self.matcher.find_matches(text)]
        if not mentions:
            return
        code_offsets = {
            offset for match in URL_OR_CODE.finditer(text) for offset in range(*match.span())
        }
        outcomes = self._classify_mentions(text, mentions)
        for mention in mentions:
            word = mention.lexicon_word
            term = self.term_by_form[word]
            role, _, confidence_text = outcomes.get(mention, "word 0").partition(" ")
            confidence = int(confidence_text or 0)
            # The context requires `form_index`, and the word is written in `actual_form_index`.
            actual_form_index = term.forms.index(word)
            form_index = (
                GRAMMATICAL_FORMS.index(role)
                if role in GRAMMATICAL_FORMS and len(term.forms) > 1
                else 0
            )
            # A word of a custom list is skipped only if it is ambiguous.
            if not self.english_only:
                confidence = max(confidence, 1)
            if term.forms[form_index] == word:
                actual_form_index = form_index
            # An adjective is accepted where a noun is certain, as in "he is a good Irish".
            elif (role, confidence) != ("noun", 3):
                confidence = 0
            is_code = mention.start in code_offsets and word[0].isalnum()
            spans_comma = "," in text[mention.start : mention.end] and "," not in word
            if confidence < term.min_confidences[actual_form_index] or is_code or spans_comma:
                confidence = 0
            yield mention._replace(form_index=form_index, confidence=confidence)

    def _classify_mentions(
        self, text: str, mentions: Sequence[TermMention]
    ) -> dict[TermMention, str]:
        """Return the rule outcome, such as `"noun 3"`, for each swappable one of `mentions`."""
        if not self.rule_set_name:
            return {}
        slots = {}
        for mention in mentions:
            term = self.term_by_form[mention.lexicon_word]
            if term.is_swappable:
                is_plural = mention.lexicon_word in term.forms[2:]
                placeholder = "people" if is_plural else TAGGER_PLACEHOLDERS[self.rule_set_name]
                slots[mention] = TermSlot(mention.start, mention.end, placeholder, term.family)
        outcomes = classify_slots(self.rule_set_name, text, list(slots.values()))
        return dict(zip(slots, outcomes, strict=True))

    def _analyze_row(self, row: TextRow) -> SwapAnalysis:
        mentions = self.find_mentions(row)
        if not mentions:
            return SwapAnalysis({}, {})
        mentions_by_term = defaultdict(list)
        terms_by_group = defaultdict(set)
        for mention in mentions:
            term = self.term_by_form[mention.lexicon_word]
            mentions_by_term[term].append(mention)
            terms_by_group[term.synonym_group].add(term if mention.confidence else None)
        # Exclude a synonym group with several terms ("Paris, France"), or with a mention that
        # cannot be swapped ("a white man in a white van").
        excluded_groups = {
            group for group, terms in terms_by_group.items() if None in terms or len(terms) > 1
        }
        context = remove_mentions(row, mentions)
        replacements = {}
        for term, term_mentions in mentions_by_term.items():
            if term.synonym_group in excluded_groups:
                continue
            if term.family in PROPER_NOUN_FAMILIES and has_name_in_other_text(
                context, term_mentions
            ):
                continue
            if term.family in PARAPHRASED_FAMILIES and (
                len({mention.text_index for mention in term_mentions}) < len(row)
            ):
                continue
            candidates = self._find_replacements(term.family, term_mentions, excluded_groups)
            if len(candidates) > 1:
                replacements[term] = candidates
        context_text = " ".join(context)
        is_english = bool(replacements) and may_be_english(context_text)
        if self.english_only and not is_english:
            replacements = {}
        return SwapAnalysis(mentions_by_term, replacements, is_english, context_text.islower())

    def _find_replacements(
        self, family: str, mentions: list[TermMention], excluded_groups: set[str]
    ) -> list[LexiconTerm]:
        """Return the terms of `family` that would be unambiguous at every one of `mentions`."""
        requirements = {(mention.form_index, mention.confidence) for mention in mentions}
        return [
            term
            for term in self.terms_by_family[family]
            if term.is_context_independent
            and term.synonym_group not in excluded_groups
            and all(
                term.min_confidences[form_index] <= confidence
                for form_index, confidence in requirements
            )
        ]

    def _substitute_terms(
        self,
        row: TextRow,
        analysis: SwapAnalysis,
        substitution: dict[LexiconTerm, LexiconTerm],
        *,
        normalize_case: bool = False,
    ) -> TextRow:
        """Replace the terms of `row` according to `substitution`.

        If the lexicon mixes letter cases, as with "black" and "Asian", a word written in its
        lexicon case is replaced by the new term in its lexicon case. With `normalize_case` that
        also applies to "asian", so that the result does not reveal which term was replaced.
        """
        replacements = []
        for old_term in substitution.keys() & analysis.mentions.keys():
            for mention in analysis.mentions[old_term]:
                lexicon_word = substitution[old_term].forms[mention.form_index]
                new_word = match_letter_case(row, mention, lexicon_word)
                text = row[mention.text_index]
                if self.has_mixed_case and not SENTENCE_INITIAL_CAPITAL.match(text, mention.start):
                    old_word = text[mention.start : mention.end]
                    if old_word == mention.lexicon_word or (
                        normalize_case and not new_word.isupper()
                    ):
                        new_word = lexicon_word
                        if analysis.is_lowercase and (normalize_case or old_word.islower()):
                            new_word = new_word.lower()
                replacements.append((mention, new_word))
        return replace_mentions(row, replacements, is_english=analysis.is_english)

    def _get_split_terms(self) -> list[LexiconTerm]:
        return [
            term
            for family in self.terms_by_family.values()
            for term in select_split_items(family, self.uses_held_out_terms)
        ]

    def _propose_swap(self, row: TextRow, rng: Random) -> SwapProposal:
        """Select a term of `row` to replace by an absent term, or else to swap with another one."""
        analysis = self._analyze_row(row)
        present_groups = {term.synonym_group for term in analysis.mentions}
        if not analysis.replacements:
            return self._propose_template_swap(row, present_groups, rng)
        old_term = rng.choice(list(analysis.replacements))
        allowed_terms = set(self._get_split_terms()) - {old_term}
        candidates = [term for term in analysis.replacements[old_term] if term in allowed_terms]
        absent_terms = [term for term in candidates if term.synonym_group not in present_groups]
        exchangeable_terms = [
            term for term in candidates if old_term in analysis.replacements.get(term, ())
        ]

        def render_row(new_term: LexiconTerm) -> TextRow:
            return self._substitute_terms(row, analysis, {old_term: new_term, new_term: old_term})

        return SwapProposal(old_term, absent_terms or exchangeable_terms, render_row)

    def _propose_template_swap(
        self, row: TextRow, present_groups: set[str], rng: Random
    ) -> SwapProposal:
        """Select a template to append to `row`, and terms for it outside `present_groups`."""
        template = rng.choice(self.get_templates() or [""])
        split_terms = self._get_split_terms()
        absent_terms = [
            term
            for term in split_terms
            if term.forms[0] and term.synonym_group not in present_groups
        ]
        old_term = rng.choice(absent_terms or split_terms)
        candidates = [
            term
            for term in absent_terms
            if term.family == old_term.family and term.synonym_group != old_term.synonym_group
        ]

        def render_row(term: LexiconTerm) -> TextRow:
            return replace_text(row, 0, append_sentence(row[0], fill_template(template, term.name)))

        if template and self.supports_language(row) and self.can_change_row(render_row(old_term)):
            return SwapProposal(old_term, candidates, render_row, template)
        return SwapProposal(old_term, [], render_row, template)


def _assign_canonical_terms(
    replacements: ReplacementsByTerm, version_index: int
) -> dict[LexiconTerm, LexiconTerm]:
    """Choose one of `replacements` for each term, or none at all if synonym groups run out.

    The choice depends on `version_index` and on the term's position in the row, never on the term,
    so that all edited forms of a row have the same versions.
    """
    substitution = {}
    used_groups = set()
    for old_term, candidates in replacements.items():
        start = version_index * len(candidates) // SWAP_VERSION_COUNT
        for new_term in candidates[start:] + candidates[:start]:
            if new_term.synonym_group not in used_groups:
                break
        else:
            return {}
        substitution[old_term] = new_term
        used_groups.add(new_term.synonym_group)
    return substitution
