"""The review file: a CSV sample of the rows whose prediction changed, for the user to label.

Rows are sampled in the order of a hash of their texts, so rerunning a command samples the same
rows without any stored state. A key column links each label to its row, because a spreadsheet
may rewrite a text such as 007 or 1/2.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cfdebias.core.dataset import TextDataset
from cfdebias.core.errors import InputError, UndecidedError, format_unknown_name, warn_user
from cfdebias.core.metrics import ClassIndices
from cfdebias.core.storage import PathLike
from cfdebias.core.tasks import Task, normalize_name
from cfdebias.io import ReadOptions, normalize_label, read_dataset, write_rows

FIRST_ROUND_SIZE = 40
LATER_ROUND_SIZE = 60
# The fraction of a sample's labels that may be missing. Some rows are too hard to label, and a
# nondeterministic model changes a slightly different set of rows in each run.
MAX_MISSING_FRACTION = 0.1
KEY_COLUMN = "review_key"
LABEL_COLUMN = "label"
RowIndices = NDArray[np.int64]


def get_default_review_path(output_path: PathLike) -> Path:
    """Return `<name>.review.csv` for an `output_path` that is `<name>.json` or a directory."""
    path = Path(output_path)
    if path.name in ("", ".."):
        path = path.resolve()
    return path.with_name(f"{path.name.removesuffix('.json')}.review.csv")


class LabelReview:
    """The changed rows in random order, with their labels from the dataset and from review files.

    Args:
        dataset: All rows.
        task: The task whose labels a review file may contain.
        gold: The class index of each row of `dataset`, or -1 if the row has no label.
        changed_indices: The indices of the rows whose prediction changed.
        seed: The seed for the order of the changed rows.

    Attributes:
        gold: A copy of the argument, updated with the labels read from review files.
        row_keys: The key of each changed row, by row index.
        shuffled_indices: `changed_indices` in random order.
        unlabeled_indices: The `shuffled_indices` that have no label in the dataset.
        requested_count: The number of `unlabeled_indices` covered by the files read so far.
        review_paths: The files read so far.
    """

    def __init__(
        self,
        dataset: TextDataset,
        task: Task,
        gold: ClassIndices,
        changed_indices: RowIndices,
        seed: int,
    ) -> None:
        self.dataset = dataset
        self.task = task
        self.gold = gold.copy()
        row_keys = dataset.select_rows(changed_indices).compute_row_keys()
        self.row_keys = dict(zip(changed_indices.tolist(), row_keys, strict=True))
        self.shuffled_indices = changed_indices[np.argsort(_compute_shuffle_keys(row_keys, seed))]
        self.unlabeled_indices = self.shuffled_indices[gold[self.shuffled_indices] < 0]
        self.requested_count = 0
        self.review_paths: list[str] = []

    @property
    def sampled_indices(self) -> RowIndices:
        """A random sample: `shuffled_indices` up to the first unlabeled row not yet requested."""
        if self.requested_count >= len(self.unlabeled_indices):
            return self.shuffled_indices
        first_unrequested_index = self.unlabeled_indices[self.requested_count]
        return self.shuffled_indices[: (self.shuffled_indices == first_unrequested_index).argmax()]

    def request_labels(self, review_path: PathLike | None) -> None:
        """Read the labels of the next round of unlabeled rows into `gold`.

        Args:
            review_path: The review file of this round. If it does not exist, it is written.

        Raises:
            UndecidedError: If `review_path` is None, was just written, or has no labels yet.
            InputError: If the file belongs to other rows, or has an invalid label.
        """
        round_size = LATER_ROUND_SIZE if self.requested_count else FIRST_ROUND_SIZE
        row_indices = self.unlabeled_indices[self.requested_count :][:round_size]
        if review_path is None:
            raise UndecidedError(
                f"Labels are needed for {len(row_indices):,} rows whose prediction changes. Pass "
                "labeled rows, or pass a CSV path as review= to have those rows written to it."
            )
        path = Path(review_path)
        if not path.exists():
            written_count = self._write_review_file(path, row_indices)
            raise UndecidedError(
                f"Wrote {written_count:,} rows to {review_path}. {self._instruction}"
            )
        label_by_key = self._read_labels(path, row_indices)
        if max(label_by_key.values()) < 0:
            raise UndecidedError(f"{review_path} has no labels yet. {self._instruction}")
        self.requested_count += len(row_indices)
        self.review_paths.append(str(review_path))
        for index in self.unlabeled_indices.tolist():
            self.gold[index] = max(self.gold[index], label_by_key.get(self.row_keys[index], -1))

    def validate_label_coverage(self) -> None:
        """Raise `UndecidedError` if so many labels are missing that they may prevent a verdict."""
        missing_count = (self.gold[self.sampled_indices] < 0).sum()
        if self.review_paths and missing_count > MAX_MISSING_FRACTION * len(self.sampled_indices):
            raise UndecidedError(
                f"{missing_count:,} labels are missing in {', '.join(self.review_paths)}, and "
                "each counts against any verdict. Label every row with its most likely class, and "
                "run the same command again. If rows were deleted, start again with a new "
                "--review path."
            )

    @property
    def _instruction(self) -> str:
        classes = self.task.classes
        class_list = ", ".join(classes if len(classes) <= 12 else [*classes[:10], "…"])
        return f"Fill in its column {LABEL_COLUMN} ({class_list}), and run the same command again."

    def _write_review_file(self, path: Path, row_indices: RowIndices) -> int:
        """Write the distinct rows at `row_indices` to `path`, and return their number."""
        if path.suffix.lower() != ".csv":
            raise InputError(f"The review file is written as CSV, so {path} must end in .csv.")
        keys = [self.row_keys[index] for index in row_indices.tolist()]
        texts = self.dataset.select_rows(row_indices).get_texts()
        texts_by_key = dict(zip(keys, texts, strict=True))
        reserved_names = (normalize_name(KEY_COLUMN), LABEL_COLUMN)
        text_columns = [
            f"{field} (text)" if normalize_name(field) in reserved_names else field
            for field in self.dataset.fields
        ]
        csv_rows = [[key, *row_texts, ""] for key, row_texts in texts_by_key.items()]
        write_rows(path, [[KEY_COLUMN, *text_columns, LABEL_COLUMN], *csv_rows], bom=True)
        return len(csv_rows)

    def _read_labels(self, path: Path, row_indices: RowIndices) -> dict[str, int]:
        """Return the class index of each key in `path`, or -1 if its label is empty."""
        table = _read_keys_and_labels(path)
        keys = [key.strip().lower() for key in table.get_field_texts(0)]
        expected_keys = {self.row_keys[index] for index in row_indices.tolist()}
        _validate_review_keys(path, set(keys) - {""}, expected_keys)
        label_by_alias = {
            normalize_label(alias): label for alias, label in self.task.label_by_alias.items()
        }
        label_by_key = dict.fromkeys(keys, -1)
        for key, label in zip(keys, table.get_column(f":{LABEL_COLUMN}"), strict=True):
            alias = normalize_label(label)
            if not alias:
                continue
            location = f"{path}, at the key {key or '(none)'}"
            if alias not in label_by_alias:
                raise InputError(
                    f"{location}: {format_unknown_name('label', label[:60], self.task.label_names)}"
                )
            class_index = self.task.label_names.index(label_by_alias[alias])
            if label_by_key[key] not in (-1, class_index):
                raise InputError(f"{location}: two rows have different labels. Keep one.")
            label_by_key[key] = class_index
        return label_by_key


def _validate_review_keys(path: Path, actual_keys: set[str], expected_keys: set[str]) -> None:
    """Reject a file with many unexpected keys. A missing key only warns, and counts as no label."""
    unexpected_count = len(actual_keys - expected_keys)
    if unexpected_count > MAX_MISSING_FRACTION * len(actual_keys):
        raise InputError(
            f"{path} belongs to other rows, other models or another --seed: {unexpected_count:,} "
            f"of its {len(actual_keys):,} rows are not in the current sample. It is never "
            "overwritten, so pass a new path to --review. If the model is nondeterministic, store "
            "its predictions with --cache."
        )
    if actual_keys != expected_keys:
        warn_user(
            f"{path} lacks {len(expected_keys - actual_keys):,} of the rows in the current sample. "
            "They count as unlabeled."
        )


def _read_keys_and_labels(path: Path, encoding: str | None = None) -> TextDataset:
    """Read the review file at `path`, with the keys as its only text field."""
    read_options = ReadOptions(text=(KEY_COLUMN,), extra_columns=(LABEL_COLUMN,), encoding=encoding)
    try:
        return read_dataset(path, None, read_options)
    except InputError as error:
        # Excel saves in a local code page. Latin-1 is a safe fallback, because the keys are ASCII
        # and a wrongly decoded label is rejected.
        if isinstance(error.__cause__, UnicodeError) and not encoding:
            return _read_keys_and_labels(path, "latin-1")
        raise InputError(
            f"{error} A review file must keep its columns {KEY_COLUMN} and {LABEL_COLUMN}. To "
            "write a new file, pass a new path to --review."
        ) from error


def _compute_shuffle_keys(row_keys: Sequence[str], seed: int) -> list[str]:
    """Hash each of `row_keys` to a sort key that ignores other rows and differs for duplicates."""
    occurrence_counts = Counter[str]()
    shuffle_keys = []
    for row_key in row_keys:
        occurrence_counts[row_key] += 1
        hash_input = f"{seed} {row_key} {occurrence_counts[row_key]}"
        shuffle_keys.append(hashlib.sha256(hash_input.encode()).hexdigest())
    return shuffle_keys
