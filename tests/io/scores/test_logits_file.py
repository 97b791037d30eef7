"""Tests of the logits file that cfdebias writes."""

import numpy as np
import pandas as pd
import pytest

from cfdebias import InputError
from cfdebias.core.tasks import load_task
from cfdebias.io import (
    LoadSpec,
    build_logits_frame,
    read_aligned_logits,
    read_dataset,
    read_scored_dataset,
    write_csv,
)
from tests.helpers.data import NLI_CLASSES
from tests.helpers.io_files import LOGITS, PROBS, softmax
from tests.helpers.readers import parse_with_debiaser

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")


def test_logits_file_matches_shuffled_rows_and_rejects_other_split(tmp_path, records):
    task = load_task("mnli")
    path = tmp_path / "d.csv.gz"
    dataset = read_dataset(records, task)
    other_rows = [(f"other {i}", "text") for i in range(5)]
    write_csv(
        path,
        [build_logits_frame(dataset, LOGITS[:, ::-1], NLI_CLASSES[::-1]).iloc[[3, 1, 4, 0, 2]]],
    )
    np.testing.assert_allclose(parse_with_debiaser(records, path).probs, PROBS)
    with pytest.raises(InputError, match="another split"):
        parse_with_debiaser(other_rows, path)
    # The workflow's entry point.
    np.testing.assert_array_equal(read_aligned_logits(path, dataset, task)[0].values, LOGITS)
    with pytest.raises(InputError, match="another split"):
        read_aligned_logits(path, read_dataset(other_rows), task)


@pytest.mark.parametrize("classes", [["en", "id"], ["1", "3", "5"], ["time", "sentence", "label"]])
def test_logits_file_round_trips_any_classes_and_missing_rows(tmp_path, classes):
    rows = [{"id": row, "sentence": f"Text {row}", "label": classes[0]} for row in range(5)]
    logits = LOGITS[:, : len(classes)].copy()
    logits[[0, 3]] = np.nan
    write_csv(path := tmp_path / "d.csv", [build_logits_frame(read_dataset(rows), logits, classes)])
    table = pd.read_csv(path)
    table.to_csv(tmp_path / "excel.csv", sep=";", decimal=",", encoding="utf-8-sig")
    for scores in (path, table.iloc[::-1, ::-1].assign(note="Seen"), tmp_path / "excel.csv"):
        scored_dataset = read_scored_dataset(rows, scores, LoadSpec(label_policy="needed"))
        probs_by_class = pd.DataFrame(
            scored_dataset.probs, columns=scored_dataset.model_task.classes
        )
        np.testing.assert_allclose(probs_by_class[classes], softmax(logits))
    with pytest.raises(InputError, match="no scores for row 1"):
        read_aligned_logits(path, scored_dataset.dataset, scored_dataset.task)
    table.loc[1, classes[1]] = np.nan
    with pytest.raises(InputError, match=f"row 2: the value for {classes[1]} is not a finite"):
        read_scored_dataset(rows, table, LoadSpec())
