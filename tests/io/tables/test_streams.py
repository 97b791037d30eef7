"""Tests of opening files: the number of opens, the size limit and the encoding."""

import sys

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from cfdebias.cli import main
from tests.helpers.io_samples import (
    ROW_COUNT,
    SENTIMENT_CLASSES,
    build_correct_probs,
    build_labeled_rows,
)

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")


@pytest.mark.parametrize("is_nested", [False, True])
def test_parquet_dictionary_over_size_limit_is_rejected(cli, is_nested):
    texts = pyarrow.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["a" * 900_000])
    if is_nested:
        texts = pyarrow.ListArray.from_arrays(np.arange(20_001, dtype=np.int32), texts)
    table = pyarrow.table({"text": texts})
    pyarrow.parquet.write_table(
        table, "a.parquet", compression="zstd", store_schema=False, write_statistics=False
    )
    assert cli.run("audit a.parquet --logits probs.csv") == 1
    assert "decompresses to more than 2 GiB" in cli.stderr


def test_fit_opens_rows_file_once(cli):
    opened_paths = []
    is_recording = True

    def record_open(event, arguments):
        if event == "open" and is_recording:
            opened_paths.append(arguments[0])

    # An audit hook cannot be removed, so `is_recording` disables it at the end.
    sys.addaudithook(record_open)
    cli.write_input(
        "both.csv",
        build_labeled_rows(SENTIMENT_CLASSES).join(build_correct_probs(SENTIMENT_CLASSES)),
    )
    opened_paths.clear()
    assert cli.run("fit rows.csv --logits probs.csv --shortcuts auto -o d.json") == 0
    assert cli.run("fit both.csv --logits both.csv --shortcuts auto -o d.json") == 0
    is_recording = False
    assert [list(map(str, opened_paths)).count(name) for name in ("rows.csv", "both.csv")] == [1, 1]


def test_encoding_option_requires_text_input(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    build_labeled_rows(["no", "yes"]).to_parquet("rows.parquet")
    scores = pd.DataFrame(np.resize(np.eye(2) * 3, (ROW_COUNT, 2)), columns=["no", "yes"])
    scores.to_parquet("scores.parquet")
    scores.to_csv("scores.csv", index=False, encoding="utf-16")
    command = "fit rows.parquet --shortcuts auto --encoding utf-16 -o d.json --logits scores"
    assert main(f"{command}.parquet".split()) == 1
    assert "--encoding has no effect" in capsys.readouterr().err
    assert main(f"{command}.csv".split()) == 0
