"""User modules in which a loss reaches a helper in many ways, and their training keys.

`tests/stored/user-code-keys-0.3.0.json` holds the hash of each case under its name, so neither
the names nor the sources may change.
"""

import importlib
import re
import sys
from pathlib import Path
from textwrap import dedent

from cfdebias.experiment.config import load_settings
from cfdebias.experiment.legacy_keys import LegacyAwareKeys
from cfdebias.experiment.runs import build_runs

WEIGHT_SOURCE = "def weight(): return 111"
TABLE_SOURCE = """
TABLE = {}
def register(function):
    TABLE[function.__name__] = function
    return function
"""
STATE_SOURCE = """
SCALE = 1
def configure(scale):
    global SCALE
    SCALE = scale
def weight(): return SCALE
"""
REGISTRY_SOURCE = """
class Registry:
    def __init__(self): self.items = {}
    def note(self, function): self.items[function.__name__] = function
registry = Registry()
"""


def build_case(preamble, value, **other_modules):
    """Return sources by module name: `other_modules`, and `u_loss`, whose loss returns `value`.

    Replacing 111 in the sources changes that value.
    """
    return {"u_loss": f"{dedent(preamble)}\ndef loss(batch): return {value}", **other_modules}


INDIRECT_CASES = {
    "a registry's decorator": build_case(
        f"{TABLE_SOURCE}\n@register\n{WEIGHT_SOURCE}", "TABLE['weight']()"
    ),
    "a registry that a third module fills": build_case(
        "import u_more\nfrom u_help import TABLE",
        "TABLE['weight']()",
        u_help=TABLE_SOURCE,
        u_more=f"from u_help import register\n@register\n{WEIGHT_SOURCE}",
    ),
    "a registry object": build_case(
        f"from u_help import registry\n@registry.note\n{WEIGHT_SOURCE}",
        "registry.items['weight']()",
        u_help=REGISTRY_SOURCE,
    ),
    "a registry's method under another name": build_case(
        f"{REGISTRY_SOURCE}\nnote = registry.note\n@note\n{WEIGHT_SOURCE}",
        "registry.items['weight']()",
    ),
    "a registry in a class": build_case(
        f"""
class Known:
    items = []
    @classmethod
    def note(cls, function): cls.items.append(function)
note = Known.note
@note
{WEIGHT_SOURCE}""",
        "Known.items[0]()",
    ),
    "singledispatch": build_case(
        "import u_more\nfrom u_help import weight",
        "weight(1)",
        u_help="import functools\n@functools.singledispatch\ndef weight(x): return 0",
        u_more="from u_help import weight\n@weight.register(int)\ndef _(x): return 111",
    ),
    "getattr": build_case("import u_help", "getattr(u_help, 'weight')()", u_help=WEIGHT_SOURCE),
    "__dict__": build_case("import u_help", "u_help.__dict__['weight']()", u_help=WEIGHT_SOURCE),
    "a module's __getattr__": build_case(
        "import u_help", "u_help.weight", u_help="def __getattr__(name): return 111"
    ),
    "a module as an argument": build_case(
        "import u_help\ndef use(module): return module.weight()",
        "use(u_help)",
        u_help=WEIGHT_SOURCE,
    ),
    "an aliased module": build_case(
        "import u_help\nh = u_help", "h.weight()", u_help=WEIGHT_SOURCE
    ),
    "a module of a module": build_case(
        "import u_more", "u_more.u_help.weight()", u_more="import u_help", u_help=WEIGHT_SOURCE
    ),
    "globals": build_case(WEIGHT_SOURCE, "globals()['weight']()"),
    "globals, written to": build_case("SCALE = 1\nglobals()['SCALE'] = 111", "SCALE"),
    "eval": build_case(WEIGHT_SOURCE, "eval('weight()')"),
    "sys.modules": build_case(f"import sys\n{WEIGHT_SOURCE}", "sys.modules[__name__].weight()"),
    "importlib": build_case(
        "import importlib", "importlib.import_module('u_help').weight()", u_help=WEIGHT_SOURCE
    ),
    "importlib, by a computed name": build_case(
        "from importlib import import_module as load",
        "load('u_pack.' + 'in' + 'ner').weight()",
        **{"u_pack/inner": WEIGHT_SOURCE},
    ),
    "__import__": build_case("", "__import__('u_' + 'help').weight()", u_help=WEIGHT_SOURCE),
    "an import under if": build_case(
        "if True:\n    import u_help", "u_help.weight()", u_help=WEIGHT_SOURCE
    ),
    "a name imported under if": build_case(
        "if True:\n    from u_help import weight", "weight()", u_help=WEIGHT_SOURCE
    ),
    "a helper's import under try": build_case(
        "from u_more import weight",
        "weight()",
        u_more="try:\n    from u_help import weight\nexcept ImportError:\n    pass",
        u_help=WEIGHT_SOURCE,
    ),
    "__subclasses__": build_case(
        "class Base: pass\nclass One(Base): weight = 111", "Base.__subclasses__()[0].weight"
    ),
    "__init_subclass__": build_case(
        "ALL = []\nclass Base:\n    def __init_subclass__(cls): ALL.append(cls)\n"
        "class One(Base): weight = 111",
        "ALL[0].weight",
    ),
    "a metaclass": build_case(
        "ALL = []\nclass Meta(type):\n    def __init__(cls, *_): ALL.append(cls)\n"
        "class One(metaclass=Meta): weight = 111",
        "ALL[0].weight",
    ),
    "configure": build_case(
        "from u_help import configure, weight\nconfigure(111)", "weight()", u_help=STATE_SOURCE
    ),
    "configure, in a third module": build_case(
        "import u_more\nfrom u_help import weight",
        "weight()",
        u_help=STATE_SOURCE,
        u_more="import u_help\ndone = u_help.configure(111)",
    ),
    "configure, through another function": build_case(
        f"{STATE_SOURCE}\ndef start(): configure(111)\nstart()", "weight()"
    ),
    "a constant that is set from outside": build_case(
        "import u_help\nfrom u_help import weight\nu_help.SCALE = 111",
        "weight()",
        u_help=STATE_SOURCE,
    ),
    "setattr": build_case(
        "import u_help\nfrom u_help import weight\nsetattr(u_help, 'SCALE', 111)",
        "weight()",
        u_help=STATE_SOURCE,
    ),
    "a package's __init__": build_case(
        "from u_pack.inner import weight",
        "weight()",
        **{
            "u_pack/inner": STATE_SOURCE,
            "u_pack/__init__": "from . import inner\ninner.configure(111)",
        },
    ),
}
# Each case has its training key under version 0.2.0.
DIRECT_CASES = {
    "one file": ("a24d24b3de", build_case(WEIGHT_SOURCE, "weight()")),
    "a module's function": (
        "3513bf8cf7",
        build_case("import u_help as h", "h.weight()", u_help=WEIGHT_SOURCE),
    ),
    "an import under try": (
        "b6b61f4453",
        build_case(
            "try:\n    import u_help\nexcept ImportError:\n    pass",
            "u_help.weight()",
            u_help=WEIGHT_SOURCE,
        ),
    ),
    "a star": ("984d6a0115", build_case("from u_help import *", "weight()", u_help=WEIGHT_SOURCE)),
    "a package": (
        "f794940386",
        build_case(
            "import u_pack",
            "u_pack.weight() + u_pack.other.ZERO",
            **{"u_pack/__init__": "from .weight import weight\nfrom . import other"},
            **{"u_pack/weight": WEIGHT_SOURCE, "u_pack/other": "ZERO = 0"},
        ),
    ),
    "a library under if, and getattr of a value": (
        "433d7e967e",
        build_case(
            f"if True:\n    import math\n{WEIGHT_SOURCE}", "getattr(math, 'floor')(weight())"
        ),
    ),
    "a registry that it only joins": (
        "9d9c3060ef",
        build_case(
            f"{TABLE_SOURCE}\n@register\ndef other(): pass\n@register\n{WEIGHT_SOURCE}", "weight()"
        ),
    ),
    "others who read its table": (
        "64e5c037ab",
        build_case(
            "W = {'a': 111}\nNAMES = list(W.keys())\ndef twice(): return 2 * W['a']\n"
            "BIG = twice()\ndef unused(): return globals()\nprint(twice())",
            "W['a']",
        ),
    ),
    "a sibling class": (
        "a3dfcb0e55",
        build_case(
            "class Base: w = 111\nclass One(Base): pass\nclass Two(Base): pass\ntwo = Two()",
            "One.w",
        ),
    ),
    "configure on the module": (
        "7750d4ec22",
        build_case("import u_help\nu_help.configure(111)", "u_help.weight()", u_help=STATE_SOURCE),
    ),
}


CASES = {**INDIRECT_CASES, **{name: modules for name, (_, modules) in DIRECT_CASES.items()}}
LOSS_SETTINGS = {"losses": {"mine": "u_loss:loss"}, "methods": "mine"}


def prepare_directory(directory, monkeypatch):
    """Make `directory` the working directory and importable, and write a task file there."""
    monkeypatch.chdir(directory)
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (directory / "own.yaml").write_text("classes: [a, b]\nfeatures: ['u_loss:loss']")


def compute_training_key(modules, old="", new="", overrides=LOSS_SETTINGS):
    """Write `modules` with `old` replaced by `new`, and return the first run's training key."""
    for name, source in modules.items():
        path = Path(f"{name}.py")
        edited_source = source.replace(old, new) + "\n"
        path.parent.mkdir(exist_ok=True)
        if not path.exists() or path.read_text() != edited_source:
            path.write_text(edited_source)
    importlib.invalidate_caches()
    settings = load_settings({"experiment": "paper", "tasks": "qqp", "seeds": 1, **overrides})
    return LegacyAwareKeys(settings).get_training_key(build_runs(settings)[0].training_spec)


def add_docstrings(modules):
    """Return `modules` with docstrings and a comment added to each source."""

    def add_to_source(source):
        source = re.sub(r"(?m)^(def .*?\):) (return .*)", r'\1\n    "What."\n    \2', source)
        return f'"""About."""\n# Why.\n{source}'

    return {name: add_to_source(source) for name, source in modules.items()}
