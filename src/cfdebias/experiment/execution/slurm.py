"""Workarounds for two bugs in Snakemake's Slurm plugins (version 2.8)."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from cfdebias.core.storage import compute_fingerprint, write_atomically

SLURM_COMMANDS = ("sacct", "sacctmgr", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")


def preserve_slurm_config() -> None:
    """Put wrapper scripts on the PATH that call Slurm's commands with the current SLURM_CONF.

    Inside a job, the plugins remove the SLURM_* variables before they call `srun` or `sbatch`,
    which then cannot find a cluster whose slurm.conf is not in the default location.
    """
    if "SLURM_JOB_ID" not in os.environ or "SLURM_CONF" not in os.environ:
        return
    assignments = shlex.join(f"{name}={os.environ[name]}" for name in ("SLURM_CONF", "PATH"))
    directory = Path(".snakemake", "slurm_commands", compute_fingerprint(assignments)).absolute()
    for command in filter(shutil.which, SLURM_COMMANDS):
        if not (directory / command).exists():
            with write_atomically(directory / command) as temporary_path:
                temporary_path.write_text(f'#!/bin/sh\nexport {assignments}\nexec {command} "$@"\n')
                temporary_path.chmod(0o755)
    os.environ["PATH"] = f"{directory}{os.pathsep}{os.environ['PATH']}"


def fail_preempted_jobs(plugin: Any) -> None:
    """Patch the module `plugin` to retry a preempted job that Slurm will not requeue.

    The plugin treats the state PREEMPTED as running, and would wait forever.
    """
    query_original_status = plugin.query_job_status

    async def query_job_status(*arguments: Any) -> Any:
        states, query_seconds = await query_original_status(*arguments)
        for job_id, state in (states or {}).items():
            if state == "PREEMPTED" and _has_job_ended(job_id):
                states[job_id] = "CANCELLED"
        return states, query_seconds

    plugin.query_job_status = query_job_status


def _has_job_ended(job_id: str) -> bool:
    """Query the controller, because accounting may still report a requeued job as PREEMPTED."""
    command = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job_id}"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        return "Invalid job id" in result.stderr  # the controller has purged the job
    return result.stdout.strip() in ("", "PREEMPTED")
