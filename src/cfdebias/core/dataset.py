"""In-memory datasets: rows of text with labels and ids, optionally with a model's scores."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cfdebias.core.arrays import FloatArray
from cfdebias.core.metrics import ClassIndices
from cfdebias.core.scorer import TextRow
from cfdebias.core.tasks import Task, normalize_name

DEFAULT_FIELD_NAMES = {1: ("text",), 2: ("first", "second")}


def get_default_field_names(field_count: int) -> tuple[str, ...]:
    """Return names for `field_count` unnamed fields. Three or more are numbered from 0."""
    return DEFAULT_FIELD_NAMES.get(field_count) or tuple(map(str, range(field_count)))


def build_text_columns(field_values: Iterable[Any]) -> dict[str, Any]:
    """Key the items of `field_values` by `text_0`, `text_1`, …, as `TextDataset.columns` does."""
    return {f"text_{index}": values for index, values in enumerate(field_values)}


@dataclass(frozen=True, eq=False)
class TextDataset:
    """An immutable table of rows, each with one text per field.

    Flags and the paper's features compare a text with its context, so they read a row through two
    views: `first` is the first field, and `second` is all later fields, joined by newlines. A row
    with one field has no context: `first` is empty and `second` is its text.

    Attributes:
        columns: A DataFrame or, for a single row, a dictionary of lists, which is a hundred times
            faster to build. The texts are in `text_0`, `text_1` and so on. `label` is "" for an
            unlabeled row, and `row` is the row's index in the source. The source's id column is
            `id`. Its other id columns and any requested columns are `:<normalized name>`.
        source: The name of the source in messages, such as its path.
        source_row_count: The number of rows in the source, before any selection.
        fields: The name of each text field.
        index: The index of the DataFrame that the rows came from, or None for another source.
        source_columns: The names of all columns of the source, if it has named columns.
    """

    columns: Any
    source: str
    source_row_count: int
    fields: tuple[str, ...] = DEFAULT_FIELD_NAMES[2]
    index: Any = None
    source_columns: tuple[str, ...] = ()

    @classmethod
    def from_texts(
        cls, texts: Sequence[Sequence[str]], fields: Sequence[str], source: str
    ) -> "TextDataset":
        """Build an unlabeled dataset from `texts`, whose rows have a text for each of `fields`."""
        row_count = len(texts)
        text_columns = build_text_columns(
            [row[index] for row in texts] for index in range(len(fields))
        )
        columns = {**text_columns, "label": [""] * row_count, "row": list(range(row_count))}
        return cls(columns, source, row_count, tuple(fields))

    @classmethod
    def from_frame(
        cls, frame: pd.DataFrame, source: str, source_row_count: int, text_count: int
    ) -> "TextDataset":
        """Build a dataset from a frame in the layout of `pair_frame`.

        Args:
            frame: The rows, with the columns `first` and `second`.
            source: The name of the source in messages.
            source_row_count: The number of rows in the source.
            text_count: The number of texts per row, 1 or 2. With 1, `first` is dropped.
        """
        views = ["first", "second"]
        text_columns = build_text_columns(frame[view] for view in views[-text_count:])
        columns = frame.drop(columns=views).assign(**text_columns)
        return cls(columns, source, source_row_count, DEFAULT_FIELD_NAMES[text_count])

    def __len__(self) -> int:
        return len(self.columns["row"])

    @property
    def is_single_text(self) -> bool:
        return len(self.fields) == 1

    @cached_property
    def table(self) -> pd.DataFrame:
        """`columns` as a DataFrame."""
        return pd.DataFrame(self.columns) if isinstance(self.columns, dict) else self.columns

    @cached_property
    def pair_frame(self) -> pd.DataFrame:
        """`table` with `first` and `second` in place of the text columns, as splits are stored."""
        text_names = build_text_columns(self.fields)
        first, *later_columns = (self.columns[name] for name in text_names)
        if self.is_single_text:
            second = first
            first = [""] * len(self)
        else:
            second = later_columns[0] if len(later_columns) == 1 else self.second
        other_columns = {
            name: values for name, values in self.columns.items() if name not in text_names
        }
        return pd.DataFrame({"first": first, "second": second, **other_columns}, copy=False)

    @cached_property
    def first(self) -> list[str]:
        """Each row's context: its first field, or "" if it has only one field."""
        return [""] * len(self) if self.is_single_text else self.get_field_texts(0)

    @cached_property
    def second(self) -> list[str]:
        """Each row's fields after the first, joined by newlines, or its only field."""
        if len(self.fields) <= 2:
            return self.get_field_texts(len(self.fields) - 1)
        return ["\n".join(row[1:]) for row in self.get_texts()]

    def get_field_texts(self, field_index: int) -> list[str]:
        """Return each row's text in the field at `field_index`."""
        return self.get_column(f"text_{field_index}")

    def get_column(self, name: str) -> list[Any]:
        """Return the column `name` as a list."""
        values = self.columns[name]
        return values if isinstance(values, list) else np.asarray(values).tolist()

    def get_extra_columns(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the cells of each of `names`, which were read as `ReadOptions.extra_columns`."""
        return {name: self.get_column(f":{normalize_name(name)}") for name in names}

    def select_rows(self, selection: NDArray[Any] | slice) -> "TextDataset":
        """Return the rows in `selection`: an array of indices, a boolean mask or a slice."""
        index = None if self.index is None else self.index[selection]
        return replace(self, columns=self.table.iloc[selection].reset_index(drop=True), index=index)

    def select_labeled_rows(self) -> "TextDataset":
        """Return the rows whose `label` is not empty."""
        indices = np.flatnonzero(self.table["label"] != "")
        return self if len(indices) == len(self) else self.select_rows(indices)

    def assign_columns(self, columns: Mapping[str, Any]) -> "TextDataset":
        """Return a copy with `columns` added, replacing any columns of the same name."""
        return replace(self, columns=self.table.assign(**columns))

    def replace_labels(self, classes: list[str], class_indices: NDArray[Any]) -> "TextDataset":
        """Return a copy in which the label of row `i` is `classes[class_indices[i]]`."""
        if isinstance(self.columns, dict):
            labels = [classes[index] for index in class_indices.tolist()]
            return replace(self, columns={**self.columns, "label": labels})
        return self.assign_columns({"label": pd.Series(classes).array.take(class_indices)})

    def encode_labels(self, task: Task) -> ClassIndices:
        """Return each label's index in `task.label_names`, or -1 for an unlabeled row."""
        codes, names = pd.factorize(self.table["label"])
        return encode_label_names(names, task)[codes]

    def get_texts(self) -> list[TextRow]:
        """Return each row's texts, in the order of `fields`."""
        return list(zip(*map(self.get_field_texts, range(len(self.fields))), strict=True))

    def get_row_texts(self, row_index: int) -> TextRow:
        """Return the texts of the row at `row_index`, in the order of `fields`."""
        return tuple(self.columns[name][row_index] for name in build_text_columns(self.fields))

    def replace_texts(self, texts: Sequence[TextRow]) -> "TextDataset":
        """Return a copy in which row `i` has the texts `texts[i]`."""
        return self.assign_columns(build_text_columns(map(list, zip(*texts, strict=True))))

    def compute_row_keys(self) -> list[str]:
        """Hash each row's texts to a key that identifies the row without revealing them.

        Logits files store these keys, so the computation must not change.
        """
        prefix = "\0" if self.is_single_text else ""
        joined_rows = (prefix + "\0".join(map(str.strip, row)) for row in self.get_texts())
        # The leading letter stops a spreadsheet from parsing a key such as 12e3 as a number.
        return [
            "k" + hashlib.blake2b(text.encode(), digest_size=6).hexdigest() for text in joined_rows
        ]


def encode_label_names(names: Iterable[str], task: Task) -> ClassIndices:
    """Return the index in `task.label_names` of each label or alias in `names`, or -1 for ""."""
    indices = [
        task.label_names.index(task.label_by_alias[normalize_name(name)]) if name else -1
        for name in names
    ]
    return np.array(indices, np.int64)


@dataclass(frozen=True)
class ScoredDataset:
    """A dataset with a model's class probabilities.

    Attributes:
        task: The task of the dataset.
        model_task: `task`, or its binary form if the model only separates the bias class from the
            other classes.
        dataset: The rows that were scored.
        probs: Probabilities of shape (rows, classes of `model_task`).
        gold: Each label's index in `model_task.label_names`, or -1 for an unlabeled row.
        column_classes: The class of each score column, in the order in which `--labels` lists them.
        source: The name of the source of the scores in messages.
        has_hard_predictions: Whether the model gave only predicted classes, so `probs` is one-hot.
        scale: The scale of the scores before their conversion to `probs`, such as `"logits"`.
        original: The rows and scores before editing, if cues were removed from `dataset` and the
            model was run again. Otherwise None.
    """

    task: Task
    model_task: Task
    dataset: TextDataset
    probs: FloatArray
    gold: ClassIndices
    column_classes: dict[str, str]
    source: str
    has_hard_predictions: bool = False
    scale: str = "probabilities"
    original: "ScoredDataset | None" = None

    @property
    def unedited(self) -> "ScoredDataset":
        """`original` if the rows were edited, and otherwise this dataset."""
        return self.original or self

    def select_rows(self, selection: NDArray[Any] | slice) -> "ScoredDataset":
        """Return the rows in `selection`: an array of indices, a boolean mask or a slice."""
        return replace(
            self,
            dataset=self.dataset.select_rows(selection),
            probs=self.probs[selection],
            gold=self.gold[selection],
            original=self.original.select_rows(selection) if self.original else None,
        )
