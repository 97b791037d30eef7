"""The workflow's settings: merged, coerced and validated before any job runs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from cfdebias.bias_model.config import FEATURE_SETS
from cfdebias.bias_model.features import validate_feature_name
from cfdebias.core.errors import InputError, format_unknown_name, validate_known_name
from cfdebias.core.task_metadata import BUILT_IN_METADATA
from cfdebias.core.tasks import BUILT_IN_TASKS, SAFE_NAME_PATTERN, Task, load_task, normalize_name
from cfdebias.datasets.sources import DATASET_SOURCES
from cfdebias.debias.queries.counterfactual import STRENGTH_RULES
from cfdebias.debias.queries.registry import QUERIES
from cfdebias.experiment.config_entries import (
    LearningRate,
    LossConfig,
    PluginConfig,
    PositiveCount,
    SequenceLength,
    SystemConfig,
    WarmupFraction,
    WeightDecay,
    get_task_setting,
    to_task_mapping,
)
from cfdebias.experiment.hashing.source_hash import ParsedCallable
from cfdebias.experiment.inputs import find_data_file, list_splits
from cfdebias.experiment.resources import find_workflow_root
from cfdebias.models import PRECISIONS
from cfdebias.models.methods import (
    EXISTING,
    IMPORTED,
    LOSSES_MODULE,
    METHODS,
    REPAIR,
    WEAK_LEARNER,
    TrainingMethod,
)

BIAS_MODELS = (*FEATURE_SETS, WEAK_LEARNER, "file")
PER_TASK_SETTINGS = ("train_rows", "learning_rate", "batch_size", "features", "shortcuts")
INTEGER_PARAMS = ("fits", "rows", "layers", "epochs", "batch_size")
ENTRY_TYPES: dict[str, type[BaseModel]] = {
    "losses": LossConfig,
    "queries": PluginConfig,
    "systems": SystemConfig,
}


def _parse_list(value: Any) -> Any:
    """Parse `value` as a list without duplicates: `seeds=1` and `methods=a,b` are lists too."""
    if not isinstance(value, list | tuple):
        value = [] if value in (None, "") else str(value).split(",")
    return list({str(item): item for item in value}.values())


def _parse_shortcuts(value: Any) -> Any:
    if _parse_optional(value) is None:
        return None
    # Imported lazily: it is slow to import and rarely needed.
    from cfdebias.debias.queries.shortcut_selection import parse_shortcut_specs

    return parse_shortcut_specs(value if isinstance(value, list) else str(value))


def _parse_optional(value: Any) -> Any:
    return None if value in ("null", "None", "none", "") else value


NULLABLE = BeforeValidator(_parse_optional)
NameList = Annotated[list[str], BeforeValidator(_parse_list)]
OptionalString = Annotated[str | None, NULLABLE]
ShortcutSpecs = Annotated[list[str] | None, BeforeValidator(_parse_shortcuts)]
RowLimit = Annotated[PositiveCount | None, NULLABLE]
PercentagePoints = Annotated[float, Field(ge=0, le=100)]


class WorkflowSettings(BaseModel):
    """The validated settings of an experiment.

    `config.yaml` holds the default of each field, and `docs/settings.md` describes it. The fields
    in `PER_TASK_SETTINGS` are mappings by task name, to be read with `get_task_setting`.
    """

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    experiment: str
    extends: OptionalString
    results_dir: str
    tasks: NameList
    challenges: dict[str, NameList]
    data_dir: OptionalString
    gold_labels: dict[str, NameList]
    data_note: OptionalString
    generated_rows: Annotated[Annotated[int, Field(ge=64)] | None, NULLABLE]
    train_rows: dict[str, RowLimit]
    test_rows: RowLimit
    encoder: str
    methods: NameList
    mnli_only: NameList
    losses: dict[str, LossConfig]
    systems: dict[str, SystemConfig]
    seeds: Annotated[
        list[Annotated[int, Field(ge=0)]], BeforeValidator(_parse_list), Field(min_length=1)
    ]
    learning_rate: dict[str, LearningRate]
    epochs: PositiveCount
    batch_size: dict[str, PositiveCount]
    weight_decay: WeightDecay
    warmup: WarmupFraction
    max_length: SequenceLength
    training_revision: int
    features: dict[str, str]
    entities: str
    weak_encoder: str
    weak_rows: PositiveCount
    weak_learning_rate: LearningRate
    bias_dir: OptionalString
    # YAML parses an unquoted `off` as false.
    sharpness: Annotated[
        str, BeforeValidator(lambda value: "off" if value in (False, "False") else value)
    ]
    budget: PercentagePoints
    shortcuts: dict[str, ShortcutSpecs]
    tolerance: Annotated[PercentagePoints | None, NULLABLE]
    queries: dict[str, PluginConfig]
    hub_models: NameList
    logits_dir: Annotated[NameList, NULLABLE]
    labels: dict[str, NameList]
    precision: str
    threads: PositiveCount
    jobs_per_gpu: PositiveCount
    fast_path: bool
    checkpoint_minutes: Annotated[float, Field(ge=0)]
    keep_weights: bool
    allow_cpu: bool

    @cached_property
    def tasks_by_name(self) -> dict[str, Task]:
        """The loaded tasks, including the challenge sets that the setting `challenges` adds."""
        tasks = list(map(load_task, self.tasks))
        if len({task.name for task in tasks}) < len(tasks):
            raise InputError("Two tasks have the same name. Set name in one of the task files.")
        return {
            task.name: add_challenge_sets(task, self.challenges.get(task.name)) for task in tasks
        }

    def get_task_source(self, task_name: str) -> str:
        """Return the argument of `load_task` for `task_name`: a built-in name or a task file."""
        return dict(zip(self.tasks_by_name, self.tasks, strict=True))[task_name]

    def find_local_file(self, task_name: str, split: str) -> Path | None:
        """Find the user's data file for a split.

        Args:
            task_name: Task name.
            split: Split name.

        Returns:
            The file in `data_dir`, or else the path in the task file, which may not exist. None
            if there is neither.
        """
        if self.data_dir and (file := find_data_file(Path(self.data_dir, task_name), split)):
            return file
        declared_path = self.tasks_by_name[task_name].files.get(split)
        return Path(declared_path) if declared_path else None

    def get_method(self, name: str) -> TrainingMethod:
        """Return the built-in training method or custom loss called `name`."""
        if loss := self.losses.get(name):
            return TrainingMethod(
                title=name,
                loss=loss.function,
                uses_bias=loss.uses_bias,
                uses_teacher=loss.uses_teacher,
                uses_groups=loss.uses_groups,
            )
        return METHODS["baseline" if name == WEAK_LEARNER else name]

    def get_params(self, system: SystemConfig) -> dict[str, Any]:
        """Return a new dict of the parameters of `system`, merged over those of its custom loss."""
        loss = self.losses.get(system.method)
        return (loss.params if loss else {}) | system.params

    def get_systems(self, task_name: str) -> dict[str, SystemConfig]:
        """Return the systems that run on `task_name`, with one for each entry of `methods`."""
        systems = {name: SystemConfig(method=name) for name in self.methods} | self.systems
        return {
            name: system
            for name, system in systems.items()
            if task_name == "mnli" or name not in self.mnli_only
        }

    @model_validator(mode="after")
    def _validate_choices(self) -> Self:
        _validate_custom_name("an experiment", self.experiment, ["reference"])
        validate_known_name("sharpness", self.sharpness, STRENGTH_RULES)
        validate_known_name("precision", self.precision, PRECISIONS)
        validate_known_name("value for entities", self.entities, ("rule", "spacy"))
        _validate_directories("data_dir", self.data_dir)
        _validate_directories("bias_dir", self.bias_dir)
        _validate_directories("logits_dir", *self.logits_dir)
        return self

    @model_validator(mode="after")
    def _validate_tasks(self) -> Self:
        for task in self.tasks_by_name.values():
            if (task.texts or 0) > 2:
                raise InputError(
                    f"{task.name} has {task.texts} texts in a row, but the workflow supports one "
                    "or two. Concatenate some of them into one column."
                )
            for feature in task.features:
                validate_feature_name(feature)
        valid_keys = dict.fromkeys([*BUILT_IN_TASKS, *self.tasks_by_name, "default"])
        layers: list[WorkflowSettings | SystemConfig] = [self, *self.systems.values()]
        for layer in layers:
            for setting_name in PER_TASK_SETTINGS:
                if isinstance(value := getattr(layer, setting_name, None), dict):
                    for task_name in value:
                        validate_known_name("task", task_name, valid_keys)
            for feature_set in layer.features.values():
                validate_known_name("bias model under features", feature_set, BIAS_MODELS)
                if feature_set == "file" and not self.bias_dir:
                    raise InputError(
                        "features: file needs bias_dir, the directory with the bias probabilities."
                    )
        for task in self.tasks_by_name.values():
            _validate_group_shortcuts(task, get_task_setting(task.name, self.shortcuts))
        self._validate_splits()
        return self

    def _validate_splits(self) -> None:
        for key in self.gold_labels:
            task_name, _, split = key.partition("/")
            validate_known_name("task under gold_labels", task_name, self.tasks_by_name)
            if not self.find_local_file(task_name, split):
                raise InputError(
                    f"gold_labels has the key {key}, which matches no local <task>/<split> file."
                )
        for task_name, splits in self.challenges.items():
            validate_known_name("task under challenges", task_name, self.tasks_by_name)
            for split in splits:
                self._validate_challenge_set(self.tasks_by_name[task_name], split)

    def _validate_challenge_set(self, task: Task, split: str) -> None:
        reserved_splits = ("train", "pairs", task.validation, task.test)
        if split in reserved_splits:
            raise InputError(
                f"{split} cannot be a challenge set: {task.name} uses it for training, validation "
                "or the in-distribution test."
            )
        _validate_custom_name("a challenge set", split, [])
        directory = Path(self.data_dir or "<data_dir>", task.name)
        available_splits = [
            *(name for task_name, name in DATASET_SOURCES if task_name == task.name),
            *task.files,
            *list_splits(directory),
        ]
        if split not in available_splits and not find_data_file(directory, split):
            choices = dict.fromkeys(
                name for name in available_splits if name not in reserved_splits
            )
            message = format_unknown_name(f"challenge set of {task.name}", split, choices)
            raise InputError(f"{message} Or add the file {directory / split}.jsonl.")

    @model_validator(mode="after")
    def _validate_entries(self) -> Self:
        reserved_names = [*METHODS, IMPORTED, EXISTING, WEAK_LEARNER]
        for name in self.losses:
            _validate_custom_name("a loss", name, reserved_names)
        for name in (*self.methods, *(system.method for system in self.systems.values())):
            validate_known_name("method", name, [*METHODS, *self.losses])
        for name in self.mnli_only:
            validate_known_name("method", name, [*METHODS, *self.losses, *self.systems])
        for name, system in self.systems.items():
            # A system may have the name of its own method.
            other_names = [reserved for reserved in reserved_names if reserved != system.method]
            _validate_custom_name("a system", name, other_names + self.methods)
        for name, system in self.get_systems("mnli").items():
            method = self.get_method(system.method)
            _validate_params(name, method.params_target_path, self.get_params(system))
            _validate_system(name, system, method, self.keep_weights)
        for name, query in self.queries.items():
            control_names = [name] if name.startswith("control_") else []
            _validate_custom_name("a query", name, ["plain", "control", *QUERIES, *control_names])
            _validate_params(name, query.function, query.params)
        return self


def add_challenge_sets(task: Task, splits: Iterable[str] | None) -> Task:
    """Return a copy of `task` with `splits` appended to its challenge sets, without duplicates."""
    return replace(task, challenges=tuple(dict.fromkeys([*task.challenges, *(splits or ())])))


def _validate_params(entry_name: str, import_path: str, params: Mapping[str, Any]) -> None:
    """Check `params` against the signature at `import_path`, and a built-in's value ranges."""
    defaults = ParsedCallable(import_path).get_parameter_defaults()
    if defaults is None:
        return
    if params and not defaults:
        raise InputError(f"{entry_name} has params, but {import_path} takes none. Remove them.")
    for name, value in params.items():
        validate_known_name(f"parameter of {entry_name}", name, defaults)
        if name == "ignore" and import_path == METHODS[REPAIR].adjustment_path:
            raise InputError(f"Set ignore next to method in {entry_name}, not under its params.")
        is_number = type(value) in (int, float)
        if import_path.startswith(LOSSES_MODULE):
            requirement = "number of 0 or more"
            is_valid = is_number and value >= 0
        elif name in INTEGER_PARAMS:
            requirement = "positive integer"
            is_valid = type(value) is int and value > 0
        else:
            requirement = "positive number"
            is_valid = is_number and value > 0
        if import_path.startswith("cfdebias.models.") and not is_valid:
            raise InputError(
                f"{name} of {entry_name} is {value!r}, but must be a single {requirement}. To "
                "sweep it, add an entry under systems for each value."
            )


def _validate_system(
    name: str, system: SystemConfig, method: TrainingMethod, keep_weights: bool
) -> None:
    if system.teacher_epochs and not method.uses_teacher:
        raise InputError(f"{name} has no teacher, so teacher_epochs has no effect. Remove it.")
    if (method.adjustment_path or system.ignore) and not keep_weights:
        raise InputError(f"{name} starts from a finished run's weights. Set keep_weights=true.")
    is_repair = system.method == REPAIR
    if is_repair and not system.ignore:
        raise InputError(
            f"{name} needs the key ignore, with the cues to make the model invariant to. For "
            f"example, under systems, write {name}: {{method: repair, ignore: [gender]}}."
        )
    if system.ignore:
        from cfdebias.edits.ignore import resolve_edits, validate_and_sort_edits

        edits = resolve_edits(system.ignore)
        if not is_repair:
            validate_and_sort_edits(edits)


def _validate_group_shortcuts(task: Task, shortcuts: list[str] | None) -> None:
    """Require each `group:` entry of `shortcuts` to name a group column of `task`."""
    if group_specs := [spec for spec in shortcuts or () if spec.lower().startswith("group:")]:
        from cfdebias.cues.flags import get_group_columns

        for column in get_group_columns(group_specs):
            if normalize_name(column) not in map(normalize_name, task.groups):
                raise InputError(
                    f"A shortcut reads the column {column}, which is not a group of {task.name}. "
                    "List it under groups in the task file."
                )


def _validate_custom_name(kind: str, name: str, reserved_names: list[str]) -> None:
    if name in reserved_names:
        raise InputError(f"{name!r} is reserved and cannot name {kind}. Choose another name.")
    if not SAFE_NAME_PATTERN.fullmatch(name):
        raise InputError(
            f"{name!r} is used as a directory name, so use only letters, digits, _, . and -."
        )


def _validate_directories(setting_name: str, *paths: str | None) -> None:
    for path in filter(None, paths):
        if not Path(path).is_dir():
            raise InputError(f"{setting_name} is {path}, which is not a directory. Check the path.")


def load_settings(overrides: Mapping[str, Any], *, from_file: bool = False) -> WorkflowSettings:
    """Merge `config.yaml`, the selected built-in experiment and `overrides`, in that order.

    Args:
        overrides: The user's settings, from `--configfile` and `--config`.
        from_file: Whether a `--configfile` was passed. Only then may `experiment` be a new name.

    Returns:
        The validated settings.

    Raises:
        InputError: If a setting is unknown or invalid.
    """
    root = find_workflow_root()
    experiment_files = {
        path.stem: path for path in sorted(root.glob("workflow/experiments/*.yaml"))
    }
    values = yaml.safe_load((root / "config.yaml").read_bytes())
    if isinstance(values["learning_rate"], dict):
        values["learning_rate"] = {
            task_name: metadata.learning_rate
            for task_name, metadata in BUILT_IN_METADATA.items()
            if metadata.learning_rate
        } | values["learning_rate"]
    for key in overrides:
        validate_known_name("setting", key, values)
    base_name = overrides.get("extends")
    name = str(overrides.get("experiment", base_name or values["experiment"]))
    if not base_name and (not from_file or name in experiment_files):
        base_name = name
    base_values = {}
    if base_name:
        validate_known_name("experiment", base_name, experiment_files)
        base_values = yaml.safe_load(experiment_files[base_name].read_bytes())
    for layer in (base_values, overrides):
        for key, value in layer.items():
            # A mapping updates only the entries that it names. A single value replaces all entries.
            if isinstance(value, dict) and key in (*PER_TASK_SETTINGS, "labels"):
                value = to_task_mapping(values[key]) | value
            values[key] = value
    for key in PER_TASK_SETTINGS:
        values[key] = to_task_mapping(values[key])
    for key in (*ENTRY_TYPES, "challenges", "gold_labels"):
        if values[key] is None:
            values[key] = {}
    task_names = [str(task_name).lower() for task_name in _parse_list(values["tasks"])]
    if "hub_models" not in overrides and "mnli" not in task_names:
        values["hub_models"] = []  # the built-in experiments list NLI models
    values["experiment"] = name
    try:
        return WorkflowSettings(**values)
    except ValidationError as error:
        raise InputError("\n".join(map(_format_validation_error, error.errors()))) from error


def _format_validation_error(details: Any) -> str:
    """Format `details`, one entry of pydantic's `ValidationError.errors()`."""
    if cause := details.get("ctx", {}).get("error"):
        return str(cause)
    if details["type"] == "extra_forbidden":
        setting_name, entry_name, unknown_key = details["loc"]
        return format_unknown_name(
            f"key under {setting_name}.{entry_name}",
            unknown_key,
            ENTRY_TYPES[setting_name].model_fields,
        )
    key = ".".join(part for part in details["loc"] if isinstance(part, str))
    if details["type"] == "missing":
        return f"The setting {key} is missing."
    return f"The setting {key} is {details['input']!r}. {details['msg']}."
