"""Batched inference on token IDs, and the model backends that score texts in resumable chunks."""

import copy
import hashlib
import json
import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cfdebias.core.cache import CachingScorer, ModelBackend, OutputBatch
from cfdebias.core.errors import InputError, summarize_error, warn_user
from cfdebias.core.progress import ProgressCallback, scale_progress_to_rows
from cfdebias.models import loading
from cfdebias.models.batching import DeviceTokens, iter_inference_batches
from cfdebias.models.classifier import Classifier
from cfdebias.models.devices import CPU, Device, disable_cudnn_attention
from cfdebias.models.fast import linear
from cfdebias.models.fast.inference import InferenceEncoder
from cfdebias.models.tokenization import Texts, TokenizedTexts

log = logging.getLogger(__name__)

MAX_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
PARITY_LENGTH_SPREAD = 24  # target length difference, in tokens, among the parity check's rows
Logits = NDArray[np.float32]


def infer_logits(
    model: Classifier,
    tokens: TokenizedTexts,
    device: Device,
    progress: ProgressCallback | None = None,
    inference_encoder: InferenceEncoder | None = None,
) -> Logits:
    """Compute the logits of all rows, in batches of similar length.

    Args:
        model: A classifier that is already on `device`.
        tokens: The rows to score.
        device: The device and precision to use.
        progress: Called with the token count of each finished batch.
        inference_encoder: A result of `build_inference_encoder` to reuse. If None, `model` is put
            in evaluation mode and a new one is built.

    Returns:
        An array of shape [rows, classes], in the order of `tokens`.
    """
    if inference_encoder is None:
        inference_encoder = build_inference_encoder(model.eval(), device)
    torch_device = device.torch_device
    device_tokens = DeviceTokens(tokens, model.pad_id, torch_device)
    max_tokens = (
        MAX_BATCH_TOKENS.get(torch_device.type, MAX_BATCH_TOKENS["cpu"]) if model.can_batch else 1
    )
    with (
        torch.no_grad(),
        disable_cudnn_attention(),
        nullcontext() if inference_encoder else select_inference_context(device),
    ):
        logits = torch.empty(len(tokens), len(model.classes), device=torch_device)
        batches = list(iter_inference_batches(tokens.lengths, max_tokens, pad=model.can_pad))
        # The indices of all batches are transferred at once, because each transfer to a GPU
        # synchronizes with it.
        all_indices = torch.as_tensor(np.concatenate(batches), device=torch_device)
        device_batches = all_indices.split(list(map(len, batches)))
        for row_indices, device_indices in zip(batches, device_batches, strict=True):
            batch = device_tokens.build_batch(device_indices, int(tokens.lengths[row_indices[0]]))
            logits[device_indices] = (
                model.classify_first_token(inference_encoder(batch))
                if inference_encoder
                else model(batch).float()
            )
            if progress:
                progress(int(tokens.lengths[row_indices].sum()))
    return logits.cpu().numpy()


def build_inference_encoder(model: Classifier, device: Device) -> InferenceEncoder | None:
    """Prepare the weights of `model` for the CPU fast path, or return None if it does not apply."""
    if model.use_fast_path and device.torch_device.type == "cpu":
        return InferenceEncoder(model.encoder, device.dtype)
    return None


def select_inference_context(device: Device) -> AbstractContextManager[Any]:
    """Return the context in which a transformers model with fp32 weights is fastest on `device`."""
    if device == CPU and linear.should_use_onednn_fp32():
        return linear.OneDnnLinearMode()
    return device.autocast(cache_enabled=True)


def check_inference_parity(model: Classifier, tokens: TokenizedTexts, device: Device) -> None:
    """Disable the optimizations of `model` that change its logits.

    A batch of rows of different lengths is compared with the reference implementation, which
    scores each row separately in fp32. On a mismatch or an exception, `model.use_fast_path` is set
    to False. If the logits still differ, so is `model.can_pad`.

    Args:
        model: A classifier that is already on `device`.
        tokens: Rows from which a few short ones are selected.
        device: The device and precision in which the fast path is checked.
    """
    if not (model.use_fast_path or model.can_pad):
        return
    sample = _select_variable_length_rows(tokens)
    reference_model = copy.copy(model)
    reference_model.use_fast_path = reference_model.can_batch = False
    fp32_device = Device(device.torch_device)
    expected = infer_logits(reference_model, sample, fp32_device)
    if model.use_fast_path and (
        mismatch := _describe_logit_mismatch(model, sample, device, expected)
    ):
        log.warning(
            "The fast path failed its check (%s). Using the transformers implementation.", mismatch
        )
        model.use_fast_path = False
    if not model.use_fast_path and (
        mismatch := _describe_logit_mismatch(model, sample, fp32_device, expected)
    ):
        log.info("Padding changes this model's outputs (%s), so it is disabled.", mismatch)
        model.can_pad = False


def _select_variable_length_rows(tokens: TokenizedTexts) -> TokenizedTexts:
    """Select up to three short rows of `tokens`, of distinct lengths so that a batch is uneven."""
    lengths, first_row_indices = np.unique(tokens.lengths, return_index=True)
    min_length = lengths[0]
    last_index = min(
        len(lengths) - 1, int(np.searchsorted(lengths, min_length + PARITY_LENGTH_SPREAD))
    )
    sample = tokens.select_rows(first_row_indices[np.unique([0, last_index // 2, last_index])])
    if len(sample) > 1 or min_length < 4:
        return sample
    # All rows have the same length, so add a copy of the first row without its second token.
    token_indices = np.delete(np.tile(np.arange(min_length), 2), min_length + 1)
    return sample.gather_tokens(token_indices, min_length - np.arange(2))


def _describe_logit_mismatch(
    model: Classifier, sample: TokenizedTexts, device: Device, expected: Logits
) -> str:
    """Describe how the logits of `sample` differ from `expected`, or return "" if they match."""
    try:
        max_error = float(np.abs(infer_logits(model, sample, device) - expected).max())
    except Exception as error:  # any failure has a fallback: the reference implementation just ran
        return summarize_error(error)
    half_precision_tolerance = 0.1 * max(1.0, float(np.abs(expected).max()))
    tolerance = 1e-3 if device.dtype == torch.float32 else half_precision_tolerance
    return "" if max_error <= tolerance else f"its logits differ by {max_error:.2g}"


class TextModel(ModelBackend):
    """Base class of backends that tokenize texts and run a torch model in this process.

    Attributes:
        model: The torch module.
        tokenizer: The model's tokenizer.
        device: The device and precision in which `model` runs.
        max_length: Maximum tokens per row. Longer rows are truncated.
        chunk_size: Number of rows whose outputs are yielded, and can be cached, at a time.
        truncated_count: Number of rows truncated since the last `emit_warnings` call.
    """

    model: Any
    tokenizer: Any = None
    device: Device
    max_length: int
    chunk_size = 2000
    truncated_count = 0

    @abstractmethod
    def _tokenize_rows(self, rows: Sequence[Texts]) -> TokenizedTexts: ...

    @abstractmethod
    def _infer_logits(self, tokens: TokenizedTexts, progress: ProgressCallback) -> Logits:
        """Compute logits in the order of `tokens`, and report token counts to `progress`."""

    def _get_identity_settings(self) -> list[Any]:
        """Return the settings that determine the logits, besides the weights and the tokenizer."""
        return [self.device.precision, self.max_length]

    def compute_identity(self) -> str:
        digest = hashlib.sha256(
            repr([self._get_identity_settings(), _serialize_tokenizer(self.tokenizer)]).encode()
        )
        for module in self.model.modules():
            if hasattr(module, "config") and hasattr(module.config, "to_diff_dict"):
                digest.update(module.config.to_json_string().encode())
                break
        for tensor in chain(self.model.parameters(), self.model.buffers()):
            digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
        return digest.hexdigest()

    def iter_outputs(
        self, texts: Sequence[Texts], progress: ProgressCallback
    ) -> Iterator[OutputBatch]:
        """Score `texts` longest first, so that an out-of-memory error occurs at the start."""
        tokens = self._tokenize_rows(texts)
        self.truncated_count += tokens.truncated_count
        if not tokens.lengths.all():
            raise InputError(
                f"A row has no text, and {self.name} needs at least one token. Remove that row."
            )
        self._prepare_inference(tokens)
        token_progress = scale_progress_to_rows(progress, len(texts), len(tokens.ids))
        sorted_indices = np.argsort(-tokens.lengths, kind="stable")
        for start in range(0, len(sorted_indices), self.chunk_size):
            row_indices = sorted_indices[start : start + self.chunk_size]
            logits = self._infer_logits(tokens.select_rows(row_indices), token_progress)
            if not np.isfinite(logits).all():
                raise InputError(f"{self.name} returned NaN logits. Its weights are corrupt.")
            yield row_indices.tolist(), logits.tolist()

    def predict(self, texts: Sequence[Texts]) -> Logits:
        """Compute the logits of `texts`, as an array of shape [rows, classes]."""
        return CachingScorer(self).logits(texts).astype(np.float32)

    def _prepare_inference(self, tokens: TokenizedTexts) -> None:
        """Run any setup that needs the `tokens` of all rows, before the first chunk is scored."""

    def is_truncated(self, texts: Sequence[Texts]) -> list[bool]:
        return [bool(self._tokenize_rows([row]).truncated_count) for row in texts]

    def emit_warnings(self, *, is_partial: bool = False) -> None:
        if self.truncated_count:
            warn_user(
                f"Truncated {self.truncated_count:,}{' or more' if is_partial else ''} over-long "
                f"row(s) to the model's {self.max_length} tokens."
            )
        self.truncated_count = 0


def _serialize_tokenizer(tokenizer: Any) -> Any:
    """Serialize the rules of `tokenizer`, without the truncation and padding that calls modify."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return sorted(tokenizer.get_vocab().items()) if tokenizer else None
    backend_state = json.loads(tokenizer.backend_tokenizer.to_str())
    return [backend_state | {"truncation": None, "padding": None}, tokenizer.chat_template]


class ClassifierPredictor(TextModel):
    """The backend for a transformers sequence classifier.

    A model object that the caller passes is never modified. After training it further, create a
    new predictor.

    Args:
        model: A Hub ID, a directory, a pair (model, tokenizer), a pipeline or a CrossEncoder.
        trust_remote_code: Whether to run Python code from the model's repository.
        precision: One of `PRECISIONS`. `auto` means fp32.
        scores: The name of one output of a multi-label model, or None.
        allow_cpu: Whether to fall back to the CPU if no GPU is usable.
        allow_regression: Whether to accept a model whose only output is one number per row.

    Raises:
        InputError: If the model cannot be loaded, or its outputs are not classes.
    """

    model: Classifier

    def __init__(
        self,
        model: Any,
        trust_remote_code: bool = False,
        precision: str = "auto",
        *,
        scores: Sequence[str] | None = None,
        allow_cpu: bool = True,
        allow_regression: bool = False,
    ) -> None:
        model_or_name = model if loading.is_model_name(model) else loading.unwrap_model(model)[0]
        self.name = loading.get_model_name(model_or_name)
        self.device = loading.select_model_device(model_or_name, precision, allow_cpu=allow_cpu)
        self.loaded_classifier = loading.load_model(
            model, self.device.torch_device, trust_remote_code=trust_remote_code
        )
        self.model = self.loaded_classifier.classifier
        self.max_length = self.loaded_classifier.max_length
        self.tokenizer = self.loaded_classifier.tokenizer
        has_scalar_output = len(self.model.classes) == 1 and not scores
        self.is_regression = self.model.problem_type == "regression"
        if not (allow_regression and has_scalar_output):
            self.model.select_output(self.name, scores)
        self.classes = self.model.classes
        self.inference_encoder: InferenceEncoder | None = None
        self.is_parity_checked = False

    def _get_identity_settings(self) -> list[Any]:
        return [
            *super()._get_identity_settings(),
            self.model.selected_output_index,
            self.loaded_classifier.prompt,
        ]

    def _tokenize_rows(self, rows: Sequence[Texts]) -> TokenizedTexts:
        return self.loaded_classifier.tokenize_rows(rows)

    def _prepare_inference(self, tokens: TokenizedTexts) -> None:
        if len(tokens) and not self.is_parity_checked:
            check_inference_parity(self.model, tokens, self.device)
            self.inference_encoder = build_inference_encoder(self.model, self.device)
            self.is_parity_checked = True

    def _infer_logits(self, tokens: TokenizedTexts, progress: ProgressCallback) -> Logits:
        return infer_logits(self.model, tokens, self.device, progress, self.inference_encoder)
