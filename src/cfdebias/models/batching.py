"""Grouping of rows into batches of similar length, and the padded tensors of a batch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cfdebias.models.tokenization import TokenizedTexts

LENGTH_NOISE = 0.1  # relative noise on the lengths by which training rows are sorted
IndexArray = NDArray[np.int64]


class TokenBatch(NamedTuple):
    """A right-padded batch. Each tensor has the shape [batch_size, width].

    Attributes:
        ids: Token IDs.
        segments: Token type IDs, or None if the tokenizer returns none.
        mask: True at real tokens and False at padding.
    """

    ids: Tensor
    segments: Tensor | None
    mask: Tensor


class DeviceTokens:
    """A split's tokens, stored on the device so that a step transfers only row indices.

    Args:
        tokens: The tokenized rows of the split.
        pad_id: Token ID with which batches are padded.
        device: Device that stores the tokens and the batches.
    """

    def __init__(self, tokens: TokenizedTexts, pad_id: int, device: torch.device) -> None:
        self.pad_id = pad_id
        self.ids = torch.as_tensor(tokens.ids, device=device)
        self.segments = torch.as_tensor(tokens.segments, device=device)
        self.starts = torch.as_tensor(tokens.starts, device=device)
        self.lengths = torch.as_tensor(tokens.lengths, device=device)

    def build_batch(self, row_indices: Tensor, width: int) -> TokenBatch:
        """Gather the rows at `row_indices`, and pad each to `width` tokens."""
        offsets = torch.arange(width, device=row_indices.device)
        mask = offsets < self.lengths[row_indices, None]
        token_indices = (self.starts[row_indices, None] + offsets) * mask
        ids = self.ids[token_indices].long().masked_fill(~mask, self.pad_id)
        return TokenBatch(
            ids, self.segments[token_indices].long() * mask if len(self.segments) else None, mask
        )


def build_training_batches(
    lengths: IndexArray, batch_size: int, seed: int, epoch: int
) -> list[IndexArray]:
    """Group rows of similar length into batches, with noise so that each epoch's batches differ.

    Args:
        lengths: Token count of each row.
        batch_size: Rows per batch. One batch may be smaller.
        seed: Seed of the run.
        epoch: Zero-based epoch index, which also seeds the noise and the batch order.

    Returns:
        The row indices of each batch, with the batches in random order.
    """
    rng = np.random.default_rng([seed, epoch])
    noisy_lengths = lengths * rng.uniform(1 - LENGTH_NOISE, 1 + LENGTH_NOISE, len(lengths))
    sorted_indices = np.argsort(noisy_lengths, kind="stable")
    batch_starts = batch_size * rng.permutation(math.ceil(len(lengths) / batch_size))
    return [sorted_indices[start : start + batch_size] for start in batch_starts]


def iter_inference_batches(
    lengths: IndexArray, max_tokens: int, *, pad: bool = True
) -> Iterator[IndexArray]:
    """Group rows into batches, longest first, so that an out-of-memory error occurs at the start.

    Args:
        lengths: Token count of each row.
        max_tokens: Maximum tokens per batch, including padding. A batch has at least one row.
        pad: If False, all rows of a batch have the same length.

    Yields:
        The row indices of one batch, by decreasing length.
    """
    sorted_indices = np.argsort(-lengths, kind="stable")
    start = 0
    while start < len(sorted_indices):
        width = lengths[sorted_indices[start]]
        row_indices = sorted_indices[start : start + max(1, max_tokens // max(1, int(width)))]
        if not pad:
            row_indices = row_indices[lengths[row_indices] == width]
        yield row_indices
        start += len(row_indices)


def round_up_width(length: int, max_width: int) -> int:
    """Round `length` up to one of about 20 widths, and cap the result at `max_width`.

    With so few widths, a CUDA graph can be cached for each.
    """
    multiple = max(8, 2 ** (length.bit_length() - 3))
    return min(math.ceil(length / multiple) * multiple, max_width)
