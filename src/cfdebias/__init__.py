"""Detect and remove the shortcuts of a text classifier. `__all__` is the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cfdebias.core import __version__ as __version__
from cfdebias.core.errors import InputError, InputWarning, UndecidedError, WorseError

if TYPE_CHECKING:
    from cfdebias.api.audit import audit
    from cfdebias.api.compare import compare
    from cfdebias.api.debiaser import Debiaser
    from cfdebias.api.probe import probe
    from cfdebias.api.repair import repair

__all__ = [
    "Debiaser",
    "InputError",
    "InputWarning",
    "UndecidedError",
    "WorseError",
    "audit",
    "compare",
    "probe",
    "repair",
]


def __getattr__(name: str) -> Any:
    # The entry points are imported lazily, so that `cfdebias --help` does not import pandas.
    if name in __all__:
        return getattr(import_module(f"cfdebias.api.{name.lower()}"), name)
    raise AttributeError(f"module 'cfdebias' has no attribute {name!r}")
