"""Queries that subtract a bias model with strength c, and the rules that select c.

TIE and TE are the paper's queries, and log-TE is an extension. The paper's rules for c,
`as_written` and `as_released`, need no labels. The `budget` rule bounds the validation loss, and
stops before a class becomes unreachable: impossible to predict at any model confidence.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from cfdebias.core.arrays import Probs, Scores, clipped_log, softmax
from cfdebias.core.errors import InputError, validate_known_name
from cfdebias.core.task_metadata import get_task_metadata
from cfdebias.cues.flagged_data import FlaggedDataset
from cfdebias.debias.accuracy_budget import compute_expected_score, is_within_budget
from cfdebias.debias.effects import fuse, log_total_effect, total_effect, total_indirect_effect
from cfdebias.debias.options import DebiaserOptions, TrainingDataSource
from cfdebias.debias.queries.base import Query, QueryVariant, ValidationSummary

STRENGTH_RULES = ("as_released", "as_written", "off", "budget")
# The validation loss that the `budget` rule allows, in points.
DEFAULT_BUDGET = 0.5
STRENGTH_STEP = 0.01
PAPER_FEATURES = ("as_released", "as_written")

# Maps main model probabilities, bias model probabilities and c to effects.
EffectFormula = Callable[[Probs, Probs, float], Scores]


def minimize_kl_divergence(
    target_probs: Probs, compute_counterfactual: Callable[[float], Scores]
) -> float:
    """Select c by the `as_written` rule, which minimizes the divergence of the paper's section 3.3.

    Args:
        target_probs: The factual distribution of each row, of shape [rows, classes].
        compute_counterfactual: Maps c to counterfactual logits of the same shape.

    Returns:
        The c in [-30, 30] with the smallest mean KL divergence.
    """
    from scipy.optimize import minimize_scalar

    def kl_divergence(c: float) -> float:
        log_ratios = clipped_log(target_probs) - clipped_log(softmax(compute_counterfactual(c)))
        return float((target_probs * log_ratios).sum(axis=1).mean())

    return float(minimize_scalar(kl_divergence, bounds=(-30, 30), options={"xatol": 1e-6}).x)


def compute_released_gradient(c: float, scores: Scores, bias_probs: Probs) -> float:
    """Differentiate the loss of the authors' released code with respect to `c`.

    With z = `scores` and Pb = `bias_probs`, the loss is the mean over rows and classes of
    Pb · log(Pb / softmax(log σ(c + z))).
    """
    sigmoid = 1 / (1 + np.exp(-(c + scores)))
    probs = sigmoid / sigmoid.sum(axis=1, keepdims=True)
    return float(((probs - bias_probs) * (1 - sigmoid)).mean())


def fit_strength_with_adam(scores: Scores, bias_probs: Probs) -> float:
    """Select c by the `as_released` rule: 16 epochs of Adam at a learning rate of 1e-4.

    The optimization does not converge, so the result depends on the number of rows.

    Args:
        scores: The factual scores, of shape [rows, classes].
        bias_probs: Bias model probabilities, of the same shape.
    """
    rng = np.random.default_rng(0)
    c = 1 / scores.shape[1]
    first_moment = second_moment = 0.0
    step = 0
    for _ in range(16):
        shuffled_indices = rng.permutation(len(scores))
        for start in range(0, len(scores), 64):
            batch_indices = shuffled_indices[start : start + 64]
            gradient = compute_released_gradient(
                c, scores[batch_indices], bias_probs[batch_indices]
            )
            step += 1
            first_moment = 0.9 * first_moment + 0.1 * gradient
            second_moment = 0.999 * second_moment + 0.001 * gradient**2
            denominator = (second_moment / (1 - 0.999**step)) ** 0.5 + 1e-8
            c -= 1e-4 * (first_moment / (1 - 0.9**step)) / denominator
    return float(c)


def find_unreachable_strength(
    formula: EffectFormula,
    most_confident_probs: Probs,
    bias_probs: Probs,
    strength_range: tuple[float, float],
) -> float | None:
    """Find by bisection the weakest c at which some class cannot be predicted for some row.

    Args:
        formula: The query's formula.
        most_confident_probs: Array of shape [classes, classes], whose row k is the main model
            output that is most favorable to class k.
        bias_probs: Bias model probabilities, of shape [rows, classes].
        strength_range: The weakest and the strongest c to search.

    Returns:
        That strength, or None if all classes are reachable throughout `strength_range`.
    """
    unique_bias_probs = np.unique(bias_probs, axis=0)

    def is_reachable(class_index: int, c: float) -> bool:
        effects = formula(most_confident_probs[class_index], unique_bias_probs, c)
        return bool((effects.argmax(axis=1) == class_index).all())

    weakest_c, end_c = strength_range
    limit = None
    for class_index, probs in enumerate(most_confident_probs):
        # Skip a class that the model never predicts, or that outlasts the limit found so far.
        if probs.argmax() != class_index or is_reachable(class_index, end_c):
            continue
        reachable_c = weakest_c
        while abs(reachable_c - end_c) > 1e-6:
            midpoint = (reachable_c + end_c) / 2
            if is_reachable(class_index, midpoint):
                reachable_c = midpoint
            else:
                end_c = midpoint
        limit = end_c
    return limit


def compute_max_observed_probs(main_probs: Probs) -> Probs:
    """Return for each class the distribution with its best odds in `main_probs` over each other.

    The result has the shape [classes, classes].
    """
    log_probs = clipped_log(main_probs)
    return softmax(
        np.array([(log_probs - log_probs[:, [k]]).min(axis=0) for k in range(main_probs.shape[1])])
    )


class CounterfactualQuery(Query):
    """Base class of the queries that subtract a bias model with strength `c`.

    Args:
        sharpness: The name of a strength rule, or the value of `c`. None selects the default rule.
        budget: The acceptable validation loss, in points. None selects `DEFAULT_BUDGET`.

    Raises:
        InputError: If `budget` is out of range, or `sharpness` is invalid for the query.
    """

    formula: ClassVar[EffectFormula]
    option_names = ("features", "sharpness", "budget")
    file_version = 1
    strength_rules: ClassVar[tuple[str, ...]] = STRENGTH_RULES
    c: float

    def __init__(self, sharpness: str | float | None = None, budget: float | None = None) -> None:
        rule = self.strength_rules[0] if sharpness is None else sharpness
        self.sharpness = rule if isinstance(rule, str) else float(rule)
        self.budget = DEFAULT_BUDGET if budget is None else float(budget)
        if not 0 <= self.budget <= 100:
            raise InputError(f"The budget must be from 0 to 100 points, not {budget}.")
        if isinstance(rule, str):
            validate_known_name("sharpness rule", rule, STRENGTH_RULES)
            if rule not in self.strength_rules:
                raise InputError(
                    f"The paper defines sharpness {rule} for tie and te only. "
                    f"With {self.name}, use {', '.join(self.strength_rules)} or a number."
                )
        elif not np.isfinite(rule):
            raise InputError(f"Sharpness must be a finite number, not {rule}.")

    def effects(self, dataset: FlaggedDataset) -> Scores:
        return type(self).formula(dataset.main, dataset.bias, self.c)

    def fit(self, validation: FlaggedDataset) -> Self:
        rule = self.sharpness
        solvers = {
            "as_released": self.compute_c_as_released,
            "as_written": self.compute_c_as_written,
            "off": self.compute_c_off,
            "budget": self.compute_c_budget,
        }
        self.c = solvers[rule](validation) if isinstance(rule, str) else rule
        return self

    @classmethod
    def from_options(
        cls, options: DebiaserOptions, training_source: TrainingDataSource | None = None
    ) -> Self:
        return cls(options.sharpness, options.budget)

    @classmethod
    def build_variants(cls, options: DebiaserOptions) -> list[QueryVariant]:
        """Return a variant for each strength rule and feature set.

        The paper's queries take their feature set and primary rule from `options`. Other queries
        use their defaults, plus `options.features` if that is not one of the paper's feature sets.
        """
        requested_features = str(options.features)
        primary_rule = options.sharpness
        feature_sets = [requested_features]
        if cls.features not in PAPER_FEATURES:
            primary_rule = cls.strength_rules[0]
            feature_sets = [cls.features]
            if requested_features not in (*PAPER_FEATURES, cls.features):
                feature_sets.append(requested_features)
        return [
            QueryVariant(features, rule, cls(rule, options.budget), is_primary=rule == primary_rule)
            for features in feature_sets
            for rule in cls.strength_rules
        ]

    def summarize_validation(self, validation: FlaggedDataset) -> dict[str, Any]:
        results = {}
        for rule in self.strength_rules:
            query = (
                self if rule == self.sharpness else type(self)(rule, self.budget).fit(validation)
            )
            score = compute_expected_score(validation, query.effects(validation))
            results[rule] = {"c": query.c, "score": round(score, 4)}
        return {"rules": results}

    def describe_fit(self, features: str, summary: ValidationSummary) -> str:
        return (
            f"{self.name} with the {features} bias model: "
            f"c = {self.c:.3f} (sharpness {self.sharpness}). "
        )

    def get_fit_arguments(self, features: str, summary: ValidationSummary) -> dict[str, Any]:
        return {
            **super().get_fit_arguments(features, summary),
            "sharpness": self.sharpness,
            "budget": self.budget,
        }

    def to_dict(self, classes: Sequence[str]) -> dict[str, Any]:
        return {"sharpness": self.sharpness, "budget": self.budget, "c": self.c}

    @classmethod
    def from_dict(cls, content: Mapping[str, Any], classes: Sequence[str]) -> Self:
        return cls(content["sharpness"], content["budget"]).copy_with_strength(float(content["c"]))

    def get_strength_range(self, class_count: int) -> tuple[float, float]:
        """Return the weakest c for `class_count` classes, and a c that is far too strong."""
        return 0.0, 8.0

    def get_most_confident_probs(self, main_probs: Probs) -> Probs:
        """Return for each class of `main_probs` the model output that favors it most."""
        return np.eye(main_probs.shape[1])

    def find_strength_limit(self, dataset: FlaggedDataset) -> float | None:
        """Return the weakest c that makes a class unreachable for a row of `dataset`, if any."""
        return find_unreachable_strength(
            type(self).formula,
            self.get_most_confident_probs(dataset.main),
            dataset.bias,
            self.get_strength_range(len(dataset.classes)),
        )

    def compute_c_as_released(self, validation: FlaggedDataset) -> float:
        """Fit c on `validation` as the authors' released code does."""
        raise NotImplementedError

    def compute_c_as_written(self, validation: FlaggedDataset) -> float:
        """Fit c on `validation` as the paper describes."""
        raise NotImplementedError

    def compute_c_off(self, validation: FlaggedDataset) -> float:
        """Return the constant c that applies if no strength is fitted on `validation`."""
        return 1.0

    def compute_c_budget(self, validation: FlaggedDataset) -> float:
        """Strengthen c until the upper bound of the loss on `validation` would exceed `budget`."""
        weakest_c, strongest_c = self.get_strength_range(len(validation.classes))
        limit = self.find_strength_limit(validation)
        end_c = strongest_c if limit is None else limit
        best_c = round(weakest_c, 2)
        step = np.copysign(STRENGTH_STEP, end_c - weakest_c)
        for c in np.arange(weakest_c, end_c, step).round(2):
            effects = self.copy_with_strength(c).effects(validation)
            if (
                not is_within_budget(validation, effects, self.budget)
                or abs(c - end_c) < STRENGTH_STEP / 10
            ):
                break
            best_c = float(c)
        return best_c

    def iter_warnings(self, validation: FlaggedDataset) -> Iterator[str]:
        weakest_c = self.get_strength_range(len(validation.classes))[0]
        row_count = len(validation)
        if self.sharpness == "budget" and self.c == round(weakest_c, 2):
            yield (
                f"The budget allows {self.name} no more than its weakest c. Raise the budget, or "
                "add validation rows to reduce the standard error of the loss."
            )
        paper_row_count = get_task_metadata(validation.task.name).validation_row_count
        if self.sharpness == "as_released" and not (
            paper_row_count / 2 <= row_count <= paper_row_count * 2
        ):
            yield (
                f"Sharpness as_released was fitted on {row_count:,} rows where the paper used "
                f"{paper_row_count:,}. Its c depends on the row count, so c = {self.c:.3f} is not "
                "comparable with the paper's. Use that many rows, or sharpness budget."
            )
        limit = self.find_strength_limit(validation)
        if limit is not None and (self.c - limit) * (limit - weakest_c) >= 0:
            yield (
                f"c = {self.c:.3f} is at or past {limit:.3f}, where {self.name} makes a class "
                "unreachable for some rows at any model confidence. Use sharpness budget, or a "
                "weaker c."
            )


class TotalIndirectEffect(CounterfactualQuery):
    """The paper's TIE query (Eq. 10). A lower `c` is a stronger correction."""

    name = "tie"
    title = "TIE"
    formula = total_indirect_effect
    strength_grid = np.linspace(1, -3, 21).round(2)

    def get_strength_range(self, class_count: int) -> tuple[float, float]:
        return 1 / class_count, -8.0

    def compute_c_off(self, validation: FlaggedDataset) -> float:
        return 1 / len(validation.classes)

    def compute_c_as_written(self, validation: FlaggedDataset) -> float:
        target_probs = softmax(fuse(validation.bias, validation.main))
        return minimize_kl_divergence(target_probs, lambda c: fuse(validation.bias, c))

    def compute_c_as_released(self, validation: FlaggedDataset) -> float:
        return fit_strength_with_adam(fuse(validation.bias, validation.main), validation.bias)


class TotalEffect(CounterfactualQuery):
    """The paper's TE query (Eq. 14)."""

    name = "te"
    title = "TE"
    formula = total_effect
    strength_grid = np.linspace(0, 2, 21).round(2)

    def compute_c_as_written(self, validation: FlaggedDataset) -> float:
        return minimize_kl_divergence(validation.main, lambda c: c * validation.bias)

    def compute_c_as_released(self, validation: FlaggedDataset) -> float:
        return fit_strength_with_adam(validation.main, validation.bias)


class LogTotalEffect(CounterfactualQuery):
    """The TE query on log probabilities."""

    name = "log_te"
    title = "log-TE"
    formula = log_total_effect
    features = "extended"
    strength_rules = ("budget", "off")
    strength_grid = np.linspace(0, 2.5, 26).round(2)

    def get_most_confident_probs(self, main_probs: Probs) -> Probs:
        # Use observed outputs, because in log space a probability of 1 outweighs any penalty.
        return compute_max_observed_probs(main_probs)
