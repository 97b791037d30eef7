"""The public `compare` function, and the parts that it shares with `cfdebias compare`."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any, Unpack

import numpy as np
import pandas as pd

from cfdebias.api.fit import load_rows_for_debiaser
from cfdebias.api.review import LabelReview, RowIndices
from cfdebias.comparison.report import Comparison, describe_required_labels
from cfdebias.core.choices import ChoiceMapping
from cfdebias.core.dataset import ScoredDataset
from cfdebias.core.errors import InputError, UndecidedError
from cfdebias.core.metrics import ClassIndices
from cfdebias.core.storage import PathLike
from cfdebias.core.tasks import normalize_name
from cfdebias.debias.options import NameListOption
from cfdebias.debias.scorer import DebiasedScorer
from cfdebias.debias.state import DebiaserState
from cfdebias.edits.ignore import parse_edit_names, resolve_edits
from cfdebias.io import LoadSpec
from cfdebias.probing.call_budget import shuffle_distinct_indices
from cfdebias.probing.invariance import measure_edit_flips
from cfdebias.scorers.arguments import CommonOptions
from cfdebias.scorers.loading import LazyModel, build_model_and_load_spec, read_or_score_rows
from cfdebias.scorers.saved_debiaser import (
    build_debiaser_load_spec,
    is_debiaser,
    resolve_debiaser_state,
)
from cfdebias.stats.paired_gain import (
    NO_PREDICTION,
    TAIL_PROBABILITY,
    PairedCounts,
    compute_predicted_classes,
    compute_row_gains,
)

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".npy", ".xlsx", ".gz")
EDIT_COLUMNS = ["name", "rows", "reached", "added", "old", "new", "new_rows"]
MAX_EDITED_ROWS = 2_000
# A call budget that never runs out, so that both models score all of the edited rows.
UNLIMITED_CALLS = 10**9
# Combines a model spec with the user's model options. It returns None for the spec None.
ModelFactory = Callable[[Any], LazyModel | None]


@dataclass(frozen=True, eq=False)
class ComparedModel:
    """One side of a comparison.

    Attributes:
        scores: Saved scores, or None if `model` is set.
        model: The model to run, or None if `scores` is set.
        debiaser_state: A debiaser to apply to the scores or the model, or None.
    """

    scores: Any
    model: LazyModel | None
    debiaser_state: DebiaserState | None = None


def compare(
    rows: Any,
    old: Any,
    new: Any,
    *,
    edits: NameListOption = None,
    review: PathLike | None = None,
    seed: int = 0,
    **common: Unpack[CommonOptions],
) -> Comparison:
    """Test whether `new` is more accurate than `old`.

    Only the rows whose prediction changed need gold labels.

    Args:
        rows: The rows to compare on, in any form that `Debiaser` accepts. Labels are optional.
        old: A model in any form that `Debiaser` accepts, its scores or predicted classes for
            `rows`, or a debiaser.
        new: The same for the new model, which must have the same classes. A debiaser that stores
            no model is applied to `old`.
        edits: Perturbations under which to also measure each model's flip rate, on at most 2,000
            rows. They need both models rather than their scores, and do not affect the verdict.
        review: A CSV file for the labels that `rows` lacks. If it does not exist, a sample of the
            changed rows is written to it for you to label. If it exists, its labels are read.
        seed: The seed for sampling the rows to label and the rows to perturb.
        **common: Options for reading the rows and running both models, as for `audit`.

    Returns:
        The comparison. `.verdict` is "better", "worse" or "undecided", and for "undecided",
        `.needs` says which labels or rows would decide. `.gain` is the difference in accuracy in
        percentage points, with a confidence interval from `.low` to `.high`. `.mended` and
        `.broken` count the fixed and the regressed rows, `.changes` lists the changed rows, and
        `.edits` holds the flip rates.

    Raises:
        InputError: If an input cannot be read, or the models have different classes. A "worse"
            or "undecided" verdict raises no error.

    Examples:
        >>> labels = ["spam"] * 30 + ["mail"] * 70
        >>> rows = [{"text": f"Offer {i}", "label": label} for i, label in enumerate(labels)]
        >>> old = ["spam"] * 20 + ["mail"] * 80
        >>> new = ["spam"] * 31 + ["mail"] * 69
        >>> comparison = compare(rows, old, new)
        >>> comparison.verdict, comparison.mended, comparison.broken, round(comparison.gain, 1)
        ('better', 10, 1, 9.0)
    """
    _, load_spec = build_model_and_load_spec(old, common)
    old_side, new_side = build_compared_models(
        old, new, lambda model_spec: build_model_and_load_spec(model_spec, common)[0]
    )
    return compare_models(
        rows, old_side, new_side, load_spec, edit_names=edits, review_path=review, seed=seed
    )


def build_compared_models(
    old: Any, new: Any, build_model: ModelFactory
) -> tuple[ComparedModel, ComparedModel]:
    """Interpret the `old` and `new` arguments of `compare`.

    Args:
        old: A model, saved scores or a debiaser.
        new: The same. A debiaser is applied to `old` if it stores that model, or no model.
        build_model: Builds a model with the user's options.

    Returns:
        The old side and the new side.

    Raises:
        InputError: If `old` or `new` is None, or a model option is set but both are scores.
    """
    old_side = _build_compared_model(old, build_model)
    new_side = _build_compared_model(new, build_model)
    if new_side.model and is_debiaser(new):
        state = resolve_debiaser_state(new, new_side.model.options.allow_import)
        base_model_spec = state.model if new_side.model.name else new.model
        # Reusing the old model saves an inference pass. The user named it, so it may be imported.
        wraps_old_model = old_side.model and base_model_spec == old and not state.model_options
        if base_model_spec is None or wraps_old_model:
            new_side = replace(old_side, debiaser_state=state)
    if not (old_side.model or new_side.model):
        build_model(None)  # raises if an option that needs a model is set
    return old_side, new_side


def _build_compared_model(source: Any, build_model: ModelFactory) -> ComparedModel:
    """Treat `source` as saved scores if it is a table, and otherwise as a model."""
    if source is None:
        raise InputError("compare needs an old and a new model. Pass both, or their scores.")
    if isinstance(source, str | Path):
        is_table = os.path.isfile(source) or Path(source).suffix in TABLE_SUFFIXES
    else:
        is_table = isinstance(source, list | dict) or hasattr(source, "shape")
    if is_table and not is_debiaser(source):
        return ComparedModel(scores=source, model=None)
    return ComparedModel(scores=None, model=build_model(source))


def compare_models(
    rows: Any,
    old_side: ComparedModel,
    new_side: ComparedModel,
    load_spec: LoadSpec,
    *,
    edit_names: NameListOption,
    review_path: PathLike | None,
    seed: int,
) -> Comparison:
    """Run the comparison for both `compare` and `cfdebias compare`.

    Args:
        rows: The rows to compare on, as a path or an in-memory table.
        old_side: The old model or its scores.
        new_side: The new model or its scores.
        load_spec: How to read `rows`.
        edit_names: The edits whose flip rates to measure, or None.
        review_path: The first review file, or None to use only the labels in `rows`.
        seed: The seed for sampling the rows to label and the rows to edit.

    Returns:
        The comparison, as `compare` describes it.
    """
    if isinstance(rows, Iterator):
        rows = list(rows)  # each side reads the rows
    load_spec = replace(load_spec, label_policy="checked", allow_hard_predictions=True)
    flip_rates = []
    if edit_names is not None:
        flip_rates = _measure_flip_rates(
            rows, old_side, new_side, load_spec, parse_edit_names(edit_names), seed
        )
    scored_rows, old_predictions, new_predictions = _predict_old_and_new(
        rows, old_side, new_side, load_spec
    )
    dataset = scored_rows.dataset
    task = scored_rows.model_task
    if class_by_field := load_spec.read_options.choices:
        ChoiceMapping.from_names(class_by_field, dataset.fields, task.classes)  # validates names
    changed_indices = np.flatnonzero(old_predictions != new_predictions)
    review = LabelReview(dataset, task, scored_rows.gold, changed_indices, seed)

    def compute_gains(indices: RowIndices) -> ClassIndices:
        """Return 1 for a fixed row, -1 for a regressed row, and 0 otherwise or if unlabeled."""
        gold = review.gold[indices]
        gains = compute_row_gains(old_predictions[indices], new_predictions[indices], gold, task)
        return gains * (gold >= 0)

    def count_outcomes(sampled_indices: RowIndices, tail_probability: float) -> PairedCounts:
        gains = compute_gains(sampled_indices)
        return PairedCounts(
            row_count=len(old_predictions),
            changed_count=len(changed_indices),
            sampled_count=len(sampled_indices),
            labeled_count=int((review.gold[sampled_indices] >= 0).sum()),
            fixed_count=int((gains == 1).sum()),
            regressed_count=int((gains == -1).sum()),
            tail_probability=tail_probability,
        )

    counts, next_step = _run_review_rounds(review, review_path, count_outcomes)
    label_names = np.array([*task.label_names, None])  # index -1 is no prediction, or no label
    changed_rows = dataset.select_rows(changed_indices)
    change_columns = {
        "row": changed_rows.get_column("row"),
        "texts": changed_rows.get_texts(),
        "old": label_names[old_predictions[changed_indices]],
        "new": label_names[new_predictions[changed_indices]],
        "label": label_names[review.gold[changed_indices]],
        "gain": compute_gains(changed_indices),
    }
    lower_bound, upper_bound = counts.compute_confidence_interval()
    return Comparison(
        rows=counts.row_count,
        changed=counts.changed_count,
        labelled=counts.labeled_count,
        mended=counts.fixed_count,
        broken=counts.regressed_count,
        gain=counts.gain,
        low=lower_bound,
        high=upper_bound,
        confidence=100 - 200 * counts.tail_probability,
        verdict=counts.verdict,
        needs=" ".join(filter(None, [describe_required_labels(counts, next_step), next_step])),
        unanswered={
            "old": int((old_predictions == NO_PREDICTION).sum()),
            "new": int((new_predictions == NO_PREDICTION).sum()),
        },
        edits=pd.DataFrame(flip_rates, columns=EDIT_COLUMNS),
        changes=pd.DataFrame(change_columns),
        fields=dataset.fields,
    )


def _predict_old_and_new(
    rows: Any, old_side: ComparedModel, new_side: ComparedModel, load_spec: LoadSpec
) -> tuple[ScoredDataset, ClassIndices, ClassIndices]:
    """Return the old side's scored `rows`, and each side's predictions in the old class order."""
    if load_spec.read_options.choices and not (old_side.model or new_side.model):
        raise InputError("--choices has no effect on saved scores. Omit it.")
    if state := new_side.debiaser_state:
        edited_rows = load_rows_for_debiaser(
            state, rows, old_side.scores, old_side.model, load_spec
        )
        return (
            edited_rows.unedited,
            compute_predicted_classes(edited_rows.unedited.probs),
            compute_predicted_classes(state.compute_effects(edited_rows)),
        )
    old_rows, _ = read_or_score_rows(rows, old_side.scores, old_side.model, load_spec)
    load_spec = replace(load_spec, task=old_rows.task)
    new_rows, _ = read_or_score_rows(rows, new_side.scores, new_side.model, load_spec)
    old_classes = list(map(normalize_name, old_rows.model_task.classes))
    new_classes = list(map(normalize_name, new_rows.model_task.classes))
    if set(old_classes) != set(new_classes):
        raise InputError(
            f"{old_rows.source} has the classes {', '.join(old_rows.model_task.classes)}, but "
            f"{new_rows.source} has {', '.join(new_rows.model_task.classes)}. Compare models "
            "with the same classes."
        )
    if load_spec.read_options.labels and [*old_rows.column_classes] != [*new_rows.column_classes]:
        _validate_label_mapping(old_rows)
        _validate_label_mapping(new_rows)
    # The last entry maps NO_PREDICTION, which is -1, to itself.
    old_index_by_new_index = np.array([*map(old_classes.index, new_classes), NO_PREDICTION])
    return (
        old_rows,
        compute_predicted_classes(old_rows.probs),
        old_index_by_new_index[compute_predicted_classes(new_rows.probs)],
    )


def _validate_label_mapping(scored_rows: ScoredDataset) -> None:
    """Raise if `--labels`, intended for the other model, permutes the classes of `scored_rows`."""
    label_by_alias = scored_rows.model_task.label_by_alias
    for column, mapped_class in scored_rows.column_classes.items():
        named_class = label_by_alias.get(normalize_name(column), mapped_class)
        if not column.isdecimal() and named_class != mapped_class:
            raise InputError(
                f"--labels applies to both models, and would map the class {column} of "
                f"{scored_rows.source} to {mapped_class}. Save the other model's scores with "
                "cfdebias predict --labels, and pass that file."
            )


def _run_review_rounds(
    review: LabelReview,
    review_path: PathLike | None,
    count_outcomes: Callable[[RowIndices, float], PairedCounts],
) -> tuple[PairedCounts, str]:
    """Test with the dataset's labels, and then with one review file per round, until a verdict.

    Each round is one more test that can give a wrong verdict, so each round gets half the tail
    probability of the previous one.

    Args:
        review: The changed rows and their labels.
        review_path: The file of the first round. Round N uses `<stem>-N.csv`.
        count_outcomes: Counts the outcomes of the sampled rows, for a tail probability.

    Returns:
        The latest counts, and the user's next step, which is "" if there is none.
    """
    counts = count_outcomes(review.shuffled_indices, TAIL_PROBABILITY)
    for round_index in itertools.count():
        if counts.verdict != "undecided":
            break
        try:
            review.validate_label_coverage()
            if review.requested_count >= len(review.unlabeled_indices):
                break
            review.request_labels(_build_review_round_path(review_path, round_index))
        except UndecidedError as error:
            return counts, str(error)
        counts = count_outcomes(review.sampled_indices, TAIL_PROBABILITY / 2**round_index)
    return counts, ""


def _build_review_round_path(first_path: PathLike | None, round_index: int) -> PathLike | None:
    if not (first_path and round_index):
        return first_path
    return Path(first_path).with_name(f"{Path(first_path).stem}-{round_index + 1}.csv")


def _measure_flip_rates(
    rows: Any,
    old_side: ComparedModel,
    new_side: ComparedModel,
    load_spec: LoadSpec,
    edit_names: list[str],
    seed: int,
) -> list[dict[str, Any]]:
    """Return, for each of `edit_names`, the old side's metrics and the flip rates of both sides."""
    if not (old_side.model and new_side.model):
        raise InputError(
            "--edits runs both models on edited texts, so saved scores cannot be used. "
            "Pass the models themselves, or omit --edits."
        )
    if new_side.debiaser_state:
        load_spec = build_debiaser_load_spec(new_side.debiaser_state, load_spec)

    def measure_model(model: LazyModel, state: DebiaserState | None) -> list[dict[str, Any]]:
        labeled_rows, base_scorer, _ = model.open_scorer(rows, load_spec)
        scorer = DebiasedScorer(state, base_scorer) if state else base_scorer
        dataset = labeled_rows.dataset
        texts = dataset.get_texts()
        sampled_indices = shuffle_distinct_indices(texts, Random(seed))[:MAX_EDITED_ROWS]
        sampled_texts = [texts[index] for index in sampled_indices]
        choices = None
        if class_by_field := model.resolve_load_spec(load_spec).read_options.choices:
            choices = ChoiceMapping.from_names(class_by_field, dataset.fields, scorer.classes)
        return [
            measure_edit_flips(scorer, sampled_texts, edit, seed=seed, max_calls=UNLIMITED_CALLS)
            for edit in resolve_edits(edit_names, choices, load_spec.read_options.encoding)
        ]

    old_metrics = measure_model(old_side.model, old_side.debiaser_state)
    new_metrics = measure_model(new_side.model, new_side.debiaser_state)
    return [
        old | {"old": old["flips"], "new": new["flips"], "new_rows": new["rows"]}
        for old, new in zip(old_metrics, new_metrics, strict=True)
    ]
