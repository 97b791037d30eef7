"""Detection of duplicate rows, which are equal except for letter case and punctuation."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cfdebias.core.scorer import TextRow
from cfdebias.text.tokenize import join_words

# Punctuation between digits is significant: 1.5 is no duplicate of 15.
DIGIT_SEPARATOR_PATTERN = re.compile(r"[.,:/](?<=\d.)(?=\d)")


class _PunctuationToSpaceTable(dict[int, str]):
    """A lazy `str.translate` table from punctuation, separators and control characters to spaces.

    Symbols are preserved, because 👍 and 👎 differ in meaning.
    """

    def __missing__(self, code_point: int) -> str:
        is_delimiter = unicodedata.category(chr(code_point))[0] in "PZC"
        self[code_point] = " " if is_delimiter else chr(code_point)
        return self[code_point]


_PUNCTUATION_TO_SPACE = _PunctuationToSpaceTable()


def _normalize_text(text: str) -> str:
    """Casefold `text` and remove its punctuation, unless it consists only of punctuation."""
    casefolded = unicodedata.normalize("NFKC", text).casefold()
    words = DIGIT_SEPARATOR_PATTERN.sub("^", casefolded).translate(_PUNCTUATION_TO_SPACE).split()
    normalized = " ".join(words) if casefolded.isascii() else join_words(tuple(words))
    return normalized or text.strip()


def compute_duplicate_ids(rows: Sequence[TextRow]) -> NDArray[np.intp]:
    """Return an id for each of `rows`. Duplicates have equal ids, which count up from 0."""
    hashes = (hash(tuple(map(_normalize_text, row))) for row in rows)
    return pd.factorize(np.fromiter(hashes, np.int64, len(rows)))[0]


def find_duplicates_in(rows: Sequence[TextRow], other_rows: Sequence[TextRow]) -> NDArray[np.bool_]:
    """Return a mask of the `rows` that have a duplicate in `other_rows`."""
    duplicate_ids = compute_duplicate_ids([*rows, *other_rows])
    return np.isin(duplicate_ids[: len(rows)], duplicate_ids[len(rows) :])


def assign_folds(rows: Sequence[TextRow], fold_count: int) -> NDArray[np.intp]:
    """Assign `rows` to `fold_count` random folds with a fixed seed, keeping duplicates together."""
    duplicate_ids = compute_duplicate_ids(rows)
    return np.random.default_rng(0).permutation(duplicate_ids.max() + 1)[duplicate_ids] % fold_count
