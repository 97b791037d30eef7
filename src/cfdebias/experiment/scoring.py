"""Scoring of one run with every inference method, and the shortcut audit of a task's runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cfdebias.core.arrays import Probs
from cfdebias.core.dataset import TextDataset
from cfdebias.core.errors import InputError, warn_user
from cfdebias.core.groups import GroupAssignment, assign_groups, find_worst_group
from cfdebias.core.metrics import (
    ClassIndices,
    compute_task_metric,
    is_prediction_correct,
    project_bias_probs,
)
from cfdebias.core.tasks import Task
from cfdebias.cues.flagged_data import FlaggedDataset, build_flagged_dataset
from cfdebias.cues.groups import GroupAttributes, is_flag
from cfdebias.debias.effects import decompose_total_effect
from cfdebias.debias.options import DebiaserOptions
from cfdebias.debias.queries.base import Query
from cfdebias.debias.queries.counterfactual import LogTotalEffect, TotalEffect, TotalIndirectEffect
from cfdebias.debias.queries.registry import QUERIES, ConstantPenaltyQuery, CustomQuery
from cfdebias.debias.query_metrics import (
    ALL_ROWS,
    RowSubset,
    compute_tradeoff_curve,
    iter_query_metrics,
)
from cfdebias.models.methods import WORST_GROUP
from cfdebias.stats.seed_intervals import (
    FOLD_COLUMNS,
    compute_chance_score,
    compute_jackknife_scores,
    jackknife_worst_group,
)

EXAMPLES_PER_SUBCASE = 2


@dataclass(frozen=True)
class SplitPredictions:
    """One run's predictions on one split.

    Attributes:
        effective_task: The task, or its two-class form if the model has only two classes.
        dataset: The split's rows.
        main_probs: The model's probabilities, of shape (rows, classes of `effective_task`).
        bias_probs: Each bias model's probabilities, by feature set, of shape (rows, classes of
            the original task).
        group_attributes: The columns and flags that define the task's groups.
    """

    effective_task: Task
    dataset: TextDataset
    main_probs: Probs
    bias_probs: Mapping[str, Probs]
    group_attributes: GroupAttributes = field(default_factory=dict)

    @property
    def gold_labels(self) -> ClassIndices:
        """The label index of each row under `effective_task`."""
        return self.dataset.encode_labels(self.effective_task)

    @property
    def flagged_dataset(self) -> FlaggedDataset:
        """The rows with the model's probabilities and the gold labels, as queries receive them."""
        return build_flagged_dataset(
            self.dataset, self.effective_task, self.main_probs, self.gold_labels
        )

    @cached_property
    def groups(self) -> GroupAssignment | None:
        """The group of each row, or None if the split has no groups."""
        if not self.group_attributes:
            return None
        return assign_groups(self.group_attributes, self.gold_labels, self.effective_task)

    @cached_property
    def subsets(self) -> dict[str, RowSubset]:
        """The row indices of each heuristic, heuristic and label, subcase and group, by name."""
        frame = self.dataset.pair_frame
        subsets = {}
        for columns in (["heuristic"], ["heuristic", "label"], ["subcase"]):
            if columns[0] in frame:
                for key, indices in frame.groupby(columns).indices.items():
                    values = key if isinstance(key, tuple) else (key,)
                    subsets[f"{'+'.join(columns)}={'+'.join(values)}"] = indices
        if self.groups:
            group_ids, group_names = self.groups
            for group_id, name in enumerate(group_names):
                subsets[name] = np.flatnonzero(group_ids == group_id)
        return subsets


class InferenceSetting(NamedTuple):
    """An inference method with its bias model and its rule for choosing the strength `c`.

    Attributes:
        name: `plain`, a query's name, or `control_<query>` for the control that matches that
            query's in-distribution cost.
        feature_set: The bias model's feature set.
        strength_rule: The rule for `c`, which `scores.csv` calls `sharpness`.
        query: The fitted query, or None for uncorrected inference.
        scores_subsets: Whether subsets of the rows are scored too, as they are for the settings
            that the tables show.
    """

    name: str
    feature_set: str
    strength_rule: str
    query: Query | None = None
    scores_subsets: bool = False

    def predict(self, dataset: FlaggedDataset) -> ClassIndices:
        """Return the predicted class index of each row of `dataset`."""
        return (self.query.effects(dataset) if self.query else dataset.main).argmax(axis=1)


def score_run(
    task: Task,
    splits: Mapping[str, SplitPredictions],
    *,
    features: str,
    sharpness: str,
    budget: float,
    shortcuts: str | Sequence[str] | None = None,
    tolerance: float | None = None,
    queries: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Fit every inference method on the validation split, and score it on all splits.

    Args:
        task: The run's task.
        splits: The predictions by split name, including the validation split. Each needs the bias
            models `features` and `extended`.
        features: The feature set of the run's bias model.
        sharpness: The rule for `c` that the tables show.
        budget: The in-distribution points that the rule `budget` may lose.
        shortcuts: The flags of the guarded query. None means the task's defaults.
        tolerance: The points that the guarded query may lose on bias-aligned examples. None
            means the library's default.
        queries: Instances of custom queries, by name.
        quiet: Whether to suppress the queries' warnings.

    Returns:
        Under `scores`, `folds` and `curves`, the run's rows of the CSV file of that name. Under
        `bias_scores`, each bias model's score by split. Under `examples`, some misclassified rows
        of each subcase.

    Raises:
        InputError: If the model's classes differ between splits.
    """
    if len({split.effective_task.classes for split in splits.values()}) > 1:
        raise InputError(
            "A run's logits have different classes in different splits. Use the same columns in "
            "all of its files."
        )
    # By split name, then by feature set.
    datasets = {
        split_name: _build_datasets_by_features(split, task, features)
        for split_name, split in splits.items()
    }
    validation_datasets = datasets[task.validation]
    options = DebiaserOptions(
        features=features,
        sharpness=sharpness,
        budget=budget,
        shortcuts=shortcuts,
        tolerance=tolerance,
    )
    settings = [InferenceSetting("plain", features, "none", scores_subsets=True)]
    for setting in _iter_fitted_settings(validation_datasets, options, queries or {}):
        settings.append(setting)
        if setting.scores_subsets and setting.query:
            if not quiet:
                for warning in setting.query.iter_warnings(
                    validation_datasets[setting.feature_set]
                ):
                    warn_user(warning)
            # The control is a reference and not a method, so it may match the query's cost on the
            # in-distribution test split, where costs are reported. On FEVER, the validation and
            # test splits do not even have the same classes.
            test_dataset = datasets.get(task.test, validation_datasets)[setting.feature_set]
            control = ConstantPenaltyQuery().match_score_drop(
                test_dataset, setting.query.effects(test_dataset)
            )
            settings.append(
                setting._replace(
                    name=f"control_{setting.name}", query=control, scores_subsets=False
                )
            )
    curve_queries = [
        *(
            (setting.query, setting.feature_set)
            for setting in settings
            if setting.query and not setting.query.uses_bias_model
        ),
        (TotalEffect(), features),
        (LogTotalEffect(), "extended"),
        (ConstantPenaltyQuery(), features),
    ]
    score_rows = []
    fold_rows = []
    for split_name, split in splits.items():
        for setting in settings:
            dataset = datasets[split_name][setting.feature_set]
            row_id = {
                "query": setting.name,
                "features": setting.feature_set,
                "sharpness": setting.strength_rule,
                "split": split_name,
            }
            score_rows += [row_id | row for row in _iter_score_rows(dataset, setting, split)]
            if split_name != task.validation and not isinstance(
                setting.query, ConstantPenaltyQuery
            ):
                fold_rows += [row_id | row for row in _iter_fold_rows(dataset, setting, split)]
    return {
        "scores": score_rows,
        "folds": fold_rows,
        "curves": [
            {"query": query.name, "split": split_name, "c": float(c), "value": value}
            for split_name in splits
            if split_name != task.validation
            for query, feature_set in curve_queries
            for c, value in zip(
                query.strength_grid,
                compute_tradeoff_curve(datasets[split_name][feature_set], query),
                strict=True,
            )
        ],
        "bias_scores": {
            feature_set: {
                split_name: _score_bias_model(datasets[split_name][feature_set])
                for split_name in splits
            }
            for feature_set in splits[task.validation].bias_probs
        },
        "examples": [
            example for split in splits.values() for example in _iter_misclassified_examples(split)
        ],
    }


def _build_datasets_by_features(
    split: SplitPredictions, task: Task, default_feature_set: str
) -> dict[str, FlaggedDataset]:
    """Return a dataset of `split` with the bias probabilities of each feature set."""
    group_columns = {
        name: values for name, values in split.group_attributes.items() if not is_flag(name)
    }
    dataset = replace(split.flagged_dataset, groups=group_columns)
    datasets = {
        feature_set: replace(dataset, bias=project_bias_probs(split.effective_task, probs, task))
        for feature_set, probs in split.bias_probs.items()
    }
    # A query that uses no bias model gets the default one, which keeps its ATIE comparable.
    return datasets | {
        query_class.features: datasets[default_feature_set]
        for query_class in QUERIES.values()
        if not query_class.uses_bias_model
    }


def _iter_fitted_settings(
    datasets: Mapping[str, FlaggedDataset],
    options: DebiaserOptions,
    custom_queries: Mapping[str, Any],
) -> Iterator[InferenceSetting]:
    """Fit each variant of each built-in query, then `custom_queries`, on validation `datasets`."""
    default_feature_set = str(options.features)
    for query_class in QUERIES.values():
        for feature_set, strength_rule, query, is_primary in query_class.build_variants(options):
            if feature_set not in datasets:
                feature_set = default_feature_set
            yield InferenceSetting(
                name=query_class.name,
                feature_set=feature_set,
                strength_rule=strength_rule,
                query=query.fit(datasets[feature_set]),
                scores_subsets=is_primary,
            )
    for name, query in custom_queries.items():
        yield InferenceSetting(
            name=name,
            feature_set=default_feature_set,
            strength_rule=CustomQuery.strength_rules[0],
            query=CustomQuery(name, query).fit(datasets[default_feature_set]),
            scores_subsets=True,
        )


def _iter_score_rows(
    dataset: FlaggedDataset, setting: InferenceSetting, split: SplitPredictions
) -> Iterator[dict[str, Any]]:
    """Yield a row of `scores.csv` for each metric of `setting` on each subset of `split`."""
    task = dataset.task
    query = setting.query
    gold_labels = np.asarray(dataset.gold)
    subsets: dict[str, RowSubset] = {
        "": ALL_ROWS,
        "bias class": gold_labels == task.bias_class_index,
        **(split.subsets if setting.scores_subsets else {}),
    }
    values = {}  # by metric name and subset name
    for metrics in iter_query_metrics(dataset, query, subsets):
        if metrics.group == "":
            values[task.metric, ""] = metrics.score
            values["atie", ""] = 100 * metrics.atie
        elif metrics.group == "bias class":
            values["bias_class_accuracy", ""] = metrics.accuracy
        else:
            values["group_accuracy", metrics.group] = metrics.accuracy
            values["group_atie", metrics.group] = 100 * metrics.atie
    if isinstance(query, TotalIndirectEffect) and setting.scores_subsets:
        for name, effect in decompose_total_effect(dataset.main, dataset.bias, query.c).items():
            values[f"effect_{name}", ""] = 100 * float(effect[:, task.bias_class_index].mean())
    c = round(query.c, 4) if query and query.c is not None else None
    for (metric, subset_name), value in values.items():
        yield {"metric": metric, "value": round(value, 4), "group": subset_name, "c": c}
    if split.groups and setting.scores_subsets:
        worst_group = find_worst_group(setting.predict(dataset), gold_labels, split.groups, task)
        yield {
            "metric": WORST_GROUP,
            "value": round(worst_group.accuracy, 4),
            "group": worst_group.name,
            "c": c,
            "rows": worst_group.row_count,
        }


def _iter_fold_rows(
    dataset: FlaggedDataset, setting: InferenceSetting, split: SplitPredictions
) -> Iterator[dict[str, Any]]:
    """Yield a row of `folds.csv` for all of `split`, each heuristic, and the worst group."""
    task = dataset.task
    gold_labels = np.asarray(dataset.gold)
    predictions = setting.predict(dataset)
    subsets = {
        name: indices
        for name, indices in split.subsets.items()
        if setting.scores_subsets and name.startswith("heuristic=")
    }
    for subset_name, indices in {"": ALL_ROWS, **subsets}.items():
        metric = "accuracy" if subset_name else task.metric
        subset_predictions = predictions[indices]
        subset_labels = gold_labels[indices]
        yield _build_fold_row(
            subset_name,
            len(subset_labels),
            compute_jackknife_scores(subset_predictions, subset_labels, task, metric),
            value=compute_task_metric(
                subset_predictions, subset_labels, replace(task, metric=metric)
            ),
            chance=compute_chance_score(subset_labels, task, metric),
        )
    if split.groups and setting.scores_subsets:
        worst_group = find_worst_group(predictions, gold_labels, split.groups, task)
        yield _build_fold_row(
            WORST_GROUP,
            worst_group.row_count,
            jackknife_worst_group(predictions, gold_labels, split.groups, task),
            value=worst_group.accuracy,
        )


def _build_fold_row(
    subset_name: str, row_count: int, jackknife_scores: list[float], **scores: float
) -> dict[str, Any]:
    scores.update(zip(FOLD_COLUMNS, jackknife_scores, strict=False))
    return {"group": subset_name, "rows": row_count} | {
        column: round(score, 4) for column, score in scores.items()
    }


def _score_bias_model(dataset: FlaggedDataset) -> float:
    (metrics,) = iter_query_metrics(replace(dataset, main=dataset.bias), None, {"": ALL_ROWS})
    return round(metrics.score, 4)


def _iter_misclassified_examples(split: SplitPredictions) -> Iterator[dict[str, str]]:
    """Yield up to `EXAMPLES_PER_SUBCASE` misclassified rows of each subcase in `split`."""
    frame = split.dataset.pair_frame
    if "subcase" in frame:
        correct_mask = is_prediction_correct(
            split.main_probs.argmax(axis=1), split.gold_labels, split.effective_task
        )
        examples = frame[~correct_mask].groupby("subcase").head(EXAMPLES_PER_SUBCASE)
        yield from examples[["subcase", "first", "second", "label"]].to_dict("records")


def audit_runs(runs: Mapping[tuple[str, str, int], SplitPredictions]) -> pd.DataFrame:
    """Compare the shortcuts of several runs on the same split.

    Args:
        runs: The predictions of each run, by (model, method, seed).

    Returns:
        A row for each run and each shortcut that any of the runs relies on. The first three
        columns are `model`, `method` and `seed`.
    """
    from cfdebias.auditing.cross_run import compare_audits

    audits = compare_audits({run_id: split.flagged_dataset for run_id, split in runs.items()})
    run_ids = pd.DataFrame(audits.pop("run").tolist(), columns=["model", "method", "seed"])
    return run_ids.join(audits)
