"""CPU linear layers that use MKL or oneDNN, whichever is faster on this CPU.

torch computes fp32 matrix products with MKL, which is fastest on Intel CPUs but uses AVX-512 on no
others. oneDNN uses AVX-512 on AMD CPUs too, and it also computes every bf16 product. oneDNN
compiles a kernel for each input shape, so row counts are rounded up to a few sizes.
"""

import math
import os
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cfdebias.core.errors import validate_known_name

MATMUL_VARIABLE = "CFDEBIAS_MATMUL"
LinearFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # the signature of `F.linear`
onednn = torch.ops.mkldnn


@cache
def _is_amd_cpu() -> bool:
    cpuinfo_path = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (
        cpuinfo_path.read_text() if cpuinfo_path.exists() else platform.processor()
    )


def should_use_onednn_fp32() -> bool:
    """Return whether to compute fp32 products with oneDNN. `CFDEBIAS_MATMUL` overrides the choice.

    oneDNN is used on AMD CPUs with AVX-512. Without AVX-512, MKL is faster on AMD CPUs too: by 20%
    on Zen 3.
    """
    if override := os.environ.get(MATMUL_VARIABLE):
        validate_known_name(f"value of {MATMUL_VARIABLE}", override, ("mkl", "onednn"))
        return override == "onednn"
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.backends.mkldnn.is_available() and _is_amd_cpu() and has_avx512


def has_native_bf16() -> bool:
    """Return whether this CPU has bf16 instructions: AVX-512 BF16 or AMX."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def is_native_bf16(tensor: Tensor) -> bool:
    """Return whether `tensor` is bf16 and this CPU has bf16 instructions.

    oneDNN then computes attention's small matrix products three times as fast as MKL does in fp32.
    """
    return tensor.dtype == torch.bfloat16 and has_native_bf16()


def round_up_row_count(row_count: int, *, uses_onednn: bool) -> int:
    """Round a packed batch's row count up, to limit the number of kernels that oneDNN compiles.

    Args:
        row_count: Number of real tokens in the batch.
        uses_onednn: Whether oneDNN computes the matrix products. If so, there are at most 32 sizes
            between two powers of 2. Otherwise only GELU is compiled, and multiples of 16 suffice.
    """
    multiple = max(32, 2 ** (row_count.bit_length() - 6)) if uses_onednn else 16
    return math.ceil(row_count / multiple) * multiple


def _apply_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return onednn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    """An fp32 linear layer on oneDNN.

    oneDNN is slow on transposed matrices, so the backward pass first reorders them to its layout.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Any:
        ctx.save_for_backward(inputs, weight)
        return _apply_onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        grad_output = grad_outputs[0]
        grad_inputs = _apply_onednn_linear(
            grad_output, onednn._reorder_linear_weight(weight.T, len(inputs))
        )
        grad_weight = _apply_onednn_linear(
            grad_output.T, onednn._reorder_linear_weight(inputs.T, len(weight))
        )
        return grad_inputs, grad_weight, grad_output.sum(0)


class _Bf16Linear(torch.autograd.Function):
    """A bf16 linear layer like autocast's, without the pass that fills the output with the bias."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Any:
        inputs = inputs.bfloat16()
        weight = weight.bfloat16()
        ctx.save_for_backward(inputs, weight)
        return _apply_onednn_linear(inputs, weight, bias.bfloat16())

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        grad_output = grad_outputs[0]
        return grad_output @ weight, grad_output.T @ inputs, grad_output.sum(0)


def _emulate_bf16_linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Emulate bf16 hardware: round the operands, accumulate in fp32, and round the result."""
    with torch.autocast("cpu", enabled=False):
        operands = (tensor.bfloat16().float() for tensor in (inputs, weight, bias))
        return F.linear(*operands).bfloat16()


def select_training_linear() -> tuple[LinearFunction, bool]:
    """Select the linear function for CPU training under the current autocast state.

    Returns:
        A differentiable replacement for `F.linear`, and whether it uses oneDNN.
    """
    if torch.is_autocast_enabled("cpu"):
        if torch.get_autocast_dtype("cpu") != torch.bfloat16:
            return F.linear, True
        return (_Bf16Linear.apply, True) if has_native_bf16() else (_emulate_bf16_linear, False)
    if should_use_onednn_fp32():
        return _OneDnnLinear.apply, True
    return F.linear, False


class InferenceLinear:
    """A linear layer for CPU inference, whose weights are cast and reordered only once.

    Args:
        weight: Matrix of shape [out_features, in_features].
        bias: Vector of shape [out_features], or None.
        dtype: `torch.float32` or `torch.bfloat16`.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        is_bf16 = dtype == torch.bfloat16
        self.uses_onednn = has_native_bf16() if is_bf16 else should_use_onednn_fp32()
        self.weight = weight.detach().to(dtype)
        self.bias = None if bias is None else bias.detach().to(dtype)
        if is_bf16 and self.uses_onednn:
            self.weight = onednn._reorder_linear_weight(self.weight, 2048)

    def __call__(self, inputs: Tensor) -> Tensor:
        """Apply the layer to `inputs`, of shape [rows, in_features]."""
        if self.uses_onednn:
            return _apply_onednn_linear(inputs, self.weight, self.bias)
        outputs = inputs.float() @ self.weight.float().T
        return (outputs if self.bias is None else outputs.add_(self.bias)).to(inputs.dtype)

    def apply_with_gelu(self, inputs: Tensor) -> Tensor:
        """Compute `gelu(self(inputs))`, in one kernel if oneDNN is used."""
        if self.uses_onednn:
            return onednn._linear_pointwise(inputs, self.weight, self.bias, "gelu", [], "none")
        return torch.ops.aten.gelu_(self(inputs))

    def apply_with_residual(self, residual: Tensor, inputs: Tensor) -> Tensor:
        """Compute `residual + self(inputs)`. `residual` may be overwritten."""
        if self.uses_onednn:
            return onednn._linear_pointwise.binary(inputs, residual, self.weight, self.bias, "add")
        outputs = residual.float().addmm_(inputs.float(), self.weight.float().T)
        return (outputs if self.bias is None else outputs.add_(self.bias)).to(inputs.dtype)


class OneDnnLinearMode(TorchFunctionMode):
    """A context in which the fp32 linear layers of any model run on oneDNN. For inference only."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and args[0].dtype == args[1].dtype == torch.float32:
            return _apply_onednn_linear(*args)
        return func(*args, **(kwargs or {}))
