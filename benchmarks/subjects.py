"""Datasets and models for the probing, comparison and repair benchmarks.

In this module `data_directory` is the test data's `other-data/`, and `case` is a key of
`BENCHMARK_CASES`.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline


class BenchmarkCase(NamedTuple):
    """A dataset of single texts.

    Attributes:
        path_prefix: Start of each split's path, relative to the data directory.
        epoch_count: Epochs for which MiniLM-L6 is fine-tuned on the dataset.
    """

    path_prefix: str
    epoch_count: int


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
NLI_MINILM = "cross-encoder/nli-MiniLM2-L6-H768"
BENCHMARK_CASES = {
    "word": BenchmarkCase("maze/word_", epoch_count=5),
    "synonyms": BenchmarkCase("maze/synonyms_", epoch_count=5),
    "tone": BenchmarkCase("maze/tone_", epoch_count=5),
    "bios": BenchmarkCase("bios/", epoch_count=1),
    "banking77": BenchmarkCase("banking77/", epoch_count=5),
}
SYNONYM_PHRASES = (
    "candidly, directly speaking, frankly speaking, honestly, if i'm being honest, "
    "in plain terms, in truth, plainly speaking, speaking candidly, to be direct, "
    "to be frank, to be honest, to come clean, to put it frankly, to tell the truth"
)
# The cues that the authors of Shortcut Maze injected, in the syntax of --ignore.
INJECTED_CUES = {
    "word": ["word:honestly"],
    "synonyms": [
        f"{'phrase' if ' ' in cue else 'word'}:{cue}" for cue in SYNONYM_PHRASES.split(", ")
    ],
}


def get_split_path(data_directory: Path, case: str, split: str) -> Path:
    """Return the path of `split` of `case` in `data_directory`."""
    return data_directory / f"{BENCHMARK_CASES[case].path_prefix}{split}.jsonl.gz"


def read_split(data_directory: Path, case: str, split: str) -> pd.DataFrame:
    """Read `split` of `case` from `data_directory`."""
    return pd.read_json(get_split_path(data_directory, case, split), lines=True, dtype=False)


def split_indices_in_half(row_count: int, seed: int) -> list[np.ndarray]:
    """Split `range(row_count)` into two random halves by `seed`.

    Shortcut Maze's test and reversed splits have the same texts, so disjoint halves avoid leakage.
    """
    return np.array_split(np.random.default_rng(seed).permutation(row_count), 2)


def train_tfidf_model(train_rows: pd.DataFrame) -> Any:
    """Fit TF-IDF and logistic regression to the `text` and `label` columns of `train_rows`."""
    model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=10, max_iter=1000))
    return model.fit(train_rows["text"], train_rows["label"])


def train_minilm_if_missing(
    data_directory: Path, models_directory: Path, case: str, seed: int
) -> Path:
    """Fine-tune MiniLM-L6 on a dataset, unless the model already exists.

    Args:
        data_directory: Directory that contains the dataset.
        models_directory: Parent directory of the trained models.
        case: Key of `BENCHMARK_CASES`.
        seed: Training seed.

    Returns:
        The model's directory, `<models_directory>/<case>-seed<seed>`.
    """
    model_directory = models_directory / f"{case}-seed{seed}"
    if not any((model_directory / name).exists() for name in ("config.json", "cfdebias.json")):
        train_path = get_split_path(data_directory, case, "train")
        validation_path = get_split_path(data_directory, case, "dev")
        command = [sys.executable, "-m", "cfdebias", "train", str(train_path)]
        command += ["--validation", str(validation_path), "-o", str(model_directory)]
        command += ["--encoder", MINILM, "--learning-rate", "1e-4"]
        command += ["--epochs", str(BENCHMARK_CASES[case].epoch_count), "--seed", str(seed)]
        subprocess.run(command, check=True)
    return model_directory
