"""Tests that, without flock, a lock is acquired after its holder dies on another host."""

import os
import subprocess
import sys

import pytest

from cfdebias.experiment.execution import gpu_slots
from tests.helpers.workflow import run_workflow

# A sitecustomize module that disables flock in every Python process of these tests.
NO_FLOCK_SOURCE = """
import errno, fcntl, os, socket
from cfdebias.core import storage

def flock(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock, storage.LEASE_SECONDS = flock, 2
socket.gethostname = lambda: os.environ.get("NODE", "local-host")
"""
HOLD_LOCK_SCRIPT = """
import pathlib, sys
from cfdebias.core import storage
with storage.create_file_lock(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def no_flock_environment(tmp_path):
    """Environment variables that simulate a file system without flock."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(NO_FLOCK_SOURCE)
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path[1:]])}


@pytest.fixture
def lock_holder_factory(tmp_path, no_flock_environment):
    """A function that starts a process that holds a lock under another host name."""
    holders = []

    def start_lock_holder(path):
        popen_options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = {**os.environ, **no_flock_environment, "NODE": "remote-host"}
        command = [sys.executable, "-c", HOLD_LOCK_SCRIPT, tmp_path / path]
        holders.append(subprocess.Popen(command, env=environment, **popen_options))
        assert holders[-1].stdout.readline() == "held\n"
        return holders[-1]

    yield start_lock_holder
    for holder in holders:
        holder.kill()
        holder.communicate()


@pytest.mark.parametrize("lock_path", ["job.lock", "slots/7-0.lock"])
def test_step_blocks_on_lock_until_holder_is_killed(
    tmp_path, no_flock_environment, lock_holder_factory, lock_path
):
    holder = lock_holder_factory(lock_path)
    step_args = ["step", "fetch_model", "--name", ".", "--gpu", "--log", "job.log", "-o", "done"]
    environment = {
        **os.environ,
        **no_flock_environment,
        gpu_slots.SLOTS_ENV_VAR: "7",
        gpu_slots.LOCK_DIRECTORY_ENV_VAR: "slots",
    }
    with subprocess.Popen(
        [sys.executable, "-m", "cfdebias", *step_args], cwd=tmp_path, env=environment
    ) as job:
        try:
            with pytest.raises(subprocess.TimeoutExpired):
                job.wait(4)
            holder.kill()
            assert job.wait(60) == 0
        finally:
            job.kill()
    assert (tmp_path / "done").exists()


@pytest.mark.workflow
def test_workflow_fails_on_lock_until_holder_is_killed(
    tmp_path, no_flock_environment, lock_holder_factory
):
    holder = lock_holder_factory("results/existing/work/lock")
    options = ["--until", "fetch_model", "--config", "experiment=existing", "hub_models=[site]"]
    assert "Another run is writing" in run_workflow(
        tmp_path, *options, expect_failure=True, **no_flock_environment
    )
    holder.kill()
    run_workflow(tmp_path, *options, **no_flock_environment)
    assert list(tmp_path.glob("results/_shared/models/site-*.json"))
