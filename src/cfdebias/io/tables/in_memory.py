"""Conversion of Python containers, including parsed JSON, to table chunks."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import pandas as pd

from cfdebias.core.errors import InputError
from cfdebias.core.tasks import normalize_name
from cfdebias.io.tables.chunk import (
    CHUNK_ROWS,
    MAPPING_KEY_COLUMN,
    MAX_COLUMNS,
    TableChunk,
    TableReadSpec,
    to_builtin,
    to_text,
)

# A column whose name contains a match holds scores.
SCORE_NAME_PATTERN = re.compile("logit|prob|score")


def read_in_memory_table(data: Any, source: str, read_spec: TableReadSpec) -> Iterator[TableChunk]:
    """Convert a container to table chunks.

    Args:
        data: A pandas, Arrow, Polars or `datasets` table, a `transformers` output, a mapping, an
            array, a tensor, or an iterable of rows.
        source: Name of `data` in messages.
        read_spec: Disambiguates containers that could be one row, several rows or columns.

    Returns:
        An iterator of chunks, which is empty if `data` has no rows.

    Raises:
        InputError: If `data` is not a table, or is a dataset with several splits.
    """
    if isinstance(data, pd.DataFrame | pd.Series):
        return _read_pandas(data, source, read_spec)
    if isinstance(getattr(data, "column_names", None), dict):  # A `datasets.DatasetDict`.
        raise InputError(f"Select one split of the dataset: {', '.join(data.column_names)}.")
    if hasattr(data, "with_format"):  # A `datasets.Dataset`.
        class_names = {
            column: getattr(feature, "names", None) for column, feature in data.features.items()
        }
        return read_arrow_batches(data.with_format("arrow").iter(CHUNK_ROWS), source, class_names)
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):  # Arrow or Polars.
        import pyarrow

        return read_arrow_batches(pyarrow.table(data).to_batches(CHUNK_ROWS), source, {})
    # The return value of `Trainer.predict` or of a `transformers` model.
    if (logits := getattr(data, "predictions", getattr(data, "logits", None))) is not None:
        data = logits[0] if isinstance(logits, tuple) else logits
    if isinstance(data, Mapping):
        return _read_mapping(data, source, read_spec) if data else iter(())
    if isinstance(data, np.ndarray) and data.ndim == 2 and data.dtype.kind in "fiub":
        chunk = _create_chunk(source, len(data)).fill_from_columns(None, list(data.T))
        return iter([chunk] if data.size else [])
    if isinstance(data := to_builtin(data), float):
        data = [data]
    if not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise InputError(f"{source} is not a table. Pass a file, a list or a DataFrame.")
    if read_spec.expects_single_score_row and _is_single_score_row(data):
        data = [data]
    return _read_row_iterator(iter(data), source)


def _create_chunk(source: str, row_count: int, offset: int = 0) -> TableChunk:
    """Create a chunk without columns for the `row_count` rows after the first `offset` rows."""
    return TableChunk(source, range(offset + 1, offset + row_count + 1))


def _is_single_score_row(data: Any) -> bool:
    """Return whether `data` lists one row's scores, as numbers or as pipeline or API entries."""
    first_item = data[0] if isinstance(data, list | tuple) and len(data) > 1 else None
    if isinstance(first_item, dict):
        return set(first_item) == {"label", "score"} or set(first_item) >= {"token", "logprob"}
    return isinstance(first_item, int | float | np.number)


def _read_row_iterator(rows: Iterator[Any], source: str) -> Iterator[TableChunk]:
    offset = 0
    while batch := list(islice(rows, CHUNK_ROWS)):
        yield fill_chunk(_create_chunk(source, len(batch), offset), batch)
        offset += len(batch)


def fill_chunk(chunk: TableChunk, rows: list[Any]) -> TableChunk:
    """Build a chunk from a list of rows.

    Args:
        chunk: Empty chunk that provides the source and the row numbers.
        rows: The rows, which must be all mappings, all sequences or all scalars.

    Returns:
        The filled chunk.

    Raises:
        InputError: If the rows differ in structure, or have more than `MAX_COLUMNS` values.
    """
    if set(map(type, rows)) == {dict}:
        return chunk.fill_from_records(rows)
    rows = list(map(_normalize_row, rows))
    row_types = [
        dict if isinstance(row, Mapping) else list if type(row) is list else str for row in rows
    ]
    first_type = row_types[0]
    for i, row_type in enumerate(row_types):
        if row_type is not first_type:
            raise InputError(
                f"{chunk.format_location(i)} is {str(rows[i])[:40]!r}, whose structure differs "
                "from the previous rows. Every row needs its texts, or a number for every class."
            )
    if first_type is dict:
        return chunk.fill_from_records(rows)
    if first_type is not list:
        return chunk.fill_from_columns(None, [rows])
    if max(map(len, rows)) > MAX_COLUMNS:
        raise InputError(
            f"{chunk.source} has a row of more than {MAX_COLUMNS:,} values, which is the limit. "
            "Each row must hold its texts, or one score for each class."
        )
    return chunk.fill_from_columns(None, list(zip_longest(*rows)) or [[None] * len(rows)])


def _normalize_row(row: Any) -> Any:
    """Convert `row` to a list, record or scalar. A list of records becomes one "scores" cell."""
    if not isinstance(row := to_builtin(row), list | tuple):
        return row
    if len(row) == 1 and isinstance(row[0], list | tuple | np.ndarray):  # A batch of size 1.
        return _normalize_row(row[0])
    return {"scores": row} if row and isinstance(row[0], dict) else list(row)


def _read_pandas(data: Any, source: str, read_spec: TableReadSpec) -> Iterator[TableChunk]:
    """Convert the DataFrame or Series `data` to chunks. A Series may be a row or a column."""
    if (
        isinstance(data, pd.Series)
        and len(data) > 1
        and (read_spec.expects_single_score_row or _are_column_names(data.index, read_spec))
    ):
        row = data.tolist() if isinstance(data.index, pd.RangeIndex) else data.to_dict()
        yield fill_chunk(TableChunk(source, [1]), [row])
        return
    for offset in range(0, len(data), CHUNK_ROWS):
        batch = data.iloc[offset : offset + CHUNK_ROWS]
        chunk = _create_chunk(source, len(batch), offset)
        if isinstance(batch, pd.DataFrame):
            header = None if batch.columns.equals(pd.RangeIndex(batch.shape[1])) else batch.columns
            chunk = chunk.fill_from_columns(
                header, [_get_series_cells(column) for _, column in batch.items()]
            )
        elif batch.name and read_spec.input_rows is not None:
            chunk = chunk.fill_from_columns([batch.name], [_get_series_cells(batch)])
        else:
            chunk = fill_chunk(chunk, list(_get_series_cells(batch)))
        if data.index.name:
            chunk.columns.setdefault(normalize_name(data.index.name), batch.index.tolist())
        yield replace(chunk, index=data.index)


def _get_series_cells(column: pd.Series) -> Any:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiu":
        return column.to_numpy()
    if isinstance(column.dtype, pd.StringDtype) and not column.hasnans:
        return column.array
    return column.to_numpy(object, na_value=None).tolist()


def read_arrow_batches(
    batches: Any, source: str, class_names: Mapping[str, Any]
) -> Iterator[TableChunk]:
    """Convert Arrow record batches to table chunks.

    Args:
        batches: Iterable of record batches or tables.
        source: Name of the table in messages.
        class_names: By column header, the class names that the table declares for the column's
            integers, or None.

    Yields:
        One chunk for each nonempty batch.
    """
    class_names = {normalize_name(column): names for column, names in class_names.items() if names}
    offset = 0
    for batch in filter(len, batches):
        chunk = _create_chunk(source, len(batch), offset).fill_from_columns(
            batch.column_names, list(map(_get_arrow_cells, batch.columns))
        )
        yield replace(chunk, class_names=class_names)
        offset += len(batch)


def _get_arrow_cells(column: Any) -> Any:
    """Return the cells of the Arrow array `column`, without a copy where possible."""
    type_name = str(column.type)
    if type_name in ("string", "large_string") and not column.null_count:
        return column.to_pandas().array
    if type_name in ("float", "double") or (type_name == "int64" and not column.null_count):
        return column.to_numpy(zero_copy_only=False)
    return column.to_pylist()


def _read_mapping(
    data: Mapping[Any, Any], source: str, read_spec: TableReadSpec
) -> Iterator[TableChunk]:
    """Convert `data`, which holds columns, rows by id, a single row, or a wrapped table."""
    collections = {key: value for key, value in data.items() if _is_collection(value)}
    if isinstance(data.get("columns"), list) and isinstance(data.get("data"), list):
        # The output of `DataFrame.to_json(orient="split")`.
        rows = [dict(zip(data["columns"], row, strict=False)) for row in data["data"]]
        index = pd.Index(data["index"]) if len(data.get("index", ())) == len(rows) else None
        for chunk in _read_row_iterator(iter(rows), source):
            yield replace(chunk, index=index)
    elif _is_single_row(data, collections, read_spec):
        yield TableChunk(source, [1]).fill_from_records([data])
    elif not collections or (len(collections) == len(data) and _is_keyed_by_row(data, read_spec)):
        chunk = fill_chunk(_create_chunk(source, len(data)), list(data.values()))
        chunk.columns[MAPPING_KEY_COLUMN] = list(data)
        yield chunk
    elif (table := _unwrap_table(data, collections)) is not None:
        yield from read_in_memory_table(table, source, read_spec)
    else:
        yield from _read_column_mapping(collections, source, read_spec)


def _read_column_mapping(
    columns: Mapping[Any, Any], source: str, read_spec: TableReadSpec
) -> Iterator[TableChunk]:
    """Convert `columns`, each a sequence of cells or a mapping from row index to cell."""
    has_index = all(isinstance(cells, Mapping) for cells in columns.values())
    if len(set(map(len, columns.values()))) > 1 and not has_index:
        raise InputError(f"The columns of {source} must be lists of equal length.")
    series_by_header = {
        header: pd.Series(
            cells if isinstance(cells, Mapping) else list(to_builtin(cells)), dtype=object
        )
        for header, cells in columns.items()
    }
    chunks = _read_pandas(pd.DataFrame(series_by_header), source, read_spec)
    return chunks if has_index else (replace(chunk, index=None) for chunk in chunks)


def _is_collection(value: Any) -> bool:
    return (
        hasattr(value, "__len__")
        and not isinstance(value, str | bytes)
        and getattr(value, "ndim", 1) > 0
    )


def _is_single_row(
    data: Mapping[Any, Any], collections: Mapping[Any, Any], read_spec: TableReadSpec
) -> bool:
    """Return whether `data` is one record. `collections` holds its non-scalar entries."""
    has_scalars = len(collections) < len(data)
    if read_spec.input_rows is None:
        return not collections or (has_scalars and read_spec.is_header(list(data)))
    if read_spec.expects_single_score_row:
        return has_scalars or (
            all(isinstance(value, list) and len(value) > 1 for value in collections.values())
            and any(map(SCORE_NAME_PATTERN.search, map(normalize_name, data)))
        )
    return not collections and _are_column_names(data, read_spec)


def _are_column_names(keys: Iterable[Any], read_spec: TableReadSpec) -> bool:
    return read_spec.is_header([key for key in islice(keys, 1000) if not str(key).isdecimal()])


def _is_keyed_by_row(data: Mapping[Any, Any], read_spec: TableReadSpec) -> bool:
    """Return whether each value of `data` is a row rather than a column."""
    first_value = next(iter(data.values()))
    input_rows = read_spec.input_rows
    if _are_column_names(data, read_spec):
        return False
    if isinstance(first_value, Mapping) and _are_column_names(first_value, read_spec):
        return True
    if input_rows is None:
        return False
    has_first_row_key = any(to_text(cells[0]) in data for cells in input_rows.columns.values())
    if has_first_row_key and not read_spec.is_header(list(islice(data, 1000))):
        return True
    return len(first_value) != len(input_rows) and (
        len(data) == len(input_rows) or len(data) > len(first_value)
    )


def _unwrap_table(data: Mapping[Any, Any], collections: Mapping[Any, Any]) -> Any:
    """Return the table in `data` such as {"version": 1, "data": [...]}; None if it has columns."""
    values = collections.values()
    record_lists = [
        value
        for value in values
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    are_columns = len(values) == len(data) > 1 and len(set(map(len, values))) == 1
    if len(record_lists) == 1 and not are_columns:
        return record_lists[0]
    first_value = next(iter(values))
    is_table = isinstance(first_value, Mapping) and all(map(_is_collection, first_value.values()))
    return first_value if len(values) == 1 and is_table else None
