"""Tests of reading in-memory containers."""

from collections import namedtuple

import numpy as np
import pytest

from tests.helpers.io_samples import (
    GOLD_INDICES,
    NLI_PROBS,
    NLI_TEXTS,
    ROW_COUNT,
    assert_probs_close,
)
from tests.helpers.readers import fit_and_parse_input

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")


class FakeTensor:
    """An object that, like a tensor, exposes `values` through `tolist`."""

    def __init__(self, values):
        self.tolist = values.tolist


def test_trainer_output_and_tensor_labels_are_read():
    output_type = namedtuple("PredictionOutput", "predictions label_ids metrics")
    for predictions in (
        np.log(NLI_PROBS),
        (np.log(NLI_PROBS), np.ones((ROW_COUNT, 5, 8))),
        FakeTensor(NLI_PROBS),
    ):
        parsed = fit_and_parse_input(
            NLI_TEXTS, output_type(predictions, GOLD_INDICES, {}), y=FakeTensor(GOLD_INDICES)
        )
        assert_probs_close(parsed)
        assert parsed.debiaser.score(NLI_TEXTS, NLI_PROBS, FakeTensor(GOLD_INDICES)) == 1
