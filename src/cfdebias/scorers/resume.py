"""Opening a model's output cache: the user's `--cache` file, or a command's resume cache."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from cfdebias.core.cache import CachingScorer, PredictionCache
from cfdebias.core.errors import InputError
from cfdebias.core.scorer import TextRow
from cfdebias.io import ModelInputRows
from cfdebias.models.llm.templates import compile_template
from cfdebias.scorers.adapters import ModelAdapter, ModelOptions

# The number of cached rows that custom code scores again to validate a resume cache.
CACHE_CHECK_SAMPLE_SIZE = 8


def open_cache(
    adapter: ModelAdapter,
    options: ModelOptions,
    model_input: ModelInputRows,
    get_texts: Callable[[], list[TextRow]],
) -> PredictionCache | None:
    """Open `options.cache`, or else the resume cache.

    A resume cache of custom code is cleared if a sample of its outputs cannot be reproduced.

    Args:
        adapter: The model.
        options: The options that hold the cache paths.
        model_input: The rows to score.
        get_texts: Returns the model's inputs for the unedited rows, to validate a resume cache.

    Returns:
        The cache, or None if there is no cache path or the resume cache cannot be opened.

    Raises:
        InputError: If `options.cache` is not writable, or is not a cache file.
    """
    cache_path = options.cache or (options.resume_cache_path if adapter.is_resumable else None)
    if not cache_path:
        return None
    # Two functions may differ only in state that their identity does not cover, such as the server
    # that each one calls, so the name is part of the key.
    custom_code_name = adapter.name if adapter.is_custom_code else None
    prompt = options.prompt
    if prompt:
        prompt = compile_template(prompt, options.fields or model_input.parsed_rows.dataset.fields)
    identity = repr([adapter.identity, custom_code_name, prompt, options.scores])
    if options.cache:
        return PredictionCache(Path(cache_path), identity)
    try:
        cache = PredictionCache(Path(cache_path), identity)
    except InputError:  # without a writable home directory, the command runs but cannot resume
        return None
    if (
        adapter.is_custom_code
        and cache.outputs
        and not _is_cache_valid(cache, adapter, model_input, get_texts())
    ):
        cache.clear()
    return cache


def _is_cache_valid(
    cache: PredictionCache, adapter: ModelAdapter, model_input: ModelInputRows, texts: list[TextRow]
) -> bool:
    """Score a cached sample of `texts` again, to detect a change in a file that the code reads."""
    cached_texts = [row for row in dict.fromkeys(texts) if cache.compute_key(row) in cache.outputs]
    stride = max(1, len(cached_texts) // CACHE_CHECK_SAMPLE_SIZE)
    sample = cached_texts[::stride][:CACHE_CHECK_SAMPLE_SIZE]
    cached_outputs = [cache.outputs[cache.compute_key(row)] for row in sample]
    fresh_outputs = CachingScorer(adapter.bind_rows(model_input)).get_outputs(sample)
    if cached_outputs == fresh_outputs:
        return bool(sample)
    all_outputs = cached_outputs + fresh_outputs
    scores = model_input.parse_outputs(all_outputs, adapter.name, adapter.classes).values
    return np.allclose(scores[: len(sample)], scores[len(sample) :], atol=1e-3)
