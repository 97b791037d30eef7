"""`ExperimentResults` for tests of the report, from committed scores or the published numbers."""

from functools import cache

import numpy as np
import pandas as pd

from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.experiment.config import load_settings
from cfdebias.experiment.provenance import Provenance, RecordedSettings, SplitRecord
from cfdebias.experiment.report.published import get_published_table
from cfdebias.experiment.report.results import ExperimentResults
from tests.helpers.data import REPOSITORY_ROOT

LAPTOP_DIRECTORY = REPOSITORY_ROOT / "results/reference/laptop"
DATA_NOTE = "The training rows are a random subset."


@cache
def load_laptop_results():
    return ExperimentResults.load(LAPTOP_DIRECTORY)


def filter_laptop_results(row_filter, task_count=1, **setting_overrides):
    """Keep the scores that match the pandas query `row_filter`, and the first tasks."""
    results = load_laptop_results()
    provenance = results.provenance
    updates = {
        "settings": results.settings.model_copy(
            update={"data_note": DATA_NOTE, **setting_overrides}
        ),
        "tasks": provenance.tasks[:task_count],
        "bias_models": dict([*provenance.bias_models.items()][:task_count]),
    }
    return ExperimentResults(
        scores=results.scores.query(row_filter),
        significance=results.significance.query(row_filter),
        curves=results.curves.query(row_filter),
        provenance=provenance.model_copy(update=updates),
    )


def build_single_task_results():
    return filter_laptop_results(
        "task == 'mnli' and method in ('baseline','reweighting','poe','conf_reg')"
    )


def build_paper_settings(**overrides):
    return RecordedSettings(**load_settings({"experiment": "paper", **overrides}).model_dump())


def build_published_results(encoder="google-bert/bert-base-uncased", *, row_filter=None, shift=0):
    """Build results whose two seeds average to the paper's numbers, on very large splits.

    `shift` is added to the published values that match the pandas expression `row_filter`.
    """
    records = pd.concat(map(get_published_table, (1, 2, 3, 5, 6, 7)))
    key_columns = ["system", "query", "sharpness", "task", "split", "group", "metric"]
    records = records[~records["system"].str.contains("et al")].drop_duplicates(key_columns)
    existing_mask = records["table"] == 3
    records = records.assign(
        model=np.where(existing_mask, records["system"], encoder),
        method=np.where(existing_mask, "existing", records["system"]),
        features="as_released",
        value=records["value"] * np.where(records["metric"] == "group_atie", 100, 1),
    )
    records.loc[existing_mask & (records["split"] == "dev_mismatched"), "value"] /= 0.9832
    if row_filter:
        records.loc[records.eval(row_filter), "value"] += shift
    scores = pd.concat(
        [records.assign(seed=seed, value=records["value"] + seed / 5) for seed in (-1, 1)],
        ignore_index=True,
    )
    complete_split = SplitRecord(
        source="upstream", complete=True, rows=10**8, pool_rows=10**8, unlabelled=0
    )
    provenance = Provenance.model_construct(
        settings=build_paper_settings(),
        tasks=[task.to_dict() for task in BUILT_IN_TASKS.values()],
        data={
            name: dict.fromkeys(["train", *task.scored_splits], complete_split)
            for name, task in BUILT_IN_TASKS.items()
        },
        notes=[],
    )
    return ExperimentResults(
        scores, significance=pd.DataFrame(), curves=pd.DataFrame(), provenance=provenance
    )
