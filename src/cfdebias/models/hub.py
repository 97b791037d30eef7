"""Locating and downloading Hugging Face Hub models, without importing torch or transformers."""

import json
from contextlib import suppress
from pathlib import Path

from cfdebias.core.errors import InputError, summarize_error

# Config files, and the files of every tokenizer type. For example, BERTweet has bpe.codes.
METADATA_FILE_PATTERNS = [
    f"*.{extension}"
    for extension in ("json", "txt", "model", "codes", "spm", "tiktoken", "tokenizer", "jinja")
]
WEIGHT_FILE_PATTERNS = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.safetensors")
HUB_TIMEOUT_SECONDS = 10


def is_reachable(model_name: str) -> bool:
    """Return whether `model_name` is a directory, a cached model, or available on the Hub."""
    if Path(model_name).is_dir():
        return True
    import huggingface_hub

    try:
        if not _find_cached_directory(model_name):
            config_url = huggingface_hub.hf_hub_url(model_name, "config.json")
            huggingface_hub.get_hf_file_metadata(config_url, timeout=HUB_TIMEOUT_SECONDS)
    except Exception:  # network and DNS errors, an unknown model and offline mode are equivalent
        return False
    return True


def download_model(model_name: str, revision: str | None = None) -> str | None:
    """Download a model into the Hub cache, with its base model if it is a PEFT adapter.

    Args:
        model_name: Hub ID or local directory.
        revision: Commit, branch or tag, or None for the default branch.

    Returns:
        The commit hash of the downloaded snapshot, or None for a local directory.

    Raises:
        InputError: If the model can neither be downloaded nor found in the cache.
    """
    is_local = Path(model_name).is_dir()
    directory = Path(model_name) if is_local else _download_snapshot(model_name, revision)
    base_model_name = read_adapter_base_model(directory)
    if base_model_name and not Path(base_model_name).is_dir():
        _download_snapshot(base_model_name, None)
    return None if is_local else directory.name


def read_adapter_base_model(directory: Path) -> str | None:
    """Return the base model's name if `directory` holds a PEFT adapter, and otherwise None."""
    # An invalid adapter config is reported later, when the model is loaded.
    with suppress(OSError, ValueError, AttributeError):
        adapter_config = json.loads((directory / "adapter_config.json").read_bytes())
        return str(adapter_config.get("base_model_name_or_path") or "") or None
    return None


def _download_snapshot(model_name: str, revision: str | None) -> Path:
    """Download `model_name` in the first available weight format, or else use the cached copy."""
    import huggingface_hub

    for is_offline in (False, True):
        try:
            for weights_pattern in WEIGHT_FILE_PATTERNS:
                directory = Path(
                    huggingface_hub.snapshot_download(
                        model_name,
                        revision=revision,
                        allow_patterns=[*METADATA_FILE_PATTERNS, weights_pattern],
                        ignore_patterns=["*/*"],
                        local_files_only=is_offline,
                    )
                )
                if any(directory.glob(weights_pattern)):
                    return directory
            cause = "it has no PyTorch weights"
        except Exception as error:  # all failures are equivalent, as in `is_reachable`
            if not is_offline:
                cause = summarize_error(error)
    raise InputError(
        f"Cannot get the model {model_name}: {cause}. Check the name, or save the model to a "
        "directory on a machine with Hub access and set that directory in encoder or hub_models."
    )


def locate_model(model_name: str, revision: str | None) -> str:
    """Return the directory of a downloaded model, and download it again if the cache was cleared.

    Args:
        model_name: Hub ID or local directory.
        revision: The result of `download_model`. None means that `model_name` is a directory.

    Raises:
        InputError: If the download fails, or the model has no config file.
    """
    if revision is None:
        return model_name
    if not _find_cached_directory(model_name, revision):
        download_model(model_name, revision)
    if directory := _find_cached_directory(model_name, revision):
        return directory
    raise InputError(
        f"{model_name} has no config.json, so transformers cannot load it. Check the name."
    )


def _find_cached_directory(model_name: str, revision: str | None = None) -> str | None:
    import huggingface_hub

    for filename in ("config.json", "adapter_config.json"):
        cached_path = huggingface_hub.try_to_load_from_cache(
            model_name, filename, revision=revision
        )
        if isinstance(cached_path, str):
            return str(Path(cached_path).parent)
    return None
