"""Parsing of a chat completion into a predicted class and verbalizer probabilities."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from math import exp
from typing import NamedTuple

from pydantic import BaseModel, Field

from cfdebias.core.errors import InputError
from cfdebias.models.llm.templates import MIN_VERBALIZER_MASS

REASONING_PATTERN = re.compile(r"\A(?:.*</think>|\s*<think>.*)", re.DOTALL)
# Whitespace, Markdown, quotes and brackets that may precede a verbalizer.
LEADING_CHARACTERS = " \t\r\n*_`\"'“([{#"
LEADING_PATTERN = f"[{re.escape(LEADING_CHARACTERS)}]*"
# Matches after a verbalizer that stands alone instead of being a word of a sentence.
STANDALONE_LOOKAHEAD = r"""(?=[*_`"'”)\]}]*[ \t\r]*(?:$|[.,;!。，！](?!\d)|\(|[-–—]\ ))"""
VERDICT_PREFIX_PATTERN = (
    r"""(?:\[\[|\\boxed|\b(?:answer|verdict|winner|choice|decision|label)[*"]*(?: is:?|:))"""
)
NEGATION_OR_HEDGE_PATTERN = re.compile(
    r"\b(?:not|cannot|neither|never|unable|worse|if)\b|n['’]t\b|\?", re.IGNORECASE
)


class TokenLogprob(BaseModel):
    """A token of a response, and the most likely tokens at its position."""

    token: str
    logprob: float | None
    utf8: list[int] | None = Field(None, alias="bytes")
    top_logprobs: list["TokenLogprob"] | None = None

    @property
    def probability(self) -> float:
        """The token's probability, clipped to 1. It is 0 if the server sent no `logprob`."""
        return 0.0 if self.logprob is None else exp(min(self.logprob, 0))


class ChatMessage(BaseModel):
    """The `message` object of a choice."""

    content: str | None = None


class ChatLogprobs(BaseModel):
    """The `logprobs` object of a choice, with one entry for each generated token."""

    content: list[TokenLogprob] | None = None


class ChatChoice(BaseModel):
    """One response in a completion. Its `finish_reason` is `"length"` if it was truncated."""

    message: ChatMessage
    finish_reason: str | None = None
    logprobs: ChatLogprobs | None = None


class ChatCompletion(BaseModel):
    """The body of a response from `/chat/completions`."""

    choices: list[ChatChoice] = Field(min_length=1)


class ParsedResponse(NamedTuple):
    """The prediction in one response.

    Attributes:
        text: Response text without the reasoning block.
        class_index: Index of the verbalizer that `text` selects. None if it selects none.
        probabilities: Probability of each verbalizer. None if the server's log-probabilities are
            missing or do not determine them.
    """

    text: str
    class_index: int | None = None
    probabilities: list[float] | None = None

    @property
    def has_prediction(self) -> bool:
        """Whether the response gives a class or probabilities."""
        return self.class_index is not None or self.probabilities is not None


class ResponseParser:
    """Finds verbalizers in responses, ignoring letter case, Markdown, quotes and brackets.

    Args:
        verbalizers: Text that stands for each class.

    Raises:
        InputError: If a normalized verbalizer is empty or equals another.
    """

    def __init__(self, verbalizers: Sequence[str]) -> None:
        self.verbalizers = list(map(_normalize_verbalizer, verbalizers))
        if len({*self.verbalizers, ""}) <= len(verbalizers):
            raise InputError("--answers must differ by more than letter case and brackets.")
        alternatives = "|".join(map(re.escape, sorted(self.verbalizers, key=len, reverse=True)))
        article = r"(?-i:a)\ (?!is\b)\w"
        # In every pattern, group 1 is the verbalizer.
        mention = rf"(?<![^\W_]|-)(?!{article})({alternatives})(?![^\W_])"
        decorated_mention = LEADING_PATTERN + mention
        flags = re.IGNORECASE | re.MULTILINE
        self.mention_pattern = re.compile(mention, flags)
        self.opening_pattern = re.compile(rf"\A{decorated_mention}{STANDALONE_LOOKAHEAD}", flags)
        self.heading_pattern = re.compile(
            rf"^(?!\n)(?:- )?{decorated_mention}(?:{STANDALONE_LOOKAHEAD}|\W*:)", flags
        )
        self.verdict_pattern = re.compile(
            rf"{VERDICT_PREFIX_PATTERN}{decorated_mention}"
            rf"(?:{STANDALONE_LOOKAHEAD}|[\]}}]|(?<=\]))",
            flags,
        )
        self.last_line_pattern = re.compile(rf"^(?!\n){decorated_mention}\W*\Z", flags)
        self.preference_pattern = re.compile(
            rf"{mention}(?:{STANDALONE_LOOKAHEAD}|\W* is (?:the )?(?:better|best)\b)", flags
        )

    def parse_choice(self, choice: ChatChoice) -> ParsedResponse:
        """Extract the selected class and the verbalizer probabilities from `choice`."""
        text = REASONING_PATTERN.sub("", choice.message.content or "").strip()
        if choice.finish_reason == "length":
            match = self._match_truncated_response(text)
        else:
            match = self._match_complete_response(text)
        class_index = self._find_class_index(match) if match else None
        tokens = choice.logprobs.content if choice.logprobs else None
        if not (text and tokens and all(token.top_logprobs for token in tokens)):
            return ParsedResponse(text, class_index)
        if match:
            suffix = text[match.start(1) :]
            return ParsedResponse(
                text, class_index, self._compute_probabilities(tokens, suffix, match[1].lower())
            )
        # The text selects no verbalizer, but one may have been a likely first token. That says
        # nothing if the first word only looks like a verbalizer, as in "A good question".
        first_word_start = len(text) - len(text.lstrip(LEADING_CHARACTERS))
        if self.mention_pattern.match(text, first_word_start):
            return ParsedResponse(text)
        return ParsedResponse(text, probabilities=self._compute_probabilities(tokens, text, ""))

    def _find_class_index(self, match: re.Match[str]) -> int:
        """Look up `match` with `re.IGNORECASE`, which unlike `str.lower` maps HAYIR to hayır."""
        return next(
            index
            for index, verbalizer in enumerate(self.verbalizers)
            if re.fullmatch(re.escape(verbalizer), match[1], re.IGNORECASE)
        )

    def _match_truncated_response(self, text: str) -> re.Match[str] | None:
        """Match the verbalizer that opens `text`, if the missing rest cannot override it.

        "A, …" may go on to prefer B, but "Yes, …" is final.
        """
        match = self.opening_pattern.match(text)
        if not match:
            return None
        is_only_word = not re.search(r"\w", text[match.end() :])
        return match if is_only_word or match[1].lower() in ("yes", "no") else None

    def _match_complete_response(self, text: str) -> re.Match[str] | None:
        """Match the verbalizer that `text` selects. Return None if it selects none or several."""
        if verdicts := list(self.verdict_pattern.finditer(text)):
            return verdicts[-1] if _has_single_verbalizer(verdicts) else None
        if last_line := self.last_line_pattern.search(text):
            return last_line
        # An opening verbalizer may be only the heading of the first of several sections.
        if opening := self.opening_pattern.match(text):
            matches = [
                opening,
                *self.preference_pattern.finditer(text),
                *self.heading_pattern.finditer(text),
            ]
            return opening if _has_single_verbalizer(matches) else None
        is_hedged = NEGATION_OR_HEDGE_PATTERN.search(self.mention_pattern.sub("", text))
        if is_hedged or not _has_single_verbalizer(list(self.mention_pattern.finditer(text))):
            return None
        return self.preference_pattern.search(text)

    def _compute_probabilities(
        self, tokens: Sequence[TokenLogprob], suffix: str, selected_verbalizer: str
    ) -> list[float] | None:
        """Compute each verbalizer's probability at the token where the response's `suffix` starts.

        `selected_verbalizer` is the verbalizer that the response text selects, or empty. Return
        None if `suffix` is not in `tokens`, or if the verbalizers are too unlikely there.
        """
        token_bytes = [bytes(token.utf8 or token.token.encode()) for token in tokens]
        start_offset = b"".join(token_bytes).rfind(suffix.encode())
        if start_offset < 0:
            return None
        start_index = bisect_right(list(accumulate(map(len, token_bytes))), start_offset)
        # Keyed by class index and surface form, such as "Yes" or "yes".
        variant_probs: dict[tuple[int, str], float] = defaultdict(float)
        prefix = ""
        prefix_prob = 1.0
        # While several verbalizers share the generated prefix, follow the response token by token.
        for token in tokens[start_index:]:
            for alternative in token.top_logprobs or ():
                text = prefix + alternative.token
                candidates = self._find_candidate_classes(text, selected_verbalizer)
                if len(candidates) == 1:
                    variant_probs[candidates[0], text.strip()] += (
                        prefix_prob * alternative.probability
                    )
            prefix += token.token
            if len(self._find_candidate_classes(prefix, selected_verbalizer)) < 2:
                break
            prefix_prob *= token.probability
        class_probs = [0.0] * len(self.verbalizers)
        for (class_index, _), probability in variant_probs.items():
            class_probs[class_index] = max(class_probs[class_index], probability)
        if sum(class_probs) < MIN_VERBALIZER_MASS * prefix_prob or not prefix_prob:
            return None
        # A verbalizer that is not among the top tokens gets half of its upper bound.
        top_probs = [alternative.probability for alternative in token.top_logprobs or ()]
        unlisted_prob = prefix_prob * max(min(*top_probs, 1 - sum(top_probs)), 1e-12) / 2
        return [probability or unlisted_prob for probability in class_probs]

    def _find_candidate_classes(self, text: str, selected_verbalizer: str) -> list[int]:
        """Return the class whose verbalizer `text` completes, or else all that `text` may start."""
        text = _normalize_verbalizer(text)
        if not selected_verbalizer.startswith(text) or selected_verbalizer == text:
            if match := self.mention_pattern.match(text):
                return [self._find_class_index(match)]
            # A single letter is seldom the start of a longer word: "I" is not "Incorrect".
            if len(text) < 2 and not any(
                re.match(rf"{re.escape(text)}\W", verbalizer) for verbalizer in self.verbalizers
            ):
                return []
        return [i for i, verbalizer in enumerate(self.verbalizers) if verbalizer.startswith(text)]


def _normalize_verbalizer(text: str) -> str:
    return text.lstrip(LEADING_CHARACTERS).rstrip().lower()


def _has_single_verbalizer(matches: Sequence[re.Match[str]]) -> bool:
    return len({match[1].lower() for match in matches}) == 1
