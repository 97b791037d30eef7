"""The public `audit` function, and the parts that it shares with `cfdebias audit`."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from cfdebias.auditing.ablation import add_ablation_results
from cfdebias.auditing.data_audit import DataAudit, audit_data
from cfdebias.auditing.data_report import VALID_FEATURE_CAVEAT, format_data_audit_headline
from cfdebias.auditing.judge_bias import measure_judge_biases
from cfdebias.auditing.model_audit import ModelAudit, run_audit
from cfdebias.auditing.text_report import build_caveats, format_model_audit_headline
from cfdebias.core.choices import ChoiceMapping
from cfdebias.core.dataset import ScoredDataset, TextDataset
from cfdebias.core.errors import InputError
from cfdebias.cues.flagged_data import build_flagged_dataset
from cfdebias.debias.options import NameListOption
from cfdebias.io import (
    LoadSpec,
    NoScoresError,
    read_dataset,
    read_labeled_dataset,
    warn_if_single_class,
)
from cfdebias.scorers.arguments import CommonOptions, to_name_tuple
from cfdebias.scorers.loading import LazyModel, build_model_and_load_spec, read_or_score_rows

logger = logging.getLogger("cfdebias.auditing")


def audit(
    rows: Any,
    probs: Any = None,
    y: Any = None,
    *,
    model: Any = None,
    group: NameListOption = None,
    against: Any = None,
    **common: Unpack[CommonOptions],
) -> pd.DataFrame:
    """Find a classifier's shortcuts or, without a model or scores, a dataset's artifacts.

    Args:
        rows: Labeled rows, in any form that `Debiaser` accepts. To audit a classifier, pass rows
            that it was not trained on.
        probs: The classifier's probabilities, logits or predicted classes for `rows`. Omit it if
            they are columns of `rows`.
        y: The gold labels, or the name of their column. By default the column is detected.
        model: The classifier, in any form that `Debiaser` accepts. It enables an ablation: each
            reported word or phrase is deleted from a sample of misclassified rows. The result is
            the column `role`: "cause", "bystander" (a non-causal correlate) or "unclear".
        group: Columns of `rows` whose values are also tested as features.
        against: For a dataset audit only: a second dataset to search for duplicates of `rows`.
        **common: Options for reading the rows and running the model: `task`, `text`, `first`,
            `second`, `label`, `id`, `gold_labels`, `choices`, `encoding`, `scores`, `labels`,
            `precision`, `trust_remote_code`, `allow_import`, `prompt`, `answers`, `api`,
            `concurrency` and `cache`. `Debiaser` describes each.

    Returns:
        A table with one finding per row. Its `attrs` holds the overall metrics, such as accuracy.
        Rates are in percent.

        For a classifier, `rate` is the false-positive rate of the class `favours` on rows with
        the feature, and `rate_elsewhere` is that rate on the other rows. `rows` counts the rows
        with the feature whose gold label is another class. If the model over-predicts one class
        and under-predicts another (`shuns`) in all rows, that is the first finding, which is
        named `everywhere`.

        For a dataset, `rows` counts the rows with the feature, `share` is the frequency of
        `label` among them, and `share_elsewhere` is its frequency among the other rows.

    Raises:
        InputError: If an input cannot be read, or an option does not apply to this kind of audit.

    Examples:
        >>> days = ["Monday", "Friday", "today", "today"]
        >>> labels = ["good", "bad", "bad"]
        >>> rows = [{"text": f"{days[i % 4]} {i}", "label": labels[i % 3]} for i in range(240)]
        >>> predictions = ["good" if "Friday" in row["text"] else row["label"] for row in rows]
        >>> audit(rows, predictions)[["name", "favours", "rate", "rate_elsewhere"]]
             name favours   rate  rate_elsewhere
        0  friday    good  100.0             0.0
    """
    lazy_model, load_spec = build_model_and_load_spec(model, common)
    read_options = replace(load_spec.read_options, extra_columns=to_name_tuple(group) or ())
    load_spec = replace(load_spec, read_options=read_options, y=y)
    if isinstance(rows, Iterator):
        rows = list(rows)  # the fallback to a dataset audit reads the rows a second time
    has_explicit_scores = probs is not None or lazy_model is not None
    if against is None or has_explicit_scores:
        try:
            model_audit, _ = audit_model_rows(rows, probs, lazy_model, load_spec, against)
        except NoScoresError:
            if has_explicit_scores:
                raise
        else:
            headline = format_model_audit_headline(model_audit)
            logger.info("%s", " ".join([headline, *build_caveats(model_audit)]))
            model_audit.shortcuts.attrs = model_audit.build_summary()
            return model_audit.shortcuts
    data_audit = audit_dataset_rows(rows, load_spec, against)
    logger.info("%s %s", format_data_audit_headline(data_audit), VALID_FEATURE_CAVEAT)
    data_audit.artifacts.attrs = data_audit.build_summary()
    return data_audit.artifacts


def audit_model_rows(
    rows: Any, scores: Any, model: LazyModel | None, load_spec: LoadSpec, against: Any
) -> tuple[ModelAudit, TextDataset]:
    """Audit a model's errors on labeled rows.

    Args:
        rows: Labeled rows, as a path or an in-memory table.
        scores: The model's scores, or None to run `model` or to read them from `rows`.
        model: The model to run. None disables the ablation.
        load_spec: How to read `rows`. Its `read_options.extra_columns` are the group columns.
        against: The value of `--against`, which must be None.

    Returns:
        The audit, and the rows that it covers: those with a gold label and a prediction.

    Raises:
        NoScoresError: If there is no model, and neither `scores` nor `rows` holds scores.
        InputError: If `against` is set, or no row has a prediction.
    """
    if against is not None:
        raise InputError(
            "--against finds duplicate rows in two files, and has no effect with a model or its "
            "scores. Omit --against, or omit the model and scores."
        )
    labeled_spec = replace(load_spec, label_policy="needed", allow_hard_predictions=True)
    all_rows, scorer = read_or_score_rows(rows, scores, model, labeled_spec)
    predicted_rows = _select_predicted_rows(all_rows)
    warn_if_single_class(predicted_rows)
    dataset = predicted_rows.dataset
    flagged_dataset = build_flagged_dataset(
        dataset,
        predicted_rows.model_task,
        predicted_rows.probs,
        predicted_rows.gold,
        load_spec.read_options.extra_columns,
    )
    model_audit = run_audit(flagged_dataset, has_scores=not predicted_rows.has_hard_predictions)
    model_audit = replace(model_audit, no_prediction_count=len(all_rows.dataset) - len(dataset))
    if model:
        load_spec = model.resolve_load_spec(load_spec)
    if class_by_field := load_spec.read_options.choices:
        classes = predicted_rows.model_task.classes
        choices = ChoiceMapping.from_names(class_by_field, dataset.fields, classes)
        included_indices = np.flatnonzero(model_audit.predictions.included_mask)
        judge_biases = measure_judge_biases(predicted_rows.select_rows(included_indices), choices)
        model_audit = replace(model_audit, judge_biases=judge_biases)
    if scorer:
        model_audit = add_ablation_results(model_audit, dataset, scorer)
    return model_audit, dataset


def _select_predicted_rows(scored_rows: ScoredDataset) -> ScoredDataset:
    """Drop the rows of `scored_rows` for which the model gave no prediction (NaN scores)."""
    predicted_mask = ~np.isnan(scored_rows.probs).any(axis=1)
    if not predicted_mask.any():
        raise InputError(
            f"{scored_rows.source} gave no prediction for any row. Check --prompt and --answers."
        )
    if predicted_mask.all():
        return scored_rows
    return scored_rows.select_rows(np.flatnonzero(predicted_mask))


def audit_dataset_rows(rows: Any, load_spec: LoadSpec, against: Any) -> DataAudit:
    """Audit a dataset for artifacts, without a model.

    Args:
        rows: Labeled rows, as a path or an in-memory table.
        load_spec: How to read `rows`. Its `read_options.extra_columns` are the group columns.
        against: A second dataset to search for duplicates of `rows`, or None.

    Returns:
        The features that predict a label, and the other results of the dataset audit.

    Raises:
        InputError: If an option needs scores, or the datasets differ in their number of texts.
    """
    read_options = load_spec.read_options
    for option in ("scores", "labels", "choices"):
        if getattr(read_options, option):
            raise InputError(f"--{option} has no effect without a model or scores. Omit it.")
    task, dataset = read_labeled_dataset(rows, load_spec.task, read_options, load_spec.y)
    if against is None:
        return audit_data(dataset, task, read_options.extra_columns)
    text_only_options = replace(read_options, label=None, id=None, extra_columns=())
    other_dataset = read_dataset(against, None, text_only_options)
    if len(other_dataset.fields) != len(dataset.fields):
        raise InputError(
            f"{dataset.source} and {other_dataset.source} differ in their number of texts per "
            "row. Name the text columns with --text."
        )
    return audit_data(dataset, task, read_options.extra_columns, other_dataset)
