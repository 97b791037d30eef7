"""A classifier that trains only its top layers, and caches the output of the frozen ones."""

from itertools import dropwhile
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cfdebias.core.errors import InputError
from cfdebias.models.batching import TokenBatch
from cfdebias.models.classifier import Classifier
from cfdebias.models.devices import Device
from cfdebias.models.fast import packed
from cfdebias.models.fast.attention import TokenLayout
from cfdebias.models.fast.inference import InferenceLayer
from cfdebias.models.fast.linear import round_up_row_count, select_training_linear
from cfdebias.models.loading import is_quantized_or_sharded
from cfdebias.models.repair.config import NOT_TRAINABLE_HINT

# Once the cache has this size, further rows run through the frozen layers on every call.
MAX_CACHE_BYTES = 3 * 2**29


class TopLayersClassifier(Classifier):
    """Wraps a classifier and freezes everything but its head and top layers.

    The trainable weights are copies, so a model that shares tensors with the classifier is not
    modified. Without the fast path, the transformers implementation runs and nothing is cached.
    Dropout is always off, so that a prediction that already equals its target has no gradient.

    Args:
        classifier: The classifier to train.
        layer_count: Number of top layers to train. None means a third of them, and at least two.
        device: Device and precision of the computation.
        zero_column_count: Number of zero columns to prepend to the logits.

    Attributes:
        hidden_state_cache: Output of the frozen layers, keyed by a row's token and segment ids.

    Raises:
        InputError: If `classifier` cannot be trained, or has fewer than `layer_count` layers.
    """

    def __init__(
        self,
        classifier: Classifier,
        layer_count: int | None,
        device: Device,
        zero_column_count: int,
    ) -> None:
        encoder = classifier.encoder
        super().__init__(encoder, [""] * zero_column_count + classifier.classes)
        self.zero_column_count = zero_column_count
        transformers_model = getattr(classifier, "model", encoder)
        if is_quantized_or_sharded(transformers_model) or hasattr(
            transformers_model, "peft_config"
        ):
            raise InputError(
                "A model that is quantized, sharded across devices or has an unmerged adapter "
                f"cannot be trained. Pass its directory or Hub id. Or: {NOT_TRAINABLE_HINT}"
            )
        self.inner = classifier.to(device.torch_device).eval()
        self.device = device
        self.use_fast_path = False
        depth = encoder.config.num_hidden_layers
        layer_stacks = (
            list(module)
            for module in encoder.modules()
            if isinstance(module, nn.ModuleList) and len(module) == depth
        )
        # ALBERT has no such stack: it applies one shared layer repeatedly, which counts as one.
        layers = next(layer_stacks, [getattr(encoder, "encoder", encoder)])
        layer_count = layer_count or min(len(layers), max(2, depth // 3))
        if layer_count > len(layers):
            raise InputError(
                f"The model has {len(layers)} layer(s). --layers must not exceed that."
            )
        self.trainable_layer_count = layer_count
        first_trainable = next(layers[-layer_count].parameters())
        classifier.requires_grad_(True)
        encoder.requires_grad_(False)
        for weight in dropwhile(lambda weight: weight is not first_trainable, encoder.parameters()):
            weight.requires_grad_(True)
        for weight in self.get_trainable_parameters().values():
            weight.data = weight.data.clone()
        self.hidden_state_cache: dict[bytes, Tensor] = {}
        self.free_cache_bytes = MAX_CACHE_BYTES
        self.layers = packed.get_bert_style_layers(encoder) if classifier.use_fast_path else []
        cpu_frozen_layers = [] if device.is_cuda else self.layers[:-layer_count]
        with torch.no_grad():
            self.frozen_layers = [
                InferenceLayer(layer, encoder.config, device.dtype) for layer in cpu_frozen_layers
            ]

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters of the head and the top layers, by their names in `inner`."""
        return {
            name: weight for name, weight in self.inner.named_parameters() if weight.requires_grad
        }

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, batch: TokenBatch) -> Tensor:
        return F.pad(self._compute_logits(batch), (self.zero_column_count, 0))

    def compute_logits_and_gate(self, batch: TokenBatch) -> Tensor:
        """Return the logits of `batch` for `StepRunner`, plus a gate that no repair loss reads."""
        return F.pad(self(batch), (0, 1))

    def _compute_logits(self, batch: TokenBatch) -> Tensor:
        if not self.inner.use_fast_path:
            return self.inner(batch)
        linear, uses_onednn = (F.linear, False) if self.device.is_cuda else select_training_linear()
        hidden_states = self._get_cached_hidden_states(batch)
        padded_count = round_up_row_count(len(hidden_states), uses_onednn=uses_onednn)
        hidden_states = F.pad(hidden_states.float(), (0, 0, 0, padded_count - len(hidden_states)))
        layout = TokenLayout(batch.mask, padded_count)
        hidden_states = packed.run_layers(
            self.layers[-self.trainable_layer_count : -1], hidden_states, layout, None, linear
        )
        return self.inner.classify_first_token(
            packed.run_last_layer(self.layers[-1], hidden_states, layout, None)
        )

    def _get_cached_hidden_states(self, batch: TokenBatch) -> Tensor:
        """Return the frozen layers' output for `batch`, shaped `[non-padding token, hidden]`."""
        ids, segments, mask = batch
        lengths = mask.sum(1).tolist()
        combined_ids = 2 * ids + (0 if segments is None else segments)
        keys = [
            row[:length].tobytes()
            for row, length in zip(combined_ids.cpu().numpy(), lengths, strict=True)
        ]
        miss_indices = [i for i, key in enumerate(keys) if key not in self.hidden_state_cache]
        new_states: dict[bytes, Tensor] = {}
        if miss_indices:
            miss_indices.sort(key=lengths.__getitem__)
            miss_segments = None if segments is None else segments[miss_indices]
            hidden_states = self._run_frozen_layers(
                TokenBatch(ids[miss_indices], miss_segments, mask[miss_indices])
            )
            row_states = hidden_states.split([lengths[i] for i in miss_indices])
            new_states = {keys[i]: state for i, state in zip(miss_indices, row_states, strict=True)}
            if hidden_states.nbytes <= self.free_cache_bytes:
                self.hidden_state_cache |= new_states
                self.free_cache_bytes -= hidden_states.nbytes
        return torch.cat(
            [new_states[key] if key in new_states else self.hidden_state_cache[key] for key in keys]
        )

    @torch.no_grad()
    def _run_frozen_layers(self, batch: TokenBatch) -> Tensor:
        lengths, row_counts = batch.mask.sum(1).unique_consecutive(return_counts=True)
        length_groups = list(zip(lengths.tolist(), row_counts.tolist(), strict=True))
        uses_onednn = any(layer.up_projection.uses_onednn for layer in self.frozen_layers)
        layout = TokenLayout(
            batch.mask, round_up_row_count(int(batch.mask.sum()), uses_onednn=uses_onednn)
        )
        hidden_states = packed.embed_tokens(self.encoder, batch, layout, None)
        if self.device.is_cuda:
            hidden_states = packed.run_layers(
                self.layers[: -self.trainable_layer_count], hidden_states, layout, None, F.linear
            )
        with torch.autocast("cpu", enabled=False):
            for layer in self.frozen_layers:
                hidden_states = layer(hidden_states.to(self.device.dtype), length_groups)
        return hidden_states[: layout.token_count]
