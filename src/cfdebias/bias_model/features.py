"""The registry of bias features, n-gram selection, and extraction of the feature matrix.

A `pair_frame` is a DataFrame with the text columns `first` and `second`, as `TextDataset` provides.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cfdebias.bias_model import syntax
from cfdebias.core.arrays import FloatArray
from cfdebias.core.errors import InputError, format_unknown_name, summarize_error
from cfdebias.core.plugins import is_import_path, load_function
from cfdebias.core.progress import show_progress_bar
from cfdebias.cues.flags import compute_overlap, has_same_words, is_word_subset
from cfdebias.text.tokenize import (
    CHUNK_ROWS,
    Words,
    contains_phrase,
    tokenize_alphanumeric,
    tokenize_treebank,
    tokenize_whitespace,
)

FeatureFunction = Callable[[pd.DataFrame], Sequence[float]]  # one value per row of a pair frame

# The words of NLTK's negation marker, and the Treebank token "n't".
NEGATION_WORDS = frozenset(
    "never no nothing nowhere noone none not havent hasnt hadnt cant couldnt shouldnt wont "  # noqa: SIM905
    "wouldnt dont doesnt didnt isnt arent aint n't".split()
)
# The text column that each n-gram feature reads. Such a feature has many matrix columns: the count
# of each n-gram that was selected on the training split.
NGRAM_FEATURE_COLUMNS = {"ngrams_first": "first", "ngrams_second": "second"}


def extract_ngrams(sentence: str, n: int) -> Sequence[str]:
    """Return the Treebank unigrams of `sentence` if `n` is 1, and its bigrams if `n` is 2."""
    tokens = tokenize_treebank(sentence)
    return tokens if n == 1 else list(map(" ".join, pairwise(tokens)))


def _build_vectorizer(ngram_sizes: Sequence[int], vocabulary: Sequence[str] | None = None) -> Any:
    from sklearn.feature_extraction.text import CountVectorizer

    return CountVectorizer(
        analyzer=lambda sentence: [
            ngram for n in ngram_sizes for ngram in extract_ngrams(sentence, n)
        ],
        vocabulary=vocabulary,
    )


def local_mutual_information(
    sentences: Sequence[str], labels: Sequence[int], n: int
) -> dict[int, dict[str, float]]:
    """Compute LMI(w, l) = p(w, l) · log(p(l | w) / p(l)) over the occurrences of n-grams w.

    Args:
        sentences: The training sentences.
        labels: The class index l of each sentence.
        n: The n-gram size, 1 or 2.

    Returns:
        For each class, the LMI of every n-gram that occurs in it. Empty if there are no n-grams.
    """
    if not any(extract_ngrams(sentence, n) for sentence in sentences):
        return {}
    vectorizer = _build_vectorizer([n])
    count_matrix = vectorizer.fit_transform(sentences)
    ngrams = vectorizer.get_feature_names_out()
    ngram_counts = np.ravel(count_matrix.sum(axis=0))
    total_count = ngram_counts.sum()
    scores_by_label = {}
    for label in sorted(set(labels)):
        label_counts = np.ravel(count_matrix[np.equal(labels, label)].sum(axis=0))
        present_mask = label_counts > 0
        counts = label_counts[present_mask]
        prior = counts.sum() / total_count
        scores = counts / total_count * np.log(counts / ngram_counts[present_mask] / prior)
        scores_by_label[label] = dict(zip(ngrams[present_mask], scores.tolist(), strict=True))
    return scores_by_label


def select_top_ngrams(sentences: Sequence[str], labels: Sequence[int], top_k: int) -> list[str]:
    """Select the n-grams with the highest positive local mutual information.

    Args:
        sentences: The training sentences.
        labels: The class index of each sentence.
        top_k: The maximum number of unigrams, and of bigrams, to select per class.

    Returns:
        The selected unigrams followed by the selected bigrams, without duplicates.
    """
    selected_ngrams = []
    for n in (1, 2):
        for scores in local_mutual_information(sentences, labels, n).values():
            ranking = sorted((-score, ngram) for ngram, score in scores.items() if score > 0)
            selected_ngrams += [ngram for _, ngram in ranking[:top_k]]
    return list(dict.fromkeys(selected_ngrams))


def count_ngrams(sentences: Sequence[str], vocabulary: Sequence[str]) -> NDArray[np.float32]:
    """Count the unigrams and bigrams of `vocabulary` (columns) in each of `sentences` (rows)."""
    if not vocabulary:
        return np.empty((len(sentences), 0), np.float32)
    return _build_vectorizer([1, 2], vocabulary).transform(sentences).astype(np.float32).toarray()


def count_negations(sentence: str) -> int:
    """Count the Treebank tokens of `sentence` that are in `NEGATION_WORDS`."""
    return sum(map(NEGATION_WORDS.__contains__, tokenize_treebank(sentence)))


def compute_token_match_ratio(first: Words, second: Words) -> float:
    """Count the equal token pairs of `first` and `second`, divided by the longer one's length."""
    return syntax.count_equal_pairs(first, second) / max(len(first), len(second), 1)


def build_pair_feature(
    compute_value: Callable[[Any, Any], float], preprocess: Callable[[str], Any] = str
) -> FeatureFunction:
    """Build a feature function from a function of one sentence pair.

    Args:
        compute_value: Computes the feature from the preprocessed first and second sentence.
        preprocess: Transforms each sentence, for example by tokenizing it.
    """
    return lambda pair_frame: list(
        map(
            compute_value,
            map(preprocess, pair_frame["first"].tolist()),
            map(preprocess, pair_frame["second"].tolist()),
        )
    )


FEATURES: dict[str, FeatureFunction] = {
    "overlap": build_pair_feature(compute_overlap, tokenize_whitespace),
    "subsequence": build_pair_feature(contains_phrase, tokenize_whitespace),
    "constituent": syntax.compute_constituent_feature,
    "word_overlap": build_pair_feature(compute_overlap, tokenize_alphanumeric),
    "all_words": build_pair_feature(is_word_subset, tokenize_alphanumeric),
    "same_words": build_pair_feature(has_same_words, tokenize_alphanumeric),
    "word_subsequence": build_pair_feature(contains_phrase, tokenize_alphanumeric),
    "negations_first": build_pair_feature(lambda first, _: count_negations(first)),
    "negations_second": build_pair_feature(lambda _, second: count_negations(second)),
    "matching_tokens": build_pair_feature(compute_token_match_ratio, tokenize_treebank),
    "entity_overlap": build_pair_feature(
        syntax.count_equal_pairs, syntax.extract_rule_based_entities
    ),
    "spacy_entity_overlap": syntax.compute_spacy_entity_overlap,
}


def validate_feature_name(name: str) -> None:
    """Raise an `InputError` unless `name` is a built-in feature or an import path."""
    built_in_names = [*FEATURES, *NGRAM_FEATURE_COLUMNS]
    if name not in built_in_names and not is_import_path(name):
        raise InputError(
            format_unknown_name("feature", name, built_in_names)
            + " Or specify a custom feature as module:function."
        )


@dataclass(frozen=True)
class FeatureExtractor:
    """Computes the feature matrix of a bias model.

    Attributes:
        feature_names: Names of built-in features, or import paths of custom ones.
        vocabulary: The selected n-grams of each n-gram feature.
    """

    feature_names: tuple[str, ...]
    vocabulary: Mapping[str, Sequence[str]]

    @classmethod
    def fit(
        cls,
        feature_names: Sequence[str],
        pair_frame: pd.DataFrame,
        labels: Sequence[int],
        top_k: int,
    ) -> "FeatureExtractor":
        """Build an extractor, selecting the vocabulary of its n-gram features.

        Args:
            feature_names: The features to extract.
            pair_frame: The training rows.
            labels: The class index of each row.
            top_k: The maximum number of unigrams, and of bigrams, to select per class.
        """
        vocabulary = {
            name: select_top_ngrams(pair_frame[NGRAM_FEATURE_COLUMNS[name]].tolist(), labels, top_k)
            for name in feature_names
            if name in NGRAM_FEATURE_COLUMNS
        }
        return cls(tuple(feature_names), vocabulary)

    @classmethod
    def from_columns(
        cls, feature_names: Sequence[str], column_names: Sequence[str]
    ) -> "FeatureExtractor":
        """Restore the extractor of `feature_names` from its stored `column_names`."""
        name_parts = [column_name.partition(": ") for column_name in column_names]
        vocabulary = {
            name: [
                ngram for prefix, _, ngram in name_parts if prefix == NGRAM_FEATURE_COLUMNS[name]
            ]
            for name in feature_names
            if name in NGRAM_FEATURE_COLUMNS
        }
        return cls(tuple(feature_names), vocabulary)

    @property
    def column_names(self) -> list[str]:
        """The name of each matrix column: a feature name, or `<text column>: <n-gram>`."""
        column_names = []
        for name in self.feature_names:
            if text_column := NGRAM_FEATURE_COLUMNS.get(name):
                column_names += [f"{text_column}: {ngram}" for ngram in self.vocabulary[name]]
            else:
                column_names.append(name)
        return column_names

    def iter_feature_chunks(self, pair_frame: pd.DataFrame) -> Iterator[FloatArray]:
        """Compute the feature matrix of `pair_frame` in chunks.

        Yields:
            Arrays of shape (at most `CHUNK_ROWS`, columns), in row order.

        Raises:
            InputError: If a custom feature fails, or a feature needs spaCy and it is missing.
        """
        with show_progress_bar("Bias features", len(pair_frame)) as bar:
            for start in range(0, len(pair_frame), CHUNK_ROWS):
                chunk = pair_frame.iloc[start : start + CHUNK_ROWS]
                yield np.column_stack(
                    [self._compute_feature_values(name, chunk) for name in self.feature_names]
                )
                bar.update(len(chunk))

    def _compute_feature_values(self, name: str, chunk: pd.DataFrame) -> NDArray[np.floating]:
        if name in NGRAM_FEATURE_COLUMNS:
            return count_ngrams(chunk[NGRAM_FEATURE_COLUMNS[name]].tolist(), self.vocabulary[name])
        if name in FEATURES:
            return np.array(FEATURES[name](chunk), np.float64)
        custom_feature = build_pair_feature(load_function(name))
        try:
            return np.asarray_chkfinite([float(value) for value in custom_feature(chunk)])
        except Exception as error:  # user code may raise any exception
            raise InputError(
                f"The feature {name} failed: {summarize_error(error)}. It must take two sentences "
                "and return one finite number."
            ) from error
