"""Tests of the sample weights of GroupDRO and JTT."""

from dataclasses import replace

import numpy as np
import pytest

from cfdebias.models.training.loop import build_epoch_batches
from cfdebias.models.training.sample_weights import (
    compute_group_balanced_weights,
    compute_jtt_weights,
)
from cfdebias.models.training.step import TrainingExamples
from tests.helpers.models import TRAINING_CONFIG, make_examples


def test_group_balanced_weights_sample_groups_equally_often():
    tokens = make_examples().tokens.select_rows(np.zeros(4000, int))
    groups = np.repeat([0, 1, 2], [3800, 150, 50])
    examples = TrainingExamples(tokens, groups, groups=groups)
    examples = replace(examples, sample_weights=compute_group_balanced_weights(examples))
    sampled_indices = np.concatenate(build_epoch_batches(examples, TRAINING_CONFIG, 0))
    assert np.bincount(groups[sampled_indices]) == pytest.approx([4000 / 3] * 3, rel=0.07)


def test_jtt_weights_match_manual_calculation():
    teacher_logits = np.array([[2.0, 0], [2, 0], [0, 2], [0, 2], [2, 0]])
    examples = TrainingExamples(None, np.array([0, 1, 1, 1, 0]), teacher_logits=teacher_logits)
    assert compute_jtt_weights(examples, upweight=6).tolist() == [1, 6, 1, 1, 1]
    assert compute_jtt_weights(examples).tolist() == [1, 4, 1, 1, 1]
