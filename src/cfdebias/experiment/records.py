"""Schemas and readers for the files that workflow steps pass to each other."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cfdebias.core.errors import InputError
from cfdebias.core.storage import compute_file_sha256, compute_fingerprint, write_json
from cfdebias.models import hub

RANDOM_ENCODER = "randomly initialised BERT-tiny"
SPLIT_COLUMN = ":split"  # the groups file's column of split names


class JsonRecord(BaseModel):
    """A JSON file with a schema. By default, unknown keys are preserved."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the record at `path`, and raise InputError if it does not match the schema."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise InputError(
                f"{path} is corrupt ({error.errors()[0]['msg']}). Delete it, and the workflow "
                "will regenerate it."
            ) from error

    def write(self, path: Path) -> None:
        """Write the record to `path` atomically."""
        write_json(path, self.model_dump(mode="json", by_alias=True))


class ModelRecord(JsonRecord):
    """The output of `fetch_model`.

    Attributes:
        revision: The Hub commit that was downloaded, or None for a local directory.
    """

    revision: str | None


class TrainingRecord(JsonRecord):
    """A finished run's `training.json`. The training history is stored as extra keys.

    Attributes:
        logits: Names of the files that the training job wrote in `logits/`.
    """

    logits: list[str]


class ScoredRun(JsonRecord):
    """The output of `score` for one run. `score_run` describes the lists of rows.

    Attributes:
        method: The system name.
        bias_scores: Each bias model's score, by feature set and split.
        query_titles: The title of each custom query, by name.
        run_directory: A trained run's directory, relative to `runs/`. None for other runs.
        logits: The logits file of each split, relative to the experiment's directory. Empty for
            an imported run.
        logits_sha256: The checksum of each split's logits file. Only for an imported run.
    """

    task: str
    model: str
    method: str
    seed: int
    scores: list[dict[str, Any]]
    folds: list[dict[str, Any]]
    curves: list[dict[str, Any]]
    examples: list[dict[str, Any]]
    bias_scores: dict[str, dict[str, float]]
    query_titles: dict[str, str]
    run_directory: str | None = Field(alias="folder")
    logits: dict[str, str]
    logits_sha256: dict[str, str]


class TaskArtifacts(JsonRecord):
    """The audit of a task's training split, with the keys of `cfdebias audit --json`.

    Attributes:
        rows: Number of training rows.
        artifacts: One entry for each feature that predicts the label.
        alone: The partial-input accuracy of each text field, in percent.
        majority: The percentage of rows in the majority class.
        copies: Number of duplicate rows.
        conflicts: Number of texts that occur with two labels.
    """

    model_config = ConfigDict(extra="ignore")

    task: str
    rows: int
    artifacts: list[dict[str, Any]]
    alone: dict[str, float | None]
    majority: float
    copies: int
    conflicts: int


class StampFile(JsonRecord):
    """Records a completed rule whose outputs have fixed names. The stamp's name has the key.

    A rule has one stamp file at a time, so reverting to previous settings reruns the rule.

    Attributes:
        sha256: The checksum of each output, by its path relative to the experiment's directory.
        written: Other outputs, which must exist but may be edited.
    """

    sha256: dict[str, str]
    written: list[str] = []

    @classmethod
    def resolve_path(
        cls, directory: Path, rule_name: str, key: str, *, is_outdated: bool = False
    ) -> Path:
        """Choose the stamp file that a rule declares as its output.

        Args:
            directory: The experiment's directory.
            rule_name: Name of the rule.
            key: The hash of the rule's inputs and code.
            is_outdated: Whether the rule must rerun regardless of existing stamp files.

        Returns:
            The existing stamp file if its outputs are intact. Otherwise a path that does not
            exist yet, which makes Snakemake run the rule.
        """
        stem = f"{rule_name}-{key}"
        for path in (directory / "work").glob(f"{stem}*.json"):
            with suppress(OSError, InputError):
                if not is_outdated and cls.read(path).is_up_to_date(directory):
                    return path
            stem += f"-{compute_fingerprint(path.name)}"
        return directory / "work" / f"{stem}.json"

    def is_up_to_date(self, directory: Path) -> bool:
        """Return whether the outputs in `directory` exist and match their recorded checksums."""
        return all(
            compute_file_sha256(directory / file) == checksum
            for file, checksum in self.sha256.items()
        ) and all((directory / file).exists() for file in self.written)

    @classmethod
    def write_stamp(
        cls, path: Path, files: Iterable[Path] = (), unhashed_files: Iterable[str] = ()
    ) -> None:
        """Write a rule's stamp file, and delete its previous ones.

        Args:
            path: The stamp file, named `<rule>-<key>.json`.
            files: Outputs in the experiment's directory whose checksums are recorded.
            unhashed_files: Outputs that only have to exist, relative to that directory.
        """
        for previous_stamp in list(path.parent.glob(f"{path.name.partition('-')[0]}-*.json")):
            previous_stamp.unlink()
        cls(
            sha256={file.name: compute_file_sha256(file) for file in files},
            written=list(unhashed_files),
        ).write(path)


def locate_model_directory(record_path: Path, model_name: str) -> str:
    """Return the local directory of `model_name` at the revision that `record_path` records."""
    if model_name == RANDOM_ENCODER:
        return str(record_path.with_suffix(""))
    return hub.locate_model(model_name, ModelRecord.read(record_path).revision)


def locate_saved_weights(record_path: Path, purpose: str) -> Path:
    """Return the weights directory of a finished run.

    Args:
        record_path: The run's `training.json`.
        purpose: What needs the weights, as the subject of the error message.

    Raises:
        InputError: If the weights were not saved, as with `keep_weights=false`.
    """
    if not (weights_directory := record_path.with_name("weights")).exists():
        raise InputError(
            f"{purpose} needs {weights_directory}, which was not kept. Delete {record_path} to "
            "retrain the model."
        )
    return weights_directory


def resolve_logits_path(path: Path, split: str) -> Path:
    """Return `path`, or if it is a run's `training.json`, the run's logits file for `split`."""
    if path.name != "training.json":
        return path
    filenames_by_split = {
        filename.rpartition("-")[0]: filename for filename in TrainingRecord.read(path).logits
    }
    return path.parent / "logits" / filenames_by_split[split]


def read_groups(path: Path | None, split: str) -> dict[str, list[str]]:
    """Read the group attributes of one split.

    Args:
        path: Parquet file written by the `groups` step, or None if the task has no groups.
        split: Split name, such as `"train"`.

    Returns:
        A list of values for each group attribute, in row order. Empty if the task or the split
        has no groups.
    """
    import pandas as pd

    if not path:
        return {}
    frame = pd.read_parquet(path)
    rows = frame[frame.pop(SPLIT_COLUMN) == split]
    return {column: rows[column].tolist() for column in rows} if len(rows) else {}
