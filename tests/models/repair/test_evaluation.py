"""Detection of a model that collapsed during a repair."""

import numpy as np
import pytest

from cfdebias.models.repair.evaluation import compute_off_target_metrics
from cfdebias.models.repair.outputs import MultiLabelOutputSpec, OutputSpec, ScalarOutputSpec


def build_binary_logits(positive_indices):
    """Build logits for 200 rows, of which those at `positive_indices` predict the second class."""
    positive_mask = np.isin(range(200), positive_indices)
    return np.column_stack([np.zeros(200), np.where(positive_mask, 1.0, -1.0)])


@pytest.mark.parametrize("output_spec", [OutputSpec(["a", "b"]), MultiLabelOutputSpec(["b"])])
@pytest.mark.parametrize(
    ("original", "target", "repaired", "is_collapsed"),
    [
        (range(100), range(100), range(90), False),
        (range(100), range(100), range(50), True),
        (range(160), range(40), range(40), False),  # a strong shortcut is removed
        (range(160), range(40), range(160), False),  # the predictions are unchanged
        (range(160), range(40), [], True),
        (range(8), range(8), [], True),  # 96% agreement, but the rare class is never predicted
        (range(8), range(8), range(6), False),
    ],
)
def test_off_target_metrics_distinguish_collapse_from_large_repair(
    output_spec, original, target, repaired, is_collapsed
):
    logits = map(build_binary_logits, (original, target, repaired))
    assert compute_off_target_metrics(output_spec, *logits)["ruined"] == is_collapsed


def test_off_target_metrics_detect_scalar_output_that_loses_ranking():
    logits, noise = np.random.default_rng(0).normal(size=(2, 200, 2)) + 9
    output_spec = ScalarOutputSpec(["s"])

    def is_collapsed(repaired_logits):
        return compute_off_target_metrics(output_spec, logits, logits, repaired_logits)["ruined"]

    assert not is_collapsed(logits + noise / 10)
    assert is_collapsed(noise)
    assert is_collapsed(0 * logits)
