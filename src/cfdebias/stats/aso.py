"""Comparison of two systems' scores over seeds: Almost Stochastic Order (ASO) and t intervals."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from scipy import stats

CONFIDENCE_LEVEL = 0.95
MIN_SEEDS = 3
RESAMPLE_COUNT = 1000
QUANTILE_STEP = 0.005


def _build_quantile_function(scores: Sequence[float]) -> Callable[[Any], Any]:
    sorted_scores = np.sort(scores)
    return lambda p: sorted_scores.take(np.ceil(len(scores) * p).astype(int) - 1, mode="clip")


@cache
def _generate_uniform_samples(size: int) -> Any:
    """Draw `size` uniform numbers for each bootstrap resample, as deepsig does with `seed=0`."""
    return np.array(
        [np.random.RandomState(index + 1).uniform(size=size) for index in range(RESAMPLE_COUNT)]
    )


def compute_eps_min(scores: Sequence[float], baseline_scores: Sequence[float]) -> float | None:
    """Compute the ASO statistic eps_min.

    The result equals `deepsig.aso(scores, baseline_scores, seed=0)`, which takes seconds per call
    and reseeds NumPy's global generator. This function therefore does the resampling itself, and
    uses only deepsig's violation ratio.

    Args:
        scores: The score of each seed of the system that is claimed to be better.
        baseline_scores: The score of each seed of the other system.

    Returns:
        A value from 0 to 1. Below 0.2, `scores` is almost stochastically greater. None if either
        system has fewer than `MIN_SEEDS` seeds.
    """
    if min(len(scores), len(baseline_scores)) < MIN_SEEDS:
        return None
    from deepsig.aso import compute_violation_ratio  # type: ignore[import-untyped]

    @cache  # with few seeds, there are few distinct resamples
    def compute_ratio(sample: tuple[float, ...], baseline_sample: tuple[float, ...]) -> float:
        return compute_violation_ratio(
            None,
            None,
            _build_quantile_function(sample),
            _build_quantile_function(baseline_sample),
            QUANTILE_STEP,
        )

    uniforms, baseline_uniforms = np.split(
        _generate_uniform_samples(len(scores) + len(baseline_scores)), [len(scores)], axis=1
    )
    resamples = np.sort(_build_quantile_function(scores)(uniforms))
    baseline_resamples = np.sort(_build_quantile_function(baseline_scores)(baseline_uniforms))
    with warnings.catch_warnings(action="ignore"):  # deepsig warns about every tied resample
        observed_ratio = compute_ratio(tuple(scores), tuple(baseline_scores))
        ratios = [
            compute_ratio(tuple(sample), tuple(baseline_sample))
            for sample, baseline_sample in zip(resamples, baseline_resamples, strict=True)
        ]
    return float(
        np.clip(observed_ratio - np.std(ratios) * stats.norm.ppf(1 - CONFIDENCE_LEVEL), 0, 1)
    )


def compute_mean_difference(
    scores: Sequence[float], baseline_scores: Sequence[float], *, paired: bool
) -> tuple[float, float | None, float | None]:
    """Compute the difference of two means with its t confidence interval.

    Args:
        scores: The score of each seed of one system.
        baseline_scores: The score of each seed of the system whose mean is subtracted.
        paired: Whether to pair the scores by seed. If False, Welch's interval is used.

    Returns:
        The difference and its lower and upper bound. The bounds are None with fewer than
        `MIN_SEEDS` seeds, and equal the difference if the samples have no variance.
    """
    gain = float(np.asarray(scores).mean() - np.asarray(baseline_scores).mean())
    if min(len(scores), len(baseline_scores)) < MIN_SEEDS:
        return gain, None, None
    with warnings.catch_warnings(action="ignore"):  # SciPy warns about samples without variance
        if paired:
            result = stats.ttest_rel(scores, baseline_scores)
        else:
            result = stats.ttest_ind(scores, baseline_scores, equal_var=False)
        low, high = result.confidence_interval(CONFIDENCE_LEVEL)
    return (gain, float(low), float(high)) if np.isfinite([low, high]).all() else (gain, gain, gain)
