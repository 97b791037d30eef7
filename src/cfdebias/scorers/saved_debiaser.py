"""Using a debiaser as a model, and restoring the model that a debiaser stores.

A debiaser file is untrusted input. A module that it names is imported, and a server that it names
receives texts, only if the user explicitly allows that.
"""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cfdebias.core import plugins
from cfdebias.core.errors import InputError
from cfdebias.io import LoadSpec
from cfdebias.scorers.adapters import ModelOptions

if TYPE_CHECKING:
    from cfdebias.debias.state import DebiaserState

DEBIASER_FORMAT_PATTERN = re.compile(rb'"format"\s*:\s*"cfdebias debiaser"')
MAX_SEARCH_BYTES = 2**26


class UntrustedString(str):
    """A model name or server URL that came from a debiaser file rather than from the user.

    Attributes:
        fingerprint: For a model name, the model's fingerprint when the debiaser was fitted.
    """

    fingerprint: str | None = None


def is_debiaser(model_spec: Any) -> bool:
    """Return whether `model_spec` is a `Debiaser` or the path of a debiaser file."""
    if not isinstance(model_spec, str | Path):
        return hasattr(model_spec, "_get_fitted_state")
    if not os.path.isfile(model_spec) or not os.access(model_spec, os.R_OK):
        return False
    with open(model_spec, "rb") as file:
        return DEBIASER_FORMAT_PATTERN.search(file.read(MAX_SEARCH_BYTES)) is not None


def resolve_debiaser_state(debiaser: Any, allow_import: bool) -> "DebiaserState":
    """Return the fitted state of a debiaser.

    Args:
        debiaser: A `Debiaser`, or the path of a debiaser file.
        allow_import: Whether custom code that the file names may be imported.

    Raises:
        InputError: If the `Debiaser` is not fitted, or the file cannot be loaded.
    """
    from cfdebias.debias.serialization import load_debiaser_state  # slow to import

    if isinstance(debiaser, str | Path):
        return load_debiaser_state(debiaser, allow_import=allow_import)
    return debiaser._get_fitted_state()


def unpack_debiaser(
    debiaser: Any, options: ModelOptions
) -> tuple["DebiaserState", Any, ModelOptions]:
    """Split a debiaser into its fitted state and the model that it wraps.

    Args:
        debiaser: A `Debiaser`, or the path of a debiaser file.
        options: The user's options. Those that are set override the debiaser's.

    Returns:
        The fitted state, the spec of the base model, and the options for running that model.

    Raises:
        InputError: If the debiaser stores no model.
    """
    state = resolve_debiaser_state(debiaser, options.allow_import)
    model_spec = None
    if isinstance(debiaser, str | Path):
        model_spec = get_stored_model(state)
        stored_options = get_stored_options(state)
    elif base_model := debiaser._get_model():
        model_spec = base_model.model_spec
        stored_options = vars(base_model.options)
    if model_spec is None:
        raise InputError(
            "The debiaser does not name its model, so it cannot be used as a model. Fit it with "
            "--model (model= in Python), or run it with cfdebias apply."
        )
    inherited_options = {
        name: value
        for name, value in stored_options.items()
        if getattr(options, name) == getattr(ModelOptions, name)
    }
    return state, model_spec, restore_prompt_fields(replace(options, **inherited_options), state)


def get_stored_model(state: "DebiaserState") -> UntrustedString | None:
    """Return the model name stored in `state`, marked as untrusted, or None if it has none."""
    if state.model is None:
        return None
    model_name = UntrustedString(state.model)
    model_name.fingerprint = state.fingerprint
    return model_name


def get_stored_options(state: "DebiaserState") -> dict[str, Any]:
    """Return the model options stored in `state`, with the server URL marked as untrusted."""
    options = dict(state.model_options)
    if "api" in options:
        options["api"] = UntrustedString(options["api"])
    return options


def restore_prompt_fields(options: ModelOptions, state: "DebiaserState") -> ModelOptions:
    """Set `options.fields` to the field names in `state`, if `options` has the stored prompt.

    The stored prompt's placeholders keep those names, even if later rows use other column names.
    """
    if options.prompt and options.prompt == state.model_options.get("prompt"):
        return replace(options, fields=state.task.columns[: state.task.texts])
    return options


def validate_stored_model(model: Any) -> None:
    """Check that a model whose name or server came from a debiaser file is safe to run.

    Args:
        model: A `LazyModel`. It always passes if the user supplied its name and server.

    Raises:
        InputError: If only the file names the server, if the model must be imported without
            `allow_import`, or if its fingerprint differs from the stored one.
    """
    model_spec = model.model_spec
    options = model.options
    if isinstance(options.api, UntrustedString):
        raise InputError(
            f"The debiaser would send your texts and API key to {options.api!r}. If you trust "
            "that server, pass its URL with --api (api= in Python)."
        )
    if not isinstance(model_spec, UntrustedString) or options.api:
        return
    needs_import = plugins.is_import_path(model_spec) and not os.path.exists(model_spec)
    if needs_import and not options.allow_import:
        raise InputError(
            f"The debiaser would import and run {model_spec}. If you trust that code, pass "
            "--allow-import (allow_import=True in Python)."
        )
    if model_spec.fingerprint and model_spec.fingerprint != model.fingerprint:
        raise InputError(
            f"{model_spec} is not the model to which the debiaser was fitted: it has changed or "
            "moved, or it is a different model with the same name. Fit again, or pass the model "
            "to use with --model (model= in Python)."
        )


def build_debiaser_load_spec(state: "DebiaserState", load_spec: LoadSpec) -> LoadSpec:
    """Extend `load_spec` so that rows and scores are read as they were when `state` was fitted."""
    read_options = load_spec.read_options
    # The columns passed as `text` replace the stored columns by position.
    renamed_fields = dict(zip(state.task.columns, read_options.text or (), strict=False))
    stored_choices = {
        renamed_fields.get(field, field): class_name for field, class_name in state.choices.items()
    }
    read_options = replace(
        read_options,
        extra_columns=(*read_options.extra_columns, *state.group_columns),
        choices=read_options.choices or stored_choices or None,
        fitted_on_logits=state.validation_summary.get("scale") == "logits",
        require_task_columns=True,
    )
    return replace(
        load_spec, task=state.task, read_options=read_options, saved_column_classes=state.columns
    )
