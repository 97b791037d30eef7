"""Tests of the audit's HTML report: its numbers are reproducible, and its commands work."""

import html
import io
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cfdebias import Debiaser, InputError
from cfdebias.cli import main
from cfdebias.cli.audit import _format_fit_command
from cfdebias.cli.parser import build_parser
from cfdebias.cues import flags, highlight
from tests.helpers.audit_corpora import generate_calibrated_corpus, generate_cue_corpus
from tests.helpers.data import write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")


@pytest.fixture
def audit_runner(tmp_path, monkeypatch, capsys):
    """A function that runs `audit` in `tmp_path`, and returns the findings and the HTML page."""
    monkeypatch.chdir(tmp_path)

    def run_audit_command(rows, logits, *options):
        write_jsonl(tmp_path / "my rows.jsonl", rows.to_dict("records"))
        logits.to_csv("logits.csv", index=False)
        command = ["audit", "my rows.jsonl", "--logits", "logits.csv", *options]
        assert main([*command, "--json", "-o", "page.html"]) == 0
        return json.loads(capsys.readouterr().out)["shortcuts"], Path("page.html").read_text()

    return run_audit_command


def extract_tag_contents(tag, page):
    return list(map(html.unescape, re.findall(f"<{tag}>(.*?)</{tag}>", page, re.S)))


def extract_articles(page):
    """Return the `<article>` element of each finding on `page`."""
    return re.findall("<article.*?</article>", page, re.S)


def verify_suggested_commands(rows, findings, page, capsys):
    """Assert that each command on `page` reduces its finding's false positives.

    Returns the number of commands that are suggested for single findings.
    """

    def count_false_positives(fit_command):
        """Run `fit_command`, and count each finding's false positives before and after."""
        assert main(shlex.split(fit_command)[1:]) == 0
        assert main(["apply", "debiaser.json", "my rows.jsonl", "--logits", "logits.csv"]) == 0
        table = pd.read_csv(io.StringIO(capsys.readouterr().out), keep_default_na=False)
        first_texts = table.get("first", pd.Series("", table.index)).tolist()
        second_texts = table["second" if "second" in table else "text"].tolist()
        groups = {name: rows[name].astype(str).tolist() for name in rows}
        specs = [finding["flag"] for finding in findings]
        flag_masks = flags.compute_flag_mask(specs, first_texts, second_texts, groups).T
        counts = []
        for finding, flag_mask in zip(findings, flag_masks, strict=True):
            negatives = table[flag_mask & (table["label"] != finding["favours"])]
            counts.append((negatives[["plain", "debiased"]] == finding["favours"]).sum().tolist())
        return counts

    combined_command = extract_tag_contents("pre", page)[0]
    reduced_count = sum(after < before for before, after in count_false_positives(combined_command))
    assert f"shrinks {reduced_count} of the {len(findings)}" in page
    command_count = 0
    for finding_index, article in enumerate(extract_articles(page)):
        for command in extract_tag_contents("pre", article):
            count_before, count_after = count_false_positives(command)[finding_index]
            assert count_after < count_before, command
            command_count += 1
    return command_count


def test_page_escapes_text_and_each_command_reduces_its_finding(audit_runner, capsys):
    rows, logits = generate_cue_corpus(" <script>Friday</script>")
    group_value = 'a,b "c"\r\n$(touch ran) <img src=x>'
    rows = rows.assign(site=np.where(rows.index % 3, "press", group_value))
    rows = rows.rename(columns={"text": "review", "site": "k=v"})
    logits.loc[rows["k=v"] == group_value, "bad"] += 3
    findings, page = audit_runner(rows, logits, "--text", "review", "--group", "k=v")
    assert not re.search('<(script|img|link)|(href|src)="[^#]', page)
    headline = extract_tag_contents("h1", page)[0]
    assert headline.startswith(f"{len(findings)} shortcuts found in 1,500 rows")
    assert page.count("<circle") == len(findings)
    assert "script>Friday</script" in extract_tag_contents("mark", page)
    specs = [finding["flag"] for finding in findings]
    assert r'group:k\=v=a,b "c" $(touch ran) <img src=x>' in specs
    assert verify_suggested_commands(rows, findings, page, capsys) == len(findings)


def test_page_has_working_commands_for_two_class_cue_and_class_bias(audit_runner, capsys):
    rows, logits = generate_calibrated_corpus([0.25] * 4, signal_strength=2, seed=0, row_count=2000)
    rows.loc[rows.index % 5 == 0, "text"] += " cue"
    logits.loc[rows.index % 5 == 0, ["a", "b"]] += 3
    findings, page = audit_runner(rows, logits - [0, 0, 0, 9])
    assert findings[0]["shuns"] == "d"
    cue_classes = [finding["favours"] for finding in findings if finding["name"] == "x cue"]
    assert sorted(cue_classes) == ["a", "b"]
    assert verify_suggested_commands(rows, findings, page, capsys) == len(findings)


def test_page_explains_why_finding_has_no_command(audit_runner, capsys):
    rows, logits = generate_cue_corpus(row_count=900)
    # The cue "rare" favors "bad" but occurs only in "good" rows, so it has no bias-aligned rows.
    cue_indices = np.flatnonzero(rows["label"] == "good")[:40]
    rows.loc[cue_indices, "text"] += " rare"
    logits.loc[cue_indices, "bad"] += 9
    findings, page = audit_runner(rows, logits)
    assert verify_suggested_commands(rows, findings, page, capsys) == len(findings) - 1
    assert "only 0 rows have it and the label it favours" in page
    assert main(shlex.split(extract_tag_contents("pre", page)[0])[1:]) == 0
    stderr = capsys.readouterr().err
    assert all(finding["flag"] in stderr for finding in findings)


def test_page_has_working_commands_for_real_model(real_data_directory, audit_runner, capsys):
    rows = pd.read_json(real_data_directory / "data/mnli/dev_matched.jsonl.gz", lines=True)[:4000]
    logits_path = real_data_directory / "logits/bert-base-mnli/seed1/dev_matched.csv.gz"
    findings, page = audit_runner(rows, pd.read_csv(logits_path)[:4000])
    assert verify_suggested_commands(rows, findings, page, capsys) >= 3


def test_page_describes_pair_finding_with_reproducible_rates(audit_runner):
    rng = np.random.default_rng(0)
    premise_mask, hypothesis_mask, positive_mask = rng.random((3, 900)) < 0.4
    premises = [f"p{i}" + " cat" * has_cue for i, has_cue in enumerate(premise_mask.tolist())]
    hypotheses = [
        f"h{i} " + ("Cat" if has_cue else "dog") for i, has_cue in enumerate(hypothesis_mask)
    ]
    labels = np.where(positive_mask, "yes", "no")
    rows = pd.DataFrame({"premise": premises, "hypothesis": hypotheses, "label": labels})
    cue_mask = hypothesis_mask & ~premise_mask
    predicted_mask = positive_mask | (rng.random(900) < np.where(cue_mask, 0.6, 0.05))
    # An unlabeled row makes the indices in the file differ from those in the audit.
    rows.loc[0, "label"] = None
    _, page = audit_runner(rows, pd.DataFrame({"yes": 2.0 * predicted_mask, "no": 1.0}))
    negative_mask = rows["label"] == "no"
    cue_rate = predicted_mask[negative_mask & cue_mask].mean()
    base_rate = predicted_mask[negative_mask & ~cue_mask].mean()
    assert (
        f"Among rows for which yes is wrong, the model says it {cue_rate:.0%} of the time when the "
        f"second text has “cat” and the first does not, against {base_rate:.0%} otherwise."
    ) in page
    example_pattern = r"Row (\d+)\..*?premise.*?>p(\d+).*?hypothesis"
    examples = re.findall(example_pattern, extract_articles(page)[0], re.S)
    assert len(examples) == 4
    assert all(int(row_number) == int(row_index) + 1 for row_number, row_index in examples)


def test_reports_suggest_no_command_for_hard_predictions(audit_runner, capsys):
    rows, logits = generate_cue_corpus()
    findings, page = audit_runner(rows, logits.idxmax(axis=1).to_frame("prediction"))
    assert main(["audit", "my rows.jsonl", "--logits", "logits.csv"]) == 0
    assert findings
    for report in (page, capsys.readouterr().out):
        assert "Removing a shortcut needs the model" in report
        assert "cfdebias fit" not in report


def test_format_fit_command_preserves_dataset_and_model_options():
    arguments = ["--model", "m", "--prompt=-{text}'s mood?", "--answers", "a,b", "--label", "y z"]
    parser = build_parser()
    audit_options = parser.parse_args(["audit", "rows.csv", *arguments, "--trust-remote-code"])
    fit_options = parser.parse_args(shlex.split(_format_fit_command(audit_options, "auto"))[1:])
    for name in ("rows_path", "model", "prompt", "answers", "label", "trust_remote_code"):
        assert getattr(fit_options, name) == getattr(audit_options, name)


def test_shortcut_spec_rejects_unknown_class():
    with pytest.raises(InputError, match="Did you mean 'good'"):
        Debiaser(shortcuts="word:friday->god").fit(*generate_cue_corpus(row_count=100))


def test_build_diff_example_shows_edit_in_middle_of_long_text():
    filler = "lorem ipsum " * 5000
    old_texts, new_texts = (
        ("same", f"{filler}{pronoun} left. {filler}") for pronoun in ("he", "she")
    )
    example = highlight.build_diff_example(0, old_texts, new_texts, "", ("first", "second"))
    _, old_line, new_line = example.lines
    marked_texts = [
        [text for text, is_marked in line.segments if is_marked] for line in (old_line, new_line)
    ]
    assert marked_texts == [["he"], ["she"]]
    assert sum(len(text) for text, _ in new_line.segments) < 400
