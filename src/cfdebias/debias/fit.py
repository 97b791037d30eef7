"""Fitting a debiaser on validation rows, with temperature calibration and a regression check."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cfdebias.bias_model.config import get_bias_model_config
from cfdebias.bias_model.model import BiasModel, fit_bias_model, load_bundled_bias_model
from cfdebias.core.arrays import Scores, clipped_log, softmax
from cfdebias.core.dataset import ScoredDataset
from cfdebias.core.errors import InputError, WorseError, warn_user
from cfdebias.core.metrics import (
    ClassIndices,
    compute_task_metric,
    count_fixed_and_regressed,
    is_prediction_correct,
)
from cfdebias.core.task_metadata import get_task_metadata
from cfdebias.core.tasks import BUILT_IN_TASKS, DEFAULT_FEATURES, Task
from cfdebias.cues.flagged_data import FlaggedDataset
from cfdebias.debias.accuracy_budget import compute_expected_score
from cfdebias.debias.options import DebiaserOptions, TrainingDataSource
from cfdebias.debias.queries.base import Query
from cfdebias.debias.queries.counterfactual import CounterfactualQuery
from cfdebias.debias.queries.guarded_query import GuardedQuery
from cfdebias.debias.queries.registry import ConstantPenaltyQuery, get_query_class
from cfdebias.debias.query_metrics import compute_tradeoff_curve
from cfdebias.debias.state import DebiaserState, ScoreCorrection, build_dataset_with_bias
from cfdebias.stats.paired_gain import compute_paired_verdict

# The range is wide, because TIE effects are small and logits are large.
TEMPERATURE_GRID = np.exp(np.linspace(-6, 4, 501)).tolist()
# Calibration uses a random sample of rows with at most this many scores in total.
MAX_CALIBRATION_CELLS = 100_000
# For each option, how to select the correction that it applies to.
SUGGESTION_BY_OPTION = {
    **dict.fromkeys(
        CounterfactualQuery.option_names, "Add --query log_te, te or tie (query= in Python)"
    ),
    **dict.fromkeys(
        GuardedQuery.option_names, "It applies to the query guarded, which --shortcuts selects"
    ),
    "train": "It applies to --shortcuts or --query",
}


class DebiaserFitter:
    """Fits a debiaser.

    The constructor validates the options without the validation rows, so that an invalid option
    fails before the model runs.

    Args:
        options: The user's options.
        task: The task, or None to infer it from the validation rows.
        training_source: Labeled training rows, if any are available.
        loaded_bias_model: The bias model of a loaded debiaser, whose training rows may no longer
            be available. It is used if `training_source` is None.

    Raises:
        InputError: If an option is invalid, or has no effect on the selected correction.
    """

    def __init__(
        self,
        options: DebiaserOptions,
        task: Task | None,
        training_source: TrainingDataSource | None,
        loaded_bias_model: BiasModel | None = None,
    ) -> None:
        self.options = options
        self.task = task
        self.training_source = training_source
        self.loaded_bias_model = loaded_bias_model
        query_class = self._resolve_query_class()
        self.query = query_class.from_options(options, training_source) if query_class else None
        self.required_columns: Sequence[str] = (
            self.query.get_required_columns(task) if self.query else ()
        )
        self.bias_model = self._resolve_bias_model(task) if task else None
        if options.max_loss is not None and not 0 <= options.max_loss <= 100:
            raise InputError(f"--max-loss must be from 0 to 100 points, not {options.max_loss}.")

    def _resolve_query_class(self) -> type[Query] | None:
        """Return the requested query class, by default `GuardedQuery`; None for `ignore` alone."""
        options = self.options
        query_class = None
        if options.ignore is None or options.get_specified_names(("query", "shortcuts")):
            query_class = get_query_class(options.query or GuardedQuery.name)
        specified_names = options.get_specified_names(
            [*CounterfactualQuery.option_names, "shortcuts", "tolerance", "group"]
        )
        if query_class and options.keep_probabilities:
            specified_names.append("keep_probabilities")
        if not query_class and self.training_source and self.training_source.is_explicit:
            specified_names.append("train")
        for name in specified_names:
            if not query_class or name not in query_class.option_names:
                method = f"the query {query_class.name}" if query_class else "ignoring cues"
                raise InputError(f"{name} has no effect on {method}. {SUGGESTION_BY_OPTION[name]}.")
        if (
            self.task
            and self.task.features not in ((), *DEFAULT_FEATURES.values())
            and not options.get_specified_names(("query", "shortcuts", "ignore"))
        ):
            raise InputError(
                "The task file specifies features, which only a bias model uses. Add --query "
                "log_te (query= in Python) to use them, or --shortcuts auto to skip them."
            )
        return query_class

    def _resolve_bias_model(self, task: Task) -> BiasModel | None:
        """Train or load the bias model for `task`, or return None if the query needs none."""
        if not (self.query and self.query.uses_bias_model):
            return None
        features = self.options.features or self.query.features
        get_bias_model_config(task, features)  # raises for unknown features before any data is read
        if self.training_source is None:
            return self.loaded_bias_model or load_bundled_bias_model(task, features)
        dataset = self.training_source.read_dataset(task, ())
        task = task.replace_text_count(len(dataset.fields))
        return fit_bias_model(dataset, task, get_bias_model_config(task, features))

    def fit(self, scored_dataset: ScoredDataset) -> DebiaserState:
        """Fit the correction and the temperature.

        Args:
            scored_dataset: The validation rows with the model's scores, after any ignored edits.

        Returns:
            The fitted state, to which the caller adds the edits and the model's identity.

        Raises:
            InputError: If the rows are unsuitable for the options.
            WorseError: If the labels show a significant loss that is caused by the edits, or that
                exceeds `max_loss`.
        """
        valid_dataset = _select_valid_rows(scored_dataset)
        source = scored_dataset.dataset.source
        is_labeled = bool((valid_dataset.gold >= 0).any())
        if self.options.max_loss is not None and scored_dataset.gold.max() < 0:
            raise InputError(f"--max-loss needs gold labels, and {source} has none.")
        state = DebiaserState(
            task=valid_dataset.task,
            columns=valid_dataset.column_classes,
            validation_summary={},
            example_row_indices=_find_example_row_indices(scored_dataset),
        )
        effects = clipped_log(valid_dataset.probs)
        if self.query:
            state, validation = self._fit_correction(state, self.query, valid_dataset)
            effects = self.query.compute_held_out_effects(validation)
        summary = _summarize_validation(valid_dataset, effects, is_labeled)
        summary |= state.validation_summary
        uses_bias_model = self.query is not None and self.query.uses_bias_model
        if self.options.keep_probabilities is not False and not uses_bias_model:
            summary |= {"temperature": 1.0, "keep_probabilities": True}
        elif is_labeled:
            summary["temperature"] = fit_temperature(
                effects, valid_dataset.gold, valid_dataset.model_task
            )
        elif not uses_bias_model:
            warn_user(f"Calibration needs gold labels, and {source} has none, so it was skipped.")
        message = self._check_regression(valid_dataset, effects) if is_labeled else None
        return replace(state, validation_summary=summary, regression_message=message)

    def _fit_correction(
        self, state: DebiaserState, query: Query, scored_dataset: ScoredDataset
    ) -> tuple[DebiaserState, FlaggedDataset]:
        """Fit `query`, and return `state` with the correction added, and the query's input."""
        source = scored_dataset.dataset.source
        task = scored_dataset.task
        if not len(scored_dataset.dataset):
            raise InputError(
                f"The model has no prediction for any row of {source}, so nothing can be fitted."
            )
        if "subcase" in scored_dataset.dataset.columns and task.name in BUILT_IN_TASKS:
            warn_user(
                f"{source} looks like HANS. Fit on validation rows, and only evaluate on HANS."
            )
        bias_model = self.bias_model or self._resolve_bias_model(task)
        validation = build_dataset_with_bias(scored_dataset, bias_model, self.required_columns)
        query.fit(validation)
        for warning in query.iter_warnings(validation):
            warn_user(warning)
        uses_default_flags = isinstance(query, GuardedQuery) and query.requested_specs is None
        if uses_default_flags and (warning := get_task_metadata(task.name).flags_warning):
            warn_user(warning)
        if not self.task and not task.rest_class and (favored_class := query.get_favored_class()):
            task = replace(task, bias_class=favored_class)
            validation = replace(validation, task=task)
        unedited_validation = replace(validation, main=scored_dataset.unedited.probs)
        control = ConstantPenaltyQuery().match_score_drop(
            unedited_validation, query.effects(validation)
        )
        curves = {
            method.name: {
                "c": method.strength_grid.tolist(),
                "score": compute_tradeoff_curve(dataset, method),
            }
            for method, dataset in ((query, validation), (control, unedited_validation))
        }
        summary = {"curves": curves, "rules": {}} | query.summarize_validation(validation)
        correction = ScoreCorrection(
            query, self.options.features or query.features, bias_model, control
        )
        state = replace(state, task=task, correction=correction, validation_summary=summary)
        return state, validation

    def _check_regression(self, scored_dataset: ScoredDataset, effects: Scores) -> str | None:
        """Raise for harmful edits or a loss over `max_loss`; describe a harmful correction.

        A harmful correction does not raise, so that it can be evaluated. The returned message
        prevents it from being saved.
        """
        original_probs = scored_dataset.unedited.probs
        max_loss = self.options.max_loss
        if max_loss is not None:
            message = detect_regression(original_probs, effects, scored_dataset, max_loss)
        else:
            message = detect_regression(original_probs, scored_dataset.probs, scored_dataset, 0)
        if message:
            raise WorseError(message)
        if self.query and max_loss is None:
            return detect_regression(
                scored_dataset.probs, effects, scored_dataset, self.query.budget
            )
        return None


def detect_regression(
    old_scores: Scores, new_scores: Scores, scored_dataset: ScoredDataset, max_loss: float
) -> str | None:
    """Test whether a change of scores makes the model significantly worse.

    Args:
        old_scores: Scores before the change, of shape [rows, classes].
        new_scores: Scores after the change.
        scored_dataset: The labeled rows.
        max_loss: The acceptable drop in the task metric, in points.

    Returns:
        An error message if the drop exceeds `max_loss` and a sign test finds it significant.
        Otherwise None.
    """
    labels = scored_dataset.gold
    task = scored_dataset.model_task
    old_classes = old_scores.argmax(axis=1)
    new_classes = new_scores.argmax(axis=1)
    old_metric = compute_task_metric(old_classes, labels, task)
    new_metric = compute_task_metric(new_classes, labels, task)
    fixed_count, regressed_count = count_fixed_and_regressed(old_classes, new_classes, labels, task)
    if (
        old_metric - new_metric <= max_loss
        or compute_paired_verdict(fixed_count, regressed_count) != "worse"
    ):
        return None
    # --max-loss bounds the combined loss of the edits and the correction.
    total_loss = (
        compute_task_metric(scored_dataset.unedited.probs.argmax(axis=1), labels, task) - new_metric
    )
    return (
        f"This debiaser makes the model worse, so it cannot be saved. Of {len(labels):,} labeled "
        f"rows in {scored_dataset.dataset.source}, {fixed_count:,} are fixed and "
        f"{regressed_count:,} regress: {task.metric} goes from {old_metric:.2f} to "
        f"{new_metric:.2f}. To accept that, for fairness or for a gain on other rows, pass "
        f"--max-loss {max(1, math.ceil(total_loss))} (max_loss= in Python)."
    )


def fit_temperature(effects: Scores, gold_labels: ClassIndices, task: Task) -> float:
    """Fit the temperature that turns effects into calibrated probabilities.

    Temperature scaling changes no prediction. The objective is the squared error of the confidence,
    which a single confident error cannot dominate.

    Args:
        effects: Corrected scores, of shape [rows, classes].
        gold_labels: The index in `task.label_names` of each row's label.
        task: The task whose classes `effects` refers to.

    Returns:
        The best value of `TEMPERATURE_GRID`, rounded to four significant digits.
    """
    max_rows = MAX_CALIBRATION_CELLS // effects.shape[1]
    row_indices = np.random.default_rng(0).permutation(len(gold_labels))[:max_rows]
    effects = effects[row_indices]
    labels = gold_labels[row_indices]
    predictions = effects.argmax(axis=1)
    # Platt's smoothed targets, so that a few rows that are all correct do not imply confidence 1.
    correct_mask = is_prediction_correct(predictions, labels, task)
    targets = (correct_mask * len(labels) + 1) / (len(labels) + 2)
    # Binary gold labels only distinguish the bias class from the rest, so the rest is merged.
    merged_mask = (labels == len(task.classes)).any() & (predictions != task.bias_class_index)

    def compute_error(temperature: float) -> float:
        probs = softmax(effects / temperature)
        confidences = np.where(merged_mask, 1 - probs[:, task.bias_class_index], probs.max(axis=1))
        return float(((confidences - targets) ** 2).mean())

    # Search every 20th grid point, and then the neighborhood of the best one.
    coarse_index = TEMPERATURE_GRID.index(min(TEMPERATURE_GRID[::20], key=compute_error))
    fine_grid = TEMPERATURE_GRID[max(coarse_index - 19, 0) : coarse_index + 20]
    return float(f"{min(fine_grid, key=compute_error):.4g}")


def _select_valid_rows(scored_dataset: ScoredDataset) -> ScoredDataset:
    """Select the rows with a prediction before and after the edits, and a label if any has one."""
    valid_mask = ~np.isnan(scored_dataset.probs[:, 0] + scored_dataset.unedited.probs[:, 0])
    if not valid_mask.all():
        warn_user(
            f"{scored_dataset.dataset.source}: left out {(~valid_mask).sum():,} of "
            f"{len(valid_mask):,} rows, for which the model made no prediction, or its predictions "
            "for different orders of the choices disagreed."
        )
    if scored_dataset.gold.max() >= 0:
        valid_mask &= scored_dataset.gold >= 0
    return scored_dataset if valid_mask.all() else scored_dataset.select_rows(valid_mask)


def _find_example_row_indices(scored_dataset: ScoredDataset) -> dict[str, int]:
    """Return the source index of the first row with each gold label, keyed by label name."""
    source_indices = np.asarray(scored_dataset.dataset.columns["row"])
    return {
        scored_dataset.model_task.label_names[label]: int(source_indices[index])
        for label, index in zip(*np.unique(scored_dataset.gold, return_index=True), strict=True)
        if label >= 0
    }


def _summarize_validation(
    scored_dataset: ScoredDataset, effects: Scores, is_labeled: bool
) -> dict[str, Any]:
    """Return the query-independent entries of `DebiaserState.validation_summary`."""
    task = scored_dataset.model_task
    original_probs = scored_dataset.unedited.probs
    original_classes = original_probs.argmax(axis=1)
    debiased_classes = effects.argmax(axis=1)
    summary: dict[str, Any] = {
        "rows": len(original_probs),
        "labelled": is_labeled,
        "changed": int((original_classes != debiased_classes).sum()),
        "scale": scored_dataset.scale,
    }
    if len(original_probs):
        dataset = FlaggedDataset(
            task, original_probs, original_probs, scored_dataset.gold if is_labeled else None
        )
        summary["plain"] = compute_expected_score(dataset, original_probs)
        summary["debiased"] = compute_expected_score(dataset, effects)
    if is_labeled:
        summary["better"], summary["worse"] = count_fixed_and_regressed(
            original_classes, debiased_classes, scored_dataset.gold, task
        )
    return summary
