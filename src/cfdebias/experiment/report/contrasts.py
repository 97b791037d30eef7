"""Comparison of table rows: the gain, its confidence interval, and whether it is conclusive."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from cfdebias.experiment.report.results import ExperimentResults, ScoredSystem
from cfdebias.models.methods import WORST_GROUP
from cfdebias.render.tables import SIGNED_FORMAT, NumericCell
from cfdebias.stats.seed_intervals import (
    ClaimVerdict,
    GainInterval,
    SeedScores,
    compute_gain_interval,
    is_above_chance,
)

AT_CHANCE = "at chance"
ONE_SEED = "one seed"
# The majority class's percentage in built-in splits that have two of their task's three classes.
MAJORITY_CLASS_PERCENT = {
    ("mnli", "hans"): 50,
    ("fever", "dev"): 50,
    ("fever", "symmetric_v1"): 100 * 379 / 717,
    ("fever", "symmetric_v2"): 50,
}


class SystemQuery(NamedTuple):
    """A system under one inference method, which is a row of Table 1.

    Attributes:
        system: The scored system.
        query: Inference method.
        sharpness: Rule for the sharpness `c`. None means the rule that the tables use.
    """

    system: ScoredSystem
    query: str = "plain"
    sharpness: str | None = None


@dataclass(frozen=True)
class Contrast:
    """The difference between two scores.

    Attributes:
        interval: The gain and its confidence interval, in percentage points.
        inconclusive_reason: `AT_CHANCE` or `ONE_SEED` if no interval would justify a verdict.
    """

    interval: GainInterval
    inconclusive_reason: str | None

    def get_verdict(self, threshold: float = 0) -> ClaimVerdict:
        """Return the verdict on the claim that the gain exceeds `threshold`."""
        return "inconclusive" if self.inconclusive_reason else self.interval.get_verdict(threshold)

    def format_verdict(self, threshold: float = 0) -> str:
        """Return the verdict for `threshold`, followed by `inconclusive_reason` if there is one."""
        if self.inconclusive_reason:
            return f"inconclusive: {self.inconclusive_reason}"
        return self.get_verdict(threshold)

    @property
    def table_cell(self) -> NumericCell:
        """The signed gain with its interval."""
        return NumericCell(
            self.interval.estimate, format_spec=SIGNED_FORMAT, interval=self.interval[1:]
        )


def _get_seed_scores(
    results: ExperimentResults, entry: SystemQuery, task: str, split: str, group: str
) -> SeedScores | None:
    """Collect the scores of `entry` that an interval needs, or return None if it was not scored."""
    system, query, sharpness = entry
    metric = {"": None, WORST_GROUP: WORST_GROUP}.get(group, "group_accuracy")
    get_column = partial(
        results.get_values,
        system,
        task,
        split,
        query,
        sharpness=sharpness,
        metric=metric,
        group=group,
    )
    values = get_column()
    if not len(values):
        return None
    # Trained systems are paired by seed, which fixes their initial head and their batch order.
    pairing_key = (system.is_trained or system, *get_column(column="seed"))
    folds = results.get_fold_scores(system, task, split, query, sharpness=sharpness, group=group)
    # If the scores differ, folds.csv is stale.
    if folds and np.array_equal(folds.seed_scores, values):
        return SeedScores(values, pairing_key, folds.row_count, folds.jackknife_scores)
    row_count = results.provenance.data[task][split].rows
    if group == WORST_GROUP:
        row_count = int(get_column(column="rows").min())
    elif group and (grouping := results.find_groups(group.partition("=")[0])):
        row_count = max(1, row_count // len(grouping[2]))
    return SeedScores(values, pairing_key, row_count)


def get_chance_score(
    results: ExperimentResults, system: ScoredSystem, task: str, split: str
) -> float:
    """Return the chance-level score of `system` on `split` of `task`, in percent.

    If `results` has no folds, the classes of a split that is not in `MAJORITY_CLASS_PERCENT` are
    assumed to be balanced.
    """
    if folds := results.get_fold_scores(system, task, split):
        return folds.chance_score
    return MAJORITY_CLASS_PERCENT.get((task, split), 100 / len(results.tasks[task].classes))


def _compute_at_chance_mask(
    results: ExperimentResults, entry: SystemQuery, task: str, split: str
) -> list[bool]:
    """Return whether each seed of `entry` scores no better than chance on `split`."""
    system, query, sharpness = entry
    scores, bias_class_recalls = (
        results.get_values(system, task, split, query, sharpness=sharpness, metric=metric)
        for metric in (None, "bias_class_accuracy")
    )
    chance_score = get_chance_score(results, system, task, split)
    row_count = results.provenance.data[task][split].rows
    at_chance_mask = np.array(
        [not is_above_chance(score, chance_score, row_count) for score in scores], dtype=bool
    )
    # A constant prediction cannot beat chance, but it may appear to if the chance level is only
    # assumed. It is then detected by a recall of 0% or 100% on the bias class.
    if len(bias_class_recalls) and not results.get_fold_scores(system, task, split):
        at_chance_mask |= np.isin(bias_class_recalls, (0, 100)) & (scores < 100)
    return at_chance_mask.tolist()


def _find_inconclusive_reason(
    results: ExperimentResults, entries: Sequence[SystemQuery], task: str, split: str
) -> str | None:
    systems = {entry.system for entry in entries}
    has_failed_run = any(
        any(_compute_at_chance_mask(results, SystemQuery(system), task, results.tasks[task].test))
        for system in systems
    )
    if has_failed_run or all(
        np.mean(_compute_at_chance_mask(results, entry, task, split)) >= 0.5 for entry in entries
    ):
        return AT_CHANCE
    # Two training runs also differ by random variation, which one seed cannot estimate.
    seed_counts = [results.count_seeds(system) for system in systems if system.is_trained]
    return ONE_SEED if len(seed_counts) > 1 and 1 in seed_counts else None


def compute_contrast(
    results: ExperimentResults,
    task: str,
    split: str,
    treatment: Sequence[SystemQuery],
    reference: Sequence[SystemQuery],
    group: str = "",
) -> Contrast | None:
    """Compare the mean scores of two sets of entries.

    Args:
        results: The experiment's scores.
        task: Task name.
        split: Split name.
        treatment: Entries whose gain is estimated.
        reference: Entries whose mean score is subtracted from that of `treatment`.
        group: Group of rows, such as `"heuristic=subsequence"` or `WORST_GROUP`. Empty means all.

    Returns:
        The contrast, or None if any entry was not scored on `split`.
    """
    entries = [*treatment, *reference]
    scores = [
        score
        for entry in entries
        if (score := _get_seed_scores(results, entry, task, split, group))
    ]
    if len(scores) < len(entries):
        return None
    return Contrast(
        compute_gain_interval(scores[: len(treatment)], scores[len(treatment) :]),
        _find_inconclusive_reason(results, entries, task, split),
    )


def compute_gain(
    results: ExperimentResults,
    system: ScoredSystem,
    task: str,
    split: str,
    query: str,
    group: str = "",
) -> Contrast | None:
    """Compare a query with plain inference, or a system with the baseline.

    Args:
        results: The experiment's scores.
        system: The scored system.
        task: Task name.
        split: Split name.
        query: Inference method. `plain` compares `system` with the baseline.
        group: Group of rows, as in `compute_contrast`.

    Returns:
        The contrast. None if either side has no scores, or the baseline would be compared with
        itself.
    """
    references = [system] if query != "plain" else results.get_systems_by_method("baseline")
    if not references or (query == "plain" and system in references):
        return None
    return compute_contrast(
        results, task, split, [SystemQuery(system, query)], [SystemQuery(references[0])], group
    )
