"""Verdicts and significance markers, on synthetic scores and on the published numbers."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from cfdebias import Debiaser
from cfdebias.experiment.report import claims, paper_tables, summary_table
from cfdebias.experiment.report.contrasts import compute_gain
from cfdebias.experiment.report.results import ExperimentResults, ScoredSystem, read_provenance
from cfdebias.stats.seed_intervals import FOLD_COLUMNS
from tests.helpers.data import REPOSITORY_ROOT
from tests.helpers.experiment_results import LAPTOP_DIRECTORY, build_published_results

PROVENANCE = read_provenance(LAPTOP_DIRECTORY / "provenance.json")
BASELINE = ScoredSystem(PROVENANCE.settings.encoder, "baseline")
QUERY_CLAIM = "TIE and TE help on challenge sets"
TRAINING_CLAIM = "Debiased training helps"
AT_CHANCE_SCORES = {
    "on the challenge set": {"plain": [49, 49, 49], "debiased": [50.8, 50.8, 50.8]},
    "below chance": {"plain": [30, 30, 30], "debiased": [45, 45, 45]},
    "in distribution": {"plain": [50] * 3, "debiased": [60] * 3, "in_distribution": [34, 33, 34]},
    "in one seed": {"plain": [55] * 3, "debiased": [60] * 3, "in_distribution": [84, 84, 33]},
    "constant prediction": {
        "plain": [55] * 3,
        "debiased": [60] * 3,
        "in_distribution": [70] * 3,
        "recall": 100,
    },
}


def build_scores(
    method="baseline", *, plain, debiased=None, in_distribution=(84, 84, 84), recall=90
):
    """Build the rows of `scores.csv` for one system.

    `plain` and `debiased` are each seed's accuracy on the 30,000 rows of HANS, without a query and
    under both queries. `in_distribution` is on dev-mm, and `recall` on the bias class.
    """
    debiased = debiased or plain
    rows = []
    for query, hans_scores in {"plain": plain, "tie": debiased, "te": debiased}.items():
        shared_fields = {
            "task": "mnli",
            "model": BASELINE.model,
            "method": method,
            "query": query,
            "features": "as_released",
            "group": "",
            "c": 0.5,
            "sharpness": "none" if query == "plain" else "as_released",
        }
        for split, accuracies in (("hans", hans_scores), ("dev_mismatched", in_distribution)):
            for seed, accuracy in enumerate(accuracies[: len(plain)]):
                rows += [
                    shared_fields
                    | {"split": split, "seed": seed, "metric": metric, "value": float(value)}
                    for metric, value in {
                        "accuracy": accuracy,
                        "bias_class_accuracy": recall,
                    }.items()
                ]
    return pd.DataFrame(rows)


def build_results(*score_frames, eps_min=0.0):
    """By default every ASO test is significant, so only the report can withhold a marker."""
    scores = pd.concat(score_frames, ignore_index=True)
    return ExperimentResults(
        scores,
        significance=scores.query("metric == 'accuracy' and split == 'hans'").assign(
            eps_min=eps_min
        ),
        curves=pd.DataFrame(),
        provenance=PROVENANCE.model_copy(update={"tasks": PROVENANCE.tasks[:1]}),
    )


def add_folds(results, chance_score=50.0):
    """Add folds that shift all scores equally, so that a gain has no variance over rows."""
    folds = results.scores.query("metric == 'accuracy'").assign(rows=30_000, chance=chance_score)
    noise = np.linspace(-0.1, 0.1, len(FOLD_COLUMNS))
    folds[FOLD_COLUMNS] = folds["value"].to_numpy()[:, None] + noise
    return replace(results, folds=folds)


def get_claim_row(claim_text, results):
    table = claims.build_claims_table(results, claims.evaluate_claims(results))
    return next(row for row in table.rows if row[0] == claim_text)


def list_marked_rows(results):
    """List the titles of the rows of Table 1 whose HANS score has a significance marker."""
    return [row[0] for row in paper_tables.build_table1(results).data_rows if row[2].marker]


def collect_verdicts(results):
    """Return the verdicts by claim text and case name."""
    return {
        claim.text: {case.name: case.verdict for case in cases}
        for claim, cases in claims.evaluate_claims(results).items()
    }


@pytest.mark.parametrize(
    ("debiased", "expected"),
    [
        ([65, 66.1, 66.9], ["holds", "2 of 2"]),
        ([55, 56.1, 56.9], ["fails", "0 of 2"]),
        ([60.5, 71, 62.5], ["inconclusive", "0 of 2"]),  # the gain varies between seeds
        ([60.1, 61.1, 62.1], ["inconclusive", "0 of 2"]),  # a constant gain of 30 rows in 30,000
    ],
)
def test_claims_table_reports_verdict_and_case_count(debiased, expected):
    results = build_results(build_scores(plain=[60, 61, 62], debiased=debiased))
    assert get_claim_row(QUERY_CLAIM, results)[1:3] == expected


def test_table1_marks_gain_only_below_eps_min_threshold():
    scores = build_scores(plain=[60, 61, 62], debiased=[65, 66.1, 66.9])
    assert list_marked_rows(build_results(scores, eps_min=0.3)) == []
    assert list_marked_rows(build_results(scores, eps_min=0.1)) == [
        "Baseline + TIE",
        "Baseline + TE",
    ]


def test_claims_table_reports_estimate_and_interval():
    results = build_results(build_scores(plain=[60, 60, 60], debiased=[69, 70, 71]))
    gain_cell = get_claim_row(QUERY_CLAIM, results)[4]
    seed_margin = 4.302653 / 3**0.5
    example_margin = 1.959964 * ((60 * 40 + 70 * 30) / 30_000) ** 0.5
    margin = (seed_margin**2 + example_margin**2) ** 0.5
    assert (gain_cell.mean, *gain_cell.interval) == pytest.approx((10, 10 - margin, 10 + margin))


def test_claims_table_takes_verdict_from_weakest_case():
    baseline = build_scores(plain=[60, 61, 62])
    improved = build_scores("poe", plain=[65, 66, 67])
    unchanged = build_scores("reweighting", plain=[60, 61, 62])
    regressed = build_scores("conf_reg", plain=[55, 56, 57])
    row = get_claim_row(TRAINING_CLAIM, build_results(baseline, improved))
    assert row[1:4] == ["holds", "1 of 1", "PoE on HANS"]
    row = get_claim_row(TRAINING_CLAIM, build_results(baseline, improved, unchanged))
    assert row[1:3] == ["inconclusive", "1 of 2"]
    row = get_claim_row(TRAINING_CLAIM, build_results(baseline, improved, unchanged, regressed))
    assert row[1:4] == ["fails", "1 of 3", "Conf-Reg on HANS"]


def test_summary_table_reports_gain_and_cost_of_training_method():
    results = build_results(
        build_scores(plain=[60, 61, 62]),
        build_scores("poe", plain=[65, 66, 67], in_distribution=[82] * 3),
    )
    table = summary_table.build_summary_table(results)
    assert table.headers[1::3] == ["HANS", "dev-mm"]
    title, _, gain_cell, verdict, _, cost_cell = table.rows[1]
    assert (title, gain_cell.mean, verdict, cost_cell.mean) == ("PoE", 5, "holds", -2)


@pytest.mark.parametrize("scenario", AT_CHANCE_SCORES)
def test_report_withholds_verdict_and_marker_at_chance(scenario):
    results = build_results(build_scores(**AT_CHANCE_SCORES[scenario]))
    _, verdict, _, case_name, gain_cell = get_claim_row(QUERY_CLAIM, results)
    assert gain_cell.interval[0] > 0  # the interval alone would give "holds"
    summary = claims.summarize_verdicts(claims.evaluate_claims(results))
    assert "cases the models are at chance" in summary
    assert verdict == "inconclusive"
    assert case_name.endswith("at chance")
    assert list_marked_rows(results) == []


def test_report_gives_verdict_and_marker_if_query_raises_score_above_chance():
    results = build_results(build_scores(plain=[50, 50, 50], debiased=[60, 60, 60]))
    assert get_claim_row(QUERY_CLAIM, results)[1] == "holds"
    assert list_marked_rows(results) == ["Baseline + TIE", "Baseline + TE"]


def test_claims_table_accepts_one_seed_for_query_but_not_training_method():
    results = build_results(
        build_scores(plain=[60], debiased=[65]), build_scores("poe", plain=[70])
    )
    assert get_claim_row(QUERY_CLAIM, results)[1] == "holds"
    row = get_claim_row(TRAINING_CLAIM, results)
    assert row[1:4] == ["inconclusive", "0 of 1", "PoE on HANS: one seed"]
    assert "interval over examples alone" in summary_table.build_summary_table(results).caption


def test_claims_table_detects_small_gain_only_with_current_folds():
    results = build_results(build_scores(plain=[60, 61, 62], debiased=[60.1, 61.1, 62.1]))
    assert get_claim_row(QUERY_CLAIM, add_folds(results))[1] == "holds"
    other_results = build_results(build_scores(plain=[70, 71, 72], debiased=[70.1, 71.1, 72.1]))
    stale_folds = add_folds(other_results).folds
    assert get_claim_row(QUERY_CLAIM, replace(results, folds=stale_folds))[1] == "inconclusive"


def test_compute_gain_treats_majority_class_score_as_chance():
    results = build_results(build_scores(plain=[60, 60, 60], debiased=[80, 80, 80]))
    gain = compute_gain(add_folds(results, chance_score=80.0), BASELINE, "mnli", "hans", "te")
    assert gain.inconclusive_reason


def test_compute_gain_matches_mcnemar_margin_of_committed_logits(real_data_directory):
    results_directory = REPOSITORY_ROOT / "results/reference/existing"
    logits_directory = results_directory / "logits/roberta-large-mnli/seed0"
    data_directory = real_data_directory / "data/mnli"
    debiaser = Debiaser("mnli", query="te")
    debiaser.fit(data_directory / "dev_matched.jsonl.gz", logits_directory / "dev_matched.csv.gz")
    metrics = debiaser.evaluate(data_directory / "hans.jsonl.gz", logits_directory / "hans.csv.gz")
    expected_margin = 1.96 * 100 * (metrics["better"] + metrics["worse"]) ** 0.5 / 30_000
    system = ScoredSystem("FacebookAI/roberta-large-mnli", "existing")
    results = ExperimentResults.load(results_directory)
    interval = compute_gain(results, system, "mnli", "hans", "te").interval
    assert interval.high - interval.estimate == pytest.approx(expected_margin, rel=0.2)


def test_evaluate_claims_matches_manual_reading_of_published_numbers():
    verdicts = collect_verdicts(build_published_results())
    assert [*verdicts["Queries help existing models"].values()] == ["holds"] * 6
    assert [*verdicts["IPW is the best reweighting"].values()] == ["holds"] * 2
    assert [*verdicts["Sharpness control cuts TE's cost"].values()] == ["holds"] * 12
    # On FEVER dev, Reweighting loses 0.66 and Conf-Reg 1.37.
    cost_verdicts = verdicts["TIE costs under 0.5 in distribution"]
    assert [name for name, verdict in cost_verdicts.items() if verdict == "fails"] == [
        "Reweighting + TIE on FEVER dev",
        "Conf-Reg + TIE on FEVER dev",
    ]


def test_evaluate_claims_changes_verdict_with_scores():
    results = build_published_results(row_filter="method == 'focal' and split == 'hans'", shift=5)
    assert collect_verdicts(results)["IPW is the best reweighting"] == {
        "against Clark reweighting": "holds",
        "against Debiased focal loss": "fails",
    }
