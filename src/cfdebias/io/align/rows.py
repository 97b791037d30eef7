"""Matching of score rows to dataset rows by text, id, index or position.

Conflicting or incomplete evidence is an error, so that rows are never misaligned silently.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cfdebias.core.dataset import TextDataset
from cfdebias.core.errors import InputError
from cfdebias.core.tasks import normalize_name
from cfdebias.io.options import MATCH_BY_INDEX, MATCH_BY_POSITION, format_option
from cfdebias.io.rows.columns import (
    ID_AND_KEY_COLUMNS,
    ID_COLUMNS,
    LABEL_COLUMNS,
    find_text_columns,
    is_id_header,
)
from cfdebias.io.scores.logits_file import TEXT_HASH_COLUMN
from cfdebias.io.scores.reader import ParsedScores
from cfdebias.io.tables.chunk import (
    MAPPING_KEY_COLUMN,
    ROW_INDEX_COLUMN,
    normalize_for_matching,
    to_text,
)

ROW_NUMBER_COLUMNS = ("index", "row")
INDEX_DISPLAY_NAMES = {ROW_INDEX_COLUMN: "the index", MAPPING_KEY_COLUMN: "the keys"}
ID_OPTION_SUGGESTION = (
    "Select the column to match by with --id, or pass --id position (id= in Python)."
)
# For each dataset row, the index of its row in the scores.
ScoreRowIndices = NDArray[np.int64]
# A possible join column, and whether it takes precedence if it disagrees with the row positions.
MatchCandidate = tuple["MatchColumn", bool]


@dataclass(frozen=True)
class MatchColumn:
    """A join key: a column of the scores, and the corresponding column of the dataset.

    Attributes:
        header: Name of the column in messages.
        score_keys: Key of each row of the scores.
        dataset_keys: Key of each row of the dataset.
        is_text: Whether the keys are the model's input texts, so that rows with equal keys have
            equal scores.
    """

    header: str
    score_keys: list[str]
    dataset_keys: list[str]
    is_text: bool = False

    def has_all_keys(self) -> bool:
        """Return whether every dataset key occurs in the scores."""
        score_keys = self.score_keys
        return score_keys == self.dataset_keys or set(score_keys).issuperset(self.dataset_keys)

    def is_unique(self) -> bool:
        """Return whether neither side has a duplicate key."""
        return _is_unique(self.score_keys) and _is_unique(self.dataset_keys)

    def normalize_keys(self) -> "MatchColumn":
        """Remove formatting that an export may change, unless all keys already match exactly."""
        if self.has_all_keys():
            return self
        normalizer = normalize_for_matching if self.is_text else _normalize_id
        return replace(
            self,
            score_keys=list(map(normalizer, self.score_keys)),
            dataset_keys=list(map(normalizer, self.dataset_keys)),
        )


@dataclass(frozen=True)
class RowMatcher:
    """A join of a dataset with its scores.

    "Row labels" below has its pandas meaning: an index, or a column that may serve as one.

    Attributes:
        scores: The model's output, with its candidate id columns.
        dataset: The rows that need scores.
    """

    scores: ParsedScores
    dataset: TextDataset

    def match_rows(self, id_option: str | None) -> tuple[ScoreRowIndices, str]:
        """Find the score row of each dataset row.

        Args:
            id_option: Value of --id: a column, "position" or "index". None infers the join key.

        Returns:
            The index in the scores of each dataset row, and a description of the join key.

        Raises:
            InputError: If a row has no scores, or if the possible join keys disagree.
        """
        has_position_column = (
            MATCH_BY_POSITION in self.scores.id_table.columns
            and f":{MATCH_BY_POSITION}" in self.dataset.columns
        )
        if id_option == MATCH_BY_POSITION and not has_position_column:
            return self._match_by_position(), "position, as requested"
        if not (columns := self._find_explicit_columns(id_option) or self._find_shared_columns()):
            return self._match_by_row_labels(normalize_name(id_option))
        columns = self._disambiguate_keys(columns)
        description = _join_headers(columns)
        if not _identifies_rows(columns):
            description = f"position, with the same {description}"
        return self._look_up_indices(columns), description

    @cached_property
    def _has_same_length(self) -> bool:
        """Whether there is one score row per dataset row, with or without the unlabeled rows."""
        return len(self.scores.values) in (self.dataset.source_row_count, len(self.dataset))

    def _match_by_position(self) -> ScoreRowIndices:
        dataset = self.dataset
        row_count = len(self.scores.values)
        if not self._has_same_length:
            raise InputError(
                f"{self.scores.source} has {row_count:,} rows but {dataset.source} has "
                f"{dataset.source_row_count:,}. Check whether the logits are from another split."
            )
        has_all_rows = row_count == dataset.source_row_count
        return np.asarray(
            dataset.columns["row"] if has_all_rows else np.arange(row_count), np.int64
        )

    def _match_by_row_labels(self, id_option: str) -> tuple[ScoreRowIndices, str]:
        """Match by the first index or id that covers the dataset, or else by position."""
        for column, has_precedence in self._iter_candidates():
            # The row counter of any longer file would cover the dataset too, so it is no evidence.
            if not self._has_same_length and _is_row_counter(column.score_keys):
                continue
            if not column.has_all_keys() or not (column.is_text or column.is_unique()):
                continue
            indices = self._look_up_indices([column])
            if not self._has_same_length or has_precedence or id_option == MATCH_BY_INDEX:
                return indices, column.header
            if np.array_equal(indices, self._match_by_position()):
                break
            raise InputError(
                f"The rows of {self.scores.source} match those of {self.dataset.source} one way by "
                f"position and another by {column.header}. Pass --id position for the former, or "
                "--id index for the latter (id= in Python)."
            )
        return self._match_by_position(), MATCH_BY_POSITION

    def _disambiguate_keys(self, columns: list[MatchColumn]) -> list[MatchColumn]:
        """If the keys in `columns` repeat, add a unique index that is consistent with them."""
        score_keys, dataset_keys = _build_composite_keys(columns)
        if score_keys == dataset_keys or columns[-1].is_text or _is_unique(score_keys):
            return columns
        for column, _ in self._iter_candidates():
            extended_score_keys = set(zip(column.score_keys, score_keys, strict=True))
            if column.is_unique() and extended_score_keys.issuperset(
                zip(column.dataset_keys, dataset_keys, strict=True)
            ):
                return [column, *columns]
        return columns

    def _get_header(self, name: str) -> str:
        return INDEX_DISPLAY_NAMES.get(name) or self.scores.id_table.get_header(name)

    def _build_match_column(
        self, name: str, dataset_keys: list[str], *, is_text: bool = False
    ) -> MatchColumn:
        """Pair column `name` of the scores with `dataset_keys`."""
        return MatchColumn(
            self._get_header(name), self.scores.id_table.columns[name], dataset_keys, is_text
        ).normalize_keys()

    def _find_explicit_columns(self, id_option: str | None) -> list[MatchColumn]:
        """Return the text hash of a logits file, or else the column that `id_option` names."""
        dataset = self.dataset
        id_columns = self.scores.id_table.columns
        if TEXT_HASH_COLUMN in id_columns:
            text_hashes = id_columns[TEXT_HASH_COLUMN]
            return [MatchColumn("text", text_hashes, dataset.compute_row_keys(), is_text=True)]
        if id_option is None or (name := normalize_name(id_option)) not in id_columns:
            return []
        for dataset_column in (f":{name}", "id"):
            if dataset_column in dataset.columns:
                return [self._build_match_column(name, dataset.get_column(dataset_column))]
        if name == MATCH_BY_INDEX:
            return []
        raise InputError(
            f"{dataset.source} has no column {id_option} or id to match by. {ID_OPTION_SUGGESTION}"
        )

    def _find_shared_columns(self) -> list[MatchColumn]:
        """Return the id and text columns that both tables have. All of them must agree."""
        columns = self._find_shared_ids() + self._find_shared_texts()
        # A file's row counter is ignored if the other columns suffice, even if it disagrees.
        other_columns = [
            column
            for column in columns
            if normalize_name(column.header) not in ROW_NUMBER_COLUMNS
            or not _is_row_counter(column.score_keys)
        ]
        if 0 < len(other_columns) < len(columns) and _identifies_rows(other_columns):
            return other_columns
        return columns

    def _find_shared_ids(self) -> list[MatchColumn]:
        """Return the id columns that both tables have."""
        dataset = self.dataset
        id_columns = self.scores.id_table.columns
        shared_names = [
            name
            for name in id_columns
            if f":{name}" in dataset.columns and name != ROW_INDEX_COLUMN
        ]
        candidates = (
            self._build_match_column(name, dataset.get_column(f":{name}")) for name in shared_names
        )
        columns = list(filter(self._is_identifying_column, candidates))
        if "id" in dataset.columns and set(shared_names).isdisjoint(ID_COLUMNS):
            # Use an id under another conventional name, unless it is only a row counter.
            for name in ID_COLUMNS:
                if (
                    name in id_columns
                    and name not in ROW_NUMBER_COLUMNS
                    and not _is_row_counter(id_columns[name])
                ):
                    column = self._build_match_column(name, dataset.get_column("id"))
                    if not columns or column.has_all_keys():
                        columns.append(column)
                    break
        return columns

    def _is_identifying_column(self, column: MatchColumn) -> bool:
        """Return whether both sides of `column` hold the same data, unlike two `time` columns."""
        name = normalize_name(column.header)
        score_keys = column.score_keys
        dataset_keys = column.dataset_keys
        if name in ID_COLUMNS:
            return True
        if name in LABEL_COLUMNS and name != "goldlabel":
            predictions = self.scores.values.argmax(axis=1).tolist()
            if len(set(zip(score_keys, predictions, strict=True))) == len(set(predictions)):
                return False  # The column holds the model's predictions, not the gold labels.
        is_unique = len(score_keys) > 1 and column.is_unique()
        if is_unique and (
            is_id_header(column.header)
            or 2 * len(set(dataset_keys) & set(score_keys)) > len(dataset_keys)
        ):
            return True
        return len(set(dataset_keys)) > 1 and Counter(dataset_keys) <= Counter(score_keys)

    def _find_shared_texts(self) -> list[MatchColumn]:
        """Return the text fields that the scores repeat."""
        dataset = self.dataset
        id_columns = self.scores.id_table.columns
        field_count = len(dataset.fields)

        def get_stripped_texts(field_index: int) -> list[str]:
            return [text.strip() for text in dataset.get_field_texts(field_index)]

        field_indices = {
            name: i
            for i, name in enumerate(map(normalize_name, dataset.fields))
            if name in id_columns and not name.isdecimal()
        }
        text_columns = () if field_indices else find_text_columns(id_columns)
        if len(text_columns) == field_count:
            field_indices = {name: i for i, name in enumerate(text_columns)}
        elif len(text_columns) == 1:  # A zero-shot pipeline returns only one of the texts.
            score_texts = set(id_columns[text_columns[0]])
            matching_fields = [
                i for i in range(field_count) if score_texts.issuperset(get_stripped_texts(i))
            ]
            field_indices = dict(zip(text_columns, matching_fields, strict=False))
        columns = [
            self._build_match_column(name, get_stripped_texts(i), is_text=True)
            for name, i in field_indices.items()
        ]
        is_complete = all(map(MatchColumn.has_all_keys, columns))
        if not is_complete and all(map(_has_substring_matches, columns)):
            return []
        return [replace(column, is_text=len(columns) == field_count) for column in columns]

    def _iter_candidates(self) -> Iterator[MatchCandidate]:
        """Pair the row labels of the scores with each dataset column that they may refer to.

        Row numbers are weak evidence and come last, because they may have been assigned after both
        tables were shuffled together.
        """
        dataset = self.dataset
        row_labels = self._collect_row_labels()
        for name, keys in sorted(row_labels.items(), key=lambda item: _are_row_numbers(item[1])):
            column = MatchColumn(self._get_header(name), keys, [])
            is_counter = _is_row_counter(keys)
            are_row_numbers = _are_row_numbers(keys)
            dataset_index = _get_dataset_index(dataset) if name in INDEX_DISPLAY_NAMES else None
            if dataset_index is not None:
                are_both_shuffled = not is_counter and dataset_index != list(
                    map(str, dataset.get_column("row"))
                )
                yield (
                    replace(column, dataset_keys=dataset_index).normalize_keys(),
                    are_both_shuffled or not are_row_numbers,
                )
            if name != ROW_INDEX_COLUMN or not is_counter:
                yield from self._iter_column_candidates(column, name)
            if are_row_numbers and not is_counter and dataset_index is None:
                # The row numbers start at 1 if there is no key "0".
                row_numbers = np.add(dataset.get_column("row"), "0" not in keys).tolist()
                yield replace(column, dataset_keys=list(map(str, row_numbers))), False

    def _iter_column_candidates(
        self, row_labels: MatchColumn, name: str
    ) -> Iterator[MatchCandidate]:
        """Pair `row_labels`, from column `name`, with the dataset's ids, extra columns and text."""
        dataset = self.dataset
        is_counter = _is_row_counter(row_labels.score_keys)
        are_ids = not _are_row_numbers(row_labels.score_keys)
        for dataset_column in filter(_is_id_column, dataset.columns):
            keys = dataset.get_column(dataset_column)
            column = replace(row_labels, dataset_keys=keys).normalize_keys()
            are_integers = all(map(str.isdecimal, column.score_keys))
            if not are_integers and set(column.dataset_keys) & set(row_labels.score_keys):
                # Overlapping string ids are no coincidence, so raise an error if any is missing.
                self._look_up_indices([column])
            yield column, not is_counter and (are_ids or name == MAPPING_KEY_COLUMN)
        if not is_counter and self._has_same_length:
            extra_columns = [
                dataset.get_column(dataset_column)
                for dataset_column in dataset.columns
                if dataset_column[0] == ":" and not _is_id_column(dataset_column)
            ]
            for keys in filter(None, (*extra_columns, _get_dataset_index(dataset))):
                yield replace(row_labels, dataset_keys=keys).normalize_keys(), are_ids
        if are_ids and dataset.is_single_text:
            column = replace(row_labels, dataset_keys=dataset.second, is_text=True)
            yield column.normalize_keys(), True

    def _collect_row_labels(self) -> dict[str, list[str]]:
        """Return the index of the scores and their possible id columns, by column name."""
        id_table = self.scores.id_table

        def may_be_id(name: str, keys: list[str]) -> bool:
            has_id_name = is_id_header(id_table.get_header(name)) and not _is_row_counter(keys)
            return _is_unique(keys) and (has_id_name or not _are_row_numbers(keys))

        columns = {
            name: keys
            for name, keys in id_table.columns.items()
            if name != ROW_INDEX_COLUMN and (name in ID_AND_KEY_COLUMNS or may_be_id(name, keys))
        }
        if index_keys := id_table.columns.get(ROW_INDEX_COLUMN) or id_table.columns.get("0"):
            return {ROW_INDEX_COLUMN: index_keys, **columns}
        score_index = id_table.index
        dataset_index = self.dataset.index
        if score_index is None or score_index.equals(
            pd.RangeIndex(len(score_index)) if dataset_index is None else dataset_index
        ):
            return columns
        return {ROW_INDEX_COLUMN: list(map(to_text, score_index.tolist())), **columns}

    def _look_up_indices(self, columns: list[MatchColumn]) -> ScoreRowIndices:
        """Join on `columns`, and raise if a dataset key is missing or ambiguous in the scores."""
        score_keys, dataset_keys = _build_composite_keys(columns)
        if score_keys == dataset_keys:
            return np.arange(len(dataset_keys))
        source = self.scores.source
        dataset = self.dataset
        positions = np.asarray(dataset.columns["row"], np.int64)
        if (
            len(score_keys) == dataset.source_row_count
            and [score_keys[i] for i in positions] == dataset_keys
        ):
            return positions
        headers = _join_headers(columns)
        # The reversed order makes the first occurrence of a key win.
        index_by_key = dict(
            zip(reversed(score_keys), reversed(range(len(score_keys))), strict=True)
        )
        # Duplicate texts are acceptable, because equal texts have equal scores.
        if not columns[-1].is_text and (
            len(index_by_key) < len(score_keys) or not _is_unique(dataset_keys)
        ):
            raise InputError(
                f"{source} and {dataset.source} list their {headers} in different orders, and "
                f"these ids repeat, so rows cannot be matched. {ID_OPTION_SUGGESTION}"
            )
        indices = np.array([index_by_key.get(key, -1) for key in dataset_keys], np.int64)
        if not len(unmatched_rows := np.flatnonzero(indices < 0)):
            return indices
        row_number = positions[unmatched_rows[0]] + 1
        if len(columns) > 1 and any(
            column.has_all_keys() and not column.is_text for column in columns
        ):
            raise InputError(
                f"{source} and {dataset.source} both have {headers}, but these disagree, first for "
                f"row {row_number} of {dataset.source}. Check whether the logits are from another "
                "split. If not, select one column to match by with --id."
            )
        key_description = "text"
        suggestion = ""
        if not columns[0].is_text:
            key_description = f"{headers} {dataset_keys[unmatched_rows[0]]!r:.60}"
            if len(unmatched_rows) == len(dataset_keys):
                suggestion = self._suggest_id_option()
        raise InputError(
            f"{source} ({len(score_keys):,} rows) lacks {len(unmatched_rows):,} of the "
            f"{len(dataset_keys):,} rows in {dataset.source}, first the {key_description} in row "
            f"{row_number}. Check whether the logits are from another split.{suggestion}"
        )

    def _suggest_id_option(self) -> str:
        """Suggest an --id for scores whose ids are unrelated to the dataset, as an API's are."""
        if "id" in self.dataset.columns:
            for name in self.scores.id_table.columns:
                column = self._build_match_column(name, self.dataset.get_column("id"))
                if column.has_all_keys():
                    return f" If not, pass {format_option('--id', column.header)} (id= in Python)."
        if self._has_same_length:
            return " If not, and both have the same row order, pass --id position (id= in Python)."
        return ""


def _normalize_id(key: str) -> str:
    """Remove zero padding, a ".0" suffix or a spreadsheet's leading apostrophe from `key`."""
    match = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", key)
    return match[1] if match else key.removeprefix("'")


def _join_headers(columns: list[MatchColumn]) -> str:
    return " and ".join(column.header for column in columns)


def _build_composite_keys(columns: list[MatchColumn]) -> tuple[Sequence[object], Sequence[object]]:
    """Return each row's combined key over `columns`, for the scores and for the dataset."""
    if len(columns) == 1:
        return columns[0].score_keys, columns[0].dataset_keys
    return (
        list(zip(*(column.score_keys for column in columns), strict=True)),
        list(zip(*(column.dataset_keys for column in columns), strict=True)),
    )


def _identifies_rows(columns: list[MatchColumn]) -> bool:
    """Return whether `columns` include all texts, or have a unique key for each score row."""
    return columns[-1].is_text or _is_unique(_build_composite_keys(columns)[0])


def _is_unique(keys: Sequence[object]) -> bool:
    return len(set(keys)) == len(keys)


def _is_row_counter(keys: Sequence[str]) -> bool:
    """Return whether `keys` are consecutive integers from 0 or 1, in order."""
    first_number = int(keys[0].removesuffix(".0") == "1")
    return all(key.removesuffix(".0") == str(i) for i, key in enumerate(keys, first_number))


def _are_row_numbers(keys: Sequence[str]) -> bool:
    """Return whether `keys` are consecutive integers from 0 or 1, in any order."""
    key_set = set(keys)
    first_number = int("0" not in key_set)
    return all(str(i) in key_set for i in range(first_number, first_number + len(keys)))


def _has_substring_matches(column: MatchColumn) -> bool:
    """Return whether the texts in `column` match row by row, up to truncation or added tokens."""
    return len(column.score_keys) == len(column.dataset_keys) and all(
        score_text in dataset_text or dataset_text in score_text
        for score_text, dataset_text in zip(column.score_keys, column.dataset_keys, strict=True)
    )


def _get_dataset_index(dataset: TextDataset) -> list[str] | None:
    """Return the index that was saved in the file or DataFrame of `dataset`, as text."""
    if (name := f":{ROW_INDEX_COLUMN}") in dataset.columns:
        return dataset.get_column(name)
    return None if dataset.index is None else list(map(to_text, dataset.index.tolist()))


def _is_id_column(name: str) -> bool:
    """Return whether the `TextDataset` column `name` holds ids."""
    return name == "id" or name[1:] in ID_COLUMNS or (name[0] == ":" and name.endswith("id"))
