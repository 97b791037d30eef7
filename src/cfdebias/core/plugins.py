"""Loading of user-defined features, losses and queries by import path (`package.module:name`)."""

import functools
import importlib
import inspect
import logging
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cfdebias.core.errors import InputError, summarize_error

logger = logging.getLogger("cfdebias.plugins")

IMPORT_PATH_PATTERN = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")


def is_import_path(name: str) -> bool:
    """Return whether `name` has the form `package.module:name`."""
    return IMPORT_PATH_PATTERN.fullmatch(name) is not None


def parse_import_path(import_path: str) -> tuple[str, str]:
    """Split `import_path`, and add the working directory to `sys.path` for the rest of the process.

    Returns:
        The module name and the attribute name.

    Raises:
        InputError: If `import_path` is malformed or names a module of the standard library.
    """
    if not is_import_path(import_path):
        raise InputError(f"{import_path!r} is not an import path. Write it as module:function.")
    module_name, attribute_name = import_path.split(":")
    reject_standard_library(import_path, module_name)
    working_directory = str(Path.cwd())
    if working_directory not in sys.path:
        sys.path.append(working_directory)  # last, so that it shadows no installed module
    return module_name, attribute_name


def reject_standard_library(import_path: str, module_name: str) -> None:
    """Raise an `InputError` for `import_path` if `module_name` is in the standard library.

    A feature is called with the dataset's text, so `builtins:exec` would execute that text.
    """
    if (package := module_name.partition(".")[0]) in sys.stdlib_module_names:
        raise InputError(
            f"{import_path} is from Python's standard library ({package}), which is not allowed. "
            f"Define the function in your own module, with a module name other than {package}."
        )


def build_import_error(import_path: str, cause: str) -> InputError:
    """Build the error for an `import_path` whose import failed because of `cause`."""
    return InputError(
        f"Cannot import {import_path}: {cause}. "
        "Put the module in the working directory or install it."
    )


def load_function(import_path: str) -> Callable[..., Any]:
    """Import the function, class or other callable at `import_path`.

    Raises:
        InputError: If the import fails, or the callable is from the standard library.
    """
    module_name, attribute_name = parse_import_path(import_path)
    if module_name not in sys.modules and not module_name.startswith("cfdebias."):
        logger.info("Importing the module %s, for %s.", module_name, import_path)
    try:
        plugin = getattr(importlib.import_module(module_name), attribute_name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise build_import_error(import_path, summarize_error(error)) from error
    # Any module can re-export a function of the standard library, so check where it is defined.
    if inspect.isroutine(plugin):
        reject_standard_library(import_path, getattr(plugin, "__module__", None) or module_name)
    return plugin


def instantiate_class(import_path: str, params: Mapping[str, Any]) -> Any:
    """Instantiate the class at `import_path` with `params` as keyword arguments.

    Raises:
        InputError: If the import fails, or the constructor does not accept `params`.
    """
    plugin = load_function(import_path)
    _validate_call_signature(import_path, plugin, params)
    return plugin(**params)


def load_loss(import_path: str, params: Mapping[str, Any]) -> Callable[..., Any]:
    """Load a loss and bind its parameters.

    Args:
        import_path: The import path of a function or a class.
        params: Keyword arguments. A function receives them on each call, after the batch. A class
            receives them once, in its constructor.

    Returns:
        A callable that takes a batch.

    Raises:
        InputError: If the import fails, or the loss does not accept `params`.
    """
    loss = load_function(import_path)
    if inspect.isclass(loss):
        return instantiate_class(import_path, params)
    if not params:
        return loss
    _validate_call_signature(import_path, loss, params, "batch")
    return functools.update_wrapper(functools.partial(loss, **params), loss)


def _validate_call_signature(
    import_path: str, plugin: Any, params: Mapping[str, Any], *positional_args: object
) -> None:
    """Raise an `InputError` unless `plugin` accepts `positional_args` and `params`."""
    try:
        inspect.signature(plugin).bind(*positional_args, **params)
    except TypeError as error:
        raise InputError(
            f"{import_path} cannot take the params {dict(params)}: {summarize_error(error)}. "
            f"Change params, or the signature of {import_path}."
        ) from error
