"""Tests of the supported file formats and encodings, and of invalid files."""

import bz2
import gzip
import json
import os
import pickle
import tarfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfdebias import InputError, InputWarning
from cfdebias.core.tasks import load_task
from cfdebias.io import (
    LoadSpec,
    ReadOptions,
    build_logits_frame,
    read_dataset,
    read_scored_dataset,
    write_csv,
)
from cfdebias.io.tables import streams
from tests.helpers.data import NLI_CLASSES
from tests.helpers.io_files import (
    HEADER,
    LOGITS,
    PROBS,
    ROWS,
    SERIALIZERS,
    build_zip,
    capture_bytes,
    to_csv,
    write_file,
)
from tests.helpers.readers import get_fitted_debiaser, parse_input_rows, parse_with_debiaser

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")
TEXT_STRATEGY = st.text("ab \"',;\t\n\\é=|", max_size=8)
TEXT_BY_ENCODING = {
    **dict.fromkeys(["utf-16", "utf-16-le", "utf-16-be", "utf-32"], "Plain, and 😀"),
    "cp1252": "It’s a café",
    "cp1250": "Zażółć gęślą jaźń",
    "cp1251": "Привет, мир",
    "gbk": "这部电影很好",
    "shift_jis": "この映画は良い",
}


def write_tar(stream):
    with tarfile.open(fileobj=stream, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))


def read_single_texts(path):
    return parse_input_rows(path, None).table["text"].tolist()


@pytest.mark.parametrize("name", SERIALIZERS)
def test_rows_are_equal_in_every_format(tmp_path, name, small_chunks):
    frame = read_dataset(
        write_file(tmp_path / name, SERIALIZERS[name]([HEADER, *ROWS])), load_task("mnli")
    ).pair_frame
    expected = [[*row[:3], row[3].strip("-")] for row in ROWS]
    assert frame[["id", "first", "second", "label"]].values.tolist() == expected


@pytest.mark.parametrize("name", SERIALIZERS)
def test_logits_are_equal_in_every_format(tmp_path, name, records, small_chunks):
    rows = [[row[0], *scores[::-1]] for row, scores in zip(ROWS, LOGITS.tolist(), strict=True)]
    path = write_file(tmp_path / name, SERIALIZERS[name]([["id", *NLI_CLASSES[::-1]], *rows[::-1]]))
    np.testing.assert_allclose(parse_with_debiaser(records, path).probs, PROBS)


@given(
    st.lists(st.tuples(TEXT_STRATEGY, TEXT_STRATEGY), min_size=1, max_size=5),
    st.sampled_from(["clean.csv", "semicolons.csv", "crlf.csv", "clean.tsv", "lines.jsonl"]),
)
def test_arbitrary_text_round_trips_through_csv_and_json(tmp_path, small_chunks, texts, name):
    rows = [HEADER[1:], *([*pair, "neutral"] for pair in texts)]
    assert read_dataset(write_file(tmp_path / name, SERIALIZERS[name](rows))).get_texts() == texts


def test_chunked_json_preserves_dates_and_large_ids(tmp_path, small_chunks):
    for key, cells in (("text", ["2020-01-01", "2021-02-03"]), ("id", [10**20 + 1, 10**20 + 2])):
        content = "\n".join(json.dumps({"text": "a", key: cell}) for cell in cells)
        parsed = parse_input_rows(write_file(tmp_path / "a.jsonl", content), None)
        assert parsed.table[key].tolist() == list(map(str, cells))


@given(st.binary(max_size=60), st.sampled_from(sorted(SERIALIZERS)), st.integers(0, 400))
def test_corrupt_file_is_read_or_raises_input_error(tmp_path, noise, name, offset):
    content = write_file(tmp_path / name, SERIALIZERS[name]([HEADER, *ROWS])).read_bytes()
    try:
        is_handled = len(
            parse_input_rows(write_file(tmp_path / name, content[:offset] + noise)).texts
        )
    except InputError as error:
        is_handled = name in str(error)
    assert is_handled


def test_unquoted_tsv_keeps_quotes_as_text(tmp_path):
    lines = ["sentence1\tsentence2", '"It opens\there', 'and closes"\tthere', '"Yes."\tok']
    actual = parse_input_rows(write_file(tmp_path / "glue.tsv", "\n".join(lines))).texts
    assert actual == [('"It opens', "here"), ('and closes"', "there"), ('"Yes."', "ok")]


@pytest.mark.parametrize("encoding", TEXT_BY_ENCODING)
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_non_utf8_file_requires_encoding_option(tmp_path, encoding, name):
    texts = ["plain"] * 2000 + [TEXT_BY_ENCODING[encoding]]
    lines = (json.dumps({"text": text}, ensure_ascii=False) for text in texts)
    content = to_csv([["text"], *zip(texts)]) if name == "a.csv" else "\n".join(lines)
    rows = write_file(tmp_path / name, content.encode(encoding))
    scores = write_file(tmp_path / "scores.csv", "negative,positive\n" + "0.2,0.8\n" * len(texts))
    with pytest.raises(InputError, match=f"{name} is not text in UTF-8.*--encoding"):
        read_scored_dataset(rows, scores, LoadSpec())
    assert (
        read_scored_dataset(
            rows, scores, LoadSpec(read_options=ReadOptions(encoding=encoding))
        ).dataset.second
        == texts
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_byte_order_mark_is_stripped(tmp_path, encoding):
    path = write_file(tmp_path / "a.txt", "\ufeffFirst\nSecond".encode(encoding))
    assert read_dataset(path, None, ReadOptions(text="0", encoding=encoding)).second == [
        "First",
        "Second",
    ]


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16"])
def test_encoding_option_does_not_apply_to_utf8_scores(tmp_path, encoding):
    rows = write_file(tmp_path / "rows.csv", "text\nПривет\nПока\n".encode(encoding))
    classes = ("нет", "да")
    read_options = ReadOptions(encoding=encoding)
    frame = build_logits_frame(read_dataset(rows, None, read_options), LOGITS[:2, :2], classes)
    write_csv(tmp_path / "dump.csv", [frame])
    frame[list(classes)].to_csv(tmp_path / "excel.csv", index=False, encoding="utf-8-sig")
    for name in ("dump.csv", "excel.csv"):
        assert (
            read_scored_dataset(
                rows, tmp_path / name, LoadSpec(read_options=read_options)
            ).model_task.classes
            == classes
        )


def test_shard_directory_is_read_and_pipe_is_rejected(tmp_path):
    for number in range(11):
        pd.DataFrame({"text": [str(number)]}).to_parquet(tmp_path / f"dev-{number}.parquet")
    assert read_single_texts(tmp_path) == [str(number) for number in range(11)]
    (tmp_path / "train-0.parquet").touch()
    with pytest.raises(InputError, match="shards of one table"):
        parse_input_rows(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="is a pipe"):
        parse_input_rows(tmp_path / "pipe")


def test_file_over_compression_ratio_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_LINE_BYTES", 2**20)
    with pytest.raises(InputError, match="1,032 times its size"):
        parse_input_rows(write_file(tmp_path / "a.bz2", bz2.compress(b"\n" * 2**21)))


def test_bytes_literals_are_kept_with_warning(tmp_path):
    texts = [("b'Caf\\xc3\\xa9 ?'", "b'It is'"), ("b'day", "b'x'")]
    path = write_file(tmp_path / "paws.tsv", to_csv([["sentence1", "sentence2"], *texts], "\t"))
    with pytest.warns(InputWarning, match="printed as Python bytes"):
        assert parse_input_rows(path, "qqp").texts == texts


def test_custom_columns_are_read_and_empty_text_warns(tmp_path):
    path = write_file(tmp_path / "custom.csv", "Left,Right,Verdict\nx,,1.0\n")
    with pytest.warns(InputWarning, match="line 2: a text is empty"):
        parsed = parse_input_rows(path, "qqp", first="left", second="right", label="verdict")
    assert parsed.gold_labels == ["paraphrase"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "premise,hypothesis\n", "is empty"),
        ("a.csv", "x,y\na,b\n", "--text A,B"),
        ("a.csv", "premise,hypothesis,label\na,b,neutral\na,b,nutral\n", "line 3.*'neutral'"),
        ("a.csv", "premise,hypothesis\na,b,c\n", "line 2: 3 fields"),
        ("a.csv", 'premise,hypothesis\n"a,b,c\nd,e\n', "line 2: a double quote is not closed"),
        ("a.csv", "premise,hypothesis,Premise\na,b,c\n", "two columns called 'premise'"),
        ("a.csv", "premise,hypothesis\na," + "b" * 1_000_001, "line 2.*1,000,000 characters"),
        ("a.jsonl", '{"premise": "a", "hypothesis": "b"}\n{"prem', "line 2: not valid JSON"),
        ("a.jsonl", "<!DOCTYPE html><html>", "web page"),
        ("a.jsonl.gz", gzip.compress(b"premise,hypothesis\n" * 99)[:30], "damaged"),
        ("a.zip", build_zip("a", "b"), "zip archive.*0.csv, 1.csv"),
        ("a.tar.gz", capture_bytes(write_tar), "tar archive"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (
            "a.jsonl",
            '{"premise": "\\ud800", "hypothesis": "b"}\n' * 2,
            "line 1.*invalid Unicode character",
        ),
        ("a.jsonl", json.dumps(dict.fromkeys(range(2001))) + "\n{}", "2,000 different keys"),
        ("a.json", "[" * 100_000, "damaged"),
        ("a.csv", "premise,hypothesis\na\0,b\n", "is not text"),
        ("a.csv", gzip.compress(b"premise,hypothesis\na,b"), "does not end in .gz"),
        ("a.csv.gz", "premise,hypothesis\na,b", "the suffix matches"),
        ("a.csv.xz", "premise,hypothesis\na,b", "does not match its suffix"),
        ("a.csv", build_zip("premise,hypothesis\na,b"), "must end in .zip"),
        ("a.pkl", pickle.dumps(ROWS), "pickles are not read"),
        ("a.npy", capture_bytes(lambda stream: np.save(stream, np.array([{}]))), "cannot be read"),
    ],
    # gzip output has a timestamp, which would make the test ids differ between workers.
    ids=lambda value: value[:25] if isinstance(value, str) else "bytes",
)
def test_invalid_file_error_names_location_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        get_fitted_debiaser().score(
            write_file(tmp_path / name, content), pd.DataFrame(PROBS, columns=NLI_CLASSES)
        )


@pytest.mark.parametrize(
    "name", ["compressed.csv.gz", "compressed.zip", "sheet.xlsx", "table.parquet"]
)
def test_file_over_decompressed_size_limit_is_rejected(tmp_path, name, monkeypatch):
    monkeypatch.setattr(streams, "MAX_DECOMPRESSED_BYTES", 100)
    with pytest.raises(InputError, match="decompresses to more than"):
        parse_input_rows(write_file(tmp_path / name, SERIALIZERS[name]([HEADER, *ROWS])))


@pytest.mark.parametrize(
    ("name", "task", "row_count", "labeled_count"),
    [
        ("fever_gold_evidence.jsonl", "fever", 30, 30),
        ("glue_mnli_dev.tsv", "mnli", 2, 2),
        ("glue_mnli_test_unlabelled.tsv", "mnli", 1, 0),
        ("glue_mnli_train.tsv", "mnli", 50, 50),
        ("glue_qqp.tsv", "qqp", 9, 9),
        ("hans.txt", "mnli", 30, 30),
        ("multinli_1.0.jsonl", "mnli", 5, 5),
        ("multinli_1.0.txt", "mnli", 4, 4),
        ("paws_qqp_plain.tsv", "qqp", 30, 30),
        ("quora_duplicate_questions.tsv", "qqp", 24, 24),
    ],
)
def test_published_formats_are_read_without_options(
    real_data_directory, name, task, row_count, labeled_count
):
    parsed = parse_input_rows(real_data_directory / "formats" / name, task)
    assert (len(parsed.texts), sum(map(bool, parsed.gold_labels))) == (row_count, labeled_count)


def test_real_paws_has_191_paraphrases(real_data_directory):
    frame = parse_input_rows(real_data_directory / "data/qqp/paws.tsv", "qqp").table
    assert (len(frame), (frame["label"] == "paraphrase").sum()) == (677, 191)
