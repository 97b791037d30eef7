"""Comparison of original and debiased predictions on labeled rows, for the `evaluate` command.

The result keys call the original model's predictions `plain`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cfdebias.core.arrays import Scores, softmax
from cfdebias.core.dataset import ScoredDataset
from cfdebias.core.groups import assign_groups, find_worst_group
from cfdebias.core.metrics import (
    compute_task_metric,
    count_fixed_and_regressed,
    is_prediction_correct,
)
from cfdebias.core.storage import PathLike
from cfdebias.core.tasks import normalize_name
from cfdebias.cues.flagged_data import FlaggedDataset
from cfdebias.debias.accuracy_budget import estimate_score_drop
from cfdebias.debias.ignore import count_covered_rows, format_coverage
from cfdebias.debias.query_metrics import ALL_ROWS, RowSubset, compute_indirect_effects
from cfdebias.debias.state import DebiaserState
from cfdebias.render.terminal import format_terminal_table, replace_unprintable
from cfdebias.stats.paired_gain import compute_predicted_classes

# The half-width of a two-sided 95% confidence interval, in standard errors.
Z_95 = 1.96


def evaluate_debiaser(
    state: DebiaserState,
    scored_dataset: ScoredDataset,
    by_columns: Sequence[str],
    plot_path: PathLike | None,
) -> dict[str, Any]:
    """Evaluate a debiaser overall, for each gold label, for each shortcut and for each group.

    Args:
        state: The fitted debiaser.
        scored_dataset: Labeled rows with the model's scores, after the debiaser's edits.
        by_columns: Columns whose combinations of values define groups; may be empty.
        plot_path: The file for the trade-off plot, or None for no plot.

    Returns:
        The JSON-serializable result that `Debiaser.evaluate` documents.
    """
    if plot_path:
        from cfdebias.debias.plots import plot_validation_tradeoff  # slow to import

        plot_validation_tradeoff(plot_path, state, scored_dataset)
    text_dataset = scored_dataset.dataset
    ((_, dataset, effects),) = state.iter_corrected_chunks(
        scored_dataset, len(scored_dataset.probs)
    )
    comparison = _DebiasingComparison(state, dataset, effects, scored_dataset)
    query = state.query
    metric = "accuracy" if comparison.can_abstain else dataset.task.metric
    label_masks = {
        dataset.task.label_names[label]: scored_dataset.gold == label
        for label in np.unique(scored_dataset.gold)
    }
    result = {
        "metric": metric,
        "query": query.name if query else None,
        "c": query.c if query else None,
        **comparison.evaluate_subset(ALL_ROWS, metric),
        "unlabelled": text_dataset.source_row_count - len(text_dataset),
        "classes": comparison.evaluate_subsets(label_masks, "accuracy"),
    }
    if by_columns:
        columns = {name: text_dataset.table[f":{normalize_name(name)}"] for name in by_columns}
        group_keys, *other_columns = columns.values()
        if other_columns:
            group_keys = group_keys.str.cat(other_columns, sep=", ")
        result["by"] = comparison.evaluate_subsets(group_keys.groupby(group_keys).indices, metric)
        result["worst_group"] = comparison.find_worst_groups(columns)
    if not query:
        result["shortcuts"] = {}
    elif not query.uses_bias_model:
        active_masks = dict(zip(query.flags, query.compute_active_mask(dataset).T, strict=True))
        result["shortcuts"] = comparison.evaluate_subsets(active_masks, "accuracy")
    if state.edits:
        coverage = count_covered_rows(state.edits, scored_dataset.unedited.dataset.get_texts())
        result["edits"] = [{"name": name, "rows": count} for name, count in coverage.items()]
    return result


def mark_abstentions_incorrect(scores: Scores, scored_dataset: ScoredDataset) -> Scores:
    """Replace each NaN row of `scores` by a one-hot row that is wrong for `scored_dataset.gold`."""
    bias_index = scored_dataset.model_task.bias_class_index
    class_count = scores.shape[1]
    wrong_classes = np.where(
        scored_dataset.gold == bias_index, (bias_index + 1) % class_count, bias_index
    )
    return np.where(np.isnan(scores), np.eye(class_count)[wrong_classes], scores)


class _DebiasingComparison:
    """The original, debiased and control predictions for one dataset, scored on its subsets."""

    def __init__(
        self,
        state: DebiaserState,
        dataset: FlaggedDataset,
        effects: Scores,
        scored_dataset: ScoredDataset,
    ) -> None:
        self.task = dataset.task
        self.gold_labels = scored_dataset.gold
        original_probs = scored_dataset.unedited.probs
        original_classes = compute_predicted_classes(original_probs)
        self.changed_mask = original_classes != compute_predicted_classes(effects)
        self.decided_mask = ~np.isnan(effects[:, 0])
        self.can_abstain = (
            any(edit.can_abstain for edit in state.edits)
            or "api" in state.model_options
            or np.isnan(original_probs + effects).any()
        )
        scores_by_method = {"plain": original_probs, "debiased": effects}
        self.indirect_effects = {}
        if correction := state.correction:
            scores_by_method["control"] = correction.control.effects(
                replace(dataset, main=original_probs)
            )
            bias_probs = correction.query.compute_bias_probs(dataset, state.validation_summary)
            for method, probs in (("plain", original_probs), ("debiased", softmax(effects))):
                self.indirect_effects[method] = compute_indirect_effects(
                    probs, bias_probs, self.task.bias_class_index
                )
        self.scores = {
            method: mark_abstentions_incorrect(scores, scored_dataset)
            for method, scores in scores_by_method.items()
        }
        self.predictions = {method: scores.argmax(axis=1) for method, scores in self.scores.items()}

    def evaluate_subsets(
        self, subsets: Mapping[str, RowSubset], metric: str
    ) -> dict[str, dict[str, Any]]:
        """Evaluate `metric` on each of `subsets` that is not empty."""
        return {
            name: self.evaluate_subset(subset, metric)
            for name, subset in subsets.items()
            if len(self.gold_labels[subset])
        }

    def evaluate_subset(self, subset: RowSubset, metric: str) -> dict[str, Any]:
        """Evaluate `metric` on the rows in `subset`.

        The keys `low` and `high` bound the 95% confidence interval of the gain, which accounts for
        the sampling of the rows.
        """
        task = replace(self.task, metric=metric)
        labels = self.gold_labels[subset]
        debiased_classes = self.predictions["debiased"][subset]
        fixed_count, regressed_count = count_fixed_and_regressed(
            self.predictions["plain"][subset], debiased_classes, labels, task
        )
        original_probs = self.scores["plain"][subset]
        score_drop, standard_error = estimate_score_drop(
            FlaggedDataset(task, original_probs, original_probs, labels),
            self.scores["debiased"][subset],
        )
        result = {
            "rows": len(labels),
            **dict.fromkeys(("plain", "debiased", "control", "atie_plain", "atie_debiased")),
            **{
                method: compute_task_metric(predictions[subset], labels, task)
                for method, predictions in self.predictions.items()
            },
            **{
                f"atie_{method}": _compute_nan_mean(effects[subset])
                for method, effects in self.indirect_effects.items()
            },
            "changed": int(self.changed_mask[subset].sum()),
            "better": fixed_count,
            "worse": regressed_count,
            "low": -score_drop - Z_95 * standard_error,
            "high": -score_drop + Z_95 * standard_error,
        }
        if self.can_abstain:
            decided_mask = self.decided_mask[subset]
            result["decided"] = _compute_nan_mean(100 * decided_mask)
            result["accuracy_decided"] = _compute_nan_mean(
                100 * is_prediction_correct(debiased_classes, labels, task)[decided_mask]
            )
        return result

    def find_worst_groups(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Find the least accurate group of `columns` and the label, before and after debiasing."""
        groups = assign_groups(columns, self.gold_labels, self.task)
        result: dict[str, Any] = {}
        for method in ("plain", "debiased"):
            worst_group = find_worst_group(
                self.predictions[method], self.gold_labels, groups, self.task
            )
            result |= {
                method: worst_group.accuracy,
                f"{method}_group": worst_group.name,
                f"{method}_rows": worst_group.row_count,
            }
        return result


def _compute_nan_mean(values: Any) -> float | None:
    """Return the mean of the `values` that are not NaN, or None if there are none."""
    valid_values = values[~np.isnan(values)]
    return float(valid_values.mean()) if len(valid_values) else None


def format_evaluation(
    state: DebiaserState, result: Mapping[str, Any], by_columns: Sequence[str]
) -> str:
    """Format an evaluation as a terminal table with notes.

    ATIE and c are shown only for a query with a bias model, and the control only for a query that
    shifts scores.

    Args:
        state: The fitted debiaser.
        result: The return value of `evaluate_debiaser`.
        by_columns: The columns that were passed to `evaluate_debiaser`.
    """
    cell_formats = {
        "rows": "{rows:,}",
        "plain": "{plain:.2f}",
        "debiased": "{debiased:.2f}",
        "gain": "{gain:+z.2f}",
        "95% interval": "{low:+z.2f} to {high:+z.2f}",
        "better": "{better:,}",
        "worse": "{worse:,}",
    }
    query = state.query
    heading = f"{result['metric']} in percent; {query.title if query else 'ignoring cues'}"
    notes = ["better, worse: the rows that debiasing mended, and those that it broke"]
    if "decided" in result:
        cell_formats |= {"decided": "{decided:.2f}", "accuracy decided": "{accuracy_decided:.2f}"}
        notes += [
            "decided: the share of rows that get an answer",
            "accuracy decided: on those rows; in other columns, no answer is a wrong one",
        ]
    if query and (query.uses_bias_model or query.flags):
        cell_formats["control"] = "{control:.2f}"
        notes.append(
            "control: a constant penalty on the bias class, at the same cost on the validation rows"
        )
    if query and query.uses_bias_model:
        if query.c is not None:
            heading += f" with c = {query.c:.3f}"
        cell_formats |= {"ATIE plain": "{atie_plain:z.4f}", "ATIE debiased": "{atie_debiased:z.4f}"}
    metrics_by_subset = {"all": result}
    prefixes = {"classes": "label", "shortcuts": "shortcut", "by": ", ".join(by_columns)}
    for key, prefix in prefixes.items():
        for name, metrics in result.get(key, {}).items():
            metrics_by_subset[f"{prefix}: {name}"] = metrics
    table_rows = [
        [name, *_format_cells(cell_formats.values(), metrics)]
        for name, metrics in metrics_by_subset.items()
    ]
    lines = [heading, "", format_terminal_table(["", *cell_formats], table_rows), ""]
    if state.edits:
        coverage = {edit["name"]: edit["rows"] for edit in result["edits"]}
        lines += [format_coverage(coverage, result["rows"]), ""]
    if worst_groups := result.get("worst_group"):
        for method in ("plain", "debiased"):
            line = (
                f"Worst group, {method}: {worst_groups[method]:.2f} "
                f"({worst_groups[f'{method}_group']}; {worst_groups[f'{method}_rows']:,} rows)"
            )
            lines.append(replace_unprintable(line))
        lines.append("")
    notes.append("label and shortcut rows: the share of those rows that are right")
    return "\n".join(lines + notes)


def _format_cells(cell_formats: Iterable[str], metrics: Mapping[str, Any]) -> list[str]:
    """Fill `cell_formats` with `metrics`. A metric that is undefined is shown as a dash."""
    values = {key: np.nan if value is None else value for key, value in metrics.items()}
    gain = metrics["debiased"] - metrics["plain"]
    return [
        cell_format.format(gain=gain, **values).replace("nan", "–") for cell_format in cell_formats
    ]
