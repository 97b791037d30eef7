"""The report's figures: scores, gains, ATIE by subcase, and the trade-off as `c` varies."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import ceil
from typing import Any

import numpy as np

from cfdebias.debias.plots import TradeoffCurve, TradeoffPoint, draw_tradeoff
from cfdebias.debias.queries.registry import QUERIES
from cfdebias.experiment.report.contrasts import compute_gain, get_chance_score
from cfdebias.experiment.report.extra_tables import select_displayed_systems
from cfdebias.experiment.report.results import ExperimentResults, ScoreArray, ScoredSystem
from cfdebias.render.plots import (
    COLUMN_WIDTH_INCHES,
    PAGE_WIDTH_INCHES,
    QUERY_COLORS,
    FigureOutput,
    add_shared_legend,
    add_subplot_grid,
    assign_query_styles,
    create_figure,
)

LINE_HEIGHT_INCHES = 0.115
METRIC_TITLES = {"accuracy": "accuracy", "macro_f1": "macro-F1"}
CONTROL_TICK_STYLE: Any = {
    "marker": "|",
    "ls": "",
    "ms": 7,
    "mew": 1.5,
    "color": QUERY_COLORS["control"],
}
# The label, marker and key of QUERY_COLORS, by the second letter of a HANS subcase's name.
SUBCASE_STYLES = {"e": ("entailed", "o", "te"), "n": ("not entailed", "^", "log_te")}
DEFAULT_SUBCASE_STYLE = ("subcase", "s", "plain")


def _list_challenge_panels(results: ExperimentResults) -> list[tuple[str, str, list[ScoredSystem]]]:
    """List the task, split and scored systems of each challenge set in `results`."""
    panels = []
    for task, split in results.list_challenge_splits():
        systems = [
            system
            for system in select_displayed_systems(results, task)
            if len(results.get_values(system, task, split))
        ]
        if systems:
            panels.append((task, split, systems))
    return panels


def _format_query_label(results: ExperimentResults, query: str) -> str:
    return "plain inference" if query == "plain" else results.get_query_title(query)


def _lay_out_rows(
    results: ExperimentResults, axes: Any, systems: Sequence[ScoredSystem], queries: Sequence[str]
) -> Iterator[tuple[float, ScoredSystem, str]]:
    """Draw a band of `axes` for each of `systems`, and yield the y of each of `queries` in it."""
    labels = [textwrap.fill(results.format_row_title(system, short=True), 14) for system in systems]
    axes.set_yticks(range(len(systems)), labels)
    axes.set_ylim(len(systems) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    for band_index in range(0, len(systems), 2):
        axes.axhspan(band_index - 0.5, band_index + 0.5, color="#F2F2F2", lw=0, zorder=0)
    for (band_index, system), (query_index, query) in product(
        enumerate(systems), enumerate(queries)
    ):
        yield band_index + 0.9 * ((query_index + 0.5) / len(queries) - 0.5), system, query


def _draw_mean_and_seeds(
    axes: Any, values: ScoreArray, y: float, label: str, style: dict[str, str]
) -> None:
    axes.plot(values.mean(), y, ls="", ms=5, mfc="white", mew=1.1, label=label, **style)
    if len(values) > 1:
        axes.plot(values, np.full(len(values), y), "o", ms=2.2, mew=0, color=style["color"])


def _equalize_x_ranges(panels: Sequence[Any]) -> None:
    """Widen the x range of each of `panels` to the widest, so that they have the same scale."""
    width = max(np.ptp(axes.get_xlim()) for axes in panels)
    for axes in panels:
        center = np.mean(axes.get_xlim())
        axes.set_xlim(center - width / 2, center + width / 2)
        axes.locator_params(axis="x", nbins=5)


def _draw_score_panel(results: ExperimentResults, axes: Any, task: str, split: str) -> None:
    systems = results.get_task_systems(task)
    styles = assign_query_styles(results.table_queries)
    for y, system, query in _lay_out_rows(results, axes, systems, results.table_queries):
        if len(values := results.get_values(system, task, split, query)):
            _draw_mean_and_seeds(
                axes, values, y, _format_query_label(results, query), styles[query]
            )
    chance_score = max(get_chance_score(results, system, task, split) for system in systems)
    if chance_score > axes.get_xlim()[0] - 2:
        axes.axvline(
            chance_score, color=QUERY_COLORS["control"], ls=":", lw=1, label="chance", zorder=1
        )
    task_spec = results.tasks[task]
    role = "in distribution" if split == task_spec.test else "challenge"
    axes.set_xlabel(
        f"{results.format_split_title(task, split)} {METRIC_TITLES[task_spec.metric]}\n"
        f"({results.format_task_title(task)} {role})"
    )


def plot_scores(results: ExperimentResults, output: FigureOutput) -> None:
    """Plot the scores in `results` to `output`.

    Each task has rows of up to three panels: its challenge sets, then its in-distribution set.
    """
    panel_rows = []
    heights = []
    for task_name, task in results.tasks.items():
        splits = [
            split
            for split in (*task.challenges, task.test)
            if results.get_split_systems(task_name, split)
        ]
        system_count = len(results.get_task_systems(task_name))
        height = 0.5 + LINE_HEIGHT_INCHES * system_count * (len(results.table_queries) + 0.3)
        for start in range(0, len(splits), 3):
            # The grid has six columns, which one, two or three panels divide evenly.
            panel_rows.append((task_name, splits[start : start + 3], 6 // min(len(splits), 3)))
            heights.append(height)
    with create_figure(output, PAGE_WIDTH_INCHES, 0.25 + sum(heights)) as figure:
        grid = figure.add_gridspec(
            len(heights), 6, height_ratios=[height - 0.5 for height in heights]
        )
        panels_by_task: dict[str, list[Any]] = {}
        for row, (task_name, splits, span) in enumerate(panel_rows):
            for column, split in enumerate(splits):
                axes = figure.add_subplot(grid[row, column * span : (column + 1) * span])
                _draw_score_panel(results, axes, task_name, split)
                axes.tick_params(labelleft=column == 0)
                panels_by_task.setdefault(task_name, []).append(axes)
        for panels in panels_by_task.values():
            _equalize_x_ranges(panels)
        add_shared_legend(figure, 5)


def plot_gains(results: ExperimentResults, output: FigureOutput) -> None:
    """Plot each query's challenge gain in `results`, with its interval and control, to `output`."""
    panels = _list_challenge_panels(results)
    styles = assign_query_styles(results.queries)
    line_count = (len(results.queries) + 0.3) * max(len(systems) for *_, systems in panels)
    is_wide = len(panels) > 1
    width = PAGE_WIDTH_INCHES if is_wide else COLUMN_WIDTH_INCHES
    height = 0.45 + (0.5 + LINE_HEIGHT_INCHES * line_count) * ceil(len(panels) / 2)
    with create_figure(output, width, height) as figure:
        for axes, (task, split, systems) in zip(
            add_subplot_grid(figure, len(panels)), panels, strict=True
        ):
            axes.axvline(0, color=QUERY_COLORS["plain"], lw=0.6, zorder=1)
            for y, system, query in _lay_out_rows(results, axes, systems, results.queries):
                if gain := compute_gain(results, system, task, split, query):
                    axes.plot(gain.interval[1:], [y, y], color=styles[query]["color"], lw=0.7)
                    seed_gains = results.compute_gains(system, task, split, query)
                    _draw_mean_and_seeds(
                        axes, seed_gains, y, results.get_query_title(query), styles[query]
                    )
                    control_gains = results.compute_gains(system, task, split, f"control_{query}")
                    axes.plot(control_gains.mean(), y, **CONTROL_TICK_STYLE, zorder=1.5)
            axes.set_xlabel(f"Gain on {results.format_split_title(task, split)} (points)")
        axes.plot([], [], **CONTROL_TICK_STYLE, label=results.get_query_title("control"))
        add_shared_legend(figure, 6 if is_wide else 3)


def plot_atie_by_subcase(results: ExperimentResults, output: FigureOutput) -> None:
    """Plot accuracy against ATIE by subcase, for the first system in `results`, to `output`."""
    task, split, subcases = results.find_groups("subcase") or ("", "", [])
    system = results.get_split_systems(task, split)[0]
    with create_figure(output, PAGE_WIDTH_INCHES, 2.4) as figure:
        panels = figure.subplots(1, 3, sharey=True)
        for axes, query in zip(panels, ("plain", "tie", "te"), strict=True):
            axes.axvline(0, color="#BBBBBB", lw=0.6)
            for subcase in subcases:
                label, marker, color_key = SUBCASE_STYLES.get(
                    subcase[1:2] if task == "mnli" else "", DEFAULT_SUBCASE_STYLE
                )
                color = QUERY_COLORS[color_key]
                atie_percent, y = (
                    results.get_values(
                        system, task, split, query, metric=metric, group=f"subcase={subcase}"
                    )
                    for metric in ("group_atie", "group_accuracy")
                )
                x = atie_percent / 100
                axes.plot([x.min(), x.max()], [y.mean()] * 2, color=color, lw=0.6, alpha=0.5)
                axes.plot([x.mean()] * 2, [y.min(), y.max()], color=color, lw=0.6, alpha=0.5)
                axes.plot(
                    x.mean(),
                    y.mean(),
                    marker,
                    label=label,
                    color=color,
                    ms=4,
                    mec="white",
                    mew=0.3,
                    zorder=3,
                )
            axes.locator_params(axis="x", nbins=4)
            axes.set(xlabel=f"ATIE under {_format_query_label(results, query)}", ylim=(-4, 104))
        panels[0].set_ylabel(
            f"{results.format_split_title(task, split)} accuracy\n"
            f"({results.format_row_title(system, short=True)})"
        )
        add_shared_legend(figure, 3)


def _draw_tradeoff_panel(
    results: ExperimentResults, axes: Any, task: str, split: str, system: ScoredSystem
) -> None:
    """Draw the curves of `system` relative to each seed's plain score, so that all start at 0."""
    test_split = results.tasks[task].test
    curves = results.curves
    curves = curves[(curves[["task", "model", "method"]] == (task, *system)).all(axis=1)]
    scores_by_seed = curves.pivot_table("value", ["query", "split", "c"], "seed")
    seeds = results.get_values(system, task, split, column="seed")
    mean_curves = []
    points = []
    for query in (*QUERIES, "control"):
        if query not in set(curves["query"]):
            continue
        x, y = (
            scores_by_seed.loc[(query, axis_split), seeds].to_numpy()
            - results.get_values(system, task, axis_split)
            for axis_split in (test_split, split)
        )
        mean_curves.append(TradeoffCurve(query, x.mean(axis=1), y.mean(axis=1)))
        if len(seeds) > 1:
            axes.plot(x, y, color=QUERY_COLORS[query], lw=0.4, alpha=0.4)
        for rule in QUERIES[query].strength_rules if query in QUERIES else ():
            test_gain, challenge_gain = (
                float(results.compute_gains(system, task, axis_split, query, sharpness=rule).mean())
                for axis_split in (test_split, split)
            )
            points.append(TradeoffPoint(query, rule, test_gain, challenge_gain))
    draw_tradeoff(axes, mean_curves, points, (0, 0))
    axes.set(
        xlabel=(
            f"Change on {results.format_split_title(task, test_split)} (points)\n"
            f"({results.format_task_title(task)}, {results.format_row_title(system, short=True)})"
        ),
        ylabel=f"Gain on {results.format_split_title(task, split)} (points)",
    )


def _list_tradeoff_panels(results: ExperimentResults) -> list[tuple[str, str, ScoredSystem]]:
    """List each challenge set in `results` whose first system also has in-distribution scores."""
    return [
        (task, split, systems[0])
        for task, split, systems in _list_challenge_panels(results)
        if len(results.get_values(systems[0], task, results.tasks[task].test))
    ]


def plot_tradeoffs(results: ExperimentResults, output: FigureOutput) -> None:
    """Plot the challenge gain in `results` against the in-distribution change to `output`."""
    panels = _list_tradeoff_panels(results)
    is_wide = len(panels) > 1
    width = PAGE_WIDTH_INCHES if is_wide else COLUMN_WIDTH_INCHES
    height = 0.4 + 2.3 * ceil(len(panels) / 2) if is_wide else 3.3
    with create_figure(output, width, height) as figure:
        for axes, panel in zip(add_subplot_grid(figure, len(panels)), panels, strict=True):
            _draw_tradeoff_panel(results, axes, *panel)
        add_shared_legend(figure, 5 if is_wide else 2)


def select_plot_functions(
    results: ExperimentResults,
) -> dict[str, Callable[[ExperimentResults, FigureOutput], None]]:
    """Return the plot function of each figure for which `results` has data, by figure name."""
    candidates = (
        ("scores", plot_scores, True),
        ("gains", plot_gains, _list_challenge_panels(results)),
        ("tradeoff", plot_tradeoffs, _list_tradeoff_panels(results)),
        ("atie_by_subcase", plot_atie_by_subcase, results.find_groups("subcase")),
    )
    return {name: plot_function for name, plot_function, has_data in candidates if has_data}
