"""Time feature extraction and bias model fitting at the paper's dataset sizes and a tenth of them.

The baseline is scikit-learn's bag of words: CountVectorizer on both texts, and LogisticRegression.
"""

import json
import sys
import tempfile
from pathlib import Path

import harness
from harness import CFDEBIAS_COMMAND, BenchmarkResult

from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.datasets import demo
from cfdebias.io import read_dataset

PAPER_ROW_COUNTS = {"mnli": 392_702, "fever": 242_911}
BASELINE_SCRIPT = """
import sys, pandas as pd, scipy.sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
pairs = pd.read_json(sys.argv[1], lines=True)
vectorizer = CountVectorizer(ngram_range=(1, 2), max_features=300)
counts = [vectorizer.fit_transform(pairs[field]) for field in ("first", "second")]
LogisticRegression().fit(scipy.sparse.hstack(counts), pairs["label"])
"""


def write_pairs(output_path: Path, task: str, row_count: int, data_directory: str | None) -> str:
    """Write a task's training pairs as JSON Lines, repeating them as needed.

    Repetitions are too far apart to hit any cache in cfdebias.

    Args:
        output_path: File to write.
        task: Name of a built-in task.
        row_count: Number of rows to write.
        data_directory: Directory of real datasets, or None to generate the pairs.

    Returns:
        A description of the pairs' source.
    """
    train_path = harness.find_data_file(data_directory, task, "train")
    source = train_path or demo.generate_rows(task, "train", 50_000)
    pairs = read_dataset(source, BUILT_IN_TASKS[task]).pair_frame
    records = pairs[["first", "second", "label"]].to_dict("records")
    with output_path.open("w") as file:
        file.writelines(json.dumps(records[i % len(records)]) + "\n" for i in range(row_count))
    return f"{len(records):,} {'real' if train_path else 'generated'} rows, repeated as needed"


def main() -> None:
    """Measure `fit-bias` and the baseline on each task, and print the results."""
    options = harness.build_argument_parser(__doc__).parse_args()
    results: BenchmarkResult = {}
    with tempfile.TemporaryDirectory() as directory:
        pairs_path = Path(directory, "pairs.jsonl")
        baseline_command = [sys.executable, "-c", BASELINE_SCRIPT, str(pairs_path)]
        for task, paper_row_count in PAPER_ROW_COUNTS.items():
            fit_command = [*CFDEBIAS_COMMAND, "fit-bias", str(pairs_path), "--task", task]
            fit_command += ["--features", "as_released", "-o", f"{directory}/model.json"]
            for row_count in (paper_row_count // 10, paper_row_count):
                results[f"{task}_data"] = write_pairs(pairs_path, task, row_count, options.data_dir)
                results[f"{task}_{row_count}"] = harness.measure_command(fit_command)
            results[f"{task}_{paper_row_count}_peer"] = harness.measure_command(baseline_command)
    harness.print_result(options, results)


if __name__ == "__main__":
    main()
