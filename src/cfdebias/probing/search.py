"""A complete probe: invariance tests, term scores, drifted cues and the most influential cues."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from random import Random

import numpy as np
import pandas as pd

from cfdebias.core.choices import ChoiceMapping
from cfdebias.core.dataset import TextDataset
from cfdebias.core.metrics import ClassIndices, is_prediction_correct
from cfdebias.core.progress import ProgressCallback
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.core.tasks import Task
from cfdebias.edits.base import Edit
from cfdebias.edits.choices import CHOICE_EDITS
from cfdebias.edits.registry import EDITS
from cfdebias.probing.call_budget import (
    DEFAULT_SAMPLE_SIZE,
    MIN_PROBE_ROWS,
    CallBudget,
    sample_row_indices,
)
from cfdebias.probing.drift import DRIFT_COLUMNS, find_drifted_cues
from cfdebias.probing.gate import Gate, run_gate
from cfdebias.probing.invariance import (
    MIN_TRIALS,
    InvarianceTest,
    build_edit_finding,
    compute_term_scores,
    run_invariance_tests,
)
from cfdebias.probing.ngrams import find_frequent_cues
from cfdebias.probing.sensitivity import find_strongest_cues
from cfdebias.probing.trials import PredictionScale, TableRecord, TrialResult

# Each stage may use this fraction of the calls that remain when it starts. Unused calls go to the
# following stages.
EDIT_CALL_FRACTION = 0.25
TERM_CALL_FRACTION = 0.3
DRIFT_CALL_FRACTION = 0.6
# Number of rows on which noise is measured, as a fraction of `max_calls`.
NOISE_CALL_FRACTION = 0.02
MAX_NOISE_ROWS = 200
# Class names of tasks in which the order of the two texts should not matter.
SYMMETRIC_CLASS_PATTERN = re.compile("paraphras|duplicate|equivalent", re.IGNORECASE)
# The space-separated columns of each table of a `Probe`, except the last one, `examples`.
TABLE_COLUMNS = {
    "edits": "name rows flips low high reached looked_at added flips_own flips_added truncated "
    "unanswered toward toward_share directions accuracy_before accuracy_after members meaning "
    "can_ignore needs_scores",
    "cues": "name flag favours rows inserted deleted shift inserted_rows deleted_rows",
    "broken": " ".join(DRIFT_COLUMNS),
}


@dataclass(frozen=True)
class ProbeConfig:
    """The settings of a probe.

    Attributes:
        edits: Edits to test, or None for the built-in edits that apply.
        choices: The candidate answers of a judge, or None if the model is not a judge.
        reference: Reference rows for the drift search, or None to skip that search.
        max_flips: The gate's limit on flip rates, in percent, or None for no gate.
        max_calls: Maximum number of model calls, including those that the scorer has already made.
        seed: Seed for sampling rows and edits.
    """

    edits: Sequence[Edit] | None
    choices: ChoiceMapping | None
    reference: TextDataset | None
    max_flips: float | None
    max_calls: int
    seed: int

    @property
    def is_cue_search_enabled(self) -> bool:
        """Whether to search for cues. With a gate or a judge, the edits get those calls."""
        return self.max_flips is None and not self.choices


@dataclass(frozen=True)
class Probe:
    """The result of `cfdebias.probe`. See docs/probing.md for the columns of the tables.

    Attributes:
        edits: The flip rate of each edit, in percent.
        terms: The mean score with each swapped term. Empty for a gate.
        cues: The words and phrases that the model depends on. Empty for a gate or a judge.
        broken: The drifted cues. Empty without reference rows.
        gate: The gate's result, or None without `max_flips`.
        noise: Percentage of predictions that change when unedited rows are scored twice.
        noise_rows: Number of rows on which `noise` was measured.
        steady: Whether the model was deterministic: no row received two different predictions.
        unanswered: Number of trials excluded because a version received no prediction.
        calls: Number of rows sent to the model.
        rows: Number of distinct rows that were sampled.
        fields: Names of the text fields.
        reference_rows: Number of distinct reference rows that were sampled.
        candidates: Number of words and phrases frequent enough to test. None without a cue search.
        searched: Number of those candidates that the calls sufficed to test.
        skipped: For each edit that has no metrics, the reason.
        hard: Whether the model returned only hard predictions, without scores.
        score_range: For a single-output model, the range of which its flip rates are percentages.
            None for a classifier.
        is_judge: Whether `choices` was passed.
        can_repair: Whether `cfdebias.repair` can fine-tune the model.
    """

    edits: pd.DataFrame
    terms: pd.DataFrame
    cues: pd.DataFrame
    broken: pd.DataFrame
    gate: Gate | None
    noise: float
    noise_rows: int
    steady: bool
    unanswered: int
    calls: int
    rows: int
    fields: tuple[str, ...]
    reference_rows: int
    candidates: int | None
    searched: int
    skipped: dict[str, str]
    hard: bool
    score_range: float | None
    is_judge: bool
    can_repair: bool


def run_probe(
    scorer: Scorer,
    task: Task,
    dataset: TextDataset,
    gold_labels: ClassIndices,
    config: ProbeConfig,
    on_progress: ProgressCallback,
) -> Probe:
    """Probe a model on a sample of a dataset.

    Args:
        scorer: The probed model. The calls it has already made count toward `config.max_calls`.
        task: Task that defines the classes.
        dataset: Rows to sample from.
        gold_labels: The label index of each row of `dataset`, or a negative value for no label.
        config: The probe's settings.
        on_progress: Called after each batch of trials with the number of calls that it made.

    Returns:
        The findings.

    Raises:
        InputError: If `dataset` or the reference has fewer than `MIN_PROBE_ROWS` distinct rows.
    """
    rng = Random(config.seed)
    # A gate may need every row, and `sample_row_indices` samples one row for every 4 calls.
    sampling_calls = config.max_calls if config.max_flips is None else 4 * len(dataset)
    row_indices, rows = _sample_rows(dataset, sampling_calls, rng)
    reference_rows = (
        _sample_rows(config.reference, config.max_calls, rng)[1] if config.reference else []
    )
    edits, skip_reasons = _select_edits(config, task, dataset)
    tests = [InvarianceTest(edit, rows, config.seed) for edit in edits]

    budget = CallBudget(scorer, config.max_calls - scorer.call_count, rows, on_progress)
    noise_rows = rows[
        : np.clip(int(NOISE_CALL_FRACTION * config.max_calls), MIN_PROBE_ROWS, MAX_NOISE_ROWS)
    ]
    # Flips are retested in any case, so a few rows are enough for a deterministic model.
    budget.measure_noise(noise_rows if config.is_cue_search_enabled else rows[:MIN_PROBE_ROWS])
    gate = None
    if config.max_flips is None:
        call_fraction = (
            EDIT_CALL_FRACTION
            if config.is_cue_search_enabled or reference_rows
            else 1 - 2 * NOISE_CALL_FRACTION
        )
        run_invariance_tests(budget, tests, call_fraction * budget.remaining_calls)
    else:
        gate = run_gate(
            budget, tests, config.max_flips, has_explicit_edits=config.edits is not None
        )
    if not budget.is_deterministic:
        budget.measure_noise(noise_rows)

    has_hard_predictions = _has_only_hard_predictions(scorer, rows[:MIN_PROBE_ROWS])
    skip_reasons |= {
        test.edit.name: test.explain_insufficient_rows()
        for test in tests
        if len(test.valid_results) < MIN_TRIALS
    }
    findings: dict[str, list[TableRecord]] = {"edits": [], "broken": [], "cues": []}
    for test in tests:
        if test.edit.name in skip_reasons:
            continue
        finding = build_edit_finding(test, budget.scale, dataset.fields)
        is_averaged = test.edit.max_versions > 1 and not test.edit.can_abstain
        finding["needs_scores"] = has_hard_predictions and is_averaged
        finding["can_ignore"] = test.edit.can_ignore and not finding["needs_scores"]
        if not scorer.has_single_output:
            finding |= _compute_accuracies(test.valid_results, gold_labels[row_indices], task)
        findings["edits"].append(finding)
    findings["edits"].sort(key=lambda finding: -finding["flips"])
    term_scores = compute_term_scores(
        budget, [] if gate else tests, TERM_CALL_FRACTION * budget.remaining_calls
    )
    if reference_rows:
        call_fraction = DRIFT_CALL_FRACTION if config.is_cue_search_enabled else 1
        findings["broken"] = find_drifted_cues(
            budget,
            current_rows=rows[:DEFAULT_SAMPLE_SIZE] if gate else rows,
            reference_rows=reference_rows,
            max_calls=budget.remaining_calls * call_fraction,
        )
    candidate_count = None
    searched_count = 0
    if config.is_cue_search_enabled:
        cues = find_frequent_cues(rows)
        candidate_count = len(cues)
        findings["cues"], searched_count = find_strongest_cues(
            budget,
            rows,
            cues,
            selection_range=range(len(rows) // 3),
            measurement_range=range(len(rows) // 3, len(rows)),
        )

    source_indices = np.array(dataset.get_column("row"))[row_indices].tolist()
    for finding in chain.from_iterable(findings.values()):
        finding["examples"] = [
            _build_example_record(result, source_indices[result.row_index], budget.scale)
            for result in finding["examples"]
        ]
    tables = {
        name: pd.DataFrame(findings[name], columns=[*columns.split(), "examples"])
        for name, columns in TABLE_COLUMNS.items()
    }
    return Probe(
        edits=tables["edits"],
        cues=tables["cues"],
        broken=tables["broken"],
        terms=term_scores,
        gate=gate,
        noise=100 * float(np.mean(budget.noise_flip_scores)),
        noise_rows=len(budget.noise_flip_scores),
        steady=budget.is_deterministic,
        unanswered=budget.no_prediction_count,
        calls=scorer.call_count,
        rows=len(rows),
        fields=tuple(dataset.fields),
        reference_rows=len(reference_rows),
        candidates=candidate_count,
        searched=searched_count,
        skipped=skip_reasons,
        hard=has_hard_predictions,
        score_range=budget.scale.score_range,
        is_judge=config.choices is not None,
        can_repair=scorer.can_repair and not config.choices,
    )


def _sample_rows(
    dataset: TextDataset, max_calls: int, rng: Random
) -> tuple[list[int], list[TextRow]]:
    """Sample distinct rows of `dataset` for `max_calls`, and return their indices and texts."""
    rows = dataset.get_texts()
    row_indices = sample_row_indices(rows, max_calls, rng, dataset.source)
    return row_indices, [rows[index] for index in row_indices]


def _select_edits(
    config: ProbeConfig, task: Task, dataset: TextDataset
) -> tuple[Sequence[Edit], dict[str, str]]:
    """Return the edits to test, and the reason for each built-in edit that is skipped."""
    if config.edits is not None:
        return config.edits, {}
    if config.choices:
        return [create_edit(config.choices) for create_edit in CHOICE_EDITS.values()], {}
    skip_reasons = {}
    if not dataset.is_single_text and not any(map(SYMMETRIC_CLASS_PATTERN.search, task.classes)):
        skip_reasons["order"] = (
            "the order of these texts may matter. If it does not, name it in --edits; "
            "if they are candidate answers, give --choices"
        )
    edits = [create_edit() for name, create_edit in EDITS.items() if name not in skip_reasons]
    return edits, skip_reasons


def _has_only_hard_predictions(scorer: Scorer, rows: Sequence[TextRow]) -> bool:
    """Check whether every logit for `rows` is 0 or at most -50, as for hard predictions."""
    logits = scorer.logits(rows)
    return not ((logits != 0) & (logits > -50)).any()


def _compute_accuracies(
    results: Sequence[TrialResult], gold_labels: ClassIndices, task: Task
) -> dict[str, float]:
    """Compute the accuracy in percent before and after the edit, on the labeled `results`."""
    results = [result for result in results if gold_labels[result.row_index] >= 0]
    if not results:
        return {}
    predictions = np.array(
        [[result.prediction_before, result.prediction_after] for result in results]
    )
    correct_mask = is_prediction_correct(
        predictions, gold_labels[[result.row_index for result in results], None], task
    )
    accuracy_before, accuracy_after = 100 * correct_mask.mean(axis=0)
    return {"accuracy_before": accuracy_before, "accuracy_after": accuracy_after}


def _build_example_record(
    result: TrialResult, source_index: int, scale: PredictionScale
) -> TableRecord:
    """Convert `result` to a public example. `source_index` is its row's index in the file."""
    trial = result.trial
    return {
        "row": source_index,
        "member": trial.variant,
        "before": trial.before,
        "after": trial.after,
        "classes": trial.class_order,
        "frame": trial.template,
        "said": scale.format_prediction(result.probs_before),
        "says": scale.format_prediction(result.probs_after),
    }
