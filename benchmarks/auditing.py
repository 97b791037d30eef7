"""Measure the wall time and peak memory of `cfdebias audit`, and the latency of debiasing one pair.

The audit's baseline is a minimal scikit-learn script: n-gram counts, and a chi-squared test of each
n-gram against the model's errors.
"""

import statistics
import sys
import tempfile
import time
import warnings

import harness
import numpy as np
import pandas as pd
from harness import CFDEBIAS_COMMAND, BenchmarkResult

from cfdebias import Debiaser
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.datasets import demo
from cfdebias.io import read_dataset

CLASSES = list(BUILT_IN_TASKS["mnli"].classes)
BASELINE_SCRIPT = """
import sys, pandas as pd
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import chi2
rows = pd.read_json(sys.argv[1], lines=True)
logits = pd.read_csv(sys.argv[2])
counts = CountVectorizer(ngram_range=(1, 3), min_df=20, binary=True).fit_transform(rows.hypothesis)
chi2(counts, logits.idxmax(axis=1) != rows.label)
"""


def generate_scored_rows(
    source_rows: pd.DataFrame, row_count: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Generate labeled pairs, and the logits of a simulated model with a negation shortcut.

    Args:
        source_rows: Pairs to repeat as needed. Each repetition gets a unique extra word.
        row_count: Number of pairs to generate.

    Returns:
        The pairs, and their logits with one column per class.
    """
    rows = source_rows.iloc[np.arange(row_count) % len(source_rows)].reset_index(drop=True)
    rows["hypothesis"] += " x" + rows.index.astype(str)
    logits = np.random.default_rng(0).normal(size=(row_count, 3))
    logits += 2.5 * (rows[["label"]].to_numpy() == CLASSES)
    logits[:, 2] += 2 * rows["hypothesis"].str.contains(r"\bn(?:o|ever)\b").to_numpy()
    return rows, pd.DataFrame(logits.round(4), columns=CLASSES)


def measure_latency(rows: pd.DataFrame, logits: pd.DataFrame) -> BenchmarkResult:
    """Time single-pair calls of a debiaser, each on a pair that it has not processed before.

    Args:
        rows: 9,000 labeled pairs. The debiaser is fitted on the first 5,000.
        logits: The model's logits for `rows`.

    Returns:
        The median and 99th percentile in milliseconds, for `predict` and `predict_proba`.
    """
    warnings.simplefilter("ignore")
    debiaser = Debiaser("mnli").fit(rows[:5000], logits[:5000])
    pairs = list(zip(rows["premise"], rows["hypothesis"], strict=True))
    indices_by_method = {"predict": range(5000, 7000), "predict_proba": range(7000, 9000)}
    results = {}
    for method_name, row_indices in indices_by_method.items():
        latencies_ms = []
        for row_index in row_indices:
            row_logits = [logits.iloc[row_index].tolist()]
            start_time = time.perf_counter()
            getattr(debiaser, method_name)([pairs[row_index]], row_logits)
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
        results[method_name] = {
            "median_ms": statistics.median(latencies_ms),
            "p99_ms": np.quantile(latencies_ms, 0.99),
        }
    return results


def main() -> None:
    """Measure the latency and two sizes of audit, and print the results."""
    parser = harness.build_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows of the larger audit")
    options = parser.parse_args()
    train_path = harness.find_data_file(options.data_dir, "mnli", "train")
    source = train_path or demo.generate_rows("mnli", "train", 50_000)
    pairs = read_dataset(source, BUILT_IN_TASKS["mnli"]).pair_frame[["first", "second", "label"]]
    source_rows = pairs.set_axis(["premise", "hypothesis", "label"], axis=1)
    results: BenchmarkResult = {
        "data": f"{len(source_rows):,} {'real' if train_path else 'generated'} MNLI pairs",
        "one_pair": measure_latency(*generate_scored_rows(source_rows, 9000)),
    }
    with tempfile.TemporaryDirectory() as directory:
        rows_path = f"{directory}/rows.jsonl"
        logits_path = f"{directory}/logits.csv"
        audit_command = [*CFDEBIAS_COMMAND, "audit", rows_path, "--logits", logits_path]
        audit_command += ["-o", f"{directory}/audit.html"]
        baseline_command = [sys.executable, "-c", BASELINE_SCRIPT, rows_path, logits_path]
        for row_count, repeat_count in ((10_000, 3), (options.rows, 1)):
            rows, logits = generate_scored_rows(source_rows, row_count)
            rows.to_json(rows_path, orient="records", lines=True)
            logits.to_csv(logits_path, index=False)
            results[f"audit_{row_count}"] = harness.measure_command(audit_command, repeat_count)
            results[f"peer_{row_count}"] = harness.measure_command(baseline_command, repeat_count)
    harness.print_result(options, results)


if __name__ == "__main__":
    main()
