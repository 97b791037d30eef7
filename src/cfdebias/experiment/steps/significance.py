"""The step `significance`: tests over seeds of each method's gain."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from cfdebias.core.tasks import METRIC_NAMES
from cfdebias.experiment.provenance import Provenance
from cfdebias.experiment.records import StampFile
from cfdebias.experiment.report.results import (
    get_reported_sharpness_rule,
    read_provenance,
    read_scores,
    write_scores,
)
from cfdebias.stats.aso import compute_eps_min, compute_mean_difference

INFERENCE_COLUMNS = ["task", "model", "method", "query", "features", "sharpness", "split", "metric"]
SIGNIFICANCE_COLUMNS = ["against", "seeds", "gain", "low", "high", "eps_min"]


def significance(
    scores_path: Path, provenance_path: Path, output: Path, stamp_path: Path | None = None
) -> None:
    """Test each query against uncorrected inference, and each system against the baseline.

    Args:
        scores_path: `scores.csv`.
        provenance_path: `provenance.json`.
        output: The CSV file to write, with each mean gain, its confidence interval and the ASO
            statistic `eps_min`.
        stamp_path: The stamp file to write, if any.
    """
    rows = _iter_significance_rows(read_scores(scores_path), read_provenance(provenance_path))
    write_scores(
        output, pd.DataFrame(rows, columns=INFERENCE_COLUMNS + SIGNIFICANCE_COLUMNS).round(4)
    )
    if stamp_path:
        StampFile.write_stamp(stamp_path, [output])


def _iter_significance_rows(scores: pd.DataFrame, provenance: Provenance) -> Iterator[list[Any]]:
    """Yield the values of `INFERENCE_COLUMNS` and `SIGNIFICANCE_COLUMNS` for each test."""
    validation_splits = {task["name"]: task["validation"] for task in provenance.tasks}
    scores = scores[
        scores["metric"].isin(METRIC_NAMES)
        & (scores["split"] != scores["task"].map(validation_splits))
        & ~scores["query"].str.startswith("control_")
    ]
    seed_scores = scores.sort_values("seed").groupby(INFERENCE_COLUMNS)["value"].agg(list)
    plain_scores = {
        (task, model, method, split): values
        for (task, model, method, query, _, _, split, _), values in seed_scores.items()
        if query == "plain"
    }
    for key, values in seed_scores.items():
        task, model, method, query, _, sharpness, split, _ = key
        if query == "plain":
            reference = "baseline"
            reference_values = plain_scores.get(
                (task, provenance.settings.encoder, "baseline", split)
            )
        else:
            reference = "plain"
            reference_values = plain_scores.get((task, model, method, split))
        if (
            reference_values
            and sharpness == get_reported_sharpness_rule(query, provenance.settings)
            and method != reference
        ):
            gain = compute_mean_difference(values, reference_values, paired=reference == "plain")
            yield [*key, reference, len(values), *gain, compute_eps_min(values, reference_values)]
