"""An anytime-valid sequential test of whether bounded values have a positive sum.

The test follows Waudby-Smith and Ramdas, "Estimating means of bounded random variables by betting".
It bets a fraction of its capital on each value before observing it. If the sum is at most 0, the
capital is a nonnegative supermartingale. By Ville's inequality, the probability that it ever grows
by a factor of k is then at most 1/k, whenever the test is stopped.
"""

import numpy as np
from scipy.special import logsumexp

from cfdebias.core.arrays import FloatArray

# The initial capital is split evenly among strategies that each bet one of these fractions. A large
# fraction rejects early if the sum is far above 0. A small one rejects eventually if it is near 0.
BET_FRACTIONS = np.array([0.95, 0.85, 0.75, 0.6, 0.3, 0.1])[:, None]


def is_sum_significantly_positive(
    sample: FloatArray, population_size: float, min_value: float, error_rate: float
) -> bool:
    """Test whether the values of a population have a positive sum.

    Args:
        sample: Values drawn at random without replacement, in the order of drawing.
        population_size: The number of values in the population. Infinity means that `sample` was
            drawn with replacement.
        min_value: A lower bound on every value in the population.
        error_rate: The significance level.

    Returns:
        Whether any prefix of `sample` rejects the null hypothesis that the sum is at most 0.
    """
    # The mean of the remaining values before each draw, if the population sums to 0.
    null_means = (sample - sample.cumsum()) / (population_size - np.arange(len(sample)))
    max_losses = np.maximum(null_means - min_value, 1e-12)
    log_growth = np.log1p(BET_FRACTIONS * (sample - null_means) / max_losses).cumsum(axis=1)
    log_capital = logsumexp(log_growth, axis=0, b=1 / len(BET_FRACTIONS))
    return bool((log_capital >= -np.log(error_rate)).any())
