"""Scoring of perturbation trials within a limit on model calls, and sampling of the rows to probe.

A call is one row sent to the model. A row that the scorer has cached costs no call.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from os.path import commonprefix
from random import Random
from typing import TypeVar

import numpy as np

from cfdebias.core.arrays import FloatArray
from cfdebias.core.errors import InputError
from cfdebias.core.progress import ProgressCallback
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.probing.trials import (
    PerturbationTrial,
    TrialResult,
    TrialStream,
    build_prediction_scale,
)

MAX_CALLS = 20_000
MIN_CALLS = 200
MIN_PROBE_ROWS = 20
DEFAULT_SAMPLE_SIZE = 5_000
TRIAL_BATCH_SIZE = 256
# The original and the edited text, each scored twice to tell a flip from noise.
CALLS_PER_MEASURED_TRIAL = 4
# Flips are no longer retested once this many have been reproduced with no sign of noise.
MAX_DETERMINISM_CHECKS = 50
# A model is deterministic if its repeated outputs differ by less than this fraction of their range.
NOISE_TOLERANCE = 0.01

Key = TypeVar("Key")


class CallBudget:
    """Runs trials on a model, within a total number of calls.

    Args:
        scorer: The probed model.
        max_calls: Number of calls that may be made from now on.
        rows: Rows in random order, from which a single-output model's score range is estimated.
        on_progress: Called after each batch of trials with the number of calls that it made.

    Attributes:
        call_limit: Value of `scorer.call_count` at which the budget is exhausted.
        scale: Converts the model's logits to probabilities and predictions.
        is_deterministic: False once the same row has received two different predictions.
        noise_flip_scores: Flip score of each row that was scored twice without a perturbation.
        retested_flip_count: Number of flips that were scored a second time.
        no_prediction_count: Number of trials in which a version received no prediction.
    """

    def __init__(
        self,
        scorer: Scorer,
        max_calls: int,
        rows: Sequence[TextRow],
        on_progress: ProgressCallback | None = None,
    ) -> None:
        self.scorer = scorer
        self.on_progress = on_progress
        self.call_limit = scorer.call_count + max_calls
        self.scale = build_prediction_scale(scorer, rows)
        self.is_deterministic = True
        self.noise_flip_scores: list[float] = []
        self.retested_flip_count = 0
        self.no_prediction_count = 0

    @property
    def remaining_calls(self) -> int:
        """Number of calls that may still be made."""
        return self.call_limit - self.scorer.call_count

    def compute_mean_shift(self, results: Sequence[TrialResult]) -> FloatArray:
        """Return the mean change in each class's probability over `results`, or zeros for none."""
        shifts = (result.probs_after - result.probs_before for result in results)
        return sum(shifts, np.zeros(len(self.scale.classes))) / max(len(results), 1)

    def run_trials(
        self, streams: Mapping[Key, TrialStream], max_calls: float
    ) -> dict[Key, list[TrialResult]]:
        """Score trials from several streams in round-robin order, without retesting flips.

        Args:
            streams: Trials to score, by key.
            max_calls: Maximum number of calls for all streams together.

        Returns:
            The results by key, without those that lack a prediction.
        """
        results_by_key = self._run_batches(
            streams, max_calls, self._score_trials, max_calls_per_trial=2
        )
        return {
            key: [result for result in results if result.has_predictions]
            for key, results in results_by_key.items()
        }

    def measure_trials(
        self, streams: Mapping[Key, TrialStream], max_calls: float, *, bypass_cache: bool = False
    ) -> dict[Key, list[TrialResult]]:
        """Score trials for reported metrics: retest flips to discount noise, and mark truncation.

        Args:
            streams: Trials to score in round-robin order, by key.
            max_calls: Maximum number of calls for all streams together.
            bypass_cache: Whether to recompute logits that the scorer has cached.

        Returns:
            All results by key, including the invalid ones.
        """

        def measure_batch(trials: Sequence[PerturbationTrial]) -> list[TrialResult]:
            results = self._score_trials(trials, bypass_cache=bypass_cache)
            self._discount_noise([result for result in results if result.flip_score])
            self._mark_truncated(
                [result for result in results if result.has_same_logits and not result.flip_score]
            )
            return results

        return self._run_batches(streams, max_calls, measure_batch, CALLS_PER_MEASURED_TRIAL)

    def measure_noise(self, rows: Sequence[TextRow]) -> None:
        """Score unperturbed rows twice, and update `noise_flip_scores` and `is_deterministic`.

        Args:
            rows: Rows to score, as far as the remaining calls allow. The leading rows that
                `noise_flip_scores` already covers are skipped.
        """
        if not (rows := rows[len(self.noise_flip_scores) :][: self.remaining_calls // 2]):
            return
        trials = [PerturbationTrial(0, "", row, row) for row in rows]
        results = self.scale.compare_logits(
            trials, self.scorer.logits(rows), self.scorer.recompute_logits(rows)
        )
        self.noise_flip_scores += [result.flip_score for result in results]
        self.is_deterministic &= max(self.noise_flip_scores) < NOISE_TOLERANCE

    def select_strongest_keys(
        self,
        streams: Mapping[Key, TrialStream],
        estimate_strength: Callable[[Key, list[TrialResult]], float],
        max_keys: int,
        max_calls: float,
    ) -> list[Key]:
        """Select the strongest streams by successive halving: each round drops the weaker half.

        Args:
            streams: Trials of each candidate, by key.
            estimate_strength: Computes a candidate's strength from its key and its results so far.
            max_keys: Number of candidates to select.
            max_calls: Maximum number of calls, which are divided equally among the rounds.

        Returns:
            The selected keys. If there are at most `max_keys` streams, no trial is run.
        """
        results: dict[Key, list[TrialResult]] = {key: [] for key in streams}
        reserved_calls = self.remaining_calls - max_calls
        while len(results) > max_keys:
            round_count = math.ceil(math.log2(len(results) / max_keys))
            new_results = self.run_trials(
                {key: streams[key] for key in results},
                (self.remaining_calls - reserved_calls) / round_count,
            )
            for key in results:
                results[key] += new_results[key]
            ranked_keys = sorted(results, key=lambda key: -estimate_strength(key, results[key]))
            results = {
                key: results[key] for key in ranked_keys[: max_keys * 2 ** (round_count - 1)]
            }
        return list(results)

    def _run_batches(
        self,
        streams: Mapping[Key, TrialStream],
        max_calls: float,
        score_batch: Callable[[Sequence[PerturbationTrial]], list[TrialResult]],
        max_calls_per_trial: int,
    ) -> dict[Key, list[TrialResult]]:
        """Pass batches from `streams` to `score_batch` until the trials or `max_calls` run out.

        A trial costs at most `max_calls_per_trial` calls, and fewer if its rows are cached.
        """
        results: dict[Key, list[TrialResult]] = {key: [] for key in streams}
        reserved_calls = max(self.remaining_calls - max_calls, 0)
        keyed_trials = _iter_round_robin(streams)
        while True:
            initial_calls = self.remaining_calls
            max_trials = int(initial_calls - reserved_calls) // max_calls_per_trial
            batch = list(islice(keyed_trials, np.clip(max_trials, 0, TRIAL_BATCH_SIZE)))
            if not batch:
                return results
            keys, trials = zip(*batch, strict=True)
            for key, result in zip(keys, score_batch(trials), strict=True):
                results[key].append(result)
                self.no_prediction_count += not result.has_predictions
            if self.on_progress:
                self.on_progress(initial_calls - self.remaining_calls)

    def _score_trials(
        self, trials: Sequence[PerturbationTrial], *, bypass_cache: bool = False
    ) -> list[TrialResult]:
        compute_logits = self.scorer.recompute_logits if bypass_cache else self.scorer.logits
        logits = compute_logits([row for trial in trials for row in (trial.before, trial.after)])
        return self.scale.compare_logits(trials, logits[::2], logits[1::2])

    def _discount_noise(self, results: Sequence[TrialResult]) -> None:
        """Score the flipped `results` again, and overwrite each `flip_score` with the outcome.

        The new score is 1 if the flip is reproduced, -1 if it is reversed, and otherwise 0. If the
        perturbation has no effect, 1 and -1 are equally likely, so the expected score is 0.
        """
        if not results or (
            self.is_deterministic and self.retested_flip_count >= MAX_DETERMINISM_CHECKS
        ):
            return
        retests = self._score_trials([result.trial for result in results], bypass_cache=True)
        for result, retest in zip(results, retests, strict=True):
            result.flip_score = float(
                np.clip(np.sign(result.prediction_delta) @ retest.prediction_delta / 2, -1, 1)
            )
            self.is_deterministic &= bool(
                abs(result.prediction_delta - retest.prediction_delta).max() < NOISE_TOLERANCE
            )
        self.retested_flip_count += len(results)

    def _mark_truncated(self, results: Sequence[TrialResult]) -> None:
        """Set `is_truncated` on `results` whose text before the edit exceeds the model's limit."""
        prefixes = [
            tuple(map(commonprefix, zip(result.trial.before, result.trial.after, strict=True)))
            for result in results
        ]
        for result, is_truncated in zip(results, self.scorer.is_truncated(prefixes), strict=True):
            result.is_truncated = is_truncated


def _iter_round_robin(
    streams: Mapping[Key, TrialStream],
) -> Iterator[tuple[Key, PerturbationTrial]]:
    """Yield a key and a trial from each of `streams` in turn, until all are exhausted."""
    queue = deque(streams)
    while queue:
        key = queue.popleft()
        if trial := next(streams[key], None):
            queue.append(key)
            yield key, trial


def validate_max_calls(max_calls: int) -> None:
    """Raise `InputError` unless `max_calls` is an integer of at least `MIN_CALLS`."""
    if not isinstance(max_calls, int | np.integer) or max_calls < MIN_CALLS:
        raise InputError(f"--max-calls is {max_calls!r}. Pass an integer of {MIN_CALLS} or more.")


def shuffle_distinct_indices(rows: Sequence[TextRow], rng: Random) -> list[int]:
    """Return the first index of each distinct non-empty row of `rows`, shuffled by `rng`."""
    first_indices = {row: index for index, row in reversed(list(enumerate(rows))) if any(row)}
    return rng.sample(list(first_indices.values()), len(first_indices))


def sample_row_indices(
    rows: Sequence[TextRow], max_calls: int, rng: Random, source: str
) -> list[int]:
    """Sample the distinct rows to probe.

    Args:
        rows: All rows of a dataset.
        max_calls: The call budget. Up to a quarter as many rows are sampled, or up to
            `DEFAULT_SAMPLE_SIZE` if that is larger.
        rng: Random number generator.
        source: Name of the dataset, for the error message.

    Returns:
        Indices into `rows`, in random order.

    Raises:
        InputError: If there are fewer than `MIN_PROBE_ROWS` distinct non-empty rows.
    """
    row_indices = shuffle_distinct_indices(rows, rng)
    if len(row_indices) < MIN_PROBE_ROWS:
        raise InputError(
            f"{source} has {len(row_indices)} distinct rows, but probing needs at least "
            f"{MIN_PROBE_ROWS}. Add rows: they need no labels, and a few hundred give useful "
            "estimates."
        )
    return row_indices[: max(DEFAULT_SAMPLE_SIZE, max_calls // 4)]
