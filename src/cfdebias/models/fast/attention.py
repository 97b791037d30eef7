"""Packed token layouts, and CPU implementations of dropout and attention for training."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cfdebias.models.fast.linear import is_native_bf16


class DropoutMaskGenerator:
    """Samples dropout masks from 16 random bits per element.

    On a CPU this is several times faster than torch's dropout. The dropout rate is rounded to a
    multiple of 1/65,536, and the scale matches the rounded rate. The seed comes from torch's
    default generator.
    """

    def __init__(self) -> None:
        self.bit_generator = np.random.SFC64(int(torch.randint(2**62, ())))

    def sample_mask(self, inputs: Tensor, dropout_rate: float) -> tuple[Tensor, float]:
        """Sample a dropout mask.

        Args:
            inputs: Tensor whose shape and dtype the mask has.
            dropout_rate: Probability that an element of the mask is 0. The others are 1.

        Returns:
            The mask, and the scale that preserves the expected value of the masked inputs.
        """
        threshold = round(dropout_rate * 2**16)
        element_count = inputs.numel()
        # Each 64-bit random word supplies four elements.
        samples = self.bit_generator.random_raw(math.ceil(element_count / 4)).view(np.uint16)
        keep_mask = torch.from_numpy((samples[:element_count] >= threshold).view(np.uint8))
        return keep_mask.view(inputs.shape).to(inputs.dtype), 2**16 / (2**16 - threshold)


class ResidualDropout(torch.autograd.Function):
    """Computes `residual + dropout(inputs)` with half as many memory passes as autograd."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, inputs: Tensor, keep_mask: Tensor, scale: float) -> Any:
        ctx.save_for_backward(keep_mask)
        ctx.scale = scale
        if inputs.dtype == residual.dtype:
            return torch.addcmul(residual, inputs, keep_mask, value=scale)
        return residual.add(inputs * keep_mask, alpha=scale)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        (keep_mask,) = ctx.saved_tensors
        grad_output = grad_outputs[0]
        grad_inputs = torch.addcmul(
            keep_mask.new_zeros(()), grad_output.to(keep_mask.dtype), keep_mask, value=ctx.scale
        )
        return grad_output, grad_inputs, None, None


class TokenLayout:
    """Converts a batch's hidden states between two layouts.

    Linear layers use *rows*: a matrix with one row for each token. Attention uses the *grid*, of
    shape [batch_size, width, ...], which includes padding.

    Args:
        mask: Boolean tensor of shape [batch_size, width], True at real tokens.
        row_count: Number of rows in a packed layout. The real tokens come first, and the values of
            the remaining rows are never read. With None, each grid position has a row, including
            the padding.
    """

    def __init__(self, mask: Tensor, row_count: int | None) -> None:
        self.mask = mask
        self.row_count = row_count
        self.batch_size, self.width = mask.shape
        self.is_packed = row_count is not None
        self.token_count = int(mask.sum()) if self.is_packed else mask.numel()
        self._permutations: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    @cached_property
    def attention_bias(self) -> Tensor:
        """The additive attention mask, [batch_size, 1, 1, width], which is −inf at padding."""
        return torch.where(self.mask, 0.0, -torch.inf)[:, None, None, :]

    @cached_property
    def grid_indices(self) -> Tensor:
        """The index in the flattened grid of each packed row. Unused rows have index 0."""
        token_indices = self.mask.flatten().nonzero().squeeze(1)
        return F.pad(token_indices, (0, (self.row_count or self.token_count) - self.token_count))

    @cached_property
    def row_indices(self) -> Tensor:
        """The packed row of each grid position. Padding maps to its sequence's last real token."""
        return self.mask.flatten().cumsum(0) - 1

    def to_rows(self, grid: Tensor) -> Tensor:
        """Convert `grid`, of shape [batch_size, width, ...], to [rows, ...]."""
        rows = grid.flatten(0, 1)
        return rows.index_select(0, self.grid_indices) if self.is_packed else rows

    def to_grid(self, rows: Tensor) -> Tensor:
        """Convert `rows` to shape [batch_size, width, ...]. The caller must mask the padding."""
        grid = rows.index_select(0, self.row_indices) if self.is_packed else rows
        return grid.unflatten(0, (self.batch_size, self.width))

    def select_first_tokens(self, rows: Tensor) -> Tensor:
        """Select from `rows` the first token of each sequence."""
        if self.is_packed:
            return rows.index_select(0, self.row_indices[:: self.width])
        return rows[:: self.width]

    def split_heads(self, rows: Tensor, projection_count: int, head_count: int) -> Tensor:
        """Convert packed rows to one grid for each projection and head, with a single copy.

        Args:
            rows: Tensor of shape [row_count, projection_count × head_count × head_size].
            projection_count: 3 for concatenated queries, keys and values, and otherwise 1.
            head_count: Number of attention heads.

        Returns:
            A tensor of shape [projection_count, batch_size × head_count, width, head_size].
        """
        head_size = rows.shape[1] // (projection_count * head_count)
        split_indices = self._get_permutations(projection_count, head_count)[0]
        grid = rows.reshape(-1, head_size).index_select(0, split_indices)
        return grid.view(projection_count, self.batch_size * head_count, self.width, head_size)

    def merge_heads(self, grid: Tensor, projection_count: int, head_count: int) -> Tensor:
        """Invert `split_heads`: convert `grid` to packed rows, which drops the padding."""
        rows = grid.view(-1, grid.shape[-1]).index_select(
            0, self._get_permutations(projection_count, head_count)[1]
        )
        return rows.view(len(self.grid_indices), -1)

    def _get_permutations(self, projection_count: int, head_count: int) -> tuple[Tensor, Tensor]:
        """Return the cached gather indices of `split_heads` and of `merge_heads`."""
        key = projection_count, head_count
        if key not in self._permutations:
            vectors_per_row = projection_count * head_count
            offsets = torch.arange(vectors_per_row).view(projection_count, 1, head_count, 1)
            split_indices = (
                self.row_indices.view(1, self.batch_size, 1, self.width) * vectors_per_row + offsets
            )
            positions = torch.arange(split_indices.numel()).view(split_indices.shape)
            merge_indices = positions.permute(1, 3, 0, 2).flatten(0, 1)[self.grid_indices]
            self._permutations[key] = split_indices.flatten(), merge_indices.flatten()
        return self._permutations[key]


class TrainingAttention(torch.autograd.Function):
    """Self-attention with dropout on packed rows, for which torch has no fused CPU kernel.

    The explicit forward and backward passes copy each tensor once, whereas autograd would copy and
    zero-fill several times. The matrix products use the dtype of `qkv` if the CPU supports it
    natively, and the softmax uses at least fp32.
    """

    @staticmethod
    @torch.autocast("cpu", enabled=False)  # type: ignore[untyped-decorator]
    def forward(
        ctx: Any,
        qkv: Tensor,
        layout: TokenLayout,
        head_count: int,
        mask_generator: DropoutMaskGenerator,
        dropout_rate: float,
    ) -> Any:
        softmax_dtype = torch.promote_types(qkv.dtype, torch.float32)
        matmul_dtype = qkv.dtype if is_native_bf16(qkv) else softmax_dtype
        qkv_grid = layout.split_heads(qkv, 3, head_count).to(matmul_dtype)
        query, key, value = qkv_grid
        ctx.scale = query.shape[-1] ** -0.5
        scores = (query @ key.mT).unflatten(0, (layout.batch_size, head_count))
        attention_bias = layout.attention_bias.to(softmax_dtype)
        probs = attention_bias.add(scores, alpha=ctx.scale).flatten(0, 1).softmax(-1)
        keep_mask, dropout_scale = mask_generator.sample_mask(probs, dropout_rate)
        masked_probs = keep_mask.mul_(dropout_scale).mul_(probs).to(matmul_dtype)
        ctx.save_for_backward(qkv_grid, probs, masked_probs)
        ctx.layout = layout
        ctx.head_count = head_count
        return layout.merge_heads((masked_probs @ value).to(qkv.dtype), 1, head_count)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        qkv_grid, probs, masked_probs = ctx.saved_tensors
        layout = ctx.layout
        head_count = ctx.head_count
        query, key, value = qkv_grid
        grad_context = layout.split_heads(grad_outputs[0], 1, head_count)[0].to(qkv_grid.dtype)
        grad_context.unflatten(0, (layout.batch_size, head_count)).mul_(
            layout.mask[:, None, :, None]
        )
        grad_grid = torch.empty_like(qkv_grid)
        torch.bmm(masked_probs.mT, grad_context, out=grad_grid[2])
        # Backpropagate through dropout and softmax together:
        # with g = grad(masked_probs) · masked_probs, grad(scores) = g − probs · Σg.
        grad_scores = (grad_context @ value.mT).to(probs.dtype).mul_(masked_probs)
        grad_scores.addcmul_(probs, grad_scores.sum(-1, keepdim=True), value=-1).mul_(ctx.scale)
        grad_scores = grad_scores.to(qkv_grid.dtype)
        torch.bmm(grad_scores, key, out=grad_grid[0])
        torch.bmm(grad_scores.mT, query, out=grad_grid[1])
        grad_qkv = layout.merge_heads(grad_grid.to(grad_outputs[0].dtype), 3, head_count)
        grad_qkv[layout.token_count :] = 0
        return grad_qkv, None, None, None, None
