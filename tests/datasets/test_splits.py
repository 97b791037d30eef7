"""Property tests of the stratified splits."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.datasets.splits import select_split
from cfdebias.io import read_dataset

TASK = BUILT_IN_TASKS["fever"]
HELD_OUT_SPLITS = ["validation", "test"]


@given(st.lists(st.sampled_from(TASK.classes), min_size=40, max_size=400))
def test_select_split_returns_disjoint_complete_stratified_splits(labels):
    dataset = read_dataset([(str(index), "b", label) for index, label in enumerate(labels)], TASK)
    frames = [
        select_split(dataset, HELD_OUT_SPLITS, split, None).pair_frame
        for split in ("train", "validation", "test")
    ]
    assert sorted(np.concatenate([frame["row"] for frame in frames])) == list(range(len(labels)))

    test_subsample = select_split(dataset, HELD_OUT_SPLITS, "test", 3).pair_frame
    dataset_subsample = select_split(dataset, [], "test", 30).pair_frame
    assert (len(test_subsample), len(dataset_subsample)) == (3, 30)
    assert {*test_subsample["row"]} < {*frames[2]["row"]}

    for frame in (*frames, dataset_subsample):
        for label in set(labels):
            expected_count = labels.count(label) * len(frame) / len(labels)
            assert abs((frame["label"] == label).sum() - expected_count) < 2
