"""Locations of the package and of the workflow's files, in a checkout or an installation."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]


def find_workflow_root() -> Path:
    """Return the Snakefile's directory: the copy bundled in a wheel, or else the checkout."""
    bundled_root = PACKAGE_DIRECTORY / "_workflow"
    return bundled_root if bundled_root.is_dir() else PACKAGE_DIRECTORY.parents[1]
