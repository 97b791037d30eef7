"""Worst-group accuracy, where a group is the rows with equal labels and group column values."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cfdebias.core.metrics import ClassIndices, is_prediction_correct
from cfdebias.core.tasks import Task


class GroupAssignment(NamedTuple):
    """The group of each row.

    Attributes:
        ids: Each row's index into `names`.
        names: The sorted group names, such as `"gender=F, label=surgeon"`.
    """

    ids: ClassIndices
    names: list[str]


class WorstGroup(NamedTuple):
    """The group with the lowest `accuracy`, which is in percent."""

    accuracy: float
    name: str
    row_count: int


def assign_groups(
    columns: Mapping[str, Sequence[Any]], gold: ClassIndices, task: Task
) -> GroupAssignment:
    """Group rows by their column values and label.

    Args:
        columns: Each row's value in each group column, by column name.
        gold: Each row's index into `task.label_names`.
        task: The task that names the labels.

    Returns:
        A group for each combination of column values and label that occurs.
    """
    labels = np.array(task.label_names, object)[gold]
    first_part, *other_parts = [
        f"{name}=" + pd.Series(values, dtype=object).astype(str)
        for name, values in (*columns.items(), ("label", labels))
    ]
    row_groups = first_part.str.cat(other_parts, sep=", ") if other_parts else first_part
    ids, names = pd.factorize(row_groups, sort=True)
    return GroupAssignment(ids.astype(np.int64), list(names))


def find_worst_group(
    predicted: ClassIndices, gold: ClassIndices, groups: GroupAssignment, task: Task
) -> WorstGroup:
    """Return the non-empty group in `groups` on which `predicted` matches `gold` least often."""
    row_counts = np.bincount(groups.ids, minlength=len(groups.names))
    correct_mask = is_prediction_correct(predicted, gold, task)
    correct_counts = np.bincount(groups.ids, correct_mask, len(groups.names))
    accuracies = np.where(row_counts, 100 * correct_counts / np.maximum(row_counts, 1), np.inf)
    index = int(accuracies.argmin())
    return WorstGroup(float(accuracies[index]), groups.names[index], int(row_counts[index]))
