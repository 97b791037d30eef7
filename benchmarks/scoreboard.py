"""Compare plain inference, TE, log-TE and the guarded query on NLI test sets, from saved logits.

Every method is fitted on MNLI dev matched. Each logits directory contains <model>/<seed>/<split>.*.
"""

import argparse
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from score_tables import format_markdown_table

from cfdebias import Debiaser, InputWarning
from cfdebias.core.dataset import TextDataset
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.io import read_dataset
from cfdebias.render.tables import SIGNED_FORMAT, NumericCell, TableCell

# The `Debiaser` arguments of each method, by title.
INFERENCE_METHODS: dict[str, dict[str, Any]] = {
    "TE": {"query": "te"},
    "log-TE": {"query": "log_te"},
    "Guarded": {},
}
TEST_SET_TITLES = {
    "hans": "HANS",
    "dev_mismatched": "MNLI dev-mm",
    "snli_dev": "SNLI dev",
    "snli_hard": "SNLI-hard",
    "breaking_nli": "Breaking NLI",
    "stress_length": "Stress: length",
    "stress_negation": "Stress: negation",
    "sick": "SICK",
    "med": "MED",
    "rte": "RTE",
    "negated_mnli": "Negated MNLI",
    "qags": "QAGS",
}
CALIBRATION_TITLE = "… its calibration error (lower is better)"
GROUP_NEGATION_WORDS = {"no", "never", "nobody", "nothing"}  # Sagawa et al. (2020)
CALIBRATION_BIN_COUNT = 15


def tokenize_texts(texts: pd.Series) -> list[list[str]]:
    """Split `texts` into lowercase words.

    This is independent of cfdebias, so that its features do not define the slices that test them.
    """
    return [re.findall(r"\w+", text.lower()) for text in texts]


def iter_slice_accuracies(
    split: str, pairs: pd.DataFrame, correct_mask: pd.Series
) -> Iterator[tuple[str, int, float]]:
    """Yield the accuracy on a test set and on its slices.

    Args:
        split: Key of `TEST_SET_TITLES`.
        pairs: The split's `first`, `second` and `label` columns.
        correct_mask: Whether each prediction is correct.

    Yields:
        Each slice's title, row count, and accuracy in percent.
    """
    entailment_mask = pairs["label"] == "entailment"
    slice_masks = {TEST_SET_TITLES[split]: np.ones(len(pairs), bool)}
    if split == "hans":
        slice_masks["… its entailed half"] = entailment_mask
    if split == "dev_mismatched":
        hypotheses = tokenize_texts(pairs["second"])
        token_pairs = list(zip(tokenize_texts(pairs["first"]), hypotheses, strict=True))
        overlap_mask = np.array(
            [set(hypothesis) <= set(premise) for premise, hypothesis in token_pairs]
        )
        identical_mask = np.array([premise == hypothesis for premise, hypothesis in token_pairs])
        slice_masks["… its entailments whose words all occur"] = entailment_mask & overlap_mask
        slice_masks["… its identical pairs"] = identical_mask
    for title, slice_mask in slice_masks.items():
        yield title, int(slice_mask.sum()), 100 * correct_mask[slice_mask].mean()
    if split == "dev_mismatched":
        negation_mask = np.array(
            [not GROUP_NEGATION_WORDS.isdisjoint(words) for words in hypotheses]
        )
        groups = correct_mask.groupby([negation_mask, pairs["label"]])
        title = "… its worst group of negation × label"
        yield title, groups.size().min(), 100 * groups.mean().min()


def is_prediction_correct(predictions: pd.Series, labels: pd.Series) -> pd.Series:
    """Compare `predictions` with `labels`, where `non-entailment` matches both other classes."""
    return (predictions == labels) | ((labels == "non-entailment") & (predictions != "entailment"))


def expected_calibration_error(confidences: np.ndarray, correct_mask: pd.Series) -> float:
    """Compute the ECE of `confidences` against `correct_mask`, with bins of equal width."""
    bin_indices = (confidences * CALIBRATION_BIN_COUNT).astype(int)
    bin_indices = np.minimum(bin_indices, CALIBRATION_BIN_COUNT - 1)
    bin_errors = np.bincount(bin_indices, weights=correct_mask - confidences)
    return float(np.abs(bin_errors).sum() / len(correct_mask))


def score_run(
    run_directory: Path, datasets: dict[str, TextDataset]
) -> Iterator[tuple[str, int, str, float]]:
    """Fit and evaluate each inference method on the logits of one model and seed.

    Args:
        run_directory: Directory with a logits file for `dev_matched` and for any test sets.
        datasets: Labeled rows, by split name.

    Yields:
        A slice's title and row count, the method's title, and the metric in percent.
    """
    logits_paths = {path.name.split(".")[0]: path for path in run_directory.iterdir()}
    test_splits = [split for split in TEST_SET_TITLES if split in logits_paths]
    for method, debiaser_options in INFERENCE_METHODS.items():
        debiaser = Debiaser("mnli", **debiaser_options)
        debiaser.fit(datasets["dev_matched"], logits_paths["dev_matched"])
        for split in test_splits:
            predictions = debiaser.explain(datasets[split], logits_paths[split])
            pairs = datasets[split].pair_frame
            for method_title, column in ((method, "debiased"), ("Plain", "plain")):
                correct_mask = is_prediction_correct(predictions[column], pairs["label"])
                for title, row_count, accuracy in iter_slice_accuracies(split, pairs, correct_mask):
                    yield title, row_count, method_title, accuracy
                if split == "dev_mismatched":
                    if column == "debiased":
                        probs = debiaser.predict_proba(datasets[split], logits_paths[split])
                        confidences = probs.max(axis=1)
                    else:
                        confidences = predictions["plain_probability"].to_numpy()
                    error = 100 * expected_calibration_error(confidences, correct_mask)
                    yield CALIBRATION_TITLE, len(confidences), method_title, error


def iter_table_rows(
    model_directory: Path, datasets: dict[str, TextDataset]
) -> Iterator[list[TableCell]]:
    """Yield a heading, then a row for each slice of `datasets`, over `model_directory`'s seeds."""
    run_directories = sorted(model_directory.iterdir())
    records = [
        (run_directory.name, *record)
        for run_directory in run_directories
        for record in score_run(run_directory, datasets)
    ]
    scores = pd.DataFrame(records, columns=["seed", "slice", "row_count", "method", "value"])
    run_count = len(run_directories)
    yield [f"**{model_directory.name}**, {run_count} model{'s' if run_count > 1 else ''}"]
    for (title, row_count), slice_scores in scores.groupby(["slice", "row_count"], sort=False):
        seed_scores = slice_scores.pivot_table("value", index="seed", columns="method")
        original_scores = seed_scores["Plain"]
        gain_cells = (
            NumericCell.from_values(
                seed_scores[method] - original_scores, format_spec=SIGNED_FORMAT
            )
            for method in INFERENCE_METHODS
        )
        yield [title, f"{row_count:,}", NumericCell.from_values(original_scores), *gain_cells]


def main() -> None:
    """Print the scoreboard for all models in the logits directories."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("logits_dirs", type=Path, nargs="+")
    options = parser.parse_args()
    warnings.simplefilter("ignore", InputWarning)
    datasets = {
        split: read_dataset(path, BUILT_IN_TASKS["mnli"])
        for split in ("dev_matched", *TEST_SET_TITLES)
        for path in options.data_dir.glob(f"mnli/{split}.*")
    }
    table_rows = [
        row
        for logits_directory in options.logits_dirs
        for model_directory in sorted(logits_directory.glob("*/"))
        for row in iter_table_rows(model_directory, datasets)
    ]
    headers = ["Test set", "Rows", "Plain", *(f"Change: {method}" for method in INFERENCE_METHODS)]
    print(format_markdown_table(table_rows, headers))


if __name__ == "__main__":
    main()
