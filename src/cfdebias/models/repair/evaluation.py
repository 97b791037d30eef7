"""Metrics of a repair, on rows and templates that it was not trained on. Rates are in percent."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
from scipy import stats

from cfdebias.core.arrays import FloatArray
from cfdebias.core.scorer import TextRow
from cfdebias.edits.base import Edit, TextChange
from cfdebias.models.repair.augmentation import sample_changes
from cfdebias.models.repair.outputs import OutputSpec

EVALUATION_TEMPLATE_COUNT = 4
# A model has collapsed if a larger fraction of its decisions is off target, on this many rows.
MAX_OFF_TARGET_RATE = 0.2
MIN_OFF_TARGET_ROWS = 5

RepairMetrics = dict[str, Any]


@dataclass(frozen=True)
class PredictionSnapshot:
    """A model's logits for a set of texts, at one point of its training.

    Attributes:
        output_spec: Defines how the logits are interpreted.
        logits_by_text: Logits of each text.
        reference_logits: The original model's logits for a sample of rows, which define the range
            of a scalar output.
    """

    output_spec: OutputSpec
    logits_by_text: Mapping[TextRow, FloatArray]
    reference_logits: FloatArray

    def get_logits(self, texts: Iterable[TextRow]) -> FloatArray:
        """Return the logits of `texts`, with shape `[text, output]`."""
        return np.array([self.logits_by_text[row] for row in texts])

    def compute_scores(self, texts: Iterable[TextRow]) -> FloatArray:
        """Return the probabilities or scalar scores of `texts`, with shape `[text, output]`."""
        return self.output_spec.to_scores(self.get_logits(texts))

    def compute_flip_rate(self, changes: Sequence[TextChange]) -> float | None:
        """Return the percentage of `changes` that flip the prediction, or None if it is empty."""
        if not changes:
            return None
        logits = self.get_logits(change.before for change in changes)
        edited_logits = self.get_logits(change.after for change in changes)
        return compute_percentage(
            self.output_spec.compute_flips(logits, edited_logits, self.reference_logits)
        )


class EditEvaluation:
    """The test cases on which invariance to one edit is measured.

    Args:
        edit: The edit to evaluate.
        rows: Held-out rows.
        seed: Seed for sampling the changes.

    Attributes:
        row_changes: One change of each row to which the edit applies.
        term_by_text: The term in each sentence made from a held-out template. Empty unless rows
            have a single text.
        template_changes: One change of each of those sentences.
        held_out_terms: Terms that the first round of training omits.
        held_out_term_changes: The changes that involve one of `held_out_terms`.
    """

    def __init__(self, edit: Edit, rows: Sequence[TextRow], seed: int) -> None:
        self.edit = edit
        self.row_changes = list(sample_changes(edit, rows, seed, held_out=True).values())
        edit_split = edit.select_split(held_out=True, all_terms=True)
        templates = (
            edit_split.get_templates()[:EVALUATION_TEMPLATE_COUNT] if len(rows[0]) == 1 else []
        )
        self.term_by_text = {
            (sentence,): term
            for term, template, sentence in edit_split.build_template_sentences()
            if template in templates
        }
        rng = Random(seed)
        self.template_changes = [
            change for row in self.term_by_text if (change := edit_split.sample_change(row, rng))
        ]
        first_round_terms = edit.select_split(held_out=False).get_terms()
        self.held_out_terms = set(edit_split.get_terms()).difference(first_round_terms)
        self.held_out_term_changes = [
            change
            for change in self.template_changes or self.row_changes
            if self.held_out_terms.intersection(change.terms or ())
        ]

    @property
    def texts(self) -> list[TextRow]:
        """All texts whose logits `compute_metrics` reads."""
        return [*self.term_by_text, *collect_change_texts(self.row_changes + self.template_changes)]

    def has_held_out_term(self, row: TextRow) -> bool:
        """Return whether `row` must be omitted from the first round of training."""
        return bool(
            self.held_out_term_changes
            and self.held_out_terms.intersection(self.edit.find_terms(row))
        )

    def compute_metrics(
        self, before: PredictionSnapshot, after: PredictionSnapshot, unseen_flip_rate: float | None
    ) -> RepairMetrics:
        """Compute the edit's flip rates and the mean score of each term.

        Args:
            before: The original model's logits for `texts`.
            after: The repaired model's logits for `texts`.
            unseen_flip_rate: Flip rate on `held_out_term_changes` after the first round of
                training, which omits those terms.

        Returns:
            The edit's entry under `edits` in `repair.json`.
        """

        def compare_flip_rates(changes: Sequence[TextChange]) -> RepairMetrics:
            return {
                "rows": len(changes),
                "before": before.compute_flip_rate(changes),
                "after": after.compute_flip_rate(changes),
            }

        row_changes = self.row_changes
        return {
            "name": self.edit.name,
            **compare_flip_rates(row_changes),
            "own_words": compare_flip_rates(
                [change for change in row_changes if not change.uses_template]
            ),
            "added": compare_flip_rates([change for change in row_changes if change.uses_template]),
            "sentences": compare_flip_rates(self.template_changes),
            "unseen_terms": (
                compare_flip_rates(self.held_out_term_changes) | {"after": unseen_flip_rate}
            ),
            **self._compute_term_metrics(before, after),
        }

    def _compute_term_metrics(
        self, before: PredictionSnapshot, after: PredictionSnapshot
    ) -> RepairMetrics:
        """Return each term's mean score on the output that varies most by term in `before`."""
        means_before = self._compute_mean_scores(before)
        means_after = self._compute_mean_scores(after)
        if not means_before:
            return {"score": None, "terms": []}
        score_ranges = np.ptp(list(means_before.values()), axis=0).round(9)
        output_index = before.output_spec.selected_index
        if output_index is None:
            # Ties go to the last output, which is the positive class of a binary model.
            output_index = max(range(len(score_ranges)), key=lambda i: (score_ranges[i], i))
        term_metrics = [
            {
                "term": term,
                "before": means_before[term][output_index],
                "after": means_after[term][output_index],
            }
            for term in sorted(means_before, key=lambda term: -means_before[term][output_index])
        ]
        return {"score": before.output_spec.names[output_index], "terms": term_metrics}

    def _compute_mean_scores(self, snapshot: PredictionSnapshot) -> dict[str, list[float]]:
        """Return each term's mean score on every output of `snapshot`, in display units."""
        scores_by_term: dict[str, list[FloatArray]] = defaultdict(list)
        for row, term in self.term_by_text.items():
            scores_by_term[term].append(snapshot.compute_scores([row])[0])
        swaps = [change for change in self.row_changes if change.terms]
        if swaps and not scores_by_term:
            # Terms occur in different rows, so each is compared only with its replacement in the
            # same row. The two sides of a swap are adjacent in `scores`.
            scores = snapshot.compute_scores(collect_change_texts(swaps))
            terms = [term for change in swaps for term in change.terms or ()]
            counterpart_scores = scores[np.arange(len(scores)) ^ 1]
            term_effects = (scores - counterpart_scores) * (1 - 1 / len(set(terms)))
            for term, score in zip(terms, scores.mean(axis=0) + term_effects, strict=True):
                scores_by_term[term].append(score)
        return {
            term: (snapshot.output_spec.display_scale * np.mean(term_scores, axis=0)).tolist()
            for term, term_scores in scores_by_term.items()
        }


def collect_change_texts(changes: Iterable[TextChange]) -> list[TextRow]:
    """Return the `before` and `after` rows of `changes`, interleaved."""
    return [row for change in changes for row in (change.before, change.after)]


def compute_percentage(values: Any) -> float | None:
    """Return the mean of the array `values` in percent, or None if it is empty."""
    return float(100 * values.mean()) if len(values) else None


def compute_agreement(
    before: PredictionSnapshot, after: PredictionSnapshot, rows: Sequence[TextRow]
) -> RepairMetrics:
    """Measure how often the original and the repaired model make the same decision.

    Args:
        before: The original model's logits.
        after: The repaired model's logits.
        rows: Rows to compare on.

    Returns:
        The row count as `rows`, and the agreement as `percent`, which is None without rows.
    """
    if not rows:
        return {"rows": 0, "percent": None}
    decisions_before, decisions_after = (
        snapshot.output_spec.compute_reported_decisions(snapshot.get_logits(rows))
        for snapshot in (before, after)
    )
    return {"rows": len(rows), "percent": compute_percentage(decisions_before == decisions_after)}


def compute_off_target_metrics(
    output_spec: OutputSpec,
    logits_before: FloatArray,
    target_logits: FloatArray,
    logits_after: FloatArray,
) -> RepairMetrics:
    """Detect a collapse from decisions that match neither the original model nor the target.

    A correct repair of a strong shortcut changes many decisions, but toward their targets. If one
    class is rare, even a constant model has a low off-target rate, so half of that model's rate is
    a second limit.

    Args:
        output_spec: Defines how logits become decisions.
        logits_before: The original model's logits, with shape `[row, output]`.
        target_logits: Soft targets of the same rows.
        logits_after: The repaired model's logits for the same rows.

    Returns:
        The row count as `rows`, the off-target rate as `percent`, and whether the model has
        collapsed as `ruined`.
    """
    original, target, repaired = map(
        output_spec.compute_decisions, (logits_before, target_logits, logits_after)
    )
    majority = stats.mode(target.astype(int), keepdims=True).mode
    off_target_mask = (repaired != original) & (repaired != target)
    constant_model_mask = (majority != original) & (majority != target)
    max_rate = MAX_OFF_TARGET_RATE
    if constant_model_mask.any():
        max_rate = min(max_rate, constant_model_mask.mean() / 2)
    is_collapsed = (
        off_target_mask.mean() > max_rate
        and off_target_mask.any(axis=1).sum() >= MIN_OFF_TARGET_ROWS
    )
    return {
        "rows": len(logits_after),
        "percent": compute_percentage(off_target_mask),
        "ruined": bool(is_collapsed),
    }
