"""Tokenization of a prompt and its verbalizers. This module does not import torch."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from itertools import permutations, takewhile
from typing import Any

import jinja2

from cfdebias.core.errors import InputError, summarize_error, warn_user
from cfdebias.models.llm.templates import SLOT_PATTERN, fill_template
from cfdebias.models.tokenization import (
    TOKENIZER_CHUNK_SIZE,
    Texts,
    TokenizedTexts,
    build_alternation_pattern,
    escape_special_tokens,
)

RESPONSE_PLACEHOLDER = "\U0010fffc"  # marks the content of the assistant message
# Some chat templates insert the current date, which would change the scores at midnight.
STRFTIME_NOW_PATTERN = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
FIXED_TEMPLATE_DATE = datetime(2024, 7, 26)
TEMPLATE_ERRORS = (jinja2.TemplateError, ValueError, TypeError)
SPECIAL_TOKENS_ONLY_PATTERN = re.compile(r"(?:<[^<>]*>|\[[^\[\]]*\]|\s)*")
REASONING_END_PATTERN = re.compile(r"(?:</[\w:]+>|<\w+\|>)\s*\Z")


class PromptEncoder:
    """Tokenizes rows inside a prompt, wrapped in the model's chat template if it has one.

    Special tokens are recognized in the prompt and the chat template. In a row they are plain text.

    Args:
        template: Prompt with a slot for each text, from `compile_template`.
        verbalizers: Text that stands for each class.
        tokenizer: A fast tokenizer.
        context_length: Maximum number of tokens in the model's input.
        is_causal: Whether a verbalizer follows the prompt in the same sequence, as in a decoder.

    Attributes:
        rendered_template: `template` after the chat template is applied.
        verbalizer_ids: Token ids of each verbalizer.
        max_length: Maximum number of tokens in a filled prompt.

    Raises:
        InputError: If the chat template is unusable, the verbalizers have no distinct tokens, or
            the prompt alone fills the context.
    """

    def __init__(
        self,
        template: str,
        verbalizers: Sequence[str],
        tokenizer: Any,
        context_length: int,
        *,
        is_causal: bool,
    ) -> None:
        chat_template = str(tokenizer.chat_template or "")
        self.is_chat = bool(chat_template)
        self.dummy_row = ("a",) * len(set(SLOT_PATTERN.findall(template)))
        if self.is_chat:
            template = _apply_chat_template(template, tokenizer, is_causal=is_causal)
        # The space before a word is part of the word's first token, so it moves to the verbalizer.
        needs_space = template.endswith(" ") if self.is_chat else not template.endswith("\n")
        self.rendered_template = template.rstrip(" ") if is_causal else template
        special_tokens = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special
            or (token.content.startswith(("<", "[")) and token.content in chat_template)
        ]
        self.backend_tokenizer, escapes = escape_special_tokens(tokenizer, special_tokens)
        self.escaped_template = re.sub(
            build_alternation_pattern(escapes),
            lambda match: escapes[match[0]],
            self.rendered_template,
        )
        self.content_slice = slice(None)
        self.max_length = context_length
        if is_causal:
            # A tokenizer may append end tokens to every text, where the verbalizer must go.
            special_mask = self._encode_text(self.escaped_template).special_tokens_mask
            end_token_count = len(list(takewhile(bool, special_mask[::-1])))
            self.content_slice = slice(-end_token_count or None)
            self.verbalizer_ids = [
                self._encode_continuation(f" {text}" if needs_space else text)
                for text in verbalizers
            ]
            self.max_length -= max(map(len, self.verbalizer_ids)) - 1
        else:
            self.verbalizer_ids = [_encode_target(text, tokenizer) for text in verbalizers]
        _validate_verbalizer_tokens(
            list(zip(verbalizers, self.verbalizer_ids, strict=True)), tokenizer
        )
        if len(self._encode_rows([self.dummy_row])[0]) > self.max_length:
            raise InputError(
                f"--prompt alone fills the model's context of {context_length} tokens. Shorten it."
            )

    def tokenize_rows(self, rows: Sequence[Texts]) -> TokenizedTexts:
        """Tokenize the prompt filled with each of `rows`.

        Args:
            rows: The texts of each row. A row that exceeds `max_length` loses the end of its
                longest text. The prompt is never truncated.

        Returns:
            The token ids of the rows, and the number of rows that were truncated.
        """
        chunks = []
        truncated_count = 0
        for start in range(0, len(rows), TOKENIZER_CHUNK_SIZE):
            encoded_rows = self._encode_rows(rows[start : start + TOKENIZER_CHUNK_SIZE])
            for index, ids in enumerate(encoded_rows):
                if len(ids) > self.max_length:
                    encoded_rows[index] = self._encode_truncated_row(rows[start + index])
                    truncated_count += 1
            chunks.append(TokenizedTexts.from_lists(encoded_rows))
        return TokenizedTexts.from_chunks(chunks, truncated_count)

    def encode_prefix(self) -> list[int]:
        """Return the token ids of the prompt up to its first slot."""
        prefix = SLOT_PATTERN.split(self.escaped_template)[0]
        return self._encode_text(prefix).ids[self.content_slice]

    def _encode_text(self, text: str) -> Any:
        """Encode `text`, adding special tokens unless the chat template supplies them."""
        return self.backend_tokenizer.encode(text, add_special_tokens=not self.is_chat)

    def _encode_rows(self, rows: Sequence[Texts]) -> list[list[int]]:
        prompts = [fill_template(self.escaped_template, row) for row in rows]
        encodings = self.backend_tokenizer.encode_batch(
            prompts, add_special_tokens=not self.is_chat
        )
        return [encoding.ids[self.content_slice] for encoding in encodings]

    def _encode_truncated_row(self, row: Texts) -> list[int]:
        """Encode `row` with the largest limit on the tokens per text that fits in `max_length`."""
        offsets_by_text = [
            self.backend_tokenizer.encode(text, add_special_tokens=False).offsets for text in row
        ]
        # Element n is the number of characters in the text's first n tokens.
        ends_by_text = [[0, *(end for _, end in offsets)] for offsets in offsets_by_text]

        def encode_with_limit(token_limit: int) -> list[int]:
            truncated_row = tuple(
                text[: ends[token_limit]] if token_limit < len(ends) - 1 else text
                for text, ends in zip(row, ends_by_text, strict=True)
            )
            return self._encode_rows([truncated_row])[0]

        max_token_limit = bisect_right(
            range(1, self.max_length + 1),
            self.max_length,
            key=lambda token_limit: len(encode_with_limit(token_limit)),
        )
        return encode_with_limit(max_token_limit)

    def _encode_continuation(self, verbalizer: str) -> list[int]:
        """Encode `verbalizer` as it follows the prompt, or alone if their tokens would merge."""
        prompt = fill_template(self.escaped_template, self.dummy_row)
        prompt_ids, joint_ids, standalone_ids = (
            self.backend_tokenizer.encode(text, add_special_tokens=False).ids
            for text in (prompt, prompt + verbalizer, verbalizer)
        )
        if joint_ids[: len(prompt_ids)] == prompt_ids:
            return joint_ids[len(prompt_ids) :]
        return standalone_ids


def _apply_chat_template(template: str, tokenizer: Any, *, is_causal: bool) -> str:
    """Render `template` as a user message, then the assistant message up to its content."""
    messages = [{"role": "user", "content": template}]
    try:
        generation_prompt = _render_messages(messages, tokenizer, add_generation_prompt=True)
    except TEMPLATE_ERRORS as error:
        raise InputError(
            f"The model's chat template fails on a single user message: {summarize_error(error)}. "
            "Save the tokenizer with another chat template, or with none."
        ) from error
    if set(SLOT_PATTERN.findall(generation_prompt)) != set(SLOT_PATTERN.findall(template)):
        raise InputError(
            "The model's chat template drops the prompt. Save the tokenizer with no chat template."
        )
    # The generation prompt may end before the content's position, or open a reasoning block. A
    # complete assistant message shows that position, unless the chat template quotes the message
    # to request a verdict on it, as a guard model's does.
    conversation = ""
    with suppress(*TEMPLATE_ERRORS):
        conversation = _render_messages(
            [*messages, {"role": "assistant", "content": RESPONSE_PLACEHOLDER}], tokenizer
        )
    prefix, placeholder, suffix = conversation.partition(RESPONSE_PLACEHOLDER)
    if not (is_causal and placeholder and SPECIAL_TOKENS_ONLY_PATTERN.fullmatch(suffix)):
        return generation_prompt
    # A generation prompt that closes an empty reasoning block is kept, since it skips reasoning.
    if generation_prompt.startswith(prefix) and REASONING_END_PATTERN.search(generation_prompt):
        return generation_prompt
    return prefix


def _render_messages(messages: list[dict[str, str]], tokenizer: Any, **options: bool) -> str:
    """Apply the chat template to `messages`, with a fixed date and with reasoning disabled."""
    chat_template = STRFTIME_NOW_PATTERN.sub(
        lambda call: repr(FIXED_TEMPLATE_DATE.strftime(call[2])), tokenizer.get_chat_template()
    )
    return tokenizer.apply_chat_template(
        messages, chat_template=chat_template, tokenize=False, enable_thinking=False, **options
    )


def _encode_target(verbalizer: str, tokenizer: Any) -> list[int]:
    """Encode `verbalizer` as the target of an encoder-decoder, without the end token."""
    ids = tokenizer(text_target=verbalizer)["input_ids"]
    return ids[:-1] if ids[-1:] == [tokenizer.eos_token_id] else ids


def _validate_verbalizer_tokens(
    encoded_verbalizers: list[tuple[str, list[int]]], tokenizer: Any
) -> None:
    """Reject unknown or identical token ids in `encoded_verbalizers`, and warn of prefixes."""
    for verbalizer, ids in encoded_verbalizers:
        if not ids or tokenizer.unk_token_id in ids:
            raise InputError(
                f"The model's tokenizer has no tokens for the answer {verbalizer!r}. Pass another "
                "word to --answers."
            )
    for (verbalizer, ids), (other_verbalizer, other_ids) in permutations(encoded_verbalizers, 2):
        if ids == other_ids:
            raise InputError(
                f"The answers {verbalizer!r} and {other_verbalizer!r} have the same tokens, so "
                "their scores are always equal. Change one of them in --answers."
            )
        if ids == other_ids[: len(ids)]:
            warn_user(
                f"The answer {other_verbalizer!r} starts with the answer {verbalizer!r}, so it can "
                "never have the higher probability."
            )
