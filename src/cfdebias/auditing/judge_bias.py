"""Tests of position bias and length bias in a judge, a model that selects one candidate answer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import stats

from cfdebias.auditing.association import Mask
from cfdebias.core.choices import ChoiceMapping
from cfdebias.core.dataset import ScoredDataset

# Significance level of each of the two tests.
SIGNIFICANCE_LEVEL = 0.025

# The test results under the keys "position" and "length".
JudgeBiases = dict[str, dict[str, Any]]


def measure_judge_biases(data: ScoredDataset, choices: ChoiceMapping) -> JudgeBiases:
    """Test whether a judge's accuracy depends on the position or length of the correct answer.

    Args:
        data: Labeled rows with the judge's probabilities.
        choices: The fields that hold the candidate answers, and the class of each.

    Returns:
        For "position" and "length", the row count (`rows`) and the `accuracy` in percent of each
        group, and the p-value `p` of a chi-squared test. Rows are grouped by the field of the
        correct answer, and by whether the correct answer is the "longest" or a "shorter" one.
    """
    correct_mask = data.probs.argmax(axis=1) == data.gold
    # `gold_mask` and `lengths` have shape [rows, choices].
    gold_mask = data.gold[:, None] == np.array(choices.class_indices)
    lengths = np.array(
        [list(map(len, data.dataset.get_field_texts(index))) for index in choices.field_indices]
    ).T
    # NaN where the label is a tie.
    gold_lengths = np.fmax.reduce(np.where(gold_mask, lengths, np.nan), axis=1)
    max_other_lengths = np.where(gold_mask, 0, lengths).max(axis=1)
    field_names = [data.dataset.fields[index] for index in choices.field_indices]
    position_masks = dict(zip(field_names, gold_mask.T, strict=True))
    length_masks = {
        "longest": gold_lengths > max_other_lengths,
        "shorter": gold_lengths < max_other_lengths,
    }
    return {
        "position": _compare_group_accuracies(position_masks, correct_mask),
        "length": _compare_group_accuracies(length_masks, correct_mask),
    }


def _compare_group_accuracies(group_masks: dict[str, Mask], correct_mask: Mask) -> dict[str, Any]:
    """Test whether the mean of `correct_mask` differs between the non-empty `group_masks`."""
    correct_masks = {group: correct_mask[mask] for group, mask in group_masks.items() if mask.any()}
    contingency_table = np.array([[mask.sum(), (~mask).sum()] for mask in correct_masks.values()])
    is_testable = len(contingency_table) > 1 and contingency_table.sum(axis=0).all()
    return {
        "rows": {group: len(mask) for group, mask in correct_masks.items()},
        "accuracy": {group: float(100 * mask.mean()) for group, mask in correct_masks.items()},
        "p": float(stats.chi2_contingency(contingency_table).pvalue) if is_testable else 1.0,
    }


def find_significant_biases(biases: JudgeBiases) -> list[str]:
    """Return the names of the `biases` ("position", "length") whose tests are significant."""
    return [name for name, result in biases.items() if result["p"] <= SIGNIFICANCE_LEVEL]


def describe_judge_biases(biases: JudgeBiases) -> Iterator[str]:
    """Yield a report paragraph for each of `biases`, with its p-value and group accuracies."""
    for name, result in biases.items():
        accuracies = [
            f"{accuracy:.1f}% of {result['rows'][group]:,} rows ({group})"
            for group, accuracy in result["accuracy"].items()
        ]
        verb = "go with" if name in find_significant_biases(biases) else "are not shown to go with"
        yield (
            f"Its mistakes {verb} the right answer's {name} (p = {result['p']:.1g}). It is right "
            f"on {', and '.join(accuracies) or 'no such rows'}."
        )
