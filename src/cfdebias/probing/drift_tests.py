"""Statistical tests of whether a cue's context agrees with it less than in the reference rows.

- The *context* of a cue is the text with the cue deleted.
- The *effect* of a cue is the mean change in class probabilities that it causes.
- The *agreement* of a row is the dot product of its context's probabilities with that effect.
- The *drop* is the agreement in the reference rows minus the agreement in the current rows.
- A *family* is a group of cues with similar effects, which are tested together.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

import numpy as np
from scipy import stats

from cfdebias.core.arrays import FloatArray
from cfdebias.core.scorer import TextRow
from cfdebias.probing.call_budget import CallBudget
from cfdebias.probing.ngrams import NgramCue
from cfdebias.probing.sensitivity import iter_deletion_trials
from cfdebias.probing.trials import (
    PerturbationTrial,
    TableRecord,
    TrialResult,
    select_flipped_results,
)

# For each cue, at most this many rows of each split are scored.
MAX_ROWS_PER_CUE = 100
# The model depends on a cue if the cue changes some class's probability by at least this much.
MIN_PROBABILITY_SHIFT = 0.1
# Minimum effect size, so that a large sample does not make a negligible drop a finding.
MIN_AUC = 0.6
# Minimum cosine between the effects of two cues of one family.
MIN_COSINE_SIMILARITY = 0.8
# Rows added to each class, because the observed fraction of a rare class is mostly noise.
SMOOTHING_PSEUDOCOUNT = 4
# Safety factor on the drop that the other cues also show.
SHARED_DROP_MARGIN = 1.2
# A cue is a weak drift candidate if the z-score of its drop exceeds this value.
WEAK_DROP_Z_SCORE = 0.5
# A rise in a cue's frequency counts as evidence of drift only beyond this z-score.
BASELINE_TREND_Z_SCORE = 2
# Indices of the two splits.
CURRENT = 0
REFERENCE = 1

# Indices into `DriftTester.cues`: one cue, or a family.
CueIndices = list[int]


class DriftTestResult(NamedTuple):
    """The `p_value` of a drift test, and the cues that it would report. Sorts by `p_value`."""

    p_value: float
    cue_indices: CueIndices


class DriftTester:
    """Scores the rows with each cue deleted, and tests the cues for drift.

    Args:
        budget: Call budget of the probed model.
        rows: The current rows, followed by the reference rows.
        splits: The index ranges of the current rows and of the reference rows.
        cues: Cues to test.
        max_calls: Maximum number of calls to take from `budget`.

    Attributes:
        original_results: For each split, the results of the unperturbed rows.
        deletion_results: For each split and cue, the results of deleting the cue.
        effects: The effect of each cue, of shape [cues, classes].
        influential_indices: Indices of the cues that the model depends on.
        cue_frequencies: Fraction of rows that contain each cue, of shape [cues, splits].
        trend_z_scores: For each cue, a z-score that is positive if the cue is more frequent in the
            current rows, and negative if it is rarer.
        class_fractions: For each split, the fraction of rows predicted as each class.
        agreement_tables: For each split, an array with a row for each deletion result, and the
            columns cue index, row index and agreement.
    """

    def __init__(
        self,
        budget: CallBudget,
        rows: list[TextRow],
        splits: Sequence[range],
        cues: list[NgramCue],
        max_calls: float,
    ) -> None:
        self.scale = budget.scale
        self.cues = cues
        identity_streams = {
            split: (PerturbationTrial(i, "", rows[i], rows[i]) for i in split) for split in splits
        }
        self.original_results = list(budget.run_trials(identity_streams, max_calls / 4).values())
        deletion_streams = {
            index: islice(iter_deletion_trials(cue, rows, split), MAX_ROWS_PER_CUE)
            for index, (cue, split) in enumerate(product(cues, splits))
        }
        stream_results = list(budget.run_trials(deletion_streams, max_calls * 3 / 4).values())
        self.deletion_results = stream_results[CURRENT::2], stream_results[REFERENCE::2]
        self.effects = np.array(
            [
                -budget.compute_mean_shift(current_results + reference_results)
                for current_results, reference_results in zip(*self.deletion_results, strict=True)
            ]
        )
        self.influential_indices = np.flatnonzero(
            abs(self.effects).max(axis=1) >= MIN_PROBABILITY_SHIFT
        ).tolist()
        row_counts = np.array(
            [[sum(i in split for i in cue.row_indices) for split in splits] for cue in cues]
        )
        self.cue_frequencies = row_counts / list(map(len, splits))
        expected_counts = row_counts.sum(axis=1) * len(splits[CURRENT]) / len(rows)
        self.trend_z_scores = (row_counts[:, CURRENT] - expected_counts) / np.sqrt(
            expected_counts * len(splits[REFERENCE]) / len(rows)
        )
        self.class_fractions = [
            self._compute_class_fractions([result.prediction_before for result in results])
            for results in self.original_results
        ]
        self.agreement_tables = [
            np.array(
                [
                    (cue_index, result.row_index, result.probs_after @ self.effects[cue_index])
                    for cue_index, results in enumerate(results_by_cue)
                    for result in results
                ]
            )
            for results_by_cue in self.deletion_results
        ]

    def iter_test_results(self) -> Iterator[DriftTestResult]:
        """Test each cue that the model depends on, and each family of such cues.

        The cues of a family have similar effects, and have all become more frequent or all rarer.
        Testing families finds synonyms that are each too rare to test alone.

        Yields:
            A result for each cue, and then for each family that has a cue to report.
        """
        directions = {}
        for i in self.influential_indices:
            yield DriftTestResult(self._compute_p_value([i]), [i])
            directions[i] = self.effects[i] / np.linalg.norm(self.effects[i])
        for sign in (1, -1):
            unassigned = [i for i in directions if sign * self.trend_z_scores[i] >= 1]
            while unassigned:
                neighborhoods = (
                    [
                        j
                        for j in unassigned
                        if directions[i] @ directions[j] >= MIN_COSINE_SIMILARITY
                    ]
                    for i in unassigned
                )
                family = max(neighborhoods, key=len)
                unassigned = [i for i in unassigned if i not in family]
                if len(family) > 1 and (
                    member_indices := [i for i in family if self._is_family_member(i, family)]
                ):
                    yield DriftTestResult(self._compute_p_value(family), member_indices)

    def rank_drift_candidates(self) -> list[NgramCue]:
        """Return the cues with any evidence of a drop, in descending order of potential harm."""
        priorities = {}
        for cue_index in self.influential_indices:
            effect = self.effects[cue_index]
            current_agreements, reference_agreements = (
                [result.probs_after @ effect for result in results_by_cue[cue_index]]
                for results_by_cue in self.deletion_results
            )
            if not current_agreements:
                continue
            drop_z_score = 0
            if reference_agreements:
                drop_z_score = stats.ranksums(reference_agreements, current_agreements).statistic
            # A cue that has become more frequent may have too few reference rows to show a drop.
            z_score = max(drop_z_score, self.trend_z_scores[cue_index] - BASELINE_TREND_Z_SCORE)
            if z_score > WEAK_DROP_Z_SCORE:
                priorities[cue_index] = (
                    z_score * np.linalg.norm(effect) * math.sqrt(len(current_agreements))
                )
        return [self.cues[i] for i in sorted(priorities, key=lambda i: -priorities[i])]

    def is_confounder(self, other_indices: CueIndices, cue_indices: CueIndices) -> bool:
        """Check whether a change in the frequency of other cues explains a drop.

        Args:
            other_indices: The possible confounders.
            cue_indices: The cues whose drop is to be explained.

        Returns:
            True if the two lists are disjoint, and the change in how often the other cues occur in
            the rows of `cue_indices` accounts for more than half of the drop.
        """
        other_rows = {i for index in other_indices for i in self.cues[index].row_indices}
        effect = self._compute_mean_effect(cue_indices)
        current_results = self._get_deletion_results(CURRENT, cue_indices)
        reference_results = self._get_deletion_results(REFERENCE, cue_indices)
        current_frequency, reference_frequency = (
            np.mean([result.row_index in other_rows for result in results])
            for results in (current_results, reference_results)
        )
        drop = (
            _stack_ablated_probs(reference_results).mean(axis=0)
            - _stack_ablated_probs(current_results).mean(axis=0)
        ) @ effect
        frequency_drop = reference_frequency - current_frequency
        return set(other_indices).isdisjoint(cue_indices) and bool(
            frequency_drop * self._compute_mean_effect(other_indices) @ effect > drop / 2
        )

    def build_finding(self, cue_index: int) -> TableRecord:
        """Build the record of a drifted cue.

        Args:
            cue_index: Index into `cues`.

        Returns:
            A record of `examples` and of `drift.DRIFT_COLUMNS` except `q`. `before` and `now` are
            the mean score of the favored class with the cue deleted, in the reference rows and in
            the current rows. Each is None if the split has no result.
        """
        cue = self.cues[cue_index]
        current_results = self.deletion_results[CURRENT][cue_index]
        reference_results = self.deletion_results[REFERENCE][cue_index]
        class_index = int(self.effects[cue_index].argmax())

        def compute_mean_score(results: list[TrialResult]) -> float | None:
            if not results:
                return None
            return self.scale.to_display_value(_stack_ablated_probs(results)[:, class_index].mean())

        return {
            "name": cue.name,
            "flag": cue.flag,
            "favours": self.scale.classes[class_index],
            "before": compute_mean_score(reference_results),
            "now": compute_mean_score(current_results),
            "rows": len(current_results),
            "reference_rows": len(reference_results),
            "examples": select_flipped_results(current_results)[:3],
        }

    def _is_family_member(self, cue_index: int, family: CueIndices) -> bool:
        """Test whether the cue at `cue_index` takes part in the drift of `family`.

        Three z-scores are combined in one test at 5%: the cue's drop relative to its own reference
        rows, its drop relative to the family's reference rows, and the change in its frequency. A
        cue whose drop is explained by co-occurrence with the rest of the family is excluded.
        """
        cue_z_score, family_z_score = (
            self._compute_drop_statistics([cue_index], reference_indices, family)[1]
            for reference_indices in ([cue_index], family)
        )
        z_score_sum = cue_z_score + family_z_score + min(abs(self.trend_z_scores[cue_index]), 2)
        other_indices = [i for i in family if i != cue_index]
        confounders = [other_indices, *([i] for i in other_indices)] if cue_z_score else []
        return z_score_sum > 1.645 * math.sqrt(3) and not any(
            self.is_confounder(confounder, [cue_index]) for confounder in confounders
        )

    def _compute_p_value(self, cue_indices: CueIndices) -> float:
        """Return the one-sided p-value of the drop of `cue_indices`, or 1 under `MIN_AUC`."""
        auc, z_score = self._compute_drop_statistics(cue_indices, cue_indices, cue_indices)
        return math.erfc(z_score / math.sqrt(2)) / 2 if auc >= MIN_AUC else 1.0

    def _compute_drop_statistics(
        self, current_indices: CueIndices, reference_indices: CueIndices, family: CueIndices
    ) -> tuple[float, float]:
        """Return the Mann–Whitney AUC and z-score of a drop in agreement with `family`.

        The current rows with the cues `current_indices` are compared with the reference rows with
        the cues `reference_indices`.

        Label shift also causes a drop. Each statistic is therefore the minimum over three
        weightings of the reference rows: uniform, reweighted to the current class fractions by the
        prediction with the cue, and reweighted by the prediction without it. The z-score is then
        reduced by the fraction of the drop that the other cues also show.
        """
        current_results = self._get_deletion_results(CURRENT, current_indices)
        reference_results = self._get_deletion_results(REFERENCE, reference_indices)
        if not current_results or not reference_results:
            return 0.5, 0.0
        current_agreements, reference_agreements = (
            _stack_ablated_probs(results) @ self._compute_mean_effect(family)
            for results in (current_results, reference_results)
        )
        class_weights = self._estimate_ablated_fractions(CURRENT, family)
        class_weights /= self._estimate_ablated_fractions(REFERENCE, family)
        predictions = np.array(
            [[result.prediction_before, result.prediction_after] for result in reference_results]
        )
        # Shape [reference rows, 3 weightings].
        weights = np.column_stack([np.ones(len(predictions)), class_weights[predictions]])
        weights /= weights.sum(axis=0)
        signs = np.sign(reference_agreements[:, None] - current_agreements)
        aucs = (1 + signs.mean(axis=1) @ weights) / 2
        variances = ((weights**2).sum(axis=0) + 1 / len(current_agreements)) / 12
        z_score = ((aucs - 0.5) / np.sqrt(variances)).min()
        shared_drop = SHARED_DROP_MARGIN * self._estimate_shared_drop(family)
        if shared_drop > 0 and z_score > 0:
            drop = reference_agreements.mean() - current_agreements.mean()
            z_score *= 1 - shared_drop / max(drop, shared_drop)
        return aucs.min(), z_score

    def _estimate_shared_drop(self, family: CueIndices) -> float:
        """Estimate the baseline drop of `family` from the other cues, in rows without `family`.

        If the texts have become shorter, or the model has memorized the reference rows, then the
        agreement drops for every cue.
        """
        family_rows = [i for index in family for i in self.cues[index].row_indices]
        row_counts = []
        mean_agreements = []
        for table in self.agreement_tables:
            cue_indices, _, agreements = table[~np.isin(table[:, 1], family_rows)].T
            cue_indices = cue_indices.astype(int)
            row_counts.append(np.bincount(cue_indices, minlength=len(self.cues)))
            mean_agreements.append(
                np.bincount(cue_indices, agreements, len(self.cues)) / row_counts[-1].clip(1)
            )
        other_indices = [
            i
            for i in self.influential_indices
            if row_counts[CURRENT][i] and row_counts[REFERENCE][i]
        ]
        if not other_indices:
            return 0.0
        effect_norms = np.linalg.norm(self.effects[other_indices], axis=1)
        drops = (mean_agreements[REFERENCE] - mean_agreements[CURRENT])[other_indices]
        # Use the median, because a few of the other cues may have drifted too.
        return float(
            np.median(drops / effect_norms) * np.linalg.norm(self._compute_mean_effect(family))
        )

    def _estimate_ablated_fractions(self, split_index: int, cue_indices: CueIndices) -> FloatArray:
        """Estimate the smoothed class fractions of a split with `cue_indices` deleted from it."""
        results = self._get_deletion_results(split_index, cue_indices)
        shift = self._compute_class_fractions([result.prediction_after for result in results])
        shift -= self._compute_class_fractions([result.prediction_before for result in results])
        frequency = min(self.cue_frequencies[cue_indices, split_index].sum(), 1)
        smoothing = SMOOTHING_PSEUDOCOUNT / (len(self.original_results[split_index]) + 1)
        return np.maximum(self.class_fractions[split_index] + frequency * shift, 0) + smoothing

    def _compute_class_fractions(self, predictions: list[int]) -> FloatArray:
        class_counts = np.bincount(np.array(predictions, int), minlength=self.effects.shape[1])
        return class_counts / max(len(predictions), 1)

    def _get_deletion_results(self, split_index: int, cue_indices: CueIndices) -> list[TrialResult]:
        """Return the deletion results of `cue_indices` in a split, with one result for each row."""
        return list(
            {
                result.row_index: result
                for cue_index in cue_indices
                for result in self.deletion_results[split_index][cue_index]
            }.values()
        )

    def _compute_mean_effect(self, cue_indices: CueIndices) -> FloatArray:
        return self.effects[cue_indices].mean(axis=0)


def _stack_ablated_probs(results: Sequence[TrialResult]) -> FloatArray:
    return np.array([result.probs_after for result in results])
