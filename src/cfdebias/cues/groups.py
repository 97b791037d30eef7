"""The group attributes of a task. Each entry of `Task.groups` is a flag spec or a column name."""

from collections.abc import Mapping, Sequence

import numpy as np

from cfdebias.core.dataset import TextDataset
from cfdebias.core.errors import InputError
from cfdebias.core.groups import GroupAssignment
from cfdebias.cues.flags import NAMED_FLAGS, THRESHOLD_SPEC, compute_flag_mask, get_group_columns

# Maps an entry of `Task.groups` to its value in each row.
GroupAttributes = Mapping[str, Sequence[str]]


def is_flag(name: str) -> bool:
    """Return whether `name` is a flag spec rather than a column name."""
    return (
        ":" in name or name.lower() in NAMED_FLAGS or bool(THRESHOLD_SPEC.fullmatch(name.lower()))
    )


def get_required_columns(names: Sequence[str]) -> tuple[str, ...]:
    """Return the columns that must be read to compute the group attributes `names`."""
    specs = list(filter(is_flag, names))
    return (*(name for name in names if name not in specs), *get_group_columns(specs))


def compute_group_attributes(dataset: TextDataset, names: Sequence[str]) -> GroupAttributes:
    """Compute the value of each group attribute in each row.

    Args:
        dataset: Rows that were read with `get_required_columns(names)`.
        names: Flag specs and column names.

    Returns:
        For each of `names`, the column's values, or `"yes"` and `"no"` for a flag.

    Raises:
        InputError: If a required column has an empty cell.
    """
    attributes = dataset.get_extra_columns(get_required_columns(names))
    for name, cells in attributes.items():
        if "" in cells:
            raise InputError(
                f"{dataset.source}: row {dataset.get_column('row')[cells.index('')] + 1:,} has no "
                f"{name}, so it belongs to no group. Fill the cell with a value such as unknown."
            )
    specs = list(filter(is_flag, names))
    flag_mask = compute_flag_mask(specs, dataset.first, dataset.second, attributes)
    attributes |= zip(specs, np.where(flag_mask, "yes", "no").T.tolist(), strict=True)
    return {name: attributes[name] for name in names}


def validate_group_coverage(
    training: GroupAssignment, validation: GroupAssignment, source: str
) -> None:
    """Check that every training group has a validation row.

    Otherwise the worst-group accuracy would omit that group, and silently select the wrong epoch.

    Args:
        training: The groups of the training rows.
        validation: The groups of the validation rows.
        source: Name of the validation data, for the error message.

    Raises:
        InputError: If a group of `training` is missing from `validation`.
    """
    if missing_groups := sorted({*training.names} - {*validation.names}):
        raise InputError(
            f"{source} has no row of the group {missing_groups[0]}, which occurs in the training "
            f"rows ({len(missing_groups):,} of {len(training.names):,} groups are missing). Add "
            "validation rows, or specify fewer groups."
        )
