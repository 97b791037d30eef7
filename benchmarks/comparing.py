"""Benchmark 40 labels: the gain of `--ignore auto`, and the confidence interval of `compare`.

The model predicts each text once, and the labeled sample is then drawn repeatedly from the gold
labels. Each case prints one line of JSON. Gains are in percentage points of accuracy.
"""

import argparse
import json
import warnings
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import pandas as pd
import subjects
from comparing_cases import SCENARIO_FACTORIES, ShiftScenario, build_unshifted_scenario
from edit_sets import extract_text_rows
from scipy import stats

from cfdebias import InputWarning, compare
from cfdebias.api.review import FIRST_ROUND_SIZE
from cfdebias.comparison.cue_ranking import predict_per_cue_prefix, select_best_prefix
from cfdebias.io import LoadSpec
from cfdebias.probing.call_budget import MAX_CALLS, sample_row_indices
from cfdebias.probing.drift import find_drift_candidates
from cfdebias.scorers.loading import build_lazy_model
from cfdebias.stats.paired_gain import PairedCounts

SELECTION_SAMPLE_COUNT = 40
INTERVAL_SAMPLE_COUNT = 1_000
compute_cached_interval = cache(PairedCounts.compute_confidence_interval)


def simulate_cue_selection(scenario: ShiftScenario, model: Any, seed: int) -> dict[str, Any]:
    """Run the steps of `--ignore auto`, and repeat the last one for each labeled sample.

    Args:
        scenario: The rows to search and to evaluate on.
        model: A `LazyModel` trained on `scenario.train`.
        seed: Seed of the labeled samples.

    Returns:
        The original held-out accuracy (`plain`), the gain from ignoring the true cues (`named`),
        the gain for each sample (`gains`), and the counts of drifted cues and of model calls.
    """
    _, scorer, _ = model.open_scorer(scenario.target[["text"]], LoadSpec())

    def predict_prefixes(rows: pd.DataFrame, cues: Sequence[str]) -> tuple[Any, Any]:
        """Return the predictions and their correctness on `rows`, for each prefix of `cues`."""
        predictions = predict_per_cue_prefix(scorer, extract_text_rows(rows), cues, max_calls=10**6)
        return predictions, np.take(scorer.classes, predictions) == rows["label"].to_numpy()

    def sample_rows(rows: pd.DataFrame) -> pd.DataFrame:
        indices = sample_row_indices(extract_text_rows(rows), MAX_CALLS, Random(0), source="")
        return rows.iloc[indices]

    target_rows = sample_rows(scenario.target)
    reference_rows = sample_rows(scenario.reference)
    drifted_cues, weak_cues = find_drift_candidates(
        scorer, extract_text_rows(target_rows), extract_text_rows(reference_rows)
    )
    ranked_cues = [*drifted_cues, *weak_cues]
    predictions, correct_mask = predict_prefixes(target_rows, ranked_cues)
    call_count = scorer.call_count
    row_gains = correct_mask.astype(int) - correct_mask[0]
    changed_indices = np.flatnonzero((predictions != predictions[0]).any(axis=0))
    rng = np.random.default_rng(seed)
    samples = (
        rng.permutation(changed_indices)[:FIRST_ROUND_SIZE] for _ in range(SELECTION_SAMPLE_COUNT)
    )
    prefix_lengths = [
        select_best_prefix(row_gains[:, sample], len(drifted_cues))[0] if len(sample) else 0
        for sample in samples
    ]
    _, held_out_correct_mask = predict_prefixes(scenario.held_out, ranked_cues)
    _, oracle_correct_mask = predict_prefixes(scenario.held_out, scenario.drifted_cues)
    accuracies = 100 * held_out_correct_mask.mean(axis=1)
    return {
        "plain": accuracies[0],
        "named": 100 * oracle_correct_mask[-1].mean() - accuracies[0],
        "gains": accuracies[prefix_lengths] - accuracies[0],
        "called broken": len(drifted_cues),
        "calls": call_count,
    }


def evaluate_cue_selection(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the result of `--ignore auto` in each scenario, over `options.splits` random splits."""
    data_directory = options.data / "other-data"
    for name, build_scenario in SCENARIO_FACTORIES.items():
        shift_type, _, case = name.partition(": ")
        minilm_directory = None
        if options.models:
            if shift_type != "reversed":
                continue
            minilm_directory = subjects.train_minilm_if_missing(
                data_directory, options.models, case, seed=1
            )
        split_results = []
        for seed in range(1, options.splits + 1):
            scenario = build_scenario(data_directory, seed)
            model_spec = minilm_directory or subjects.train_tfidf_model(scenario.train)
            model = build_lazy_model(model_spec, cache=options.cache)
            split_results.append(simulate_cue_selection(scenario, model, seed))
        metrics = pd.DataFrame(split_results)
        gains = np.concatenate(metrics.pop("gains"))
        drifted_counts = metrics.pop("called broken").tolist()
        yield {
            "case": name,
            **metrics.mean(),
            "auto": gains.mean(),
            "worst": gains.min(),
            "called broken": drifted_counts,
        }


def iter_model_pairs(data_root: Path) -> Iterator[tuple[str, Any, Any, Any]]:
    """Yield a name, labeled rows, an old model and a new model for each case in `data_root`."""
    logits_directory = data_root / "logits/bert-base-mnli"
    for split in ("dev_mismatched", "snli_hard"):
        yield (
            f"two seeds of BERT-base: {split}",
            data_root / f"data/mnli/{split}.jsonl.gz",
            logits_directory / f"seed1/{split}.csv.gz",
            logits_directory / f"seed2/{split}.csv.gz",
        )
    data_directory = data_root / "other-data"
    train_rows = subjects.read_split(data_directory, "banking77", "train")
    yield (
        "more rows: Banking77",
        subjects.read_split(data_directory, "banking77", "test"),
        subjects.train_tfidf_model(train_rows.sample(frac=0.6, random_state=0)),
        subjects.train_tfidf_model(train_rows),
    )
    scenario = build_unshifted_scenario("comments", data_directory, seed=0)
    yield (
        "more rows: comments",
        pd.concat([scenario.reference, scenario.target, scenario.held_out]),
        subjects.train_tfidf_model(scenario.train.sample(frac=0.7, random_state=0)),
        subjects.train_tfidf_model(scenario.train),
    )


def evaluate_intervals(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the interval's coverage and width for each model pair in `options.data`.

    Each pair is evaluated on its real rows, and again with as many unchanged rows as make a tenth
    of the predictions change.
    """
    for name, rows, old_model, new_model in iter_model_pairs(options.data):
        comparison = compare(rows, old_model, new_model)
        changed_row_gains = comparison.changes["gain"].to_numpy()
        for row_count in (comparison.rows, 10 * comparison.changed):
            yield {"case": name, **simulate_intervals(changed_row_gains, row_count)}


def simulate_intervals(changed_row_gains: np.ndarray, row_count: int) -> dict[str, Any]:
    """Compute the confidence interval of the gain for many labeled samples of the changed rows.

    Args:
        changed_row_gains: 1 (fixed), -1 (regressed) or 0 for each row whose prediction changed.
        row_count: Number of rows, including the unchanged ones.

    Returns:
        The coverage (`held`) and mean width, and the number of labels on uniformly sampled rows
        that give the same width, with this interval and with a normal approximation.
    """
    rng = np.random.default_rng(0)
    changed_count = len(changed_row_gains)
    intervals = []
    for _ in range(INTERVAL_SAMPLE_COUNT):
        sample = rng.permutation(changed_row_gains)[:FIRST_ROUND_SIZE]
        counts = PairedCounts(
            row_count=row_count,
            changed_count=changed_count,
            sampled_count=FIRST_ROUND_SIZE,
            labeled_count=FIRST_ROUND_SIZE,
            fixed_count=(sample > 0).sum(),
            regressed_count=(sample < 0).sum(),
        )
        intervals.append(compute_cached_interval(counts))
    lower_bounds, upper_bounds = np.array(intervals).T
    width = np.mean(upper_bounds - lower_bounds)
    row_gains = np.pad(changed_row_gains, (0, row_count - changed_count))
    gain = 100 * row_gains.mean()
    return {
        "rows": row_count,
        "changed": 100 * changed_count / row_count,
        "gain": gain,
        "held": 100 * np.mean((lower_bounds <= gain) & (gain <= upper_bounds)),
        "wrong verdicts": 100 * np.mean(upper_bounds < 0 if gain > 0 else lower_bounds > 0),
        "width": width,
        "random labels": find_equivalent_sample_size(row_gains, width),
        "random labels, normal": (200 * stats.norm.isf(0.025) * row_gains.std() / width) ** 2,
    }


def find_equivalent_sample_size(row_gains: np.ndarray, width: float) -> int:
    """Find the size of a uniform sample of `row_gains` whose exact interval has mean `width`."""

    def compute_negative_width(sample_size: int) -> float:
        """Return minus the mean width at `sample_size`, since `bisect` needs an increasing key."""
        negative_widths = []
        for sample in np.random.default_rng(0).choice(row_gains, (200, sample_size)):
            changed_count = (sample != 0).sum()
            counts = PairedCounts(
                row_count=sample_size,
                changed_count=changed_count,
                sampled_count=changed_count,
                labeled_count=changed_count,
                fixed_count=(sample > 0).sum(),
                regressed_count=(sample < 0).sum(),
            )
            lower_bound, upper_bound = compute_cached_interval(counts)
            negative_widths.append(lower_bound - upper_bound)
        return float(np.mean(negative_widths))

    return bisect(range(1024), -width, lo=FIRST_ROUND_SIZE, key=compute_negative_width)


BENCHMARKS = {"auto": evaluate_cue_selection, "interval": evaluate_intervals}


def main() -> None:
    """Run the requested benchmark, and print one line of JSON for each result."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory with data/, other-data/ and logits/")
    parser.add_argument("case", choices=BENCHMARKS)
    parser.add_argument(
        "--models",
        type=Path,
        help="for auto: use MiniLM-L6 on Shortcut Maze, trained into this directory if missing",
    )
    parser.add_argument("--cache", type=Path, help="cache file for those models' predictions")
    parser.add_argument("--splits", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore", InputWarning)
    for result in BENCHMARKS[options.case](options):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
