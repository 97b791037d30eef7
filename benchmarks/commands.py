"""Measure the wall time, CPU time and peak memory of whole commands, with a pandas baseline."""

import argparse
import csv
import json
import sys
import tempfile
import time

import harness
import numpy as np
import pandas as pd
from harness import CFDEBIAS_COMMAND, BenchmarkResult

from cfdebias import Debiaser

CLASSES = ["entailment", "neutral", "contradiction"]
# A minimal equivalent of `apply`: read both files, take the argmax, and write a CSV file.
BASELINE_SCRIPT = """
import sys, pandas as pd
pairs = pd.read_json(sys.argv[1], lines=True)
logits = pd.read_csv(sys.argv[2])
pairs.assign(plain=logits.idxmax(axis=1)).to_csv(sys.argv[3], index=False)
"""
TextPairs = list[tuple[str, ...]]


def write_inputs(directory: str, pairs: TextPairs, row_count: int) -> tuple[str, str]:
    """Write a JSON Lines file of labeled pairs, and a CSV file of random logits.

    Args:
        directory: Directory for both files.
        pairs: Pairs to repeat as needed. The row index is added to each text, so that no cache hit
            makes cfdebias look faster.
        row_count: Number of rows to write.

    Returns:
        The paths of the pairs and of the logits.
    """
    rows_path = f"{directory}/{row_count}.jsonl"
    logits_path = f"{directory}/{row_count}.csv"
    with open(rows_path, "w") as file:
        for index in range(row_count):
            premise, hypothesis = pairs[index % len(pairs)]
            record = {
                "id": index,
                "premise": f"{premise} {index}",
                "hypothesis": f"{index} {hypothesis}",
                "label": CLASSES[index % 3],
            }
            file.write(json.dumps(record) + "\n")
    with open(logits_path, "w") as file:
        logits = np.random.default_rng(0).normal(size=(row_count, 3)).round(5)
        csv.writer(file).writerows([CLASSES, *logits.tolist()])
    return rows_path, logits_path


def convert_to_csv(jsonl_path: str) -> str:
    """Write the rows of `jsonl_path` to a CSV file in the same directory, and return its path."""
    csv_path = jsonl_path.replace(".jsonl", "-rows.csv")
    pd.read_json(jsonl_path, lines=True).to_csv(csv_path, index=False)
    return csv_path


def measure_latency(debiaser_path: str, pairs: TextPairs) -> BenchmarkResult:
    """Measure the CPU time of the debiaser at `debiaser_path` on each of `pairs` with logits."""
    debiaser = Debiaser.load(debiaser_path)
    logits = np.random.default_rng(0).normal(size=(len(pairs), 3)).tolist()
    latencies_ms = []
    for pair, row_logits in zip(pairs, logits, strict=True):
        logits_by_class = dict(zip(CLASSES, row_logits, strict=True))
        start_time = time.process_time()
        debiaser.predict(pair, logits_by_class)
        latencies_ms.append(1000 * (time.process_time() - start_time))
    return {
        "median_ms": np.median(latencies_ms),
        "percentile_99_ms": np.percentile(latencies_ms, 99),
    }


def measure_commands(
    options: argparse.Namespace, pairs: TextPairs, directory: str
) -> BenchmarkResult:
    """Measure each command that `options` selects, on inputs built from `pairs` in `directory`."""
    debiaser_path = f"{directory}/debiaser.json"
    output_path = f"{directory}/output.csv"
    other_version_command = ["env", f"PYTHONPATH={options.against}", *CFDEBIAS_COMMAND]
    other_debiaser_path = f"{directory}/other.json"
    results = {"help": harness.measure_command([*CFDEBIAS_COMMAND, "--help"], repeat_count=5)}

    rows_path, logits_path = write_inputs(directory, pairs, 9815)
    fit_arguments = ["fit", rows_path, "--logits", logits_path, "--task", "mnli", "-o"]
    results["fit_9815"] = harness.measure_command(
        [*CFDEBIAS_COMMAND, *fit_arguments, debiaser_path]
    )
    results["one_prediction"] = measure_latency(debiaser_path, pairs[:2000])
    if options.against:
        harness.measure_command([*other_version_command, *fit_arguments, other_debiaser_path])

    rows_path, logits_path = write_inputs(directory, pairs, 30_000)
    rows_path = str(harness.find_data_file(options.data_dir, "mnli", "hans") or rows_path)
    command = [*CFDEBIAS_COMMAND, "evaluate", debiaser_path, rows_path, "--logits", logits_path]
    results["evaluate_30000"] = harness.measure_command(command, repeat_count=3)

    for row_count in (options.rows // 10, options.rows):
        rows_path, logits_path = write_inputs(directory, pairs, row_count)
        input_path = convert_to_csv(rows_path) if options.csv else rows_path
        file_arguments = [input_path, "--logits", logits_path, "-o", output_path]
        command = [*CFDEBIAS_COMMAND, "apply", debiaser_path, *file_arguments]
        results[f"apply_{row_count}"] = harness.measure_command(command)
        if options.against:
            command = [*other_version_command, "apply", other_debiaser_path, *file_arguments]
            results[f"against_{row_count}"] = harness.measure_command(command)
        command = [sys.executable, "-c", BASELINE_SCRIPT, rows_path, logits_path, output_path]
        results[f"pandas_{row_count}"] = harness.measure_command(command)

    if not options.no_model:
        # A minimal model is enough to test whether memory grows with the row count.
        model_directory = f"{directory}/model"
        harness.save_random_classifier(model_directory, num_hidden_layers=1, hidden_size=12)
        for row_count in (options.rows // 25, options.rows // 5):
            rows_path, _ = write_inputs(directory, pairs, row_count)
            command = [*CFDEBIAS_COMMAND, "predict", rows_path, "--model", model_directory]
            results[f"predict_{row_count}"] = harness.measure_command([*command, "-o", output_path])
    return results


def main() -> None:
    """Measure the commands in a temporary directory, and print the results."""
    parser = harness.build_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="pairs for apply")
    parser.add_argument(
        "--against", metavar="SRC", help="also time apply in another version's src/"
    )
    parser.add_argument("--csv", action="store_true", help="pass CSV to apply instead of JSONL")
    parser.add_argument("--no-model", action="store_true", help="skip predict")
    options = parser.parse_args()
    pairs, data_source = harness.sample_mnli_pairs(options.data_dir, "train", 100_000)
    with tempfile.TemporaryDirectory() as directory:
        results = measure_commands(options, pairs, directory)
    harness.print_result(options, {"data": data_source, **results})


if __name__ == "__main__":
    main()
