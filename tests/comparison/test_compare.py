"""Tests of `compare`, its review file, and `--ignore auto`, on reviews with a known shortcut."""

import csv
import html
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cfdebias
from cfdebias.cli import main
from cfdebias.core.arrays import softmax
from tests.helpers.browser import CHROMIUM_PATH, PHONE_WIDTH, run_chromium
from tests.helpers.sentiment import LexiconSentimentModel, generate_reviews

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")
# The old model associates "honestly" with "good", but these rows have it mostly in bad reviews.
ROWS = generate_reviews(300, cue_rates=(0.6, 0.05))
LABEL_BY_TEXT = {row["text"]: row["label"] for row in ROWS}
OLD_ERROR_COUNT = sum(row["label"] == "bad" and "honestly" in row["text"] for row in ROWS)
OLD_MODEL = f"{__name__}:score_with_shortcut"
NEW_MODEL = f"{__name__}:score_without_shortcut"
# Texts that a spreadsheet program would reinterpret, or that need quoting in CSV.
SPREADSHEET_UNSAFE_TEXTS = [
    "=1+1",
    "007",
    "1/2",
    "-5",
    "+1 this",
    "@me",
    'a;"b",\nc',
    " é ",
    "TRUE",
    "1e3",
    "NA",
    "x\ry",
]


def score_with_shortcut(texts):
    return pd.DataFrame(
        softmax(LexiconSentimentModel().logits(list(zip(texts)))),
        columns=LexiconSentimentModel.classes,
    )


def score_without_shortcut(texts):
    return score_with_shortcut([text.replace("honestly", "") for text in texts])[["good", "bad"]]


def score_with_position_bias(rows):
    """Prefer the first answer, unless the second is much longer."""
    first_probs = (0.2 if len(second) > len(first) + 4 else 0.7 for _, first, second in rows)
    return [{"A": prob, "B": 1 - prob} for prob in first_probs]


def build_scores(good_indices, row_count=200):
    """Build scores that predict "good" for the rows at `good_indices`, and otherwise "bad"."""
    good_probs = (0.9 if index in good_indices else 0.1 for index in range(row_count))
    return [{"bad": 1 - prob, "good": prob} for prob in good_probs]


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(ROWS).to_csv("labelled.csv", index=False)
    pd.DataFrame(ROWS)[["text"]].to_csv("rows.csv", index=False)


@pytest.fixture
def cli(capsys):
    """A function that runs a command, and returns its status, stdout (parsed if JSON), stderr."""

    def run_command(command):
        status = main(command.split())
        stdout, stderr = capsys.readouterr()
        if stdout.startswith("{"):
            return status, json.loads(stdout, parse_constant=pytest.fail), stderr
        return status, stdout, stderr

    return run_command


def read_review_file(path="review.csv"):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def label_review_file(path="review.csv", label_by_text=LABEL_BY_TEXT):
    table = read_review_file(path)
    table["label"] = table["text"].map(label_by_text)
    table.to_csv(path, index=False)
    return table


def test_compare_with_labels_reports_exact_gain_and_exit_status(cli):
    status, summary, _ = cli(f"compare labelled.csv {OLD_MODEL} {NEW_MODEL} --json")
    assert (status, summary["rows"], summary["broken"], summary["verdict"]) == (0, 300, 0, "better")
    assert summary["changed"] == summary["labelled"] == summary["mended"] == OLD_ERROR_COUNT
    assert summary["low"] < summary["gain"] == pytest.approx(OLD_ERROR_COUNT / 3)
    status, stdout, _ = cli(f"compare labelled.csv {NEW_MODEL} {OLD_MODEL}")
    assert status == 3
    assert f"worse: -{OLD_ERROR_COUNT / 3:.1f} points" in stdout
    assert cli(f"compare rows.csv {OLD_MODEL} {OLD_MODEL}")[0] == 0
    assert not Path("review.csv").exists()


def test_compare_writes_review_file_once_and_then_reads_it(cli):
    command = f"compare rows.csv {OLD_MODEL} {NEW_MODEL} --json"
    status, summary, stderr = cli(command)
    assert (status, summary["verdict"], summary["gain"]) == (4, "undecided", None)
    assert "Wrote 40 rows to review.csv" in stderr
    table = read_review_file()
    original_bytes = Path("review.csv").read_bytes()
    assert list(table) == ["review_key", "text", "label"]
    assert table["text"].str.contains("honestly").all()
    assert list(table["text"]) != sorted(table["text"], key=list(LABEL_BY_TEXT).index)
    assert set(table["label"]) == {""}
    assert cli(command)[0] == 4
    assert Path("review.csv").read_bytes() == original_bytes
    label_review_file()
    status, summary, _ = cli(command)
    assert (status, summary["verdict"]) == (0, "better")
    assert (summary["labelled"], summary["mended"]) == (40, 40)
    assert cli(f"compare rows.csv {NEW_MODEL} {OLD_MODEL}")[0] == 3


@pytest.mark.parametrize(
    ("separator", "encoding"), [(",", "utf-8-sig"), (";", "cp1252"), ("\t", "utf-8")]
)
def test_compare_reads_review_file_saved_by_spreadsheet(separator, encoding):
    texts = SPREADSHEET_UNSAFE_TEXTS
    scores = [[{"Bad": 1 - prob, "Good": prob}] * len(texts) for prob in (0.2, 0.8)]
    cfdebias.compare(texts, *scores, review="review.csv")
    table = read_review_file()
    assert not table["text"].str.match(r"[=@]|\+1 ").any()
    table["label"] = ["bad ", *["GOOD"] * 11]
    expected_text = table["text"][0].lstrip("'").strip()
    table = table.sort_values("review_key").assign(text="02-Jan", note="sûr")
    table["review_key"] = table["review_key"].str.upper()
    table.columns = table.columns.str.title()
    dialect = {"sep": separator, "lineterminator": "\r\n", "quoting": csv.QUOTE_ALL}
    table.to_csv("review.csv", index=False, encoding=encoding, **dialect)
    comparison = cfdebias.compare(texts, *scores, review="review.csv")
    assert (comparison.mended, comparison.broken) == (11, 1)
    assert comparison.changes.query("gain < 0")["texts"].item()[0].strip() == expected_text


def test_compare_counts_missing_labels_against_verdict_and_reports_misspelled_label(cli):
    command = f"compare rows.csv {OLD_MODEL} {NEW_MODEL} --json"
    cli(command)
    table = label_review_file()
    table.loc[:4, "label"] = ""
    table.to_csv("review.csv", index=False)
    status, summary, _ = cli(command)
    assert (status, summary["labelled"]) == (0, 35)
    table.loc[:9, "label"] = ""
    table[:30].to_csv("review.csv", index=False)
    status, _, stderr = cli(command)
    assert status == 4
    assert "20 labels are missing in review.csv" in stderr
    table.loc[7, "label"] = "baad"
    table.to_csv("review.csv", index=False)
    status, _, stderr = cli(command)
    assert status == 1
    assert f"{table['review_key'][7]}: Unknown label 'baad'. Did you mean 'bad'?" in stderr


def test_compare_rejects_review_file_of_other_rows_or_models_but_tolerates_noise():
    rows = [f"row {i}" for i in range(200)]
    old_scores = build_scores(())
    cfdebias.compare(rows, old_scores, build_scores(range(100)), review="review.csv")
    table = label_review_file(label_by_text=dict.fromkeys(rows, "good"))
    first_reviewed_index = int(table["text"][0].split()[1])
    labeled_bytes = Path("review.csv").read_bytes()
    mismatches = [(rows[::-1], range(100)), (rows, range(50, 150)), (rows, range(200))]
    for texts, good_indices in mismatches:
        with pytest.raises(cfdebias.InputError, match="belongs to other rows"):
            cfdebias.compare(texts, old_scores, build_scores(good_indices), review="review.csv")
    noisy_scores = build_scores(set(range(100)) - {first_reviewed_index})
    assert cfdebias.compare(rows, old_scores, noisy_scores, review="review.csv").labelled == 39
    assert Path("review.csv").read_bytes() == labeled_bytes


def test_compare_second_review_file_has_new_rows_and_higher_confidence():
    rows = [f"row {i}" for i in range(200)]
    arguments = rows, build_scores(()), build_scores(range(150))
    cfdebias.compare(*arguments, review="r.csv")
    first_sample = read_review_file("r.csv")["text"]
    label_review_file("r.csv", dict(zip(first_sample, ["good"] * 25 + ["bad"] * 15, strict=True)))
    comparison = cfdebias.compare(*arguments, review="r.csv")
    assert (comparison.verdict, comparison.gain) == ("undecided", 75 * 10 / 40)
    assert re.search(r"about 126 in all .* Wrote 60 rows to r-2\.csv", comparison.needs)
    second_sample = label_review_file("r-2.csv", dict.fromkeys(rows, "good"))["text"]
    assert set(second_sample).isdisjoint(first_sample)
    comparison = cfdebias.compare(*arguments, review="r.csv")
    assert (comparison.verdict, comparison.labelled, comparison.confidence) == ("better", 100, 97.5)


def test_compare_does_not_treat_partial_labels_as_random_sample():
    """The dataset labels only the rows that the new model fixes."""
    rows = [{"text": f"row {i}", "label": "good" if i < 30 else None} for i in range(200)]
    arguments = rows, build_scores(()), build_scores(range(150))
    assert "review=" in cfdebias.compare(*arguments).needs
    cfdebias.compare(*arguments, review="review.csv")
    label_review_file(label_by_text={row["text"]: "bad" for row in rows[30:]})
    comparison = cfdebias.compare(*arguments, review="review.csv")
    assert (comparison.verdict, comparison.broken) == ("worse", 40)
    assert comparison.low < -45 < comparison.high


def test_compare_counts_rows_without_prediction_as_errors():
    def predict_or_abstain(texts):
        return [None if "honestly" in text else LABEL_BY_TEXT[text] for text in texts]

    comparison = cfdebias.compare(ROWS, score_without_shortcut, predict_or_abstain)
    abstention_count = sum("honestly" in row["text"] for row in ROWS)
    assert comparison.unanswered == {"old": 0, "new": abstention_count}
    assert comparison.broken == abstention_count
    assert comparison.changes["new"].isna().all()


def test_compare_applies_debiaser_to_old_model_and_measures_flips(cli):
    cli(f"fit rows.csv --model {OLD_MODEL} --ignore word:honestly -o d.json")
    status, summary, _ = cli(
        f"compare labelled.csv {OLD_MODEL} d.json --edits word:honestly,case --json"
    )
    assert (status, summary["mended"]) == (0, OLD_ERROR_COUNT)
    cue_edit, case_edit = summary["edits"]
    bad_count = list(LABEL_BY_TEXT.values()).count("bad")
    assert (cue_edit["rows"], cue_edit["new"], case_edit["old"]) == (300, 0, 0)
    assert cue_edit["old"] == pytest.approx(bad_count / 3)
    # This debiaser receives a function object, so it stores no name for its model.
    debiaser = cfdebias.Debiaser(model=score_with_shortcut, ignore="word:honestly").fit(ROWS)
    assert cfdebias.compare(ROWS, score_with_shortcut, debiaser).mended == OLD_ERROR_COUNT
    debiaser.save("unnamed.json")
    assert cfdebias.compare(ROWS, score_with_shortcut, "unnamed.json").mended == OLD_ERROR_COUNT


def test_compare_uses_fields_of_judge_debiaser_and_counts_abstentions(cli):
    rows = [(f"Why {i}?", "x", "y" * (1 + i % 2 * 9), "B") for i in range(40)]
    pd.DataFrame(rows, columns=["q", "a", "b", "label"]).to_csv("pairs.csv", index=False)
    model = f"{__name__}:score_with_position_bias"
    cli(f"fit pairs.csv --model {model} --text q,a,b --choices a=A,b=B --ignore order -o d.json")
    summary = cli(f"compare pairs.csv {model} d.json --edits order --json")[1]
    assert (summary["unanswered"], summary["mended"]) == ({"old": 0, "new": 20}, 0)
    metrics = [summary["edits"][0][key] for key in ("rows", "old", "new_rows", "new", "added")]
    assert metrics == [40, 50, 20, 0, 0]


def test_compare_applies_score_debiaser_to_old_scores(cli):
    score_with_shortcut(LABEL_BY_TEXT).to_csv("old.csv", index=False)
    cli("fit labelled.csv --logits old.csv --shortcuts word:honestly -o d.json")
    expected = cli("evaluate d.json labelled.csv --logits old.csv --json")[1]
    status, summary, _ = cli("compare labelled.csv old.csv d.json --json")
    assert status == 0
    assert summary["gain"] == pytest.approx(expected["debiased"] - expected["plain"])
    assert summary["gain"] > 10


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("old.csv old.csv --edits case", "saved scores cannot be used"),
        ("old.csv old.csv --prompt {text}", "--prompt has no effect"),
        ("old.csv old.csv --choices a=bad,b=good", "--choices has no effect"),
        ("old.csv missing.csv", "Cannot read missing.csv"),
        ("old.csv bare.npy --labels good,bad", "would map the class bad of old.csv to good"),
        (f"{OLD_MODEL} {NEW_MODEL} --review labelled.csv", "must keep its columns review_key"),
        (f"{OLD_MODEL} {NEW_MODEL} --review review.xlsx", "review.xlsx must end in .csv"),
    ],
)
def test_compare_rejects_invalid_input(cli, arguments, expected_message):
    score_with_shortcut(LABEL_BY_TEXT).to_csv("old.csv", index=False)
    np.save("bare.npy", score_without_shortcut(LABEL_BY_TEXT).to_numpy())
    status, _, stderr = cli(f"compare rows.csv {arguments}")
    assert status == 1
    assert expected_message in stderr


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM_PATH, reason="chromium is not on PATH")
@pytest.mark.xdist_group("browser")
def test_comparison_page_escapes_changed_rows_and_fits_phone_width(cli, tmp_path):
    suffix = " <b>bold</b> " + "long" * 40
    texts = [text + suffix for text in LABEL_BY_TEXT]
    pd.DataFrame(ROWS).assign(text=texts).to_csv("rows.csv", index=False)
    command = f"compare rows.csv {OLD_MODEL} {NEW_MODEL} --edits case,typos,names -o page.html"
    assert cli(command)[0] == 0
    page = html.escape(Path("page.html").read_text())
    Path("frame.html").write_text(f"""<iframe width="{PHONE_WIDTH}" srcdoc="{page}"></iframe>
        <script>onload = () => {{ const page = frames[0].document; document.body.textContent =
        JSON.stringify([page.documentElement.scrollWidth, page.body.innerText]) }}</script>""")
    dom = run_chromium(tmp_path, "--dump-dom", (tmp_path / "frame.html").as_uri())
    width, text = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    assert width <= PHONE_WIDTH
    assert text.count("Old: good. New: bad. Label: bad.") == text.count("<b>bold</b>") == 25
    assert "typos" in text


def read_ignored_cues(path="d.json"):
    return json.loads(Path(path).read_text()).get("ignore", [])


def test_ignore_auto_requests_labels_and_ignores_cue_only_with_significant_gain(cli):
    reference_rows = generate_reviews(200, seed=1, cue_rates=(0.05, 0.6))
    pd.DataFrame(reference_rows).to_csv("before.csv", index=False)
    command = f"fit rows.csv --model {OLD_MODEL} --ignore auto --against before.csv -o d.json"
    assert cli(command)[0] == 4
    assert not Path("d.json").exists()
    table = label_review_file("d.review.csv")
    assert cli(command)[0] == 0
    assert read_ignored_cues() == ["word:honestly"]
    table[:8].to_csv("d.review.csv", index=False)
    assert cli(command)[0] == 4
    # With these labels, the cue is the valid feature and the rest of the text is the shortcut.
    old_predictions = score_with_shortcut(table["text"]).idxmax(axis=1)
    table.assign(label=old_predictions).to_csv("d.review.csv", index=False)
    assert cli(command)[0] == 0
    assert read_ignored_cues() == []
