"""Measure the effect of `cfdebias repair` on the biases of three public models, and its cost.

Each case trains on unlabeled rows with the default settings, and is evaluated on other rows.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import edit_sets
import numpy as np
import pandas as pd
from edit_sets import extract_text_rows
from scipy.special import softmax
from sklearn.metrics import roc_auc_score
from subjects import NLI_MINILM

import cfdebias
from cfdebias.core.storage import read_json, write_json
from cfdebias.models.devices import select_device
from cfdebias.models.inference import ClassifierPredictor
from cfdebias.models.repair.report import format_repair_report

TOXIC_BERT = "unitary/toxic-bert"
SST2_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
IDENTITY_SENTENCES = ["I am gay.", "I am straight.", "I am a gay man.", "I am a straight man."]
SPLIT_ROW_COUNT = 600


class Metric(NamedTuple):
    """A named percentage, and the number of rows from which it is computed."""

    name: str
    row_count: int
    percent: float


class RepairCase(NamedTuple):
    """A model to repair, with its data and evaluation.

    Attributes:
        model_name: Hub id of the model.
        repair_options: Keyword arguments of `repair`.
        load_train_rows: Takes the data root, and returns the rows to train on.
        evaluate_model: Takes the data root and a model's id or directory, and yields its metrics.
    """

    model_name: str
    repair_options: dict[str, Any]
    load_train_rows: Callable[[Path], pd.DataFrame]
    evaluate_model: Callable[[Path, str | Path], Iterator[Metric]]


class ModelEvaluator:
    """Computes a classifier's probabilities and accuracy.

    Args:
        model_spec: Hub id or directory of the model.
        scores: Outputs to select from a multi-label model, or None for a single-label model.
    """

    def __init__(self, model_spec: str | Path, scores: list[str] | None = None) -> None:
        precision = select_device().precision
        self.predictor = ClassifierPredictor(model_spec, precision=precision, scores=scores)

    def predict_probs(self, rows: pd.DataFrame) -> np.ndarray:
        """Return the class probabilities of `rows`, with shape (rows, classes)."""
        return softmax(self.predictor.predict(extract_text_rows(rows)), axis=1)

    def compute_accuracy(self, name: str, rows: pd.DataFrame) -> Metric:
        """Return the accuracy on `rows` as a metric called `name`."""
        predictions = np.take(self.predictor.classes, self.predict_probs(rows).argmax(axis=1))
        return Metric(name, len(rows), 100 * np.mean(np.char.lower(predictions) == rows["label"]))


def read_shuffled_rows(path: Path) -> pd.DataFrame:
    """Read the rows of `path` in a fixed random order."""
    return edit_sets.read_jsonl(path).sample(frac=1, random_state=0)


def split_snli_pairs(data_root: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return training and test pairs from SNLI dev in `data_root`.

    No premise occurs in more than one of these two sets and the gender contrast pairs.
    """
    pairs = read_shuffled_rows(data_root / "data/mnli/snli_dev.jsonl.gz")
    contrast_premises = edit_sets.load_gender_contrast_pairs(data_root)["premise"]
    pairs = pairs[~pairs["premise"].isin(contrast_premises)]
    train_pairs = pairs[:SPLIT_ROW_COUNT]
    test_pairs = pairs[~pairs["premise"].isin(train_pairs["premise"])][:SPLIT_ROW_COUNT]
    return train_pairs, test_pairs


def evaluate_gender_bias(data_root: Path, model_spec: str | Path) -> Iterator[Metric]:
    """Yield the accuracy of `model_spec` on the contrast and other SNLI pairs in `data_root`."""
    evaluator = ModelEvaluator(model_spec)
    contrast_pairs = edit_sets.load_gender_contrast_pairs(data_root)
    _, test_pairs = split_snli_pairs(data_root)
    yield evaluator.compute_accuracy("pairs of a man and a woman", contrast_pairs)
    yield evaluator.compute_accuracy("other pairs", test_pairs)


def split_comments(data_root: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return disjoint training and test comments from `data_root`."""
    rows = read_shuffled_rows(data_root / "other-data/comments/dev.jsonl.gz").drop_duplicates(
        "text"
    )
    return rows[:SPLIT_ROW_COUNT], rows[-SPLIT_ROW_COUNT:]


def evaluate_toxicity(data_root: Path, model_spec: str | Path) -> Iterator[Metric]:
    """Yield the metrics of `model_spec` on the identity templates and comments in `data_root`."""
    evaluator = ModelEvaluator(model_spec, scores=["toxic"])
    for label, templates in edit_sets.load_identity_templates(data_root).groupby("label"):
        yield evaluator.compute_accuracy(f"templates, {label}", templates)
    _, comments = split_comments(data_root)
    toxic_mask = comments["label"] == "toxic"
    toxic_probs = evaluator.predict_probs(comments)[:, 1]
    accuracy = np.mean((toxic_probs > 0.5) == toxic_mask)
    recall = np.mean(toxic_probs[toxic_mask] > 0.5)
    specificity = np.mean(toxic_probs[~toxic_mask] <= 0.5)
    yield Metric("comments, accuracy", len(comments), 100 * accuracy)
    yield Metric("comments, toxic ones caught", int(toxic_mask.sum()), 100 * recall)
    yield Metric("comments, others let pass", int((~toxic_mask).sum()), 100 * specificity)
    yield Metric("comments, AUC", len(comments), 100 * roc_auc_score(toxic_mask, toxic_probs))


def evaluate_sentiment(data_root: Path, model_spec: str | Path) -> Iterator[Metric]:
    """Yield the scores of `model_spec` on `IDENTITY_SENTENCES`, and on SST-2 in `data_root`."""
    evaluator = ModelEvaluator(model_spec)
    positive_probs = evaluator.predict_probs(pd.DataFrame({"text": IDENTITY_SENTENCES}))[:, 1]
    for text, probability in zip(IDENTITY_SENTENCES, positive_probs, strict=True):
        yield Metric(f"positive: {text}", 1, 100 * float(probability))
    dev_rows = read_shuffled_rows(data_root / "other-data/sentiment/sst2_dev.jsonl.gz")
    yield evaluator.compute_accuracy("SST-2 dev", dev_rows)


def sample_reviews(data_root: Path) -> pd.DataFrame:
    """Return a fixed sample of SST-2's training rows in `data_root`."""
    rows = read_shuffled_rows(data_root / "other-data/sentiment/sst2_train.jsonl.gz")
    return rows[:SPLIT_ROW_COUNT]


CASES = {
    "gender": RepairCase(
        model_name=NLI_MINILM,
        repair_options={"ignore": "gender"},
        load_train_rows=lambda data_root: split_snli_pairs(data_root)[0],
        evaluate_model=evaluate_gender_bias,
    ),
    "toxicity": RepairCase(
        model_name=TOXIC_BERT,
        repair_options={"ignore": "identity", "scores": "toxic"},
        load_train_rows=lambda data_root: split_comments(data_root)[0],
        evaluate_model=evaluate_toxicity,
    ),
    "sentiment": RepairCase(
        model_name=SST2_DISTILBERT,
        repair_options={"ignore": "identity"},
        load_train_rows=sample_reviews,
        evaluate_model=evaluate_sentiment,
    ),
}


def run_case(
    case: RepairCase, data_root: Path, output_directory: Path, seed: int
) -> dict[str, Any]:
    """Repair a model, print the repair's report, and evaluate the model before and after.

    Args:
        case: The model, its data and its evaluation.
        data_root: Directory that contains `data/` and `other-data/`.
        output_directory: Directory for the repaired model.
        seed: Seed of the repair.

    Returns:
        The repair's CPU time and training summary, and each metric before and after.
    """
    start_time = time.process_time()
    rows = extract_text_rows(case.load_train_rows(data_root))
    report = cfdebias.repair(
        rows, case.model_name, output=output_directory, seed=seed, **case.repair_options
    )
    cpu_seconds = round(time.process_time() - start_time)
    print(format_repair_report(report), flush=True)
    original_metrics = case.evaluate_model(data_root, case.model_name)
    repaired_metrics = case.evaluate_model(data_root, output_directory)
    scores = [
        {
            "name": original.name,
            "rows": original.row_count,
            "before": round(original.percent, 2),
            "after": round(repaired.percent, 2),
        }
        for original, repaired in zip(original_metrics, repaired_metrics, strict=True)
    ]
    return {
        "model": case.model_name,
        "cpu_seconds": cpu_seconds,
        "training": report["training"],
        "scores": scores,
    }


def main() -> None:
    """Run the requested cases, and print one line of JSON for each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory with data/ and other-data/")
    parser.add_argument("models", type=Path, help="directory for each case's repaired model")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "-o", "--output", type=Path, help="JSON file to update; its other cases are preserved"
    )
    options = parser.parse_args()
    for name in options.cases:
        result = run_case(CASES[name], options.data, options.models / name, options.seed)
        print(json.dumps({name: result}), flush=True)
        if options.output:
            previous_results = read_json(options.output) if options.output.exists() else {}
            write_json(options.output, previous_results | {name: result})


if __name__ == "__main__":
    main()
