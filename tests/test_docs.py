"""Tests that the examples in the README and the docs run, and that their links resolve."""

import json
import re
import shlex
import sys
from typing import NamedTuple

import pandas as pd
import pytest
import yaml

from cfdebias.experiment.config import WorkflowSettings
from cfdebias.models import hub
from tests.helpers.data import REPOSITORY_ROOT, generate_nli_rows, write_jsonl
from tests.helpers.workflow import read_workflow_scores, run_shell_command

HUB_MODELS = ("cross-encoder/nli-MiniLM2-L6-H768", "google/bert_uncased_L-2_H-128_A-2")


class PageResult(NamedTuple):
    """The result of running the examples of one page.

    Attributes:
        output: The standard output and standard error of all examples.
        verified_lines: The documented output lines that were compared with `output`, as words.
    """

    output: str
    verified_lines: list[list[str]]


@pytest.fixture
def page_runner(tmp_path):
    """A function that runs the code blocks of a Markdown page in `tmp_path`.

    A block whose first line is a comment with a file name is saved to that file. A `text` block
    documents the output of the previous block, which must contain each of its lines.
    """
    if not all(map(hub.is_reachable, HUB_MODELS)):
        pytest.skip("needs the Hugging Face Hub")
    write_jsonl(tmp_path / "dev.jsonl", generate_nli_rows(150))
    write_jsonl(tmp_path / "test.jsonl", generate_nli_rows(24, "test", challenge=True))

    def run_page(page_path, languages=("python", "sh")):
        markdown = (REPOSITORY_ROOT / page_path).read_text()
        outputs = []
        verified_lines = []
        previous_language = ""
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", markdown, re.M | re.S):
            if file_match := re.match(r"# ([\w/]+\.(?:py|yaml))\n", code):
                (tmp_path / file_match[1]).write_text(code)
            elif language in languages:
                command = code if language == "sh" else shlex.join([sys.executable, "-c", code])
                result = run_shell_command(tmp_path, command)
                assert result.returncode == 0, code + result.stderr[-5000:]
                outputs.append(result.stdout + result.stderr)
            elif language == "text" and previous_language in languages:
                expected_lines = [line.split() for line in code.splitlines() if "..." not in line]
                actual_lines = [line.split() for line in outputs[-1].splitlines()]
                missing_lines = [
                    line for line in expected_lines if line and line not in actual_lines
                ]
                assert missing_lines == [], outputs[-1]
                verified_lines += expected_lines
            previous_language = language
        return PageResult("".join(outputs), verified_lines)

    return run_page


@pytest.mark.slow
def test_readme_python_examples_print_documented_output(page_runner):
    result = page_runner("README.md", languages=["python"])
    assert result.verified_lines, "The README has no output block."


@pytest.mark.slow
def test_debiasing_page_examples_write_predictions(page_runner, tmp_path):
    assert "subcase: ln_reversed" in page_runner("docs/debiasing.md").output
    assert len(pd.read_csv(tmp_path / "predictions.csv")) == 24


@pytest.mark.slow
def test_auditing_page_examples_write_reports(page_runner, tmp_path):
    assert "in 150 rows" in page_runner("docs/auditing.md").output
    assert "Audit of the data in dev.jsonl" in (tmp_path / "data-audit.html").read_text()
    assert "150 rows" in (tmp_path / "audit.html").read_text()
    assert len(pd.read_csv(tmp_path / "predictions.csv")) == 24


@pytest.mark.slow
def test_probing_page_examples_print_documented_output(page_runner, tmp_path):
    assert page_runner("docs/probing.md").verified_lines, "The page has no output block."
    assert "<ins>" in (tmp_path / "probe.html").read_text()


@pytest.mark.slow
def test_comparing_page_examples_print_documented_output(page_runner):
    assert page_runner("docs/comparing.md").verified_lines, "The page has no output block."


@pytest.mark.slow
def test_judges_page_examples_write_verdicts(page_runner, tmp_path):
    rows = [
        {
            "question": f"Why {index}?",
            "answer_a": "It is so. " * (1 + index % 3),
            "answer_b": "That is the cause. " * (1 + index % 4),
            "label": "AB"[index % 2],
        }
        for index in range(60)
    ]
    write_jsonl(tmp_path / "pairs.jsonl", rows)
    assert "accuracy decided" in page_runner("docs/judges.md").output
    assert pd.read_csv(tmp_path / "verdicts.csv")["debiased"].isna().any()


@pytest.mark.workflow
def test_extending_page_examples_run_custom_task_loss_feature_query_model_and_sweep(
    page_runner, tmp_path
):
    page_runner("docs/extending.md")
    table = pd.read_csv(tmp_path / "results/answers/tables/table1.csv")
    systems = ["Baseline", "smoothed", "smoothed_more", "focal_1", "my-model"]
    queries = ["", " + TIE", " + TE", " + ratio"]
    assert table["Method"].tolist() == [system + query for system in systems for query in queries]
    assert table["qa (acc) tricky"].notna().all()
    significance = pd.read_csv(tmp_path / "results/answers/significance.csv")
    assert set(significance.query("against == 'baseline'")["method"]) == {*systems[1:4], "imported"}
    assert len(list(tmp_path.glob("results/answers/runs/qa/*/*/weights"))) == 4
    # The bias model has learned that long answers are correct, and the query removes that effect.
    imported_scores = read_workflow_scores(tmp_path, "answers").query(
        "method == 'imported' and metric == 'accuracy'"
    )
    dev_accuracy = imported_scores.query("split == 'dev'").groupby("query")["value"].first()
    assert dev_accuracy["ratio"] < dev_accuracy["plain"]
    bias_model = json.loads((tmp_path / "qa-debiaser.json").read_text())["bias_model"]
    assert "mine:answer_length" in bias_model["weights"]


def test_workflow_settings_have_defaults_and_documentation():
    defaults = yaml.safe_load((REPOSITORY_ROOT / "config.yaml").read_text())
    assert defaults.keys() == WorkflowSettings.model_fields.keys()
    page = (REPOSITORY_ROOT / "docs/settings.md").read_text()
    assert [name for name in WorkflowSettings.model_fields if f"`{name}`" not in page] == []


def test_markdown_links_resolve():
    for page in [
        *REPOSITORY_ROOT.glob("*.md"),
        *REPOSITORY_ROOT.glob("docs/*.md"),
        *REPOSITORY_ROOT.glob("results/*/*/README.md"),
    ]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page.name}: {file}#{anchor}"
