"""The schema of `provenance.json`, and the commit, package and hardware details in it.

The file records what produced an experiment's scores, and contains no local path.
"""

import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from cfdebias.core import __version__
from cfdebias.core.storage import read_json
from cfdebias.experiment.config_entries import (
    LossConfig,
    PluginConfig,
    SystemConfig,
    to_task_mapping,
)
from cfdebias.experiment.records import JsonRecord
from cfdebias.experiment.resources import PACKAGE_DIRECTORY

RECORDED_PACKAGES = (
    "torch",
    "transformers",
    "tokenizers",
    "datasets",
    "scikit-learn",
    "numpy",
    "scipy",
    "pandas",
    "deepsig",
    "matplotlib",
    "snakemake",
    "spacy",
)


class SplitRecord(JsonRecord):
    """The origin and size of one split.

    Attributes:
        source: A URL, a Hub dataset, a local file's name, or `generated`.
        rows: Number of rows in the split.
        pool_rows: Number of labeled rows in the source, before any sampling.
        unlabelled: Number of source rows that were dropped because they have no label.
        complete: Whether the source has as many rows as a published copy.
        substitute: Whether the source replaces a file of the paper's that was unavailable.
    """

    source: str
    rows: int
    pool_rows: int
    unlabelled: int
    complete: bool
    substitute: bool = False


class RecordedSettings(JsonRecord):
    """The settings that the report reads. Fields with a default were added after 0.1.0."""

    experiment: str
    data_note: str | None
    train_rows: Annotated[dict[str, int | None], BeforeValidator(to_task_mapping)]
    encoder: str
    learning_rate: dict[str, float]
    epochs: int
    batch_size: Annotated[dict[str, int], BeforeValidator(to_task_mapping)]
    weight_decay: float
    warmup: float
    features: dict[str, str]
    entities: str
    sharpness: str
    budget: float
    systems: dict[str, SystemConfig] = Field(default_factory=dict)
    losses: dict[str, LossConfig] = Field(default_factory=dict)
    shortcuts: dict[str, list[str] | None] = Field(default_factory=dict)
    queries: dict[str, PluginConfig] = Field(default_factory=dict)
    challenges: dict[str, list[str]] = Field(default_factory=dict)
    test_rows: int | None = None


class Provenance(JsonRecord):
    """The content of `provenance.json`.

    Attributes:
        commit: The Git commit of this package, or None if it is unknown.
        packages: The version of each relevant package, by name.
        notes: Remarks for the captions, such as that a model could not be downloaded.
        tasks: Each task's definition.
        data: The record of each split, by task name and split.
        models: The revision of each downloaded model, by name.
        imported_logits_sha256: The checksum of each imported file, by `<model>/seed<N>/<split>`.
        bias_models: Each bias model's metadata and scores, by task name and feature set.
        runs: Each training job's history, by its directory under `runs/`.
        run_folders: Each run's directory under `runs/`, by `<task>/<system>/seed<N>`.
        query_titles: The title of each custom query, by name.
    """

    commit: str | None
    uncommitted_changes: bool | None
    packages: dict[str, str]
    hardware: dict[str, Any]
    settings: RecordedSettings
    notes: list[str]
    tasks: list[dict[str, Any]]
    data: dict[str, dict[str, SplitRecord]]
    models: dict[str, Any]
    imported_logits_sha256: dict[str, str]
    bias_models: dict[str, dict[str, Any]]
    runs: dict[str, Any]
    run_folders: dict[str, str] = Field(default_factory=dict)
    query_titles: dict[str, str] = Field(default_factory=dict)


def _run_git(*arguments: str) -> str | None:
    try:
        command = ["git", "-C", str(PACKAGE_DIRECTORY), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def get_commit_info() -> dict[str, Any]:
    """Identify this package's commit, from its checkout or the Git URL it was installed from.

    Returns:
        The fields `commit` and `uncommitted_changes` of `Provenance`. Both are None if unknown.
    """
    if _run_git("ls-files", "__init__.py"):
        changes = _run_git("status", "--porcelain", "--", ".")
        return {"commit": _run_git("rev-parse", "HEAD"), "uncommitted_changes": bool(changes)}
    with suppress(metadata.PackageNotFoundError, KeyError, StopIteration):
        files = metadata.files("cfdebias") or []
        url_file = next(file for file in files if file.name == "direct_url.json")
        origin = read_json(str(url_file.locate()))
        return {"commit": origin["vcs_info"]["commit_id"], "uncommitted_changes": False}
    return {"commit": None, "uncommitted_changes": None}


def get_package_versions() -> dict[str, str]:
    """Return the versions of cfdebias, Python and the installed `RECORDED_PACKAGES`."""
    versions = {"cfdebias": __version__, "python": platform.python_version()}
    for name in RECORDED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def get_hardware_info() -> dict[str, Any]:
    """Describe the host that collects the scores. Each training job records its own device."""
    processor = platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.split(": ")[1] for line in lines if line.startswith("model name"))
    return {"system": platform.system(), "processor": processor, "cores": os.cpu_count()}
