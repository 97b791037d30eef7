"""The published numbers of Udomcharoenchaikit et al. (EMNLP 2022), and comparisons with them.

`published.csv` has a record for each cell of Tables 1–7, as printed. An experiment with the paper's
setup is compared with them score by score. For any other setup, only gains are compared.
"""

from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from cfdebias.experiment.config_entries import get_task_setting, to_task_mapping
from cfdebias.experiment.report.captions import build_ungrouped_columns
from cfdebias.experiment.report.results import (
    PAPER_QUERIES,
    ExperimentResults,
    ScoreArray,
    ScoredSystem,
)
from cfdebias.render.tables import SIGNED_FORMAT, NumericCell, ReportTable, TableCell, TableRow

# Table 3 divides by all 10,000 rows of dev_mismatched. This package divides by the 9,832 labeled.
TABLE_3_LABELED_FRACTION = 0.9832
PAPER_ENCODER = "bert-base-uncased"
PAPER_HYPERPARAMETERS = {"epochs": 3, "batch_size": 32, "weight_decay": 0.1, "warmup": 0.06}
PAPER_LEARNING_RATES = {"mnli": 5e-5, "fever": 2e-5, "qqp": 2e-5}


@cache
def _read_published_csv() -> pd.DataFrame:
    return pd.read_csv(Path(__file__).with_name("published.csv"), keep_default_na=False)


def get_published_table(number: int) -> pd.DataFrame:
    """Return a record for each cell of the paper's table `number`.

    ATIE is a fraction, as printed, whereas `scores.csv` stores it in percent.
    """
    records = _read_published_csv()
    return records[records["table"] == number]


def list_setup_differences(
    results: ExperimentResults, system: ScoredSystem, task: str
) -> list[str]:
    """List the reasons why a system's scores are not comparable with the published ones.

    Args:
        results: The experiment's scores and settings.
        system: The scored system.
        task: Task name.

    Returns:
        A clause for each difference from the paper's setup. Empty if the scores are comparable.
    """
    settings = results.settings
    differences = []
    # For an existing model, the training split affects only the bias model, so it is not checked.
    split_records = [
        record
        for split, record in results.provenance.data[task].items()
        if (system.is_trained or split != "train")
        and not results.is_extra_challenge_set(task, split)
    ]
    if any(record.source == "generated" for record in split_records):
        differences.append("the data is generated")
    elif results.is_sampled(task, results.tasks[task].test) or any(
        not record.complete or record.rows == get_task_setting(task, settings.train_rows)
        for record in split_records
    ):
        differences.append("the data is a subset of the paper's, or a stand-in")
    if results.get_feature_set(task) != "as_released":
        differences.append("the bias model is not as_released")
    if system.is_trained:
        if _get_base_name(system) != PAPER_ENCODER:
            differences.append("the encoder is not BERT-base")
        paper_config = PAPER_HYPERPARAMETERS | {"learning_rate": PAPER_LEARNING_RATES[task]}
        if any(
            get_task_setting(task, to_task_mapping(getattr(settings, name))) != value
            for name, value in paper_config.items()
        ):
            differences.append("the training recipe differs")
        if task == "fever" and settings.entities != "spacy":
            differences.append("entities come from a rule, not spaCy")
    elif not _is_in_table_3(system):
        differences.append(
            "the imported models were trained elsewhere"
            if system.method == "imported"
            else "the model is not one of the paper's"
        )
    return differences


def _get_base_name(system: ScoredSystem) -> str:
    """Return the model name of `system` without its Hub owner."""
    return system.model.split("/")[-1]


def _is_in_table_3(system: ScoredSystem) -> bool:
    return _get_base_name(system) in set(get_published_table(3)["system"])


def _find_matching_systems(results: ExperimentResults, record: Any) -> list[ScoredSystem]:
    """Find the systems to compare with `record`. Existing models not in Table 3 match baseline."""
    systems = results.get_task_systems(record.task)
    if record.table == 3:
        return [
            system
            for system in systems
            if not system.is_trained and _get_base_name(system) == record.system
        ]
    is_table_1_baseline = record.table == 1 and record.system == "baseline"
    return [
        system
        for system in systems
        if system.method == record.system
        or (is_table_1_baseline and not system.is_trained and not _is_in_table_3(system))
    ]


def _get_reproduced_values(
    results: ExperimentResults, system: ScoredSystem, record: Any
) -> ScoreArray:
    """Return each seed's value for the published `record`, on the scale that the paper uses."""
    values = results.get_values(
        system,
        record.task,
        record.split,
        record.query,
        sharpness=record.sharpness,
        metric=record.metric,
        group=record.group,
    )
    if record.table == 3 and record.split == "dev_mismatched":
        return values * TABLE_3_LABELED_FRACTION
    return values / 100 if record.metric == "group_atie" else values


def _format_cell_label(results: ExperimentResults, record: Any) -> str:
    parts = (
        results.format_task_title(record.task),
        results.format_split_title(record.task, record.split),
        record.group.partition("=")[2].replace("+", ", "),
        "ATIE" if record.metric == "group_atie" else "",
        "(no control)" if record.sharpness == "off" else "",
    )
    return " ".join(filter(None, parts))


def build_score_comparison_table(results: ExperimentResults) -> ReportTable | None:
    """Compare each published score with `results`. Return None if no setup is the paper's."""
    rows: list[TableRow] = []
    for number in (1, 2, 3, 5, 6, 7):
        section_rows: list[TableRow] = []
        for record in get_published_table(number).itertuples():
            for system in _find_matching_systems(results, record):
                format_spec = ".4f" if record.metric == "group_atie" else ".2f"
                reproduced = NumericCell.from_values(
                    _get_reproduced_values(results, system, record), format_spec=format_spec
                )
                if reproduced is None or list_setup_differences(results, system, record.task):
                    continue
                difference = reproduced.mean - record.value
                within_spread = "n/a"
                if reproduced.sd is not None:
                    within_spread = "yes" if abs(difference) <= 2 * reproduced.sd else "no"
                section_rows.append(
                    [
                        results.format_row_title(system, record.query),
                        _format_cell_label(results, record),
                        NumericCell(record.value, format_spec=format_spec),
                        reproduced,
                        NumericCell(difference, format_spec="+" + format_spec),
                        within_spread,
                    ]
                )
        if section_rows:
            rows += [f"Table {number}", *section_rows]
    columns = build_ungrouped_columns(
        "Method", "Cell", "Published", "Ours", "Difference", "Within the spread"
    )
    caption = (
        "Cells for which data and model are the paper's. The spread is two standard deviations of "
        f"our seeds. Our dev-mm for Table 3 is multiplied by {TABLE_3_LABELED_FRACTION}, as that "
        "table counts unlabelled rows as wrong."
    )
    return ReportTable("Against the published numbers", caption, columns, rows) if rows else None


def summarize_agreement(comparison_table: ReportTable | None) -> str:
    """State the largest difference from the published scores.

    Args:
        comparison_table: Result of `build_score_comparison_table`. Its ATIE rows are ignored,
            since they are not in percentage points.

    Returns:
        One sentence, or an empty string if no score was compared.
    """
    differences = [
        abs(difference.mean)
        for *_, difference, _ in (comparison_table.data_rows if comparison_table else ())
        if isinstance(difference, NumericCell) and difference.format_spec == SIGNED_FORMAT
    ]
    if not differences:
        return ""
    return (
        f"Where data and model are the paper's, {len(differences)} scores are within "
        f"{max(differences):.2f} points of the published ones."
    )


def build_gain_comparison_table(results: ExperimentResults) -> ReportTable | None:
    """Compare the published gains with `results`. Return None if no setup differs from theirs."""
    rows: list[TableRow] = []
    reasons: list[str] = []
    for number in (1, 3):
        records = get_published_table(number)
        published_scores = {
            (record.system, record.task, record.split, record.query): record.value
            for record in records.itertuples()
        }
        for record in records[records["query"] == "tie"].itertuples():
            task_split = (record.task, record.split)
            if task_split not in results.list_challenge_splits():
                continue
            plain_score = published_scores[record.system, *task_split, "plain"]
            for system in _find_matching_systems(results, record):
                differences = list_setup_differences(results, system, record.task)
                if not differences or not len(results.get_values(system, *task_split)):
                    continue
                reasons += differences
                row: list[TableCell] = [system.title, _format_cell_label(results, record)]
                for query in PAPER_QUERIES:
                    published_gain = (
                        published_scores[record.system, *task_split, query] - plain_score
                    )
                    gains = results.compute_gains(
                        system, *task_split, query, sharpness="as_released"
                    )
                    row += [
                        NumericCell(published_gain, format_spec=SIGNED_FORMAT),
                        NumericCell.from_values(gains, format_spec=SIGNED_FORMAT),
                        "yes" if round(gains.mean(), 2) * published_gain > 0 else "no",
                    ]
                rows.append(row)
    columns = build_ungrouped_columns("Method", "Challenge set")
    columns += product(["TIE", "TE"], ["published gain", "our gain", "same direction"])
    caption = (
        "Only gains and their directions are compared here, because "
        f"{'; '.join(dict.fromkeys(reasons))}. An existing model that the paper lacks is set "
        "beside its baseline."
    )
    return ReportTable("Against the published gains", caption, columns, rows) if rows else None
