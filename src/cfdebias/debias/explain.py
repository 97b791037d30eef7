"""The table of original and debiased predictions that `apply` writes and `explain` returns."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from cfdebias.core.dataset import ScoredDataset, get_default_field_names
from cfdebias.debias.ignore import compute_coverage_masks, format_coverage
from cfdebias.debias.state import DebiaserState, logger
from cfdebias.stats.paired_gain import compute_predicted_classes


def iter_explanations(
    state: DebiaserState, scored_dataset: ScoredDataset
) -> Iterator[pd.DataFrame]:
    """Build the table of predictions in chunks.

    Args:
        state: The fitted debiaser.
        scored_dataset: Rows with the model's scores, after the debiaser's edits.

    Yields:
        The input columns and the prediction columns of consecutive rows. For a row without a
        prediction, the class and its probability are missing values.
    """
    # The class index -1 means "no prediction", and selects the final None.
    class_names = np.array([*scored_dataset.model_task.classes, None], dtype=object)
    query = state.query
    is_labeled = scored_dataset.gold.max() >= 0
    coverage = Counter[str]()
    for chunk, dataset, effects in state.iter_corrected_chunks(scored_dataset):
        unedited_chunk = chunk.unedited
        original_classes = compute_predicted_classes(unedited_chunk.probs)
        debiased_classes = compute_predicted_classes(effects)
        columns = {
            "plain": class_names[original_classes],
            "debiased": class_names[debiased_classes],
            "changed": original_classes != debiased_classes,
        }
        if query:
            bias_probs = query.compute_bias_probs(dataset, state.validation_summary)
            columns["bias"] = class_names[bias_probs.argmax(axis=1)]
        columns["plain_probability"] = _compute_max_probabilities(unedited_chunk.probs)
        if query:
            columns["bias_probability"] = _compute_max_probabilities(bias_probs)
            if not query.uses_bias_model:
                columns["shortcuts"] = _join_names_by_row(
                    query.flags, query.compute_active_mask(dataset).tolist()
                )
        columns["debiased_probability"] = _compute_max_probabilities(
            state.compute_probabilities(effects)
        )
        if state.edits:
            coverage_masks = compute_coverage_masks(state.edits, unedited_chunk.dataset.get_texts())
            columns["edits"] = _join_names_by_row(
                list(coverage_masks), zip(*coverage_masks.values(), strict=True)
            )
            coverage.update({name: sum(mask) for name, mask in coverage_masks.items()})
        yield pd.DataFrame(_get_input_columns(unedited_chunk, is_labeled, columns) | columns)
    if state.edits:
        logger.info("%s", format_coverage(coverage, len(scored_dataset.dataset)))


def _get_input_columns(
    chunk: ScoredDataset, is_labeled: bool, reserved_names: Collection[str]
) -> dict[str, Any]:
    """Return the id, text and label columns of `chunk`.

    Three or more texts keep their field names, with a prefix if the name is in `reserved_names`.
    """
    table = chunk.dataset.table
    field_names = chunk.dataset.fields
    if len(field_names) <= 2:
        field_names = get_default_field_names(len(field_names))
    columns = {"id": table["id"]} if "id" in table else {}
    for index, name in enumerate(field_names):
        column_name = f"text: {name}" if name in ("id", "label", *reserved_names) else name
        columns[column_name] = table[f"text_{index}"]
    if is_labeled:
        columns["label"] = table["label"]
    return columns


def _compute_max_probabilities(probs: Any) -> Any:
    return probs.max(axis=1).round(4)


def _join_names_by_row(names: Sequence[str], masks: Iterable[Sequence[bool]]) -> list[str]:
    """Join the distinct `names` that each of `masks` selects.

    A flag that favors two classes occurs twice in `names`.
    """
    return ["; ".join(dict.fromkeys(compress(names, mask))) for mask in masks]
