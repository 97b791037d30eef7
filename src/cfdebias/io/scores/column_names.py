"""Parsing of a score column's name into an affix and a class name or class index."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import takewhile

from cfdebias.core.tasks import normalize_name

SCORE_TERMS = ("logit", "logprob", "probability", "probabilities", "proba", "prob", "score", "p")
# Prefixes and suffixes of a class, as in prob_neutral, neutral_logit, P(neutral) or LABEL_0.
SCORE_AFFIXES = frozenset(
    qualifier + term + plural
    for qualifier in ("", "pred", "predicted", "prediction", "label", "class", "output", "y")
    for term in ("", *SCORE_TERMS)
    for plural in ("", "s")
) - {"", "s"}
CLASS_INDEX_PATTERN = re.compile(r"(?:label|class)?([0-9]{1,9})")


@lru_cache(maxsize=4096)
def _split_affixes(name: str) -> tuple[tuple[str, str], ...]:
    """Return each split of `name` into one of `SCORE_AFFIXES`, or "", and a stem."""
    stripped_name = name.lstrip("._")  # As in .pred_neutral and __label__neutral.
    splits = [
        (affix, stripped_name[len(affix) :])
        for affix in SCORE_AFFIXES
        if stripped_name.startswith(affix)
    ]
    splits += [(affix, name[: -len(affix)]) for affix in SCORE_AFFIXES if name.endswith(affix)]
    splits = [(affix, stem.strip(" .:/=()[]")) for affix, stem in sorted(splits, reverse=True)]
    return (("", name), *((affix, stem) for affix, stem in splits if stem))


@lru_cache(maxsize=4096)
def parse_class_index(name: str) -> tuple[str, str] | None:
    """Parse the name of a numbered score column.

    Args:
        name: Normalized column name, such as "label2", "p2" or "2".

    Returns:
        The affix and the class index, such as ("p", "2"), or None if `name` is not numbered.
    """
    for affix, stem in _split_affixes(name):
        if (match := CLASS_INDEX_PATTERN.fullmatch(stem)) and (affix or name.isdecimal()):
            return affix, str(int(match[1]))
    return None


def normalize_column_name(header: object) -> str:
    """Return the key that a debiaser stores for `header`: its class index or normalized name."""
    name = normalize_name(header)
    match = parse_class_index(name)
    return match[1] if match else name


def parse_class_name(name: str, class_aliases: Mapping[str, str]) -> tuple[str, str] | None:
    """Parse the name of a score column that contains a class name.

    Args:
        name: Normalized column name, such as "probneutral".
        class_aliases: Class name by normalized alias.

    Returns:
        The affix and the class, such as ("prob", "neutral"), or None if `name` has no class.
    """
    splits = _split_affixes(name)
    if index_split := parse_class_index(name):
        splits += (index_split,)
    for affix, stem in splits:
        class_name = class_aliases.get(stem)
        # In a header, 0 is a column index and not the gold label 0, unless a class is named "0".
        if class_name is not None and (class_name == stem or not stem.isdecimal()):
            return affix, class_name
    return None


def is_abbreviation(prefix: str, name: str) -> bool:
    """Return whether `prefix` is a prefix of `name` with at least three characters."""
    return len(prefix) > 2 and name.startswith(prefix)


def strip_common_affix(headers: Sequence[str]) -> list[str]:
    """Derive class names from the headers of score columns.

    Args:
        headers: The original headers, such as "prob_GOOD" and "prob_BAD".

    Returns:
        The headers without any score prefix or suffix that is common to all. An uppercase header
        is converted to lowercase.
    """
    # A suffix is handled as a prefix of the reversed headers.
    for direction in (1, -1):
        positions = zip(*(header[::direction] for header in headers), strict=False)
        common_prefix = "".join(
            chars[0] for chars in takewhile(lambda chars: len(set(chars)) == 1, positions)
        )
        match = re.match(r".*[\W_]", common_prefix)
        if match and re.sub(r"[\W_]", "", match[0][::direction]).casefold() in SCORE_AFFIXES:
            stem_slice = slice(match.end(), -1 if match[0].endswith(("(", "[")) else None)
            headers = [header[::direction][stem_slice][::direction] for header in headers]
    return [header.lower() if header.isupper() else header for header in headers]
