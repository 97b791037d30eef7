"""The public `probe` function, and the part that it shares with `cfdebias probe`."""

from dataclasses import replace
from random import Random
from typing import Any, Unpack

from cfdebias.core.choices import ChoiceMapping
from cfdebias.core.errors import InputError
from cfdebias.core.progress import show_progress_bar
from cfdebias.core.scorer import TextRow
from cfdebias.debias.options import NameListOption
from cfdebias.edits.choices import CHOICE_EDITS
from cfdebias.edits.ignore import parse_edit_names, resolve_edits
from cfdebias.io import LoadSpec, ModelInputRows
from cfdebias.probing.call_budget import (
    CALLS_PER_MEASURED_TRIAL,
    MAX_CALLS,
    shuffle_distinct_indices,
    validate_max_calls,
)
from cfdebias.probing.gate import validate_max_flips
from cfdebias.probing.search import Probe, ProbeConfig, run_probe
from cfdebias.probing.trials import RANGE_SAMPLE_SIZE
from cfdebias.scorers.arguments import CommonOptions
from cfdebias.scorers.loading import LazyModel, build_model_and_load_spec


def probe(
    rows: Any,
    model: Any,
    against: Any = None,
    *,
    edits: NameListOption = None,
    max_flips: float | None = None,
    max_calls: int = MAX_CALLS,
    seed: int = 0,
    **common: Unpack[CommonOptions],
) -> Probe:
    """Find a classifier's shortcuts without labels, by running it on perturbed copies of `rows`.

    Args:
        rows: The rows to perturb, in any form that `Debiaser` accepts. Labels are optional.
        model: The classifier, in any form that `Debiaser` accepts. Saved scores cannot be used.
        against: Reference rows from an earlier period, which enable the search for drifted
            features. They need no labels.
        edits: The perturbations to test: built-in names such as "gender", paths of word lists, or
            "module:function". The default is all built-in perturbations that apply.
        max_flips: A limit on the flip rate, in percent, which turns the probe into a gate. The
            gate samples until it can decide whether any perturbation exceeds the limit.
        max_calls: The maximum number of texts to send to the model.
        seed: The seed for sampling rows and perturbations.
        **common: Options for reading the rows and running the model, as for `audit`.

    Returns:
        The result, with four DataFrames whose rates are in percent. `.edits` has the flip rate of
        each label-preserving perturbation. `.terms` has the mean score for each name, place or
        identity term, substituted into the same rows. `.cues` has the words and phrases that the
        predictions depend on. `.broken` has the drifted features: those that agreed with the rest
        of the text in `against`, and no longer do in `rows`.

        With `max_flips`, `.gate.verdict` is "passed", "failed" or "undecided", and `.gate.reason`
        explains the verdict.

    Raises:
        InputError: If an input cannot be read, or an argument is invalid. A failed gate raises no
            error.

    Examples:
        >>> def classify_texts(texts):
        ...     return ["spam" if "free" in text.lower() else "mail" for text in texts]
        >>> rows = [f"Get {i} {'free' if i % 3 else 'more'}" for i in range(60)]
        >>> probe(rows, classify_texts).cues[["name", "favours", "inserted", "deleted"]]
           name favours  inserted  deleted
        0  free    spam     100.0    100.0
    """
    lazy_model, load_spec = build_model_and_load_spec(model, common)
    return probe_model(
        rows,
        lazy_model,
        load_spec,
        against=against,
        edit_names=edits,
        max_flips=max_flips,
        max_calls=max_calls,
        seed=seed,
    )


def probe_model(
    rows: Any,
    model: LazyModel | None,
    load_spec: LoadSpec,
    *,
    against: Any,
    edit_names: NameListOption,
    max_flips: float | None,
    max_calls: int,
    seed: int,
) -> Probe:
    """Run the probe for both `probe` and `cfdebias probe`.

    Args:
        rows: The rows to edit, as a path or an in-memory table.
        model: The model to probe.
        load_spec: How to read `rows` and `against`.
        against: Reference rows for the drift search, or None.
        edit_names: The edits to test, or None for the built-in ones.
        max_flips: The gate's limit on the flip rate in percent, or None for no gate.
        max_calls: The maximum number of texts to send to the model.
        seed: The seed for sampling rows and edits.

    Returns:
        The result, as `probe` describes it.

    Raises:
        InputError: If `model` is None, or `rows` and `against` differ in their number of texts.
    """
    if model is None:
        raise InputError("probe runs the model on edited texts. Pass a model.")
    validate_max_calls(max_calls)
    validate_max_flips(max_flips)
    # A debiaser stores the columns and the choices that it was fitted with.
    resolved_spec = model.resolve_load_spec(load_spec)
    read_options = resolved_spec.read_options
    class_by_field = read_options.choices
    requested_names = [] if edit_names is None else parse_edit_names(edit_names)
    # Choice edits need the model's classes. The others are resolved before the model loads.
    choice_edit_names = []
    edits = []
    for name in requested_names:
        if class_by_field and name.lower() in CHOICE_EDITS:
            choice_edit_names.append(name)
        else:
            edits.append(resolve_edits([name], None, read_options.encoding)[0])
    reference_dataset = None
    if against is not None:
        unlabeled_options = replace(read_options, label=None, id=None)
        reference_spec = replace(resolved_spec, read_options=unlabeled_options)
        reference_dataset = ModelInputRows(against, reference_spec).select_rows_to_score()

    def sample_initial_texts(texts: list[TextRow]) -> list[TextRow]:
        """Select the `texts` that the probe scores first, so class inference costs no call."""
        indices = shuffle_distinct_indices(texts, Random(seed))[:RANGE_SAMPLE_SIZE]
        return [texts[index] for index in indices]

    labeled_rows, scorer, used_call_count = model.open_scorer(
        rows, replace(load_spec, allow_hard_predictions=True), sample_initial_texts
    )
    dataset = labeled_rows.dataset
    if reference_dataset is not None and len(reference_dataset.fields) != len(dataset.fields):
        raise InputError(
            "The rows and --against differ in their number of texts per row. Check the text "
            "columns of both."
        )
    choices = None
    if class_by_field:
        choices = ChoiceMapping.from_names(class_by_field, dataset.fields, scorer.classes)
    edits += resolve_edits(choice_edit_names, choices)
    config = ProbeConfig(
        edits=edits or None,
        choices=choices,
        reference=reference_dataset,
        max_flips=max_flips,
        max_calls=max_calls,
        seed=seed,
    )
    task = labeled_rows.class_mapping.scored_task
    call_bound = count_max_probe_calls(
        len(dataset),
        requested_names,
        max_calls,
        is_plain_judge=bool(choices) and against is None and max_flips is None,
    )
    with show_progress_bar("Probing (upper bound)", call_bound - used_call_count) as progress_bar:
        return run_probe(scorer, task, dataset, labeled_rows.gold, config, progress_bar.update)


def count_max_probe_calls(
    row_count: int, edit_names: list[str], max_calls: int, *, is_plain_judge: bool
) -> int:
    """Bound the calls of a probe, for its progress bar and for `--dry-run`.

    A judge scores each row twice, plus one trial of each choice edit. Any other search, and a gate
    on a nondeterministic model, may use all of `max_calls`.

    Args:
        row_count: The number of rows, with or without duplicates.
        edit_names: The requested edits, or an empty list for the default ones.
        max_calls: The call budget.
        is_plain_judge: Whether the probe has `choices`, and neither a gate nor reference rows.

    Returns:
        The maximum number of texts that the probe scores.
    """
    if not is_plain_judge or set(edit_names) - set(CHOICE_EDITS):
        return max_calls
    edit_count = len(edit_names or CHOICE_EDITS)
    return min(max_calls, row_count * (2 + CALLS_PER_MEASURED_TRIAL * edit_count))
