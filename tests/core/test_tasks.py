"""Tests that a new built-in task needs one TOML file and no code."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.helpers.data import (
    REPOSITORY_ROOT,
    generate_logits,
    generate_nli_rows,
    write_jsonl,
    write_logits,
)
from tests.helpers.workflow import parse_job_counts, run_workflow

NEW_TASK_TOML = """
title = "Agree"
learning_rate = 7e-5
flags = ["negation"]

[task]
classes = ["agree", "disagree"]
bias_class = "disagree"
challenges = ["hard"]

[extra_aliases]
con = "disagree"

[[sources.pairs]]
url = "http://127.0.0.1:9/pairs.jsonl"
row_count = 1000

[[sources.hard]]
url = "http://127.0.0.1:9/hard.jsonl"
row_count = 100
"""


@pytest.mark.slow
def test_new_task_file_enables_task_in_cli_and_workflow(tmp_path):
    repository_copy = tmp_path / "repository_copy"
    for name in ("src", "workflow", "profiles", "envs"):
        shutil.copytree(REPOSITORY_ROOT / name, repository_copy / name)
    for name in ("Snakefile", "config.yaml"):
        shutil.copy(REPOSITORY_ROOT / name, repository_copy)
    (repository_copy / "src/cfdebias/core/built_in_tasks/agree.toml").write_text(NEW_TASK_TOML)
    environment = {"PYTHONPATH": str(repository_copy / "src")}

    def run_cli(arguments):
        command = [sys.executable, "-m", "cfdebias", *arguments.split()]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert "mnli|fever|qqp|agree|FILE" in run_cli("fit --help")
    rows = [
        {**row, "label": "con" if row["label"] == "contradiction" else "agree"}
        for row in generate_nli_rows(400)
    ]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    logits = generate_logits(rows, classes=["agree", "con"])
    write_logits(tmp_path / "logits.csv", logits, ["agree", "disagree"])
    run_cli("fit rows.jsonl --logits logits.csv --task agree -o debiaser.json")
    debiaser_json = json.loads((tmp_path / "debiaser.json").read_text())
    assert debiaser_json["task"]["classes"] == ["agree", "disagree"]
    assert [entry["flag"] for entry in debiaser_json["shortcuts"]] == ["negation"]

    config_args = ["--config", "experiment=paper", "tasks=agree", "seeds=1"]
    output = run_workflow(tmp_path, "--dry-run", "--printshellcmds", *config_args, **environment)
    job_counts = parse_job_counts(output)
    assert (job_counts["fetch"], job_counts["split"], job_counts["train"]) == (2, 3, 4)
    assert "--learning-rate 7e-05" in output
