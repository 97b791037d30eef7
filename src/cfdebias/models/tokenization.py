"""Tokenizer loading, and tokenization of rows into flat arrays. This module needs no torch."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import numpy as np
import tokenizers
import transformers
from numpy.typing import NDArray

from cfdebias.core.errors import InputError, summarize_error
from cfdebias.core.storage import read_json, write_atomically

MAX_LENGTH = 512
TOKENIZER_CHUNK_SIZE = 8192
STRUCTURAL_TOKEN_ROLES = ("bos_token", "eos_token", "cls_token", "sep_token", "pad_token")
Texts = tuple[str, ...]  # the one or two texts of a row


@dataclass(frozen=True)
class TokenizedTexts:
    """The tokens of many rows, concatenated without padding.

    Attributes:
        ids: Token IDs of all rows.
        segments: Token type ID of each token. Empty if the tokenizer returns none.
        lengths: Token count of each row.
        truncated_count: Number of rows that were truncated.
    """

    ids: NDArray[np.int32]
    segments: NDArray[np.int8]
    lengths: NDArray[np.int64]
    truncated_count: int = 0

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def starts(self) -> NDArray[np.int64]:
        """The offset in `ids` of each row's first token."""
        return np.cumsum(self.lengths) - self.lengths

    @classmethod
    def from_lists(
        cls, ids: Sequence[Sequence[int]], segments: Iterable[Sequence[int]] = ()
    ) -> Self:
        """Flatten `ids` and `segments`, which have one list for each row."""
        return cls(
            np.fromiter(chain.from_iterable(ids), np.int32),
            np.fromiter(chain.from_iterable(segments), np.int8),
            np.array([len(row) for row in ids], np.int64),
        )

    @classmethod
    def from_chunks(cls, chunks: Sequence["TokenizedTexts"], truncated_count: int) -> Self:
        """Concatenate the rows of `chunks`, of which `truncated_count` were truncated."""
        # The empty chunk supplies the dtypes if `chunks` is empty.
        chunks = [cls.from_lists([]), *chunks]
        return cls(
            np.concatenate([chunk.ids for chunk in chunks]),
            np.concatenate([chunk.segments for chunk in chunks]),
            np.concatenate([chunk.lengths for chunk in chunks]),
            truncated_count,
        )

    def select_rows(self, row_indices: NDArray[Any]) -> "TokenizedTexts":
        """Return the rows at `row_indices`, with a `truncated_count` of 0."""
        lengths = self.lengths[row_indices]
        row_shifts = self.starts[row_indices] - (np.cumsum(lengths) - lengths)
        return self.gather_tokens(
            np.arange(lengths.sum()) + np.repeat(row_shifts, lengths), lengths
        )

    def gather_tokens(self, token_indices: NDArray[Any], lengths: NDArray[Any]) -> "TokenizedTexts":
        """Build rows of `lengths` from the tokens at `token_indices`."""
        segments = self.segments[token_indices] if len(self.segments) else self.segments
        return TokenizedTexts(self.ids[token_indices], segments, lengths)

    def has_same_tokens(self, other: "TokenizedTexts") -> bool:
        """Return whether `other` has the same rows, in the same order."""
        return (
            np.array_equal(self.lengths, other.lengths)
            and np.array_equal(self.ids, other.ids)
            and np.array_equal(self.segments, other.segments)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the entries of the .npz file, in the order in which checkpoint keys hash them."""
        return {
            "ids": self.ids,
            "segments": self.segments,
            "lengths": self.lengths,
            "truncated": self.truncated_count,
        }

    def save(self, path: Path) -> None:
        """Write the arrays to the .npz file `path`, atomically."""
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **self.to_dict())

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the .npz file `path`, which `save` wrote."""
        with np.load(path) as file:
            return cls(file["ids"], file["segments"], file["lengths"], int(file["truncated"]))


@contextmanager
def wrap_load_errors(model_name: str) -> Iterator[None]:
    """Silence transformers in the block, and convert errors to an `InputError` on `model_name`."""
    previous_verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # transformers raises many exception types for an invalid model
        hint = (
            "If you trust its authors, pass --trust-remote-code."
            if "trust_remote_code" in str(error)
            else "Pass an accessible Hub ID, or a directory written by save_pretrained."
        )
        raise InputError(
            f"Cannot load the model {model_name}: {summarize_error(error)}. {hint}"
        ) from error
    finally:
        transformers.logging.set_verbosity(previous_verbosity)


def read_adapter_config(model_name: str) -> dict[str, Any] | None:
    """Read the PEFT config of `model_name`, or return None if the model is not an adapter."""
    with wrap_load_errors(model_name):
        config_path = transformers.utils.find_adapter_config_file(model_name)
        return read_json(config_path) if config_path else None


def load_tokenizer(model_name: str, *, trust_remote_code: bool = False) -> Any:
    """Load a model's tokenizer.

    Args:
        model_name: Hub ID or directory.
        trust_remote_code: Whether to run Python code from the model's repository.

    Returns:
        The transformers tokenizer.

    Raises:
        InputError: If the tokenizer files are missing or unreadable, or need a missing package.
    """
    _require_sentencepiece(Path(model_name))
    with wrap_load_errors(model_name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            model_name, trust_remote_code=trust_remote_code
        )
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(
            f"{model_name} has no tokenizer files. Save the tokenizer in the model's directory."
        )
    return tokenizer


def _require_sentencepiece(directory: Path) -> None:
    """Raise `InputError` if the tokenizer in `directory` needs missing SentencePiece packages.

    Without them, transformers parses the file as a tiktoken file, and its error names tiktoken.
    """
    model_path = next(directory.glob("*.model"), None)
    if model_path and not (directory / "tokenizer.json").exists():
        utils = transformers.utils
        if not (utils.is_sentencepiece_available() and utils.is_protobuf_available()):
            raise InputError(
                f"{model_path} is a SentencePiece tokenizer. To read it, run: "
                "pip install sentencepiece protobuf"
            )


def load_max_length(model_name: str, tokenizer: Any, requested_length: int = MAX_LENGTH) -> int:
    """Cap `requested_length` at the limits of `tokenizer` and of the config of `model_name`."""
    with wrap_load_errors(model_name):
        return compute_max_length(
            transformers.PretrainedConfig.get_config_dict(model_name)[0],
            tokenizer,
            requested_length,
        )


def compute_max_length(
    config: dict[str, Any], tokenizer: Any, requested_length: int = MAX_LENGTH
) -> int:
    """Cap `requested_length` at the limit of `tokenizer` and the position count in `config`."""
    position_count = (
        config.get("max_position_embeddings") or config.get("n_positions") or requested_length
    )
    if config.get("model_type") in ("roberta", "xlm-roberta", "camembert", "mpnet"):
        position_count -= 2  # the position IDs of these models start at 2
    if position_count <= 0:
        position_count = requested_length
    return int(min(requested_length, tokenizer.model_max_length, position_count))


def escape_special_tokens(tokenizer: Any, tokens: Collection[str]) -> tuple[Any, dict[str, str]]:
    """Copy a fast tokenizer's backend so that it encodes some special tokens as ordinary text.

    Each token keeps its ID under a random name that no input contains. The `split_special_tokens`
    option is not sufficient: it splits every added token, and still keeps </s> as one token in a
    SentencePiece vocabulary such as T5's.

    Args:
        tokenizer: A fast transformers tokenizer, which is not modified.
        tokens: The special tokens to escape.

    Returns:
        The new `tokenizers.Tokenizer`, and the random name of each of `tokens`.
    """
    aliases = {token: f"<{uuid4().hex}>" for token in tokens}
    state = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    if merges := state["model"].get("merges"):
        state["model"]["merges"] = [
            merge for merge in merges if aliases.keys().isdisjoint([*merge, "".join(merge)])
        ]

    def rename_tokens(node: Any) -> Any:
        if isinstance(node, dict):
            return {rename_tokens(key): rename_tokens(value) for key, value in node.items()}
        return list(map(rename_tokens, node)) if isinstance(node, list) else aliases.get(node, node)

    return tokenizers.Tokenizer.from_str(json.dumps(rename_tokens(state))), aliases


def build_alternation_pattern(strings: Iterable[str]) -> str:
    """Build a regular expression that matches any of `strings`, preferring the longest."""
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"


@lru_cache(maxsize=2)
def _build_escaping_tokenizer(tokenizer: Any, tokens: tuple[str, ...]) -> Any:
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=escape_special_tokens(tokenizer, tokens)[0],
        model_input_names=tokenizer.model_input_names,
        truncation_side=tokenizer.truncation_side,
    )


def _encode_rows(tokenizer: Any, rows: Sequence[Texts], max_length: int) -> Any:
    """Encode `rows`, treating structural tokens such as [SEP] inside a text as ordinary text.

    Other special tokens, such as the entity marker [E1], remain single tokens.
    """
    encoding = _call_tokenizer(tokenizer, rows, max_length)
    tokens_by_role = tokenizer.special_tokens_map
    structural_tokens = tuple(
        sorted(
            {str(tokens_by_role[role]) for role in STRUCTURAL_TOKEN_ROLES if role in tokens_by_role}
        )
    )
    find_token = re.compile(build_alternation_pattern(structural_tokens), re.IGNORECASE).search
    if row_indices := [index for index, row in enumerate(rows) if any(map(find_token, row))]:
        is_fast = hasattr(tokenizer, "backend_tokenizer")
        escaped_encoding = _call_tokenizer(
            _build_escaping_tokenizer(tokenizer, structural_tokens) if is_fast else tokenizer,
            [rows[index] for index in row_indices],
            max_length,
            split_special_tokens=not is_fast,
        )
        for key, column in encoding.items():
            for index, escaped_row in zip(row_indices, escaped_encoding[key], strict=True):
                column[index] = escaped_row
    return encoding


def _call_tokenizer(tokenizer: Any, rows: Sequence[Texts], max_length: int, **options: bool) -> Any:
    """Call `tokenizer` on `rows`, and then restore its backend's truncation and padding.

    A call leaves its own settings in the backend, from which they would be saved to tokenizer.json.
    """
    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    truncation = getattr(backend, "truncation", None)
    padding = getattr(backend, "padding", None)
    try:
        if not options and _only_wraps_backend(tokenizer):
            return _call_backend(tokenizer, rows, max_length)
        columns = map(list, zip(*rows, strict=True))
        return tokenizer(
            *columns, truncation=True, max_length=max_length, return_attention_mask=False, **options
        )
    finally:
        if truncation:
            backend.enable_truncation(**truncation)
        elif backend:
            backend.no_truncation()
        if padding:
            backend.enable_padding(**padding)


def _only_wraps_backend(tokenizer: Any) -> bool:
    """Return whether calling `tokenizer` does no more than forward texts to its Rust backend."""
    base_class = transformers.PreTrainedTokenizerFast
    if not isinstance(tokenizer, base_class) or hasattr(tokenizer, "_switch_to_input_mode"):
        return False
    methods = ("__call__", "_encode_plus")
    return all(getattr(type(tokenizer), name) is getattr(base_class, name) for name in methods)


def _call_backend(tokenizer: Any, rows: Sequence[Texts], max_length: int) -> Any:
    """Encode `rows` as a call of `tokenizer` does, without its offsets and per-row Python code."""
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.enable_truncation(max_length, direction=tokenizer.truncation_side)
    backend.encode_special_tokens = tokenizer.split_special_tokens
    encodings = backend.encode_batch_fast([row[0] if len(row) == 1 else tuple(row) for row in rows])
    columns = {"input_ids": [encoding.ids for encoding in encodings]}
    if "token_type_ids" in tokenizer.model_input_names:
        columns["token_type_ids"] = [encoding.type_ids for encoding in encodings]
    return columns


def tokenize_texts(tokenizer: Any, rows: Sequence[Texts], max_length: int) -> TokenizedTexts:
    """Tokenize rows for a sequence classifier.

    Args:
        tokenizer: A transformers tokenizer. Its settings are unchanged afterward.
        rows: One text or two for each row.
        max_length: Maximum tokens per row, including special tokens.

    Returns:
        The tokens, with the number of rows that were truncated.

    Raises:
        InputError: If the rows have more than two texts.
    """
    if len(rows) and len(rows[0]) > 2:
        raise InputError(
            f"A transformers classifier takes one text or two, and these rows have {len(rows[0])}. "
            "Select fewer columns with --text, or pass a function that joins them."
        )
    token_chunks = []
    truncated_count = 0
    for start in range(0, len(rows), TOKENIZER_CHUNK_SIZE):
        chunk = rows[start : start + TOKENIZER_CHUNK_SIZE]
        encoding = _encode_rows(tokenizer, chunk, max_length)
        tokens = TokenizedTexts.from_lists(
            encoding["input_ids"], encoding.get("token_type_ids", ())
        )
        token_chunks.append(tokens)
        # A row of exactly `max_length` tokens was truncated only if a higher limit lengthens it.
        if rows_at_limit := [
            chunk[index] for index in np.flatnonzero(tokens.lengths == max_length).tolist()
        ]:
            longer_ids = _encode_rows(tokenizer, rows_at_limit, max_length + 1)["input_ids"]
            truncated_count += sum(len(row_ids) > max_length for row_ids in longer_ids)
    return TokenizedTexts.from_chunks(token_chunks, truncated_count)
