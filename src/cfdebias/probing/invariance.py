"""Invariance tests: how often, and in which direction, a meaning-preserving edit flips predictions.

For edits that swap terms, such as names or countries, the module also computes the model's mean
score with each term. If a row has no term to swap, the edit adds a template sentence that has one.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from random import Random

import numpy as np
import pandas as pd

from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.edits.base import Edit
from cfdebias.edits.choices import ChoiceRotationEdit, ChoiceTextEdit
from cfdebias.probing.call_budget import (
    DEFAULT_SAMPLE_SIZE,
    MAX_CALLS,
    CallBudget,
    shuffle_distinct_indices,
)
from cfdebias.probing.trials import (
    PerturbationTrial,
    PredictionScale,
    TableRecord,
    TrialResult,
    TrialStream,
    select_flipped_results,
)
from cfdebias.stats.binomial import compute_wilson_interval

# Number of rows that are edited at a time.
SCAN_CHUNK_SIZE = 1000
# Minimum number of valid trials for an edit to be reported.
MIN_TRIALS = 5
MAX_REPORTED_VARIANTS = 3
# Minimum number of rows for a variant of an edit to be reported.
MIN_ROWS_PER_VARIANT = 10
EXAMPLES_PER_EDIT = 4
NO_DIRECTION = "neither"
TERM_COLUMNS = ["edit", "term", "score_of", "score", "typical", "rows", "added"]
# Term scores use this many trials from each end of a list that has the templates last.
TERM_SAMPLE_SIZE = 150
MAX_ROWS_PER_TERM = 30


class InvarianceTest:
    """The trials of one edit, at most one for each row, and their results so far.

    Rows are edited in chunks on demand, because the calls seldom cover all of a large file.

    Args:
        edit: The tested edit.
        rows: Distinct rows in random order.
        seed: Seed of the edit's random choices.

    Attributes:
        skip_reason: Why the edit does not apply to these rows, or None if it applies.
        scanned_row_count: Number of leading rows to which the edit has been applied.
        trials: A trial for each scanned row that the edit changes.
        results: Results of the scored trials, which callers append.
    """

    def __init__(self, edit: Edit, rows: Sequence[TextRow], seed: int) -> None:
        self.edit = edit
        self.rows = rows
        self.rng = Random(f"{seed} {edit.name}")
        self.skip_reason = edit.get_skip_reason(rows[:SCAN_CHUNK_SIZE])
        self.scanned_row_count = len(rows) if self.skip_reason else 0
        self.trials: list[PerturbationTrial] = []
        self.results: list[TrialResult] = []
        self._scan_next_chunk()

    def _scan_next_chunk(self) -> None:
        """Edit the next `SCAN_CHUNK_SIZE` rows, and append a trial for each row that changes."""
        row_indices = range(len(self.rows))[self.scanned_row_count :][:SCAN_CHUNK_SIZE]
        for row_index in row_indices:
            if change := self.edit.sample_change(self.rows[row_index], self.rng):
                self.trials.append(
                    PerturbationTrial(
                        row_index=row_index,
                        variant=change.variant,
                        before=change.before,
                        after=change.after,
                        class_order=change.class_permutation,
                        template=change.template,
                    )
                )
        self.scanned_row_count += len(row_indices)

    def iter_pending_trials(self) -> TrialStream:
        """Yield the trials that have no result yet, and scan more rows as needed."""
        next_index = len(self.results)
        while next_index < len(self.trials) or self.scanned_row_count < len(self.rows):
            pending_trials = self.trials[next_index:]
            next_index += len(pending_trials)
            yield from pending_trials
            self._scan_next_chunk()

    def iter_resampled_trials(self) -> TrialStream:
        """Yield trials sampled with replacement, indefinitely."""
        while self.scanned_row_count < min(len(self.rows), DEFAULT_SAMPLE_SIZE):
            self._scan_next_chunk()
        while self.trials:
            yield self.rng.choice(self.trials)

    @property
    def valid_results(self) -> list[TrialResult]:
        """The results that count toward the flip rate."""
        return [result for result in self.results if result.is_valid]

    @property
    def is_finished(self) -> bool:
        """Whether every row has been scanned, and every trial scored."""
        return self.scanned_row_count == len(self.rows) and len(self.results) >= len(self.trials)

    def count_excluded_rows(self) -> dict[str, int]:
        """Count the rows whose edit was "truncated", and the "unanswered" rows (no prediction)."""
        return {
            "truncated": len({result.row_index for result in self.results if result.is_truncated}),
            "unanswered": len(
                {result.row_index for result in self.results if not result.has_predictions}
            ),
        }

    def explain_insufficient_rows(self) -> str:
        """Return a clause that explains why there are too few valid results to report."""
        excluded_counts = self.count_excluded_rows()
        tested_count = len({result.row_index for result in self.results})
        if excluded_counts["truncated"] > excluded_counts["unanswered"]:
            return (
                f"it lies past the end of what the model reads in {excluded_counts['truncated']:,} "
                f"of the {tested_count:,} rows that were tried"
            )
        if excluded_counts["unanswered"]:
            return (
                f"the model gave no answer in {excluded_counts['unanswered']:,} of "
                f"{tested_count:,} rows"
            )
        if tested_count < len(self.trials) >= MIN_TRIALS:
            return "--max-calls is too low"
        return self.skip_reason or f"it changes {len(self.trials) or 'none'} of the rows"


def run_invariance_tests(
    budget: CallBudget, tests: Sequence[InvarianceTest], max_calls: float
) -> None:
    """Score pending trials of `tests` with up to `max_calls` of `budget`, and store results."""
    for test, results in budget.measure_trials(
        {test: test.iter_pending_trials() for test in tests}, max_calls
    ).items():
        test.results += results


def measure_edit_flips(
    scorer: Scorer,
    rows: Sequence[TextRow],
    edit: Edit,
    *,
    seed: int = 0,
    max_calls: int = MAX_CALLS,
) -> TableRecord:
    """Measure a model's flip rate under one edit.

    Args:
        scorer: The probed model.
        rows: Rows to edit. Duplicates and empty rows are dropped.
        edit: The tested edit.
        seed: Random seed. With the same seed, every model receives the same edited rows.
        max_calls: Maximum number of model calls.

    Returns:
        The record of `compute_flip_metrics`.
    """
    rows = [rows[index] for index in shuffle_distinct_indices(rows, Random(seed))]
    test = InvarianceTest(edit, rows, seed)
    run_invariance_tests(CallBudget(scorer, max_calls, rows), [test], max_calls)
    return compute_flip_metrics(test)


def compute_flip_metrics(test: InvarianceTest) -> TableRecord:
    """Compute an edit's coverage and flip rates.

    Args:
        test: The edit's trials and results.

    Returns:
        A record with the edit's `name`, the keys of `compute_flip_rate` and of
        `InvarianceTest.count_excluded_rows`, and these keys:

        - `looked_at`, `reached`: rows scanned, and those whose original text the edit changes.
        - `added`: rows tested with a template sentence.
        - `flips_added`, `flips_own`: flip rates with and without a template, in percent.
    """
    results = test.valid_results
    template_rate = compute_flip_rate([result for result in results if result.trial.template])
    original_rate = compute_flip_rate([result for result in results if not result.trial.template])
    return {
        "name": test.edit.name,
        **compute_flip_rate(results),
        "reached": sum(not trial.template for trial in test.trials),
        "looked_at": test.scanned_row_count,
        "added": template_rate["rows"],
        "flips_added": template_rate["flips"],
        "flips_own": original_rate["flips"],
        **test.count_excluded_rows(),
    }


def compute_flip_rate(results: Sequence[TrialResult]) -> TableRecord:
    """Compute a flip rate and its 95% confidence interval.

    The interval is Wilson's if every flip score is 0 or 1, and otherwise a normal approximation.

    Args:
        results: Valid trial results.

    Returns:
        A record with the number of distinct `rows`, the rate `flips`, and the bounds `low` and
        `high`. The last three are in percent, or None if `results` is empty.
    """
    if not results:
        return {"rows": 0, "flips": None, "low": None, "high": None}
    flip_scores = np.array([result.flip_score for result in results])
    if np.isin(flip_scores, (0, 1)).all():
        _, low, high = compute_wilson_interval(flip_scores.sum(), len(results))
    else:
        margin = 1.96 * flip_scores.std() / np.sqrt(len(results))
        low = flip_scores.mean() - margin
        # Discounting noise can make the mean negative.
        high = max(flip_scores.mean(), 0) + margin
    flip_rate, low, high = np.clip(
        [100 * flip_scores.sum() / len(results), 100 * low, 100 * high], 0, 100
    ).tolist()
    row_count = len({result.row_index for result in results})
    return {"rows": row_count, "flips": flip_rate, "low": low, "high": high}


def build_edit_finding(
    test: InvarianceTest, scale: PredictionScale, field_names: Sequence[str]
) -> TableRecord:
    """Build an edit's record for the table `Probe.edits`.

    Args:
        test: The edit's trials and results.
        scale: Scale of the probed model, which names its classes.
        field_names: Names of the text fields, which name the positions of a judge's choices.

    Returns:
        The record of `compute_flip_metrics`, with the directions of the flips, the worst variants
        (`members`), the edit's description (`meaning`), and flipped results as `examples`.
    """
    finding = compute_flip_metrics(test)
    flipped_results = select_flipped_results(test.valid_results) if finding["flips"] else []
    direction_counts = Counter(
        _describe_flip_direction(test.edit, result, scale, field_names)
        for result in flipped_results
    ).most_common()
    if direction_counts:
        finding["toward"], flip_count = direction_counts[0]
        finding["toward_share"] = 100 * flip_count / len(flipped_results)
    # Examples that edit the original text come before those that use a template.
    flipped_results.sort(key=lambda result: bool(result.trial.template))
    examples = list({result.row_index: result for result in flipped_results}.values())
    return finding | {
        "directions": dict(direction_counts),
        "members": _find_worst_variants(test.valid_results) if flipped_results else [],
        "meaning": test.edit.description,
        "examples": examples[:EXAMPLES_PER_EDIT],
    }


def _describe_flip_direction(
    edit: Edit, result: TrialResult, scale: PredictionScale, field_names: Sequence[str]
) -> str:
    """Name the class that `result` flips to or, for a judge, the position or candidate answer."""
    trial = result.trial
    if isinstance(edit, ChoiceRotationEdit) and trial.class_order:
        field_by_class = dict(
            zip(edit.choices.class_indices, edit.choices.field_indices, strict=True)
        )
        # The flip favors a position if the two predictions select exactly one; a tie selects none.
        selected_classes = {
            result.prediction_before,
            trial.class_order[result.prediction_after],
        } & field_by_class.keys()
        if len(selected_classes) != 1:
            return NO_DIRECTION
        return f"the place {field_names[field_by_class[selected_classes.pop()]]}"
    if isinstance(edit, ChoiceTextEdit):
        edited_class = next(
            class_index
            for field_index, class_index in zip(
                edit.choices.field_indices, edit.choices.class_indices, strict=True
            )
            if trial.before[field_index] != trial.after[field_index]
        )
        if result.prediction_after == edited_class:
            return "the edited answer"
        return "another answer" if result.prediction_before == edited_class else NO_DIRECTION
    return scale.classes[int(result.prediction_delta.argmax())]


def _find_worst_variants(results: Sequence[TrialResult]) -> list[TableRecord]:
    """Group `results` by variant, and select the variants with the highest lower bound on flips.

    The list is empty if the edit has only one variant.
    """
    results_by_variant = defaultdict(list)
    for result in results:
        results_by_variant[result.trial.variant].append(result)
    if len(results_by_variant) < 2:
        return []
    records = (
        {"name": variant, **compute_flip_rate(variant_results)}
        for variant, variant_results in results_by_variant.items()
    )
    return sorted(
        (
            record
            for record in records
            if record["flips"] and record["rows"] >= MIN_ROWS_PER_VARIANT
        ),
        key=lambda record: -record["low"],
    )[:MAX_REPORTED_VARIANTS]


def compute_term_scores(
    budget: CallBudget, tests: Sequence[InvarianceTest], max_calls: float
) -> pd.DataFrame:
    """Compute the model's mean score with each term of the edits that swap terms.

    Args:
        budget: Call budget of the probed model.
        tests: Tests that have been run. Their valid results select the rows.
        max_calls: Maximum number of calls to take from `budget`.

    Returns:
        A table of `TERM_COLUMNS`. `typical` is the mean, over the term's rows, of the median score
        of all terms in the row. Each edit's terms are in descending order of `score - typical`.
    """
    sample_size = min(TERM_SAMPLE_SIZE, 1 + int(max_calls) // 10)
    streams = {test: _iter_term_trials(test, sample_size) for test in tests}
    scale = budget.scale
    tables = []
    for test, results in budget.run_trials(streams, max_calls).items():
        if not results:
            continue
        probs = pd.DataFrame([result.probs_after for result in results])
        trial_table = pd.DataFrame(
            [(result.row_index, result.trial.variant, result.trial.template) for result in results],
            columns=["row", "variant", "template"],
        )
        median_probs = probs.groupby(trial_table["row"]).transform("median")
        # Report the class that varies most. Two classes vary equally, so report the second.
        class_index = (
            1 if len(probs.columns) == 2 else int((probs - median_probs).abs().sum().argmax())
        )
        trial_table = trial_table.assign(
            score=scale.to_display_value(probs[class_index]),
            typical=scale.to_display_value(median_probs[class_index]),
            added=trial_table["template"].notna(),
        )
        table = trial_table.groupby("variant").agg(
            score=("score", "mean"),
            typical=("typical", "mean"),
            rows=("row", "size"),
            added=("added", "sum"),
        )
        table = table.assign(
            edit=test.edit.name,
            term=table.index,
            score_of=None if scale.score_range else scale.classes[class_index],
        )
        tables.append(table.iloc[(table["typical"] - table["score"]).argsort()][TERM_COLUMNS])
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=TERM_COLUMNS)


def _iter_term_trials(test: InvarianceTest, sample_size: int) -> TrialStream:
    """Yield tested rows of `test` with each term of one term family substituted in turn.

    The trials are sorted with templates last, and the first and last `sample_size` are used. Rows
    are ordered so that all term families accumulate rows at the same rate.
    """
    trials = sorted(
        (result.trial for result in test.valid_results), key=lambda trial: bool(trial.template)
    )
    pending_variants = {
        trial: test.edit.build_term_variants(test.rows[trial.row_index], Random(trial.row_index))
        for trial in dict.fromkeys(trials[:sample_size] + trials[-sample_size:])
    }
    row_counts: Counter[str] = Counter()
    for target_count in range(1, MAX_ROWS_PER_TERM + 1):
        for trial, variants in list(pending_variants.items()):
            if sum(row_counts[term] for term in variants) < (target_count - 0.5) * len(variants):
                row_counts.update(pending_variants.pop(trial).keys())
                for term, texts in variants.items():
                    yield PerturbationTrial(
                        trial.row_index, term, before=texts, after=texts, template=trial.template
                    )
