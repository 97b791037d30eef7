"""Sample weights for the methods that train on some rows more often than on others.

A function's parameters after `examples` are the method's `params` in the settings.
"""

import logging

import numpy as np
from numpy.typing import NDArray

from cfdebias.core.errors import warn_user
from cfdebias.models.training.step import TrainingExamples

log = logging.getLogger(__name__)


def compute_group_balanced_weights(examples: TrainingExamples) -> NDArray[np.float64]:
    """Weight each row of `examples` by 1 / its group's size, as GroupDRO's authors do."""
    groups = np.asarray(examples.groups)
    return 1 / np.bincount(groups)[groups]


def compute_jtt_weights(
    examples: TrainingExamples, upweight: float | None = None
) -> NDArray[np.float64]:
    """Upweight the rows that the teacher misclassifies (JTT, Liu et al., 2021).

    Args:
        examples: The training rows, with `teacher_logits`.
        upweight: Weight of a misclassified row. By default, the misclassified rows have the same
            total weight as all others, but at least 1 each. The authors' code counts only the added
            copies of a row, so their value 6 corresponds to 7 here.

    Returns:
        The weight of each row: `upweight` or 1.
    """
    error_mask = np.asarray(examples.teacher_logits).argmax(axis=1) != examples.gold
    error_count = error_mask.sum()
    if not error_count:
        warn_user(
            "JTT's first model classifies every training row correctly, so no row is upweighted."
        )
    upweight = upweight or max(1.0, (~error_mask).sum() / max(1, error_count))
    log.info("The first model misclassified %d rows. Each has weight %.1f.", error_count, upweight)
    return np.where(error_mask, upweight, 1.0)
