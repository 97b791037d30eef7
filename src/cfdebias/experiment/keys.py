"""Content keys: the hash in each output's name, which covers everything that determines the file.

Snakemake compares modification times, which a copy changes and an edit to an imported module does
not. With keys, a change renames exactly the outputs that depend on it, so those are recomputed.

Finished runs are located by their keys, so the structure and the strings that are hashed here must
never change. `tests/experiment/test_keys.py` pins the keys of version 0.1.0.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from cfdebias.bias_model.config import get_bias_model_config
from cfdebias.core.errors import InputError
from cfdebias.core.plugins import is_import_path
from cfdebias.core.storage import compute_fingerprint
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.datasets.demo import WEIGHTED_TEMPLATES
from cfdebias.datasets.sources import DATASET_SOURCES
from cfdebias.experiment.config import WorkflowSettings
from cfdebias.experiment.config_entries import get_task_setting
from cfdebias.experiment.hashing.checksums import SourceChecksums
from cfdebias.experiment.hashing.package_hash import hash_package_files
from cfdebias.experiment.inputs import find_data_file, get_public_name
from cfdebias.experiment.runs import (
    ExperimentRun,
    TrainingJobSpec,
    build_weak_learner_spec,
    get_grouped_splits,
)
from cfdebias.models.hub import read_adapter_base_model
from cfdebias.models.methods import LOSSES_MODULE, WEAK_LEARNER

# Set a step's revision above 1 when a change to its code changes its results. Its outputs and all
# that depend on them then get new keys. The keys of losses, scoring and the report hash their
# source code instead.
REVISIONS: dict[str, int] = {}
# The files that match are hashed with every module that they import. Whole directories are matched
# to include their data files.
TEXT_CODE_PATTERNS = ("cues/**/*", "edits/**/*", "text/**/*")
SCORING_CODE_PATTERNS = (
    "core/**/*",
    "io/**/*",
    "debias/**/*",
    *TEXT_CODE_PATTERNS,
    "experiment/steps/score.py",
)
# Version 0.1.0 keyed a built-in loss by its name. That name is still used as long as the loss's
# source hash is the one listed here.
RELEASED_LOSSES = {
    "6e87c669c6": "cross_entropy",
    "8c98a7b21e": "inverse_probability_weighting",
    "98fc4e369b": "product_of_experts",
    "c776c56047": "confidence_regularisation",
    "becd6768e4": "clark_reweighting",
    "f4006b15f2": "debiased_focal_loss",
    "c51ee36729": "learned_mixin",
    "b7abd7ac81": "_select_gold",
    "22f9770460": "_compute_bias_error",
    "922486a167": "Prediction",  # since 0.1.0, only fields with defaults were added
}
# Later built-in losses are keyed by a hash. This maps the current hash to the one first released.
RELEASED_LOSS_HASHES = {"01fc7b6489": "a51bed9102"}  # GroupDRO


def _compute_step_key(step_name: str, settings: dict[str, Any], **input_keys: str) -> str:
    return compute_fingerprint(step_name, REVISIONS.get(step_name, 1), settings, input_keys)


class WorkflowKeys:
    """Computes the key of each kind of output. Each source is hashed once, on first use.

    Args:
        settings: The experiment's settings.
        source_checksums: The checksums of the user's files and code, to share them with another
            instance. None creates a store in `<results_dir>/_shared/checksums`.
    """

    def __init__(
        self, settings: WorkflowSettings, source_checksums: SourceChecksums | None = None
    ) -> None:
        self.settings = settings
        self.tasks = settings.tasks_by_name
        self.source_checksums = source_checksums or SourceChecksums(
            Path(settings.results_dir, "_shared", "checksums")
        )
        self.get_checksum = self.source_checksums.get_checksum
        self.parse_callable = self.source_checksums.parse_callable
        self.find_local_file = cache(settings.find_local_file)
        for method_name in (
            "get_dataset_key",
            "get_artifacts_key",
            "get_features_key",
            "get_model_key",
            "get_training_key",
            "get_trained_logits_key",
        ):
            setattr(self, method_name, cache(getattr(self, method_name)))
        # Hashing a task file adds it to the checksums that every job verifies.
        for task_name in self.tasks.keys() - BUILT_IN_TASKS:
            self.get_checksum(settings.get_task_source(task_name))

    @cached_property
    def _scoring_code_key(self) -> str:
        return hash_package_files(*SCORING_CODE_PATTERNS)

    @cached_property
    def _edits_code_key(self) -> str:
        """The hash of the built-in edits and word lists, which decide inputs under `ignore`."""
        return hash_package_files(*TEXT_CODE_PATTERNS)

    def get_custom_code_key(self, import_path: str) -> str:
        """Return the key of the user's code at `import_path` and the built-in losses it uses."""
        return compute_fingerprint(
            self.get_checksum(import_path),
            self.get_modified_loss_keys(self.parse_callable(import_path).imported_names),
        )

    def get_modified_loss_keys(self, imported_names: set[str]) -> list[str]:
        """Hash the built-in losses that a user's code imports.

        Args:
            imported_names: The qualified names that the code uses, from any module.

        Returns:
            The source hash of each built-in loss among them, except those in `RELEASED_LOSSES`.
        """
        hashes = []
        for qualified_name in sorted(imported_names):
            module_name, _, name = qualified_name.rpartition(".")
            if module_name == LOSSES_MODULE:
                # After `import *`, any name is attributed to the module, even an undefined one.
                with suppress(InputError):
                    hashes.append(self.get_checksum(f"{LOSSES_MODULE}:{name}"))
        return [RELEASED_LOSS_HASHES.get(key, key) for key in hashes if key not in RELEASED_LOSSES]

    # Data

    def get_generated_row_count(self, task_name: str, split: str = "train") -> int | None:
        """Return the setting `generated_rows` if `split` of `task_name` can be generated.

        Only the splits of the paper's tasks can. For any other split, the result is None.
        """
        if task_name in WEIGHTED_TEMPLATES and split in (
            "train",
            *BUILT_IN_TASKS[task_name].scored_splits,
        ):
            return self.settings.generated_rows
        return None

    def get_pool_split(self, task_name: str) -> str:
        """Return the source from which the training split of `task_name` is sampled.

        It is `train`, or `pairs` for a dataset that is published as a single pool, such as QQP.
        """
        if self.find_local_file(task_name, "train") or self.get_generated_row_count(task_name):
            return "train"
        if (task_name, "pairs") in DATASET_SOURCES or self.find_local_file(task_name, "pairs"):
            return "pairs"
        return "train"

    def get_held_out_splits(self, task_name: str) -> list[str]:
        """Return the splits of `task_name` that have no source and are held out of the pool."""
        task = self.tasks[task_name]
        return [
            split
            for split in (task.validation, task.test)
            if not self.find_local_file(task_name, split)
            and not self.get_generated_row_count(task_name)
            and (task_name, split) not in DATASET_SOURCES
        ]

    def get_source_split(self, task_name: str, split: str) -> str:
        """Return the source of the rows of `split` of `task_name`: `split` itself, or the pool."""
        if split in ("train", *self.get_held_out_splits(task_name)):
            return self.get_pool_split(task_name)
        return split

    def get_split_parameters(self, task_name: str, split: str) -> tuple[list[str], int | None]:
        """Return the parameters of the `split` step.

        Args:
            task_name: Task name.
            split: Split name.

        Returns:
            The splits that are held out of the source of `split`, and the maximum number of rows
            in `split`, or None for no limit.
        """
        row_limits = {
            "train": get_task_setting(task_name, self.settings.train_rows),
            self.tasks[task_name].test: self.settings.test_rows,
        }
        is_from_pool = self.get_source_split(task_name, split) == self.get_pool_split(task_name)
        return self.get_held_out_splits(task_name) if is_from_pool else [], row_limits.get(split)

    def is_derived_split(self, task_name: str, split: str) -> bool:
        """Return whether `split` of `task_name` is a sample of its source rather than all of it."""
        return any(self.get_split_parameters(task_name, split))

    def get_source_key(self, task_name: str, split: str) -> str:
        """Return the key of the `fetch` output for `split` of `task_name`."""
        task = self.tasks[task_name]
        read_settings: list[object] = [
            task_name,
            task.label_names,
            dict(task.aliases),
            task.columns,
        ]
        if task.texts == 1:
            read_settings.append(1)
        settings: dict[str, Any] = {"reading": read_settings, "name": split}
        file = self.find_local_file(task_name, split)
        if file and file.is_file():
            settings["sha256"] = self.get_checksum(file)
            if gold_labels := self.settings.gold_labels.get(f"{task_name}/{split}"):
                settings["gold_labels"] = gold_labels
        elif row_count := self.get_generated_row_count(task_name, split):
            settings["generated_rows"] = row_count
        return _compute_step_key("fetch", settings)

    def get_dataset_key(self, task_name: str, split: str) -> str:
        """Return the key of the rows of `split` of `task_name`, after any sampling."""
        source_key = self.get_source_key(task_name, self.get_source_split(task_name, split))
        if not self.is_derived_split(task_name, split):
            return source_key
        held_out_splits, max_rows = self.get_split_parameters(task_name, split)
        return _compute_step_key(
            "split",
            {"split": split, "held_out": held_out_splits, "train_rows": max_rows},
            pool=source_key,
        )

    def get_groups_key(self, task_name: str, *splits: str) -> str:
        """Return the key of the groups of `task_name` on `splits`.

        Groups are stored apart from the datasets, so that defining them changes no other key.
        """
        dataset_keys = {split: self.get_dataset_key(task_name, split) for split in splits}
        return _compute_step_key(
            "groups", {"groups": self.tasks[task_name].groups, "pairs": dataset_keys}
        )

    def get_groups_file_key(
        self, task_name: str, splits: Sequence[str], required_splits: Sequence[str]
    ) -> str:
        """Return the key of the `groups` output.

        Unlike `get_groups_key`, which is part of training keys, it covers the code of the flags.

        Args:
            task_name: Task name.
            splits: The splits in the file.
            required_splits: Those that must have the group columns.
        """
        return compute_fingerprint(
            self.get_groups_key(task_name, *splits), required_splits, self._scoring_code_key
        )

    def get_artifacts_key(self, task_name: str) -> str:
        """Return the key of the `artifacts` output for `task_name`."""
        code_key = hash_package_files(*TEXT_CODE_PATTERNS, "experiment/steps/artifacts.py")
        return compute_fingerprint(code_key, self.get_dataset_key(task_name, "train"))

    # Bias models

    def get_features_key(self, task_name: str, feature_set: str) -> str:
        """Return the key of the `feature_set` matrix of the training split of `task_name`."""
        config = get_bias_model_config(self.tasks[task_name], feature_set, self.settings.entities)
        code_keys = [
            self.get_custom_code_key(name) for name in config.features if is_import_path(name)
        ]
        return _compute_step_key(
            "features",
            {"recipe": config.to_dict(), "code": code_keys},
            pairs=self.get_dataset_key(task_name, "train"),
        )

    def get_bias_model_key(self, task_name: str, feature_set: str) -> str:
        """Return the key of the bias model for `task_name` that uses `feature_set`."""
        return _compute_step_key(
            "bias_model", {}, features=self.get_features_key(task_name, feature_set)
        )

    def find_bias_file(self, task_name: str, split: str) -> Path:
        """Return `<bias_dir>/<task_name>/<split>.*`, and raise InputError if it is missing."""
        directory = Path(str(self.settings.bias_dir), task_name)
        if not (file := find_data_file(directory, split)):
            raise InputError(f"features: file needs the bias probabilities {directory / split}.*")
        return file

    def get_bias_logits_key(self, task_name: str, feature_set: str, split: str) -> str:
        """Return the key of the `feature_set` bias model's logits on `split` of `task_name`."""
        if feature_set == "file":
            return self.get_checksum(self.find_bias_file(task_name, split))
        if feature_set == WEAK_LEARNER:
            return self.get_trained_logits_key(
                build_weak_learner_spec(self.settings, task_name), split
            )
        input_keys = {
            "model": self.get_bias_model_key(task_name, feature_set),
            "pairs": self.get_dataset_key(task_name, split),
        }
        if split == "train":
            input_keys["features"] = self.get_features_key(task_name, feature_set)
        return _compute_step_key("bias_logits", {}, **input_keys)

    # Models

    def get_model_key(self, model_name: str) -> str:
        """Return the key of `model_name`: of its content if it is a directory, else of its ID."""
        identity = self.get_checksum(model_name) if Path(model_name).is_dir() else model_name
        return _compute_step_key("fetch_model", {"identity": identity})

    def get_tokens_key(self, spec: TrainingJobSpec, split: str) -> str:
        """Return the key of the token IDs of `split` for the encoder of `spec`."""
        return _compute_step_key(
            "tokenise",
            {"max_length": spec.max_length},
            model=self.get_model_key(spec.encoder),
            pairs=self.get_dataset_key(spec.task, split),
        )

    def get_row_selection(self, spec: TrainingJobSpec) -> dict[str, int]:
        """Return the options of `train` that select the training rows of `spec`.

        The weak learner trains on `weak_rows` rows (`only_rows`), and a model that uses it as its
        bias model trains on the remaining rows (`skip_rows`). Other jobs get an empty dict.
        """
        if spec.method == WEAK_LEARNER:
            return {"only_rows": self.settings.weak_rows}
        if self.settings.get_method(spec.method).uses_bias and spec.features == WEAK_LEARNER:
            return {"skip_rows": self.settings.weak_rows}
        return {}

    def get_training_key(self, spec: TrainingJobSpec) -> str:
        """Return the key of the weights that `spec` trains."""
        method = self.settings.get_method(spec.method)
        params = self._normalize_params(method.params_target_path, json.loads(spec.params))
        settings = {
            "recipe": {**spec.hyperparameters, "seed": spec.seed},
            **self.get_row_selection(spec),
            **self._get_loss_key_fields(method.loss),
        }
        if params:
            settings["params"] = params
        if method.sampler_path or method.adjustment_path:
            settings["method"] = spec.method
            settings["edits"] = self.get_custom_edit_keys(params.get("ignore", ()))
        input_keys = [
            self.get_tokens_key(spec, split)
            for split in ("train", self.tasks[spec.task].validation)
        ]
        if method.uses_bias:
            input_keys.append(self.get_bias_logits_key(spec.task, spec.features, "train"))
        if method.uses_teacher:
            input_keys.append(self.get_trained_logits_key(spec.teacher, "train"))
        if method.adjustment_path:
            input_keys.append(self.get_training_key(spec.baseline))
        if grouped_splits := get_grouped_splits(self.settings, spec):
            input_keys.append(self.get_groups_key(spec.task, *grouped_splits))
        return compute_fingerprint(
            REVISIONS.get("train", 1), self.settings.training_revision, settings, input_keys
        )

    def get_custom_edit_keys(self, edit_names: Sequence[str]) -> list[str]:
        """Return `<name>=<hash>` for each of `edit_names` that is a word list or a function."""
        if not edit_names:
            return []
        # Imported lazily: they are slow to import and rarely needed.
        from cfdebias.edits.ignore import is_cue_spec
        from cfdebias.edits.registry import EDITS

        edit_keys = []
        for name in edit_names:
            if is_cue_spec(name) or name.lower() in EDITS:
                continue
            if Path(name).exists():
                edit_keys.append(f"{name}={self.get_checksum(name)[:10]}")
            elif is_import_path(name):
                edit_keys.append(f"{name}={self.get_custom_code_key(name)}")
        return edit_keys

    def _normalize_params(self, import_path: str, params: dict[str, Any]) -> dict[str, Any]:
        """Drop the `params` that equal their defaults, and convert 1.0 to 1, so that keys match."""
        if not params:
            return {}
        defaults = self.parse_callable(import_path).get_parameter_defaults() or {}
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in params.items()
            if value != defaults.get(name, ...)
        }

    def _get_loss_key_fields(self, import_path: str) -> dict[str, Any]:
        """Return the entries that identify the loss at `import_path` in a training key."""
        if not import_path.startswith("cfdebias."):
            return {"loss": import_path, "loss_code": self.get_custom_code_key(import_path)}
        source_hash = self.get_checksum(import_path)
        if released_name := RELEASED_LOSSES.get(source_hash):
            return {"loss": f"cfdebias.models.losses:{released_name}", "loss_code": None}
        return {"loss_code": RELEASED_LOSS_HASHES.get(source_hash, source_hash)}

    def get_trained_logits_key(self, spec: TrainingJobSpec, split: str) -> str:
        """Return the key of the logits on `split` of the model that `spec` trains."""
        return compute_fingerprint(
            REVISIONS.get("predict", 1),
            self.get_training_key(spec),
            self.get_dataset_key(spec.task, split),
        )

    def get_logits_key(self, run: ExperimentRun, split: str) -> str:
        """Return the key of the logits of a trained, imported or existing `run` on `split`."""
        if run.training_spec:
            logits_key = self.get_trained_logits_key(run.training_spec, split)
            if not run.ignore:
                return logits_key
            settings = {
                "ignore": run.ignore,
                "own": self.get_custom_edit_keys(run.ignore),
                "ours": self._edits_code_key,
            }
            return _compute_step_key("ignore", settings, logits=logits_key)
        if run.imported_files:
            return self.get_checksum(run.imported_files[split])
        return compute_fingerprint(
            REVISIONS.get("predict", 1),
            self.get_model_key(run.model),
            self.get_dataset_key(run.task, split),
            *(["bf16"] if self.settings.precision == "bf16" else []),
            *self._hash_local_weights(run.model),
        )

    def _hash_local_weights(self, model_name: str) -> list[str]:
        """Hash the directory `model_name`, and that of its base model if it is an adapter.

        Versions up to 0.3 could store logits from a directory's previous weights under its new
        key. Adding these checksums to the key ensures that such files are never reused.
        """
        if not Path(model_name).is_dir():
            return []
        return [
            self.get_checksum(name)
            for name in (model_name, read_adapter_base_model(Path(model_name)))
            if name and Path(name).is_dir()
        ]

    # Scores

    def get_scores_key(self, run: ExperimentRun) -> str:
        """Return the key of the `score` output for `run`."""
        settings = self.settings
        input_keys = [
            (
                self.get_logits_key(run, split),
                self.get_dataset_key(run.task, split),
                self.get_bias_logits_key(run.task, run.features, split),
                self.get_bias_logits_key(run.task, "extended", split),
            )
            for split in run.splits
        ]
        return compute_fingerprint(
            self._scoring_code_key,
            {**self.tasks[run.task].to_dict(), "files": {}},
            self.get_groups_key(run.task, *run.splits),
            (run.system, get_public_name(run.model), run.seed, run.features),
            None if run.training_spec else settings.labels.get(run.model),
            settings.model_dump(include={"sharpness", "budget", "tolerance", "queries"}),
            [self.get_checksum(query.function) for query in settings.queries.values()],
            get_task_setting(run.task, settings.shortcuts),
            input_keys,
        )

    def get_audit_key(self, runs: list[ExperimentRun]) -> str:
        """Return the key of the `audit` output for `runs`, which all have the same task."""
        task = self.tasks[runs[0].task]
        run_keys = [
            (run.system, get_public_name(run.model), run.seed, self.get_logits_key(run, task.test))
            for run in runs
        ]
        return compute_fingerprint(
            (self._scoring_code_key, hash_package_files("experiment/steps/audit.py")),
            self.get_dataset_key(task.name, task.test),
            run_keys,
            self.settings.labels,
        )
