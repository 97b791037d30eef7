"""Classifiers with one interface: the paper's architecture, and transformers' own classifiers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from cfdebias.core.errors import InputError, validate_known_name
from cfdebias.core.storage import write_atomically, write_versioned_json
from cfdebias.models.batching import TokenBatch
from cfdebias.models.fast import packed

WEIGHTS_METADATA_FILE = "cfdebias.json"
WEIGHTS_VERSION = 1
HEAD_DROPOUT = 0.1
MULTI_LABEL = "multi_label_classification"


class Classifier(nn.Module):
    """Base class of modules that map a `TokenBatch` to logits of shape [batch_size, classes].

    Attributes:
        encoder: The transformers base model, without a head.
        classes: Class names, in the order of the logits.
        problem_type: The `problem_type` of a transformers config, if it has one.
        use_fast_path: Whether `cfdebias.models.fast` replaces the encoder's forward pass.
        pad_id: Token ID with which batches are padded.
        can_pad: Whether padding leaves the logits unchanged.
        can_batch: Whether a batch may have more than one row.
        selected_output_index: Index of the selected output of a multi-label model, or None.
    """

    problem_type: str | None = None

    def __init__(self, encoder: Any, classes: list[str]) -> None:
        super().__init__()
        self.encoder = encoder
        self.classes = classes
        self.use_fast_path = packed.is_supported_encoder(encoder)
        self.pad_id: int = getattr(encoder.config, "pad_token_id", None) or 0
        # ConvBERT's convolutions and FNet's Fourier transform also read the padding.
        self.can_pad = encoder.config.model_type not in ("convbert", "fnet")
        self.can_batch = True
        self.selected_output_index: int | None = None
        if encoder.config.model_type == "deberta":
            _upcast_attention_scores(encoder)

    @property
    def has_classes(self) -> bool:
        """Whether the outputs are mutually exclusive classes: not multi-label, not regression."""
        is_multi_label = self.problem_type == MULTI_LABEL and len(self.classes) > 1
        return not is_multi_label and self.problem_type != "regression"

    def select_output(self, model_name: str, scores: Sequence[str] | None) -> None:
        """Validate that the outputs are classes, or reduce a multi-label model to one output.

        After a reduction there are two classes: the output's absence, whose logit is 0, and the
        output itself.

        Args:
            model_name: Name of the model, for error messages.
            scores: Value of `--scores`: the name of one output of a multi-label model, or None.

        Raises:
            InputError: If the model is a regression model, if it is multi-label and `scores` does
                not name exactly one output, or if it is single-label and `scores` is passed.
        """
        output_names = self.classes
        if self.problem_type == "regression":
            raise InputError(
                f"{model_name} is a regression model, so its outputs are not class scores. Pass a "
                "function that converts them to a probability for each class (--model MODULE:NAME)."
            )
        if self.problem_type != MULTI_LABEL and scores:
            raise InputError(
                f"--scores has no effect on {model_name}, which is not multi-label. Remove it."
            )
        if scores and len(scores) == 1:
            selected_name = scores[0]
            validate_known_name(f"output of {model_name}", selected_name, output_names)
            self.selected_output_index = output_names.index(selected_name)
            self.classes = [f"not_{selected_name}", selected_name]
        elif scores or not self.has_classes:
            raise InputError(
                f"{model_name} is a multi-label model, with the outputs {', '.join(output_names)}. "
                "Pick one to classify against its absence, such as "
                f"--scores {output_names[0]} (scores in Python)."
            )

    def classify_first_token(self, first_token_states: Tensor) -> Tensor:
        """Compute logits from `first_token_states`, of shape [batch_size, hidden_size]."""
        raise NotImplementedError


def _upcast_attention_scores(encoder: Any) -> None:
    """Cast the attention scores of a DeBERTa v1 `encoder` to the dtype of its biases.

    DeBERTa v1 masks the scores with that dtype's minimum, which overflows in half precision.
    """
    for layer in encoder.encoder.layer:
        attention = layer.attention.self
        attention.head_logits_proj = attention.head_logits_proj or nn.Identity()
        attention.head_logits_proj.register_forward_hook(
            lambda _, __, scores, dtype=attention.q_bias.dtype: scores.to(dtype)
        )


def build_model_inputs(batch: TokenBatch) -> dict[str, Tensor]:
    """Convert `batch` to the keyword arguments of a transformers model.

    `token_type_ids` is included only if the tokenizer returned it: BERT needs it, BART rejects it.
    """
    segment_inputs = {} if batch.segments is None else {"token_type_ids": batch.segments}
    return {"input_ids": batch.ids, "attention_mask": batch.mask.long(), **segment_inputs}


class PaperClassifier(Classifier):
    """The classifier of the paper's section 4.1.2.

    The layers are: [CLS] → the encoder's pooler → dropout → linear, tanh → linear.

    Args:
        encoder: A transformers base model.
        classes: Class names, in the order of the logits.
    """

    def __init__(self, encoder: Any, classes: list[str]) -> None:
        super().__init__(encoder, classes)
        hidden_size = encoder.config.hidden_size
        self.dropout = nn.Dropout(HEAD_DROPOUT)
        self.head = nn.ModuleDict(
            {
                "hidden": nn.Linear(hidden_size, hidden_size),
                "output": nn.Linear(hidden_size, len(classes)),
                "gate": nn.Linear(hidden_size, 1),  # trained only by losses that read the gate
            }
        )

    def compute_hidden(self, batch: TokenBatch) -> Tensor:
        """Compute the output layer's input for `batch`, of shape [batch_size, hidden_size]."""
        if self.use_fast_path:
            return self._apply_hidden_layer(
                self._apply_pooler(packed.encode_first_token(self.encoder, batch))
            )
        encoder_output = self.encoder(**build_model_inputs(batch))
        pooled_states = getattr(encoder_output, "pooler_output", None)
        return self._apply_hidden_layer(
            encoder_output.last_hidden_state[:, 0] if pooled_states is None else pooled_states
        )

    def forward(self, batch: TokenBatch) -> Tensor:
        return self.head["output"](self.compute_hidden(batch))

    def classify_first_token(self, first_token_states: Tensor) -> Tensor:
        return self.head["output"](self._apply_hidden_layer(self._apply_pooler(first_token_states)))

    def compute_logits_and_gate(self, batch: TokenBatch) -> Tensor:
        """Compute the logits of `batch`, with the learned-mixin gate as an extra last column."""
        hidden_states = self.compute_hidden(batch)
        return torch.cat([self.head["output"](hidden_states), self.head["gate"](hidden_states)], 1)

    def _apply_pooler(self, first_token_states: Tensor) -> Tensor:
        pooler = getattr(self.encoder, "pooler", None)
        return first_token_states if pooler is None else pooler(first_token_states[:, None])

    def _apply_hidden_layer(self, pooled_states: Tensor) -> Tensor:
        return torch.tanh(self.head["hidden"](self.dropout(pooled_states)))

    def save(self, directory: Path, tokenizer: Any, max_length: int) -> None:
        """Write the weights, `tokenizer` and `max_length` to `directory`, atomically.

        The encoder is in a subdirectory, so that transformers cannot load `directory` as a
        classifier with a randomly initialized head.
        """
        with write_atomically(directory) as temporary_path:
            self.encoder.save_pretrained(temporary_path / "encoder")
            tokenizer.save_pretrained(temporary_path / "encoder")
            save_file(self.head.state_dict(), temporary_path / "head.safetensors")
            metadata = {"classes": self.classes, "max_length": max_length}
            write_versioned_json(
                temporary_path / WEIGHTS_METADATA_FILE, "weights", WEIGHTS_VERSION, metadata
            )


class HubClassifier(Classifier):
    """Wraps any transformers model for sequence classification.

    Args:
        model: A model such as `AutoModelForSequenceClassification` returns.
        tokenizer: The model's tokenizer, whose padding side determines `can_pad`.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        id2label = model.config.id2label
        super().__init__(model.base_model, [str(id2label[i]) for i in range(len(id2label))])
        self.model = model
        self.problem_type = model.config.problem_type
        self.use_fast_path &= type(model).__module__.startswith("transformers.models.")
        # A decoder locates its last token by the padding ID, and rejects batches if it has none.
        self.can_batch = getattr(model.config, "pad_token_id", None) is not None
        self.can_pad &= self.can_batch and tokenizer.padding_side == "right"

    def forward(self, batch: TokenBatch) -> Tensor:
        if self.use_fast_path:
            return self.classify_first_token(packed.encode_first_token(self.encoder, batch))
        cache_options = {"use_cache": False} if self.model.config.is_encoder_decoder else {}
        return self._select_logits(self.model(**build_model_inputs(batch), **cache_options).logits)

    def classify_first_token(self, first_token_states: Tensor) -> Tensor:
        return self._select_logits(self._apply_head(first_token_states))

    def _select_logits(self, logits: Tensor) -> Tensor:
        """Reduce `logits` to a column of zeros and the selected output, if one is selected."""
        if self.selected_output_index is None:
            return logits
        return F.pad(logits[:, self.selected_output_index, None], (1, 0))

    def _apply_head(self, first_token_states: Tensor) -> Tensor:
        model = self.model
        sequence_states = first_token_states[:, None]
        if self.encoder.config.model_type == "distilbert":
            return model.classifier(model.dropout(model.pre_classifier(first_token_states).relu()))
        if self.encoder.pooler is None:
            return model.classifier(sequence_states)
        return model.classifier(model.dropout(self.encoder.pooler(sequence_states)))


class DefaultHeadClassifier(HubClassifier):
    """A trainable classifier with the head that transformers defines for its architecture.

    transformers can load the saved model, whereas the paper's head matches none of its classes.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        self.gate = nn.Linear(self._find_output_layer().in_features, 1)  # not saved

    def _find_output_layer(self) -> nn.Linear:
        return [module for module in self.model.modules() if isinstance(module, nn.Linear)][-1]

    def compute_logits_and_gate(self, batch: TokenBatch) -> Tensor:
        """Compute the logits of `batch`, with the learned-mixin gate as an extra last column."""
        output_layer_inputs: list[Tensor] = []
        with self._find_output_layer().register_forward_pre_hook(
            lambda _, inputs: output_layer_inputs.extend(inputs)
        ):
            logits = self(batch)
        return torch.cat([logits, self.gate(output_layer_inputs[0])], 1)

    def save(self, directory: Path, tokenizer: Any, max_length: int) -> None:
        """Write the model, and `tokenizer` limited to `max_length`, to `directory`, atomically."""
        tokenizer.model_max_length = max_length
        with write_atomically(directory) as temporary_path:
            self.model.save_pretrained(temporary_path)
            tokenizer.save_pretrained(temporary_path)


TrainableClassifier = PaperClassifier | DefaultHeadClassifier
