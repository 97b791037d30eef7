"""The workarounds for Snakemake's Slurm plugins, tested with fake Slurm commands."""

import asyncio
import subprocess
from types import SimpleNamespace

import pytest

from cfdebias.experiment.execution import slurm


@pytest.fixture
def write_fake_command(tmp_path, monkeypatch):
    """A function that replaces one of Slurm's commands with a shell script."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))

    def write_script(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return write_script


def test_preserve_slurm_config_restores_removed_variable(write_fake_command, monkeypatch):
    write_fake_command("srun", 'echo "$SLURM_CONF|$2"')
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_CONF", "/a site's $directory/slurm.conf")
    slurm.preserve_slurm_config()
    monkeypatch.delenv("SLURM_CONF")
    output = subprocess.check_output("srun -n1 'a b'", shell=True, text=True)
    assert output == "/a site's $directory/slurm.conf|a b\n"


@pytest.mark.parametrize(
    ("squeue_script", "expected"),
    [
        ("echo PREEMPTED", "CANCELLED"),
        ("echo 'Invalid job id specified' >&2; exit 1", "CANCELLED"),
        ("echo PENDING", "PREEMPTED"),
        ("echo 'Unable to contact slurm controller' >&2; exit 1", "PREEMPTED"),
    ],
)
def test_fail_preempted_jobs_cancels_unless_requeue_is_possible(
    write_fake_command, squeue_script, expected
):
    async def query_accounting(*_):
        return {"1": "PREEMPTED", "2": "RUNNING"}, 0.1

    write_fake_command("squeue", squeue_script)
    plugin = SimpleNamespace(query_job_status=query_accounting)
    slurm.fail_preempted_jobs(plugin)
    states, _ = asyncio.run(plugin.query_job_status("sacct", None))
    assert states == {"1": expected, "2": "RUNNING"}
