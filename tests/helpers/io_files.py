"""Serializers for the supported file formats, and a table with awkward cells to serialize."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow

from cfdebias.io.tables import delimited, formats, in_memory
from tests.helpers.data import NLI_CLASSES

HEADER = ["id", "premise", "hypothesis", "label"]
ROWS = [
    ["007", "A café; it’s small, too.", 'She said "go".', "entailment"],
    ["a2", "Two\nlines", '"', "neutral"],
    ["a3", "NA", "null", "contradiction"],
    ["a4", "1.50", "", "-"],
    ["a5", '"Quoted."', " spaced ", "neutral"],
]
LOGITS = np.array([[2.5, -1, 0.25], [0, 1.5, -2], [-1, 0, 3], [1, 2, 3.5], [-0.5, 4, 1e-5]])


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


PROBS = softmax(LOGITS)


def set_chunk_rows(monkeypatch, row_count):
    """Make the table readers yield chunks of `row_count` rows, to simulate a long input."""
    for module in (delimited, formats, in_memory):
        monkeypatch.setattr(module, "CHUNK_ROWS", row_count)


def write_file(path, content):
    """Write the text or bytes `content` to `path`, and return `path`."""
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def capture_bytes(writer):
    """Return the bytes that the function `writer` writes to a stream."""
    stream = io.BytesIO()
    writer(stream)
    return stream.getvalue()


def to_csv(rows, delimiter=",", line_ending="\n", **options):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, lineterminator=line_ending, **options).writerows(rows)
    return stream.getvalue()


def to_records(rows):
    """Convert `rows`, of which the first is the header, to dictionaries."""
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def to_parquet(rows):
    return capture_bytes(pd.DataFrame(to_records(rows)).to_parquet)


def to_xlsx(rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return capture_bytes(workbook.save)


def build_zip(*contents):
    """Return a zip archive with the files 0.csv, 1.csv and so on, which hold `contents`."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for i, content in enumerate(contents):
            archive.writestr(f"{i}.csv", content)
    return stream.getvalue()


def uppercase_names(rows):
    """Convert the header and the class names in `rows` to uppercase, padded with spaces."""
    body = [
        [f" {cell.upper()} " if cell in NLI_CLASSES else cell for cell in row] for row in rows[1:]
    ]
    return [[f" {name.upper()} " for name in rows[0]], *body]


def use_decimal_commas(rows):
    return [
        [str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in row]
        for row in rows
    ]


# For each file name, a function from a header and rows to the file's content.
SERIALIZERS = {
    "clean.csv": to_csv,
    "clean.tsv": lambda rows: to_csv(rows, "\t"),
    "tabs.txt": lambda rows: to_csv(rows, "\t", quoting=csv.QUOTE_ALL),
    "converted.jsonl.csv": to_csv,
    "crlf.csv": lambda rows: to_csv(rows, line_ending="\r\n"),
    "bom.csv": lambda rows: to_csv(rows).encode("utf-8-sig"),
    "semicolons.csv": lambda rows: to_csv(use_decimal_commas(rows), ";"),
    "uppercase.csv": lambda rows: to_csv(uppercase_names(rows)),
    "blank-rows.csv": lambda rows: to_csv([[], *rows[:2], [], [""] * 4, *rows[2:], []]),
    "title.csv": lambda rows: to_csv([["Export, 2 of 3"], [], *rows]),
    "compressed.csv.gz": lambda rows: gzip.compress(to_csv(rows).encode()),
    "compressed.csv.bz2": lambda rows: bz2.compress(to_csv(rows).encode()),
    "compressed.csv.xz": lambda rows: lzma.compress(to_csv(rows).encode()),
    "compressed.csv.zst": lambda rows: pyarrow.compress(
        to_csv(rows).encode(), "zstd", asbytes=True
    ),
    "compressed.zip": lambda rows: build_zip(to_csv(rows)),
    "lines.jsonl": lambda rows: "\n\n".join(map(json.dumps, to_records(rows))),
    "lines.json": lambda rows: "\r\n".join(map(json.dumps, to_records(uppercase_names(rows)))),
    "array.json": lambda rows: json.dumps(to_records(rows), indent=1).encode("utf-8-sig"),
    "columns.json": lambda rows: pd.DataFrame(to_records(rows)).to_json(),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": to_records(rows)}),
    "table.parquet": to_parquet,
    "table.parquet.gz": lambda rows: gzip.compress(to_parquet(rows)),
    "sheet.xlsx": lambda rows: to_xlsx([["A title"], [], *rows]),
}
