"""A classifier backed by a local generative model. Logits are verbalizer log-probabilities."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cfdebias.core.errors import InputError, warn_user
from cfdebias.core.progress import ProgressCallback
from cfdebias.models import loading
from cfdebias.models.batching import DeviceTokens, TokenBatch, iter_inference_batches
from cfdebias.models.devices import CPU, Device, disable_cudnn_attention
from cfdebias.models.inference import MAX_BATCH_TOKENS, Logits, TextModel, select_inference_context
from cfdebias.models.llm.prompt_encoding import PromptEncoder
from cfdebias.models.llm.templates import (
    MIN_VERBALIZER_MASS,
    compile_template,
    validate_verbalizers,
)
from cfdebias.models.tokenization import (
    Texts,
    TokenizedTexts,
    compute_max_length,
    load_tokenizer,
    wrap_load_errors,
)

MAX_PROMPT_LENGTH = 4096
MAX_FP32_PARAMETERS = 2 * 10**9  # a larger model keeps the precision of its stored weights
VERBALIZER_CHECK_ROWS = 32  # rows on which the verbalizers' total probability is checked
MIN_ROWS_FOR_ERROR = 8  # with fewer rows, a failure of that check is only a warning
ATTENTION_CACHE_TYPES = {"DynamicLayer", "DynamicSlidingWindowLayer"}


class PromptedModel(TextModel):
    """A decoder or encoder-decoder that scores each class by its verbalizer's log-probability.

    Args:
        model: Hub id, model directory, `(model, tokenizer)` pair or pipeline.
        prompt: Prompt with a `{field}` placeholder for each of `fields`.
        answers: Verbalizer of each class, as passed to `--answers`.
        trust_remote_code: Allow the custom code of a model that is loaded by name.
        precision: Value of `--precision`.
        fields: Names of a row's texts, in order.

    Attributes:
        stem_ids: Distinct stems, right-padded to `[stem, position]`. A stem is a verbalizer without
            its last token. Verbalizers with the same stem share one forward pass.
        stem_indices: Index in `stem_ids` of each verbalizer's stem.
        prefix_caches: Key-value cache of the prompt's prefix, by the prefix length in tokens.
        next_token_probs: Next-token distribution of each initial row, until it has been checked.
    """

    chunk_size = 128

    def __init__(
        self,
        model: Any,
        prompt: str,
        answers: Sequence[str],
        trust_remote_code: bool = False,
        precision: str = "auto",
        fields: Sequence[str] = ("text",),
    ) -> None:
        template = compile_template(prompt, fields)
        validate_verbalizers(answers)
        tokenizer = None
        if not loading.is_model_name(model):
            model, tokenizer = loading.unwrap_model(model)
        self.name = loading.get_model_name(model)
        device = loading.select_model_device(model, precision)
        if tokenizer is None:
            model = _load_generative_model(self.name, trust_remote_code, device, precision)
            tokenizer = load_tokenizer(self.name, trust_remote_code=trust_remote_code)
        _validate_generative_model(self.name, model, tokenizer)
        self.tokenizer = tokenizer
        # A quantized model stays on the device where it was loaded, so its inputs must go there.
        torch_device = (
            model.device if loading.is_quantized_or_sharded(model) else device.torch_device
        )
        self.device = Device(torch_device, _select_dtype(model, model.dtype, device, precision))
        with _wrap_out_of_memory_error(self.name):
            self.model = loading.copy_model_sharing_weights(model, torch_device, self.device.dtype)
        self.classes = list(answers)
        self.is_decoder = not model.config.is_encoder_decoder
        self.max_length = compute_max_length(
            model.config.get_text_config().to_dict(), tokenizer, MAX_PROMPT_LENGTH
        )
        self.prompt_encoder = PromptEncoder(
            template, answers, tokenizer, self.max_length, is_causal=self.is_decoder
        )
        verbalizer_stems = [tuple(ids[:-1]) for ids in self.prompt_encoder.verbalizer_ids]
        distinct_stems = list(dict.fromkeys(verbalizer_stems))
        self.stem_indices = list(map(distinct_stems.index, verbalizer_stems))
        self.stem_ids = pad_sequence(
            [torch.tensor(stem, dtype=torch.long) for stem in distinct_stems], batch_first=True
        ).to(torch_device)
        self.cache_argument_name = (
            _find_cache_argument_name(self.model) if self.is_decoder else None
        )
        self.prefix_ids = np.array(
            self.prompt_encoder.encode_prefix() if self.cache_argument_name else [], np.int32
        )
        self.prefix_caches: dict[int, Any] = {0: None}
        self.next_token_probs: list[Tensor] = []
        self.is_verbalizer_checked = False

    def _get_identity_settings(self) -> list[Any]:
        return [
            *super()._get_identity_settings(),
            self.prompt_encoder.rendered_template,
            self.prompt_encoder.verbalizer_ids,
        ]

    def _tokenize_rows(self, rows: Sequence[Texts]) -> TokenizedTexts:
        return self.prompt_encoder.tokenize_rows(rows)

    @torch.no_grad()
    @disable_cudnn_attention()
    def _infer_logits(self, tokens: TokenizedTexts, progress: ProgressCallback) -> Logits:
        device = self.device.torch_device
        logits = np.empty((len(tokens), len(self.classes)), np.float32)
        device_tokens = DeviceTokens(tokens, 0, device)
        prefix_length = self._count_shared_prefix_tokens(tokens)
        max_tokens = MAX_BATCH_TOKENS.get(device.type, MAX_BATCH_TOKENS["cpu"])
        # A decoder never attends to right padding, unless a verbalizer's stem follows the padding.
        can_pad = not (self.is_decoder and self.stem_ids.numel())
        with (
            _wrap_out_of_memory_error(self.name),
            select_inference_context(CPU) if self.device == CPU else nullcontext(),
        ):
            for row_indices in iter_inference_batches(
                tokens.lengths, max_tokens // len(self.stem_ids), pad=can_pad
            ):
                lengths = tokens.lengths[row_indices]
                batch = device_tokens.build_batch(
                    torch.as_tensor(row_indices, device=device), int(lengths[0])
                )
                token_logits = (
                    self._compute_causal_logits(batch, prefix_length)
                    if self.is_decoder
                    else self._compute_seq2seq_logits(batch)
                )
                logits[row_indices] = self._score_verbalizers(token_logits).cpu().numpy()
                progress(int(lengths.sum()))
                if not self.is_verbalizer_checked:
                    self.next_token_probs += (
                        token_logits[:VERBALIZER_CHECK_ROWS, 0, 0].float().softmax(-1).cpu()
                    )
                    if len(self.next_token_probs) >= VERBALIZER_CHECK_ROWS:
                        self._check_verbalizer_mass()
        if not self.is_verbalizer_checked:
            self._check_verbalizer_mass()
        return logits

    def _check_verbalizer_mass(self) -> None:
        """Warn or raise if the output is unlikely to start with a verbalizer: scores are noise."""
        row_count = len(self.next_token_probs)
        mean_probs = torch.stack(self.next_token_probs).mean(0)
        first_token_ids = {ids[0] for ids in self.prompt_encoder.verbalizer_ids}
        verbalizer_mass = float(mean_probs[list(first_token_ids)].sum())
        if verbalizer_mass < MIN_VERBALIZER_MASS:
            top_probs, top_ids = mean_probs.topk(min(5, len(mean_probs)))
            top_tokens = self.tokenizer.batch_decode(top_ids[:, None])
            examples = map("{!r} ({:.0%})".format, top_tokens, top_probs.tolist())
            message = (
                f"--answers get {verbalizer_mass:.1%} of {self.name}'s next-token probability on "
                f"{row_count} row(s). Its most likely tokens are {', '.join(examples)}. Pass the "
                "words that the model generates to --answers, or make --prompt request one of the "
                "answers and nothing else."
            )
            # If no token is likely, other verbalizers would not help, so the run continues.
            if row_count >= MIN_ROWS_FOR_ERROR and top_probs[0] >= MIN_VERBALIZER_MASS:
                raise InputError(message)
            warn_user(message)
        if row_count >= VERBALIZER_CHECK_ROWS:
            self.is_verbalizer_checked = True
            self.next_token_probs.clear()

    def _score_verbalizers(self, token_logits: Tensor) -> Tensor:
        """Reduce `token_logits` `[row, stem, position, token]` to log-probs `[row, verbalizer]`."""
        log_probs = token_logits.float().log_softmax(-1)
        scores = [
            log_probs[:, stem_index, range(len(ids)), ids].sum(1)
            for stem_index, ids in zip(
                self.stem_indices, self.prompt_encoder.verbalizer_ids, strict=True
            )
        ]
        return torch.stack(scores, 1)

    def _compute_seq2seq_logits(self, batch: TokenBatch) -> Tensor:
        """Encode each row of `batch` once, and decode every stem from that encoding."""
        row_count = len(batch.ids)
        stem_count = len(self.stem_ids)
        mask = batch.mask.long()
        encoding = self.model.get_encoder()(input_ids=batch.ids, attention_mask=mask)
        encoding.last_hidden_state = encoding.last_hidden_state.repeat_interleave(stem_count, 0)
        generation_config = self.model.generation_config
        start_id = generation_config.decoder_start_token_id
        decoder_ids = F.pad(
            self.stem_ids,
            (1, 0),
            value=generation_config.bos_token_id if start_id is None else start_id,
        )
        output = self.model(
            encoder_outputs=encoding,
            attention_mask=mask.repeat_interleave(stem_count, 0),
            decoder_input_ids=decoder_ids.repeat(row_count, 1),
            use_cache=False,
        )
        return output.logits.unflatten(0, (row_count, stem_count))

    def _compute_causal_logits(self, batch: TokenBatch, prefix_length: int) -> Tensor:
        """Continue from the cached prefix to each row of `batch`, and from there to every stem."""
        ids = batch.ids
        row_count = len(ids)
        stem_count = len(self.stem_ids)
        if prefix_length not in self.prefix_caches:
            output = self._run_decoder(ids[:1, :prefix_length], None)
            self.prefix_caches[prefix_length] = output[self.cache_argument_name]
        cache = _repeat_cache(
            copy.deepcopy(self.prefix_caches[prefix_length]), 1, row_count, ids.device
        )
        last_positions = batch.mask.sum(1, keepdim=True) - prefix_length - 1
        output = self._run_decoder(ids[:, prefix_length:], cache, last_positions)
        first_token_logits = output.logits[:, None].expand(-1, stem_count, -1, -1)
        if not self.stem_ids.numel():
            return first_token_logits
        input_ids = self.stem_ids.repeat(row_count, 1)
        stem_positions = torch.arange(-input_ids.shape[1], 0, device=ids.device)
        if not self.cache_argument_name:
            input_ids = torch.cat([ids.repeat_interleave(stem_count, 0), input_ids], 1)
        cache = _repeat_cache(
            output.get(self.cache_argument_name), row_count, stem_count, ids.device
        )
        stem_logits = self._run_decoder(input_ids, cache, stem_positions).logits
        return torch.cat([first_token_logits, stem_logits.unflatten(0, (row_count, stem_count))], 2)

    def _run_decoder(self, ids: Tensor, cache: Any, positions: Any = slice(-1, None)) -> Any:
        """Run the decoder on `ids`, with logits only at `positions` as the vocabulary is large."""
        row_indices = torch.arange(len(ids), device=ids.device)[:, None]
        cache_arguments = {} if cache is None else {str(self.cache_argument_name): cache}
        selected_states: list[Tensor] = []

        def select_positions(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            selected_states.append(inputs[0][row_indices, positions])
            return selected_states[0]

        with self.model.get_output_embeddings().register_forward_pre_hook(select_positions):
            output = self.model(
                input_ids=ids, use_cache=bool(self.cache_argument_name), **cache_arguments
            )
        # Custom model code may use the output layer's weights without calling the layer.
        if not selected_states:
            output.logits = output.logits[row_indices, positions]
        return output

    def _count_shared_prefix_tokens(self, tokens: TokenizedTexts) -> int:
        """Count the prefix tokens common to all `tokens`. The last one may merge with a text."""
        prefix_ids = self.prefix_ids[: tokens.lengths.min() - 1]
        match_mask = tokens.ids[tokens.starts[:, None] + np.arange(len(prefix_ids))] == prefix_ids
        return int(match_mask.all(axis=0).cumprod().sum())


@torch.no_grad()
def _find_cache_argument_name(model: Any) -> str | None:
    """Return the name of the key-value cache argument of `model`, which varies by version.

    Return None for a model that caches anything else, such as Mamba's state, so that each row runs
    in full: such a state may be updated incorrectly when several tokens follow it at once.
    """
    base_model = model.get_base_model() if hasattr(model, "get_base_model") else model  # peft
    parameter_names = set(inspect.signature(base_model.forward).parameters)
    name = min({"cache", "past_key_values"} & parameter_names, default=None)
    dummy_ids = torch.ones(1, 1, dtype=torch.long, device=model.device)
    layers = getattr(model(input_ids=dummy_ids, use_cache=True).get(name), "layers", [None])
    return name if {type(layer).__name__ for layer in layers} <= ATTENTION_CACHE_TYPES else None


def _repeat_cache(cache: Any, row_count: int, repeat_count: int, device: torch.device) -> Any:
    """Repeat each of the `row_count` rows of `cache` `repeat_count` times in place."""
    if cache is not None:
        cache.reorder_cache(torch.arange(row_count, device=device).repeat_interleave(repeat_count))
    return cache


@contextmanager
def _wrap_out_of_memory_error(name: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"{name} does not fit in GPU memory. Pass --precision bf16, use a smaller model, or "
            "run it on a server and pass --api."
        ) from error


def _select_dtype(model: Any, stored_dtype: Any, device: Device, precision: str) -> torch.dtype:
    """Keep a large `model` in a half `stored_dtype`: 7 billion weights take 28 GB in fp32."""
    is_half = stored_dtype in (torch.bfloat16, torch.float16)
    if precision == "auto" and is_half and model.num_parameters() > MAX_FP32_PARAMETERS:
        return stored_dtype
    return device.dtype


def _load_generative_model(
    name: str, trust_remote_code: bool, device: Device, precision: str
) -> Any:
    with wrap_load_errors(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        if _is_encoder(config):
            raise _build_not_generative_error(name)
        auto_class = (
            transformers.AutoModelForSeq2SeqLM
            if config.is_encoder_decoder
            else transformers.AutoModelForCausalLM
        )
        stored_dtype = config.dtype
        # The meta device allows counting the parameters without allocating memory.
        with torch.device("meta"):
            meta_model = auto_class.from_config(config, trust_remote_code=trust_remote_code)
        model, loading_info = auto_class.from_pretrained(
            name,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **loading.PRETRAINED_LOAD_OPTIONS
            | {"dtype": _select_dtype(meta_model, stored_dtype, device, precision)},
        )
    if loading_info["missing_keys"]:
        raise _build_not_generative_error(name)
    return model


def _is_encoder(config: Any) -> bool:
    """Detect a BERT-style `config`, which loads as a language model but sees future tokens."""
    has_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not has_decoder


def _validate_generative_model(name: str, model: Any, tokenizer: Any) -> None:
    if not model.can_generate() or _is_encoder(model.config):
        raise _build_not_generative_error(name)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"{name} has no fast tokenizer, which --prompt requires. Pass a function that runs the "
            "model to --model instead."
        )


def _build_not_generative_error(name: str) -> InputError:
    return InputError(
        f"{name} is not a trained generative model, so it cannot be used with --prompt. Pass a "
        "decoder or an encoder-decoder, or for a classifier omit --prompt and --answers."
    )
