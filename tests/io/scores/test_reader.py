"""Tests of reading scores from a separate table."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfdebias import InputError
from tests.helpers.data import NLI_CLASSES
from tests.helpers.io_files import LOGITS, PROBS, capture_bytes, to_csv, write_file
from tests.helpers.readers import get_fitted_debiaser, parse_with_debiaser

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")
PIPELINE_OUTPUTS = [
    [{"label": NLI_CLASSES[i].upper(), "score": row[i]} for i in np.argsort(-row)] for row in PROBS
]


@pytest.mark.parametrize(
    "output",
    [
        PIPELINE_OUTPUTS,
        pd.DataFrame(PROBS, columns=NLI_CLASSES),
        pd.DataFrame(100 * PROBS, columns=[f"prob_{name}" for name in NLI_CLASSES]),
        pd.DataFrame(np.log(PROBS), columns=NLI_CLASSES).assign(gold=1),
        pd.DataFrame(LOGITS + 5, columns=NLI_CLASSES),
        [{"logits": dict(zip(NLI_CLASSES, row, strict=True))} for row in LOGITS],
    ],
)
def test_read_scores_detects_scale(output, records):
    np.testing.assert_allclose(parse_with_debiaser(records, output).probs, PROBS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.npy", capture_bytes(lambda stream: np.save(stream, LOGITS))),
        ("a.txt", capture_bytes(lambda stream: np.savetxt(stream, LOGITS))),
        ("a.csv", pd.DataFrame(LOGITS).to_csv()),
        ("a.csv", to_csv([["LABEL_2", "LABEL_1", "LABEL_0"], *LOGITS[:, ::-1].tolist()])),
        ("a.json", json.dumps(LOGITS.tolist())),
    ],
    ids=lambda value: str(value)[:12],
)
def test_read_scores_requires_labels_for_unnamed_columns(tmp_path, name, content, records):
    path = write_file(tmp_path / name, content)
    with pytest.raises(InputError, match="--labels"):
        parse_with_debiaser(records, path)
    np.testing.assert_allclose(parse_with_debiaser(records, path, labels=NLI_CLASSES).probs, PROBS)


@given(st.permutations(range(3)))
def test_read_scores_is_invariant_to_column_order(records, order):
    frame = pd.DataFrame(LOGITS, columns=NLI_CLASSES).iloc[:, order]
    np.testing.assert_allclose(parse_with_debiaser(records, frame).probs, PROBS)


@pytest.mark.parametrize("scored_indices", [[0, 1, 2, 3, 4], [0, 1, 2, 4]])
def test_read_scores_stays_aligned_without_unlabeled_rows(records, scored_indices):
    assert (
        get_fitted_debiaser().score(
            records, pd.DataFrame(LOGITS[scored_indices], columns=NLI_CLASSES)
        )
        == 1
    )


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (pd.DataFrame(LOGITS[:3], columns=NLI_CLASSES), "has 3 rows but the input has 5"),
        (
            pd.DataFrame(LOGITS, columns=NLI_CLASSES).replace(1.5, np.nan),
            "row 2.*neutral is missing or NaN",
        ),
        (pd.DataFrame(LOGITS, columns=NLI_CLASSES).assign(id=list("vwxyz")), "lacks 5 of the 5"),
        (
            pd.DataFrame(LOGITS, columns=NLI_CLASSES).assign(id=["a2", "a2", "a3", "a4", "a5"]),
            "ids repeat",
        ),
        (pd.DataFrame(PROBS / 2, columns=NLI_CLASSES), "row 1 sums to 0.5"),
        (pd.DataFrame(LOGITS[:, :2], columns=NLI_CLASSES[:2]), "one column each"),
        ([row[0] for row in PIPELINE_OUTPUTS], "top_k=None"),
        (pd.DataFrame(LOGITS, columns=NLI_CLASSES).assign(pair_key_v2="k"), "newer cfdebias"),
    ],
)
def test_read_scores_rejects_invalid_logits(output, message, records):
    with pytest.raises(InputError, match=message):
        parse_with_debiaser(records, output)
