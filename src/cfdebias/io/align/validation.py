"""Plausibility checks of a class mapping, which assume that the model is usually correct."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from cfdebias.core.dataset import ScoredDataset
from cfdebias.core.errors import InputError, warn_user
from cfdebias.core.tasks import normalize_name
from cfdebias.io.align.classes import ClassMapping
from cfdebias.io.options import (
    GOLD_LABELS_OPTION,
    format_gold_labels_option,
    format_name_list,
    format_option,
    suggest_classes,
)
from cfdebias.io.rows.labels import sort_if_numeric
from cfdebias.io.scores.column_names import is_abbreviation

# From this many rows, a model that always predicts the same class is suspicious.
MIN_ROWS_FOR_COLLAPSE_CHECK = 20


def warn_if_single_class(scored_dataset: ScoredDataset) -> None:
    """Warn if the model predicts the same class for every row of `scored_dataset`."""
    probs = scored_dataset.probs
    predictions = probs[~np.isnan(probs[:, 0])].argmax(axis=1)
    if len(predictions) >= MIN_ROWS_FOR_COLLAPSE_CHECK and predictions.min() == predictions.max():
        warn_user(
            f"{scored_dataset.source}: the model predicts one class only, "
            f"{scored_dataset.model_task.classes[predictions[0]]}. Check that it was trained for "
            "this task, that the text fields are in the correct order, and that each score column "
            "belongs to one class, not to a rank (top 1, top 2 and so on)."
        )


def check_class_names_match(
    source: str, column_classes: dict[str, str], label_to_class: dict[str, str]
) -> None:
    """Check whether the predictions may use other names for the gold classes.

    That is suspected if some predicted class is not a gold class and some gold class is never
    predicted. Unless it is an error as described below, it is a warning.

    Args:
        source: Name of the predictions in messages.
        column_classes: Class of each score column.
        label_to_class: Class of each normalized gold label.

    Raises:
        InputError: If no predicted class is a gold class, or one abbreviates a gold class.
    """
    predicted_classes = [column_classes[name] for name in sort_if_numeric(column_classes)]
    gold_classes = set(label_to_class.values())
    extra_classes = [name for name in predicted_classes if name not in gold_classes]
    missing_classes = sorted(gold_classes - set(predicted_classes))
    if not extra_classes or not missing_classes:
        return
    predicted_to_gold = suggest_classes(extra_classes[:100], missing_classes[:100])
    gold_to_predicted = {gold: predicted for predicted, gold in predicted_to_gold.items()}
    labels_option = format_option(
        "--labels", *(predicted_to_gold.get(name, name) for name in predicted_classes)
    )
    gold_labels_option = format_gold_labels_option(
        {label: gold_to_predicted.get(name, name) for label, name in label_to_class.items()}
    )
    message = (
        f"{source} predicts {format_name_list(extra_classes)}, which is not a gold label, and "
        f"never {format_name_list(missing_classes)}. If these are the same classes, pass "
        f"{labels_option} (for {format_name_list(predicted_classes)}), or {gold_labels_option}."
    )
    has_abbreviation = any(
        is_abbreviation(normalize_name(predicted), normalize_name(gold))
        for predicted, gold in predicted_to_gold.items()
    )
    if has_abbreviation or len(extra_classes) == len(predicted_classes):
        raise InputError(f"{message} If they are not, list them unchanged in --labels.")
    warn_user(message)


def check_class_order(
    scored_dataset: ScoredDataset,
    mapping: ClassMapping,
    label_to_class: Mapping[str, str],
    *,
    is_task_inferred: bool,
) -> None:
    """Warn if another class order has a clearly higher accuracy, or if none can be checked.

    Args:
        scored_dataset: The probabilities and gold labels under the current order.
        mapping: The class mapping that produced `scored_dataset`.
        label_to_class: Class of each normalized gold label.
        is_task_inferred: Whether the user specified no task.

    Raises:
        InputError: Instead of the warning, if the task was inferred and the order only assumed.
    """
    classes = scored_dataset.model_task.classes
    source = scored_dataset.source
    order_option = mapping.order_option
    evaluation_mask = (scored_dataset.gold >= 0) & ~np.isnan(scored_dataset.probs[:, 0])
    if not (row_count := int(evaluation_mask.sum())):
        if order_option not in (None, GOLD_LABELS_OPTION):
            warn_user(
                f"The columns of {source} have no names, and there are no gold labels to check "
                "them against, so their order was assumed to be "
                f"{format_name_list(scored_dataset.column_classes.values())}. Specify it with "
                f"{order_option}."
            )
        return
    has_renamed_labels = any(
        label.isdecimal() or normalize_name(name) != label for label, name in label_to_class.items()
    )
    is_matched_by_name = mapping.has_named_columns and not has_renamed_labels and not order_option
    # A challenge set, which has the column "subcase", is designed to have a low accuracy.
    if "subcase" in scored_dataset.dataset.columns or (
        is_matched_by_name and scored_dataset.has_hard_predictions
    ):
        return
    is_error = is_task_inferred and order_option is not None
    correct_counts = _count_correct_by_assignment(scored_dataset, evaluation_mask)
    if not (order := _find_better_order(correct_counts, row_count, margin=2.5 if is_error else 2)):
        return
    best_accuracy = correct_counts[range(len(order)), order].sum() / row_count
    # Matching class names on both sides outweigh the evidence of a weak model, because any binary
    # model below 50% accuracy gains from swapping the classes.
    if is_matched_by_name and best_accuracy < (0.9 if len(order) == 2 else 0.6):
        return
    permutation = {name: classes[i] for name, i in zip(classes, order, strict=True)}
    message = (
        f"{source} is correct on {np.trace(correct_counts) / row_count:.0%} of these rows, but "
        f"would be on {best_accuracy:.0%} with "
        f"{_suggest_order_options(scored_dataset, mapping, label_to_class, permutation)}."
    )
    if is_error:
        raise InputError(f"{message} The class order was only assumed, so specify it.")
    warn_user(f"{message} Check the class order.")


def _count_correct_by_assignment(
    scored_dataset: ScoredDataset, evaluation_mask: NDArray[np.bool_]
) -> NDArray[np.intp]:
    """Count at [i, k] the rows in `evaluation_mask` with prediction i for which k is correct."""
    task = scored_dataset.model_task
    class_count = len(task.classes)
    # The extra gold label is the rest class, for which every class but the bias class is correct.
    label_count = class_count + 1
    flat_indices = scored_dataset.probs.argmax(axis=1) * label_count + scored_dataset.gold
    confusion = np.bincount(
        flat_indices[evaluation_mask], minlength=class_count * label_count
    ).reshape(class_count, -1)
    non_bias_mask = np.arange(class_count) != task.bias_class_index
    return confusion[:, :class_count] + np.outer(confusion[:, class_count], non_bias_mask)


def _find_better_order(
    correct_counts: NDArray[np.intp], row_count: int, margin: float
) -> list[int]:
    """Return the permutation that maximizes `correct_counts`, or [] if its gain may be chance.

    The required gain grows with `margin`, `row_count` and the number of possible permutations.
    """
    class_count = len(correct_counts)
    noise_scale = math.sqrt(row_count * max(1, math.log(class_count) / 2))
    threshold = np.trace(correct_counts) + margin * noise_scale + class_count - 2
    if (
        correct_counts.max(axis=1).sum() < threshold
        or np.count_nonzero(correct_counts.sum(axis=1)) < 2
    ):
        return []
    from scipy.optimize import linear_sum_assignment

    # The diagonal term breaks ties in favor of the permutation with the most fixed points.
    columns, order = linear_sum_assignment(
        correct_counts + np.eye(class_count) / (2 * class_count), maximize=True
    )
    return order.tolist() if correct_counts[columns, order].sum() >= threshold else []


def _suggest_order_options(
    scored_dataset: ScoredDataset,
    mapping: ClassMapping,
    label_to_class: Mapping[str, str],
    permutation: dict[str, str],
) -> str:
    """Format the --labels that applies `permutation`, or the --gold-labels that inverts it."""
    task = scored_dataset.model_task
    options = []
    if mapping.order_option != GOLD_LABELS_OPTION and not (
        mapping.is_ranked and mapping.has_named_columns
    ):
        classes = (permutation[name] for name in scored_dataset.column_classes.values())
        options.append(format_option("--labels", *classes))
    if any(map(str.isdecimal, label_to_class)) or not options:
        inverse = {new: old for old, new in permutation.items()}
        if (scored_dataset.gold == len(task.classes)).any():  # Some gold label is the rest class.
            rest_class = str(task.rest_class)
            inverse = {task.bias_class: rest_class, rest_class: task.bias_class}
        new_classes = {}
        for label, name in label_to_class.items():
            class_name = task.label_by_alias[normalize_name(name)]
            new_classes[label] = inverse.get(class_name, class_name)
        options.append(format_gold_labels_option(new_classes))
    return ", or if the gold labels stand for other classes, with ".join(options)
