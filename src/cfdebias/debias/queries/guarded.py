"""Conditional logit adjustment (`--query guarded`): penalties on the rows that have a shortcut.

A row is *bias-aligned* for a shortcut if it has the shortcut's flag and its gold label is the class
that the shortcut favors. Each penalty is limited so that few bias-aligned rows regress.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from cfdebias.core.arrays import Probs, Scores, clipped_log, softmax
from cfdebias.core.errors import InputError
from cfdebias.core.metrics import is_prediction_correct
from cfdebias.cues.class_counts import FlagClassCounts
from cfdebias.cues.flagged_data import FlaggedDataset
from cfdebias.cues.flags import ALL_ROWS_FLAG, FlagMask, parse_flag
from cfdebias.debias.queries.base import Query, ValidationSummary

# The accuracy drop allowed on a shortcut's bias-aligned rows, in points.
DEFAULT_TOLERANCE = 5.0
# Removing a strong shortcut costs some accuracy on data in which it still holds. A validation loss
# above this many points counts as a regression.
DEFAULT_MAX_LOSS = 10
# Each c is a multiple of 1 / STRENGTH_STEP_COUNT.
STRENGTH_STEP_COUNT = 100
# A flag corrects texts up to a percentile of the lengths of its validation rows. The limit is lower
# for a flag that compares two texts, whose meaning changes with length: next to a long passage,
# word overlap is legitimate copying.
PAIR_FLAG_LENGTH_PERCENTILE = 95
DEFAULT_LENGTH_PERCENTILE = 99

# The smoothing bandwidth, as a fraction of the interquartile range of the margins.
BANDWIDTH_IQR_FRACTION = 0.5
# The fraction of the best gain that a penalty must reach. The rest would need a 25% larger penalty.
MIN_GAIN_FRACTION = 0.95
# A nonzero penalty is at least this fraction of the flag's direct effect on the margins.
MIN_DIRECT_EFFECT_FRACTION = 0.8
MAX_PENALTY = 30.0


@dataclass(frozen=True)
class Shortcut:
    """A flag, the class that it favors, and the fitted parameters of its correction.

    Attributes:
        flag: The spec of the flag.
        favours: The class that the model over-predicts on flagged rows.
        weights: The penalty on each class at `c` = 1. If empty, `fit` estimates the weights.
        c: The correction strength, from 0 to 1.
        honest_rows: The number of bias-aligned validation rows.
        tolerance: The accuracy drop allowed on those rows, in points.
        is_optional: Whether to drop the shortcut if `c` is 0, as for an audit finding.
        max_words: The word limits of the first and the second text. Empty means no limit.
    """

    flag: str
    favours: str
    weights: tuple[float, ...] = ()
    c: float = 0.0
    honest_rows: int = 0
    tolerance: float = DEFAULT_TOLERANCE
    is_optional: bool = False
    max_words: tuple[int, ...] = ()

    @classmethod
    def from_counts(cls, spec: str, counts: FlagClassCounts, classes: Sequence[str]) -> "Shortcut":
        """Build the shortcut for `spec`, with weights for `classes` from the training `counts`."""
        weights = counts.compute_weights(spec, classes).round(4)
        return cls(spec, classes[int(weights.argmax())], tuple(weights.tolist()))

    def fit_length_limit(self, validation: FlaggedDataset, flag_mask: FlagMask) -> "Shortcut":
        """Return a copy whose `max_words` is fitted on the `validation` rows in `flag_mask`."""
        if not flag_mask.any():
            return self
        percentile = (
            PAIR_FLAG_LENGTH_PERCENTILE
            if parse_flag(self.flag).needs_pairs
            else DEFAULT_LENGTH_PERCENTILE
        )
        max_words = np.percentile(
            validation.get_word_counts(flag_mask), percentile, axis=0, method="higher"
        )
        return replace(self, max_words=tuple(max_words.tolist()))

    def compute_active_mask(self, dataset: FlaggedDataset, flag_mask: FlagMask) -> FlagMask:
        """Return `flag_mask` without the rows of `dataset` that exceed `max_words`."""
        active_mask = flag_mask.copy()
        if self.max_words:
            word_counts = dataset.get_word_counts(flag_mask)
            active_mask[flag_mask] = (word_counts <= self.max_words).all(axis=1)
        return active_mask


class SkippedShortcut(NamedTuple):
    """A shortcut whose fitted strength is 0.

    Attributes:
        shortcut: The shortcut.
        reason: An explanation for reports, which is stored in the debiaser file.
        has_too_few_rows: Whether the cause is a lack of bias-aligned validation rows.
    """

    shortcut: Shortcut
    reason: str
    has_too_few_rows: bool = False


class _BiasAlignedRows(NamedTuple):
    """The bias-aligned rows of one shortcut.

    Attributes:
        row_weights: 1 for a bias-aligned row and 0 for any other; probabilities without labels.
        max_loss_fraction: The fraction of the total weight that may regress.
    """

    row_weights: Scores
    max_loss_fraction: float


class _StrengthSearch:
    """Accumulates penalties on the `validation` rows, and bounds the loss on bias-aligned rows.

    The bound applies to each shortcut's rows, and to their union. Without labels, a row is
    bias-aligned in proportion to the model's probability of the favored class.
    """

    def __init__(self, validation: FlaggedDataset) -> None:
        self.validation = validation
        self.effects = clipped_log(validation.main)
        predictions = validation.main.argmax(axis=1)
        self.labels = predictions if validation.gold is None else validation.gold
        self.baseline_correct_mask = is_prediction_correct(
            predictions, self.labels, validation.task
        )

    def reset_baseline(self) -> None:
        """Measure further regressions relative to the current effects."""
        self.baseline_correct_mask = is_prediction_correct(
            self.effects.argmax(axis=1), self.labels, self.validation.task
        )

    def find_bias_aligned_rows(self, shortcut: Shortcut, flag_mask: FlagMask) -> _BiasAlignedRows:
        """Find the rows in `flag_mask` whose label is the class that `shortcut` favors."""
        validation = self.validation
        class_index = validation.classes.index(shortcut.favours)
        label_mask = is_prediction_correct(
            np.full(len(validation), class_index), self.labels, validation.task
        )
        weights = validation.main[:, class_index] if validation.gold is None else 1.0
        return _BiasAlignedRows(
            np.where(flag_mask & label_mask, weights, 0.0), shortcut.tolerance / 100
        )

    def apply_max_strength(
        self, shortcut: Shortcut, flag_mask: FlagMask, constraints: list[_BiasAlignedRows]
    ) -> float:
        """Apply a shortcut's penalty to `effects`, at the largest admissible strength.

        Flagged rows that are too long to be corrected still count against the constraints, so that
        the length limit does not strengthen the penalty on the other rows.

        Args:
            shortcut: A shortcut with weights.
            flag_mask: The validation rows that have its flag.
            constraints: The row sets whose losses are bounded.

        Returns:
            The strength c, from 0 to 1.
        """
        class_weights = np.array(shortcut.weights)
        active_mask = shortcut.compute_active_mask(self.validation, flag_mask)
        row_weights, loss_fractions = map(np.array, zip(*constraints, strict=True))
        # Add a final constraint for the union of all sets.
        max_losses = np.append(
            loss_fractions * row_weights.sum(axis=1),
            (loss_fractions[:, None] * row_weights).max(axis=0).sum(),
        )
        row_weights = np.vstack([row_weights, row_weights.max(axis=0)])
        protected_mask = self.baseline_correct_mask & (row_weights[-1] > 0)

        def iter_losses(row_mask: FlagMask, strengths: Scores) -> Iterator[Scores]:
            weights = row_weights[:, row_mask]
            effects = self.effects[row_mask]
            labels = self.labels[row_mask]
            for c in strengths:
                predictions = (effects - c * class_weights).argmax(axis=1)
                yield weights @ ~is_prediction_correct(predictions, labels, self.validation.task)

        (inactive_losses,) = iter_losses(protected_mask & ~active_mask, np.zeros(1))
        best_c = 0.0
        strengths = np.arange(1, STRENGTH_STEP_COUNT + 1) / STRENGTH_STEP_COUNT
        for c, losses in zip(
            strengths, iter_losses(protected_mask & flag_mask, strengths), strict=True
        ):
            if (inactive_losses + losses > max_losses + 1e-9).any():
                break
            best_c = float(c)
        self.effects[active_mask] -= best_c * class_weights
        return best_c


class ConditionalLogitAdjustment(Query):
    """The query log Pm − Σ c_j · flag_j · w_j. A row without a flag keeps its prediction.

    Each strength c_j is the largest value up to 1 at which no shortcut's bias-aligned rows lose
    more accuracy than that shortcut's tolerance.

    Args:
        shortcuts: The shortcuts j to correct, in fitting order.
        tolerance: The tolerance of all shortcuts, in points. With None, each keeps its tolerance,
            and losses are measured after any correction for `ALL_ROWS_FLAG`.

    Raises:
        InputError: If `tolerance` is not from 0 to 100.
    """

    name = "guarded"
    title = "guarded rule"
    features = "flags"
    strength_rules = ("tolerance",)
    strength_grid = np.linspace(0, 2, 21).round(2)
    c: float

    def __init__(self, shortcuts: Sequence[Shortcut] = (), tolerance: float | None = None) -> None:
        if tolerance is not None and not 0 <= tolerance <= 100:
            raise InputError(f"The tolerance must be from 0 to 100 points, not {tolerance}.")
        self.tolerance = tolerance
        # An explicit tolerance already bounds the loss.
        self.budget = DEFAULT_MAX_LOSS if tolerance is None else 100
        self.skipped_shortcuts: list[SkippedShortcut] = []
        self._set_shortcuts(shortcuts)

    def _set_shortcuts(self, shortcuts: Sequence[Shortcut]) -> None:
        if self.tolerance is not None:
            shortcuts = [
                replace(shortcut, tolerance=float(self.tolerance)) for shortcut in shortcuts
            ]
        self.shortcuts = list(shortcuts)
        self.flags = [shortcut.flag for shortcut in shortcuts]
        self.c = max((shortcut.c for shortcut in shortcuts), default=0.0)
        self.file_version = 4 if any(shortcut.max_words for shortcut in shortcuts) else 3

    def compute_active_mask(self, dataset: FlaggedDataset) -> FlagMask:
        mask = dataset.get_flag_mask(self.flags)
        for index, shortcut in enumerate(self.shortcuts):
            mask[:, index] = shortcut.compute_active_mask(dataset, mask[:, index])
        return mask

    def effects(self, dataset: FlaggedDataset) -> Scores:
        strengths = [shortcut.c for shortcut in self.shortcuts]
        return clipped_log(dataset.main) - self._compute_penalties(dataset, strengths)

    def compute_bias_probs(self, dataset: FlaggedDataset, summary: ValidationSummary) -> Probs:
        return softmax(
            clipped_log(summary["prior"])
            + self._compute_penalties(dataset, [1.0] * len(self.shortcuts))
        )

    def _compute_penalties(self, dataset: FlaggedDataset, strengths: list[float]) -> Scores:
        weights = np.reshape(
            [shortcut.weights for shortcut in self.shortcuts], (-1, len(dataset.classes))
        )
        return self.compute_active_mask(dataset) @ (np.array(strengths)[:, None] * weights)

    def copy_with_strength(self, c: float) -> Self:
        """Return a copy with all strengths scaled proportionally, so that the largest is `c`."""
        query = copy.copy(self)
        query._set_shortcuts(
            [
                replace(shortcut, c=c * shortcut.c / self.c if self.c else c)
                for shortcut in self.shortcuts
            ]
        )
        return query

    def fit(self, validation: FlaggedDataset) -> Self:
        """Fit the shortcuts on `validation` in sequence, starting with `ALL_ROWS_FLAG`.

        Each is fitted on the effects after the previous ones, so that no bias is removed twice.
        """
        search = _StrengthSearch(validation)
        shortcuts_with_masks = sorted(
            zip(self.shortcuts, validation.get_flag_mask(self.flags).T, strict=True),
            key=lambda pair: pair[0].flag != ALL_ROWS_FLAG,
        )
        constraints = [
            search.find_bias_aligned_rows(shortcut, flag_mask)
            for shortcut, flag_mask in shortcuts_with_masks
            if not shortcut.is_optional
        ]
        fitted_shortcuts = []
        self.skipped_shortcuts = []
        for shortcut, flag_mask in shortcuts_with_masks:
            if not shortcut.weights:
                shortcut = _estimate_shortcut_weights(shortcut, search, flag_mask)
            shortcut = shortcut.fit_length_limit(validation, flag_mask)
            aligned_rows = search.find_bias_aligned_rows(shortcut, flag_mask)
            if shortcut.flag == ALL_ROWS_FLAG and self.tolerance is None:
                shortcut = self._fit_strength(shortcut, search, flag_mask, [aligned_rows])
                search.reset_baseline()
                # Drop this shortcut's constraint, which allows any loss.
                constraints = [rows for rows in constraints if rows.max_loss_fraction < 1]
            else:
                shortcut = self._fit_strength(
                    shortcut, search, flag_mask, [*constraints, aligned_rows]
                )
                if shortcut.c and shortcut.is_optional:
                    constraints.append(aligned_rows)
            if shortcut.c or not shortcut.is_optional:
                fitted_shortcuts.append(shortcut)
        self._set_shortcuts(fitted_shortcuts)
        return self

    def _fit_strength(
        self,
        shortcut: Shortcut,
        search: _StrengthSearch,
        flag_mask: FlagMask,
        constraints: list[_BiasAlignedRows],
    ) -> Shortcut:
        """Fit `shortcut.c`, and record the reason if it is 0.

        The last of `constraints` must hold the bias-aligned rows of `shortcut`.
        """
        aligned_count = round(constraints[-1].row_weights.sum())
        # With fewer bias-aligned rows, a single regression would exceed the tolerance.
        min_count = math.ceil(100 / max(shortcut.tolerance, 1e-9))
        if shortcut.flag == ALL_ROWS_FLAG and shortcut.tolerance == 100:
            min_count = 0  # the over-predicted class may never be the gold label
        c = 0.0
        if has_too_few_rows := aligned_count < min_count:
            reason = (
                f"only {aligned_count:,} rows have it and the label it favours, "
                f"and {min_count:,} are needed"
            )
        elif not any(shortcut.weights):
            reason = "no penalty on its class would make its rows more accurate"
        else:
            c = search.apply_max_strength(shortcut, flag_mask, constraints)
            reason = "any penalty would break more rows than the tolerance allows"
        if not c:
            self.skipped_shortcuts.append(SkippedShortcut(shortcut, reason, has_too_few_rows))
        return replace(shortcut, c=c, honest_rows=aligned_count)

    def iter_warnings(self, validation: FlaggedDataset) -> Iterator[str]:
        messages = [
            f"{shortcut.flag} was not removed: {reason}."
            for shortcut, reason, has_too_few_rows in self.skipped_shortcuts
            if has_too_few_rows
        ]
        if self.tolerance == 0:
            yield "No sample size can establish a loss of 0, so at tolerance 0 nothing is changed."
        elif messages:
            if len(messages) > 3:
                messages[3:] = [f"The same applies to {len(messages) - 3} more."]
            yield " ".join([*messages, "Add validation rows, or raise the tolerance."])


def _estimate_shortcut_weights(
    shortcut: Shortcut, search: _StrengthSearch, flag_mask: FlagMask
) -> Shortcut:
    """Return a copy of `shortcut` with weights estimated from the current effects of `search`."""
    validation = search.validation
    class_index = validation.classes.index(shortcut.favours)
    if shortcut.flag == ALL_ROWS_FLAG:
        from cfdebias.auditing.association import LabeledPredictions
        from cfdebias.auditing.class_bias import compute_balancing_penalties

        weights = compute_balancing_penalties(
            search.effects, LabeledPredictions.from_flagged_dataset(validation)
        )
        if weights[class_index] != weights.max():
            class_index = int(weights.argmax())
    else:
        weights = compute_neutralizing_weights(validation, search.effects, flag_mask, class_index)
    return replace(
        shortcut, favours=validation.classes[class_index], weights=tuple(weights.tolist())
    )


def compute_neutralizing_weights(
    validation: FlaggedDataset, effects: Scores, flag_mask: FlagMask, class_index: int
) -> Scores:
    """Estimate a flag's weights from the model's scores instead of from training counts.

    The penalty maximizes accuracy on the flagged rows after they are reweighted so that the favored
    class is as frequent as in all rows. That needs no training data, and works even if the
    validation split lacks the correlation that the model learned.

    Args:
        validation: Labeled rows.
        effects: The current scores, of shape [rows, classes].
        flag_mask: The rows that have the flag.
        class_index: The class that the flag favors.

    Returns:
        One weight for each class, which is 0 except at `class_index`. All weights are 0 unless rows
        with and without that label occur both with and without the flag.
    """
    labels = validation.gold
    assert labels is not None
    one_hot = np.eye(effects.shape[1])[class_index]
    other_scores = np.where(one_hot, -np.inf, effects)
    margins = effects[:, class_index] - other_scores.max(axis=1)
    label_mask = is_prediction_correct(np.full(len(labels), class_index), labels, validation.task)
    strata = (label_mask, ~label_mask)
    if not all((mask & flag_mask).any() and (mask & ~flag_mask).any() for mask in strata):
        return 0 * one_hot
    # The reweighted change in accuracy if a row's prediction switches to the best other class.
    loss, gain = (mask.mean() / (mask & flag_mask).sum() for mask in strata)
    fixable_mask = is_prediction_correct(other_scores.argmax(axis=1), labels, validation.task)
    row_gains = np.where(label_mask, -loss, gain * fixable_mask)
    interquartile_range = np.mean(
        [np.ptp(np.quantile(margins[mask & flag_mask], [0.25, 0.75])) for mask in strata]
    )
    bandwidth = BANDWIDTH_IQR_FRACTION * interquartile_range + 0.01
    penalty = _find_min_penalty(margins[flag_mask], row_gains[flag_mask], bandwidth)
    # That estimate depends on the few bias-conflicting rows. The flag's shift of the median margin
    # has a lower variance, so it provides a lower bound.
    direct_effect = np.mean(
        [
            np.median(margins[mask & flag_mask]) - np.median(margins[mask & ~flag_mask])
            for mask in strata
        ]
    )
    if penalty:
        penalty = float(np.clip(MIN_DIRECT_EFFECT_FRACTION * direct_effect, penalty, MAX_PENALTY))
    return one_hot * round(penalty, 4)


def _find_min_penalty(margins: Scores, row_gains: Scores, bandwidth: float) -> float:
    """Return the smallest penalty that reaches `MIN_GAIN_FRACTION` of the best total gain.

    A row contributes its entry of `row_gains` once the penalty exceeds its entry of `margins`. That
    step function is smoothed over `bandwidth`.
    """
    penalties = np.linspace(0, np.clip(margins.max() + 0.01, 0, MAX_PENALTY), 200)
    gains = np.array(
        [row_gains @ np.tanh((penalty - margins) / bandwidth) for penalty in penalties]
    )
    gains -= gains[0]
    return float(penalties[np.argmax(gains >= MIN_GAIN_FRACTION * gains.max() - 1e-12)])
