"""Comparison of the audits of several models on the same rows."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from cfdebias.auditing import association
from cfdebias.auditing.association import LabeledPredictions
from cfdebias.cues import flags
from cfdebias.cues.flagged_data import FlaggedDataset

# This many of each run's strongest findings are measured in all the other runs.
TRACKED_FINDINGS_PER_RUN = 10
RATE_COLUMNS = ["rate", "rate_elsewhere", "low", "high"]
CROSS_RUN_COLUMNS = ["run", "name", "favours", "rows", *RATE_COLUMNS, "q", "found", "listed"]


def compare_audits(datasets: Mapping[Any, FlaggedDataset]) -> pd.DataFrame:
    """Measure the strongest findings of each run in every run.

    Args:
        datasets: For each run, the same labeled rows with that run's probabilities.

    Returns:
        A table of `CROSS_RUN_COLUMNS`, with a row for each run and tracked finding. `found` is
        whether the test is significant in that run, and `q` is NaN if it is not. `listed` is
        whether the run's own audit lists the cue, as opposed to grouping it under a stronger one.
    """
    candidates = next(iter(datasets.values())).get_candidates()
    predictions_by_run = {
        run: LabeledPredictions.from_flagged_dataset(dataset) for run, dataset in datasets.items()
    }
    findings_by_run = {
        run: association.find_associations(candidates, predictions)[0]
        for run, predictions in predictions_by_run.items()
    }
    key_columns = ["column", "favours"]
    tracked_findings = pd.concat(
        association.rank_findings(findings).head(TRACKED_FINDINGS_PER_RUN)[key_columns]
        for findings in findings_by_run.values()
    ).drop_duplicates()
    if tracked_findings.empty:
        return pd.DataFrame(columns=CROSS_RUN_COLUMNS)
    flag_indices = tracked_findings["column"].unique()
    tables = []
    for run, predictions in predictions_by_run.items():
        tests = association.count_false_positives(
            candidates.matrix[:, flag_indices], predictions, only_testable=False
        )
        tests = association.add_false_positive_rates(tests).round(dict.fromkeys(RATE_COLUMNS, 2))
        tests["column"] = flag_indices[tests["column"]]
        tests["favours"] = [predictions.task.classes[class_index] for class_index in tests["k"]]
        findings = findings_by_run[run]
        findings = findings.assign(listed=findings["parent"] == findings.index)
        tests = tests.merge(tracked_findings)
        tests = tests.merge(findings[[*key_columns, "q", "listed"]], how="left")
        tests = tests.assign(
            run=[run] * len(tests),
            name=[flags.parse_flag(candidates.specs[column]).name for column in tests["column"]],
            found=tests["q"].notna(),
            listed=tests["listed"].eq(True),
        )
        tables.append(tests[CROSS_RUN_COLUMNS])
    return pd.concat(tables, ignore_index=True)
