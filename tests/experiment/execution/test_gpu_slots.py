"""GPU slot assignment, with real processes and fake GPU IDs."""

import os
import subprocess
import sys

import pytest

from cfdebias.experiment.execution import gpu_slots

HOLD_SLOT_SCRIPT = """
import os, sys
from cfdebias.experiment.execution.gpu_slots import acquire_gpu_slot
with acquire_gpu_slot():
    print(os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def start_job(tmp_path):
    """A function that starts a process that holds one of `slots`. None means a cluster job."""
    processes = []

    def start_process(slots):
        slot_variables = (
            {}
            if slots is None
            else {gpu_slots.SLOTS_ENV_VAR: slots, gpu_slots.LOCK_DIRECTORY_ENV_VAR: str(tmp_path)}
        )
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "2,5", **slot_variables}
        pipe_options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes.append(
            subprocess.Popen(
                [sys.executable, "-c", HOLD_SLOT_SCRIPT], env=environment, **pipe_options
            )
        )
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


def read_assigned_gpu(process):
    return process.stdout.readline().strip()


@pytest.mark.parametrize(
    ("max_gpus", "jobs_per_gpu", "expected"),
    [(None, 1, "25"), (1, 1, "2"), (4, 1, "25"), (2, 2, "2525"), (0, 1, "")],
)
def test_build_gpu_slots_uses_only_visible_gpus(monkeypatch, max_gpus, jobs_per_gpu, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    assert gpu_slots.build_gpu_slots(gpu_slots.list_visible_gpus(), max_gpus, jobs_per_gpu) == list(
        expected
    )


def test_acquire_gpu_slot_is_exclusive_and_released_on_kill(start_job):
    first_job = start_job("2,5")
    assert read_assigned_gpu(first_job) == "2"
    second_job = start_job("2,5")
    assert read_assigned_gpu(second_job) == "5"
    third_job = start_job("2,5")
    second_job.kill()
    assert read_assigned_gpu(third_job) == "5"


def test_acquire_gpu_slot_fills_all_gpus_before_sharing(start_job):
    assert [read_assigned_gpu(start_job("2,5,2,5")) for _ in range(4)] == ["2", "5", "2", "5"]


def test_acquire_gpu_slot_without_slots_uses_cpu_or_cluster_gpus(start_job):
    assert (read_assigned_gpu(start_job("")), read_assigned_gpu(start_job(None))) == ("", "2,5")
