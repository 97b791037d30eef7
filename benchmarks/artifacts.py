"""Benchmark the dataset audit: findings, false-positive rate, cost, and the suggested command.

    python benchmarks/artifacts.py DATA_ROOT [known shuffled speed planted]

DATA_ROOT contains data/{mnli,fever} and other-data/{banking77,sentiment}. The speed baseline is a
scikit-learn script: a chi-squared test of n-grams, and a linear model of each field.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

import harness
import numpy as np
import pandas as pd
from harness import CFDEBIAS_COMMAND, BenchmarkResult

from cfdebias import audit

INJECTED_WORD = "tuesday"
NLI_COLUMNS = ["premise", "hypothesis", "label"]
BASELINE_SCRIPT = """
import sys, pandas as pd
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import chi2
from sklearn.svm import LinearSVC
rows = pd.read_json(sys.argv[1], lines=True)
counts = CountVectorizer(ngram_range=(1, 3), min_df=20, binary=True).fit_transform(rows.hypothesis)
chi2(counts, rows.label)
train_size = len(rows) * 4 // 5
for field in ("premise", "hypothesis"):
    features = TfidfVectorizer(ngram_range=(1, 2)).fit_transform(rows[field])
    model = LinearSVC(C=0.25, tol=0.01).fit(features[:train_size], rows.label[:train_size])
    model.predict(features[train_size:])
"""


def read_rows(data_root: Path, name: str) -> pd.DataFrame:
    """Read `<data_root>/<name>.jsonl.gz`."""
    return pd.read_json(data_root / f"{name}.jsonl.gz", lines=True)


def find_known_artifacts(data_root: Path, work_directory: Path) -> BenchmarkResult:
    """Audit `data_root` for MNLI's and FEVER's published artifacts, and Banking77's leakage."""
    results: BenchmarkResult = {}
    for task in ("mnli", "fever"):
        findings = audit(data_root / f"data/{task}/train.jsonl.gz")
        top_cues = findings.groupby("label")["name"].agg(lambda names: list(names[:12]))
        metadata = {
            key: findings.attrs[key] for key in ("rows", "alone", "majority", "copies", "conflicts")
        }
        results[task] = metadata | top_cues.to_dict()
    test_path = data_root / "other-data/banking77/test.jsonl.gz"
    train_path = data_root / "other-data/banking77/train.jsonl.gz"
    results["banking77_leaked"] = audit(test_path, against=train_path).attrs["leaked"]
    return results


def count_false_positives(data_root: Path, work_directory: Path) -> BenchmarkResult:
    """Count the audits with a finding, over 40 label permutations of MNLI dev in `data_root`."""
    rows = read_rows(data_root, "data/mnli/dev_matched")[NLI_COLUMNS]
    audits = (
        audit(rows.assign(label=np.random.default_rng(seed).permutation(rows["label"])))
        for seed in range(40)
    )
    false_positive_count = sum(not findings.empty for findings in audits)
    return {"rows": len(rows), "audits_of_40_that_find_anything": false_positive_count}


def measure_speed(data_root: Path, work_directory: Path) -> BenchmarkResult:
    """Time the audit of MNLI train in `data_root`, and of ten times its rows, in `work_directory`.

    Each repetition of a row gets a different extra word, so that it is not a duplicate.
    """
    original_rows = read_rows(data_root, "data/mnli/train")[NLI_COLUMNS]
    repeated_rows = pd.concat([original_rows] * 10, ignore_index=True)
    for field in ("premise", "hypothesis"):
        repeated_rows[field] += " x" + (repeated_rows.index % 50_021).astype(str)
    rows_path = str(work_directory / "rows.jsonl")
    report_path = str(work_directory / "audit.html")
    results = {}
    for rows in (original_rows, repeated_rows):
        rows.to_json(rows_path, orient="records", lines=True)
        audit_command = [*CFDEBIAS_COMMAND, "audit", rows_path, "-o", report_path]
        results[f"audit_{len(rows)}"] = harness.measure_command(audit_command)
        if rows is original_rows:
            baseline_command = [sys.executable, "-c", BASELINE_SCRIPT, rows_path]
            results[f"peer_{len(rows)}"] = harness.measure_command(baseline_command)
    return results


def inject_word(rows: pd.DataFrame, label: str, rng: Random) -> pd.DataFrame:
    """Insert `INJECTED_WORD` at a position drawn from `rng` in half of the `rows` with `label`."""

    def build_text(row: pd.Series) -> str:
        words = row["text"].split()
        if row["label"] == label and rng.random() < 0.5:
            words.insert(rng.randint(0, len(words)), INJECTED_WORD)
        return " ".join(words)

    return rows.assign(text=rows.apply(build_text, axis=1))[["text", "label"]]


def evaluate_suggested_command(data_root: Path, work_directory: Path) -> BenchmarkResult:
    """Inject a shortcut into SST-2, and run the training command that the audit suggests.

    Args:
        data_root: Directory that contains `other-data/`.
        work_directory: Directory for the training file and the models.

    Returns:
        The accuracies of the suggested command (`printed`) and of the same command without its
        bias model (`plain`), and the fraction of the lost accuracy that the former recovers.
    """

    def run_cfdebias(*arguments: str) -> str:
        command = [*CFDEBIAS_COMMAND, *arguments]
        return subprocess.check_output(command, cwd=work_directory, text=True)

    train_rows = read_rows(data_root, "other-data/sentiment/sst2_train")
    dev_rows = read_rows(data_root, "other-data/sentiment/sst2_dev")
    inject_word(train_rows, "negative", Random(0)).to_csv(work_directory / "train.csv", index=False)
    test_sets = {"clean": dev_rows, "reversed": inject_word(dev_rows, "positive", Random(1))}
    output_lines = run_cfdebias("audit", "train.csv").splitlines()
    suggested_arguments = shlex.split(output_lines[-1])[1:]
    encoder_index = suggested_arguments.index("--encoder")
    baseline_arguments = suggested_arguments[:2] + suggested_arguments[encoder_index:]
    results: BenchmarkResult = {
        "first": output_lines[output_lines.index("") + 2].split()[0],
        "command": output_lines[-1],
    }
    for name, arguments in {"plain": baseline_arguments, "printed": suggested_arguments}.items():
        run_cfdebias(*arguments)
        model_directory = work_directory / arguments[-1]
        results[name] = {
            split: audit(rows[["text", "label"]], model=model_directory).attrs["accuracy"]
            for split, rows in test_sets.items()
        }
    accuracy_drop = results["plain"]["clean"] - results["plain"]["reversed"]
    accuracy_gain = results["printed"]["reversed"] - results["plain"]["reversed"]
    results["won_back"] = accuracy_gain / accuracy_drop
    return results


BENCHMARKS = {
    "known": find_known_artifacts,
    "shuffled": count_false_positives,
    "speed": measure_speed,
    "planted": evaluate_suggested_command,
}


def main() -> None:
    """Run the requested benchmarks, and print one line of JSON for each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("parts", nargs="*", default=list(BENCHMARKS))
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as work_directory:
            result = BENCHMARKS[name](options.data_root, Path(work_directory))
            print(json.dumps({name: result}), flush=True)


if __name__ == "__main__":
    main()
