"""Bias features on constituents and named entities, from dataset parses, spaCy or a regex."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import pandas as pd

from cfdebias.core.errors import InputError
from cfdebias.text.tokenize import (
    BRACKET_ESCAPE_PATTERN,
    contains_phrase,
    tokenize_alphanumeric,
    tokenize_whitespace,
)

SPACY_MODEL = "en_core_web_sm"
SPACY_INSTALL_HINT = (
    f"Install spaCy and its model (pip install spacy && python -m spacy download {SPACY_MODEL}), "
    "or run the workflow with --sdm conda."
)
ENTITY_PATTERN = re.compile(r"\d+(?:[.,]\d+)*|[A-ZÀ-ÖØ-Þ][\w-]*(?: [A-ZÀ-ÖØ-Þ][\w-]*)*")
LEADING_STOPWORD_PATTERN = re.compile(
    r"(?:(?:The|A|An|It|Its|He|His|She|Her|They|Their|There|This|In|On|At|After)(?: |$))+"
)


@cache
def _load_spacy_pipeline(required_by: str, *components: str) -> Any:
    """Load spaCy's model with only `components`. `required_by` starts the error message."""
    try:
        import spacy

        return spacy.load(SPACY_MODEL, enable=components)
    except (ImportError, OSError) as error:
        raise InputError(
            f"{required_by} needs spaCy's {SPACY_MODEL}. {SPACY_INSTALL_HINT}"
        ) from error


def compute_constituent_feature(pair_frame: pd.DataFrame) -> list[float]:
    """Test whether each row's second sentence is a constituent of its first sentence.

    Args:
        pair_frame: The columns `first` and `second`, and optionally bracketed parses in
            `first_parse`. spaCy parses the rows that have none.

    Returns:
        1.0 or 0.0 for each row.

    Raises:
        InputError: If a non-empty first sentence has no parse and spaCy is not installed.
    """
    parses = (
        pair_frame["first_parse"].tolist()
        if "first_parse" in pair_frame
        else [""] * len(pair_frame)
    )
    if not all(parses) and any(pair_frame["first"][[not parse for parse in parses]]):
        parser = _load_spacy_pipeline(
            "The constituent feature, on data without parses,", "tok2vec", "parser"
        )
    values = []
    for first, second, parse in zip(pair_frame["first"], pair_frame["second"], parses, strict=True):
        is_constituent = False
        if contains_phrase(tokenize_whitespace(first), tokenize_whitespace(second)):
            phrases = (
                _iter_bracketed_phrases(parse) if parse else _iter_subtree_texts(parser(first))
            )
            is_constituent = _normalize_phrase(second) in map(_normalize_phrase, phrases)
        values.append(float(is_constituent))
    return values


def _normalize_phrase(text: str) -> str:
    """Remove the spaces and punctuation from `text`, because parsers tokenize them differently."""
    return "".join(tokenize_alphanumeric(BRACKET_ESCAPE_PATTERN.sub(" ", text)))


def _iter_bracketed_phrases(parse: str) -> Iterator[str]:
    """Yield the text of each bracketed constituent of `parse`, and then the whole sentence."""
    leaves: list[str] = []
    start_indices = []
    for token in parse.split():
        if token == "(":
            start_indices.append(len(leaves))
        elif token == ")" and start_indices:
            yield " ".join(leaves[start_indices.pop() :])
        else:
            leaves.append(token)
    yield " ".join(leaves)


def _iter_subtree_texts(document: Any) -> Iterator[str]:
    """Yield the text of each token's dependency subtree in the spaCy `document`."""
    return (document[token.left_edge.i : token.right_edge.i + 1].text for token in document)


def extract_rule_based_entities(sentence: str) -> list[str]:
    """Return the numbers and capitalized phrases of `sentence`, without leading stopwords."""
    entities = (
        candidate[match.end() :]
        if (match := LEADING_STOPWORD_PATTERN.match(candidate))
        else candidate
        for candidate in ENTITY_PATTERN.findall(BRACKET_ESCAPE_PATTERN.sub(" , ", sentence))
    )
    return list(filter(None, entities))


def count_equal_pairs(first: Iterable[Any], second: Iterable[Any]) -> int:
    """Count the pairs of equal items, one from `first` and one from `second`, in linear time."""
    return sum(map(Counter(first).__getitem__, second))


def compute_spacy_entity_overlap(pair_frame: pd.DataFrame) -> list[float]:
    """Count, for each row of `pair_frame`, the pairs of spaCy entities with equal text and type.

    Raises:
        InputError: If spaCy or its model is not installed.
    """
    sentences = list(dict.fromkeys([*pair_frame["first"], *pair_frame["second"]]))
    documents = _load_spacy_pipeline("The setting entities: spacy", "ner").pipe(
        sentences, batch_size=256
    )
    entities_by_sentence = {
        sentence: [(entity.text, entity.label_) for entity in document.ents]
        for sentence, document in zip(sentences, documents, strict=True)
    }
    return [
        count_equal_pairs(entities_by_sentence[first], entities_by_sentence[second])
        for first, second in zip(pair_frame["first"], pair_frame["second"], strict=True)
    ]
