"""Cue selection for `--ignore auto`: drift suggests candidates, and labels select among them."""

from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from cfdebias.api.review import MAX_MISSING_FRACTION, LabelReview
from cfdebias.comparison.cue_ranking import (
    FAMILY_WISE_ERROR_RATE,
    predict_per_cue_prefix,
    select_best_prefix,
)
from cfdebias.core.dataset import TextDataset
from cfdebias.core.metrics import ClassIndices
from cfdebias.core.scorer import Scorer
from cfdebias.core.storage import PathLike
from cfdebias.core.tasks import Task
from cfdebias.probing.call_budget import MAX_CALLS, sample_row_indices
from cfdebias.probing.drift import find_drift_candidates
from cfdebias.stats.binomial import compute_sign_test_p_value
from cfdebias.stats.paired_gain import compute_row_gains

# `select_cues_to_ignore` spends up to `MAX_CALLS` on finding the candidate cues, and as many on
# finding the predictions that they change.
MAX_SELECTION_CALLS = 2 * MAX_CALLS


@dataclass(frozen=True)
class CueSelection:
    """The cues to ignore, and the test result that supports them.

    Attributes:
        selected_cues: The cues to ignore, which are a prefix of `candidate_cues`.
        candidate_cues: The cues that may have drifted, in rank order.
        labeled_count: The labeled rows whose prediction some prefix of the candidates changes.
        fixed_count: The labeled rows that deleting `selected_cues` makes correct.
        regressed_count: The labeled rows that deleting `selected_cues` makes incorrect.
        p_value: The p-value of the gain, adjusted for the selection among the prefixes.
    """

    selected_cues: list[str]
    candidate_cues: list[str]
    labeled_count: int = 0
    fixed_count: int = 0
    regressed_count: int = 0
    p_value: float = 1.0

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys that debiaser files and repair.json store."""
        return {
            "flags": self.selected_cues,
            "candidates": self.candidate_cues,
            "labelled": self.labeled_count,
            "mended": self.fixed_count,
            "broken": self.regressed_count,
            "p": self.p_value,
        }

    @property
    def summary(self) -> str:
        """The result as one sentence for the user."""
        if not self.candidate_cues:
            return "No cue has stopped going with the text, so none is ignored."
        prefix = f"Of {len(self.candidate_cues)} cue(s) that may have stopped going with the text,"
        if not self.labeled_count:
            return f"{prefix} none is ignored: deleting them changes too few answers to test."
        if not self.selected_cues:
            return f"{prefix} none is ignored: {self.labeled_count:,} labels show no gain from it."
        return (
            f"{prefix} deleting {len(self.selected_cues)} mends {self.fixed_count:,} of "
            f"{self.labeled_count:,} labelled rows and breaks {self.regressed_count:,} "
            f"(p < {self.p_value + 0.001:.3f})."
        )


def select_cues_to_ignore(
    scorer: Scorer,
    task: Task,
    dataset: TextDataset,
    gold: ClassIndices,
    reference_dataset: TextDataset,
    review_path: PathLike | None,
    seed: int = 0,
) -> CueSelection:
    """Find the cues that have drifted, and select those whose deletion improves accuracy.

    Args:
        scorer: The model.
        task: The task whose classes `scorer` predicts.
        dataset: The current rows.
        gold: The class index of each row of `dataset`, or -1 if the row has no label.
        reference_dataset: Rows from before the drift. They need no labels.
        review_path: The review file in which to request missing labels, or None.
        seed: The seed for sampling rows.

    Returns:
        The selection, which has no selected cues if no gain is significant.

    Raises:
        UndecidedError: If the user must label more rows first.
    """
    row_indices = np.array(
        sample_row_indices(dataset.get_texts(), MAX_CALLS, Random(seed), dataset.source)
    )
    dataset = dataset.select_rows(row_indices)
    texts = dataset.get_texts()
    reference_texts = reference_dataset.get_texts()
    reference_indices = sample_row_indices(
        reference_texts, MAX_CALLS, Random(seed), reference_dataset.source
    )
    drifted_cues, weak_cues = find_drift_candidates(
        scorer, texts, [reference_texts[index] for index in reference_indices]
    )
    candidate_cues = [*drifted_cues, *weak_cues]
    if not candidate_cues:
        return CueSelection([], [])
    # predictions[k, i] is the prediction for row i with the first k candidates deleted.
    predictions = predict_per_cue_prefix(scorer, texts, candidate_cues, MAX_CALLS)
    changed_mask = predictions != predictions[0]
    changed_indices = np.flatnonzero(changed_mask.any(axis=0))
    # Request no labels if the gain would not be significant even with every changed row fixed.
    if compute_sign_test_p_value(len(changed_indices), 0) > FAMILY_WISE_ERROR_RATE:
        return CueSelection([], candidate_cues)

    review = LabelReview(dataset, task, gold[row_indices], changed_indices, seed)
    sampled_indices = changed_indices
    if len(review.unlabeled_indices) > MAX_MISSING_FRACTION * len(changed_indices):
        review.request_labels(review_path)
        sampled_indices = review.sampled_indices
    sampled_gold = review.gold[sampled_indices]
    sampled_predictions = predictions[:, sampled_indices]
    unlabeled_mask = sampled_gold < 0
    gains = compute_row_gains(sampled_predictions[0], sampled_predictions, sampled_gold, task)
    # Users tend to skip the hard rows, so a changed row without a label counts as regressed.
    worst_case_gains = np.where(unlabeled_mask, -1 * changed_mask[:, sampled_indices], gains)
    cue_count, p_value = select_best_prefix(worst_case_gains, len(drifted_cues))
    if not cue_count:
        review.validate_label_coverage()
    selected_gains = gains[cue_count, ~unlabeled_mask]
    return CueSelection(
        selected_cues=candidate_cues[:cue_count],
        candidate_cues=candidate_cues,
        labeled_count=len(selected_gains),
        fixed_count=int((selected_gains > 0).sum()),
        regressed_count=int((selected_gains < 0).sum()),
        p_value=p_value,
    )
