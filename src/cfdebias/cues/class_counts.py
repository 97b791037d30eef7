"""Class counts of the training rows that have each flag, computed or bundled with the package."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cfdebias.core.arrays import FloatArray
from cfdebias.core.metrics import ClassIndices
from cfdebias.core.task_metadata import BUILT_IN_METADATA, get_task_metadata
from cfdebias.cues.flags import FlagMask

# The default flags of each built-in task, in fitting order.
TASK_FLAGS = {
    name: tuple(metadata.flags) for name, metadata in BUILT_IN_METADATA.items() if metadata.flags
}


@dataclass(frozen=True)
class FlagClassCounts:
    """The number of training rows in each class.

    Attributes:
        classes: Class names, in the order of the counts.
        overall_counts: Counts over all rows.
        counts_by_flag: Counts over the rows that have a flag, keyed by its spec.
    """

    classes: Sequence[str]
    overall_counts: Sequence[int]
    counts_by_flag: Mapping[str, Sequence[int]]

    @classmethod
    def from_flag_mask(
        cls,
        specs: Sequence[str],
        flag_mask: FlagMask,
        gold_labels: ClassIndices,
        classes: Sequence[str],
    ) -> "FlagClassCounts":
        """Count the labels of all rows, and of the rows that have each flag.

        Args:
            specs: The spec of each column of `flag_mask`.
            flag_mask: Boolean array of shape [rows, flags].
            gold_labels: The index in `classes` of each row's label.
            classes: Class names.
        """

        def count_labels(labels: ClassIndices) -> list[int]:
            return np.bincount(labels, minlength=len(classes)).tolist()

        counts_by_flag = {
            spec: count_labels(gold_labels[row_mask])
            for spec, row_mask in zip(specs, flag_mask.T, strict=True)
        }
        return cls(list(classes), count_labels(gold_labels), counts_by_flag)

    def compute_weights(self, spec: str, classes: Sequence[str]) -> FloatArray:
        """Compute log P(class | flag) − log P(class), with add-one smoothing.

        Args:
            spec: The flag; a key of `counts_by_flag`.
            classes: The model's classes. The rest class of a binary model, such as
                `"non-entailment"`, receives the counts of all classes that the model lacks.

        Returns:
            One weight for each of `classes`.
        """
        return np.log(
            self._compute_class_fractions(self.counts_by_flag[spec], classes)
            / self._compute_class_fractions(self.overall_counts, classes)
        )

    def _compute_class_fractions(self, counts: Sequence[int], classes: Sequence[str]) -> FloatArray:
        count_by_class = dict(zip(self.classes, counts, strict=True))
        rest_count = sum(count for name, count in count_by_class.items() if name not in classes)
        smoothed_counts = np.array([count_by_class.get(name, rest_count) + 1.0 for name in classes])
        return smoothed_counts / smoothed_counts.sum()


def load_builtin_counts(task_name: str) -> FlagClassCounts | None:
    """Return the counts bundled for the task `task_name`, or None if there are none."""
    metadata = get_task_metadata(task_name)
    counts = dict(metadata.flag_counts)
    if not counts:
        return None
    return FlagClassCounts(metadata.task["classes"], counts.pop("overall"), counts)
