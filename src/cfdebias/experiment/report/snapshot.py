"""Snapshots: copies of an experiment's scores, report and optionally logits, with no data text."""

import re
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

from cfdebias.core.errors import InputError
from cfdebias.core.storage import read_json, write_atomically
from cfdebias.experiment.report.manifest import (
    ARTIFACTS_FILE,
    AUDIT_FILE,
    FOLDS_FILE,
    LOGITS_INDEX,
    SCORE_FILES,
)
from cfdebias.experiment.report.pages import write_report
from cfdebias.experiment.report.results import ExperimentResults
from cfdebias.models.methods import EXISTING

RERUN_SUGGESTION = "Run the workflow again, which retrains no finished run"


def take_snapshot(
    experiment_directory: Path, output_directory: Path, *, include_logits: bool = False
) -> None:
    """Copy an experiment's score files, and regenerate the report from the copies.

    The regenerated report quotes no examples from the data.

    Args:
        experiment_directory: A finished experiment.
        output_directory: Directory of the snapshot. A previous snapshot there is overwritten.
        include_logits: Also copy each run's logits, in the layout of the `logits_dir` setting.

    Raises:
        InputError: If a file to copy is missing, or `output_directory` holds an experiment or an
            unrelated `README.md`.
    """
    ExperimentResults.load(experiment_directory)
    is_same_directory = output_directory.resolve() == experiment_directory.resolve()
    if is_same_directory or (output_directory / "work").exists():
        raise InputError(f"{output_directory} holds an experiment. Pass another directory to -o.")
    if (output_directory / "README.md").exists() and not (
        output_directory / SCORE_FILES[0]
    ).exists():
        raise InputError(
            f"{output_directory} has a README.md that is not from a snapshot. Pass another "
            "directory to -o."
        )
    source_paths = _collect_logits_files(experiment_directory) if include_logits else {}
    for name in (*SCORE_FILES, AUDIT_FILE, FOLDS_FILE, ARTIFACTS_FILE):
        if (experiment_directory / name).exists():
            source_paths[name] = experiment_directory / name
        else:
            (output_directory / name).unlink(missing_ok=True)
    for name, source_path in source_paths.items():
        with write_atomically(output_directory / name) as temporary_path:
            shutil.copyfile(source_path, temporary_path)
    write_report(output_directory)


def _collect_logits_files(experiment_directory: Path) -> dict[str, Path]:
    """Map snapshot paths to the logits that `experiment_directory` computed, not imported ones."""
    try:
        runs = [run for run in read_json(experiment_directory / LOGITS_INDEX) if run["logits"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{experiment_directory} has no valid index of its logits, {LOGITS_INDEX}. "
            f"{RERUN_SUGGESTION}, or omit --logits."
        ) from error
    if not runs:
        raise InputError(
            f"{experiment_directory} has only imported logits, which are not copied. Omit --logits."
        )
    source_paths = {
        f"logits/{directory_name}/seed{run['seed']}/{split}.csv.gz": experiment_directory / file
        for run, directory_name in zip(runs, _build_directory_names(runs), strict=True)
        for split, file in run["logits"].items()
    }
    for path in source_paths.values():
        if not path.is_file():
            raise InputError(f"{path} is missing. {RERUN_SUGGESTION}.")
    return source_paths


def _build_directory_names(runs: list[dict[str, Any]]) -> list[str]:
    """Name each of `runs` after its system, adding the Hub owner and task only to disambiguate."""
    system_names = [run["model" if run["method"] == EXISTING else "method"] for run in runs]
    base_name_counts = Counter(name.split("/")[-1] for name in set(system_names))
    has_several_tasks = len({run["task"] for run in runs}) > 1
    directory_names = []
    for name, run in zip(system_names, runs, strict=True):
        base_name = name.split("/")[-1]
        unique_name = name if base_name_counts[base_name] > 1 else base_name
        task_suffix = f"-{run['task']}" if has_several_tasks else ""
        directory_names.append(re.sub(r"[^\w.-]", "-", unique_name) + task_suffix)
    return directory_names
