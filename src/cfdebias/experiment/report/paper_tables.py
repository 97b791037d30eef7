"""Tables 1–7, in the layouts of the paper."""

from collections.abc import Callable
from itertools import product

from cfdebias.experiment.report.captions import build_ungrouped_columns, describe_setup
from cfdebias.experiment.report.contrasts import compute_gain
from cfdebias.experiment.report.manifest import TABLE_TITLES
from cfdebias.experiment.report.published import get_published_table
from cfdebias.experiment.report.results import (
    PAPER_QUERIES,
    ExperimentResults,
    ScoredSystem,
    TaskSplit,
)
from cfdebias.models.methods import METHODS, PAPER_METHODS, TABLE_5_ONLY
from cfdebias.render.tables import NumericCell, ReportTable, TableCell, TableRow

MEAN_STD_NOTE = "Mean ± standard deviation over seeds."
EPS_MIN_THRESHOLD = 0.2  # the threshold that deepsig recommends for the ASO test
SIGNIFICANCE_NOTE = (
    f"* marks a gain over plain inference by ASO (eps_min < {EPS_MIN_THRESHOLD} at 95%; n/a below "
    "three seeds, and for a model at chance)."
)
ATIE_NOTE = "ATIE flatters models that are merely less confident."
HEURISTIC_ORDER = ("lexical_overlap", "subsequence", "constituent")
METRIC_ABBREVIATIONS = {"accuracy": "acc", "macro_f1": "macro-F1"}
LABEL_ABBREVIATIONS = {"entailment": "E", "non-entailment": "N"}


def _format_table_title(number: int) -> str:
    return f"Table {number}: {TABLE_TITLES[f'table{number}']}"


def _build_score_columns(
    results: ExperimentResults, test_splits: list[TaskSplit]
) -> list[tuple[str, str]]:
    """Build a column for each of `test_splits`, grouped under its task and metric."""
    return [
        (
            f"{results.format_task_title(task)} "
            f"({METRIC_ABBREVIATIONS[results.tasks[task].metric]})",
            results.format_split_title(task, split),
        )
        for task, split in test_splits
    ]


def _build_score_cell(
    results: ExperimentResults, system: ScoredSystem, task: str, split: str, query: str
) -> TableCell:
    """Build the cell of `system` under `query`, marked if its gain is significant."""
    significance = results.get_significance_row(system, task, split, query)
    marker = ""
    if (
        significance
        and significance.eps_min < EPS_MIN_THRESHOLD
        and (gain := compute_gain(results, system, task, split, query))
        and not gain.inconclusive_reason
    ):
        if query != "plain":
            marker = "*"
        elif system.method not in PAPER_METHODS:
            marker = "†"
    return NumericCell.from_values(results.get_values(system, task, split, query), marker)


def _build_system_rows(
    results: ExperimentResults, systems: list[ScoredSystem], test_splits: list[TaskSplit]
) -> list[TableRow]:
    """Build a horizontal rule and a row per query for each of `systems`."""
    rows: list[TableRow] = []
    for system in systems:
        rows.append("")
        for query in results.table_queries:
            cells = [
                _build_score_cell(results, system, task, split, query)
                for task, split in test_splits
            ]
            rows.append([results.format_row_title(system, query), *cells])
    return rows


def _select_main_systems(results: ExperimentResults) -> list[ScoredSystem]:
    """Return the systems of Table 1, or all if there are none, as with only Hub models."""
    return [
        system for system in results.systems if system.method not in (*TABLE_5_ONLY, "existing")
    ] or results.systems


def _build_cited_rows(test_splits: list[TaskSplit]) -> list[TableRow]:
    """Build the rows for prior work that the paper's Table 1 cites on any of `test_splits`."""
    rows: list[TableRow] = []
    for system_name, records in get_published_table(1).groupby("system", sort=False):
        cells = {
            (record.task, record.split): NumericCell(record.value)
            for record in records.itertuples()
        }
        if system_name not in METHODS and cells.keys() & test_splits:
            rows.append([system_name, *map(cells.get, test_splits)])
    return rows


def build_table1(results: ExperimentResults) -> ReportTable:
    """Build Table 1 from `results`: each system's scores on all test sets, under each query."""
    systems = _select_main_systems(results)
    test_splits = results.list_test_splits()
    rows = _build_system_rows(results, systems, test_splits)
    notes = [MEAN_STD_NOTE, SIGNIFICANCE_NOTE]
    if results.get_systems_by_method("baseline") and any(
        system.method not in PAPER_METHODS for system in systems
    ):
        notes.append("† marks a system from outside the paper that beats the baseline by ASO.")
    uses_generated_data = any(results.is_generated(*test_split) for test_split in test_splits)
    if not uses_generated_data and (cited_rows := _build_cited_rows(test_splits)):
        rows += [
            "Published for BERT-base on the full data, as the paper cites them; not run here",
            *cited_rows,
        ]
    columns = [("", "Method"), *_build_score_columns(results, test_splits)]
    return ReportTable(
        _format_table_title(1), "", columns, rows, describe_setup(results, systems), notes
    )


def select_analyzed_entries(
    results: ExperimentResults, task: str
) -> list[tuple[ScoredSystem, str]]:
    """Select the entries of Tables 2 and 7.

    The paper analyzes six: its four training methods, and PoE under each query. Imported models get
    every query, and so do existing models if nothing was trained.

    Args:
        results: The experiment's scores.
        task: Task name.

    Returns:
        Pairs of a system and a query, in table order.
    """
    systems = results.get_task_systems(task)
    trained_systems = [
        system for system in systems if system.is_trained and system.method not in TABLE_5_ONLY
    ]
    poe_systems = [system for system in trained_systems if system.method == "poe"]
    other_systems = [
        system for system in systems if system.method == "imported" or not trained_systems
    ]
    return [
        *product(trained_systems, ["plain"]),
        *product(poe_systems or trained_systems[:1], results.table_queries[1:]),
        *product(other_systems, results.table_queries),
    ]


def _build_atie_accuracy_cells(
    results: ExperimentResults, system: ScoredSystem, task: str, split: str, query: str, group: str
) -> list[TableCell]:
    atie, accuracy = (
        results.get_values(system, task, split, query, metric=metric, group=group)
        for metric in ("group_atie", "group_accuracy")
    )
    return [
        NumericCell.from_values(atie / 100, format_spec=".4f"),
        NumericCell.from_values(accuracy),
    ]


def _build_analysis_table(
    results: ExperimentResults,
    number: int,
    task: str,
    split: str,
    *,
    legend: str,
    columns: list[tuple[str, str]],
    rows: list[TableRow],
) -> ReportTable:
    """Assemble Table 2 or 7, by `number`. `legend` explains its abbreviations in the caption."""
    systems = list(dict.fromkeys(system for system, _ in select_analyzed_entries(results, task)))
    return ReportTable(
        _format_table_title(number),
        f"On {results.format_split_title(task, split)}. {legend}".strip(),
        columns,
        rows,
        describe_setup(results, systems, [task]),
        notes=[ATIE_NOTE, MEAN_STD_NOTE],
    )


def build_table2(results: ExperimentResults) -> ReportTable | None:
    """Build Table 2 from `results`: ATIE and accuracy by heuristic. Return None without any."""
    if not (grouping := results.find_groups("heuristic")):
        return None
    task, split, group_names = grouping
    heuristics = [name for name in HEURISTIC_ORDER if name in group_names]
    heuristics += [name for name in group_names if name not in HEURISTIC_ORDER]
    label_grouping = results.find_groups("heuristic+label")
    labels = (
        sorted({name.rpartition("+")[2] for name in label_grouping[2]}) if label_grouping else []
    )
    rows: list[TableRow] = []
    for system, query in select_analyzed_entries(results, task):
        rows.append("")
        for label in [*labels, "overall"]:
            row: list[TableCell] = [
                results.format_row_title(system, query),
                LABEL_ABBREVIATIONS.get(label, label),
            ]
            for heuristic in heuristics:
                group = (
                    f"heuristic+label={heuristic}+{label}"
                    if label in labels
                    else f"heuristic={heuristic}"
                )
                row += _build_atie_accuracy_cells(results, system, task, split, query, group)
            rows.append(row)
    columns = build_ungrouped_columns("Method", "Class") + [
        (heuristic.replace("_", " ").capitalize(), metric)
        for heuristic in heuristics
        for metric in ("ATIE", "acc")
    ]
    legend = "E is entailment and N non-entailment."
    return _build_analysis_table(results, 2, task, split, legend=legend, columns=columns, rows=rows)


def build_table3(results: ExperimentResults) -> ReportTable | None:
    """Build Table 3 from `results`: the existing and imported models. Return None without any."""
    systems_by_task = {
        task: [system for system in results.get_task_systems(task) if not system.is_trained]
        for task in results.tasks
    }
    is_nli = bool(systems_by_task.get("mnli"))
    tasks = ["mnli"] if is_nli else [task for task in systems_by_task if systems_by_task[task]]
    systems = list(dict.fromkeys(system for task in tasks for system in systems_by_task[task]))
    if not systems:
        return None
    test_splits = results.list_test_splits(tasks)
    score_columns = [
        ("" if is_nli else task_title, split_title)
        for task_title, split_title in _build_score_columns(results, test_splits)
    ]
    title = _format_table_title(3)
    return ReportTable(
        title if is_nli else title.replace(" NLI", ""),
        f"{'Accuracy' if is_nli else 'Scores'} over the rows that have a label.",
        [("", "Model"), *score_columns],
        _build_system_rows(results, systems, test_splits),
        describe_setup(results, systems, tasks),
        notes=[MEAN_STD_NOTE, SIGNIFICANCE_NOTE],
    )


def build_table4(results: ExperimentResults) -> ReportTable:
    """Build Table 4 from `results`: the row count of each split, beside the published count."""
    published_counts = {
        (record.task, record.split): record.value for record in get_published_table(4).itertuples()
    }
    rows: list[TableRow] = []
    for task_name, task in results.tasks.items():
        rows.append(results.format_task_title(task_name))
        roles = {"train": "training", task.validation: "validation", task.test: "in-distribution"}
        for split, record in results.provenance.data[task_name].items():
            count_cells = [
                None if count is None else NumericCell(count, format_spec=",.0f")
                for count in (
                    record.rows,
                    record.unlabelled,
                    published_counts.get((task_name, split)),
                )
            ]
            title = results.format_split_title(task_name, split)
            rows.append([title, roles.get(split, "challenge"), *count_cells, record.source])
    columns = build_ungrouped_columns(
        "Split", "Role", "Rows", "Dropped: no label", "Published", "Source"
    )
    caption = (
        "The published MNLI counts include rows without a gold label, and the published FEVER "
        "training count includes the validation rows."
    )
    return ReportTable(_format_table_title(4), caption, columns, rows, describe_setup(results))


def build_table5(results: ExperimentResults) -> ReportTable | None:
    """Build Table 5 from `results`: the reweighting methods on MNLI. Return None without any."""
    systems = [
        system
        for method in (*TABLE_5_ONLY, "reweighting")
        for system in results.get_task_systems("mnli")
        if results.get_method_name(system) == method
    ]
    if not systems:
        return None
    test_splits = results.list_test_splits(["mnli"])
    rows: list[TableRow] = [
        [
            "Reweighting (IPW)" if system.method == "reweighting" else system.title,
            *(
                NumericCell.from_values(results.get_values(system, *test_split))
                for test_split in test_splits
            ),
        ]
        for system in systems
    ]
    split_titles = [results.format_split_title(*test_split) for test_split in test_splits]
    return ReportTable(
        _format_table_title(5),
        "Accuracy under plain inference.",
        build_ungrouped_columns("Method", *split_titles),
        rows,
        describe_setup(results, systems, ["mnli"]),
        notes=[MEAN_STD_NOTE],
    )


def get_sharpness_control_rule(results: ExperimentResults) -> str:
    """Return the sharpness rule of `results` that Table 6 compares with the rule `off`."""
    rule = results.settings.sharpness
    return "as_released" if rule == "off" else rule


def build_table6(results: ExperimentResults) -> ReportTable:
    """Build Table 6 from `results`: the scores with and without sharpness control."""
    systems = _select_main_systems(results)
    if not any(system.is_trained for system in systems):
        systems = results.systems
    test_splits = results.list_test_splits()
    control_rule = get_sharpness_control_rule(results)

    def build_cell(system: ScoredSystem, query: str, rule: str, test_split: TaskSplit) -> TableCell:
        values = results.get_values(system, *test_split, query, sharpness=rule)
        if rule == control_rule or not len(values):
            return NumericCell.from_values(values)
        controlled_values = results.get_values(system, *test_split, query, sharpness=control_rule)
        change = round(values.mean(), 2) - round(controlled_values.mean(), 2)
        return NumericCell.from_values(values, " ↑" if change > 0 else " ↓" if change < 0 else " ~")

    rows: list[TableRow] = []
    for query in PAPER_QUERIES:
        for rule, preposition in ((control_rule, "with"), ("off", "without")):
            rows.append(f"{results.get_query_title(query)} {preposition} sharpness control")
            for system in systems:
                cells = [build_cell(system, query, rule, test_split) for test_split in test_splits]
                rows.append([results.format_row_title(system, query), *cells])
    caption = (
        f"With control, c is by {control_rule}; without, c is 1/K for TIE and 1 for TE. Arrows "
        "show the change when control is removed."
    )
    return ReportTable(
        _format_table_title(6),
        caption,
        [("", "Method"), *_build_score_columns(results, test_splits)],
        rows,
        describe_setup(results, systems),
        notes=[MEAN_STD_NOTE],
    )


def build_table7(results: ExperimentResults) -> ReportTable | None:
    """Build Table 7 from `results`: ATIE and accuracy by subcase. Return None without any."""
    if not (grouping := results.find_groups("subcase")):
        return None
    task, split, subcases = grouping
    entries = select_analyzed_entries(results, task)
    rows: list[TableRow] = []
    for subcase in subcases:
        row: list[TableCell] = [subcase]
        for system, query in entries:
            row += _build_atie_accuracy_cells(
                results, system, task, split, query, f"subcase={subcase}"
            )
        rows.append(row)
    columns = [("", "Subcase")] + [
        (results.format_row_title(*entry), metric)
        for entry in entries
        for metric in ("ATIE", "acc")
    ]
    legend = (
        "A name's first letter is its heuristic, and its second e (entailed) or n (not)."
        if task == "mnli"
        else ""
    )
    return _build_analysis_table(results, 7, task, split, legend=legend, columns=columns, rows=rows)


PAPER_TABLE_BUILDERS: dict[str, Callable[[ExperimentResults], ReportTable | None]] = {
    "table1": build_table1,
    "table2": build_table2,
    "table3": build_table3,
    "table4": build_table4,
    "table5": build_table5,
    "table6": build_table6,
    "table7": build_table7,
}
