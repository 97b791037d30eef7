"""Loading of encoders and classifiers from the Hub, a directory or in-memory objects."""

import copy
import importlib.util
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from cfdebias.core.errors import InputError, summarize_error
from cfdebias.core.storage import read_json, read_versioned_json
from cfdebias.models.classifier import (
    WEIGHTS_METADATA_FILE,
    WEIGHTS_VERSION,
    Classifier,
    DefaultHeadClassifier,
    HubClassifier,
    PaperClassifier,
)
from cfdebias.models.devices import Device, resolve_device_precision, select_device
from cfdebias.models.fast import packed
from cfdebias.models.tokenization import (
    Texts,
    TokenizedTexts,
    compute_max_length,
    load_max_length,
    load_tokenizer,
    read_adapter_config,
    tokenize_texts,
    wrap_load_errors,
)

# By default, transformers downloads native GPU kernels from the Hub, which fails offline.
PRETRAINED_LOAD_OPTIONS = {"dtype": torch.float32, "use_kernels": False}
CROSS_ENCODER_FILE = "config_sentence_transformers.json"
ENCODER_HINT = "Choose an encoder such as BERT, RoBERTa, DeBERTa or ELECTRA."


@dataclass(frozen=True)
class LoadedClassifier:
    """A classifier, with everything that is needed to tokenize its inputs.

    Attributes:
        classifier: The model.
        tokenizer: The model's tokenizer.
        max_length: Maximum tokens per row.
        prompt: A CrossEncoder's default prompt, which is prepended to the first text of each row.
    """

    classifier: Classifier
    tokenizer: Any
    max_length: int
    prompt: str = ""

    def tokenize_rows(self, rows: Sequence[Texts]) -> TokenizedTexts:
        """Tokenize `rows`, with `prompt` prepended and truncation to `max_length`."""
        if self.prompt:
            rows = [(self.prompt + row[0], *row[1:]) for row in rows]
        return tokenize_texts(self.tokenizer, rows, self.max_length)


def load_model(
    model_spec: Any, torch_device: torch.device, *, trust_remote_code: bool = False
) -> LoadedClassifier:
    """Load a sequence classifier by name, or wrap one that is already in memory.

    Args:
        model_spec: A Hub ID, a directory, a pair (model, tokenizer), a pipeline or a CrossEncoder.
        torch_device: Device to move the classifier to.
        trust_remote_code: Whether to run Python code from the model's repository.

    Returns:
        The classifier, in evaluation mode.

    Raises:
        InputError: If `model_spec` cannot be loaded or is not a trained sequence classifier.
    """
    if is_model_name(model_spec):
        loaded_classifier = load_classifier(str(model_spec), trust_remote_code=trust_remote_code)
        loaded_classifier.classifier.to(torch_device)
    else:
        loaded_classifier = wrap_loaded_classifier(*unwrap_model(model_spec), torch_device)
    return replace(loaded_classifier, prompt=_read_default_prompt(model_spec))


def find_model_file(model_name: str, filename: str) -> Path | None:
    """Return the local path of `filename` in the directory or Hub model `model_name`, or None."""
    with suppress(OSError, ValueError):
        if cached_path := transformers.utils.cached_file(model_name, filename):
            return Path(cached_path)
    return None


def _read_default_prompt(model_spec: Any) -> str:
    """Return the prompt that `CrossEncoder.predict` prepends by default for `model_spec`, or ""."""
    config = vars(model_spec) if is_cross_encoder(model_spec) else {}
    if is_model_name(model_spec) and (
        config_path := find_model_file(str(model_spec), CROSS_ENCODER_FILE)
    ):
        with wrap_load_errors(str(model_spec)):
            config = read_json(config_path)
    return config.get("prompts", {}).get(config.get("default_prompt_name")) or ""


def is_cross_encoder(model_spec: Any) -> bool:
    """Return whether `model_spec` is a CrossEncoder, without importing sentence-transformers."""
    return hasattr(model_spec, "default_prompt_name")


def load_encoder(model_name: str) -> Any:
    """Load an encoder for fine-tuning.

    Args:
        model_name: Hub ID or directory.

    Returns:
        The transformers base model, in fp32 on the CPU.

    Raises:
        InputError: If the model cannot be loaded, is a PEFT adapter, or is not an encoder whose
            first token represents the whole text.
    """
    encoder = _load_base_model(model_name)
    if not packed.is_supported_encoder(encoder):
        _validate_first_token(model_name, encoder)
    return encoder


def load_with_default_head(model_name: str, classes: list[str]) -> DefaultHeadClassifier:
    """Load an encoder, and add a randomly initialized transformers classification head.

    Args:
        model_name: Hub ID or directory. A trained head is discarded, even if its size matches.
        classes: Class names of the new head.

    Returns:
        The classifier to fine-tune.

    Raises:
        InputError: If `load_encoder` fails, transformers has no sequence classifier for the
            architecture, or the tokenizer pads on the left.
    """
    encoder = load_encoder(model_name)
    tokenizer = load_tokenizer(model_name)
    config = copy.deepcopy(encoder.config)
    config.id2label = dict(enumerate(classes))
    config.label2id = {label: index for index, label in enumerate(classes)}
    config.problem_type = "single_label_classification"
    try:
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    except ValueError as error:
        raise InputError(
            f"transformers has no sequence classifier for {model_name} ({config.model_type}). "
            f"{ENCODER_HINT}"
        ) from error
    if tokenizer.padding_side != "right":
        raise InputError(
            f"{model_name} pads on the left, but cfdebias pads on the right. {ENCODER_HINT}"
        )
    # Not strict, because some sequence classifiers have no pooler.
    model.base_model.load_state_dict(encoder.state_dict(), strict=False)
    return DefaultHeadClassifier(model, tokenizer)


def _load_base_model(model_name: str) -> Any:
    if read_adapter_config(model_name):
        raise InputError(
            f"{model_name} is a PEFT adapter, but training needs a full encoder. Merge it with "
            "peft's merge_and_unload(), save it with save_pretrained, and pass that directory."
        )
    with wrap_load_errors(model_name):
        encoder = transformers.AutoModel.from_pretrained(
            model_name, trust_remote_code=False, **PRETRAINED_LOAD_OPTIONS
        )
    # Memory-mapped weights have arbitrary alignment, and MKL's rounding depends on alignment. After
    # a copy, a run's saved weights reproduce exactly the logits that they produced before saving.
    for parameter in encoder.parameters():
        parameter.data = parameter.data.clone()
    return encoder


def _validate_first_token(model_name: str, encoder: Any) -> None:
    """Raise `InputError` unless the first token's state in `encoder` depends on later tokens."""
    model_type = encoder.config.model_type
    token_ids = torch.arange(5, 21).repeat(2, 1)
    token_ids[1, 1:] += 1  # the two rows have only their first token in common
    try:
        with torch.no_grad():
            original_state, perturbed_state = (
                encoder(input_ids=row, attention_mask=torch.ones_like(row)).last_hidden_state[0, 0]
                for row in token_ids.split(1)
            )
    except Exception as error:  # T5 requires decoder inputs, and a vision model requires pixels
        raise InputError(
            f"{model_name} is a {model_type} model, which cannot encode a text without other "
            f"inputs ({summarize_error(error)}). {ENCODER_HINT}"
        ) from error
    if torch.equal(original_state, perturbed_state):
        raise InputError(
            f"{model_name} is a decoder ({model_type}): its first token, which is the classifier's "
            f"input, does not attend to the rest of the text. {ENCODER_HINT}"
        )


def load_classifier(model_name: str, *, trust_remote_code: bool = False) -> LoadedClassifier:
    """Load a trained sequence classifier by name.

    Args:
        model_name: A Hub ID, a `save_pretrained` directory, a PEFT adapter, or the weights
            directory of a cfdebias run.
        trust_remote_code: Whether to run Python code from the model's repository.

    Returns:
        The classifier, in fp32 on the CPU and in evaluation mode.

    Raises:
        InputError: If the model cannot be loaded, or any of its weights is missing.
    """
    if Path(model_name, WEIGHTS_METADATA_FILE).is_file():
        return _load_paper_classifier(Path(model_name))
    if adapter_config := read_adapter_config(model_name):
        return _load_adapter(model_name, adapter_config, trust_remote_code)
    with wrap_load_errors(model_name):
        model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
            model_name,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **PRETRAINED_LOAD_OPTIONS,
        )
    if missing_keys := loading_info["missing_keys"]:
        raise _build_untrained_error(model_name, min(missing_keys))
    tokenizer = load_tokenizer(model_name, trust_remote_code=trust_remote_code)
    return LoadedClassifier(
        HubClassifier(model, tokenizer).eval(), tokenizer, load_max_length(model_name, tokenizer)
    )


def _build_untrained_error(model_name: str, missing_key: str) -> InputError:
    return InputError(
        f"{model_name} is not a trained sequence classifier: it has no weights for {missing_key}. "
        "Pass a model that was fine-tuned on the task, or for a generative one --prompt and "
        "--answers."
    )


def _load_paper_classifier(directory: Path) -> LoadedClassifier:
    metadata = read_versioned_json(directory / WEIGHTS_METADATA_FILE, "weights", WEIGHTS_VERSION)
    encoder_directory = str(directory / "encoder")
    with wrap_load_errors(str(directory)):
        classifier = PaperClassifier(_load_base_model(encoder_directory), metadata["classes"])
        classifier.head.load_state_dict(load_file(directory / "head.safetensors"))
        return LoadedClassifier(
            classifier.eval(), load_tokenizer(encoder_directory), metadata["max_length"]
        )


def _load_adapter(
    adapter_name: str, adapter_config: dict[str, Any], trust_remote_code: bool
) -> LoadedClassifier:
    """Load the PEFT adapter `adapter_name` merged into its base model, so it adds no run time."""
    if importlib.util.find_spec("peft") is None:
        raise InputError(
            f"{adapter_name} is a PEFT adapter, which needs peft. Run: pip install peft"
        )
    import peft

    base_name = adapter_config.get("base_model_name_or_path")
    if not base_name or adapter_config.get("num_virtual_tokens"):
        raise InputError(
            f"{adapter_name} is a PEFT adapter that "
            f"{'tunes a prompt' if base_name else 'names no base model'}, so it cannot be merged "
            "into a base model. Run it separately, and pass its logits."
        )
    with wrap_load_errors(f"{base_name}, the base of the adapter {adapter_name}"):
        config = transformers.AutoConfig.from_pretrained(
            base_name, trust_remote_code=trust_remote_code
        )
    with wrap_load_errors(adapter_name):
        adapter_weights = {
            key.removeprefix("base_model.model."): tensor
            for key, tensor in peft.load_peft_weights(adapter_name, "cpu").items()
        }
        # An adapter stores the weights of its head, but neither the class count nor class names.
        head_keys = ("classifier.weight", "classifier.out_proj.weight", "score.weight")
        class_count = next(
            (len(adapter_weights[key]) for key in head_keys if key in adapter_weights),
            config.num_labels,
        )
        if class_count != config.num_labels:
            config.num_labels = class_count
        if id2label := transformers.PretrainedConfig.get_config_dict(adapter_name)[0].get(
            "id2label"
        ):
            config.id2label = {int(index): label for index, label in id2label.items()}
        model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
            base_name,
            config=config,
            trust_remote_code=trust_remote_code,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **PRETRAINED_LOAD_OPTIONS,
        )
        uninitialized_keys = {
            *loading_info["missing_keys"],
            *(key for key, *_ in loading_info["mismatched_keys"]),
        }
        if missing_keys := uninitialized_keys - set(adapter_weights):
            raise _build_untrained_error(adapter_name, min(missing_keys))
        model = peft.PeftModel.from_pretrained(
            model, adapter_name, torch_device="cpu"
        ).merge_and_unload()
    tokenizer_config = transformers.models.auto.tokenization_auto.get_tokenizer_config(adapter_name)
    tokenizer = load_tokenizer(
        adapter_name if tokenizer_config else base_name, trust_remote_code=trust_remote_code
    )
    max_length = compute_max_length(config.to_dict(), tokenizer)
    return LoadedClassifier(HubClassifier(model, tokenizer).eval(), tokenizer, max_length)


def is_model_name(model_spec: Any) -> bool:
    """Return whether `model_spec` is a Hub ID or a path, as opposed to an in-memory object."""
    return isinstance(model_spec, str | os.PathLike)


def get_model_name(model: Any) -> str:
    """Return the name of `model`, a Hub ID, a path or a transformers model, for messages."""
    return str(model) if is_model_name(model) else model.name_or_path or type(model).__name__


def unwrap_model(model_spec: Any) -> tuple[Any, Any]:
    """Extract the transformers model and its tokenizer from an in-memory object.

    Args:
        model_spec: A pair (model, tokenizer), a pipeline or a CrossEncoder.

    Returns:
        The model, without any `torch.compile` wrapper, and the tokenizer.

    Raises:
        InputError: If `model_spec` does not contain both.
    """
    if isinstance(model_spec, tuple | list) and len(model_spec) == 2:
        model, tokenizer = model_spec
    else:
        model = getattr(model_spec, "model", None)
        tokenizer = getattr(model_spec, "tokenizer", None)
    if not (
        isinstance(model, nn.Module)
        and hasattr(model, "config")
        and hasattr(tokenizer, "all_special_tokens")
    ):
        raise InputError(
            f"Cannot run a {type(model_spec).__name__} as a model. Pass a Hub ID, a directory, a "
            "pair (model, tokenizer), a pipeline, a CrossEncoder, a fitted scikit-learn "
            "classifier, or a function from a list of texts to their scores."
        )
    return getattr(model, "_orig_mod", model), tokenizer


def _require_classifier(model: Any) -> None:
    # A PEFT model wraps the transformers model.
    model_class = type(model.get_base_model() if hasattr(model, "get_base_model") else model)
    if not any("ForSequenceClassification" in base.__name__ for base in model_class.__mro__):
        raise InputError(
            f"A {model_class.__name__} is not a sequence classifier. Load a fine-tuned model with "
            "AutoModelForSequenceClassification, or for a generative one pass prompt and answers."
        )


def is_quantized_or_sharded(model: Any) -> bool:
    """Return whether `model` is quantized or spans devices, and so cannot be moved or cast."""
    is_sharded = len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1
    return is_sharded or bool(getattr(model, "is_quantized", False))


def select_model_device(model: Any, precision: str, *, allow_cpu: bool = True) -> Device:
    """Select the inference device for a model.

    Args:
        model: A Hub ID, a path or a transformers model.
        precision: One of `PRECISIONS`.
        allow_cpu: Whether to fall back to the CPU if no GPU is usable.

    Returns:
        The model's current device if it is on a GPU, quantized or sharded. Otherwise the result of
        `select_device`.
    """
    if not is_model_name(model) and (model.device.type != "cpu" or is_quantized_or_sharded(model)):
        return resolve_device_precision(model.device, precision, training=False)
    return select_device(precision, training=False, allow_cpu=allow_cpu)


def copy_model_sharing_weights(
    model: Any, torch_device: torch.device, dtype: torch.dtype = torch.float32
) -> Any:
    """Copy a transformers model, sharing every tensor that needs no transfer or cast.

    Args:
        model: The model to copy. All tensors of a quantized or sharded model are shared.
        torch_device: Device of the copy.
        dtype: Dtype of the copy's floating-point parameters. Floating-point buffers become fp32.

    Returns:
        The copy, in evaluation mode, without Hub kernels and with eager or SDPA attention.
    """
    deepcopy_memo: dict[int, Any] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        replacement = tensor
        is_parameter = isinstance(tensor, nn.Parameter)
        if not is_quantized_or_sharded(model):
            float_dtype = dtype if is_parameter else torch.float32
            replacement = tensor.detach().to(
                torch_device, float_dtype if tensor.is_floating_point() else None
            )
            if is_parameter:
                # Autocast caches the casts only of parameters that require gradients.
                replacement = nn.Parameter(replacement, replacement.is_floating_point())
        deepcopy_memo[id(tensor)] = replacement
    model = copy.deepcopy(model, deepcopy_memo)
    for module in model.modules():
        if getattr(module, "use_kernels", False):
            module.use_kernels = False
        # FlashAttention and similar implementations require half precision and a GPU.
        is_model = isinstance(module, transformers.PreTrainedModel)
        if is_model and module.config._attn_implementation not in ("eager", "sdpa"):
            module.config._attn_implementation = "sdpa" if module._supports_sdpa else "eager"
    return model.eval()


def wrap_loaded_classifier(
    model: Any, tokenizer: Any, torch_device: torch.device
) -> LoadedClassifier:
    """Wrap copies of `model` and `tokenizer`, in fp32 on `torch_device`, leaving both unchanged."""
    _require_classifier(model)
    model = copy_model_sharing_weights(model, torch_device)
    tokenizer = copy.deepcopy(tokenizer)
    max_length = compute_max_length(model.config.to_dict(), tokenizer)
    return LoadedClassifier(HubClassifier(model, tokenizer).eval(), tokenizer, max_length)
