"""Tests of the constants of `cfdebias check`."""

import yaml

from cfdebias.models import diagnostics
from tests.helpers.data import REPOSITORY_ROOT


def test_paper_workload_matches_run_counts_of_paper_experiment():
    settings = yaml.safe_load((REPOSITORY_ROOT / "config.yaml").read_text())
    settings |= yaml.safe_load((REPOSITORY_ROOT / "workflow/experiments/paper.yaml").read_text())
    for task in settings["tasks"]:
        methods = set(settings["methods"]) - set([] if task == "mnli" else settings["mnli_only"])
        assert diagnostics.PAPER_WORKLOAD[task][1] == len(methods) * len(settings["seeds"])
