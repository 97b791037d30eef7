"""One optimizer step, run eagerly or replayed from a CUDA graph."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cfdebias.models.batching import DeviceTokens, IndexArray, round_up_width
from cfdebias.models.classifier import TrainableClassifier
from cfdebias.models.devices import Device, disable_cudnn_attention
from cfdebias.models.fast.cuda_graphs import CudaGraphCache
from cfdebias.models.losses import Loss, Prediction
from cfdebias.models.tokenization import TokenizedTexts

MAX_MICROBATCH_TOKENS = 2560  # in BERT-base, the activations of this many tokens take 2 to 3 GB


@dataclass(frozen=True)
class TrainingExamples:
    """Labeled rows for training or validation. Fields that the method does not use are None.

    Attributes:
        tokens: The tokenized texts.
        gold: Class index of each row.
        bias_logits: The bias model's logits, of shape [rows, classes].
        teacher_logits: The teacher's logits, of shape [rows, classes].
        groups: Group index of each row. The indices are consecutive and start at 0.
        sample_weights: Relative probability of sampling each row. With None, each row is used once
            per epoch.
    """

    tokens: TokenizedTexts
    gold: NDArray[np.int64]
    bias_logits: NDArray[np.floating] | None = None
    teacher_logits: NDArray[np.floating] | None = None
    groups: NDArray[np.int64] | None = None
    sample_weights: NDArray[np.float64] | None = None


@dataclass(frozen=True)
class StepMode:
    """The optional optimizations of a training step on the fast path.

    Attributes:
        cuda_graphs: Pad batches to a few fixed widths, and on a GPU replay a graph for each.
    """

    cuda_graphs: bool = False

    def format_description(self) -> str:
        """Return the name of this mode for log messages."""
        return "fast path with CUDA graphs" if self.cuda_graphs else "fast path"


class StepRunner:
    """Runs AdamW steps on a model.

    The data, the optimizer state and the accumulated loss stay on the device, so a step copies
    nothing back to the host.

    Args:
        model: The model to train, already on `device`.
        examples: The training rows. Missing bias or teacher logits are treated as uniform.
        loss: The per-example loss.
        device: The device and precision to train in.
        weight_decay: AdamW's weight decay.
        mode: The optimizations to use. By default, none.
    """

    def __init__(
        self,
        model: TrainableClassifier,
        examples: TrainingExamples,
        loss: Loss,
        device: Device,
        *,
        weight_decay: float,
        mode: StepMode | None = None,
    ) -> None:
        self.model = model
        self.device = device
        self.mode = mode or StepMode()
        # A stateful loss is copied, so that trial steps and failed starts do not modify it.
        self.loss_has_state = hasattr(loss, "state_dict") and hasattr(loss, "load_state_dict")
        self.loss_function: Any = copy.deepcopy(loss) if self.loss_has_state else loss

        torch_device = device.torch_device
        self.lengths = examples.tokens.lengths
        self.max_length = int(self.lengths.max())
        self.tokens = DeviceTokens(examples.tokens, model.pad_id, torch_device)
        self.gold = torch.tensor(examples.gold, device=torch_device)
        class_count = len(model.classes)
        uniform_logits = np.full((len(examples.gold), class_count), -math.log(class_count))
        self.bias_log_probs, self.teacher_log_probs = (
            torch.tensor(uniform_logits if logits is None else logits)
            .log_softmax(1)
            .float()
            .to(torch_device)
            for logits in (examples.bias_logits, examples.teacher_logits)
        )
        self.groups = None
        if examples.groups is not None:
            self.groups = torch.tensor(examples.groups, device=torch_device)
            self.group_sizes = self.groups.bincount()

        self.total_loss = torch.zeros((), device=torch_device)
        # A CUDA graph records Python numbers as constants, so on a GPU the rate must be a tensor.
        self.learning_rate = torch.zeros((), device=torch_device)
        self.optimizer = torch.optim.AdamW(
            model.parameters(),
            lr=self.learning_rate if device.is_cuda else 0.0,
            weight_decay=weight_decay,
            fused=True,
            capturable=device.is_cuda,
        )
        self.scaler = torch.amp.GradScaler(torch_device.type, enabled=device.dtype == torch.float16)
        # On a CPU, zeroing a new gradient for the whole embedding table takes longer than a small
        # model's layers. So one buffer is reused, and only the rows that a batch used are cleared.
        self.word_embeddings = model.encoder.get_input_embeddings()
        self.embedding_gradient = None
        if model.use_fast_path and not device.is_cuda:
            self.embedding_gradient = torch.zeros_like(self.word_embeddings.weight)
        self.graph_cache = CudaGraphCache()
        self.batches: list[IndexArray] = []
        self.device_batches: tuple[Tensor, ...] = ()

    @property
    def path_name(self) -> str:
        """The name of the implementation that the steps use, for messages."""
        return self.mode.format_description() if self.model.use_fast_path else "stock path"

    def load_epoch(self, batches: list[IndexArray]) -> None:
        """Copy `batches`, the row indices of each batch of an epoch, to the device."""
        all_indices = torch.as_tensor(np.concatenate(batches), device=self.device.torch_device)
        self.batches = batches
        self.device_batches = all_indices.split(list(map(len, batches)))

    def run_step(self, batch_index: int, learning_rate: float) -> None:
        """Train on batch `batch_index` of the loaded epoch, with `learning_rate`."""
        self.learning_rate.fill_(learning_rate)
        if not self.device.is_cuda:
            self.optimizer.param_groups[0]["lr"] = learning_rate
        row_indices = self.device_batches[batch_index]
        width = int(self.lengths[self.batches[batch_index]].max())
        if self.mode.cuda_graphs:
            width = round_up_width(width, self.max_length)
        if self.mode.cuda_graphs and self.device.is_cuda:
            self.graph_cache.run_step(self._train_on_batch, row_indices, width)
        else:
            self._train_on_batch(row_indices, width)

    def pop_total_loss(self) -> float:
        """Return the sum of the batch losses since the last call. This waits for the GPU."""
        total_loss = float(self.total_loss)
        self.total_loss.zero_()
        return total_loss

    def state_dict(self) -> dict[str, Any]:
        """Return the states of the optimizer, the gradient scaler and any stateful loss."""
        state = {"optimiser": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}
        if self.loss_has_state:
            state["loss"] = self.loss_function.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, which `state_dict` returned, possibly on a different device."""
        # Restore only the moments: the learning rate and the flags are specific to this device.
        param_groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict({**state["optimiser"], "param_groups": param_groups})
        if self.device.is_cuda:
            self.optimizer.param_groups[0]["lr"] = self.learning_rate
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if "loss" in state:
            self.loss_function.load_state_dict(state["loss"])

    @disable_cudnn_attention()
    def _train_on_batch(self, row_indices: Tensor, width: int) -> None:
        """Run `_update_weights`, with sparse embedding gradients only for its duration."""
        self.word_embeddings.sparse = self.embedding_gradient is not None
        try:
            self._update_weights(row_indices, width)
        finally:
            self.word_embeddings.sparse = False

    def _compute_outputs(self, row_indices: Tensor, width: int) -> Tensor:
        """Compute the logits and the gate of the rows at `row_indices`, padded to `width`.

        On a CPU, a batch of long rows is split into microbatches to bound the memory use. All but
        the last use activation checkpointing: their activations are recomputed in the backward
        pass. The loss still receives the whole batch.
        """

        def run_model(indices: Tensor) -> Tensor:
            return self.model.compute_logits_and_gate(self.tokens.build_batch(indices, width))

        microbatch_size = max(1, MAX_MICROBATCH_TOKENS // width)
        if self.device.is_cuda or microbatch_size >= len(row_indices):
            return run_model(row_indices)
        checkpointed_outputs = [
            checkpoint(run_model, indices, use_reentrant=False)
            for indices in row_indices[:-microbatch_size].split(microbatch_size)
        ]
        return torch.cat([*checkpointed_outputs, run_model(row_indices[-microbatch_size:])])

    def _update_weights(self, row_indices: Tensor, width: int) -> None:
        with self.device.autocast():
            outputs = self._compute_outputs(row_indices, width)
        logits, gate = outputs.float().split(len(self.model.classes), dim=1)
        prediction = Prediction(
            log_main=logits.log_softmax(1),
            gold=self.gold[row_indices],
            log_bias=self.bias_log_probs[row_indices],
            log_teacher=self.teacher_log_probs[row_indices],
            gate=gate,
            _groups=None if self.groups is None else (self.groups[row_indices], self.group_sizes),
        )
        loss = self.loss_function(prediction).mean()
        torch.autograd.backward(self.scaler.scale(loss))
        if self.embedding_gradient is not None:
            sparse_gradient = self.word_embeddings.weight.grad
            used_token_ids = sparse_gradient._indices()[0]
            self.word_embeddings.weight.grad = self.embedding_gradient.index_add_(
                0, used_token_ids, sparse_gradient._values()
            )
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.embedding_gradient is not None:
            self.embedding_gradient.index_fill_(0, used_token_ids, 0)
        # Free the gradients now, so that none outlives a CUDA graph replay.
        self.optimizer.zero_grad(set_to_none=True)
        self.total_loss += loss.detach()
