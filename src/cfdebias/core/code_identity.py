"""A name for a user's function or object that changes with its code, prompts and weights.

It follows the values that the code names. It cannot see what a server does. Files that are opened
only once the function is called are left to `files_read`, but for those of weights.
"""

import glob
import hashlib
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from cfdebias.core.storage import compute_file_sha256

INSTALLED = re.compile(rf"^{re.escape(sysconfig.get_path('stdlib'))}|\b(site|dist)-packages\b")
WEIGHT_FILES = (".bin", ".ftz", ".gguf", ".joblib", ".npy", ".onnx", ".pkl", ".pt", ".safetensors")
# A library's object with one of these holds weights, words or a table. Others may hold state
# that differs in every process, so only their settings count.
SIGNS_OF_A_MODEL = ("fit", "predict", "state_dict", "tokenizer", "get_inputs", "shape", "pattern")
OF_THIS_PROCESS = ("_stop_words_id", "__doc__", "__module__", "_abc_impl")
NO_SETTING = re.compile("^_|key$|token$|headers$")


def code_identity(model: Any) -> str:
    """Hash the code, prompts and weights that `model` refers to."""
    walk = _Walk(_package_of(model) if isinstance(model, FunctionType) else "")
    walk.add(model, inside_model=True)
    return walk.hash.hexdigest()


def is_library(path: str) -> bool:
    """Return whether `path` is in the standard library or an installed package."""
    return bool(INSTALLED.search(path))


def _module_of(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name)


def _package_of(value: Any) -> str:
    return _module_of(value).partition(".")[0]


class _Walk:
    def __init__(self, package: str) -> None:
        self.package = package  # which is the user's, even if it is installed
        self.hash = hashlib.sha256()
        self.digest = cache(compute_file_sha256)
        self.here = set(glob.glob("*"))
        self.seen: dict[int, tuple[int, Any]] = {}  # each is held, so that no other takes its id

    def add(self, value: Any, *, inside_model: bool) -> None:
        self.hash.update(type(value).__name__.encode())
        if isinstance(value, str | PurePath):
            self._add_text(str(value))
        elif value is None or isinstance(value, bytes | int | float | complex):
            self.hash.update(repr(value).encode())
        elif id(value) in self.seen:
            self.hash.update(b"%d" % self.seen[id(value)][0])
        else:
            self.seen[id(value)] = len(self.seen), value
            is_model = any(hasattr(type(value), name) for name in SIGNS_OF_A_MODEL)
            for part in self._parts(value, inside_model or is_model):
                self.add(
                    part, inside_model=is_model or (inside_model and not self._is_user_code(value))
                )
            self.hash.update(b")")

    def _add_text(self, text: str) -> None:
        self.hash.update(repr(text).encode())
        files = [text]
        may_be_directory = "/" in text or text in self.here
        if may_be_directory and os.path.isfile(f"{text}/config.json"):  # of a model
            files += sorted(glob.glob(f"{glob.escape(text)}/*"))
        for file in files:
            if file.endswith(WEIGHT_FILES) and os.path.isfile(file):
                self.hash.update(self.digest(file).encode())

    def _parts(self, value: Any, inside_model: bool) -> Iterable[Any]:
        if isinstance(value, Mapping):
            return [(key, part) for key, part in value.items() if key not in OF_THIS_PROCESS]
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, value.co_consts, *_files_beside(value)]
        if isinstance(value, MethodType | staticmethod | classmethod):
            return [value.__func__, getattr(value, "__self__", None)]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, FunctionType | ModuleType | type):
            return self._definition(value)
        if self._is_user_code(type(value)):
            return [type(value), _state(value)]
        if hasattr(type(value), "base_url"):  # an API's client
            return [str(value.base_url)]
        return [_state(value) if inside_model else _settings(value)]

    def _definition(self, value: Any) -> list[Any]:
        if not self._is_user_code(value):
            return [value.__name__]
        if isinstance(value, FunctionType):
            names = sorted(_names_in(value.__code__) & value.__globals__.keys())
            named = [value.__globals__[name] for name in names]
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, named, closure]
        if isinstance(value, type):
            return [vars(value), value.__bases__]
        return [part for name, part in vars(value).items() if not name.startswith("__")]

    def _is_user_code(self, value: Any) -> bool:
        """Whether it is the user's code, and not a library's."""
        if _package_of(value) in (self.package, "__main__"):
            return True
        module = sys.modules.get(_module_of(value))
        if module is None:  # compiled from a template, or loaded by its path
            return isinstance(value, FunctionType)
        file = vars(module).get("__file__")
        paths = [file] if file else vars(module).get("__path__", ())  # a folder with no __init__.py
        return not all(map(is_library, paths))


def _settings(value: Any) -> dict[str, Any]:
    """Return the plain values and functions of the library object `value`, except credentials."""
    plain = (str, int, float, dict, list, tuple, set, FunctionType)
    return {
        name: part
        for name, part in getattr(value, "__dict__", {}).items()
        if isinstance(part, plain) or hasattr(type(part), "model_fields")  # pydantic
        if name == "__wrapped__" or not NO_SETTING.search(name)
    }


def _state(value: Any) -> Any:
    """Return the state of `value`, as pickle would serialize it."""
    if hasattr(type(value), "detach"):  # a tensor, whose pickle names the memory that it is in
        return value.detach().cpu().float().numpy()
    if hasattr(type(value), "tobytes") and getattr(value, "dtype", None) != "O":
        return hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, re.Pattern):
        return value.pattern, int(value.flags)
    try:
        return value.__reduce_ex__(4)[1:3]
    except Exception:  # what cannot be pickled may refuse in any way
        return getattr(value, "__dict__", None)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


def _files_beside(code: CodeType) -> list[str]:
    """List the modules that `code` may import lazily, and the weight files that its module names.

    The weights may be in an object that does not expose them, as in fastText.
    """
    files = (Path(code.co_filename).parent / f"{name}.py" for name in code.co_names)
    words = re.split("[\"']", "".join(linecache.getlines(code.co_filename)))
    weights = [word for word in words if word.endswith(WEIGHT_FILES)]
    return [*(compute_file_sha256(file) for file in files if file.is_file()), *weights]
