"""Helpers that run the real Snakemake workflow at a small scale, in a test's directory."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd

WORKFLOW_COMMAND = [sys.executable, "-m", "cfdebias", "workflow"]


def build_minimal_config_args(encoder, **overrides):
    """Return `--config` arguments for one task and seed on a local `encoder`, with no network."""
    settings = {
        "tasks": "[qqp]",
        "methods": "[baseline,conf_reg]",
        "seeds": "[1]",
        "generated_rows": 192,
        "encoder": encoder,
        "hub_models": "[]",
        **overrides,
    }
    return ["--config", *(f"{key}={value}" for key, value in settings.items())]


def run_workflow(directory, *arguments, expect_failure=False, **environment):
    """Run the workflow in `directory`, check its exit status, and return stdout with stderr."""
    result = subprocess.run(
        [*WORKFLOW_COMMAND, "--cores", "2", *map(str, arguments)],
        cwd=directory,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert bool(result.returncode) == expect_failure, result.stdout[-6000:]
    assert "Traceback" not in result.stdout, result.stdout[-6000:]
    return result.stdout


def count_planned_jobs(directory, *arguments, **environment):
    """Return the number of jobs of each rule in a dry run in `directory`."""
    return parse_job_counts(run_workflow(directory, "--dry-run", *arguments, **environment))


def parse_job_counts(output):
    """Return the number of jobs of each rule, from the job table in Snakemake's `output`."""
    rows = re.findall(r"^(\w+) +(\d+)$", output, re.MULTILINE)
    return {rule_name: int(job_count) for rule_name, job_count in rows}


def collect_step_commands(directory, *arguments):
    """Return the shell commands that a dry run in `directory` prints, by step name."""
    commands = {}
    output = run_workflow(directory, "--dry-run", "--printshellcmds", *arguments)
    for command, step_name in re.findall(r"(cfdebias step (\w+) .*)", output):
        commands.setdefault(step_name, []).append(command)
    return commands


def run_shell_command(directory, command):
    """Run `command` with bash in `directory`, with this virtual environment on the PATH."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-ec", command],
        cwd=directory,
        env={**os.environ, "PATH": search_path},
        capture_output=True,
        text=True,
    )


def read_workflow_scores(directory, experiment="demo"):
    """Read the `scores.csv` of `experiment` from a workflow that ran in `directory`."""
    return pd.read_csv(directory / "results" / experiment / "scores.csv", keep_default_na=False)
