"""Fitting a debiaser and loading rows for a fitted one, for both `Debiaser` and the commands."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cfdebias.core.choices import ChoiceMapping
from cfdebias.core.dataset import ScoredDataset, TextDataset
from cfdebias.core.errors import InputError, warn_user
from cfdebias.core.scorer import Scorer
from cfdebias.core.storage import PathLike
from cfdebias.core.tasks import Task
from cfdebias.debias.fit import DebiaserFitter
from cfdebias.debias.ignore import (
    count_covered_rows,
    get_custom_swaps,
    index_edits_by_name,
    rescore_without_cues,
)
from cfdebias.debias.options import DebiaserOptions, TrainingDataSource
from cfdebias.debias.state import DebiaserState
from cfdebias.edits.base import Edit
from cfdebias.edits.ignore import (
    AUTO,
    parse_edit_names,
    resolve_edits,
    supports_hard_labels,
    validate_and_sort_edits,
)
from cfdebias.edits.registry import EDITS
from cfdebias.io import (
    LoadSpec,
    ReadOptions,
    read_dataset,
    read_labeled_dataset,
    warn_if_single_class,
)
from cfdebias.scorers.loading import LazyModel, read_or_score_rows
from cfdebias.scorers.saved_debiaser import build_debiaser_load_spec, restore_prompt_fields

# Lets the edit names be validated before the rows, and so the real field indices, are read.
PLACEHOLDER_CHOICES = ChoiceMapping(field_indices=(0, 1), class_indices=(0, 1), class_count=2)
STORED_MODEL_OPTIONS = ("prompt", "answers", "scores", "api")
MODEL_REQUIRED_MESSAGE = (
    "Ignoring a cue runs the model on edited texts, so saved scores are not enough. Pass --model "
    "(model= in Python), which may be a function or a scikit-learn pipeline."
)


def fit_debiaser(
    options: DebiaserOptions,
    rows: Any,
    scores: Any,
    model: LazyModel | None,
    load_spec: LoadSpec,
    *,
    train: Any = None,
    against: Any = None,
    review_path: PathLike | None = None,
    previous_state: DebiaserState | None = None,
) -> DebiaserState:
    """Fit a debiaser on validation rows.

    Args:
        options: The cues to ignore and the correction to fit.
        rows: The validation rows, as a path or an in-memory table.
        scores: The model's scores, or None to run `model` or to read them from `rows`.
        model: The model. It may be None unless `options.ignore` is set.
        load_spec: How to read `rows` and `scores`.
        train: Labeled training rows, or None for the task's default.
        against: The reference rows for `--ignore auto`, or None.
        review_path: The review file for `--ignore auto`, or None.
        previous_state: The state of a loaded or fitted debiaser. Its bias model and word lists
            are reused, because their source files may no longer exist.

    Returns:
        The fitted state.

    Raises:
        InputError: If an input cannot be read, or the options conflict.
        UndecidedError: If `--ignore auto` needs more labels.
    """
    ignore_names = parse_ignore_option(options.ignore, model, against)
    if review_path is not None and ignore_names != [AUTO]:
        raise InputError("--review has no effect without --ignore auto. Add it, or omit --review.")
    read_options = load_spec.read_options
    class_by_field = read_options.choices
    choices = PLACEHOLDER_CHOICES if class_by_field else None
    edits = _resolve_edits(ignore_names, read_options, choices, previous_state)
    previous_bias_model = None
    if previous_state and previous_state.correction:
        previous_bias_model = previous_state.correction.bias_model
    training_source = _build_training_source(train, load_spec)
    fitter = DebiaserFitter(options, load_spec.task, training_source, previous_bias_model)
    has_correction = bool(fitter.query)
    if class_by_field and has_correction:
        raise InputError(
            "--choices works only with --ignore, such as --ignore order. A judge gets no fitted "
            "correction, because a correction for length or position bias does not generalize to "
            "other pairs."
        )
    reference_dataset = None
    if against is not None:
        reference_dataset = read_dataset(against, None, replace(read_options, label=None, id=None))

    load_spec = replace(
        load_spec,
        read_options=replace(read_options, extra_columns=tuple(fitter.required_columns)),
        # Ignoring cues needs no labels, so a label that is not a class of the model only warns.
        label_policy="optional" if has_correction else "known",
        allow_hard_predictions=not has_correction and supports_hard_labels(edits),
    )
    scored_rows, scorer = read_or_score_rows(rows, scores, model, load_spec)
    warn_if_single_class(scored_rows)
    ignore_summary: dict[str, Any] = {}
    stored_choices = {}
    if ignore_names and model:
        dataset = scored_rows.dataset
        task = scored_rows.model_task
        scorer = scorer or _build_scorer(model, scored_rows, load_spec)
        if reference_dataset:
            from cfdebias.api.cue_selection import select_cues_to_ignore  # slow to import

            selection = select_cues_to_ignore(
                scorer, task, dataset, scored_rows.gold, reference_dataset, review_path
            )
            ignore_names = selection.selected_cues
            ignore_summary["auto"] = selection.to_dict() | {"summary": selection.summary}
        if class_by_field:
            choices = ChoiceMapping.from_names(class_by_field, dataset.fields, task.classes)
            index_pairs = zip(choices.field_indices, choices.class_indices, strict=True)
            stored_choices = {
                dataset.fields[field_index]: task.classes[class_index]
                for field_index, class_index in index_pairs
            }
        edits = _resolve_edits(ignore_names, read_options, choices, previous_state)
        ignore_summary["reached"] = _validate_edit_coverage(edits, dataset)
        ignore_summary["all_rows"] = len(dataset)
        scored_rows = rescore_without_cues(scored_rows, scorer, edits, replace_texts=has_correction)

    state = fitter.fit(scored_rows)
    # A function passed as `scores` runs in place of `model`.
    executed_model = model if scorer and not callable(scores) else None
    return replace(
        state,
        task=_add_columns_to_task(state.task, scored_rows.dataset, read_options, model),
        validation_summary=state.validation_summary | ignore_summary,
        edits=edits,
        choices=stored_choices,
        model=model.name if model else None,
        fingerprint=executed_model.fingerprint if executed_model else None,
        model_options=_get_stored_model_options(executed_model) if executed_model else {},
    )


def parse_ignore_option(ignore: Any, model: LazyModel | None, against: Any) -> list[str]:
    """Parse `--ignore`, and check it against the options that it depends on.

    Args:
        ignore: Names as a list or a comma-separated string, "auto", or None.
        model: The model, which is required if `ignore` has any name.
        against: The reference rows, which must be set if and only if `ignore` is "auto".

    Returns:
        The names of the edits and cues, or `["auto"]`.

    Raises:
        InputError: If `model` or `against` is missing, or `against` would have no effect.
    """
    names = [] if ignore is None else parse_edit_names(ignore)
    if names and model is None:
        raise InputError(MODEL_REQUIRED_MESSAGE)
    if names == [AUTO] and against is None:
        raise InputError(
            "--ignore auto searches for cues that have drifted. Pass --against with reference "
            "rows on which the model performed well, such as its validation set."
        )
    if names != [AUTO] and against is not None:
        raise InputError(
            "--against has no effect without --ignore auto. Add it, or omit --against."
        )
    return names


def _resolve_edits(
    names: Sequence[str],
    read_options: ReadOptions,
    choices: ChoiceMapping | None,
    previous_state: DebiaserState | None,
) -> list[Edit]:
    """Resolve `names` to sorted edits, reusing the word lists stored in `previous_state`."""
    stored_swaps = get_custom_swaps(previous_state.edits) if previous_state else {}
    reused_edits = [stored_swaps[name] for name in names if name in stored_swaps]
    new_names = [name for name in names if name not in (*stored_swaps, AUTO)]
    new_edits = resolve_edits(new_names, choices, read_options.encoding)
    return validate_and_sort_edits([*reused_edits, *new_edits])


def _build_training_source(train: Any, load_spec: LoadSpec) -> TrainingDataSource | None:
    """Return a lazy reader of `train`, or else of the task's training file if it has one."""
    rows = load_spec.task.files.get("train") if train is None and load_spec.task else train
    if rows is None:
        return None

    def read_training_rows(task: Task, columns: Sequence[str]) -> TextDataset:
        read_options = replace(
            load_spec.read_options, scores=None, labels=None, id=None, extra_columns=tuple(columns)
        )
        return read_labeled_dataset(rows, task, read_options)[1]

    return TrainingDataSource(read_training_rows, is_explicit=train is not None)


def _build_scorer(model: LazyModel, scored_rows: ScoredDataset, load_spec: LoadSpec) -> Scorer:
    """Open `model` to score edited texts, when the scores in `scored_rows` were precomputed."""
    read_options = ReadOptions(
        labels=load_spec.read_options.labels,
        scores=model.options.scores,
        choices=load_spec.read_options.choices,
    )
    scorer_spec = LoadSpec(
        scored_rows.task,
        read_options,
        saved_column_classes=scored_rows.column_classes,
        allow_hard_predictions=load_spec.allow_hard_predictions,
    )
    scorer = model.open_scorer(scored_rows.dataset, scorer_spec)[1]
    if tuple(scorer.classes) != scored_rows.model_task.classes:
        raise InputError(
            f"{scored_rows.source} and the model have different classes. Omit the scores."
        )
    return scorer


def _validate_edit_coverage(edits: Sequence[Edit], dataset: TextDataset) -> dict[str, int]:
    """Count the rows of `dataset` that each edit covers, and warn of zero, a likely mistake."""
    texts = dataset.get_texts()
    covered_counts = count_covered_rows(edits, texts)
    for name, edit in index_edits_by_name(edits).items():
        # An English-only edit is useful as long as some rows are in English.
        if covered_counts[name] and edit.english_only:
            continue
        if skip_reason := edit.get_skip_reason(texts):
            raise InputError(f"Cannot ignore {name} in {dataset.source}: {skip_reason}. Omit it.")
        if not covered_counts[name]:
            hint = "" if name.lower() in EDITS else " Check its spelling."
            warn_user(f"Ignoring {name} changes no row of {dataset.source}.{hint}")
    return covered_counts


def _get_stored_model_options(model: LazyModel) -> dict[str, Any]:
    """Return the options of `model` that are set and that a debiaser file stores."""
    return {name: value for name in STORED_MODEL_OPTIONS if (value := getattr(model.options, name))}


def _add_columns_to_task(
    task: Task, dataset: TextDataset, read_options: ReadOptions, model: LazyModel | None
) -> Task:
    """Store the column names in `task` if the user named any, so that later reads use them."""
    prompt = model.options.prompt if model else None
    has_named_columns = (
        read_options.text
        or read_options.first
        or read_options.second
        or read_options.label
        or read_options.choices
        or (prompt and any(f"{{{field}}}" in prompt for field in dataset.fields))
    )
    if not has_named_columns:
        return task
    return replace(task, columns=tuple(filter(None, (*dataset.fields, read_options.label))))


def load_rows_for_debiaser(
    state: DebiaserState, rows: Any, scores: Any, model: LazyModel | None, load_spec: LoadSpec
) -> ScoredDataset:
    """Read and score rows for a fitted debiaser.

    Args:
        state: The fitted debiaser.
        rows: The rows, as a path or an in-memory table.
        scores: The model's scores, or None to run `model` or to read them from `rows`.
        model: The model. It may be None unless the debiaser ignores cues.
        load_spec: How to read `rows`. The columns and classes stored in `state` are added to it.

    Returns:
        The rows, scored with the ignored cues edited out. `.unedited` has the original scores.

    Raises:
        InputError: If `model` is needed but None, or the classes differ from the fitted ones.
    """
    load_spec = build_debiaser_load_spec(state, load_spec)
    columns = state.task.columns
    if columns and columns[0].isdecimal() and not isinstance(rows, str | Path):
        # Column indices stored from a file without a header do not apply to in-memory tuples.
        load_spec = replace(load_spec, task=replace(state.task, columns=()))
    if state.edits and model is None:
        raise InputError(MODEL_REQUIRED_MESSAGE)
    if model and load_spec.read_options.text not in (None, columns[: state.task.texts]):
        model = replace(model, options=restore_prompt_fields(model.options, state))
    load_spec = replace(
        load_spec, allow_hard_predictions=not state.correction and supports_hard_labels(state.edits)
    )
    scored_rows, scorer = read_or_score_rows(rows, scores, model, load_spec)
    state.validate_classes(scored_rows.model_task.classes, scored_rows.source)
    if load_spec.label_policy == "needed":
        warn_if_single_class(scored_rows)
    if not (state.edits and model):
        return scored_rows
    scorer = scorer or _build_scorer(model, scored_rows, load_spec)
    return rescore_without_cues(
        scored_rows, scorer, state.edits, replace_texts=bool(state.correction)
    )
