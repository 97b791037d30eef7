"""The step `estimate`: the expected duration of the pending training jobs on this host."""

import math
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pydantic import Json

from cfdebias.core.errors import InputError
from cfdebias.core.tasks import load_task
from cfdebias.datasets.sources import DATASET_SOURCES
from cfdebias.experiment.execution.fork_server import SOCKET_ENV_VAR
from cfdebias.experiment.records import RANDOM_ENCODER
from cfdebias.io import stream_dataset
from cfdebias.models import hub
from cfdebias.models.devices import select_device, tune_process
from cfdebias.models.timing import TrainingThroughput, format_duration, measure_training_throughput

# The time that every job spends on imports and on loading the encoder.
FORKED_STARTUP_SECONDS = 1
COLD_STARTUP_SECONDS = 7


class TrainingJobGroup(NamedTuple):
    """Training jobs that take the same time.

    Attributes:
        task_source: A built-in task's name or a task file.
        pool_split: The source from which the training split is sampled.
        file: The user's file for `pool_split`, or `""` if there is none.
        generated_rows: Number of rows to generate, or None for real data.
        max_rows: The limit on the training rows, or None for no limit.
        job_count: Number of jobs in the group.
    """

    task_source: str
    pool_split: str
    file: str
    generated_rows: int | None
    max_rows: int | None
    encoder: str
    batch_size: int
    epochs: int
    job_count: int


def estimate(
    job_groups: Json[list[TrainingJobGroup]],
    concurrency: int,
    precision: str,
    fast_path: bool,
    allow_cpu: bool,
) -> str:
    """Time a few training steps, and extrapolate to all jobs.

    Args:
        job_groups: The pending training jobs.
        concurrency: The maximum number of jobs that run at the same time.
        precision: `auto`, `fp32` or `bf16`.
        fast_path: Whether the jobs use the optimized encoder implementation.
        allow_cpu: Whether training may run without a GPU.

    Returns:
        The message with the estimate.

    Raises:
        InputError: If there is no usable GPU and `allow_cpu` is false. The message includes the
            estimate for the CPU.
    """
    tune_process(training=True)
    device_error = None
    try:
        device = select_device(precision, allow_cpu=allow_cpu)
    except InputError as error:
        device = select_device(precision)
        device_error = error

    @cache
    def measure_throughput(encoder: str, batch_size: int, is_generated: bool) -> TrainingThroughput:
        directory = (
            None
            if encoder == RANDOM_ENCODER
            else hub.locate_model(encoder, hub.download_model(encoder))
        )
        return measure_training_throughput(
            directory,
            device,
            batch_size,
            fast_path=fast_path,
            small_vocabulary=is_generated,
        )

    is_single_threaded = os.environ.get("OMP_NUM_THREADS") == "1"  # set by --threads
    is_forked = SOCKET_ENV_VAR in os.environ and is_single_threaded and not device.is_cuda
    startup_seconds = FORKED_STARTUP_SECONDS if is_forked else COLD_STARTUP_SECONDS
    total_seconds = 0.0
    for group in job_groups:
        is_generated = bool(group.generated_rows) and not group.file
        throughput = measure_throughput(group.encoder, group.batch_size, is_generated)
        training_seconds = throughput.estimate_seconds(
            _count_training_rows(group),
            group.epochs,
            "generated" if is_generated else group.task_source,
        )
        total_seconds += group.job_count * (startup_seconds + training_seconds)
    job_count = sum(group.job_count for group in job_groups)
    concurrency = min(job_count, concurrency)
    message = (
        f"Estimate: {job_count} training job(s) will take about "
        f"{format_duration(total_seconds / concurrency)} here "
        f"({device.format_description()}; {concurrency} at a time)."
    )
    if device_error:
        raise InputError(
            f"{message}\n{device_error} On the command line, pass --config allow_cpu=true. The "
            "experiment laptop is sized for CPUs."
        )
    return message


def _count_training_rows(group: TrainingJobGroup) -> int:
    """Count the rows that a job of `group` trains on, without downloading any data."""
    task = load_task(group.task_source)
    max_rows = group.max_rows or math.inf
    row_count = 0
    if not group.file:
        sources = DATASET_SOURCES.get((task.name, group.pool_split), ())
        row_count = group.generated_rows or max(
            (source.row_count or 0 for source in sources), default=0
        )
    elif Path(group.file).is_file():
        for chunk in stream_dataset(group.file, task):
            row_count += len(chunk)
            if row_count >= max_rows:
                break
    return int(min(row_count, max_rows))
