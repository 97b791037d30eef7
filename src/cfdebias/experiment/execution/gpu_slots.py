"""Assignment of a GPU to each local job. Snakemake counts GPUs but does not assign them."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cfdebias.core.storage import create_file_lock

# Both are set for local runs only: the comma-separated GPU ID of each slot, and the directory of
# the slots' lock files.
SLOTS_ENV_VAR = "CFDEBIAS_GPU_SLOTS"
LOCK_DIRECTORY_ENV_VAR = "CFDEBIAS_GPU_LOCKS"


def list_visible_gpus() -> list[str]:
    """Return the GPU IDs in `CUDA_VISIBLE_DEVICES`, or if it is unset, those of `nvidia-smi`."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is not None:
        gpu_ids = map(str.strip, visible_devices.split(","))
        return [gpu_id for gpu_id in gpu_ids if gpu_id not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True)
    return [] if result.returncode else result.stdout.split()


def build_gpu_slots(gpu_ids: list[str], max_gpus: int | None, jobs_per_gpu: int) -> list[str]:
    """List the GPU of each slot, so that every GPU gets one job before any gets a second.

    Args:
        gpu_ids: The available GPUs.
        max_gpus: How many of them to use. None means all.
        jobs_per_gpu: Number of slots on each GPU.
    """
    return gpu_ids[:max_gpus] * jobs_per_gpu


@contextmanager
def acquire_gpu_slot() -> Iterator[None]:
    """Wait for a free slot, lock it, and set `CUDA_VISIBLE_DEVICES` to its GPU.

    The operating system releases the lock of a killed job. If there are no slots, the job runs on
    the CPU.
    """
    if SLOTS_ENV_VAR not in os.environ:  # on a cluster, the scheduler has assigned the GPU
        yield
        return
    slots = list(filter(None, os.environ[SLOTS_ENV_VAR].split(",")))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if not slots:
        yield
        return
    directory = Path(os.environ[LOCK_DIRECTORY_ENV_VAR])
    locks = [
        create_file_lock(
            directory / f"{gpu_id.replace('/', '-')}-{slots[:index].count(gpu_id)}.lock"
        )
        for index, gpu_id in enumerate(slots)
    ]
    while True:
        for gpu_id, lock in zip(slots, locks, strict=True):
            try:
                lock.acquire(blocking=False)
            except TimeoutError:
                continue
            try:
                os.environ["CUDA_VISIBLE_DEVICES"] = gpu_id
                yield
                return
            finally:
                lock.release()
        time.sleep(0.5)
