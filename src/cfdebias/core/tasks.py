"""Task definitions: classes, bias class, number of texts, splits and metric.

Each built-in task is defined by the TOML file of its name in `built_in_tasks/`. A custom task is
defined by a YAML task file, or inferred from a list of classes.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from cfdebias.core.errors import (
    InputError,
    format_unknown_name,
    summarize_error,
    validate_known_name,
)
from cfdebias.core.plugins import is_import_path, reject_standard_library
from cfdebias.core.task_metadata import BUILT_IN_METADATA, TaskMetadata, get_task_metadata

METRIC_NAMES = ("accuracy", "macro_f1")
SAFE_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
# The bias features of a task that specifies none, for one text per row and for two or more.
DEFAULT_FEATURES = {1: ("ngrams_second",), 2: ("word_overlap",)}


def normalize_name(name: object) -> str:
    """Casefold the label or column `name`, and remove its inner spaces, hyphens and underscores."""
    return _normalize_name_cached(str(name))


@lru_cache(maxsize=1024)
def _normalize_name_cached(name: str) -> str:
    # NFKC takes quadratic time on a run of combining marks, and no real name is this long.
    if len(name) <= 1000:
        name = unicodedata.normalize("NFKC", name)
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", name.strip().casefold())


@dataclass(frozen=True)
class Task:
    """A text classification task.

    Attributes:
        name: The task's name, which is also used in file names.
        classes: The class names, in the order of the score columns.
        bias_class: The class that the shortcut favors.
        metric: One of `METRIC_NAMES`.
        validation: The name of the validation split.
        test: The name of the in-distribution test split.
        challenges: The names of the challenge splits.
        rest_class: The label that means "any class but the bias class", as on HANS, or None.
        aliases: The label that each alternative name denotes.
        columns: The names of the text columns and then of the label column, if the readers cannot
            detect them.
        features: The bias features of a custom task.
        files: The data file of each split of a custom task.
        texts: The number of texts per row. None, from a task file that omits it, means that the
            data determines it.
        groups: The columns or flags that, with the label, define the groups of the worst-group
            accuracy.
    """

    name: str
    classes: tuple[str, ...]
    bias_class: str
    metric: str = "accuracy"
    validation: str = "validation"
    test: str = "dev"
    challenges: tuple[str, ...] = ()
    rest_class: str | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    columns: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    texts: int | None = 2
    groups: tuple[str, ...] = field(default=(), compare=False)

    @property
    def bias_class_index(self) -> int:
        return self.classes.index(self.bias_class)

    @property
    def scored_splits(self) -> tuple[str, ...]:
        """The names of all splits but the training split."""
        return (self.validation, self.test, *self.challenges)

    @property
    def label_names(self) -> tuple[str, ...]:
        """The valid gold labels: `classes`, followed by `rest_class` if it is not among them."""
        if self.rest_class is None or self.rest_class in self.classes:
            return self.classes
        return (*self.classes, self.rest_class)

    @cached_property
    def label_by_alias(self) -> dict[str, str]:
        """The label that each normalized label name or alias denotes."""
        extra_aliases = {
            alias: label
            for alias, label in get_task_metadata(self.name).extra_aliases.items()
            if label in self.label_names
        }
        aliases = {**extra_aliases, **self.aliases, **{label: label for label in self.label_names}}
        return {normalize_name(alias): label for alias, label in aliases.items()}

    def to_binary(self) -> "Task":
        """Return the task with two classes: `bias_class`, and all others as `rest_class`."""
        rest_class = str(self.rest_class)
        aliases = {
            alias: label if label == self.bias_class else rest_class
            for alias, label in self.label_by_alias.items()
        }
        return replace(self, classes=(self.bias_class, rest_class), aliases=aliases)

    def replace_text_count(self, text_count: int) -> "Task":
        """Return the task for `text_count` texts per row, with default features adapted to it."""
        if text_count == self.texts:
            return self
        features = self.features
        if features == DEFAULT_FEATURES[2]:
            features = DEFAULT_FEATURES[min(text_count, 2)]
        return replace(self, texts=text_count, features=features)

    def _get_entries(self) -> dict[str, Any]:
        """Return the value of every key of a task file."""
        return {
            "name": self.name,
            "classes": self.classes,
            "bias_class": self.bias_class,
            "metric": self.metric,
            "validation": self.validation,
            "test": self.test,
            "challenges": self.challenges,
            "rest_class": self.rest_class,
            "aliases": self.aliases,
            "columns": self.columns,
            "features": self.features,
            "files": self.files,
            "texts": self.texts,
            "groups": self.groups,
        }

    def to_dict(self) -> dict[str, Any]:
        """Serialize the task to the JSON-compatible form that `parse_task` reads."""
        entries = self._get_entries()
        if self.texts == 2:
            del entries["texts"]  # a stored task without this key has two texts
        if not self.groups or self.name in BUILT_IN_TASKS:
            del entries["groups"]  # existing files store built-in tasks without this key
        return {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in entries.items()
        }


def find_task_by_classes(classes: Sequence[str]) -> Task | None:
    """Find the task in `INFERABLE_TASKS` that a list of class names identifies.

    Args:
        classes: Class names or aliases, in any order. Numeric names are ignored.

    Returns:
        The first task with these classes, in full or in binary form, or None.
    """
    for task in INFERABLE_TASKS:
        labels = sorted(
            task.label_by_alias.get(normalize_name(name), "")
            for name in classes
            if not name.isdecimal()
        )
        if labels in (sorted(task.classes), sorted(task.to_binary().classes)):
            return task
    return None


def infer_task(classes: Sequence[str], text_count: int) -> Task:
    """Infer the task of a model or a file.

    Args:
        classes: The class names of the model or the file.
        text_count: The number of texts per row.

    Returns:
        The built-in task with these classes, or else a task named `custom` whose bias class is
        the first class.
    """
    custom_task = Task("custom", tuple(classes), classes[0], features=DEFAULT_FEATURES[2])
    return (find_task_by_classes(classes) or custom_task).replace_text_count(text_count)


def load_task(name_or_path: str | Path) -> Task:
    """Load a built-in or custom task.

    Args:
        name_or_path: The case-insensitive name of a built-in task, or the path of a YAML task file.

    Returns:
        The task. Its `files` are resolved against the directory of the task file.

    Raises:
        InputError: If there is no such task or file, or the file is invalid.
    """
    if built_in_task := BUILT_IN_TASKS.get(str(name_or_path).lower()):
        return built_in_task
    path = Path(name_or_path)
    if not path.is_file():
        raise InputError(
            format_unknown_name("task", str(name_or_path), BUILT_IN_TASKS)
            + " Or pass the path of a task file."
        )
    from cfdebias.core.yaml_file import read_yaml

    content = read_yaml(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a task file. It needs at least the key 'classes'.")
    columns = content.get("columns")
    text_count = min(len(columns), 2) if isinstance(columns, list) and columns else None
    defaults = {"name": path.stem, "features": list(DEFAULT_FEATURES[2]), "texts": text_count}
    task = parse_task({**defaults, **content}, str(path))
    if task.texts == 1 and "features" not in content:
        task = replace(task, features=DEFAULT_FEATURES[1])
    if task.name in BUILT_IN_TASKS:
        raise InputError(f"{path}: {task.name!r} is a built-in task. Set 'name' to another value.")
    return replace(
        task, files={split: str(path.parent / file) for split, file in task.files.items()}
    )


def parse_task(content: Mapping[str, Any], source: str = "task") -> Task:
    """Build and validate a task.

    Args:
        content: The entries of a task file, or the result of `Task.to_dict`.
        source: The prefix of error messages, such as the file's path.

    Returns:
        The task. If `content` has no `bias_class`, the first class is the bias class.

    Raises:
        InputError: If a key is unknown or missing, or a value is invalid.
    """
    entries = Task(name="", classes=(), bias_class="")._get_entries()
    try:
        for key, value in content.items():
            validate_known_name("key", key, entries)
            _validate_value_type(key, value)
            entries[key] = tuple(value) if isinstance(value, list) else value
        for key in ("name", "classes"):
            if key not in content:
                raise InputError(f"Add the key {key!r}.")
        if entries["texts"]:
            entries["texts"] = int(entries["texts"])
        task = Task(
            name=entries["name"],
            classes=entries["classes"],
            bias_class=entries["bias_class"] or next(iter(entries["classes"]), ""),
            metric=entries["metric"],
            validation=entries["validation"],
            test=entries["test"],
            challenges=entries["challenges"],
            rest_class=entries["rest_class"],
            aliases=entries["aliases"],
            columns=entries["columns"],
            features=entries["features"],
            files=entries["files"],
            texts=entries["texts"],
            groups=entries["groups"],
        )
        _validate_task(task)
    except InputError as error:
        raise InputError(f"{source}: {summarize_error(error)}.") from error
    return task


def _validate_value_type(key: str, value: Any) -> None:
    """Raise an `InputError` unless `value` has the type that the task file's `key` requires."""
    if key == "texts":
        if value is not None and not re.fullmatch(r"[1-9][0-9]{0,2}", str(value)):
            raise InputError(f"texts must be the number of texts in a row, not {value!r}.")
        return
    if key in ("classes", "challenges", "columns", "features", "groups"):
        expected_type = "a list of names"
        names = value if isinstance(value, list) else [None]
    elif key in ("aliases", "files"):
        expected_type = "name: value pairs"
        names = [*value.values()] if isinstance(value, dict) else [None]
    else:
        expected_type = "one name"
        names = [] if key == "rest_class" and value is None else [value]
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(f"{key} must be {expected_type}, not {value!r}.")


def _validate_task(task: Task) -> None:
    """Raise an `InputError` unless the fields of `task` are valid and mutually consistent."""
    if len(set(map(normalize_name, task.classes))) < max(2, len(task.classes)):
        raise InputError("classes must list at least two names, all different.")
    validate_known_name("bias_class", task.bias_class, task.classes)
    validate_known_name("metric", task.metric, METRIC_NAMES)
    for label in task.aliases.values():
        validate_known_name("class under aliases", label, task.label_names)
    for import_path in filter(is_import_path, task.features):
        reject_standard_library(import_path, import_path.partition(":")[0])
    text_count = task.texts or 2
    if task.columns and len(task.columns) - text_count not in (0, 1):
        raise InputError(
            "columns must name a column for each text, optionally followed by the label column, "
            f"and texts is {text_count}."
        )
    splits = ("train", *task.scored_splits)
    if len(set(splits)) < len(splits):
        raise InputError(f"Split names must be unique, not {', '.join(splits)}.")
    for name in (task.name, *splits):
        if not SAFE_NAME_PATTERN.fullmatch(name):
            raise InputError(f"{name!r} names a file, so use only letters, digits, _, . and -.")
    for split in task.files:
        validate_known_name("split under files", split, splits)


def _build_built_in_task(name: str, metadata: TaskMetadata) -> Task:
    text_count = metadata.task.get("texts", 2)
    features = [] if metadata.bias_model_configs else list(DEFAULT_FEATURES[text_count])
    return parse_task({"name": name, "features": features, **metadata.task}, f"{name}.toml")


BUILT_IN_TASKS = {
    name: _build_built_in_task(name, metadata) for name, metadata in BUILT_IN_METADATA.items()
}
INFERABLE_TASKS = [
    BUILT_IN_TASKS[name]
    for name, metadata in BUILT_IN_METADATA.items()
    if metadata.infer_from_classes
]
