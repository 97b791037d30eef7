"""The exact sign test, and the Wilson confidence interval of a proportion."""

from typing import Any

import numpy as np
import scipy  # its submodules load lazily, which keeps the start-up of `apply` fast


def compute_sign_test_p_value(win_count: int, loss_count: int) -> float:
    """Run an exact one-sided sign test.

    Args:
        win_count: The number of pairs that favor the alternative hypothesis.
        loss_count: The number of pairs that favor its opposite. Ties count as neither.

    Returns:
        The probability of at least `win_count` wins if wins and losses are equally likely.
    """
    return float(scipy.special.bdtrc(win_count - 1, win_count + loss_count, 0.5))


def compute_wilson_interval(count: Any, total: Any) -> tuple[Any, Any, Any]:
    """Estimate a proportion with its 95% Wilson interval, elementwise for arrays and Series.

    Args:
        count: The number of successes.
        total: The number of trials. 0 is treated as 1.

    Returns:
        `count / total`, and the lower and upper confidence bound.
    """
    z = 1.959964
    n = np.maximum(total, 1)
    rate = count / n
    center = (count + z**2 / 2) / (n + z**2)
    half_width = z * np.sqrt(count * (1 - rate) + z**2 / 4) / (n + z**2)
    # Rounding error can put the upper bound below a rate of 1.
    return rate, center - half_width, np.maximum(center + half_width, rate)
