"""Detection of a file's format, and streaming of its table in chunks."""

import io
import json
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import Any

import numpy as np

from cfdebias.core.errors import InputError, summarize_error
from cfdebias.io.tables.chunk import CHUNK_ROWS, TableChunk, TableReadSpec, add_path_columns
from cfdebias.io.tables.delimited import HEADER_SEARCH_LINES, find_table_start, read_delimited_file
from cfdebias.io.tables.in_memory import fill_chunk, read_arrow_batches, read_in_memory_table
from cfdebias.io.tables.streams import MultiPassFile, check_decompressed_size

SUPPORTED_FORMATS = "JSONL, JSON, CSV, TSV, Parquet or xlsx"
# For each unsupported format, a pattern of its first bytes and a description with the fix.
UNSUPPORTED_SIGNATURES = {
    rb"(?s).{257}ustar": "a tar archive. Extract it, and pass one file",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "a 7z, rar or lz4 archive. Extract it first",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": (
        "compressed twice, or under a name that does not end in .gz, .bz2, .xz or .zst. "
        "Rename or decompress it"
    ),
    rb"\x80[\x02-\x05]": f"a pickle, and pickles are not read. Save it as {SUPPORTED_FORMATS}",
    rb"(?s)PK\x03\x04.*/data\.pkl": "from torch.save, and pickles are not read. Use np.save",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file. Save it as Parquet",
    rb"\x89HDF|SQLite format|%PDF": (
        f"an HDF5, SQLite or PDF file. Save its table as {SUPPORTED_FORMATS}"
    ),
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
}


def is_path(data: Any) -> bool:
    """Return whether `data` is a file path rather than an in-memory table."""
    return isinstance(data, str | os.PathLike)


def read_table_chunks(data: Any, read_spec: TableReadSpec) -> Iterator[TableChunk]:
    """Read a table of any supported format in chunks.

    Args:
        data: A path, or a container such as a list, array, DataFrame or `datasets.Dataset`.
        read_spec: Disambiguates the format, and lists the nested fields to extract.

    Returns:
        An iterator of at least one chunk. Only the first chunk is read eagerly.

    Raises:
        InputError: If `data` is empty, unreadable or in an unsupported format.
    """
    if is_path(data):
        source = data
        chunks = _read_path(Path(data), read_spec)
    else:
        source = read_spec.source_name
        chunks = read_in_memory_table(data, source, read_spec)
    if (first_chunk := next(chunks, None)) is None:
        raise InputError(f"{source} is empty: it has no rows. Check how it was created.")
    return (
        add_path_columns(chunk, read_spec.column_paths) for chunk in chain([first_chunk], chunks)
    )


def _read_path(path: Path, read_spec: TableReadSpec) -> Iterator[TableChunk]:
    """Read the file or shard directory at `path`, converting I/O errors to `InputError`."""
    try:
        if path.is_dir():
            for shard in _list_shards(path):
                yield from _read_path(shard, read_spec)
            return
        if path.exists() and not path.is_file():
            raise InputError(
                f"{path} is a pipe or a device, but the input is read more than once. "
                "Save it to a file first."
            )
        with path.open("rb", buffering=0) as handle:
            file = MultiPassFile(path, handle, read_spec.encoding)
            yield from _read_detected_format(file, read_spec)
    except UnicodeError as error:
        excerpt = ""
        if isinstance(error, UnicodeDecodeError):
            excerpt = f", near {error.object[max(error.start - 20, 0) : error.end + 10]!r}"
        cause = f"{path} is not text in {read_spec.encoding or 'UTF-8'}{excerpt}."
        raise InputError(
            f"{cause} Save it as UTF-8, or name the files' encoding with --encoding (encoding= in "
            "Python), such as cp1252, cp1251, gbk, utf-16, or without a byte order mark utf-16-le "
            "or utf-16-be.",
            workflow_message=f"{cause} Save it as UTF-8.",  # The workflow has no such setting.
        ) from error
    except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RecursionError) as error:
        raise InputError(
            f"{path} is damaged, or its format does not match its suffix "
            f"({summarize_error(error)}). Rename it, or save or download it again."
        ) from error
    except (OSError, NotImplementedError) as error:
        cause = getattr(error, "strerror", None) or summarize_error(error)
        raise InputError(
            f"Cannot read {path}: {cause}. Check the path, and that the suffix matches the format."
        ) from error


def _list_shards(directory: Path) -> list[Path]:
    """Return the Parquet shards in `directory` in numeric order."""
    shards = list(directory.glob("*.parquet"))
    if len({re.split(r"\d", shard.name)[0] for shard in shards}) != 1:
        raise InputError(
            f"{directory} is a directory, but does not hold the numbered Parquet shards of one "
            f"table. Pass one {SUPPORTED_FORMATS} file."
        )
    return sorted(
        shards, key=lambda shard: re.sub(r"\d+", lambda match: match[0].zfill(20), shard.name)
    )


def _read_detected_format(file: MultiPassFile, read_spec: TableReadSpec) -> Iterator[TableChunk]:
    """Read `file` with the reader that its first bytes select."""
    prefix = file.open_binary().read(512)
    for pattern, description in UNSUPPORTED_SIGNATURES.items():
        if re.match(pattern, prefix):
            raise InputError(f"{file.path} is {description}.")
    signature = next(filter(prefix.startswith, BINARY_READERS), None)
    if signature is None:
        yield from _read_text_file(file, read_spec)
        return
    stream = file.open_binary()
    if file.decompressor:
        file.scan_content(has_lines=False)
        stream = io.BytesIO(file.open_binary().read())  # A compressed stream cannot seek.
    try:
        yield from BINARY_READERS[signature](file.path, stream, read_spec)
    except (InputError, ImportError):
        raise
    except Exception as error:  # Each library raises different exceptions for a corrupt file.
        raise InputError(
            f"{file.path} cannot be read ({summarize_error(error)}). Save it again as "
            f"{SUPPORTED_FORMATS}. The name of a zip archive must end in .zip."
        ) from error


def _read_parquet(path: Path, stream: Any, _: TableReadSpec) -> Iterator[TableChunk]:
    """Check the decompressed size of the Parquet file `stream`, and read it in chunks."""
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(stream)
    compressed_size = path.stat().st_size
    row_groups = map(file.metadata.row_group, range(file.num_row_groups))
    columns = [group.column(i) for group in row_groups for i in range(group.num_columns)]
    declared_size = max(
        sum(column.total_uncompressed_size for column in columns),
        sum(column.num_values for column in columns),
    )
    check_decompressed_size(path, declared_size, compressed_size)

    # Dictionary encoding stores a repeated text once, so the metadata understates its size.
    encoded_names = list(
        {
            column.path_in_schema
            for column in columns
            if column.has_dictionary_page and column.physical_type == "BYTE_ARRAY"
        }
    )
    decoded_size = 0
    encoded_file = ParquetFile(stream, read_dictionary=encoded_names)
    for batch in encoded_file.iter_batches(columns=encoded_names):
        decoded_size += sum(map(_count_decoded_bytes, batch.columns))
        check_decompressed_size(path, decoded_size, compressed_size)

    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    class_names = {
        name: feature.get("names")
        for name, feature in metadata.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict)
    }
    return read_arrow_batches(file.iter_batches(CHUNK_ROWS), str(path), class_names)


def _count_decoded_bytes(column: Any) -> int:
    """Return the decoded size of the dictionary-encoded text in the Arrow array `column`."""
    from pyarrow import compute

    if hasattr(column, "dictionary"):
        return compute.binary_length(column.dictionary).take(column.indices).sum().as_py() or 0
    if hasattr(column, "values"):  # A list array.
        return _count_decoded_bytes(column.values)
    return sum(map(_count_decoded_bytes, column.flatten())) if hasattr(column, "flatten") else 0


def _read_spreadsheet(path: Path, stream: Any, read_spec: TableReadSpec) -> Iterator[TableChunk]:
    """Read the sheet of `stream` that has a recognized header, or else the first nonempty one."""
    sheets = _read_sheets(path, stream)
    tables = {}
    for name, rows in sheets.items():
        if header_indices := [
            i
            for i, (_, cells) in enumerate(rows[:HEADER_SEARCH_LINES])
            if read_spec.is_header(cells)
        ]:
            tables[name] = rows[header_indices[0] :]
    if len(tables) > 1:
        raise InputError(f"{path} has a table on each of the sheets {list(tables)}. Keep one.")
    if not (rows := next(filter(None, (tables or sheets).values()), [])):
        return
    first_rows = [cells for _, cells in rows[:HEADER_SEARCH_LINES]]
    start_index, has_header = (0, True) if tables else find_table_start(first_rows, read_spec)
    header = first_rows[start_index] if has_header else None
    if data_rows := {
        number: cells for number, cells in rows[start_index + has_header :] if cells != header
    }:
        columns = list(zip(*data_rows.values(), strict=True))
        yield TableChunk(str(path), list(data_rows)).fill_from_columns(header, columns)


def _read_sheets(path: Path, stream: Any) -> dict[str, list[tuple[int, list[Any]]]]:
    """Return the number and cells of each nonblank row in the workbook `stream`, by sheet name."""
    from python_calamine import CalamineWorkbook

    if zipfile.is_zipfile(stream):
        members = zipfile.ZipFile(stream).infolist()
        check_decompressed_size(path, sum(member.file_size for member in members))
    stream.seek(0)
    workbook = CalamineWorkbook.from_filelike(stream)
    return {
        name: [
            (number, cells)
            for number, cells in enumerate(workbook.get_sheet_by_name(name).to_python(False), 1)
            if any(str(cell).strip() for cell in cells)
        ]
        for name in workbook.sheet_names
    }


def _read_npy(path: Path, stream: Any, read_spec: TableReadSpec) -> Iterator[TableChunk]:
    return read_in_memory_table(np.load(stream, allow_pickle=False), str(path), read_spec)


# The reader for each file signature.
BINARY_READERS = {
    b"PAR1": _read_parquet,
    b"\x93NUMPY": _read_npy,
    b"PK\x03\x04": _read_spreadsheet,
    b"\xd0\xcf\x11\xe0": _read_spreadsheet,
}


def _read_text_file(file: MultiPassFile, read_spec: TableReadSpec) -> Iterator[TableChunk]:
    """Read `file` as one text per line, delimited text, JSON Lines or JSON."""
    file.scan_content(has_lines=file.suffix != ".json")
    prefix = file.open_text().read(4096).lstrip().lower()
    if "\0" in prefix:
        raise InputError(
            f"{file.path} is not text in {read_spec.encoding or 'UTF-8'}: it contains NUL "
            "characters. Remove them, or if it is UTF-16, pass --encoding utf-16-le or utf-16-be "
            "(encoding= in Python)."
        )
    if read_spec.is_text_only and file.suffix == ".txt":
        return (fill_chunk(chunk, lines) for chunk, lines in _iter_line_chunks(file))
    if prefix.startswith(("<!doctype", "<html", "<?xml")):
        raise InputError(f"{file.path} is a web page, not data. Download the raw file.")
    has_json_prefix = prefix.startswith(("{", "[")) and file.suffix not in (".csv", ".tsv")
    if not has_json_prefix and file.suffix not in (".json", ".jsonl"):
        return read_delimited_file(file, read_spec)
    if not prefix or _is_json_lines(file):
        return _read_json_lines(file)
    return read_in_memory_table(
        _parse_json(file.path, file.open_text().read(), 1), str(file.path), read_spec
    )


def _iter_line_chunks(file: MultiPassFile) -> Iterator[tuple[TableChunk, list[str]]]:
    """Yield batches of the nonblank lines of `file`, each with an empty chunk of line numbers."""
    numbered_lines = (
        (number, line) for number, line in enumerate(file.open_text(), 1) if not line.isspace()
    )
    while lines_by_number := dict(islice(numbered_lines, CHUNK_ROWS)):
        lines = [line.removesuffix("\n") for line in lines_by_number.values()]
        yield TableChunk(str(file.path), list(lines_by_number), "line"), lines


def _is_json_lines(file: MultiPassFile) -> bool:
    """Return whether the first line of `file` is complete JSON and another line follows it."""
    with suppress(ValueError):
        first_line, _ = islice(filterfalse(str.isspace, file.open_text()), 2)
        json.loads(first_line)
        return True
    return False


def _read_json_lines(file: MultiPassFile) -> Iterator[TableChunk]:
    for chunk, lines in _iter_line_chunks(file):
        yield fill_chunk(
            chunk, list(map(partial(_parse_json, file.path), lines, chunk.row_numbers))
        )


def _parse_json(path: Path, content: str, line_number: int) -> Any:
    """Parse `content`, which starts at `line_number` of `path`."""
    try:
        return json.loads(content.rstrip())
    except ValueError as error:
        line_number += getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", summarize_error(error))
        raise InputError(
            f"{path}, line {line_number}: not valid JSON ({cause}). Fix the syntax."
        ) from error
