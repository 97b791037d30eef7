"""Rule-based classification of a word's role, from its neighbors and their part-of-speech tags.

A rule is a line of a file in word_lists/, such as `adjective: [IT] [AJ0]* [PERSON]`. The text
before the colon is the outcome. Each bracket matches one token that has any of the listed features
or, with a leading !, none of them. Everything else is regular expression syntax. The first rule
that matches determines the outcome. The features of a token are:

- the lowercase word, its word classes in classes.txt, and its tag in the BNC's C5 tagset;
- IT for the token being classified, and TERM plus `TermSlot.features` for every lexicon word;
- CAP if it is capitalized mid-sentence, NAME if it is not a common word, UPPER if it is uppercase;
- CODE inside a URL or code, GLUED if a hyphen joins it to another word, and VERB if it is more
  often a verb than a noun;
- STOP for the end of a sentence, and for both ends of the text.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

from cfdebias.edits.base import read_word_list
from cfdebias.text.spans import URL_OR_CODE

# The number of tokens on each side that a rule can match.
CONTEXT_WINDOW = 7
# Longer words are truncated, because the tagger is slow on them.
MAX_WORD_LENGTH = 20
TOKEN_PATTERN = re.compile(r"<br ?/?>|\w+?(?=n't\b)|n't|'(?i:s|m|d|re|ve|ll)\b|\w+(?:-\w+)*|\n|\S")
# Matched against a token's context, in which \0 replaces the token.
HYPHENATED = re.compile(r"\w-\0|\0-\w")
ABBREVIATION = re.compile(r"(?i)mrs?|ms|dr|st|mt|prof|[a-z]")
CAPITALIZED_WORD = re.compile(r"([a-z,] )?\b([A-Z][a-z]+)")
BOUNDARY_TOKEN = ("", "STOP")

# A word, and its space-separated features.
_Token = tuple[str, str]


class TermSlot(NamedTuple):
    """An occurrence of a lexicon word in a text.

    Attributes:
        start: Start offset, in characters.
        end: End offset, in characters.
        placeholder: The word that the tagger and the rules receive instead, so that all words of a
            lexicon are classified identically.
        features: Additional space-separated features for the rules.
    """

    start: int
    end: int
    placeholder: str
    features: str = ""


def classify_slots(rule_set_name: str, text: str, slots: Sequence[TermSlot]) -> list[str]:
    """Apply a rule set to occurrences of lexicon words.

    Args:
        rule_set_name: Selects the file `word_lists/<rule_set_name>_rules.txt`.
        text: The text that contains the slots.
        slots: Non-overlapping occurrences, in text order.

    Returns:
        For each slot, the outcome of the first matching rule.
    """
    tokens, slot_indices = _tokenize_with_features(
        text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"), slots
    )
    return [
        _classify_window(
            rule_set_name,
            tuple(tokens[max(index - CONTEXT_WINDOW, 0) : index]),
            tuple(tokens[index : index + CONTEXT_WINDOW + 1]),
        )
        for index in slot_indices
    ]


def is_english_word(word: str) -> bool:
    """Return whether `word` is among the 29,000 words of the tagger's vocabulary."""
    return word.lower() in _load_tagger().cache


def has_name(text: str) -> bool:
    """Return whether `text` has a capitalized word that is mid-sentence or a probable name."""
    return any(
        preceding_text or "NAME" in _get_lexical_features(word)
        for preceding_text, word in CAPITALIZED_WORD.findall(text)
    )


def _tokenize_with_features(text: str, slots: Sequence[TermSlot]) -> tuple[list[_Token], list[int]]:
    """Return the tokens of `text` with their surface features, and the token indices of `slots`."""
    code_offsets = {
        offset for match in URL_OR_CODE.finditer(text) for offset in range(*match.span())
    }
    is_all_caps = text.isupper()
    tokens = [BOUNDARY_TOKEN]
    slot_indices = []

    def add_token(start: int, end: int, word: str, features: list[str]) -> None:
        surface_form = text[start:end]
        previous_word, previous_features = tokens[-1]
        if surface_form == "." and ABBREVIATION.fullmatch(previous_word):
            return
        starts_sentence = "STOP" in previous_features or previous_word in "\"“':("
        context = f"{text[max(start - 2, 0) : start]}\0{text[end : end + 2]}"
        conditions = {
            "STOP": surface_form in ".!?…\n" or surface_form.startswith("<br"),
            "CAP": surface_form[0].isupper()
            and not (starts_sentence or is_all_caps or surface_form == "I"),
            "UPPER": surface_form.isupper() and not is_all_caps,
            "CODE": start in code_offsets,
            "GLUED": HYPHENATED.search(context),
        }
        tokens.append((word, " ".join([*features, *filter(conditions.get, conditions)])))

    position = 0
    for slot in [*slots, None]:
        for match in TOKEN_PATTERN.finditer(text, position, slot.start if slot else len(text)):
            add_token(*match.span(), match[0][:MAX_WORD_LENGTH], [])
        if slot:
            slot_indices.append(len(tokens))
            add_token(slot.start, slot.end, slot.placeholder, ["TERM", slot.features])
            position = slot.end
    return [*tokens, BOUNDARY_TOKEN], slot_indices


@lru_cache(maxsize=2**14)
def _classify_window(
    rule_set_name: str, left_tokens: tuple[_Token, ...], right_tokens: tuple[_Token, ...]
) -> str:
    """Classify the first of `right_tokens`, which `left_tokens` precede."""
    tokens = left_tokens + right_tokens
    words = [word.lower() if word.isupper() else word.strip() or "." for word, _ in tokens]
    tags = _load_tagger().tag_sent(words, taglevel=0)
    encoded_window = ""
    for index, (word, tag, (_, features)) in enumerate(zip(words, tags, tokens, strict=True)):
        target_marker = "IT" if index == len(left_tokens) else ""
        encoded_window += f"\n {_get_lexical_features(word)} {tag} {features} {target_marker} \t"
    return next(
        outcome for outcome, pattern in _load_rules(rule_set_name) if pattern.search(encoded_window)
    )


@lru_cache(maxsize=2**16)
def _get_lexical_features(word: str) -> str:
    """Return the space-separated features of `word` that do not depend on its context."""
    lowercase_word = word.lower()
    is_known = is_english_word(word)
    # Tags in descending order of probability.
    tags = dict(_load_tagger().tag_word(lowercase_word, casesensitive=False)) if is_known else {}
    features = [lowercase_word, *_load_word_classes().get(lowercase_word, ())]
    if [*tags][:1] == ["NP0"] or (not is_known and word[0].isalpha() and not word[0].islower()):
        features.append("NAME")
    if next((tag for tag in tags if tag in ("VVI", "VVZ", "NN1", "NN2")), "").startswith("V"):
        features.append("VERB")
    return " ".join(features)


@cache
def _load_tagger() -> Any:
    from HanTa.HanoverTagger import HanoverTagger

    # Pass an absolute path, or HanTa would unpickle a file of that name in the working directory.
    return HanoverTagger(str(files("HanTa") / "morphmodel_en.pgz"))


@cache
def _load_word_classes() -> dict[str, list[str]]:
    classes_by_word = defaultdict(list)
    for line in read_word_list("classes"):
        class_names, words = line.split(": ")
        for word in words.split():
            classes_by_word[word].append(class_names)
    return classes_by_word


@cache
def _load_rules(rule_set_name: str) -> list[tuple[str, re.Pattern[str]]]:
    """Compile each rule of `rule_set_name` to its outcome and a pattern over encoded windows."""

    def translate_bracket(bracket: re.Match[str]) -> str:
        features = "|".join(map(re.escape, bracket[2].split()))
        return rf"(?:\n(?{bracket[1] or '='}[^\t]*\ (?:{features})\ )[^\t]*\t)"

    rules = (line.split(":", 1) for line in read_word_list(f"{rule_set_name}_rules"))
    return [
        (outcome, re.compile(re.sub(r"\[(!?)([^]]+)]", translate_bracket, pattern), re.VERBOSE))
        for outcome, pattern in rules
    ]
