"""The class counts of flags, and the weights derived from them."""

from math import log

import pytest

from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.cues.class_counts import TASK_FLAGS, FlagClassCounts, load_builtin_counts
from cfdebias.cues.flags import compute_flag_mask
from cfdebias.io import read_dataset
from tests.helpers.data import NLI_CLASSES


def test_compute_weights_returns_smoothed_log_ratios():
    counts = FlagClassCounts(NLI_CLASSES, [99, 99, 99], {"f": [7, 0, 0]})
    assert counts.compute_weights("f", NLI_CLASSES) == pytest.approx([log(2.4), log(0.3), log(0.3)])
    binary_weights = counts.compute_weights("f", ["entailment", "non-entailment"])
    assert binary_weights == pytest.approx([log(8 / 9 * 299 / 100), log(1 / 9 * 299 / 199)])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")
def test_builtin_counts_match_training_data(real_data_directory):
    task = BUILT_IN_TASKS["qqp"]
    dataset = read_dataset(real_data_directory / "data/qqp/pairs.jsonl.gz", task)
    specs = TASK_FLAGS["qqp"]
    flag_mask = compute_flag_mask(specs, dataset.first, dataset.second, {})
    counts = FlagClassCounts.from_flag_mask(
        specs, flag_mask, dataset.encode_labels(task), task.classes
    )
    builtin_counts = load_builtin_counts("qqp").counts_by_flag
    assert counts.counts_by_flag == {spec: builtin_counts[spec] for spec in specs}
