"""The input of an audit or a correction: a split's texts, flags and model probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cfdebias.core.arrays import Probs
from cfdebias.core.dataset import TextDataset
from cfdebias.core.metrics import ClassIndices
from cfdebias.core.tasks import Task
from cfdebias.cues.flags import FlagMask, GroupColumns, compute_flag_mask
from cfdebias.text.tokenize import tokenize_unicode

if TYPE_CHECKING:
    from cfdebias.cues.candidates import CandidateFlags


@dataclass(frozen=True)
class FlaggedDataset:
    """The rows of one split, with lazily computed flags.

    Custom queries receive this object, so public fields may be added but never renamed or removed.

    Attributes:
        task: The task whose classes the probabilities refer to.
        main: Main model probabilities Pm, of shape [rows, classes].
        bias: Bias model probabilities Pb, of shape [rows, classes].
        gold: The index in `task.label_names` of each row's label, or None without labels.
        first: The first text of each row; empty strings for a single-text dataset.
        second: The second, or only, text of each row.
        groups: The values of each group column, keyed by column name.
    """

    task: Task
    main: Probs
    bias: Probs
    gold: ClassIndices | None = None
    first: Sequence[str] = ()
    second: Sequence[str] = ()
    groups: GroupColumns = field(default_factory=dict)
    _flag_masks: dict[str, FlagMask] = field(default_factory=dict, repr=False)
    # Other values derived from the texts.
    _cache: dict[str, Any] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.main)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    def get_flag_mask(self, specs: Sequence[str]) -> FlagMask:
        """Return a boolean array of shape [rows, flags] with a column for each of `specs`.

        Each flag is evaluated once. Masks that `get_candidates` has computed are reused.
        """
        if new_specs := [spec for spec in dict.fromkeys(specs) if spec not in self._flag_masks]:
            candidates = self._cache.get("candidates")
            cached_masks = candidates.get_flag_masks(new_specs) if candidates else {}
            new_mask = compute_flag_mask(
                new_specs, self.first, self.second, self.groups, cached_masks
            )
            self._flag_masks.update(zip(new_specs, new_mask.T, strict=True))
        return np.array([self._flag_masks[spec] for spec in specs], bool).reshape(-1, len(self)).T

    def get_word_counts(self, row_mask: FlagMask) -> NDArray[np.int64]:
        """Return the word counts of both texts of the rows in `row_mask`, of shape [rows, 2].

        Each row is tokenized at most once.
        """
        if "word_counts" not in self._cache:
            self._cache["word_counts"] = np.full((len(self), 2), -1)
        word_counts = self._cache["word_counts"]
        for index in np.flatnonzero(row_mask & (word_counts[:, 0] < 0)).tolist():
            word_counts[index] = (
                len(tokenize_unicode(self.first[index])),
                len(tokenize_unicode(self.second[index])),
            )
        return word_counts[row_mask]

    def get_candidates(self) -> "CandidateFlags":
        """Return the candidate flags of an audit. Only the first call tokenizes the texts."""
        from cfdebias.cues.candidates import find_candidates

        if "candidates" not in self._cache:
            self._cache["candidates"] = find_candidates(self.first, self.second, self.groups)
        return self._cache["candidates"]

    def get_duplicate_ids(self) -> NDArray[np.intp]:
        """Return an id for each row, which is equal for rows with the same texts and groups."""
        if "duplicate_ids" not in self._cache:
            rows = zip(self.first, self.second, *self.groups.values(), strict=True)
            self._cache["duplicate_ids"] = pd.factorize(np.fromiter(map(hash, rows), np.int64))[0]
        return self._cache["duplicate_ids"]

    def select_rows(self, row_indices: NDArray[np.intp]) -> "FlaggedDataset":
        """Return the subset at `row_indices`, which inherits the flag masks computed so far."""

        def select_cells(cells: Sequence[str]) -> list[str]:
            return [cells[index] for index in row_indices.tolist()] if len(cells) else []

        return replace(
            self,
            main=self.main[row_indices],
            bias=self.bias[row_indices],
            gold=None if self.gold is None else self.gold[row_indices],
            first=select_cells(self.first),
            second=select_cells(self.second),
            groups={name: select_cells(cells) for name, cells in self.groups.items()},
            _flag_masks={spec: mask[row_indices] for spec, mask in self._flag_masks.items()},
            _cache={},
        )


def build_flagged_dataset(
    dataset: TextDataset,
    task: Task,
    main_probs: Probs,
    gold_labels: ClassIndices | None,
    group_columns: Sequence[str] = (),
) -> FlaggedDataset:
    """Build a `FlaggedDataset` whose bias model probabilities are uniform.

    Args:
        dataset: The texts.
        task: The task whose classes `main_probs` refers to.
        main_probs: Main model probabilities, of shape [rows, classes].
        gold_labels: The index in `task.label_names` of each row's label, or None without labels.
        group_columns: Names of extra columns that were requested when `dataset` was read.
    """
    groups = dataset.get_extra_columns(group_columns)
    uniform_probs = np.broadcast_to(1 / main_probs.shape[1], main_probs.shape)
    return FlaggedDataset(
        task, main_probs, uniform_probs, gold_labels, dataset.first, dataset.second, groups
    )
