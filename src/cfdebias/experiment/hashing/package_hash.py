"""Hashes of this package's source files, for the steps that rerun when their code is edited."""

import re
from collections.abc import Iterator
from pathlib import Path

from cfdebias.core.storage import compute_file_sha256, compute_fingerprint
from cfdebias.experiment.resources import PACKAGE_DIRECTORY

# The package imports its modules only in this form. Parsing every module instead of matching this
# pattern would slow down every start of the workflow.
IMPORT_PATTERN = re.compile(r"^ *from cfdebias\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


def hash_package_files(*patterns: str) -> str:
    """Hash the files that match `patterns`, and the package modules that they import."""
    return compute_fingerprint(list(map(compute_file_sha256, find_package_files(*patterns))))


def find_package_files(*patterns: str) -> list[Path]:
    """Find the package files on which a step depends.

    Args:
        *patterns: Glob patterns, relative to the package directory.

    Returns:
        The matching files and the package modules that they import transitively, sorted.

    Raises:
        FileNotFoundError: If a pattern matches no file.
    """
    pending_files: list[Path] = []
    for pattern in patterns:
        matches = list(filter(_is_source_file, PACKAGE_DIRECTORY.glob(pattern)))
        if not matches:
            raise FileNotFoundError(
                f"No file in {PACKAGE_DIRECTORY} matches {pattern}. Update the pattern if the "
                "files have moved."
            )
        pending_files += matches
    visited_files = set()
    while pending_files:
        if (file := pending_files.pop()) not in visited_files:
            visited_files.add(file)
            if file.suffix == ".py":
                pending_files += _iter_imported_files(file)
    return sorted(visited_files)


def _is_source_file(path: Path) -> bool:
    return path.is_file() and path.parent.name != "__pycache__" and not path.name.startswith(".")


def _iter_imported_files(file: Path) -> Iterator[Path]:
    for module_name, names in IMPORT_PATTERN.findall(file.read_text(encoding="utf-8")):
        module_path = PACKAGE_DIRECTORY.joinpath(*module_name.split("."))
        # Each imported name may be a submodule.
        for stem in (module_path, *(module_path / name for name in re.findall(r"\w+", names))):
            yield from filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py"))
