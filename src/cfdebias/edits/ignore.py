"""Inference-time invariance to edits: cues are deleted from the input, or averaged out."""

import csv
import math
import shlex
from collections.abc import Callable, Sequence
from itertools import chain
from random import Random

import numpy as np

from cfdebias.core.arrays import FloatArray, Probs, clipped_log, softmax
from cfdebias.core.choices import ChoiceMapping
from cfdebias.core.errors import InputError
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.edits.base import (
    Edit,
    RowVersion,
    TextChange,
    compose_permutations,
    restore_class_order,
)
from cfdebias.edits.registry import resolve_edit
from cfdebias.text.spans import delete_cues_from_row, has_words, insert_cue
from cfdebias.text.tokenize import join_words

AUTO = "auto"


class DeletionEdit(Edit):
    """Deletes words and phrases from every text of a row.

    A sampled change deletes the cues from a row that has any, and otherwise inserts one cue.

    Args:
        flag_specs: The cues, as specs of the form `word:…` or `phrase:…`.

    Raises:
        InputError: If a spec contains no word.
    """

    stage = 0

    def __init__(self, flag_specs: Sequence[str]) -> None:
        self.flag_specs = flag_specs
        self.cues = [tuple(spec.partition(":")[2].split()) for spec in flag_specs]
        for spec, cue in zip(flag_specs, self.cues, strict=True):
            if not any(map(has_words, cue)):
                raise InputError(f"{spec!r} has no word. Add one, as in word:honestly.")
        self.name = ", ".join(flag_specs)
        self.description = f"deleting or inserting {', '.join(map(join_words, self.cues))}"

    def sample_change(self, row: TextRow, rng: Random) -> TextChange | None:
        row_without_cues = delete_cues_from_row(row, self.cues)
        cue = rng.choice(self.cues)
        if row_without_cues != row:
            return TextChange("deleted", row, row_without_cues)
        text = insert_cue(row[-1], cue, rng, as_parenthetical=rng.random() < 0.5)
        row_with_cue = (*row[:-1], text)
        is_invertible = delete_cues_from_row(row_with_cue, self.cues) == row
        return TextChange(join_words(cue), row, row_with_cue) if is_invertible else None

    def build_versions(self, row: TextRow) -> list[RowVersion]:
        return [RowVersion(delete_cues_from_row(row, self.cues))]

    def can_change_row(self, row: TextRow) -> bool:
        return delete_cues_from_row(row, self.cues) != row


def parse_edit_names(names: str | Sequence[str]) -> list[str]:
    """Parse the value of the `ignore` option.

    Args:
        names: A sequence of edit names, or one comma-separated string.

    Returns:
        The distinct names in their original order, or `[AUTO]`.

    Raises:
        InputError: If `names` is empty, or combines `auto` with other names.
    """
    if isinstance(names, str):
        names = next(csv.reader([names], skipinitialspace=True))
    names = list(dict.fromkeys(str(name).strip() for name in names))
    if not names or (len(names) > 1 and AUTO in map(str.lower, names)):
        raise InputError("Pass ignore as auto alone, or as a list of one or more edit names.")
    return [AUTO] if names[0].lower() == AUTO else names


def is_cue_spec(name: str) -> bool:
    """Return whether `name` has the form `word:…` or `phrase:…`."""
    return name.lower().startswith(("word:", "phrase:"))


def resolve_edits(
    names: Sequence[str], choices: ChoiceMapping | None = None, encoding: str | None = None
) -> list[Edit]:
    """Build the edits that `--ignore` specifies.

    Args:
        names: Cue specs, and names that `resolve_edit` accepts.
        choices: The fields that hold a judge's candidate responses, if any.
        encoding: The encoding of word list files. None means UTF-8.

    Returns:
        One `DeletionEdit` for all cue specs, if there are any, followed by the other edits.
    """
    cue_specs = list(filter(is_cue_spec, names))
    edits: list[Edit] = [DeletionEdit(cue_specs)] if cue_specs else []
    edits += [resolve_edit(name, choices, encoding) for name in names if not is_cue_spec(name)]
    return edits


def count_max_versions(edits: Sequence[Edit]) -> int:
    """Return the maximum number of model inputs for one row when `edits` are ignored."""
    return _count_aligned_versions(edits) * math.prod(
        edit.max_versions for edit in edits if not edit.has_aligned_versions
    )


def _count_aligned_versions(edits: Sequence[Edit]) -> int:
    return max((edit.max_versions for edit in edits if edit.has_aligned_versions), default=1)


class InvariantScorer(Scorer):
    """A `Scorer` whose output is the same for a row and for all its edited forms.

    The output is the mean over the row's versions, which are the same for every edited form.
    Versions without a prediction are excluded from the mean. An edit that can abstain splits the
    versions into groups, such as one for each order of the choices. The row then has a prediction
    only if all groups predict the same class.

    Args:
        scorer: The model to wrap.
        edits: The edits to ignore, as objects or names.

    Raises:
        InputError: If an edit is unknown, or cannot be ignored at inference.
    """

    def __init__(self, scorer: Scorer, edits: Sequence[str | Edit]) -> None:
        resolved_edits = resolve_edits([edit for edit in edits if isinstance(edit, str)])
        self.edits = validate_and_sort_edits(
            resolved_edits + [edit for edit in edits if isinstance(edit, Edit)]
        )
        self.max_versions = count_max_versions(self.edits)
        self.scorer = scorer
        self.classes = scorer.classes
        self.has_single_output = scorer.has_single_output

    @property
    def call_count(self) -> int:  # type: ignore[override]
        return self.scorer.call_count

    def build_versions(self, row: TextRow) -> list[RowVersion]:
        """Return all inputs that the wrapped model scores instead of `row`."""
        return list(chain.from_iterable(self._build_version_groups(row)))

    def logits(self, texts: Sequence[TextRow]) -> FloatArray:
        return self._compute_aggregate_logits(texts, self.scorer.logits)

    def recompute_logits(self, texts: Sequence[TextRow]) -> FloatArray:
        return self._compute_aggregate_logits(texts, self.scorer.recompute_logits)

    def is_truncated(self, texts: Sequence[TextRow]) -> list[bool]:
        return self.scorer.is_truncated([self.build_versions(row)[0].texts for row in texts])

    def predict_probabilities(
        self, texts: Sequence[TextRow], original_probs: Probs | None = None
    ) -> Probs:
        """Compute the invariant class probabilities.

        Args:
            texts: The rows to score.
            original_probs: The wrapped model's probabilities for `texts`. If they are passed, the
                model runs only on versions that are not among `texts`.

        Returns:
            An array of shape [rows, classes]. A row without a prediction is all NaN.
        """
        cached_probs = (
            {} if original_probs is None else dict(zip(texts, original_probs, strict=True))
        )

        def compute_logits(rows: Sequence[TextRow]) -> FloatArray:
            new_rows = [row for row in dict.fromkeys(rows) if row not in cached_probs]
            new_logits = dict(
                zip(new_rows, self.scorer.logits(new_rows) if new_rows else (), strict=True)
            )
            return np.array(
                [
                    new_logits[row] if row in new_logits else clipped_log(cached_probs[row])
                    for row in rows
                ]
            )

        return softmax(self._compute_aggregate_logits(texts, compute_logits))

    def _build_version_groups(self, row: TextRow) -> list[list[RowVersion]]:
        """Return the versions of `row`, with one group for each version of the abstaining edits."""
        abstaining_edits = [edit for edit in self.edits if edit.can_abstain]
        return [
            _expand_versions([edit for edit in self.edits if not edit.can_abstain], version)
            for version in _expand_versions(abstaining_edits, RowVersion(row))
        ]

    def _compute_aggregate_logits(
        self, texts: Sequence[TextRow], compute_logits: Callable[[Sequence[TextRow]], FloatArray]
    ) -> FloatArray:
        """Score all versions of `texts` in one call to `compute_logits`, and aggregate by row."""
        if not texts:
            return np.empty((0, len(self.classes)))
        groups_by_row = list(map(self._build_version_groups, texts))
        inputs = [
            version.texts for groups in groups_by_row for group in groups for version in group
        ]
        version_logits = iter(compute_logits(inputs))
        row_logits = []
        for groups in groups_by_row:
            group_logits = [
                self._average_logits(
                    [
                        restore_class_order(next(version_logits), version.class_permutation)
                        for version in group
                    ]
                )
                for group in groups
            ]
            row_logits.append(self._average_if_unanimous(group_logits))
        return np.array(row_logits)

    def _average_logits(self, logits: list[FloatArray]) -> FloatArray:
        """Average the non-NaN `logits` as probabilities, or directly for a single-output model."""
        if len(logits) == 1:
            return logits[0]
        valid_logits = np.array([vector for vector in logits if not np.isnan(vector).any()])
        if not len(valid_logits):
            return logits[0]
        if self.has_single_output:
            return valid_logits.mean(axis=0)
        return clipped_log(softmax(valid_logits).mean(axis=0))

    def _average_if_unanimous(self, logits: list[FloatArray]) -> FloatArray:
        """Average `logits` if they all predict the same class, and otherwise return NaN."""
        if len(logits) == 1:
            return logits[0]
        if np.isnan(logits).any() or len({vector.argmax() for vector in logits}) > 1:
            return np.full(len(self.classes), np.nan)
        return self._average_logits(logits)


def _expand_versions(edits: Sequence[Edit], initial_version: RowVersion) -> list[RowVersion]:
    """Apply `edits` to `initial_version` in sequence, and return the distinct versions, sorted."""
    # Each entry holds a version, and the index that selects among the versions of aligned edits.
    entries = [(initial_version, index) for index in range(_count_aligned_versions(edits))]
    for edit in edits:
        children_by_parent = {parent: edit.build_versions(parent.texts) for parent in dict(entries)}
        next_entries = []
        for parent, aligned_index in entries:
            children = children_by_parent[parent]
            if edit.has_aligned_versions:
                children = [children[aligned_index % len(children)]]
            for texts, permutation in children:
                child = RowVersion(
                    texts, compose_permutations(parent.class_permutation, permutation)
                )
                next_entries.append((child, aligned_index))
        entries = next_entries
    return sorted(
        dict(entries), key=lambda version: (version.texts, version.class_permutation or ())
    )


def supports_hard_labels(edits: Sequence[Edit]) -> bool:
    """Return whether `edits` can be ignored for a model that outputs classes without scores.

    That requires that no edit averages its versions, because averaged hard labels often tie.
    """
    return all(edit.can_abstain or edit.max_versions == 1 for edit in edits)


def validate_and_sort_edits(edits: Sequence[Edit]) -> list[Edit]:
    """Return `edits` in the order in which they are applied at inference.

    Raises:
        InputError: If an edit cannot be ignored at inference.
    """
    for edit in edits:
        if not edit.can_ignore:
            raise InputError(
                f"{edit.name} cannot be ignored at inference, because the edit is not invertible. "
                "Fine-tune the model to be invariant instead: "
                f"cfdebias repair ROWS --model MODEL --ignore {shlex.quote(edit.name)} -o DIR"
            )
    return sorted(edits, key=lambda edit: edit.stage)
