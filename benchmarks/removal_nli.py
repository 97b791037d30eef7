"""The removal scoreboard's NLI rows: MiniLM unchanged, guarded, and repaired against `filler`.

In this module `data_directory` is the test data's `data/`, which contains `mnli/`.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from edit_sets import read_jsonl
from removal_speed import read_training_rows
from score_tables import ScoreRecord
from scoreboard import is_prediction_correct
from subjects import NLI_MINILM

from cfdebias import Debiaser
from cfdebias.core.storage import write_atomically
from cfdebias.edits.ignore import resolve_edits
from cfdebias.models.devices import select_device
from cfdebias.models.inference import ClassifierPredictor
from cfdebias.models.loading import load_classifier
from cfdebias.models.repair import export
from cfdebias.models.repair.config import RepairConfig
from cfdebias.models.repair.trainer import RepairTrainer

ORIGINAL_LOGITS_DIRECTORY = (
    Path(__file__).parents[1] / "results/reference/scoreboard/logits/nli-MiniLM2-L6-H768/seed0"
)
CLASSES = ["entailment", "neutral", "contradiction"]
SAMPLE_SIZES = {"dev_mismatched": 9832, "stress_negation": 3000, "hans": 5000, "snli_hard": 1000}
BASELINE_SPLITS = ("dev_mismatched", "stress_negation")
FIT_ROW_COUNT = 2000
SplitFrames = dict[str, pd.DataFrame]


def sample_splits(data_directory: Path) -> SplitFrames:
    """Draw a fixed random sample of each test set, and the rows to fit on.

    Args:
        data_directory: Directory that contains `mnli/`.

    Returns:
        The rows of each split. `dev_matched` excludes the source rows of the stress test sample.
        It includes every other row with full word overlap, because those are rare and the guarded
        query measures its accuracy loss on them.
    """

    def read_split(split: str) -> pd.DataFrame:
        return read_jsonl(next(data_directory.glob(f"mnli/{split}.*")))

    test_sets = {
        split: read_split(split).sample(sample_size, random_state=0)
        for split, sample_size in SAMPLE_SIZES.items()
    }
    dev_rows = read_split("dev_matched").drop(test_sets["stress_negation"]["dev_matched_row"])
    texts = dev_rows[["premise", "hypothesis"]]
    word_sets = texts.map(lambda text: set(re.findall(r"\w+", text.lower())))
    sampled_rows = dev_rows.sample(FIT_ROW_COUNT, random_state=0)
    overlap_mask = word_sets["hypothesis"] <= word_sets["premise"]
    overlap_rows = dev_rows[overlap_mask].drop(sampled_rows.index, errors="ignore")
    return {"dev_matched": pd.concat([sampled_rows, overlap_rows]), **test_sets}


def extract_text_pairs(rows: pd.DataFrame) -> list[tuple[str, str]]:
    """Return `(premise, hypothesis)` for each of `rows`."""
    return list(zip(rows["premise"], rows["hypothesis"], strict=True))


def iter_accuracies(
    method: str, split: str, rows: pd.DataFrame, predictions: Any
) -> Iterator[ScoreRecord]:
    """Yield the accuracy of one method on one split.

    Args:
        method: Method name for the records.
        split: Split name for the records.
        rows: Labeled rows.
        predictions: Predicted class name of each row.

    Yields:
        The accuracy on all rows and, for HANS, on its entailed half.
    """
    predicted_labels = pd.Series(np.asarray(predictions), rows.index)
    correct_mask = is_prediction_correct(predicted_labels, rows["label"])
    yield ScoreRecord(method, split, len(correct_mask), 100 * correct_mask.mean())
    if split == "hans":
        correct_mask = correct_mask[rows["label"] == "entailment"]
        yield ScoreRecord(method, "hans_entailed", len(correct_mask), 100 * correct_mask.mean())


def score_with_and_without_guard(
    splits: SplitFrames, logits: SplitFrames, method_names: tuple[str, str]
) -> Iterator[ScoreRecord]:
    """Fit the guarded query on `dev_matched`, and evaluate a model with and without it.

    Args:
        splits: Output of `sample_splits`.
        logits: The model's logits for each split.
        method_names: Method names for the records without and with the guarded query.

    Yields:
        The accuracies on each test set.
    """
    dev_rows = splits["dev_matched"]
    debiaser = Debiaser("mnli").fit(
        extract_text_pairs(dev_rows), logits["dev_matched"], dev_rows["label"].tolist()
    )
    for split in SAMPLE_SIZES:
        predictions = debiaser.explain(extract_text_pairs(splits[split]), logits[split])
        for method, column in zip(method_names, ("plain", "debiased"), strict=True):
            yield from iter_accuracies(method, split, splits[split], predictions[column])


def score_original_model(data_directory: Path) -> Iterator[ScoreRecord]:
    """Yield the original model's accuracies on `data_directory`, from its committed logits."""
    splits = sample_splits(data_directory)
    logits = {}
    for split, rows in splits.items():
        all_logits = pd.read_csv(ORIGINAL_LOGITS_DIRECTORY / f"{split}.csv.gz")
        logits[split] = all_logits.loc[rows.index, CLASSES].reset_index(drop=True)
    yield from score_with_and_without_guard(splits, logits, ("plain", "guarded"))


def score_repaired_model(
    data_directory: Path, models_directory: Path, seed: int
) -> Iterator[ScoreRecord]:
    """Repair the model, unless a repaired one is saved, and evaluate it.

    Args:
        data_directory: Directory that contains `mnli/`.
        models_directory: Directory for the repaired model. It also caches the output of the frozen
            layers, which is the same for all seeds.
        seed: Seed of the repair.

    Yields:
        The accuracies on each test set, with and without the guarded query.
    """
    model_directory = models_directory / f"nli-seed{seed}"
    cache_path = models_directory / "nli-frozen.pt"
    classifier = load_classifier(str(model_directory) if model_directory.exists() else NLI_MINILM)
    trainer = RepairTrainer(classifier, RepairConfig(seed=seed), select_device())
    trainer.model.hidden_state_cache = torch.load(cache_path) if cache_path.exists() else {}
    trainer.model.free_cache_bytes = 2**32
    if not model_directory.exists():
        result = trainer.run_repair(read_training_rows(data_directory), resolve_edits(["filler"]))
        print(result.metrics["edits"], flush=True)
        with write_atomically(model_directory) as temporary_path:
            export.save_repaired_model(classifier, NLI_MINILM, temporary_path)
    splits = sample_splits(data_directory)
    logits = {
        split: pd.DataFrame(
            trainer.compute_logits(extract_text_pairs(rows)), columns=trainer.classes
        )
        for split, rows in splits.items()
    }
    with write_atomically(cache_path) as temporary_path:
        torch.save(trainer.model.hidden_state_cache, temporary_path)
    yield from score_with_and_without_guard(splits, logits, ("repair", "repair_guarded"))


def score_trainer_baseline(data_directory: Path, models_directory: Path) -> Iterator[ScoreRecord]:
    """Yield the accuracies of the Trainer's model, which removal_speed.py saves.

    Args:
        data_directory: Directory that contains `mnli/`.
        models_directory: Directory that contains `nli-trainer/`.
    """
    splits = sample_splits(data_directory)
    predictor = ClassifierPredictor(
        models_directory / "nli-trainer", precision=select_device().precision
    )
    for split in BASELINE_SPLITS:
        class_indices = predictor.predict(extract_text_pairs(splits[split])).argmax(axis=1)
        predictions = np.take(predictor.model.classes, class_indices)
        yield from iter_accuracies("trainer", split, splits[split], predictions)
