"""The `Query` interface: an inference method that corrects a model's scores."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from cfdebias.core.arrays import FloatArray, Probs, Scores
from cfdebias.core.tasks import Task
from cfdebias.cues.flagged_data import FlaggedDataset
from cfdebias.cues.flags import FlagMask
from cfdebias.debias.options import DebiaserOptions, TrainingDataSource

# The statistics of the validation rows that a debiaser stores.
ValidationSummary = Mapping[str, Any]


class QueryVariant(NamedTuple):
    """One configuration in which the workflow fits a query.

    Attributes:
        features: The name of the bias model's feature set.
        rule: The name of the strength rule.
        query: The unfitted query.
        is_primary: Whether the tables show this variant, and it is scored in detail.
    """

    features: str
    rule: str
    query: "Query"
    is_primary: bool


class Query:
    """An inference method, which predicts the class with the largest effect.

    A subclass must define `name`, `title` and `effects`. Any attributes that its `fit` sets must be
    JSON-serializable, because they are stored in the debiaser file.

    Attributes:
        name: The identifier used in options and files.
        title: The display name.
        option_names: The fields of `DebiaserOptions` that the query reads.
        uses_bias_model: Whether the query needs bias model probabilities.
        features: The default feature set of the bias model.
        strength_rules: The names of the rules that can select `c`, with the default first.
        strength_grid: The values of `c` on the trade-off curve.
        file_version: The lowest version of the debiaser file that can represent the query.
        flags: The specs of the shortcuts that the query corrects.
        c: The correction strength, or None if no single number describes it.
        budget: The largest validation loss, in points, at which the query can still be saved.
    """

    name: str
    title: str
    option_names: ClassVar[tuple[str, ...]] = ("features",)
    uses_bias_model: ClassVar[bool] = True
    features: ClassVar[str] = "as_released"
    strength_rules: ClassVar[tuple[str, ...]] = ("own",)
    strength_grid: ClassVar[FloatArray] = np.empty(0)
    file_version: int = 3
    flags: Sequence[str] = ()
    c: float | None = None
    budget: float = 0

    # Fitting

    @classmethod
    def from_options(
        cls, options: DebiaserOptions, training_source: TrainingDataSource | None = None
    ) -> Self:
        """Build an unfitted query from `options`, which may later read `training_source`."""
        return cls()

    @classmethod
    def build_variants(cls, options: DebiaserOptions) -> list[QueryVariant]:
        """Return the variants that the workflow fits. Its settings specify all of `options`."""
        return [
            QueryVariant(
                cls.features, cls.strength_rules[0], cls.from_options(options), is_primary=True
            )
        ]

    def get_required_columns(self, task: Task | None) -> Sequence[str]:
        """Return the columns to read besides the texts. `task` is None if it is not yet known."""
        return ()

    def fit(self, validation: FlaggedDataset) -> Self:
        """Fit the query in place on the `validation` rows, and return it."""
        return self

    def iter_warnings(self, validation: FlaggedDataset) -> Iterator[str]:
        """Yield warnings about the fit on the `validation` rows."""
        yield from ()

    def get_favored_class(self) -> str | None:
        """Return the class that the query penalizes: the bias class of a task that has none."""
        return None

    # Prediction

    def effects(self, dataset: FlaggedDataset) -> Scores:
        """Compute the corrected scores of `dataset`, of shape [rows, classes]."""
        raise NotImplementedError

    def compute_active_mask(self, dataset: FlaggedDataset) -> FlagMask:
        """Return whether each flag corrects each row of `dataset`, in shape [rows, flags]."""
        return dataset.get_flag_mask(self.flags)

    def copy_with_strength(self, c: float) -> Self:
        """Return a copy of the query with the correction strength `c`."""
        query = copy.copy(self)
        query.c = c
        return query

    def compute_bias_probs(self, dataset: FlaggedDataset, summary: ValidationSummary) -> Probs:
        """Return the class probabilities that the shortcuts alone imply.

        Args:
            dataset: The rows to score.
            summary: The debiaser's validation summary.
        """
        return dataset.bias

    # Reporting and serialization

    def compute_held_out_effects(self, validation: FlaggedDataset) -> Scores:
        """Compute the effects with which the fit is evaluated on its own `validation` rows."""
        return self.effects(validation)

    def summarize_validation(self, validation: FlaggedDataset) -> dict[str, Any]:
        """Return the query's entries for the debiaser's summary of the `validation` rows."""
        return {}

    def describe_fit(self, features: str, summary: ValidationSummary) -> str:
        """Describe the fit for a terminal, given the feature set `features` and the `summary`."""
        return f"{self.name} with the {features} bias model. "

    def get_fit_arguments(self, features: str, summary: ValidationSummary) -> dict[str, Any]:
        """Return the `Debiaser` arguments that repeat the fit with `features` and `summary`."""
        return {"query": self.name, "features": features}

    def to_dict(self, classes: Sequence[str]) -> dict[str, Any]:
        """Return the query's entries for the debiaser file of a model with `classes`."""
        return {"state": vars(self)}

    @classmethod
    def from_dict(cls, content: Mapping[str, Any], classes: Sequence[str]) -> Self:
        """Restore a query from the `content` of the debiaser file of a model with `classes`."""
        query = cls()
        vars(query).update(content["state"])
        return query
