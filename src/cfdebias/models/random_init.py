"""Randomly initialized BERT encoders and word-level tokenizers, for use without Hub access."""

from collections.abc import Sequence
from pathlib import Path
from string import ascii_lowercase, digits
from typing import Any

import torch
import transformers

from cfdebias.core.storage import write_atomically

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
TINY_BERT_CONFIG = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 512,
}


def build_random_encoder(**config_overrides: Any) -> Any:
    """Build a BERT encoder with seed 0. `config_overrides` replace fields of BERT-base's config."""
    torch.manual_seed(0)
    return transformers.BertModel(transformers.BertConfig(**config_overrides))


def build_word_tokenizer(words: Sequence[str]) -> Any:
    """Build a tokenizer with one token for each of `words`. Other words split into characters."""
    character_tokens = [
        prefix + character for prefix in ("", "##") for character in ascii_lowercase + digits
    ]
    tokens = dict.fromkeys([*SPECIAL_TOKENS, *words, *character_tokens])
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def save_random_encoder(directory: Path, words: Sequence[str]) -> None:
    """Save a randomly initialized BERT-tiny and a tokenizer for `words` to `directory`."""
    tokenizer = build_word_tokenizer(words)
    with write_atomically(directory) as temporary_path:
        build_random_encoder(**TINY_BERT_CONFIG, vocab_size=len(tokenizer)).save_pretrained(
            temporary_path
        )
        tokenizer.save_pretrained(temporary_path)
