"""The fast path's forward pass, which computes only the [CLS] state of a BERT-style encoder.

It uses the parameters of the transformers model. On a CPU the tokens are packed, so the linear
layers skip the padding. On a GPU, where fixed shapes matter more, the padding is kept. The last
layer is computed only for the [CLS] token.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cfdebias.models.batching import TokenBatch
from cfdebias.models.fast import linear
from cfdebias.models.fast.attention import (
    DropoutMaskGenerator,
    ResidualDropout,
    TokenLayout,
    TrainingAttention,
)
from cfdebias.models.fast.linear import LinearFunction

# The supported model types, and whether their position IDs start at the padding ID plus 1.
OFFSETS_POSITIONS_BY_PAD_ID = {
    "bert": False,
    "distilbert": False,
    "roberta": True,
    "xlm-roberta": True,
    "camembert": True,
}
NO_DROPOUT = torch.nn.Dropout(0.0)


def is_supported_encoder(encoder: Any) -> bool:
    """Return whether `encoder` is an unmodified transformers model that the fast path supports."""
    config = encoder.config
    return (
        type(encoder).__module__.startswith("transformers.models.")
        and config.model_type in OFFSETS_POSITIONS_BY_PAD_ID
        and getattr(config, "position_embedding_type", None) in (None, "absolute")
        and not getattr(config, "is_decoder", False)
        and all(map(_is_unmodified_module, encoder.modules()))
    )


def _is_unmodified_module(module: Any) -> bool:
    """Return False for an adapter, quantized or pruned `module`: the fast path would bypass it."""
    is_library_class = type(module).__module__.startswith(("transformers.", "torch.nn.modules."))
    return is_library_class and not module._forward_pre_hooks


def get_encoder_blocks(encoder: Any) -> Any:
    """Return the `ModuleList` that holds the transformer layers of `encoder`."""
    is_distilbert = encoder.config.model_type == "distilbert"
    return (encoder.transformer if is_distilbert else encoder.encoder).layer


def get_bert_style_layers(encoder: Any) -> list[Any]:
    """Return the layers of `encoder` with BERT's attribute names, which the fast path expects."""
    is_distilbert = encoder.config.model_type == "distilbert"
    return [
        _adapt_distilbert_block(block) if is_distilbert else block
        for block in get_encoder_blocks(encoder)
    ]


def _adapt_distilbert_block(block: Any) -> Any:
    """Present a DistilBERT `block` as a BERT layer with no dropout after the attention output."""
    attention = block.attention
    feed_forward = block.ffn
    return SimpleNamespace(
        attention=SimpleNamespace(
            self=SimpleNamespace(
                query=attention.q_lin,
                key=attention.k_lin,
                value=attention.v_lin,
                dropout=attention.dropout,
                num_attention_heads=attention.n_heads,
            ),
            output=SimpleNamespace(
                dense=attention.out_lin, dropout=NO_DROPOUT, LayerNorm=block.sa_layer_norm
            ),
        ),
        intermediate=SimpleNamespace(
            dense=feed_forward.lin1, intermediate_act_fn=feed_forward.activation
        ),
        output=SimpleNamespace(
            dense=feed_forward.lin2, dropout=feed_forward.dropout, LayerNorm=block.output_layer_norm
        ),
    )


def encode_first_token(
    encoder: Any,
    batch: TokenBatch,
    *,
    pack: bool | None = None,
) -> Tensor:
    """Compute the equivalent of `encoder(...).last_hidden_state[:, 0]`.

    Args:
        encoder: An encoder for which `is_supported_encoder` is True.
        batch: The input tokens.
        pack: Whether to remove the padding. By default, True on a CPU.

    Returns:
        A tensor of shape [batch_size, hidden_size].
    """
    apply_linear: LinearFunction = F.linear
    row_count = mask_generator = None
    if pack is None:
        pack = batch.ids.device.type == "cpu"
    if pack:
        apply_linear, uses_onednn = linear.select_training_linear()
        row_count = linear.round_up_row_count(int(batch.mask.sum()), uses_onednn=uses_onednn)
        mask_generator = DropoutMaskGenerator() if encoder.training else None
    layout = TokenLayout(batch.mask, row_count)
    hidden_states = embed_tokens(encoder, batch, layout, mask_generator)
    *layers, last_layer = get_bert_style_layers(encoder)
    hidden_states = run_layers(layers, hidden_states, layout, mask_generator, apply_linear)
    return run_last_layer(last_layer, hidden_states, layout, mask_generator)


def run_layers(
    layers: Any,
    hidden_states: Tensor,
    layout: TokenLayout,
    mask_generator: DropoutMaskGenerator | None,
    apply_linear: LinearFunction,
) -> Tensor:
    """Run encoder layers on every token.

    Args:
        layers: Consecutive layers from `get_bert_style_layers`.
        hidden_states: The first layer's input, of shape [rows, hidden_size].
        layout: The layout of `hidden_states`.
        mask_generator: Source of dropout masks for a packed layout, or None for torch's dropout.
        apply_linear: The implementation of `F.linear` to use.

    Returns:
        The output of the last of `layers`, in the same layout.
    """
    for layer in layers:
        context = _apply_attention(
            layer.attention.self, hidden_states, layout, mask_generator, apply_linear
        )
        hidden_states = _run_post_attention(
            layer, context, hidden_states, mask_generator, apply_linear
        )
    return hidden_states


def run_last_layer(
    layer: Any,
    hidden_states: Tensor,
    layout: TokenLayout,
    mask_generator: DropoutMaskGenerator | None,
) -> Tensor:
    """Run the last encoder layer for only the first token of each sequence.

    Args:
        layer: The last layer from `get_bert_style_layers`.
        hidden_states: The layer's input for all tokens, of shape [rows, hidden_size].
        layout: The layout of `hidden_states`.
        mask_generator: Source of dropout masks, or None for torch's dropout.

    Returns:
        A tensor of shape [batch_size, hidden_size].
    """
    first_token_states = layout.select_first_tokens(hidden_states)
    # On a CPU, casting this layer's weights would take longer than the computation that it saves.
    with torch.autocast("cpu", enabled=False):
        context = _apply_first_token_attention(
            layer.attention.self,
            first_token_states,
            layout.to_grid(hidden_states),
            layout,
            mask_generator,
        )
        return _run_post_attention(layer, context, first_token_states, mask_generator, F.linear)


def _run_post_attention(
    layer: Any,
    context: Tensor,
    hidden_states: Tensor,
    mask_generator: DropoutMaskGenerator | None,
    apply_linear: LinearFunction,
) -> Tensor:
    """Apply the output projection of `layer` to `context`, and then its feed-forward block."""

    def apply_dense(block: Any, inputs: Tensor) -> Tensor:
        return apply_linear(inputs, block.dense.weight, block.dense.bias)

    hidden_states = _apply_residual_norm(
        layer.attention.output,
        apply_dense(layer.attention.output, context),
        hidden_states,
        mask_generator,
    )
    activations = layer.intermediate.intermediate_act_fn(
        apply_dense(layer.intermediate, hidden_states)
    )
    return _apply_residual_norm(
        layer.output, apply_dense(layer.output, activations), hidden_states, mask_generator
    )


def embed_tokens(
    encoder: Any,
    batch: TokenBatch,
    layout: TokenLayout,
    mask_generator: DropoutMaskGenerator | None,
) -> Tensor:
    """Sum the word, token type and position embeddings, and apply layer norm and dropout.

    Args:
        encoder: An encoder for which `is_supported_encoder` is True.
        batch: The input tokens.
        layout: The layout of the result.
        mask_generator: Source of dropout masks, or None for torch's dropout.

    Returns:
        The first layer's input, of shape [rows, hidden_size].
    """
    embeddings = encoder.embeddings
    position_ids = torch.arange(layout.width, device=batch.ids.device).expand_as(batch.ids)
    if OFFSETS_POSITIONS_BY_PAD_ID[encoder.config.model_type]:
        position_ids = (position_ids + 1) * batch.mask + encoder.config.pad_token_id
    hidden_states = embeddings.word_embeddings(layout.to_rows(batch.ids))
    if hasattr(embeddings, "token_type_embeddings"):
        segments = torch.zeros_like(batch.ids) if batch.segments is None else batch.segments
        hidden_states = hidden_states + embeddings.token_type_embeddings(layout.to_rows(segments))
    hidden_states = hidden_states + embeddings.position_embeddings(layout.to_rows(position_ids))
    return _apply_dropout(embeddings.LayerNorm(hidden_states), embeddings.dropout, mask_generator)


def _apply_dropout(
    inputs: Tensor, dropout: Any, mask_generator: DropoutMaskGenerator | None
) -> Tensor:
    if mask_generator is None or not dropout.p:
        return F.dropout(inputs, dropout.p, dropout.training)
    keep_mask, scale = mask_generator.sample_mask(inputs, dropout.p)
    return inputs * keep_mask.mul_(scale)


def _apply_residual_norm(
    block: Any, inputs: Tensor, residual: Tensor, mask_generator: DropoutMaskGenerator | None
) -> Tensor:
    """Compute `LayerNorm(residual + dropout(inputs))` with the modules of `block`."""
    if mask_generator is None or not block.dropout.p:
        return block.LayerNorm(residual + block.dropout(inputs))
    keep_mask, scale = mask_generator.sample_mask(inputs, block.dropout.p)
    return block.LayerNorm(
        ResidualDropout.apply(residual, inputs, keep_mask, scale)  # type: ignore[no-untyped-call]
    )


def _apply_attention(
    attention: Any,
    hidden_states: Tensor,
    layout: TokenLayout,
    mask_generator: DropoutMaskGenerator | None,
    apply_linear: LinearFunction,
) -> Tensor:
    """Compute the self-attention context of every token, before the output projection."""
    projections = (attention.query, attention.key, attention.value)
    head_count = attention.num_attention_heads
    dropout_rate = attention.dropout.p if attention.dropout.training else 0.0
    # One matrix product computes all three projections, so `hidden_states` is cast and read once,
    # and its gradient is computed once.
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    weight = torch.cat([projection.weight.to(dtype=dtype) for projection in projections])
    qkv = apply_linear(
        hidden_states, weight, torch.cat([projection.bias for projection in projections])
    )
    if mask_generator is not None:
        return TrainingAttention.apply(  # type: ignore[no-untyped-call]
            qkv, layout, head_count, mask_generator, dropout_rate
        )
    qkv_grid = layout.to_grid(qkv).unflatten(2, (3, head_count, -1))
    query, key, value = (grid.transpose(1, 2) for grid in qkv_grid.unbind(2))
    context = F.scaled_dot_product_attention(
        query, key, value, layout.mask[:, None, None], dropout_rate
    )
    return layout.to_rows(context.transpose(1, 2).flatten(2))


def _apply_first_token_attention(
    attention: Any,
    first_token_states: Tensor,
    hidden_grid: Tensor,
    layout: TokenLayout,
    mask_generator: DropoutMaskGenerator | None,
) -> Tensor:
    """Compute the attention context of `first_token_states`, without per-token keys or values.

    With one query q per sequence, q·(Kx) = (Kᵀq)·x and Σ a(Vx) = V(Σ ax), where x is a token of
    `hidden_grid` and a is its attention weight. So K and V are applied only once per sequence.
    """
    head_shape = (attention.num_attention_heads, -1)
    query = attention.query(first_token_states).unflatten(1, head_shape)
    query = query * query.shape[-1] ** -0.5
    projected_query = _multiply_per_head(query, attention.key.weight.unflatten(0, head_shape))
    key_bias_scores = (query * attention.key.bias.unflatten(0, head_shape)).sum(2, keepdim=True)
    scores = projected_query @ hidden_grid.mT + key_bias_scores + layout.attention_bias[:, 0]
    probs = _apply_dropout(scores.softmax(-1), attention.dropout, mask_generator)
    context = _multiply_per_head(
        probs @ hidden_grid, attention.value.weight.unflatten(0, head_shape).mT
    )
    # After dropout, the attention weights no longer sum to 1.
    value_bias = probs.sum(2, keepdim=True) * attention.value.bias.unflatten(0, head_shape)
    return (context + value_bias).flatten(1)


def _multiply_per_head(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Multiply `vectors`, [batch_size, heads, in], by each head's matrix in `matrices`.

    With a batch size of 1, the gradient of a batched product is an outer product. On a GPU, torch
    2.13 computes that with Triton, which needs a C compiler (pytorch#196977).
    """
    if len(vectors) == 1:
        return (vectors[..., None] * matrices).sum(2)
    return torch.einsum("bhi,hio->bho", vectors, matrices)
