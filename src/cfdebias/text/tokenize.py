"""Word tokenizers, with caches because several features tokenize the same text.

Stored bias models and fitted flags depend on the exact output of `tokenize_whitespace`,
`tokenize_alphanumeric`, `tokenize_treebank` and `tokenize_unicode`, so it must not change.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

Words = tuple[str, ...]
WordSpan = tuple[int, int, str]  # start offset, end offset and word

CHUNK_ROWS = 4096  # rows per chunk of feature extraction; the tokenizer caches hold one chunk
TOKEN_CACHE_SIZE = 2**18  # whitespace-delimited substrings, which take about 60 MB

WORD_PATTERN = re.compile(r"\w+")
BRACKET_ESCAPE_PATTERN = re.compile(r"-[lr][rsc]b-", re.IGNORECASE)  # FEVER writes ( as -LRB-
UNSPACED_SCRIPT_LETTER = "[\u0e00-\u0eff\u3040-\u9fff]"  # Thai, Lao, kana and Han letters
# Excludes the Thai and Lao letters that NFKC would decompose into two, a form that nobody types.
DECOMPOSABLE_RUN_PATTERN = re.compile("[^\u0e33\u0eb3\u0edc\u0edd]+")
# ICU does not separate Thai and Lao letters from adjacent letters of other scripts.
THAI_LAO_RANGE = "\u0e00-\u0eff"
THAI_LAO_BOUNDARY_PATTERN = re.compile(
    f"(?<=[{THAI_LAO_RANGE}])(?=[^{THAI_LAO_RANGE}])|(?<=[^{THAI_LAO_RANGE}])(?=[{THAI_LAO_RANGE}])"
)
TREEBANK_TOKEN_PATTERN = re.compile(
    r"""\bcan(?=not\b) | \w+?(?=n't\b) | n't\b | (?<=[\w ])'(?:s|m|d|re|ve|ll)\b
    | \w+(?:(?:[-./]|(?<=\d)[,:](?=\d)|'(?!(?:s|m|d|re|ve|ll)\b))\w+)*""",
    re.VERBOSE,
)


@lru_cache(maxsize=2 * CHUNK_ROWS)
def tokenize_whitespace(sentence: str) -> Words:
    """Lowercase `sentence` and split it at whitespace, as the paper does for NLI.

    Punctuation stays attached to its word. A standalone `.`, `?` or `!` is dropped.
    """
    return tuple(word for word in sentence.lower().split() if word not in (".", "?", "!"))


@lru_cache(maxsize=2 * CHUNK_ROWS)
def tokenize_alphanumeric(sentence: str) -> Words:
    """Return the lowercase runs of letters and digits in `sentence`."""
    return tuple(WORD_PATTERN.findall(sentence.lower()))


@lru_cache(maxsize=2 * CHUNK_ROWS)
def tokenize_treebank(sentence: str) -> Words:
    """Return the lowercase Treebank tokens of `sentence` (isn't → is, n't), without punctuation."""
    text = BRACKET_ESCAPE_PATTERN.sub(
        " ", sentence.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    )
    return tuple(TREEBANK_TOKEN_PATTERN.findall(text))


def contains_phrase(words: Words, phrase: Words) -> bool:
    """Return whether `phrase` is a non-empty contiguous subsequence of `words`."""
    return (
        bool(phrase)
        and phrase[0] in words
        and phrase[-1] in words
        and f" {' '.join(phrase)} " in f" {' '.join(words)} "
    )


def is_unspaced_script(text: str) -> bool:
    """Return whether more than half of `text` is in a script without spaces between words."""
    return 2 * len(re.findall(UNSPACED_SCRIPT_LETTER, text)) > len(text)


def join_words(words: Words) -> str:
    """Join `words` with spaces, except between two letters of scripts that use no spaces."""
    return re.sub(
        f"(?<={UNSPACED_SCRIPT_LETTER}) (?={UNSPACED_SCRIPT_LETTER})", "", " ".join(words)
    )


def segment_text(text: str) -> list[str]:
    """Split `text` at ICU word boundaries into its words and the separators between them."""
    from icu4py.breakers import WordBreaker

    return list(WordBreaker(text, ""))


def iter_word_spans(text: str) -> Iterator[WordSpan]:
    """Yield the start offset, end offset and lowercase, normalized form of each word of `text`."""
    start = 0
    for segment in segment_text(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")):
        end = start + len(segment)
        if not segment.isascii():
            segment = DECOMPOSABLE_RUN_PATTERN.sub(_normalize_match, segment)
        word = segment.lower()
        if any(map(_is_wordlike, word)):
            yield start, end, word.strip()
        start = end


def _normalize_match(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0])


def _is_wordlike(character: str) -> bool:
    return character.isalnum() or unicodedata.category(character) == "So"  # So includes emoji


class _TokenCache(dict[str, Words]):
    """The words of each whitespace-delimited substring. No word extends across whitespace."""

    def __missing__(self, substring: str) -> Words:
        # A number is a single word and rarely recurs, so it is not cached.
        if substring.isascii() and substring.isdigit():
            return (substring,)
        if len(self) >= TOKEN_CACHE_SIZE:
            self.clear()
        words = self[substring] = tuple([word for _, _, word in iter_word_spans(substring)])
        return words


_get_cached_tokens = _TokenCache().__getitem__


def tokenize_unicode(text: str) -> Words:
    """Split `text` into lowercase words with ICU, including Chinese, Japanese and Thai text."""
    return tuple(chain.from_iterable(map(_get_cached_tokens, text.split())))


def tokenize_by_script(text: str) -> Words:
    """Apply `tokenize_unicode` to `text`, also splitting Thai and Lao from adjacent scripts."""
    return tokenize_unicode(text if text.isascii() else THAI_LAO_BOUNDARY_PATTERN.sub(" ", text))
