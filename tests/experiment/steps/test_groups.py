"""The step `groups`, and the confidence interval of the worst group."""

import numpy as np
import pytest

from cfdebias import InputError
from cfdebias.core.errors import InputWarning
from cfdebias.core.groups import GroupAssignment
from cfdebias.core.tasks import load_task
from cfdebias.experiment.records import read_groups
from cfdebias.experiment.steps.fetch import fetch
from cfdebias.experiment.steps.groups import groups
from cfdebias.stats import seed_intervals
from tests.helpers.data import write_jsonl

ROWS = [
    {"text": "he is never late", "label": "a", "sex": "m"},
    {"text": "she is late", "label": "", "sex": "f"},
    {"text": "she is early", "label": "b", "sex": "f"},
]


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write_jsonl(tmp_path / "data/custom/train.jsonl", ROWS)
    return tmp_path


def run_groups_step(directory, group_names, **splits):
    (directory / "custom.yaml").write_text(f"classes: [a, b]\ngroups: {group_names}")
    source_paths = [
        write_jsonl(directory / f"{split}.jsonl", rows) for split, rows in splits.items()
    ]
    dataset_paths = [file.with_suffix(".parquet") for file in source_paths]
    for split, file, output in zip(splits, source_paths, dataset_paths, strict=True):
        fetch("custom.yaml", split, directory, output, file)
    groups(
        "custom.yaml",
        list(splits),
        ["validation"],
        dataset_paths,
        source_paths,
        directory / "groups.parquet",
    )
    return {split: read_groups(directory / "groups.parquet", split) for split in splits}


def test_groups_stay_aligned_after_unlabeled_rows(directory):
    ungrouped_rows = [{"text": "it is late", "label": "a"}]
    with pytest.warns(InputWarning, match="custom/train is used without groups"):
        actual = run_groups_step(
            directory, "[sex, negation]", train=ungrouped_rows, validation=ROWS
        )
    assert actual == {"train": {}, "validation": {"sex": ["m", "f"], "negation": ["yes", "no"]}}


@pytest.mark.parametrize(
    ("group_names", "validation", "message"),
    [
        ("[sexx]", ROWS, "validation lacks.*Did you mean 'sex'"),
        ("[sex]", ROWS[:1], "custom/validation has no row of the group sex=f, label=b"),
        ("[sex]", [*ROWS, {**ROWS[0], "sex": ""}], "row 4 has no sex"),
    ],
)
def test_groups_rejects_incomplete_validation_split(directory, group_names, validation, message):
    with pytest.raises(InputError, match=message):
        run_groups_step(directory, group_names, validation=validation, train=ROWS)


def test_jackknife_worst_group_matches_binomial_error(directory):
    """The worst group has 60% accuracy on 200 rows: a binomial standard error of 3.46 points."""
    (directory / "custom.yaml").write_text("classes: [a, b]")
    group_ids = np.repeat([0, 1], [200, 3000])
    gold_labels = np.zeros(3200, int)
    predictions = (np.arange(3200) < 80).astype(int)
    jackknife_scores = seed_intervals.jackknife_worst_group(
        predictions, gold_labels, GroupAssignment(group_ids, ["x", "y"]), load_task("custom.yaml")
    )
    assert (49 * np.var(jackknife_scores)) ** 0.5 == pytest.approx(3.46, rel=0.25)
