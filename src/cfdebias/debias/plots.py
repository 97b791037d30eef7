"""Plots of the trade-off between the in-distribution and challenge scores as c varies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cfdebias.core.dataset import ScoredDataset
from cfdebias.core.errors import InputError
from cfdebias.core.storage import PathLike
from cfdebias.debias.accuracy_budget import compute_expected_score
from cfdebias.debias.queries.base import Query
from cfdebias.debias.queries.counterfactual import CounterfactualQuery
from cfdebias.debias.queries.registry import QUERY_TITLES
from cfdebias.debias.state import DebiaserState
from cfdebias.render.plots import PAGE_WIDTH_INCHES, QUERY_COLORS, FigureOutput, create_figure

RULE_MARKERS = {"as_released": "o", "as_written": "X", "off": "s", "budget": "*", "tolerance": "v"}
# Dash patterns keep the curves distinguishable in grayscale.
QUERY_DASHES = {"log_te": (5, 1), "guarded": (5, 1, 1, 1), "control": (1.5, 1.5)}
# The largest in-distribution drop that is shown, in points. Beyond it the curves collapse.
MAX_VISIBLE_DROP = 4


class TradeoffCurve(NamedTuple):
    """The scores of one query over its strength grid.

    Attributes:
        query: The name of the query.
        x: In-distribution scores.
        y: Challenge scores.
    """

    query: str
    x: Sequence[float]
    y: Sequence[float]


class TradeoffPoint(NamedTuple):
    """The scores of one query at the strength that one rule selects.

    Attributes:
        query: The name of the query.
        rule: The name of the strength rule.
        x: In-distribution score.
        y: Challenge score.
    """

    query: str
    rule: str
    x: float
    y: float


def _compute_x_axis_width(
    curves: Sequence[TradeoffCurve], points: Sequence[TradeoffPoint], baseline_x: float
) -> float:
    """Return twice the largest drop at a peak of `curves` or at `points`, to spread them out."""
    peak_xs = [curve.x[int(np.argmax(curve.y))] for curve in curves if curve.query != "control"]
    point_xs = [point.x for point in points if point.x >= baseline_x - MAX_VISIBLE_DROP]
    max_drop = baseline_x - min([baseline_x, *peak_xs, *point_xs])
    return float(np.clip(2 * max_drop, 1, MAX_VISIBLE_DROP))


def draw_tradeoff(
    axes: Any,
    curves: Sequence[TradeoffCurve],
    points: Sequence[TradeoffPoint],
    baseline: tuple[float, float],
) -> None:
    """Draw trade-off curves, and mark the strength that each rule selects.

    Args:
        axes: The Matplotlib axes.
        curves: One curve for each query.
        points: Markers, whose color encodes the query and whose shape encodes the rule. Points
            to the left of the visible range are omitted.
        baseline: The in-distribution and challenge scores of the original model.
    """
    for curve in curves:
        axes.plot(
            curve.x,
            curve.y,
            label=QUERY_TITLES[curve.query],
            color=QUERY_COLORS[curve.query],
            dashes=QUERY_DASHES.get(curve.query, ()),
            lw=1.4,
        )
    axes.plot(
        *baseline, "P", color=QUERY_COLORS["plain"], ms=6, mew=0, label="plain inference", zorder=3
    )
    x_min = baseline[0] - _compute_x_axis_width(curves, points, baseline[0])
    for point in points:
        if point.x >= x_min:
            marker = RULE_MARKERS.get(point.rule, "D")
            style = {
                "marker": marker,
                "ls": "",
                "ms": 10 if marker == "*" else 6,
                "mec": "white",
                "mew": 0.5,
            }
            axes.plot(point.x, point.y, color=QUERY_COLORS[point.query], zorder=4, **style)
            label = "no control of c" if point.rule == "off" else f"c by {point.rule}"
            axes.plot([], [], color=QUERY_COLORS["control"], label=label, **style)
    visible_xy = [xy for line in axes.lines for xy in line.get_xydata() if xy[0] >= x_min]
    xs, ys = zip(*visible_xy, strict=True)
    axes.locator_params(nbins=5, steps=[1, 2, 5, 10])
    y_margin = 0.1 * (max(ys) - min(ys)) + 0.2
    axes.set(
        xlim=(x_min, max(xs) + 0.07 * (baseline[0] - x_min)),
        ylim=(min(ys) - y_margin, max(ys) + y_margin),
    )


def plot_validation_tradeoff(
    path: PathLike, state: DebiaserState, scored_dataset: ScoredDataset
) -> None:
    """Plot a debiaser's score on a test set against its validation score, as c varies.

    Args:
        path: The output file.
        state: The fitted debiaser, which stores the validation scores.
        scored_dataset: The labeled test rows, which are scored here.

    Raises:
        InputError: If the debiaser has edits, or no correction with a strength c.
    """
    correction = state.correction
    if state.edits or correction is None or correction.query.c is None:
        raise InputError(
            "The plot varies the correction strength c, and this debiaser has none. Omit the plot."
        )
    summary = state.validation_summary
    query = correction.query
    dataset = correction.build_dataset(
        scored_dataset.select_rows(~np.isnan(scored_dataset.probs[:, 0]))
    )

    def compute_score(method: Query, c: float) -> float:
        return compute_expected_score(dataset, method.copy_with_strength(c).effects(dataset))

    curves = [
        TradeoffCurve(method.name, curve["score"], [compute_score(method, c) for c in curve["c"]])
        for method in (query, correction.control)
        if (curve := summary["curves"][method.name])
    ]
    selected_rule = (
        str(query.sharpness) if isinstance(query, CounterfactualQuery) else query.strength_rules[0]
    )
    results = summary["rules"] | {selected_rule: {"c": query.c, "score": summary["debiased"]}}
    points = [
        TradeoffPoint(query.name, rule, result["score"], compute_score(query, result["c"]))
        for rule, result in results.items()
    ]
    label_note = "" if summary["labelled"] else ", estimated without labels"
    caption = (
        f"One model, {query.title} on {correction.features}; "
        f"{summary['rows']:,} validation rows{label_note}."
    )
    with create_figure(FigureOutput([Path(path)], caption), PAGE_WIDTH_INCHES, 3.4) as figure:
        axes = figure.subplots()
        baseline = (summary["plain"], compute_score(correction.control, 0))
        draw_tradeoff(axes, curves, points, baseline)
        for point in points:
            if point.x < summary["plain"] - MAX_VISIBLE_DROP:
                axes.plot([], [], " ", label=f"{point.rule} is at ({point.x:.0f}, {point.y:.0f})")
        metric = state.task.metric.replace("_f", "-F")
        axes.set(
            xlabel=f"Validation {metric} ({summary['rows']:,} rows{label_note})",
            ylabel=f"{Path(scored_dataset.dataset.source).name} {metric}",
        )
        figure.legend(loc="outside right upper")
