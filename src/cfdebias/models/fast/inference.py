"""The fast path for CPU inference, with no padding, no attention masks and prepacked weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cfdebias.models.batching import TokenBatch
from cfdebias.models.fast import packed
from cfdebias.models.fast.attention import TokenLayout
from cfdebias.models.fast.linear import InferenceLinear, is_native_bf16, round_up_row_count


def _compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if is_native_bf16(query):
        scores = query @ key.contiguous().mT
        return scores.mul_(query.shape[-1] ** -0.5).softmax(-1) @ value
    return F.scaled_dot_product_attention(query.float(), key.float(), value.float())


class InferenceLayer:
    """An encoder layer for CPU inference on packed rows.

    Args:
        layer: A layer from `packed.get_bert_style_layers`, whose weights must not change afterward.
        config: The encoder's transformers config.
        dtype: Dtype of the linear weights and the hidden states.
    """

    def __init__(self, layer: Any, config: Any, dtype: torch.dtype) -> None:
        attention = layer.attention.self
        output_dense = layer.attention.output.dense
        self.head_count = attention.num_attention_heads
        self.query = InferenceLinear(attention.query.weight, attention.query.bias, dtype)
        # The key bias cancels in the softmax. The attention weights sum to 1, so the value bias can
        # be folded into the bias of the output projection.
        self.key = InferenceLinear(attention.key.weight, None, dtype)
        self.value = InferenceLinear(attention.value.weight, None, dtype)
        self.output_projection = InferenceLinear(
            output_dense.weight,
            torch.addmv(output_dense.bias, output_dense.weight, attention.value.bias),
            dtype,
        )
        self.up_projection = InferenceLinear(
            layer.intermediate.dense.weight, layer.intermediate.dense.bias, dtype
        )
        self.down_projection = InferenceLinear(
            layer.output.dense.weight, layer.output.dense.bias, dtype
        )
        self.attention_norm = layer.attention.output.LayerNorm
        self.output_norm = layer.output.LayerNorm
        self.activation = layer.intermediate.intermediate_act_fn
        is_distilbert = config.model_type == "distilbert"
        self.is_gelu = (config.activation if is_distilbert else config.hidden_act) == "gelu"

    def __call__(self, hidden_states: Tensor, length_groups: list[tuple[int, int]]) -> Tensor:
        """Apply the layer.

        Args:
            hidden_states: Packed rows, of shape [rows, hidden_size]. They may be overwritten.
            length_groups: The length and the count of each run of equally long sequences.

        Returns:
            The output hidden states, in the same layout.
        """
        hidden_states = self.attention_norm(
            self.output_projection.apply_with_residual(
                hidden_states, self._apply_attention(hidden_states, length_groups)
            )
        )
        activations = (
            self.up_projection.apply_with_gelu(hidden_states)
            if self.is_gelu
            else self.activation(self.up_projection(hidden_states))
        )
        return self.output_norm(
            self.down_projection.apply_with_residual(hidden_states, activations)
        )

    def _apply_attention(
        self, hidden_states: Tensor, length_groups: list[tuple[int, int]]
    ) -> Tensor:
        """Compute attention on a view of each of `length_groups`, overwriting the queries."""
        projections = self.query(hidden_states), self.key(hidden_states), self.value(hidden_states)
        start = 0
        for length, sequence_count in length_groups:
            stop = start + length * sequence_count
            query, key, value = (
                rows[start:stop].view(sequence_count, length, self.head_count, -1).transpose(1, 2)
                for rows in projections
            )
            query.copy_(_compute_attention(query, key, value))
            start = stop
        return projections[0]


class InferenceEncoder:
    """The equivalent of `packed.encode_first_token` for CPU inference.

    It is fastest on batches that are sorted by length.

    Args:
        encoder: An encoder that the fast path supports, whose weights must not change afterward.
        dtype: Dtype in which all layers but the last run.
    """

    @torch.no_grad()
    def __init__(self, encoder: Any, dtype: torch.dtype) -> None:
        self.encoder = encoder
        self.dtype = dtype
        *lower_layers, self.last_layer = packed.get_bert_style_layers(encoder)
        self.layers = [InferenceLayer(layer, encoder.config, dtype) for layer in lower_layers]
        self.uses_onednn = any(layer.up_projection.uses_onednn for layer in self.layers)

    def __call__(self, batch: TokenBatch) -> Tensor:
        """Compute the final state of each first token of `batch`, as [batch_size, hidden_size]."""
        row_count = round_up_row_count(int(batch.mask.sum()), uses_onednn=self.uses_onednn)
        layout = TokenLayout(batch.mask, row_count)
        lengths, sequence_counts = batch.mask.sum(1).unique_consecutive(return_counts=True)
        length_groups = list(zip(lengths.tolist(), sequence_counts.tolist(), strict=True))
        hidden_states = packed.embed_tokens(self.encoder, batch, layout, None).to(self.dtype)
        for layer in self.layers:
            hidden_states = layer(hidden_states, length_groups)
        # The last layer computes only one row per sequence, so fp32 adds almost no time.
        return packed.run_last_layer(self.last_layer, hidden_states.float(), layout, None)
