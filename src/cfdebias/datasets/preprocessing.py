"""Dataset-specific preprocessing: decoding PAWS-QQP, and building the MNLI stress tests."""

import ast
import random
import re
from contextlib import suppress

import numpy as np

from cfdebias.core.dataset import TextDataset
from cfdebias.core.scorer import TextRow

BYTES_LITERAL_PATTERN = re.compile(r"""b'(?:[^'\\]|\\.)*'|b"(?:[^"\\]|\\.)*\"""")
END_PUNCTUATION_PATTERN = re.compile(r"[.!?]\s*")
# Naik et al. test for punctuation at the end of a token of the parse. Not every copy of MNLI has
# parses, so this pattern tests the raw text.
SENTENCE_END_PATTERN = re.compile(r"[.!?](?:[\s\"')\]]|$)")


def decode_bytes_literals(dataset: TextDataset) -> TextDataset:
    r"""Decode the rows of `dataset` in which every text is a Python bytes literal.

    For example, `b'caf\xc3\xa9'` becomes `café`. The generator script of PAWS-QQP writes such
    literals when it runs under Python 3.
    """
    return dataset.replace_texts(list(map(_decode_row, dataset.get_texts())))


def _decode_row(row: TextRow) -> TextRow:
    if all(BYTES_LITERAL_PATTERN.fullmatch(text.strip()) for text in row):
        with suppress(SyntaxError, ValueError):  # a match is not always a valid UTF-8 literal
            return tuple(ast.literal_eval(text.strip()).decode() for text in row)
    return row


def insert_clause(text: str, clause: str) -> str:
    """Insert `clause` before the first `.`, `!` or `?` of `text`, and truncate after that mark.

    As in the published stress tests, "Mr. Brown left." is truncated after "Mr". If `text` contains
    no end of a sentence, `clause` is appended.
    """
    if SENTENCE_END_PATTERN.search(text) and (match := END_PUNCTUATION_PATTERN.search(text)):
        return text[: match.start()] + clause + match[0]
    return text + clause


def build_stress_test(dataset: TextDataset, text_column: str, clause: str) -> TextDataset:
    """Build a distraction stress test by the rule of Naik et al. (2018).

    Args:
        dataset: The matched development split of MNLI.
        text_column: The text to modify, `"first"` or `"second"`. Its parse column is dropped.
        clause: The tautology to insert into each text.

    Returns:
        The modified labeled rows, in the order of the published stress test.
    """
    labeled_dataset = dataset.select_labeled_rows()
    row_count = len(labeled_dataset)
    frame = labeled_dataset.select_rows(np.array(_compute_published_order(row_count))).pair_frame
    new_columns = {
        text_column: [insert_clause(text, clause) for text in frame[text_column]],
        "row": range(row_count),
    }
    frame = frame.assign(**new_columns).drop(columns=f"{text_column}_parse", errors="ignore")
    return TextDataset.from_frame(frame, dataset.source, row_count, text_count=2)


def _compute_published_order(row_count: int) -> list[int]:
    """Reproduce Python 2's shuffle with seed 1, so that third-party logits without ids align."""
    order = list(range(row_count))
    rng = random.Random(1)
    for i in range(row_count - 1, 0, -1):
        j = int(rng.random() * (i + 1))
        order[i], order[j] = order[j], order[i]
    return order
