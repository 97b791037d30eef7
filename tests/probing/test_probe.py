"""End-to-end tests of `probe`, on synthetic models with known shortcuts."""

import html
import json
import re
import shlex
from dataclasses import replace
from random import Random

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cfdebias
from cfdebias import Debiaser, InputError
from cfdebias.cli import main
from cfdebias.probing.report import _build_display_tables
from tests.helpers.data import generate_nli_rows, write_jsonl
from tests.helpers.sentiment import (
    NEGATIVE_WORDS,
    POSITIVE_WORDS,
    LexiconSentimentModel,
    generate_reviews,
)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """The working directory, with rows.jsonl, old.jsonl and the user module mine.py.

    The cue "honestly" correlates with "good" in old.jsonl, and with "bad" in rows.jsonl.
    """
    rows = generate_reviews(150, cue_rates=(0.6, 0.05))
    for row in rows[::3]:
        row["text"] = f"He said <b>so</b>: {row['text']}"
    write_jsonl(tmp_path / "rows.jsonl", rows)
    write_jsonl(tmp_path / "old.jsonl", generate_reviews(150, seed=1, cue_rates=(0.05, 0.6)))
    (tmp_path / "mine.py").write_text(
        "from tests.helpers.sentiment import LexiconSentimentModel\n"
        "model = LexiconSentimentModel()\n"
        "def add_signature(text): return text + ' iphone'\n"
    )
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_command(capsys, command):
    """Run `command`, and return its exit status, stdout and stderr."""
    status = main(shlex.split(command))
    return status, *capsys.readouterr()


def test_reports_mention_template_sentences(directory, capsys):
    command = "probe rows.jsonl --model mine:model --edits places --max-calls 6000 -o p.html"
    stdout = " ".join(run_command(capsys, command)[1].split())
    page = (directory / "p.html").read_text()
    fragments = ("150 of them with a sentence that we added", "0 of 150", "Lowest: Afghanistan")
    for fragment in fragments:
        assert fragment in stdout
        assert fragment in page
    assert "<td><bdi>Afghanistan</bdi></td>" in page


def test_probe_reports_signature_as_one_cue_with_correct_metrics():
    rows = generate_reviews(300)
    signed_rows = [row for row in rows if row["label"] == "good"][:30]
    for row in signed_rows:
        row["text"] += " Sent from my iPhone"
    probe = cfdebias.probe(rows, LexiconSentimentModel(), edits="case", max_calls=5000)
    cues = probe.cues.set_index("name")
    assert set(cues.index) - {*POSITIVE_WORDS, *NEGATIVE_WORDS} == {"sent from my iphone"}
    cue = cues.loc["sent from my iphone"]
    assert (cue.flag, cue.favours, cue.rows) == ("phrase:sent from my iphone", "good", 30)
    # Deleting the cue flips no row, because its rows are good. Inserting it flips every bad row.
    assert cue.deleted == 0
    assert cue.inserted == pytest.approx(100 * 150 / 270, abs=10)
    # The rows on which the cue was selected are excluded from the measurement.
    assert cue.deleted_rows < 30


def test_probe_separates_latin_word_from_adjacent_thai():
    thai_words = ["ดีมาก", "ราคาแพง", "ชอบเลย", "ใช้งานง่าย"]
    rows = [
        f"{thai_words[i % 4]}{'iphone' * (i % 3 == 0)}{thai_words[i // 4 % 4]} {i}"
        for i in range(90)
    ]
    cues = cfdebias.probe(rows, LexiconSentimentModel(), edits="punctuation", max_calls=1500).cues
    assert cues[["name", "rows", "deleted"]].values.tolist() == [["iphone", 30, 100]]


def test_probe_finds_chinese_cue_and_explains_skipped_edits():
    rng = Random(0)
    words = ["今天", "天气", "我们", "学校", "朋友", "喜欢", "电影", "手机"]
    rows = ["".join(rng.sample(words, 4)) + "。" for _ in range(100)]
    probe = cfdebias.probe(rows, LexiconSentimentModel(), max_calls=1500)
    assert probe.cues[["name", "inserted", "deleted"]].values.tolist() == [["手机", 100, 100]]
    assert probe.edits["name"].tolist() == ["punctuation"]
    assert "English" in probe.skipped["gender"]
    assert probe.skipped["case"] == "it changes none of the rows"


def test_probe_tests_order_only_for_symmetric_task():
    pairs = [
        (first["text"], second["text"])
        for first, second in zip(generate_reviews(40), generate_reviews(40, seed=1), strict=True)
    ]

    def build_model(*classes):
        return lambda rows: [classes[first < second] for first, second in rows]

    probe = cfdebias.probe(pairs, build_model("duplicate", "not duplicate"), max_calls=900)
    worst_edit = probe.edits.iloc[0]
    assert (worst_edit["name"], worst_edit["flips"]) == ("order", 100)
    probe = cfdebias.probe(pairs, build_model("yes", "no"), max_calls=200)
    assert "--edits" in probe.skipped["order"]


@pytest.mark.slow
@settings(max_examples=5)
@given(max_calls=st.integers(200, 1200), seed=st.integers(0, 9), has_reference=st.booleans())
def test_probe_calls_are_bounded_counted_and_reproducible(max_calls, seed, has_reference):
    rows = generate_reviews(100, cue_rates=(0.5, 0))
    reference_rows = generate_reviews(60, seed=1) if has_reference else None
    models = [LexiconSentimentModel(), LexiconSentimentModel()]
    for model in models:

        def score_texts(texts, model=model):
            return pd.DataFrame(model.logits(list(zip(texts))), columns=model.classes)

        probe = cfdebias.probe(rows, score_texts, reference_rows, max_calls=max_calls, seed=seed)
        assert probe.calls == len(model.received_texts) <= max_calls
    assert models[0].received_texts == models[1].received_texts


def test_probe_treats_each_word_spec_as_separate_edit():
    probe = cfdebias.probe(
        generate_reviews(40), LexiconSentimentModel(), edits="word:honestly,word:cast", max_flips=5
    )
    assert probe.gate.edits["word:honestly"] == "over"
    assert probe.edits.set_index("name")["flips"]["word:cast"] == 0


def test_reports_list_drifted_cue_once_and_name_reference_file(directory, capsys):
    command = "probe rows.jsonl --model mine:model --against old.jsonl --edits case"
    stdout = run_command(capsys, f"{command} --max-calls 4000 -o p.html")[1]
    assert len(re.findall("^honestly ", stdout, re.M)) == 1
    assert "on rows.jsonl, against old.jsonl" in (directory / "p.html").read_text()


def test_probe_counts_duplicate_rows_once():
    probe = cfdebias.probe(
        generate_reviews(30) * 20, LexiconSentimentModel(), edits="case", max_calls=500
    )
    assert probe.edits["rows"].tolist() == [30]


def test_probe_command_prints_json_and_exits_with_gate_status(directory, capsys):
    command = "probe rows.jsonl --model mine:model --max-calls 3000 --json"
    command += " --edits case,mine:add_signature"
    status, stdout, stderr = run_command(capsys, f"{command} --against old.jsonl --max-flips 5")
    summary = json.loads(stdout, parse_constant=pytest.fail)
    assert [edit["name"] for edit in summary["edits"]] == ["mine:add_signature", "case"]
    assert (status, summary["broken"][0]["flag"]) == (3, "word:honestly")
    assert "Over --max-flips 5: mine:add_signature" in stderr
    assert (summary["gate"]["verdict"], summary["noise"], summary["cues"]) == ("failed", 0, [])
    assert run_command(capsys, f"{command} --max-flips 70")[0] == 0


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--max-calls 10", "200 or more"),
        ("--max-flips nan", "from 0 to 100"),
        ("--edits gendre", "Did you mean 'gender'"),
        ("--against few.jsonl", "few.jsonl has 5 distinct rows"),
        ("--against pairs.jsonl", "number of texts"),
        ("--against old.jsonl -o old.jsonl", "also an input"),
    ],
)
def test_probe_command_rejects_invalid_options(directory, capsys, options, expected_message):
    write_jsonl(directory / "few.jsonl", generate_reviews(5) * 10)
    write_jsonl(directory / "pairs.jsonl", generate_nli_rows(30))
    status, stdout, stderr = run_command(capsys, f"probe rows.jsonl --model mine:model {options}")
    assert (status, stdout) == (1, "")
    assert re.search(expected_message, stderr)


def test_probe_command_rejects_logits_and_suggests_model(directory, capsys):
    with pytest.raises(SystemExit):
        main(["probe", "rows.jsonl", "--logits", "logits.csv"])
    assert "Pass --model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("corrupt_scores", "expected_message"),
    [
        (lambda scores: 1 / 0, "ZeroDivisionError"),
        (lambda scores: scores[1:], "one row of scores for each"),
        (lambda scores: np.tile(scores, 2), "all classes"),
        (lambda scores: scores * np.nan, "(?i)nan|finite|number|missing"),
    ],
)
def test_probe_raises_input_error_when_model_fails_midway(corrupt_scores, expected_message):
    model = LexiconSentimentModel()

    def score_texts(texts):
        scores = model.logits(list(zip(texts)))
        return corrupt_scores(scores) if len(model.received_texts) > 400 else scores

    with pytest.raises(InputError, match=expected_message):
        cfdebias.probe(generate_reviews(100), score_texts, labels="bad,good")


def extract_commands(page_path):
    """Return the arguments of each distinct `fit` or `repair` command on an HTML page."""
    commands = re.findall(r">cfdebias ((?:fit|repair) [^<]*)<", page_path.read_text())
    return [shlex.split(html.unescape(command)) for command in dict.fromkeys(commands)]


def measure_effect(name, rows, model):
    """Probe `model` for the flip rate of the edit `name`, or the shift of the cue `name`.

    A cue that flips no prediction is not listed, and its effect is 0.
    """
    if ":" not in name:
        return cfdebias.probe(rows, model, edits=name, max_calls=1000).edits["flips"][0]
    cues = cfdebias.probe(rows, model, edits="case", max_calls=2000).cues.set_index("flag")
    return cues["shift"].get(name, 0)


@pytest.mark.slow
def test_each_suggested_fit_command_removes_its_finding(directory, capsys):
    command = "probe rows.jsonl --model mine:model --against old.jsonl --max-calls 5000 -o p.html"
    status, stdout, _ = run_command(capsys, command)
    assert status == 0
    assert "“honestly” has stopped going with the text" in stdout
    page = (directory / "p.html").read_text()
    assert "<b>so" not in page
    assert "&lt;b&gt;so" in page
    # Only training can remove the effect of the edit "filler".
    assert "repair cannot train this model" in page
    commands = {
        arguments[arguments.index("--ignore") + 1]: arguments
        for arguments in extract_commands(directory / "p.html")
    }
    assert {"gender", "places", "word:honestly"} <= commands.keys()
    for name, arguments in commands.items():
        # Exit status 3 means that ignoring the cue reduces accuracy, as for a valid feature.
        if main(arguments) == 3:
            assert name.removeprefix("word:") in POSITIVE_WORDS + NEGATIVE_WORDS
            continue
        debiaser = Debiaser.load("debiaser.json", allow_import=True)

        def score_with_debiaser(texts, debiaser=debiaser):
            return pd.DataFrame(debiaser.predict_proba(texts), columns=debiaser.classes_)

        assert measure_effect(name, "rows.jsonl", LexiconSentimentModel()) > 0
        assert measure_effect(name, "rows.jsonl", score_with_debiaser) == 0


@pytest.mark.slow
def test_suggested_repair_command_reduces_its_finding(directory, nli_dir, capsys):
    write_jsonl(directory / "nli.jsonl", generate_nli_rows(300))
    command = f"probe nli.jsonl --model {nli_dir} --edits filler --max-calls 1000 -o p.html"
    assert run_command(capsys, command)[0] == 0
    commands = extract_commands(directory / "p.html")
    (repair_arguments,) = [arguments for arguments in commands if arguments[0] == "repair"]
    assert main(repair_arguments) == 0
    original_flip_rate = measure_effect("filler", "nli.jsonl", str(nli_dir))
    assert measure_effect("filler", "nli.jsonl", "repaired") < original_flip_rate


def test_display_tables_format_drifted_cue_score_of_zero_as_percentage():
    probe = cfdebias.probe(
        generate_reviews(30), LexiconSentimentModel(), edits="case", max_calls=200
    )
    drifted_cues = pd.DataFrame(
        {"flag": ["word:a", "word:b"], "before": [0.0, None], "now": [12.5, 0.0]}
    )
    records = _build_display_tables(replace(probe, broken=drifted_cues))["broken"]
    assert [(record["before"], record["now"]) for record in records] == [
        ("0.0%", "12.5%"),
        (None, "0.0%"),
    ]
