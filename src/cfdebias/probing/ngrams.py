"""Extraction of the words and phrases that occur in enough rows to be tested as cues."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from cfdebias.core.scorer import TextRow
from cfdebias.text.tokenize import Words, contains_phrase, join_words, tokenize_by_script

MIN_NGRAM_ROWS = 10
MAX_PHRASE_LENGTH = 20
# Fraction of a part's occurrences that must lie within a phrase for the two to count as one cue.
MIN_COOCCURRENCE_FRACTION = 0.7
CLAUSE_END_PATTERN = re.compile(r"[,.;:!?](?:\s|$)|[\n，。；：！？、،]")

# The index of a text, and the index of a word in that text.
WordPosition = tuple[int, int]


class NgramCue(NamedTuple):
    """A word or phrase that is a candidate cue.

    Attributes:
        words: The tokens of the cue.
        row_indices: Indices of the rows that contain the cue in any field.
        field_index: Index of the field in which the cue occurs most often.
    """

    words: Words
    row_indices: list[int]
    field_index: int

    @property
    def name(self) -> str:
        """The cue as display text."""
        return join_words(self.words)

    @property
    def flag(self) -> str:
        """The cue's flag spec, such as `"word:not"` or `"phrase:to be honest"`."""
        return f"{'phrase' if len(self.words) > 1 else 'word'}:{' '.join(self.words)}"


def find_frequent_cues(rows: Sequence[TextRow]) -> list[NgramCue]:
    """Find the words and phrases that occur in at least `MIN_NGRAM_ROWS` rows.

    An n-gram is a phrase if one of these holds, where "mostly" is `MIN_COOCCURRENCE_FRACTION`:

    - Both of its (n-1)-grams occur mostly within it.
    - It mostly forms a whole clause between punctuation marks.
    - It lies within a clause, and one of its words occurs mostly within it, as "honest" does in
      "to be honest".

    Phrases are assigned their word positions longest first. A part of a phrase is therefore listed
    only if it is also frequent outside the phrase.

    Args:
        rows: Rows that all have the same number of fields.

    Returns:
        The cues, in descending order of row count.
    """
    texts = [text for row in rows for text in row]
    field_count = len(rows[0])
    occurrences = _find_frequent_ngrams(list(map(tokenize_by_script, texts)))
    clauses = [list(map(tokenize_by_script, CLAUSE_END_PATTERN.split(text))) for text in texts]
    clause_counts = Counter(chain.from_iterable(clauses))
    unassigned_counts = Counter(
        {ngram[0]: len(positions) for ngram, positions in occurrences.items() if len(ngram) == 1}
    )
    assigned_positions: set[WordPosition] = set()
    cues = []

    def is_phrase(ngram: Words, span_count: int) -> bool:
        positions = occurrences[ngram]
        part_counts = [max(len(occurrences[ngram[1:]]), len(occurrences[ngram[:-1]]))]
        if any(contains_phrase(clause, ngram) for clause in clauses[positions[0][0]]):
            part_counts += [unassigned_counts[word] for word in ngram]
        is_clause = clause_counts[ngram] >= MIN_COOCCURRENCE_FRACTION * len(positions)
        return is_clause or span_count >= MIN_COOCCURRENCE_FRACTION * min(part_counts)

    # Each multi-word n-gram is tested twice, because the other n-grams of its length may be
    # assigned the other occurrences of its words in between.
    ngrams = [*occurrences, *(ngram for ngram in occurrences if len(ngram) > 1)]
    for ngram in sorted(ngrams, key=len, reverse=True):
        positions = occurrences[ngram]
        spans = (
            [(text_index, start + i) for i in range(len(ngram))] for text_index, start in positions
        )
        unassigned_spans = [span for span in spans if assigned_positions.isdisjoint(span)]
        if len({span[0][0] // field_count for span in unassigned_spans}) < MIN_NGRAM_ROWS:
            continue
        if len(ngram) > 1 and not is_phrase(ngram, len(unassigned_spans)):
            continue
        assigned_positions.update(*unassigned_spans)
        unassigned_counts.subtract(ngram * len(unassigned_spans))
        row_indices = sorted({text_index // field_count for text_index, _ in positions})
        counts_by_field = Counter(text_index % field_count for text_index, _ in positions)
        cues.append(NgramCue(ngram, row_indices, counts_by_field.most_common(1)[0][0]))
    return sorted(cues, key=lambda cue: -len(cue.row_indices))


def _find_frequent_ngrams(texts: Sequence[Words]) -> dict[Words, list[WordPosition]]:
    """Map each n-gram that occurs at least `MIN_NGRAM_ROWS` times in `texts` to its starts."""
    occurrences: dict[Words, list[WordPosition]] = {}
    start_positions = [
        (text_index, start) for text_index, words in enumerate(texts) for start in range(len(words))
    ]
    for length in range(1, MAX_PHRASE_LENGTH + 1):
        candidates = defaultdict(list)
        for position in start_positions:
            text_index, start = position
            candidates[texts[text_index][start : start + length]].append(position)
        frequent_ngrams = {
            ngram: positions
            for ngram, positions in candidates.items()
            if len(ngram) == length and len(positions) >= MIN_NGRAM_ROWS
        }
        occurrences |= frequent_ngrams
        # Only a frequent n-gram can be the prefix of a longer frequent one.
        start_positions = list(chain.from_iterable(frequent_ngrams.values()))
    return occurrences
