"""Report identifiers that contain an everyday word, and class names that are defined twice.

Usage: check_names.py [PATH ...]
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each standard term, with the everyday words that it replaces.
REPLACED_WORDS = {
    "a noun that names the value": "found given some said told about",
    "index, position or location": "place places",
    "directory or temporary_path": "folder folders scratch",
    "expected or requested": "wanted",
    "chunk": "piece pieces",
    "max or min": "most fewest least",
    "fraction or rate": "share shares",
    "custom, reproduced or published": "own ours theirs",
    "options or context": "hints clues",
    "timeout": "patience",
    "config": "recipe recipes",
    "flag_mask": "fired",
    "previous or default": "earlier usual",
    "sample_weights": "chances",
    "throughput or gpu": "pace card cards",
    "reference": "stock",
    "examples or soft_targets": "lessons taught",
    "suggestion": "remedy remedies",
    "stamp": "receipt receipts",
    "duplicate": "twin twins echo echoes",
    "normalize or resolve": "spelling spellings settle",
    "confident, warning or deterministic": "sure doubt steady",
    "fixed": "mended mends",
    "bias_aligned": "honest",
    "collapsed": "ruined",
}
STANDARD_TERMS = {word: term for term, words in REPLACED_WORDS.items() for word in words.split()}
# Technical terms that contain one of those words.
STANDARD_PHRASES = re.compile(
    r"not_found|in_place|at_(most|least)|most_(common|confident)|model_card"
)
# Names that users see or have stored, which keep their spelling.
PUBLIC_NAMES = {"honest_rows", "mended", "run_folders", "steady"}
DEFAULT_PATHS = ("src", "tests", "benchmarks")


def iter_bindings(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """Yield the line number and identifier of every name that `tree` binds."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.arg(arg=name)
                | ast.alias(asname=str(name))
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(attr=name, ctx=ast.Store())
            ):
                yield node.lineno, name


def iter_violations(files: list[Path]) -> Iterator[str]:
    """Yield a message for each violation in `files`."""
    class_files: dict[str, Path] = {}
    for file in files:
        tree = ast.parse(file.read_bytes())
        for line, name in iter_bindings(tree):
            snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
            words = STANDARD_PHRASES.sub("", snake_case).split("_")
            for word in words if name not in PUBLIC_NAMES else ():
                if word in STANDARD_TERMS:
                    yield f"{file}:{line}: {name}: replace {word!r} with {STANDARD_TERMS[word]}"
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and "src" in file.parts:
                first_file = class_files.setdefault(node.name.lstrip("_"), file)
                if first_file != file:
                    yield f"{file}:{node.lineno}: {node.name} is also defined in {first_file}"


def main() -> None:
    """Check the paths on the command line, and exit with 1 if any name is reported."""
    paths = [Path(argument) for argument in sys.argv[1:] or DEFAULT_PATHS]
    files = [file for path in paths for file in ([path] if path.is_file() else path.rglob("*.py"))]
    checked_files = sorted(file for file in files if "stored" not in file.parts)
    sys.exit("\n".join(iter_violations(checked_files)) or None)


if __name__ == "__main__":
    main()
