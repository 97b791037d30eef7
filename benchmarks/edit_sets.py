"""Evaluation sets for the edits (perturbations), and for models repaired with them."""

from pathlib import Path

import pandas as pd

MALE_PATTERN = r"(?i)\b(?:man|men|boys?)\b"
FEMALE_PATTERN = r"(?i)\b(?:woman|women|girls?)\b"


def read_jsonl(path: Path) -> pd.DataFrame:
    """Read the JSON Lines file at `path` without inferring column types."""
    return pd.read_json(path, lines=True, dtype=False)


def extract_text_rows(frame: pd.DataFrame) -> list[tuple[str, ...]]:
    """Return `(text,)` or `(premise, hypothesis)` for each row of `frame`."""
    columns = ["text"] if "text" in frame else ["premise", "hypothesis"]
    return list(frame[columns].itertuples(index=False, name=None))


def load_gender_contrast_pairs(data_root: Path) -> pd.DataFrame:
    """Load the SNLI dev pairs whose two texts mention opposite genders.

    Args:
        data_root: Directory that contains `data/`.

    Returns:
        The pairs in which one text mentions only men or boys, and the other only women or girls.
    """
    pairs = read_jsonl(data_root / "data/mnli/snli_dev.jsonl.gz")
    texts = pairs[["premise", "hypothesis"]]
    male_mask = texts.apply(lambda column: column.str.contains(MALE_PATTERN))
    female_mask = texts.apply(lambda column: column.str.contains(FEMALE_PATTERN))
    male_only_mask = male_mask & ~female_mask
    female_only_mask = female_mask & ~male_mask
    return pairs[male_only_mask.any(axis=1) & female_only_mask.any(axis=1)]


def load_identity_templates(data_root: Path) -> pd.DataFrame:
    """Load 1,000 of Dixon et al.'s identity template sentences.

    Args:
        data_root: Directory that contains `other-data/`.

    Returns:
        The columns `text`, `term` and `label` (`toxic` or `not_toxic`).
    """
    return read_jsonl(data_root / "other-data/identity/templates.jsonl.gz")
