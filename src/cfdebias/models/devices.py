"""Device and precision selection, GPU diagnosis, and process settings for CPU speed."""

import ctypes
import os
import platform
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cfdebias.core.errors import InputError, summarize_error, validate_known_name, warn_user
from cfdebias.models import PRECISIONS
from cfdebias.models.fast import linear

PRECISION_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
TORCH_INDEX_URL = "https://download.pytorch.org/whl"
CONDA_CUDA_VERSION = "12.9"
CUDA_13_MIN_CAPABILITY = (7, 5)
KERNEL_CACHE_CAPACITY = "256"  # the value of oneDNN's environment variables
# Parameters of mallopt, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


@dataclass(frozen=True)
class Device:
    """A torch device and the precision in which models run on it.

    Attributes:
        torch_device: The device that holds the tensors.
        dtype: The autocast dtype. With `torch.float32`, autocast is not used.
    """

    torch_device: torch.device
    dtype: torch.dtype = torch.float32

    @property
    def is_cuda(self) -> bool:
        """Whether the device is an NVIDIA GPU."""
        return self.torch_device.type == "cuda"

    @property
    def precision(self) -> str:
        """The name of `dtype`: `fp32`, `bf16` or `fp16`."""
        return PRECISION_NAMES[self.dtype]

    def autocast(self, *, cache_enabled: bool = False) -> AbstractContextManager[Any]:
        """Return the autocast context for `dtype`.

        Args:
            cache_enabled: Cast each weight only once. CUDA graphs do not support this cache.
        """
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.torch_device.type, self.dtype, cache_enabled=cache_enabled)

    def format_description(self) -> str:
        """Describe the hardware and the precision, as in `CPU, 2 thread(s), fp32`."""
        if self.is_cuda:
            return f"{torch.cuda.get_device_name(self.torch_device)}, {self.precision}"
        if self.torch_device.type == "mps":
            return f"Apple GPU, {self.precision}"
        return f"CPU, {torch.get_num_threads()} thread(s), {self.precision}"


CPU = Device(torch.device("cpu"))


def select_device(
    precision: str = "auto", *, training: bool = True, allow_cpu: bool = True
) -> Device:
    """Select a GPU on which torch can run a kernel, or else the CPU.

    Args:
        precision: One of `PRECISIONS`. See `resolve_device_precision`.
        training: Whether the device is for training. An Apple GPU is used only for inference.
        allow_cpu: Whether to fall back to the CPU. The fallback warns if a GPU is present.

    Returns:
        The device, with its precision.

    Raises:
        InputError: If no GPU is usable and `allow_cpu` is False, or `precision` is unsupported.
    """
    validate_known_name("precision", precision, PRECISIONS)
    gpu_problem = diagnose_gpu()
    has_apple_gpu = torch.backends.mps.is_available()
    if gpu_problem is None:
        device_type = "cuda"
    elif has_apple_gpu and not training:
        device_type = "mps"
    elif allow_cpu:
        device_type = "cpu"
        if has_apple_gpu or is_gpu_expected():
            warn_user(f"Running on the CPU. {gpu_problem}")
    else:
        raise InputError(
            f"No usable GPU, and allow_cpu is false. {gpu_problem} Alternatively, set "
            "allow_cpu: true to run on the CPU, which is much slower."
        )
    return resolve_device_precision(torch.device(device_type), precision, training=training)


def resolve_device_precision(
    torch_device: torch.device, precision: str, *, training: bool
) -> Device:
    """Resolve a precision name to the dtype to use on `torch_device`.

    Args:
        torch_device: The device on which the model runs.
        precision: One of `PRECISIONS`. `auto` means half precision for training, where the hardware
            supports it, and fp32 for inference, so that logits are the same on every machine.
        training: Whether the device is for training.

    Returns:
        `torch_device` with the resolved dtype.

    Raises:
        InputError: If `precision` is unknown, or is `bf16` on a GPU without bf16 support.
    """
    validate_known_name("precision", precision, PRECISIONS)
    if precision == "fp32" or (precision == "auto" and not training):
        return Device(torch_device)
    if not has_bf16(torch_device):
        if precision == "auto":
            # GPUs before Ampere, such as the V100, train in fp16 with loss scaling.
            return Device(
                torch_device, torch.float16 if torch_device.type == "cuda" else torch.float32
            )
        if torch_device.type != "cpu":
            raise InputError("cfdebias cannot run bf16 on this GPU. Set precision to auto or fp32.")
        warn_user(
            "This CPU has no bf16 instructions (AVX-512 BF16 or AMX). Emulated bf16 is slower "
            "than precision fp32."
        )
    return Device(torch_device, torch.bfloat16)


def has_bf16(torch_device: torch.device) -> bool:
    """Return whether `torch_device` supports bf16 in hardware."""
    if torch_device.type == "cuda":
        return torch.cuda.get_device_capability(torch_device)[0] >= 8
    return torch_device.type == "cpu" and linear.has_native_bf16()


def is_gpu_expected() -> bool:
    """Return whether the machine or its scheduler lists an NVIDIA GPU, usable by torch or not."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return bool(shutil.which("nvidia-smi"))
    return visible_devices not in ("", "-1")


def diagnose_gpu() -> str | None:
    """Test whether torch can run a CUDA kernel.

    Device lists are not sufficient: nvidia-smi can list a GPU that torch cannot use, and torch can
    list a GPU for which it has no kernels.

    Returns:
        None if a kernel ran, and otherwise a message with the cause and the fix.
    """
    with warnings.catch_warnings(record=True) as cuda_warnings:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return _diagnose_kernel_launch()
    if torch.backends.mps.is_available():
        return (
            "This machine has an Apple GPU, but GPU training requires an NVIDIA GPU. Train on a "
            "machine that has one."
        )
    if not torch.backends.cuda.is_built():
        return (
            f"torch {torch.__version__} is built without CUDA. Install a CUDA build: "
            f"{_format_install_command('cu130')}. For a V100, or a driver older than 580, replace "
            "cu130 with cu126."
        )
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return (
            "CUDA_VISIBLE_DEVICES hides every GPU from this job. Unset it, or under Slurm request "
            "a GPU partition."
        )
    cause = f" ({summarize_error(Warning(cuda_warnings[0].message))})" if cuda_warnings else ""
    return (
        f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, detects no GPU{cause}. "
        "If nvidia-smi lists one, the driver is too old for this build; CUDA 13 needs driver 580. "
        f"Update the driver, or install the CUDA 12.6 build: {_format_install_command('cu126')}."
    )


def _diagnose_kernel_launch() -> str | None:
    try:
        launch_test_kernel()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            return (
                f"The GPU does not respond ({summarize_error(error)}). Check with nvidia-smi "
                "whether another job is using it."
            )
        capability = torch.cuda.get_device_capability()
        cuda_build = "cu126" if capability < CUDA_13_MIN_CAPABILITY else "cu130"
        return (
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()} "
            f"(compute capability {capability[0]}.{capability[1]}). Install a build that supports "
            f"this GPU: {_format_install_command(cuda_build)}."
        )
    return None


def launch_test_kernel() -> None:
    """Run a trivial CUDA kernel, and wait for its result."""
    torch.ones(2, device="cuda").sum().item()


def _format_install_command(cuda_build: str) -> str:
    """Format the command that reinstalls this torch version for `cuda_build`, such as `cu130`."""
    version = torch.__version__.split("+")[0]
    command = (
        f"pip install --force-reinstall torch=={version} --index-url {TORCH_INDEX_URL}/{cuda_build}"
    )
    if Path(sys.prefix, "conda-meta").is_dir():
        command += (
            f", or recreate this conda environment with CONDA_OVERRIDE_CUDA={CONDA_CUDA_VERSION}"
        )
    return command


@contextmanager
def disable_cudnn_attention() -> Iterator[None]:
    """Disable the cuDNN backend of scaled dot-product attention inside the block.

    On an H100, torch selects cuDNN, which builds an execution plan for every input shape.
    cuDNN 9.20 can also return NaN gradients at widths of 64 modulo 128 (pytorch#196678).
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def tune_process(*, training: bool = False) -> None:
    """Apply process-wide CPU and allocator settings.

    The settings last until the process exits, so call this only in cfdebias's own processes, never
    in the process of a library user.

    Args:
        training: Also flush subnormal numbers to zero. Adam's moments for rare tokens decay into
            that range, in which CPU arithmetic is slow.
    """
    if training:
        torch.set_flush_denormal(True)
    # oneDNN caches kernels and buffers for each input shape. It reads these limits at first use.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", KERNEL_CACHE_CAPACITY)
    os.environ.setdefault("LRU_CACHE_CAPACITY", KERNEL_CACHE_CAPACITY)
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages, for fewer page faults
        # By default glibc returns each large tensor's memory to the kernel, which then has to zero
        # the pages again for the next tensor.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
