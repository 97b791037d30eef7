"""The step `collect`: all runs' scores in a few files, with their provenance."""

from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import Json

from cfdebias.auditing.cross_run import CROSS_RUN_COLUMNS
from cfdebias.core.storage import read_json, write_json, write_versioned_json
from cfdebias.core.tasks import load_task
from cfdebias.datasets.splits import read_split_metadata
from cfdebias.experiment.config import add_challenge_sets
from cfdebias.experiment.provenance import (
    Provenance,
    RecordedSettings,
    SplitRecord,
    get_commit_info,
    get_hardware_info,
    get_package_versions,
)
from cfdebias.experiment.records import ModelRecord, ScoredRun, StampFile, TrainingRecord
from cfdebias.experiment.report.manifest import (
    ARTIFACTS_FILE,
    AUDIT_FILE,
    EXAMPLES_FILE,
    FOLDS_FILE,
    LOGITS_INDEX,
)
from cfdebias.experiment.report.results import RESULTS_VERSION, read_scores, write_scores

RUN_ID_FIELDS = {"task", "model", "method", "seed"}
SCORES_FILE = "scores.csv"
CURVES_FILE = "curves.csv"
PROVENANCE_FILE = "provenance.json"
# The outputs whose checksums the stamp file records.
HASHED_FILES = (SCORES_FILE, CURVES_FILE, PROVENANCE_FILE, AUDIT_FILE, FOLDS_FILE, ARTIFACTS_FILE)


def collect(
    *,
    scores_paths: list[Path],
    audit_paths: list[Path],
    artifacts_paths: list[Path],
    training_records: list[Path],
    task_sources: list[str],
    dataset_paths: list[Path],
    model_names: list[str],
    model_records: list[Path],
    bias_model_names: list[str],
    bias_model_paths: list[Path],
    settings: Json[RecordedSettings],
    notes: list[str],
    directory: Path,
    output: Path,
) -> None:
    """Merge the outputs of all runs into the score files and `provenance.json`.

    Args:
        scores_paths: The outputs of the step `score`.
        audit_paths: The outputs of the step `audit`.
        artifacts_paths: The outputs of the step `artifacts`.
        training_records: The `training.json` of each training job.
        task_sources: The built-in name or task file of each task.
        dataset_paths: Every split of every task.
        model_names: The public name of each of `model_records`.
        model_records: The outputs of the step `fetch_model`.
        bias_model_names: `<task>/<feature set>` for each of `bias_model_paths`.
        bias_model_paths: The outputs of the step `bias_model`.
        settings: The experiment's settings, without local paths.
        notes: Remarks for the captions.
        directory: The experiment's directory, where the files are written.
        output: The stamp file to write.
    """
    runs = list(map(ScoredRun.read, scores_paths))

    def collect_rows(field_name: str) -> list[dict[str, Any]]:
        return [
            run.model_dump(include=RUN_ID_FIELDS) | row
            for run in runs
            for row in getattr(run, field_name)
        ]

    scores = pd.DataFrame(collect_rows("scores"))
    write_scores(
        directory / SCORES_FILE, scores.astype({"rows": "Int64"}) if "rows" in scores else scores
    )
    write_scores(directory / CURVES_FILE, pd.DataFrame(collect_rows("curves")))
    audits = list(map(read_scores, audit_paths)) or [
        pd.DataFrame(columns=["task", "model", "method", "seed", *CROSS_RUN_COLUMNS[1:]])
    ]
    write_scores(directory / AUDIT_FILE, pd.concat(audits))
    write_scores(directory / FOLDS_FILE, pd.DataFrame(collect_rows("folds")))
    write_versioned_json(
        directory / ARTIFACTS_FILE,
        "artifacts",
        RESULTS_VERSION,
        {"tasks": list(map(read_json, artifacts_paths))},
    )
    write_json(directory / EXAMPLES_FILE, collect_rows("examples"))
    write_json(
        directory / LOGITS_INDEX,
        [run.model_dump(include={*RUN_ID_FIELDS, "logits"}) for run in runs],
    )

    split_records: dict[str, dict[str, Any]] = {}
    for metadata in map(read_split_metadata, dataset_paths):
        split_records.setdefault(metadata["task"], {})[metadata["split"]] = SplitRecord(**metadata)
    tasks = [
        add_challenge_sets(task, settings.challenges.get(task.name)).replace_text_count(
            getattr(split_records[task.name]["train"], "texts", 2)
        )
        for task in map(load_task, task_sources)
    ]
    provenance = Provenance(
        **get_commit_info(),
        packages=get_package_versions(),
        hardware=get_hardware_info(),
        settings=settings,
        notes=notes,
        tasks=[{**task.to_dict(), "files": {}} for task in tasks],
        data=split_records,
        models=dict(zip(model_names, map(ModelRecord.read, model_records), strict=True)),
        imported_logits_sha256={
            f"{run.model}/seed{run.seed}/{split}": checksum
            for run in runs
            for split, checksum in run.logits_sha256.items()
        },
        bias_models=_collect_bias_model_metadata(
            runs, dict(zip(bias_model_names, bias_model_paths, strict=True))
        ),
        # Each path ends in <task>/<system>/seed<N>-<key>/training.json.
        runs={"/".join(path.parts[-4:-1]): TrainingRecord.read(path) for path in training_records},
        run_folders={
            f"{run.task}/{run.method}/seed{run.seed}": run.run_directory
            for run in runs
            if run.run_directory
        },
        query_titles=runs[0].query_titles,
    )
    write_versioned_json(
        directory / PROVENANCE_FILE,
        "provenance",
        RESULTS_VERSION,
        provenance.model_dump(mode="json"),
    )
    StampFile.write_stamp(output, map(directory.joinpath, HASHED_FILES))


def _collect_bias_model_metadata(
    runs: list[ScoredRun], paths_by_name: dict[str, Path]
) -> dict[str, Any]:
    """Return the metadata and scores of each bias model of `runs`, by task and feature set."""
    bias_models: dict[str, Any] = {}
    for run in runs:
        for feature_set, scores in run.bias_scores.items():
            if feature_set not in bias_models.setdefault(run.task, {}):
                # A weak learner and a user's bias file have no model file.
                path = paths_by_name.get(f"{run.task}/{feature_set}")
                metadata = read_json(path)["about"] if path else {}
                bias_models[run.task][feature_set] = {**metadata, "scores": scores}
    return bias_models
