"""Tests of the training batches."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cfdebias.models.batching import build_training_batches


@given(st.lists(st.integers(1, 200), min_size=1, max_size=300), st.integers(1, 40))
def test_training_batches_contain_each_row_once_with_at_most_one_short_batch(lengths, batch_size):
    batches = build_training_batches(np.array(lengths), batch_size, seed=1, epoch=0)
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert sum(len(batch) != batch_size for batch in batches) <= 1


def test_training_batches_group_similar_lengths_and_differ_between_epochs():
    lengths = np.random.default_rng(0).integers(10, 100, 3200)
    first_epoch = build_training_batches(lengths, 32, seed=1, epoch=0)
    second_epoch = build_training_batches(lengths, 32, seed=1, epoch=1)
    assert sum(32 * lengths[batch].max() for batch in first_epoch) < 1.15 * lengths.sum()
    assert set(map(frozenset, first_epoch)).isdisjoint(map(frozenset, second_epoch))
