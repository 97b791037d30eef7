"""Tests of training time estimates."""

import pytest

from cfdebias.models import timing


def test_time_estimate_matches_manual_calculation():
    actual_seconds = timing.TrainingThroughput(10).estimate_seconds(1000, 2, "qqp")
    # QQP's rows have 30 tokens and the timed rows have 40. Scoring adds 15%.
    assert actual_seconds == pytest.approx(200 * 0.75 * 1.15)
    assert timing.format_duration(3 * 3600) == "3 hours"
