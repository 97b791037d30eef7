"""Detection of the scale of scores, their conversion to logits, and filling of top-k gaps."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cfdebias.core.arrays import FloatArray, clipped_log
from cfdebias.core.errors import InputError
from cfdebias.io.options import ReadOptions

OutputScale = Literal["logits", "probabilities", "percentages", "log-probabilities", "predictions"]
# The logits, and the scale from which they were converted.
LogitsAndScale = tuple[FloatArray, OutputScale]
# Formats a row index as a location for a message.
LocationFormatter = Callable[[int], str]
UNBOUNDED_SCALES = ("logits", "log-probabilities")
# How far floating-point error may move a probability outside [0, 1].
ROUNDING_TOLERANCE = 1e-4
# Up to this many rows of logits can resemble invalid probabilities by chance.
MAX_AMBIGUOUS_ROWS = 4
RERUN_SUGGESTION = "Run the model on that row again, and keep the scores of all classes."


def compute_sum_tolerance(class_count: int) -> float:
    """Return how far from 1 the sum of `class_count` probabilities with two decimals may be."""
    return min(max(0.02, 0.005 * class_count), 0.1) + 1e-9


def convert_to_logits(
    values: FloatArray,
    format_location: LocationFormatter,
    read_options: ReadOptions,
    column_names: Sequence[str] = (),
) -> LogitsAndScale:
    """Detect the scale of scores, and convert them to logits.

    Args:
        values: Scores of shape [rows, columns].
        format_location: Formats a row index for error messages.
        read_options: Provides `expected_scale` and `fitted_on_logits`.
        column_names: Normalized column names. If all contain "logit", scores in [0, 1] that do not
            sum to 1 are accepted as logits.

    Returns:
        The logits and the detected scale. A single column becomes two. On the scale "predictions",
        the rows are one-hot instead of logits.

    Raises:
        InputError: If the scale is ambiguous, or inconsistent between rows or with
            `read_options.expected_scale`.
    """
    expected_scale = read_options.expected_scale
    has_logit_names = bool(column_names) and all("logit" in name for name in column_names)
    if values.shape[1] == 1:
        logits, scale = _convert_single_score(
            values[:, 0], format_location, has_logit_names or expected_scale == "logits"
        )
    elif expected_scale in UNBOUNDED_SCALES:
        return replace_infinite_logits(values), "logits"
    else:
        logits, scale = _convert_score_matrix(
            values, format_location, has_logit_names, read_options.fitted_on_logits
        )
    if scale == "logits" and expected_scale not in (None, *UNBOUNDED_SCALES):
        raise InputError(
            f"{format_location(0)}: the model returned {expected_scale} at first, but not in this "
            f"output. {RERUN_SUGGESTION}"
        )
    return logits, scale


def _convert_score_matrix(
    values: FloatArray,
    format_location: LocationFormatter,
    has_logit_names: bool,
    fitted_on_logits: bool,
) -> LogitsAndScale:
    """Convert `values` with several columns. All rows must be on the scale of the majority."""
    row_min = values.min(axis=1)
    row_max = values.max(axis=1)
    row_sum = values.sum(axis=1)
    one_hot_mask = (row_min == 0) & (row_max == 1) & (row_sum == 1)
    if len(values) > 1 and one_hot_mask.all():
        return values, "predictions"
    # A constant row, which is what a failed call leaves, carries no evidence of the scale.
    informative_mask = (row_min < row_max) & ~one_hot_mask
    is_in_unit_range = row_min.min() >= 0 and row_max.max() <= 1 and not has_logit_names
    tolerance = compute_sum_tolerance(values.shape[1])
    expected_sums: dict[OutputScale, int] = {"probabilities": 1, "percentages": 100}
    for scale, expected_sum in expected_sums.items():
        valid_mask = (row_min >= -ROUNDING_TOLERANCE) & (
            np.abs(row_sum / expected_sum - 1) <= tolerance
        )
        if valid_mask.all():
            return clipped_log(values / expected_sum), scale
        is_majority = 2 * (valid_mask & informative_mask).sum() >= max(informative_mask.sum(), 1)
        if scale == "probabilities":
            is_likely_scale = is_majority or is_in_unit_range
        else:
            is_likely_scale = is_majority and valid_mask.sum() > 2
        if is_likely_scale and not (fitted_on_logits and len(values) <= MAX_AMBIGUOUS_ROWS):
            i = int(np.argmin(valid_mask))
            problem = (
                f"sums to {row_sum[i]:.3g}, not {expected_sum}"
                if row_min[i] >= 0
                else f"contains {row_min[i]:.3g}"
            )
            raise InputError(
                f"{format_location(i)} {problem}, although the scores look like {scale}. If a "
                "model call failed, run the model on that row again. Otherwise, pass the softmax "
                "over all classes, or the logits. With --scores, select the correct columns, or "
                "one output of a multi-label model."
            )
    if row_max.max() > 0:
        return replace_infinite_logits(values), "logits"
    valid_mask = np.abs(np.exp(values).sum(axis=1) - 1) <= tolerance
    failed_mask = ~valid_mask & (row_min == row_max)
    if failed_mask.any() and valid_mask.any() and (valid_mask | failed_mask).all():
        i = int(np.argmax(failed_mask))
        raise InputError(
            f"{format_location(i)} is all {row_min[i]:.3g}, although the other rows are "
            f"log-probabilities. {RERUN_SUGGESTION}"
        )
    return replace_infinite_logits(values), "log-probabilities" if valid_mask.all() else "logits"


def replace_infinite_logits(logits: FloatArray) -> FloatArray:
    """Replace -inf in `logits` with a value far below the row's maximum, to avoid NaN later."""
    if logits.min() > -np.inf:
        return logits
    return np.where(
        np.isinf(logits), logits.max(axis=1, keepdims=True) + clipped_log(np.zeros(1)), logits
    )


def _convert_single_score(
    scores: FloatArray, format_location: LocationFormatter, are_logits: bool
) -> LogitsAndScale:
    """Convert `scores` to two columns: a probability p to log(1 - p, p), a logit z to (0, z)."""
    if not are_logits:
        in_range_mask = (scores >= -ROUNDING_TOLERANCE) & (scores <= 1 + ROUNDING_TOLERANCE)
        if in_range_mask.all():
            probs = np.column_stack([1 - scores, scores])
            if len(scores) > 1 and np.isin(scores, (0, 1)).all():
                return probs, "predictions"
            return clipped_log(probs), "probabilities"
        outliers = scores[~in_range_mask]
        # A single repeated integer, such as -1, is probably a sentinel for a failed call.
        is_sentinel = len(set(outliers.tolist())) == 1 and outliers[0] == round(outliers[0], 0)
        if in_range_mask.sum() > 1 and (is_sentinel or in_range_mask.mean() > 0.9):
            raise InputError(
                f"{format_location(int(np.argmin(in_range_mask)))} contains {outliers[0]:.3g}, "
                f"although the scores look like probabilities. {RERUN_SUGGESTION} If they are "
                "logits, name their column logit."
            )
        if len(scores) >= 8 and (scores.min() >= 0 or scores.max() <= 0):
            raise InputError(
                f"{format_location(0)}: one score per row, from {scores.min():.3g} to "
                f"{scores.max():.3g}, may be a logit, a log-probability, a percentage or a rating. "
                "Pass probabilities, or name their column logit."
            )
    logits = np.column_stack([np.zeros_like(scores), np.minimum(scores, 1e3)])
    return replace_infinite_logits(logits), "logits"


def fill_missing_scores(
    values: FloatArray, missing_mask: NDArray[np.bool_], omitted_mask: NDArray[np.bool_]
) -> FloatArray:
    """Fill in the scores of the classes that top-k lists omit.

    A missing score is filled only if the remaining probability mass is small enough for the class
    to have ranked last. Otherwise it may be lost data, and stays NaN. Among log-probabilities, an
    omitted key is always filled.

    Args:
        values: Probabilities or log-probabilities of shape [rows, classes].
        missing_mask: True where a cell is empty or its key is omitted. Same shape as `values`.
        omitted_mask: True where the row's record has no key for the class. Same shape as `values`.

    Returns:
        `values` with an equal fraction of the remaining mass for each missing probability, or -inf
        for each missing log-probability. Unchanged if `values` is on another scale.
    """
    if missing_mask.all(axis=1).any() or np.isnan(values[~missing_mask]).any():
        return values
    known_values = np.where(missing_mask, np.nan, values)
    is_log_scale = np.nanmax(known_values) <= 0
    probs = np.exp(known_values) if is_log_scale else known_values
    remaining_mass = 1 - np.nansum(probs, axis=1, keepdims=True)
    if np.nanmin(probs) < 0 or remaining_mass.min() < -compute_sum_tolerance(values.shape[1]):
        return values
    fill_probs = np.maximum(remaining_mass, 0) / np.maximum(
        missing_mask.sum(axis=1, keepdims=True), 1
    )
    ranks_last_mask = fill_probs <= (
        np.nanmin(probs, axis=1, keepdims=True) + compute_sum_tolerance(1)
    )
    if is_log_scale:
        return np.where(missing_mask & (ranks_last_mask | omitted_mask), -np.inf, values)
    return np.where(missing_mask & ranks_last_mask, fill_probs, values)
