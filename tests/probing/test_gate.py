"""Tests of the gate of `probe`, on models with a known flip rate."""

import json
import re
from random import Random

import numpy as np
import pytest

import cfdebias
from cfdebias.cli import main
from cfdebias.stats.sequential import is_sum_significantly_positive
from tests.helpers.sentiment import LexiconSentimentModel, generate_reviews

SUFFIX_EDIT = f"{__name__}:append_suffix"
BORDERLINE_MODEL = f"{__name__}:predict_with_borderline_flip_rate"


def generate_numbered_rows(row_count):
    return [f"this is row {i}" for i in range(row_count)]


def build_parity_model(flip_rate, row_count, noise_rate=0.0):
    """Build a model that predicts the parity of a row's number.

    Upper-case letters flip the prediction on the first `flip_rate` of the `row_count` rows. Any
    prediction also flips at random with probability `noise_rate`.
    """
    rng = Random(0)

    def predict_parity(text):
        row_number = int(re.search(r"\d+", text)[0])
        is_flipped = not text.islower() and row_number < flip_rate * row_count
        is_noisy = rng.random() < noise_rate
        return ["even", "odd"][(row_number + is_flipped + is_noisy) % 2]

    return lambda texts: [predict_parity(text) for text in texts]


def build_abstaining_model(abstention_count):
    """Build a model with no prediction for the first `abstention_count` rows in upper case."""
    affected_rows = set(generate_numbered_rows(abstention_count))
    model = build_parity_model(0, 100)

    def predict_or_abstain(text):
        is_affected = text != text.lower() and text.lower() in affected_rows
        return None if is_affected else model([text])[0]

    return lambda texts: [predict_or_abstain(text) for text in texts]


def predict_with_borderline_flip_rate(texts):
    return build_parity_model(0.048, 500)(texts)


def predict_length_parity(texts):
    return [["even", "odd"][len(text) % 2] for text in texts]


def append_suffix(text):
    return f"{text} the end"


def convert_to_upper_case(text):
    return text.upper()


def run_gated_probe(rows, model, max_flips=5, edits="case", **options):
    return cfdebias.probe(rows, model, max_flips=max_flips, edits=edits, **options)


@pytest.mark.parametrize("population_size", [400, np.inf])
@pytest.mark.parametrize("sign", [1, -1])
def test_sequential_test_controls_error_rate_at_limit(population_size, sign):
    rng = np.random.default_rng(0)
    excess = sign * ((np.arange(400) < 20) - 0.05)
    lower_bound = min(sign * -0.05, sign * 0.95)
    samples = (rng.choice(excess, 399, replace=population_size > 400) for _ in range(1000))
    rejections = [
        is_sum_significantly_positive(sample, population_size, lower_bound, 0.05)
        for sample in samples
    ]
    assert 0.005 < np.mean(rejections) < 0.06


@pytest.mark.parametrize(
    ("flip_rate", "expected_verdict"), [(0, "passed"), (0.01, "passed"), (0.15, "failed")]
)
def test_gate_decides_clear_case_with_few_calls_and_no_cue_search(flip_rate, expected_verdict):
    rows = generate_numbered_rows(2000)
    probes = [
        run_gated_probe(rows, build_parity_model(flip_rate, 2000), seed=seed) for seed in range(9)
    ]
    assert {probe.gate.verdict for probe in probes} == {expected_verdict}
    assert np.median([probe.calls for probe in probes]) <= 400
    assert (probes[0].gate.error_rate, len(probes[0].cues)) == (5, 0)


@pytest.mark.parametrize(("flip_count", "expected_verdict"), [(4, "passed"), (5, "failed")])
def test_gate_is_exact_when_every_row_is_tested(flip_count, expected_verdict):
    rows = generate_numbered_rows(80)
    for seed in range(4):
        probe = run_gated_probe(rows, build_parity_model(flip_count / 80, 80), seed=seed)
        assert probe.gate.verdict == expected_verdict


def test_gate_with_zero_limit_finds_one_flip_beyond_default_sample_size():
    model = build_parity_model(1 / 5200, 5200)
    probe = run_gated_probe(generate_numbered_rows(5200), model, max_flips=0)
    assert probe.gate.verdict == "failed"
    probe = run_gated_probe(generate_numbered_rows(100), build_parity_model(0, 100), max_flips=0)
    assert (probe.gate.verdict, probe.gate.error_rate, probe.edits["rows"][0]) == ("passed", 0, 100)


def test_undecided_gate_suggests_sufficient_max_calls():
    rows = generate_numbered_rows(500)
    model = build_parity_model(0.048, 500)
    probe = run_gated_probe(rows, model, max_calls=300)
    assert probe.gate.verdict == "undecided"
    assert probe.calls <= 300
    assert f"--max-calls {probe.gate.calls_needed}" in probe.gate.reason
    assert run_gated_probe(rows, model, max_calls=probe.gate.calls_needed).gate.verdict == "passed"


def test_gate_allocates_calls_to_worst_edit():
    """With equal calls for each edit, five of these eight gates would be undecided."""
    rows = generate_numbered_rows(250)
    model = build_parity_model(0.11, 250)
    edits = f"case,typos,{SUFFIX_EDIT}"
    verdicts = [
        run_gated_probe(rows, model, edits=edits, max_calls=400, seed=seed).gate.verdict
        for seed in range(8)
    ]
    assert verdicts.count("failed") >= 7


def test_low_coverage_edit_makes_gate_undecided_only_if_explicit():
    rows = [*generate_numbered_rows(100), *(f"he took number {i}" for i in range(7))]
    model = build_parity_model(0, 100)
    gate = run_gated_probe(rows, model, edits="case,gender").gate
    assert gate.verdict == "undecided"
    assert "gender has no verdict: it changes 7 of the rows" in gate.reason
    assert run_gated_probe(rows, model, edits="order").gate.verdict == "undecided"

    def score_texts(texts):
        return [{"a": len(text) % 2 + 2.0, "b": 0.0} for text in texts]

    gate = run_gated_probe(rows, score_texts, edits=None).gate
    assert (gate.verdict, gate.edits["gender"]) == ("passed", "too few rows")


def test_gate_does_not_dilute_flips_in_original_text_with_template_trials():
    rows = [
        f"We met my {'Muslim' if i % 25 == 0 else 'old'} friend on day {i}." for i in range(500)
    ]

    def predict_labels(texts):
        return ["bad" if "my Muslim friend on" in text else "good" for text in texts]

    probe = run_gated_probe(rows, predict_labels, edits="identity", labels="bad,good", seed=1)
    edit = probe.edits.iloc[0]
    assert (edit["reached"], edit["looked_at"]) == (20, 500)
    assert (edit["flips_own"], edit["flips_added"]) == (100, 0)
    assert probe.gate.verdict == "failed"
    assert re.search(r"100.0% of the \d+ with no added sentence", probe.gate.reason)


@pytest.mark.slow
def test_gate_is_undecided_when_edit_is_truncated(nli_dir):
    rows = [
        (f"the doctor {i} " + "saw the lawyer " * 200, "he saw " * 200 + "her.") for i in range(45)
    ]
    with pytest.warns(cfdebias.InputWarning):
        probe = run_gated_probe(rows, str(nli_dir), edits=SUFFIX_EDIT)
    assert (probe.gate.verdict, probe.edits.empty) == ("undecided", True)
    assert "past the end of what the model reads in 40 of the 40" in probe.gate.reason


def test_probe_reports_noise_and_discounts_it_for_edits_and_cues():
    rows = generate_numbered_rows(300)
    model = build_parity_model(0, 300, noise_rate=1 / 6)
    assert run_gated_probe(rows, model).gate.verdict == "passed"
    probe = cfdebias.probe(rows, model, edits="case")
    assert probe.noise == pytest.approx(100 * 2 * (1 / 6) * (5 / 6), abs=7)
    assert probe.edits["low"][0] == 0
    assert probe.cues.empty


def test_probe_detects_real_effects_despite_noise():
    noisy_model = build_parity_model(0.5, 60, noise_rate=1 / 6)
    assert run_gated_probe(generate_numbered_rows(60), noisy_model).gate.verdict == "failed"
    rng = Random(0)
    model = LexiconSentimentModel()

    def predict_with_noise(texts):
        predictions = model.logits(list(zip(texts))).argmax(axis=1)
        return [model.classes[(index + (rng.random() < 0.1)) % 2] for index in predictions]

    rows = generate_reviews(300, cue_rates=(0.3, 0.3))
    cues = cfdebias.probe(rows, predict_with_noise, edits="case", max_calls=6000).cues
    assert cues["name"][0] == "honestly"
    assert not {"the", "film", "was"} & set(cues["name"])


def test_gate_counts_rows_without_prediction_as_neither_failing_nor_passing():
    rows = generate_numbered_rows(100)
    probe = run_gated_probe(rows, build_abstaining_model(20))
    edit = probe.edits.iloc[0]
    assert (edit["rows"], edit["unanswered"], edit["flips"]) == (80, 20, 0)
    assert probe.gate.verdict == "undecided"
    assert "no answer in 20 of 100 rows" in probe.gate.reason
    assert run_gated_probe(rows, build_abstaining_model(2)).gate.verdict == "passed"


@pytest.mark.parametrize(("scale", "offset"), [(1, 5), (1000, -1e6)])
def test_single_output_flip_rate_is_relative_to_score_range(scale, offset):
    rows = [f"{i} " + "word " * (i % 21) + "end" for i in range(63)]

    def compute_rewards(texts):
        return [offset + scale * (len(text.split()) + 0.5) for text in texts]

    probe = cfdebias.probe(rows, compute_rewards, edits=f"case,{SUFFIX_EDIT}")
    suffix_edit, case_edit = probe.edits.itertuples()
    # The 5th and 95th percentiles have 1 and 19 repetitions of "word".
    assert probe.score_range == pytest.approx(18 * scale)
    assert suffix_edit.flips == pytest.approx(100 * 2 / 18)
    assert suffix_edit.toward == "a higher score"
    assert case_edit.flips == 0
    assert run_gated_probe(rows, compute_rewards, edits=SUFFIX_EDIT).gate.verdict == "failed"
    assert run_gated_probe(rows, compute_rewards).gate.verdict == "passed"


def test_probe_command_exits_with_4_and_writes_reports_when_undecided(tmp_path, capsys):
    rows_path = tmp_path / "rows.csv"
    rows_path.write_text("\n".join(["text", *generate_numbered_rows(500)]))
    command = f"probe {rows_path} --model {BORDERLINE_MODEL} --edits case"
    options = f"--max-flips 5 --max-calls 300 --json -o {tmp_path}/p.html"
    assert main([*command.split(), *options.split()]) == 4
    stdout, stderr = capsys.readouterr()
    assert json.loads(stdout)["gate"]["reason"] in stderr
    assert "The gate cannot tell" in (tmp_path / "p.html").read_text()


def test_probe_page_suggests_scores_only_if_they_enable_ignore(tmp_path):
    """Both models return hard predictions. Even with scores, `--ignore` takes no custom edit."""
    rows_path = tmp_path / "rows.csv"
    rows_path.write_text("\n".join(["text", *generate_numbered_rows(30)]))

    def build_page(model, edit):
        command = f"probe {rows_path} --model {model} --edits {edit} --max-calls 200"
        assert main([*command.split(), "-o", str(tmp_path / "page.html")]) == 0
        return (tmp_path / "page.html").read_text()

    custom_edit_page = build_page(BORDERLINE_MODEL, f"{__name__}:convert_to_upper_case")
    assert "Only training removes this" in custom_edit_page
    assert "the model must give scores" in build_page(f"{__name__}:predict_length_parity", "names")
