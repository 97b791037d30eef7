"""The formulas of the causal queries. Equation numbers refer to the paper.

`main_probs` (Pm) and `bias_probs` (Pb) are the probabilities of the main model and the bias model,
of shape [rows, classes], and `c` is the correction strength. The effects have the same shape.
"""

import numpy as np

from cfdebias.core.arrays import Probs, Scores, clipped_log


def fuse(p: Probs | float, q: Probs | float) -> Scores:
    """Combine `p` and `q` by SUM fusion, Y = log σ(p + q) (Eq. 2)."""
    with np.errstate(invalid="ignore"):  # a row without a prediction stays NaN
        return -np.logaddexp(0, -(p + q))


def total_indirect_effect(main_probs: Probs, bias_probs: Probs, c: float) -> Scores:
    """Compute the effect of `main_probs` without the direct effect of `bias_probs` (Eq. 10)."""
    return fuse(bias_probs, main_probs) - fuse(bias_probs, c)


def total_effect(main_probs: Probs, bias_probs: Probs, c: float) -> Scores:
    """Compute the effect of using `main_probs` instead of `bias_probs`, scaled by `c` (Eq. 14)."""
    return main_probs - c * bias_probs


def log_total_effect(main_probs: Probs, bias_probs: Probs, c: float) -> Scores:
    """Compute the total effect in log space, where `c` = 1 divides `main_probs` by `bias_probs`.

    This formula is not in the paper.
    """
    return clipped_log(main_probs) - c * clipped_log(bias_probs)


def decompose_total_effect(main_probs: Probs, bias_probs: Probs, c: float) -> dict[str, Scores]:
    """Decompose the shortcut's total effect at strength `c`: TE = PDE + TIE (Eqs. 5, 8 and 10).

    Returns:
        The total, pure direct and total indirect effects, under the keys `te`, `pde` and `tie`.
    """
    untreated_outcome = fuse(1 / main_probs.shape[1], c)
    return {
        "te": fuse(bias_probs, main_probs) - untreated_outcome,
        "pde": fuse(bias_probs, c) - untreated_outcome,
        "tie": total_indirect_effect(main_probs, bias_probs, c),
    }


def penalize_bias_class(main_probs: Probs, bias_class_index: int, penalty: float) -> Scores:
    """Subtract `penalty` from the log of `main_probs` in the column `bias_class_index`.

    This is the control: it treats every row alike, and uses no bias model.
    """
    return clipped_log(main_probs) - penalty * np.eye(main_probs.shape[1])[bias_class_index]
