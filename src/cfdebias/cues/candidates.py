"""The candidate flags that an audit tests, as one sparse matrix of shape [rows, flags]."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from cfdebias.core.progress import show_progress_bar
from cfdebias.cues import flags
from cfdebias.text.tokenize import Words

# A word, phrase or group value is a candidate only if at least this many rows have it.
MIN_ROWS = 20
MAX_PHRASE_WORDS = 3
OVERLAP_FLAGS = ("overlap_all", "overlap_run", "overlap_same")
DEFAULT_NAMED_FLAGS = (*OVERLAP_FLAGS, "negation", "negation_not")
OVERLAP_THRESHOLDS = {"<=": (0.2, 0.4), ">=": (0.6, 0.8)}
LENGTH_QUANTILES = {"<=": (0.1, 0.25), ">=": (0.75, 0.9)}
IdArray = NDArray[np.int32]


@dataclass(frozen=True)
class CandidateFlags:
    """The candidate flags of a dataset.

    Attributes:
        specs: The spec of each flag.
        families: The multiple-testing family of each flag: `"usual"` for negation, overlap, length
            and group flags, and otherwise the prefix of the spec.
        matrix: Boolean CSC array of shape [rows, flags].
        measures: The `"length"` of each row and, for text pairs, its `"overlap"`.
        rare_word_count: Number of words that occur in 1 to `MIN_ROWS` - 1 second texts.
        rare_value_count: Number of group values that occur in fewer than `MIN_ROWS` rows.
    """

    specs: list[str]
    families: NDArray[np.str_]
    matrix: Any
    measures: dict[str, NDArray[np.float32]]
    rare_word_count: int
    rare_value_count: int

    def get_flag_masks(self, specs: Sequence[str]) -> dict[str, flags.FlagMask]:
        """Return the row mask of each of `specs` that is a candidate, keyed by spec."""
        requested_specs = set(specs)
        return {
            spec: self.matrix[:, [index]].toarray().ravel()
            for index, spec in enumerate(self.specs)
            if spec in requested_specs
        }


class _TokenIdBuffer:
    """The token ids of one text field, concatenated over all rows."""

    def __init__(self, vocabulary: dict[str, int]) -> None:
        self.get_token_id = vocabulary.__getitem__
        self.id_chunks: list[IdArray] = []
        self.row_lengths: list[int] = []

    def add_rows(self, rows: Sequence[Words]) -> None:
        """Append the token ids of the tokenized `rows`."""
        self.id_chunks.append(
            np.fromiter(map(self.get_token_id, chain.from_iterable(rows)), np.int32)
        )
        self.row_lengths += map(len, rows)

    def flatten_ids(self) -> tuple[IdArray, IdArray]:
        """Return the row index and the id of every token, as two parallel arrays."""
        row_indices = np.repeat(np.arange(len(self.row_lengths), dtype=np.int32), self.row_lengths)
        return row_indices, np.concatenate(self.id_chunks)


def find_candidates(
    first_texts: Sequence[str],
    second_texts: Sequence[str],
    groups: flags.GroupColumns,
    named_flags: Sequence[str] = DEFAULT_NAMED_FLAGS,
) -> CandidateFlags:
    """Enumerate the candidate flags of a dataset, and evaluate them on every row.

    Args:
        first_texts: The first text of each row; empty strings for a single-text dataset.
        second_texts: The second, or only, text of each row.
        groups: Columns whose frequent values become group flags.
        named_flags: Keys of `flags.NAMED_FLAGS` to include. Flags that compare two texts are
            skipped for a single-text dataset.

    Returns:
        The named flags, overlap and length thresholds, and frequent values, words and phrases.
    """
    has_pairs = any(first_texts)
    row_count = len(second_texts)
    feature_functions: dict[str, Any] = {
        name: flags.NAMED_FLAGS[name].predicate
        for name in named_flags
        if has_pairs or not flags.NAMED_FLAGS[name].needs_pairs
    }
    feature_functions |= flags.MEASURES if has_pairs else {"length": flags.count_words}
    vocabulary = defaultdict[str, int](count().__next__)
    first_tokens = _TokenIdBuffer(vocabulary)
    second_tokens = _TokenIdBuffer(vocabulary)
    feature_chunks = defaultdict(list)
    with show_progress_bar("Tokenizing texts", row_count) as progress_bar:
        for first_chunk, second_chunk in flags.iter_tokenized_chunks(first_texts, second_texts):
            first_tokens.add_rows(first_chunk)
            second_tokens.add_rows(second_chunk)
            for name, function in feature_functions.items():
                feature_chunks[name].append(
                    np.fromiter(map(function, first_chunk, second_chunk), np.float32)
                )
            progress_bar.update(len(second_chunk))
    features = {name: np.concatenate(chunks) for name, chunks in feature_chunks.items()}
    measures = {name: features.pop(name) for name in flags.MEASURES if name in features}
    features.update(_iter_threshold_flags(measures))

    # Each block holds a family, the specs of its flags, and their columns of the matrix.
    blocks = [
        ("usual", list(features), sparse.csc_array(np.array(list(features.values()), bool).T))
    ]
    group_flags = [_build_group_flags(column, cells) for column, cells in groups.items()]
    blocks += [("usual", specs, matrix) for specs, matrix, _ in group_flags]

    words = np.array(list(vocabulary), object)
    shape = (row_count, len(words))
    in_first = _build_presence_matrix(*first_tokens.flatten_ids(), shape)
    in_second = _build_presence_matrix(*second_tokens.flatten_ids(), shape)
    for prefix, matrix in (("word", in_second > in_first), ("first", in_first > in_second)):
        frequent_ids = np.flatnonzero(np.diff(matrix.indptr) >= MIN_ROWS)
        specs = [f"{prefix}:{word}" for word in words[frequent_ids]]
        blocks.append((prefix, specs, matrix[:, frequent_ids]))
    document_frequencies = np.diff(in_second.indptr)
    del in_first, in_second, matrix
    blocks += _iter_phrase_blocks(
        *second_tokens.flatten_ids(), words, document_frequencies, row_count
    )
    families, block_specs, matrices = zip(*blocks, strict=True)
    return CandidateFlags(
        specs=list(chain.from_iterable(block_specs)),
        families=np.repeat(families, list(map(len, block_specs))),
        matrix=sparse.hstack(matrices, format="csc"),
        measures=measures,
        rare_word_count=int(((document_frequencies > 0) & (document_frequencies < MIN_ROWS)).sum()),
        rare_value_count=sum(rare_count for *_, rare_count in group_flags),
    )


def _build_presence_matrix(
    row_indices: IdArray, column_indices: NDArray[Any], shape: tuple[int, int]
) -> Any:
    """Build a boolean CSC array that is true at each pair of `row_indices` and `column_indices`."""
    return sparse.csc_array(
        (np.ones(len(row_indices), bool), (row_indices, column_indices.astype(np.int32))), shape
    )


def _iter_threshold_flags(
    measures: dict[str, NDArray[np.float32]],
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the spec and row mask of each threshold on `measures`, such as `length<=5`."""
    for name, values in measures.items():
        for sign, compare in (("<=", np.less_equal), (">=", np.greater_equal)):
            quantiles = np.quantile(values, LENGTH_QUANTILES[sign], method="nearest")
            for threshold in OVERLAP_THRESHOLDS[sign] if name == "overlap" else quantiles:
                yield f"{name}{sign}{threshold:g}", compare(values, np.float32(threshold))


def _build_group_flags(column: str, cells: Sequence[str]) -> tuple[list[str], Any, int]:
    """Return the specs and matrix of the frequent values in `cells`, and the rare value count."""
    codes, values = pd.factorize(np.array(list(map(flags.normalize_group_value, cells)), object))
    matrix = _build_presence_matrix(
        np.arange(len(cells), dtype=np.int32), codes, (len(cells), len(values))
    )
    frequent_codes = np.flatnonzero(np.diff(matrix.indptr) >= MIN_ROWS)
    specs = [
        flags.format_group_spec(column, cells[row_index])
        for row_index in matrix.indices[matrix.indptr[frequent_codes]]
    ]
    return specs, matrix[:, frequent_codes], len(values) - len(frequent_codes)


def _iter_phrase_blocks(
    row_indices: IdArray,
    token_ids: IdArray,
    words: NDArray[Any],
    document_frequencies: NDArray[Any],
    row_count: int,
) -> Iterator[tuple[str, list[str], Any]]:
    """Yield the family, specs and matrix of the frequent phrases, one phrase length at a time.

    A frequent phrase is a shorter frequent phrase followed by a frequent word, so only those
    extensions are counted.

    Args:
        row_indices: The row of each token.
        token_ids: The id of each token.
        words: The word of each token id.
        document_frequencies: For each token id, the number of rows that contain it.
        row_count: Number of rows in the dataset.
    """
    frequent_token_mask = document_frequencies[token_ids] >= MIN_ROWS
    extendable_mask = np.append(
        (row_indices[1:] == row_indices[:-1]) & frequent_token_mask[1:], False
    )
    # The position of the last token of each occurrence of a frequent phrase.
    end_positions = np.flatnonzero(frequent_token_mask).astype(np.int32)
    phrase_ids = token_ids[end_positions]
    phrases = words
    for _ in range(MAX_PHRASE_WORDS - 1):
        extended_mask = extendable_mask[end_positions]
        end_positions = end_positions[extended_mask] + 1
        # A key encodes the id of the shorter phrase and the id of the next word.
        codes, keys = pd.factorize(
            phrase_ids[extended_mask].astype(np.int64) * len(words) + token_ids[end_positions]
        )
        matrix = _build_presence_matrix(row_indices[end_positions], codes, (row_count, len(keys)))
        frequent_mask = np.diff(matrix.indptr) >= MIN_ROWS
        end_positions = end_positions[frequent_mask[codes]]
        phrase_ids = (np.cumsum(frequent_mask) - 1)[codes[frequent_mask[codes]]]
        prefix_ids, last_word_ids = np.divmod(keys[frequent_mask], len(words))
        phrases = phrases[prefix_ids] + " " + words[last_word_ids]
        specs = [f"phrase:{phrase}" for phrase in phrases]
        yield "phrase", specs, matrix[:, np.flatnonzero(frequent_mask)]
