"""Lookup of the built-in queries by name, the control query, and the adapter for custom queries."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from cfdebias.core.arrays import Scores
from cfdebias.core.errors import InputError, summarize_error, validate_known_name
from cfdebias.cues.flagged_data import FlaggedDataset
from cfdebias.debias.accuracy_budget import compute_expected_score
from cfdebias.debias.effects import penalize_bias_class
from cfdebias.debias.queries.base import Query
from cfdebias.debias.queries.counterfactual import LogTotalEffect, TotalEffect, TotalIndirectEffect
from cfdebias.debias.queries.guarded_query import GuardedQuery

QUERIES: dict[str, type[Query]] = {
    query_class.name: query_class
    for query_class in (TotalIndirectEffect, TotalEffect, LogTotalEffect, GuardedQuery)
}
MAX_CONTROL_PENALTY = 16.0
PENALTY_STEP = 0.01


class ConstantPenaltyQuery(Query):
    """The control: one penalty `c` on the bias class in every row, without a bias model."""

    name = "control"
    title = "constant penalty"
    strength_grid = np.linspace(0, 8, 33).round(2)
    c: float = 0.0

    def effects(self, dataset: FlaggedDataset) -> Scores:
        return penalize_bias_class(dataset.main, dataset.task.bias_class_index, self.c)

    def match_score_drop(self, dataset: FlaggedDataset, effects: Scores) -> Self:
        """Return a copy with the largest penalty that costs no more on `dataset` than `effects`."""
        min_score = min(
            compute_expected_score(dataset, effects), compute_expected_score(dataset, dataset.main)
        )

        def is_acceptable(penalty: float) -> bool:
            penalized_scores = self.copy_with_strength(penalty).effects(dataset)
            return compute_expected_score(dataset, penalized_scores) >= min_score - 1e-9

        coarse_grid = np.arange(0, MAX_CONTROL_PENALTY, 10 * PENALTY_STEP)[::-1]
        fine_grid = next(filter(is_acceptable, coarse_grid)) + PENALTY_STEP * np.arange(10)
        return self.copy_with_strength(round(float(max(filter(is_acceptable, fine_grid))), 2))


QUERY_TITLES = {name: query_class.title for name, query_class in QUERIES.items()}
QUERY_TITLES[ConstantPenaltyQuery.name] = ConstantPenaltyQuery.title


def get_query_class(name: str) -> type[Query]:
    """Return the built-in query class called `name`.

    Raises:
        InputError: If `name` is not in `QUERIES`.
    """
    validate_known_name("query", name, QUERIES)
    return QUERIES[name]


class CustomQuery(Query):
    """Adapts a user-defined object to the `Query` interface, and validates its output.

    Args:
        name: The name of the query in the settings.
        implementation: An object with `effects(rows)`, and optionally `fit(validation)`, `title`
            and `c`.
    """

    def __init__(self, name: str, implementation: Any) -> None:
        self.name = name
        self.implementation = implementation
        self.title = str(getattr(implementation, "title", name))

    def fit(self, validation: FlaggedDataset) -> Self:
        if hasattr(self.implementation, "fit"):
            self._call_method("fit", validation)
        c = getattr(self.implementation, "c", None)
        self.c = float(c) if isinstance(c, int | float | np.number) else None
        return self

    def effects(self, dataset: FlaggedDataset) -> Scores:
        # Withhold the labels, so that a query cannot score well by reading those of a test set.
        effects = np.asarray(self._call_method("effects", replace(dataset, gold=None)))
        if effects.shape != dataset.main.shape or effects.dtype.kind not in "fiu":
            raise InputError(
                f"The query {self.name} must return numbers of shape {dataset.main.shape}, one for "
                f"each row and class, not {effects.dtype} of shape {effects.shape}."
            )
        if not np.isfinite(effects.max(axis=1)).all():
            raise InputError(
                f"The query {self.name} returned NaN or infinity. Check it for log(0)."
            )
        return effects.astype(np.float64)

    def _call_method(self, method_name: str, dataset: FlaggedDataset) -> Any:
        """Call the user's `method_name` on a copy of `dataset`, whose arrays it may modify."""
        dataset_copy = replace(dataset, main=dataset.main.copy(), bias=dataset.bias.copy())
        try:
            return getattr(self.implementation, method_name)(dataset_copy)
        except Exception as error:  # user code may raise any exception
            raise InputError(
                f"The query {self.name} failed in {method_name}: {type(error).__name__}: "
                f"{summarize_error(error)}. Fix the query, and run the same command again."
            ) from error
