"""The contents of the built-in tasks' TOML files.

The command-line parser needs the task names, so this module imports less than `tasks.py`.
"""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BUILT_IN_TASK_DIRECTORY = Path(__file__).parent / "built_in_tasks"


@dataclass(frozen=True)
class TaskMetadata:
    """The keys of a built-in task's TOML file, of which only `task` is required.

    A custom task has the default value of every key.

    Attributes:
        task: The task definition, with the same keys as a custom task file.
        title: The task's name in tables.
        sort_order: The task's rank in lists of tasks.
        extra_aliases: Class aliases that, unlike `Task.aliases`, are not hashed into run keys.
        infer_from_classes: Whether a model or a file with the task's classes, or with their binary
            form, selects this task without `--task`.
        text_columns: The names of the text columns in each published file layout.
        label_columns: The names of the label column in published files.
        extra_columns: For each additional column to retain, its names in published files.
        binary_label_detection: How to detect that the second class means the rest class, in a file
            with only the first two classes. It does if the file contains the label under the key
            `label`, or has numeric labels and the column under `column`. Otherwise the user is
            shown the text under `advice`.
        flags: The default flags of the guarded query, in the order in which they are fitted.
        flags_warning: The warning of a fit with the default flags, unless it outperforms both the
            original model and the control.
        flag_counts: The number of training rows per class, `overall` and for each flag.
        bias_model_configs: The fields of a `BiasModelConfig`, by feature set.
        sources: The download sources of each split, in the order in which they are tried. See
            `datasets/sources.py`.
        alternate_row_counts: By split, the row count of a complete edition whose size differs from
            that of `sources`.
        learning_rate: The fine-tuning learning rate, or None for the default.
        validation_row_count: The number of validation rows on which the paper fitted `c`.
        mean_tokens: The mean number of BERT tokens per row, for run time estimates.
    """

    task: Mapping[str, Any] = field(default_factory=dict)
    title: str | None = None
    sort_order: int = 100
    extra_aliases: Mapping[str, str] = field(default_factory=dict)
    infer_from_classes: bool = False
    text_columns: Sequence[Sequence[str]] = ()
    label_columns: Sequence[str] = ()
    extra_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    binary_label_detection: Mapping[str, str] = field(default_factory=dict)
    flags: Sequence[str] = ()
    flags_warning: str = ""
    flag_counts: Mapping[str, Sequence[int]] = field(default_factory=dict)
    bias_model_configs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    sources: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    alternate_row_counts: Mapping[str, int] = field(default_factory=dict)
    learning_rate: float | None = None
    validation_row_count: int = 5000
    mean_tokens: int = 40


def _load_built_in_metadata() -> dict[str, TaskMetadata]:
    metadata_by_task = {
        path.stem: TaskMetadata(**tomllib.loads(path.read_text(encoding="utf-8")))
        for path in sorted(BUILT_IN_TASK_DIRECTORY.glob("*.toml"))
    }
    return dict(sorted(metadata_by_task.items(), key=lambda entry: entry[1].sort_order))


BUILT_IN_METADATA = _load_built_in_metadata()
_DEFAULT_METADATA = TaskMetadata()


def get_task_metadata(task_name: str) -> TaskMetadata:
    """Return the metadata of the built-in task `task_name`, or the defaults for any other task."""
    return BUILT_IN_METADATA.get(task_name, _DEFAULT_METADATA)
