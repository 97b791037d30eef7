"""Selection of the shortcuts to correct: a task's defaults, requested specs, or audit findings."""

import csv
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from cfdebias.core.arrays import Scores, clipped_log
from cfdebias.core.errors import InputError, format_unknown_name, validate_known_name
from cfdebias.core.tasks import Task
from cfdebias.cues.class_counts import FlagClassCounts, load_builtin_counts
from cfdebias.cues.flagged_data import FlaggedDataset
from cfdebias.cues.flags import ALL_ROWS_FLAG, WHITESPACE_RUN, get_group_columns, parse_flag
from cfdebias.debias.options import NameListOption
from cfdebias.debias.queries.guarded import DEFAULT_TOLERANCE, ConditionalLogitAdjustment, Shortcut

if TYPE_CHECKING:
    from cfdebias.auditing.model_audit import ModelAudit

AUTO = "auto"
# Separates a flag from the class to correct, as in word:no->contradiction.
CLASS_SEPARATOR = "->"
FOLD_COUNT = 5
# Roughly the largest excess false-positive rate, in points, of a real model on a natural cue.
MAX_NATURAL_EXCESS_ERROR = 20
FLAG_ALIASES = {"overlap": "overlap_all"}


def parse_shortcut_specs(names: NameListOption) -> list[str] | None:
    """Parse and validate the value of the `shortcuts` option.

    Args:
        names: A sequence or comma-separated string of flag specs, each optionally followed by
            `->CLASS`, or `auto`.

    Returns:
        The distinct specs with aliases resolved, `[AUTO]`, or None if `names` is None.

    Raises:
        InputError: If `names` is empty, combines `auto` with specs, or contains an invalid spec.
    """
    if names is None:
        return None
    if isinstance(names, str):
        names = next(csv.reader([WHITESPACE_RUN.sub(" ", names)], skipinitialspace=True))
    names = [str(name).strip() for name in names]
    if [name.lower() for name in names] == [AUTO]:
        return [AUTO]
    if not names or AUTO in names:
        raise InputError("Pass shortcuts as auto alone, or as a list of one or more names.")
    names = [name if ":" in name or CLASS_SEPARATOR in name else name.lower() for name in names]
    specs = list(dict.fromkeys(FLAG_ALIASES.get(name, name) for name in names))
    for spec in specs:
        parse_flag(
            spec if get_group_columns([spec]) else spec.partition(CLASS_SEPARATOR)[0].strip()
        )
    return specs


def iter_specs_with_classes(specs: Sequence[str], task: Task) -> Iterator[tuple[str, str | None]]:
    """Split off the `->CLASS` suffix of each spec.

    Args:
        specs: The output of `parse_shortcut_specs`. A group value may itself contain `->`.
        task: The task that defines the class names.

    Yields:
        The flag spec, and the class name or None.

    Raises:
        InputError: If the suffix of a spec that is not a group spec is not a label of `task`.
    """
    for spec in specs:
        class_names = (name for name in task.label_names if spec.endswith(CLASS_SEPARATOR + name))
        if favored_class := next(class_names, None):
            yield spec.removesuffix(CLASS_SEPARATOR + favored_class).strip(), favored_class
        elif CLASS_SEPARATOR in spec and not get_group_columns([spec]):
            raise InputError(
                format_unknown_name("class", spec.partition(CLASS_SEPARATOR)[2], task.classes)
            )
        else:
            yield spec, None


def select_shortcuts(
    specs: Sequence[str], validation: FlaggedDataset, counts: FlagClassCounts | None = None
) -> list[Shortcut]:
    """Build the unfitted shortcuts for a list of specs.

    A shortcut's weights come from the class counts if these include its flag. Otherwise they are
    estimated from the model, as they always are for an audit finding or a spec with a class.

    Args:
        specs: The output of `parse_shortcut_specs`. `[AUTO]` runs an audit of `validation`.
        validation: The validation rows.
        counts: Class counts of the training rows. None selects the task's bundled counts.

    Raises:
        InputError: If a shortcut does not apply to the rows, or needs labels that they lack.
    """
    if AUTO in specs:
        from cfdebias.auditing.model_audit import run_audit

        _require_labels(validation, "Finding shortcuts")
        return build_shortcuts_from_audit(run_audit(validation))
    counts = counts or load_builtin_counts(validation.task.name)
    shortcuts = []
    for spec, favored_class in iter_specs_with_classes(specs, validation.task):
        if parse_flag(spec).needs_pairs and validation.task.texts == 1:
            raise InputError(f"The shortcut {spec} compares two texts, and these rows have one.")
        if counts and spec in counts.counts_by_flag and not favored_class:
            shortcuts.append(Shortcut.from_counts(spec, counts, validation.classes))
        else:
            _require_labels(validation, f"Measuring {spec}")
            shortcuts.append(_measure_shortcut(spec, favored_class, validation))
    return shortcuts


def _require_labels(validation: FlaggedDataset, operation: str) -> None:
    if validation.gold is None:
        raise InputError(
            f"{operation} needs gold labels. Pass their column to --label (y= in Python)."
        )


def _measure_shortcut(spec: str, favored_class: str | None, validation: FlaggedDataset) -> Shortcut:
    """Build the shortcut for `spec` from the model's errors on `validation`.

    If `favored_class` is None, it is the class whose excess false-positive rate has the largest
    lower confidence bound.
    """
    from scipy import sparse

    from cfdebias.auditing import association, class_bias

    predictions = association.LabeledPredictions.from_flagged_dataset(validation)
    classes = validation.classes
    if parse_flag(spec).name == ALL_ROWS_FLAG:
        favored_class = (
            favored_class or classes[class_bias.compute_class_rate_gaps(predictions).argmax()]
        )
        return Shortcut(ALL_ROWS_FLAG, favored_class, tolerance=100)
    flag_matrix = sparse.csc_array(validation.get_flag_mask([spec]))
    if not flag_matrix.nnz:
        raise InputError(f"No validation row has the shortcut {spec}. Check its spelling.")
    lower_bounds = association.add_false_positive_rates(
        association.count_false_positives(flag_matrix, predictions, only_testable=False)
    )["low"]
    favored_class = favored_class or classes[lower_bounds.argmax()]
    validate_known_name("class", favored_class, classes)
    tolerance = _compute_tolerance(lower_bounds[classes.index(favored_class)])
    return Shortcut(spec, favored_class, tolerance=tolerance)


def build_shortcuts_from_audit(audit: "ModelAudit") -> list[Shortcut]:
    """Build an optional shortcut for each finding of `audit`.

    A class that is over-predicted in all rows gets the tolerance 100, because correcting it
    necessarily lowers the accuracy on that class.
    """
    return [
        Shortcut(
            finding.flag,
            finding.favours,
            tolerance=100 if finding.shuns else _compute_tolerance(finding.low),
            is_optional=True,
        )
        for finding in audit.shortcuts.itertuples()
    ]


def _compute_tolerance(min_excess_error: float) -> float:
    """Return a larger tolerance for a stronger shortcut, whose removal costs more aligned rows.

    `min_excess_error` is the lower confidence bound of the excess false-positive rate, in points.
    """
    return max(DEFAULT_TOLERANCE, float(np.floor(min_excess_error - MAX_NATURAL_EXCESS_ERROR)))


def compute_cross_fitted_effects(validation: FlaggedDataset, tolerance: float | None) -> Scores:
    """Compute out-of-fold effects of automatically detected shortcuts.

    The shortcuts for each fold are detected and fitted on the other folds. Duplicate rows are
    assigned to the same fold.

    Args:
        validation: Labeled rows.
        tolerance: The tolerance of all shortcuts, or None for each shortcut's default.

    Returns:
        An array of shape [rows, classes].
    """
    from cfdebias.auditing.model_audit import run_audit

    duplicate_ids = validation.get_duplicate_ids()
    effects = clipped_log(validation.main)
    fold_ids = (
        np.random.default_rng(0).permutation(duplicate_ids.max() + 1)[duplicate_ids] % FOLD_COUNT
    )
    for fold_id in np.unique(fold_ids) if fold_ids.any() else ():
        train_mask = fold_ids != fold_id
        test_indices = np.flatnonzero(~train_mask)
        shortcuts = build_shortcuts_from_audit(run_audit(validation, row_mask=train_mask))
        # Cache the masks on the whole dataset, so that each is computed once for all folds.
        validation.get_flag_mask([shortcut.flag for shortcut in shortcuts])
        query = ConditionalLogitAdjustment(shortcuts, tolerance)
        query.fit(validation.select_rows(np.flatnonzero(train_mask)))
        effects[test_indices] = query.effects(validation.select_rows(test_indices))
    return effects
