"""Audit of a labeled dataset without a model: artifacts, partial-input baselines and duplicates.

A partial-input baseline measures how well one field alone predicts the label (Gururangan et al.,
2018; Poliak et al., 2018).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cfdebias.auditing import association
from cfdebias.auditing.association import LabeledPredictions, Mask
from cfdebias.core.dataset import TextDataset
from cfdebias.core.metrics import ClassIndices
from cfdebias.core.tasks import Task
from cfdebias.cues import flags
from cfdebias.cues.candidates import OVERLAP_FLAGS, CandidateFlags, find_candidates
from cfdebias.text.duplicates import assign_folds, compute_duplicate_ids, find_duplicates_in
from cfdebias.text.tokenize import tokenize_unicode

FOLD_COUNT = 5
MAX_PARTIAL_INPUT_ROWS = 125_000
# Cross-validation stops at this many held-out rows, which give a standard error of half a point.
TARGET_HELD_OUT_ROWS = 10_000
# Limit on the size of the partial-input model (features times classes).
MAX_WEIGHT_COUNT = 20_000_000
ARTIFACT_COLUMN_RENAMES = {"favours": "label", "rate": "share", "rate_elsewhere": "share_elsewhere"}
ARTIFACT_COLUMNS = [
    "name",
    "flag",
    "label",
    "rows",
    "share",
    "share_elsewhere",
    "low",
    "high",
    "q",
    "echoes",
]


@dataclass(frozen=True)
class DataAudit:
    """The result of `audit_data`.

    Attributes:
        dataset: The audited rows.
        task: Task that defines the labels.
        gold_labels: Index into `task.label_names` for each row.
        candidates: The tested flags.
        artifacts: Table of `ARTIFACT_COLUMNS`, strongest artifact first.
        test_count: Number of tests that were run.
        unlisted_count: Number of artifacts omitted because of `association.MAX_FINDINGS`.
        partial_input_accuracy: Accuracy in percent from each field alone, or None if the field has
            too few distinct texts.
        duplicate_group_ids: An ID for each row, which is equal for duplicate texts.
        distinct_mask: Marks the first row with each combination of texts and label.
        conflict_mask: Marks the rows that have a duplicate with another label.
        leaked_mask: Marks the rows that the reference dataset also has. None without a reference.
    """

    dataset: TextDataset
    task: Task
    gold_labels: ClassIndices
    candidates: CandidateFlags
    artifacts: pd.DataFrame
    test_count: int
    unlisted_count: int
    partial_input_accuracy: dict[str, float | None]
    duplicate_group_ids: NDArray[np.intp]
    distinct_mask: Mask
    conflict_mask: Mask
    leaked_mask: Mask | None

    def build_summary(self) -> dict[str, Any]:
        """Build the JSON summary, with accuracies in percent and 1-based file row numbers."""
        row_numbers = self.dataset.pair_frame["row"].to_numpy() + 1
        summary = {
            "rows": len(self.dataset),
            "classes": list(self.task.label_names),
            "alone": self.partial_input_accuracy,
            "majority": float(100 * np.bincount(self.gold_labels).max() / len(self.gold_labels)),
            "copies": len(self.dataset) - int(self.duplicate_group_ids.max() + 1),
            "conflicts": len(set(self.duplicate_group_ids[self.conflict_mask])),
            "conflicting_rows": row_numbers[self.conflict_mask].tolist(),
            "tests": self.test_count,
            "false_discovery_rate": association.FALSE_DISCOVERY_RATE,
            "unlisted": self.unlisted_count,
            "rare_words": self.candidates.rare_word_count,
            "rare_values": self.candidates.rare_value_count,
        }
        if self.leaked_mask is not None:
            summary["leaked"] = int(self.leaked_mask.sum())
            summary["leaked_rows"] = row_numbers[self.leaked_mask].tolist()
        return summary


def audit_data(
    dataset: TextDataset,
    task: Task,
    group_columns: Sequence[str] = (),
    reference: TextDataset | None = None,
) -> DataAudit:
    """Find the artifacts, duplicates and partial-input accuracies of a dataset.

    Args:
        dataset: Rows that all have a label.
        task: Task that defines the labels.
        group_columns: Metadata columns whose values are tested too. They must be among the
            `extra_columns` with which `dataset` was read.
        reference: Another split to check for leaked rows, or None to skip that check.

    Returns:
        The audit.
    """
    rows = dataset.get_texts()
    gold_labels = dataset.encode_labels(task)
    duplicate_ids = compute_duplicate_ids(rows)
    row_keys = duplicate_ids * len(task.label_names) + gold_labels
    distinct_mask = ~pd.Series(row_keys).duplicated().to_numpy()
    labels_per_duplicate_id = np.bincount(duplicate_ids[distinct_mask])
    groups = dataset.get_extra_columns(group_columns)
    # Word-list flags such as negation are excluded, so that each predictive word is reported.
    candidates = find_candidates(dataset.first, dataset.second, groups, OVERLAP_FLAGS)
    predictions = _convert_labels_to_predictions(task, gold_labels, distinct_mask)
    findings, test_count = association.find_associations(
        candidates, predictions, prefer_phrases=False
    )
    artifacts, unlisted_count = association.select_top_findings(findings)
    names = [flags.parse_flag(spec).name for spec in artifacts["flag"]]
    artifacts = artifacts.rename(columns=ARTIFACT_COLUMN_RENAMES).assign(name=names)
    return DataAudit(
        dataset=dataset,
        task=task,
        gold_labels=gold_labels,
        candidates=candidates,
        artifacts=artifacts[ARTIFACT_COLUMNS].reset_index(drop=True),
        test_count=test_count,
        unlisted_count=unlisted_count,
        partial_input_accuracy={
            name: compute_partial_input_accuracy(dataset.get_field_texts(index), gold_labels)
            for index, name in enumerate(dataset.fields)
        },
        duplicate_group_ids=duplicate_ids,
        distinct_mask=distinct_mask,
        conflict_mask=labels_per_duplicate_id[duplicate_ids] > 1,
        leaked_mask=None if reference is None else find_duplicates_in(rows, reference.get_texts()),
    )


def _convert_labels_to_predictions(
    task: Task, gold_labels: ClassIndices, included_mask: Mask
) -> LabeledPredictions:
    """Represent `gold_labels` as the predictions of a model that is wrong on every row.

    The false-positive rate of a class then equals its label rate, so the tests of the model audit
    find the cues that correlate with a label.
    """
    classes = (*task.label_names, "none of these")
    return LabeledPredictions(
        task=replace(task, classes=classes, rest_class=None),
        predicted_classes=gold_labels,
        gold_labels=np.full(len(gold_labels), len(classes) - 1),
        included_mask=included_mask,
    )


def compute_partial_input_accuracy(texts: Sequence[str], gold_labels: ClassIndices) -> float | None:
    """Cross-validate a linear classifier on the unigrams and bigrams of one field.

    Args:
        texts: The field's text in each row. Duplicates are assigned to the same fold.
        gold_labels: The label index of each row.

    Returns:
        The held-out accuracy in percent, or None if no training split has two classes.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.svm import LinearSVC

    row_indices = np.random.default_rng(0).permutation(len(gold_labels))[:MAX_PARTIAL_INPUT_ROWS]
    texts = [texts[row_index] for row_index in row_indices]
    gold_labels = gold_labels[row_indices]
    folds = assign_folds(list(zip(texts)), FOLD_COUNT)
    features = TfidfVectorizer(
        analyzer=_extract_ngrams, max_features=MAX_WEIGHT_COUNT // (gold_labels.max() + 1)
    ).fit_transform(texts)
    is_correct: list[bool] = []
    for fold in np.unique(folds):
        test_mask = folds == fold
        if len(is_correct) < TARGET_HELD_OUT_ROWS and len(set(gold_labels[~test_mask])) > 1:
            classifier = LinearSVC(C=0.25, tol=0.01, random_state=0)
            classifier.fit(features[~test_mask], gold_labels[~test_mask])
            is_correct.extend(classifier.predict(features[test_mask]) == gold_labels[test_mask])
    return float(100 * np.mean(is_correct)) if is_correct else None


def _extract_ngrams(text: str) -> list[str]:
    """Return the unigrams and bigrams of `text`, with an empty token that marks its start."""
    words = ("", *tokenize_unicode(text))
    return [*words, *map(" ".join, pairwise(words))]
