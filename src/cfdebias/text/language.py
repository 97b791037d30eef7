"""Language detection. The built-in word lists and inserted sentences apply only to English text."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from cfdebias.text.tokenize import is_unspaced_script

MAX_PREFIX_LENGTH = 400  # characters, which suffice to identify the language of a text
SAMPLE_SIZE = 200
# A short text is plausible in many languages, so another language must exceed the log-likelihood
# of English by this margin.
LOG_LIKELIHOOD_MARGIN = 12.0


@cache
def _load_language_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # takes half a second

    return LanguageIdentifier.from_model_file(MODEL_FILE)


def detect_language(text: str) -> str:
    """Return the two-letter code of the most likely language of `text`."""
    return str(_load_language_identifier().classify(text[:MAX_PREFIX_LENGTH])[0])


@lru_cache(maxsize=4096)
def may_be_english(text: str) -> bool:
    """Return True unless `text` is clearly in a language other than English."""
    prefix = text[:MAX_PREFIX_LENGTH].lower()
    if is_unspaced_script(prefix):
        return False
    ranking = _load_language_identifier().rank(prefix)
    return bool(ranking[0][1] - dict(ranking)["en"] < LOG_LIKELIHOOD_MARGIN)


def is_english_corpus(texts: Sequence[str]) -> bool:
    """Estimate from a sample whether at least a quarter of `texts` are English.

    Short texts in any language may pass `may_be_english`. The texts that pass are therefore tested
    again in concatenations of ten, at least half of which must pass too.
    """
    sample = texts[:: max(1, len(texts) // SAMPLE_SIZE)]
    candidates = list(filter(may_be_english, sample))
    if 4 * len(candidates) < len(sample):
        return False
    concatenations = [
        " ".join(candidates[start : start + 10]) for start in range(0, len(candidates), 10)
    ]
    return 2 * sum(map(may_be_english, concatenations)) >= len(concatenations)
