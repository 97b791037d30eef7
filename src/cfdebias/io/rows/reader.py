"""Reading of a table into a `TextDataset`: the texts, gold labels and ids of its rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from cfdebias.core.dataset import TextDataset, build_text_columns
from cfdebias.core.errors import InputError, warn_user
from cfdebias.core.progress import show_progress_bar
from cfdebias.core.tasks import Task
from cfdebias.io.options import DEFAULT_READ_OPTIONS, LoadSpec, ReadOptions
from cfdebias.io.rows.columns import (
    RowColumns,
    ScoreColumnInfo,
    build_row_read_spec,
    infer_row_columns,
)
from cfdebias.io.rows.labels import LabelColumn, attach_label_names, resolve_gold_labels
from cfdebias.io.tables.chunk import (
    CHUNK_ROWS,
    TableChunk,
    get_first_row_fields,
    is_text_column,
    to_builtin,
    to_list,
    to_text,
)
from cfdebias.io.tables.formats import is_path, read_table_chunks


@dataclass(frozen=True)
class ParsedRows:
    """A dataset whose gold labels have not been mapped to classes yet.

    Attributes:
        dataset: The texts, ids and extra columns.
        gold: The raw gold labels.
        first_row_fields: If there is no label column, the first row's values by header and dotted
            path, from which an error message suggests one.
    """

    dataset: TextDataset
    gold: LabelColumn
    first_row_fields: dict[str, Any] = field(default_factory=dict)


class RowReader:
    """A single-pass reader of a table of rows.

    The constructor reads `first_chunk`, which is needed to interpret the scores before the
    remaining rows are read.

    Args:
        data: A path, an in-memory table, a single row or a `TextDataset`.
        task: The task, or None if it is not known yet.
        read_options: The user's options.
        y: Gold labels that replace those in `data`, or None.
    """

    def __init__(
        self, data: Any, task: Task | None, read_options: ReadOptions, y: Any = None
    ) -> None:
        self.data = data
        self.task = task
        self.read_options = read_options
        self.y = y
        self.separate_labels = None if y is None else _read_separate_labels(y)
        self.frames: list[pd.DataFrame] = []
        self.remaining_chunks: Iterator[TableChunk] = iter(())
        if isinstance(data, TextDataset):
            columns = {
                name.lstrip(":"): data.table[name].array[:CHUNK_ROWS]
                for name in data.columns
                if name[0] == ":" or name == "label"
            }
            self.first_chunk = TableChunk(
                data.source, range(min(len(data), CHUNK_ROWS)), columns=columns
            )
            return
        table = [data] if _is_single_row(data, task) else data
        self.remaining_chunks = attach_label_names(
            read_table_chunks(table, build_row_read_spec(task, read_options))
        )
        self.first_chunk = next(self.remaining_chunks)
        self.gold = LabelColumn(str(data) if is_path(data) else self.first_chunk.source)

    def iter_chunks(self, score_info: ScoreColumnInfo) -> Iterator[tuple[TableChunk, pd.DataFrame]]:
        """Infer `columns`, and stream the rows. Warn at the end if any text is empty.

        Args:
            score_info: Information from the scores, if they have been read.

        Yields:
            Each raw chunk, and its rows as a DataFrame with the columns of a `TextDataset`.
        """
        first_chunk = self.first_chunk
        self.columns = infer_row_columns(first_chunk, self.task, self.read_options, score_info)
        offset = empty_count = 0
        empty_location = ""
        for chunk in chain([first_chunk], self.remaining_chunks):
            if list(chunk.columns) != list(first_chunk.columns):
                # A label or id column may first appear in a later chunk.
                merged_chunk = replace(chunk, columns=first_chunk.columns | chunk.columns)
                new_columns = infer_row_columns(
                    merged_chunk, self.task, self.read_options, score_info
                )
                self.columns = self.columns._replace(
                    label_column=self.columns.label_column or new_columns.label_column,
                    extra_columns=new_columns.extra_columns | self.columns.extra_columns,
                )
            frame = _build_frame(chunk, self.columns, offset)
            text_names = list(build_text_columns(self.columns.text_columns))
            empty_mask = (frame[text_names] == "").any(axis=1)
            if empty_mask.any():
                empty_location = empty_location or chunk.format_location(empty_mask.argmax())
                empty_count += empty_mask.sum()
            offset += len(chunk)
            yield chunk, frame
        if empty_count:
            warn_user(
                f"{empty_location}: a text is empty. All such rows ({empty_count:,}) are kept "
                "unchanged."
            )

    def collect_chunks(self, score_info: ScoreColumnInfo) -> Iterator[TableChunk]:
        """Stream the rows, and store them for `read_rows`.

        Args:
            score_info: Information from the scores.

        Yields:
            Each raw chunk, so that scores in the same table can be read in the same pass.
        """
        with show_progress_bar("Reading") as progress_bar:
            for chunk, frame in self.iter_chunks(score_info):
                self.gold.add_accepted_labels(chunk, self.columns.label_column)
                self.frames.append(frame)
                progress_bar.update(len(chunk))
                yield chunk

    def read_rows(self, score_info: ScoreColumnInfo | None = None) -> ParsedRows:
        """Read all rows, unless `collect_chunks` has already done so.

        Args:
            score_info: Information from the scores, or None if there are no scores.

        Returns:
            The dataset and its raw gold labels, which come from `y` if it was passed.

        Raises:
            InputError: If the table is invalid, or `y` does not align with its rows.
        """
        if isinstance(self.data, TextDataset):
            source = self.data.source
            codes, labels = pd.factorize(self.data.table["label"])
            gold = LabelColumn(source, dict.fromkeys(labels, source), [codes], is_resolved=True)
            rows = ParsedRows(self.data, gold)
        else:
            if not self.frames:
                for _ in self.collect_chunks(score_info or ScoreColumnInfo()):
                    pass
            rows = self._concatenate_frames()
        if self.separate_labels is None:
            if rejected_count := rows.gold.rejected_count:
                warn_user(
                    f"{rows.gold.source}: the column answer rejects or ignores "
                    f"{rejected_count:,} label(s)."
                )
            return rows
        _check_separate_labels(self.y, len(self.separate_labels.codes), rows.dataset)
        return replace(
            rows, gold=replace(self.separate_labels, table_columns=rows.gold.table_columns)
        )

    def build_dataset(
        self, frame: pd.DataFrame, source_row_count: int, index: Any = None
    ) -> TextDataset:
        """Wrap rows in a dataset.

        Args:
            frame: One or more concatenated frames from `iter_chunks`.
            source_row_count: Number of rows read from the source so far.
            index: Index of the source DataFrame, if there is one.

        Returns:
            The dataset, without labels.
        """
        headers = tuple(self.first_chunk.headers.values())
        return TextDataset(
            frame, self.gold.source, source_row_count, self.columns.field_names, index, headers
        )

    def _concatenate_frames(self) -> ParsedRows:
        frames = self.frames
        self.frames = []
        table = frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)
        # Fill the columns that first appeared in a later chunk.
        for name in set(table.columns) - set(frames[0].columns):
            table[name] = table[name].fillna("")
        return ParsedRows(
            self.build_dataset(table, len(table), self.first_chunk.index),
            self.gold,
            {} if self.columns.label_column else get_first_row_fields(self.first_chunk),
        )


def read_dataset(
    data: Any, task: Task | None = None, read_options: ReadOptions = DEFAULT_READ_OPTIONS
) -> TextDataset:
    """Read every row of a table.

    Args:
        data: A path, an in-memory table, a single row, or a `TextDataset` to return unchanged.
        task: Task whose classes the gold labels are mapped to. None leaves all labels empty.
        read_options: The user's options.

    Returns:
        The dataset, including any unlabeled rows.

    Raises:
        InputError: If the table is invalid, or has a label that is not a class of `task`.
    """
    if isinstance(data, TextDataset):
        return data
    rows = RowReader(data, task, read_options).read_rows()
    if task is None:
        return rows.dataset
    classes = resolve_gold_labels(rows.gold, task, LoadSpec(task, read_options, "optional"))
    return rows.dataset.replace_labels(classes, rows.gold.codes)


def stream_dataset(
    data: Any, task: Task | None = None, read_options: ReadOptions = DEFAULT_READ_OPTIONS
) -> Iterator[TextDataset]:
    """Read a table one chunk at a time.

    Args:
        data: A path or an in-memory table.
        task: Task that determines the text columns, or None.
        read_options: The user's options.

    Yields:
        A dataset for each chunk. Its labels are empty, because the mapping of labels to classes
        can depend on the last row of the table.
    """
    reader = RowReader(data, task, read_options)
    row_count = 0
    for chunk, frame in reader.iter_chunks(ScoreColumnInfo()):
        row_count += len(chunk)
        yield reader.build_dataset(frame, row_count)


def _is_single_row(data: Any, task: Task | None) -> bool:
    """Return whether `data` is a tuple of one row's texts and optional label, not several rows."""
    text_count = task.texts if task and task.texts else 2
    return (
        isinstance(data, tuple)
        and text_count > 1
        and 1 < len(data) <= text_count + 1
        and isinstance(data[1], str)
    )


def _read_separate_labels(y: Any) -> LabelColumn:
    """Convert `y`, a single label or any sequence of labels, to a `LabelColumn`."""
    is_pandas = isinstance(getattr(y, "index", None), pd.Index)
    labels = to_builtin(y.to_numpy(object, na_value=None) if is_pandas else y)
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        labels = [labels]
    labels = list(map(to_builtin, labels))
    gold = LabelColumn("y")
    gold.add_chunk(TableChunk("y", range(1, len(labels) + 1), columns={"y": labels}), "y")
    # A column of a `datasets.Dataset` carries its class names.
    gold.declared_classes = getattr(getattr(y, "features", None), "names", None)
    return gold


def _check_separate_labels(y: Any, label_count: int, dataset: TextDataset) -> None:
    """Check that `y` has one label for each row of `dataset`, in the same order."""
    index = getattr(y, "index", None)
    if (
        isinstance(index, pd.Index)
        and dataset.index is not None
        and not dataset.index.equals(index)
        and set(index) == set(dataset.index)
    ):
        message = "y has the same index as pairs, but in another order"
        if not any(map(pd.RangeIndex(len(dataset)).equals, (index, dataset.index))):
            raise InputError(f"{message}. Pass y.loc[pairs.index].")
        warn_user(
            f"{message}, and was matched by position. Pass y.loc[pairs.index] or y.to_numpy()."
        )
    if label_count != len(dataset):
        raise InputError(
            f"y has {label_count:,} labels for {len(dataset):,} rows. Pass one label per row."
        )


def _build_frame(chunk: TableChunk, columns: RowColumns, offset: int) -> pd.DataFrame:
    """Build the `TextDataset` columns of `chunk`, whose first row has the index `offset`."""
    content = build_text_columns(_read_text_column(chunk, name) for name in columns.text_columns)
    content["label"] = chunk.get_text_series(None)
    # Several extra columns may have the same source column, which is converted only once.
    source_series = {
        name: chunk.get_text_series(name) for name in set(columns.extra_columns.values())
    }
    for name, source_column in columns.extra_columns.items():
        content[name] = source_series[source_column]
    content["row"] = np.arange(offset, offset + len(chunk))
    return pd.DataFrame(content, copy=False)


def _read_text_column(chunk: TableChunk, name: str) -> pd.Series:
    cells = chunk.get_column(name)
    if not is_text_column(cells):
        cells = [_join_sentences(cell, chunk, i, name) for i, cell in enumerate(to_list(cells))]
    return chunk.validate_texts(cells, name)


def _join_sentences(cell: Any, chunk: TableChunk, row_index: int, name: str) -> str:
    """Join `cell`, a list of sentences, [page, line, sentence] lists or records with a "text"."""
    if not isinstance(cell, list | dict | np.ndarray):
        return str(to_text(cell))
    items = [
        item[2] if isinstance(item, list | np.ndarray) and len(item) >= 3 else item for item in cell
    ]
    items = [item.get("text") if isinstance(item, dict) else item for item in items]
    if isinstance(cell, dict) or not all(isinstance(item, str) for item in items):
        paths = ", ".join(path for path in get_first_row_fields(chunk) if "." in path)[:300]
        raise InputError(
            f"{chunk.format_location(row_index)}: {name} is not text. Select a nested text field: "
            f"{paths}."
        )
    return " ".join(items)
