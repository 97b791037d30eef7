"""The step `score`: one run's scores under every inference method."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Json

from cfdebias.core.arrays import softmax
from cfdebias.core.plugins import instantiate_class
from cfdebias.core.storage import compute_file_sha256
from cfdebias.core.tasks import Task, load_task
from cfdebias.datasets.splits import read_prepared_split, read_split_metadata
from cfdebias.debias.queries.registry import CustomQuery
from cfdebias.experiment.config_entries import PluginConfig
from cfdebias.experiment.records import ScoredRun, read_groups, resolve_logits_path
from cfdebias.experiment.scoring import SplitPredictions, score_run
from cfdebias.io import (
    LoadSpec,
    ReadOptions,
    read_aligned_logits,
    read_all_class_logits,
    read_scored_dataset,
    warn_if_single_class,
)
from cfdebias.models.methods import EXISTING, IMPORTED


def score(
    *,
    task_source: str,
    system_name: str,
    model_name: str,
    seed: int,
    splits: list[str],
    dataset_paths: list[Path],
    logits_paths: list[Path],
    feature_set: str,
    bias_paths: list[Path],
    extended_bias_paths: list[Path],
    sharpness: str,
    budget: float,
    output: Path,
    groups_path: Path | None = None,
    labels: tuple[str, ...] = (),
    shortcuts: tuple[str, ...] = (),
    tolerance: float | None = None,
    queries: Json[dict[str, PluginConfig]] | None = None,
) -> None:
    """Score one run with every inference method.

    Any logits path may be a `training.json`, which lists the run's logits files.

    Args:
        task_source: A built-in task's name or a task file.
        system_name: The run's system, `existing` or `imported`.
        model_name: The model's public name.
        seed: The run's seed.
        splits: The splits to score, including the validation split.
        dataset_paths: The dataset of each of `splits`.
        logits_paths: The model's logits on each of `splits`.
        feature_set: The feature set of the run's bias model.
        bias_paths: That bias model's logits on each of `splits`.
        extended_bias_paths: The logits of the bias model `extended` on each of `splits`.
        sharpness: The rule for `c` that the tables show.
        budget: The in-distribution points that the rule `budget` may lose.
        output: The `ScoredRun` JSON file to write.
        groups_path: The output of the step `groups`, or None if the task has no groups.
        labels: The model's class order, if its outputs are unnamed.
        shortcuts: The flags of the guarded query. Empty means the task's defaults.
        tolerance: The points that the guarded query may lose on bias-aligned examples.
        queries: The custom queries, by name.
    """
    custom_queries = {
        name: instantiate_class(config.function, config.params)
        for name, config in (queries or {}).items()
    }
    metadata = read_split_metadata(dataset_paths[0])
    task = load_task(task_source).replace_text_count(metadata.get("texts", 2))
    predictions = {
        split: load_split(
            task,
            dataset_path,
            logits_path,
            labels,
            bias_paths={feature_set: bias_path, "extended": extended_bias_path},
            groups_path=groups_path,
        )
        for split, dataset_path, logits_path, bias_path, extended_bias_path in zip(
            splits, dataset_paths, logits_paths, bias_paths, extended_bias_paths, strict=True
        )
    }
    paths_by_split = dict(zip(splits, logits_paths, strict=True))
    is_external = system_name in (IMPORTED, EXISTING)
    if is_external:
        scored_dataset = read_scored_dataset(
            predictions[task.validation].dataset,
            paths_by_split[task.validation],
            LoadSpec(task, ReadOptions(labels=labels or None), "needed"),
        )
        warn_if_single_class(replace(scored_dataset, source=model_name))
    results = score_run(
        task,
        predictions,
        features=feature_set,
        sharpness=sharpness,
        budget=budget,
        shortcuts=shortcuts or None,
        tolerance=tolerance,
        queries=custom_queries,
        quiet=metadata["source"] == "generated",
    )
    checksums = {}
    relative_paths = {}
    run_directory = None
    for split, path in paths_by_split.items():
        if system_name == IMPORTED:
            checksums[split] = compute_file_sha256(path)
            continue
        # runs/<task>/<system>/<seed or model>/logits/<file>
        parts = resolve_logits_path(path, split).parts[-6:]
        relative_paths[split] = "/".join(parts)
        run_directory = "/".join(parts[1:4])
    ScoredRun(
        task=task.name,
        model=model_name,
        method=system_name,
        seed=seed,
        query_titles={
            name: CustomQuery(name, query).title for name, query in custom_queries.items()
        },
        folder=None if is_external else run_directory,
        logits=relative_paths,
        logits_sha256=checksums,
        **results,
    ).write(output)


def load_split(
    task: Task,
    dataset_path: Path,
    logits_path: Path,
    labels: Any,
    bias_paths: dict[str, Path],
    groups_path: Path | None = None,
) -> SplitPredictions:
    """Load one split with a model's and its bias models' predictions.

    Args:
        task: The split's task.
        dataset_path: The split's rows.
        logits_path: The model's logits file or `training.json`.
        labels: The model's class order. Empty or None if its outputs are named.
        bias_paths: Each bias model's logits file or `training.json`, by feature set.
        groups_path: The output of the step `groups`, or None to load no groups.

    Returns:
        The rows, with all logits converted to probabilities.
    """
    dataset = read_prepared_split(dataset_path)
    split = read_split_metadata(dataset_path)["split"]
    logits, effective_task = read_aligned_logits(
        resolve_logits_path(logits_path, split), dataset, task, labels or None
    )
    return SplitPredictions(
        effective_task=effective_task,
        dataset=dataset,
        main_probs=softmax(logits.values),
        bias_probs={
            feature_set: softmax(
                read_all_class_logits(resolve_logits_path(path, split), dataset, task)
            )
            for feature_set, path in bias_paths.items()
        },
        group_attributes=read_groups(groups_path, split),
    )
