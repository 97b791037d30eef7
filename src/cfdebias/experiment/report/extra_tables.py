"""Tables that are not in the paper: worst groups, costs, significance, effects and bias models."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from math import isnan

from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.cues.groups import get_required_columns
from cfdebias.experiment.config_entries import SystemConfig, get_task_setting
from cfdebias.experiment.report.audit_tables import build_artifacts_table, build_shortcuts_table
from cfdebias.experiment.report.captions import (
    build_ungrouped_columns,
    describe_data,
    describe_setup,
)
from cfdebias.experiment.report.contrasts import compute_gain
from cfdebias.experiment.report.manifest import TABLE_TITLES
from cfdebias.experiment.report.paper_tables import ATIE_NOTE, MEAN_STD_NOTE
from cfdebias.experiment.report.results import ExperimentResults, ScoredSystem
from cfdebias.models.methods import METHODS, REPAIR, TABLE_5_ONLY, WORST_GROUP, TrainingMethod
from cfdebias.render.tables import SIGNED_FORMAT, NumericCell, ReportTable, TableCell, TableRow

GROUPS_CAPTION = (
    "A method is set against the baseline, and a query against the same model's plain inference. "
    "Needs and minutes are a method's own: they leave out the trained baseline that it may start "
    "from. Minutes also leave out scoring the test sets."
)
GROUPS_COLUMNS = build_ungrouped_columns(
    "Method",
    "Score",
    "Change [95%]",
    "Worst group",
    "Gain [95%]",
    "Mostly (rows)",
    "Needs labels",
    "Needs groups",
    "Retraining",
    "CPU minutes",
    "Clock minutes",
)
GUARDED_NOTE = (
    "The guarded rule, the library's default, changes only rows on which a shortcut's flag fires. "
)


def _resolve_method(
    results: ExperimentResults, system: ScoredSystem
) -> tuple[TrainingMethod, SystemConfig]:
    """Return the training method and config of `system`, which may use a custom loss."""
    config = results.settings.systems.get(system.method, SystemConfig(method=system.method))
    if loss := results.settings.losses.get(config.method):
        method = TrainingMethod(
            config.method,
            uses_bias=loss.uses_bias,
            uses_teacher=loss.uses_teacher,
            uses_groups=loss.uses_groups,
        )
        return method, config
    return METHODS[config.method], config


def _get_grouped_splits(results: ExperimentResults, system: ScoredSystem) -> list[str]:
    """Return the splits whose group annotations are needed to train `system`."""
    method, config = _resolve_method(results, system)
    return method.list_grouped_splits(config.best_epoch_by)


def _build_requirement_cells(
    results: ExperimentResults, system: ScoredSystem, task: str, query: str
) -> list[TableCell]:
    """Build the last five `GROUPS_COLUMNS`: the labels, groups, training and time required."""
    if query == "guarded":
        cue_specs = get_task_setting(task, results.settings.shortcuts, {"default": None}) or []
        may_select_group = cue_specs == ["auto"] and get_required_columns(
            results.tasks[task].groups
        )
        uses_groups = may_select_group or any(
            spec.lower().startswith("group:") for spec in cue_specs
        )
        return ["validation", "validation, inference" if uses_groups else "no", "no", None, None]
    if query != "plain" or not system.is_trained:
        return [None] * 5
    method, config = _resolve_method(results, system)
    grouped_splits = _get_grouped_splits(results, system)
    is_inference_only = config.method == "baseline" and config.ignore
    labeled_splits = dict.fromkeys(
        grouped_splits
        if method.adjustment_path or is_inference_only
        else ["train", *grouped_splits]
    )
    annotation_cells = [", ".join(splits) or "no" for splits in (labeled_splits, grouped_splits)]
    if is_inference_only:
        return [*annotation_cells, "no, but runs on edited rows", None, None]
    retraining = "all, after a first model" if method.uses_teacher else "all"
    if method.adjustment_path:
        retraining = "top layers" if method is METHODS[REPAIR] else "last layer"
    runs = [
        results.provenance.runs[directory]
        for run_name, directory in results.provenance.run_folders.items()
        if run_name.startswith(f"{task}/{system.method}/seed")
    ]
    minute_cells = (
        NumericCell.from_values([run[key] / 60 for run in runs if key in run], format_spec=".1f")
        for key in ("cpu_seconds", "seconds")
    )
    return [*annotation_cells, retraining, *minute_cells]


def _build_worst_group_row(
    results: ExperimentResults, system: ScoredSystem, task: str, split: str, query: str
) -> TableRow | None:
    """Build the row of `system` under `query`, or return None if it has no worst-group score."""
    accuracies, group_names, group_sizes = (
        results.get_values(
            system, task, split, query, metric=WORST_GROUP, group=WORST_GROUP, column=column
        )
        for column in ("value", "group", "rows")
    )
    if not len(accuracies):
        return None
    overall_gain = None
    worst_group_gain = None
    # An existing model is not a training method, so it is not compared with the baseline.
    if query != "plain" or system.is_trained:
        overall_gain = compute_gain(results, system, task, split, query)
        worst_group_gain = compute_gain(results, system, task, split, query, WORST_GROUP)
    group_counts = Counter(zip(group_names, group_sizes, strict=True))
    group_name, group_size = group_counts.most_common(1)[0][0]
    return [
        results.format_row_title(system, query, short=True),
        NumericCell.from_values(results.get_values(system, task, split, query)),
        overall_gain.table_cell if overall_gain else None,
        NumericCell.from_values(accuracies),
        worst_group_gain.table_cell if worst_group_gain else None,
        f"{group_name} ({group_size:,.0f})",
        *_build_requirement_cells(results, system, task, query),
    ]


def build_groups_table(results: ExperimentResults) -> ReportTable | None:
    """Tabulate each method's worst-group accuracy, requirements and training time.

    Return None if `results` has no worst-group scores.
    """
    if not (results.scores["metric"] == WORST_GROUP).any():
        return None
    rows: list[TableRow] = []
    for task, split in results.list_test_splits():
        systems = results.get_task_systems(task)
        baseline_systems = [
            system for system in systems if system.method == "baseline" or not system.is_trained
        ]
        entries = [
            *product(systems, ["plain"]),
            *product(baseline_systems or systems, ["guarded", *results.settings.queries]),
        ]
        split_rows = [
            row
            for system, query in entries
            if (row := _build_worst_group_row(results, system, task, split, query))
        ]
        if split_rows:
            rows += [
                f"{results.format_task_title(task)}: {results.format_split_title(task, split)}",
                *split_rows,
            ]
    return ReportTable(
        TABLE_TITLES["groups"],
        GROUPS_CAPTION,
        GROUPS_COLUMNS,
        rows,
        describe_setup(results),
        notes=[MEAN_STD_NOTE],
    )


def should_summarize_groups(results: ExperimentResults) -> bool:
    """Return whether `results` has a custom task with groups, or a method that needs groups."""
    return any(
        task.groups and name not in BUILT_IN_TASKS for name, task in results.tasks.items()
    ) or any(
        _get_grouped_splits(results, system) for system in results.systems if system.is_trained
    )


def _format_design_note(results: ExperimentResults) -> str:
    guarded_clause = " and the guarded rule's flags" if "guarded" in results.queries else ""
    return (
        f"The extended features{guarded_clause} were designed knowing the paper's challenge sets."
    )


def select_displayed_systems(results: ExperimentResults, task: str) -> list[ScoredSystem]:
    """Return the systems of `task` in `results` except `TABLE_5_ONLY`, unless none would remain."""
    systems = results.get_task_systems(task)
    return [system for system in systems if system.method not in TABLE_5_ONLY] or systems


def _build_challenge_rows(
    results: ExperimentResults,
    build_system_rows: Callable[[ScoredSystem, str, str], Iterable[TableRow]],
) -> list[TableRow]:
    """Build a section per challenge set, calling `build_system_rows(system, task, split)`."""
    rows: list[TableRow] = []
    for task, split in results.list_challenge_splits():
        rows.append(results.format_challenge_title(task, split))
        for system in select_displayed_systems(results, task):
            rows += build_system_rows(system, task, split)
    return rows


def _build_gain_and_cost_row(
    results: ExperimentResults,
    system: ScoredSystem,
    task: str,
    split: str,
    query: str,
    features: str,
) -> list[TableCell]:
    def build_gain_cell(cell_split: str, cell_query: str, metric: str | None = None) -> TableCell:
        gains = results.compute_gains(
            system, task, cell_split, cell_query, features=features, metric=metric
        )
        return NumericCell.from_values(gains, format_spec=SIGNED_FORMAT)

    test_split = results.tasks[task].test
    c_values, scores = (
        results.get_values(system, task, split, query, features=features, column=column)
        for column in ("c", "value")
    )
    title = results.format_row_title(system, query)
    if features != results.get_inference_setting(system, task, query)[0]:
        title += f" ({features})"
    return [
        title,
        None if isnan(c_values.sum()) else NumericCell.from_values(c_values),
        NumericCell.from_values(scores),
        build_gain_cell(split, query),
        build_gain_cell(split, query, metric="bias_class_accuracy"),
        build_gain_cell(test_split, query),
        build_gain_cell(split, f"control_{query}"),
        build_gain_cell(test_split, f"control_{query}"),
    ]


def build_gain_and_cost_table(results: ExperimentResults) -> ReportTable:
    """Tabulate each query's challenge gain in `results`, its in-distribution cost and control."""

    def iter_system_rows(system: ScoredSystem, task: str, split: str) -> Iterator[TableRow]:
        for query in results.queries:
            feature_sets = (
                results.get_inference_setting(system, task, query)[0],
                results.get_feature_set(task, system),
            )
            for features in dict.fromkeys(feature_sets):
                if len(results.get_values(system, task, split, query, features=features)):
                    yield _build_gain_and_cost_row(results, system, task, split, query, features)

    columns = [
        *build_ungrouped_columns("Method", "c", "Challenge score"),
        *product(["Change on"], ["challenge", "its bias class", "in-distribution"]),
        *product(["Control's change on"], ["challenge", "in-distribution"]),
    ]
    guarded_note = GUARDED_NOTE if "guarded" in results.queries else ""
    caption = (
        "Changes are in points against plain inference; the bias class's is in accuracy on the "
        "challenge pairs of that class. log-TE uses the extended bias model and a budget of "
        f"{results.settings.budget:g} points. {guarded_note}The control is the largest constant "
        "penalty on the bias class that costs no more on the in-distribution set."
    )
    return ReportTable(
        TABLE_TITLES["beyond"],
        caption,
        columns,
        _build_challenge_rows(results, iter_system_rows),
        describe_setup(results),
        notes=[_format_design_note(results), MEAN_STD_NOTE],
    )


def _build_significance_cells(
    results: ExperimentResults, system: ScoredSystem, task: str, split: str, query: str
) -> list[TableCell]:
    """Build the cells for the gain of `query`, its confidence interval and its ASO `eps_min`."""
    if not (gain := compute_gain(results, system, task, split, query)):
        return [None, "n/a", "n/a"]
    significance = results.get_significance_row(system, task, split, query)
    is_untested = not significance or isnan(significance.eps_min) or gain.inconclusive_reason
    return [
        NumericCell(gain.interval.estimate, format_spec=SIGNED_FORMAT),
        f"[{', '.join(gain.table_cell.format_interval_bounds())}]",
        "n/a" if is_untested else NumericCell(significance.eps_min),
    ]


def build_significance_table(results: ExperimentResults) -> ReportTable:
    """Tabulate each query's challenge gain in `results`, with its interval and its ASO test."""

    def iter_system_rows(system: ScoredSystem, task: str, split: str) -> Iterator[TableRow]:
        row: list[TableCell] = [system.title]
        for query in results.queries:
            row += _build_significance_cells(results, system, task, split, query)
        yield row

    query_titles = map(results.get_query_title, results.queries)
    caption = (
        "The gain over plain inference with its interval over seeds and examples, and deepsig's "
        "ASO over seeds, which ignores that both scores come from the same models. ASO is n/a "
        "below three seeds, and for a model at chance."
    )
    return ReportTable(
        TABLE_TITLES["significance"],
        caption,
        [("", "Method"), *product(query_titles, ["gain", "95% interval", "eps_min"])],
        _build_challenge_rows(results, iter_system_rows),
        describe_setup(results),
    )


def build_effects_table(results: ExperimentResults) -> ReportTable:
    """Tabulate the causal effects TE, PDE and TIE in `results`, and the ATIE of each query."""

    def iter_system_rows(system: ScoredSystem, task: str, split: str) -> Iterator[TableRow]:
        row: list[TableCell] = [system.title]
        for query, metric in (
            *product(["tie"], ["effect_te", "effect_pde", "effect_tie"]),
            *product(results.table_queries, ["atie"]),
        ):
            percentages = results.get_values(system, task, split, query, metric=metric)
            row.append(NumericCell.from_values(percentages / 100, format_spec=".4f"))
        yield row

    columns = build_ungrouped_columns("Method", "TE", "PDE", "TIE")
    columns += [("ATIE", results.get_query_title(query)) for query in results.table_queries]
    caption = (
        "The artifact's mean effects on the bias class (Eqs. 5–10), at TIE's fitted c, and ATIE "
        "under each way of inference."
    )
    return ReportTable(
        TABLE_TITLES["effects"],
        caption,
        columns,
        _build_challenge_rows(results, iter_system_rows),
        describe_setup(results),
        notes=[ATIE_NOTE, MEAN_STD_NOTE],
    )


def build_bias_models_table(results: ExperimentResults) -> ReportTable:
    """Tabulate the scores and strongest features of each bias model in `results`."""
    rows: list[TableRow] = []
    for task, bias_models in results.provenance.bias_models.items():
        for features, metadata in bias_models.items():
            split_scores = ", ".join(
                f"{results.format_split_title(task, split)} {score:.1f}"
                for split, score in metadata["scores"].items()
            )
            strongest_features = "; ".join(
                map("{feature} → {favours}".format_map, metadata.get("strongest", [])[:3])
            )
            rows.append(
                [
                    results.format_task_title(task),
                    features,
                    NumericCell(metadata["train_accuracy"])
                    if "train_accuracy" in metadata
                    else None,
                    split_scores,
                    strongest_features or None,
                ]
            )
    columns = build_ungrouped_columns(
        "Task", "Bias model", "Training accuracy", "The task's metric on", "Strongest features"
    )
    caption = (
        "Each bias model on its own. A feature's strength is how far one standard deviation of it "
        "moves the log-odds."
    )
    return ReportTable(
        TABLE_TITLES["bias_models"], caption, columns, rows, describe_data(results, results.tasks)
    )


EXTRA_TABLE_BUILDERS: dict[str, Callable[[ExperimentResults], ReportTable | None]] = {
    "beyond": build_gain_and_cost_table,
    "significance": build_significance_table,
    "effects": build_effects_table,
    "bias_models": build_bias_models_table,
    "shortcuts": build_shortcuts_table,
    "groups": build_groups_table,
    "artifacts": build_artifacts_table,
}
