"""A workflow that is killed, or that runs on Slurm, gives the scores of an uninterrupted run."""

import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import time

import psutil
import pytest

from tests.helpers.data import REPOSITORY_ROOT
from tests.helpers.slurm import can_run_slurm, run_single_node_cluster
from tests.helpers.workflow import WORKFLOW_COMMAND, build_minimal_config_args, run_workflow

pytestmark = [pytest.mark.workflow, pytest.mark.xdist_group("faults")]
KILL_COUNT = int(os.environ.get("CFDEBIAS_TEST_KILLS", "3"))
FAST_POLLING_ARGS = ["--slurm-status-command", "squeue", "--slurm-no-account"]
FAST_POLLING_ARGS += [
    "--slurm-init-seconds-before-status-checks=2",
    "--seconds-between-status-checks=2",
]


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory, encoder_dir):
    """The arguments, results and duration in seconds of an uninterrupted run."""
    directory = tmp_path_factory.mktemp("reference")
    start_time = time.monotonic()
    config_args = build_minimal_config_args(
        encoder_dir, generated_rows=1600, checkpoint_minutes=0.01
    )
    run_workflow(directory, *config_args)
    return config_args, read_results(directory), time.monotonic() - start_time


def read_results(directory):
    """Read the scores and also the logits, which reveal differences that predictions would hide."""
    results_directory = directory / "results" / "demo"
    files = [
        results_directory / "scores.csv",
        *results_directory.glob("runs/*/*/*/logits/*.csv.gz"),
    ]
    return {file.relative_to(results_directory): file.read_bytes() for file in files}


def kill_process(process, with_children):
    processes = [process, *(process.children(recursive=True) if with_children else [])]
    for target in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            target.kill()
    process.wait()


def test_workflow_scores_survive_sigkill_at_random_times(tmp_path, reference_run):
    config_args, expected, duration_seconds = reference_run
    rng = random.Random(0)
    kill_count = 0
    round_index = 0
    while kill_count < KILL_COUNT:
        # If a run finishes before KILL_COUNT is reached, the next starts in a new directory.
        directory = tmp_path / f"round {round_index}"
        directory.mkdir()
        while kill_count < KILL_COUNT:
            discard_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = psutil.Popen(
                [*WORKFLOW_COMMAND, "--cores", "2", *config_args], cwd=directory, **discard_output
            )
            try:
                assert process.wait(rng.uniform(0.05, 0.45) * duration_seconds) == 0
                break
            except psutil.TimeoutExpired:
                # Every third time the jobs survive, as when only Snakemake's terminal is closed.
                kill_process(process, with_children=kill_count % 3 != 2)
                kill_count += 1
        run_workflow(directory, *config_args)
        assert read_results(directory) == expected
        round_index += 1


@pytest.mark.slurm
@pytest.mark.skipif(not can_run_slurm(), reason="needs root, slurm-wlm and munge")
def test_slurm_workflow_matches_local_scores_after_preemption(tmp_path, reference_run):
    config_args, expected, _ = reference_run
    directory = tmp_path / "on the cluster"
    shutil.copytree(REPOSITORY_ROOT / "workflow/profiles/slurm", directory / "profile")
    options = ["--profile", "profile", *FAST_POLLING_ARGS]
    with (
        run_single_node_cluster() as environment,
        (tmp_path / "workflow.log").open("w") as log_file,
    ):

        def run_slurm_command(*command):
            return subprocess.check_output(command, env=environment, text=True)

        redirects = {"stdout": log_file, "stderr": log_file}
        process = psutil.Popen(
            [*WORKFLOW_COMMAND, *options, *config_args], cwd=directory, env=environment, **redirects
        )
        try:
            deadline = time.monotonic() + 400
            while not list(
                directory.glob("results/demo/runs/qqp/baseline/*/checkpoint.safetensors")
            ):
                assert process.poll() is None, (tmp_path / "workflow.log").read_text()
                assert time.monotonic() < deadline
                time.sleep(0.05)
            run_slurm_command("srun", "--partition=urgent", "--gpus=2", "--mem=10", "true")
            assert process.wait(400) == 0, (tmp_path / "workflow.log").read_text()
        finally:
            if process.poll() is None:
                kill_process(process, with_children=True)
        jobs = run_slurm_command("scontrol", "--oneliner", "show", "jobs").splitlines()
        jobs = [job for job in jobs if "Partition=urgent" not in job]

    assert any("JobState=PREEMPTED" in job for job in jobs)
    assert read_results(directory) == expected
    record_path = next(directory.glob("results/demo/runs/qqp/baseline/*/training.json"))
    assert json.loads(record_path.read_text())["resumed_from_step"] > 0
    requests = [
        (
            re.search(r"Comment=rule_(\w+?)_wildcards", job)[1],
            "Partition=gpu" in job,
            "gpu:1" in job,
        )
        for job in jobs
    ]
    assert set(requests) == {
        ("train", True, True),
        ("artifacts", False, False),
        ("features", False, False),
        ("bias_model", False, False),
    }
    memory_requests = [
        re.search(r"MinMemoryNode=(\w+)", job)[1]
        for job in jobs
        if "_baseline_" in job.replace("/", "_")
    ]
    assert memory_requests == ["12000M", "24000M"]


@pytest.mark.slurm
@pytest.mark.skipif(not can_run_slurm(), reason="needs root, slurm-wlm and munge")
def test_slurm_job_without_usable_gpu_fails_before_training(tmp_path, encoder_dir):
    """The cluster's GPUs are fake, so torch cannot use them."""
    options = ["--profile", "workflow/profiles/slurm", *FAST_POLLING_ARGS, "--retries", "0"]
    config_args = build_minimal_config_args(encoder_dir, methods="[baseline]", allow_cpu=False)
    with run_single_node_cluster() as environment:
        run_workflow(
            tmp_path, *options, "--until", "train", *config_args, expect_failure=True, **environment
        )
    (log_path,) = tmp_path.glob("results/demo/logs/train/qqp/baseline/*.log")
    assert "No usable GPU, and allow_cpu is false" in log_path.read_text()
    assert not list(tmp_path.glob("results/demo/runs/*/*/*/*"))
