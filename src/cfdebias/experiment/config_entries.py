"""Schemas of the entries under the settings `systems`, `losses` and `queries`."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from cfdebias.core.errors import InputError

PositiveCount = Annotated[int, Field(gt=0)]
LearningRate = Annotated[float, Field(gt=0)]
WeightDecay = Annotated[float, Field(ge=0)]
WarmupFraction = Annotated[float, Field(ge=0, lt=1)]
SequenceLength = Annotated[int, Field(ge=8)]


def to_task_mapping(value: Any) -> Any:
    """Return `value` as a mapping by task name. A single value becomes the entry `default`."""
    return value if isinstance(value, dict) else {"default": value}


def get_task_setting(task_name: str, *layers: dict[str, Any]) -> Any:
    """Look up a per-task setting.

    Args:
        task_name: The task whose value is requested.
        *layers: Mappings by task name, highest priority first.

    Returns:
        The value from the first layer that has an entry for `task_name` or `default`.
    """
    return next(layer[key] for layer in layers for key in (task_name, "default") if key in layer)


def _coerce_types(value: Any) -> Any:
    """Convert the strings in `value` that denote numbers, booleans or null.

    Snakemake's `--config` passes every value inside a mapping as a string, and YAML parses `5e-5`
    as one.
    """
    if isinstance(value, dict):
        return {key: _coerce_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_coerce_types, value))
    if isinstance(value, str):
        for number_type in (int, float):
            with suppress(ValueError):
                return json.loads(json.dumps(number_type(value), allow_nan=False))
        return {"true": True, "false": False, "null": None}.get(value.lower(), value)
    return value


def _parse_ignore_list(value: Any) -> Any:
    """Parse `value` like the option `--ignore`, but reject `auto`."""
    if not isinstance(value, str | list) or not value:
        return value
    # Imported lazily: it is slow to import and rarely needed.
    from cfdebias.edits.ignore import AUTO, parse_edit_names

    if (edit_names := parse_edit_names(value)) == [AUTO]:
        raise InputError(
            "A system's ignore cannot be auto. List the cues that cfdebias probe reports."
        )
    return edit_names


Params = Annotated[dict[str, Any], BeforeValidator(_coerce_types)]


class ConfigEntry(BaseModel):
    """Base class of the entries. Unknown keys and non-finite numbers are rejected."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class PluginConfig(ConfigEntry):
    """A custom function or class. A bare import path is accepted in place of the mapping.

    Attributes:
        function: Import path, `module:name`. The key may also be written `class`.
        params: Keyword arguments for it.
    """

    function: str = Field(validation_alias=AliasChoices("function", "class"))
    params: Params = {}

    @model_validator(mode="before")
    @classmethod
    def _expand_import_path(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value


class LossConfig(PluginConfig):
    """A custom loss.

    Attributes:
        uses_bias: Whether the loss reads the bias model's log-probabilities.
        uses_teacher: Whether it reads the teacher's.
        uses_groups: Whether it reads the groups of the training rows.
    """

    uses_bias: bool = True
    uses_teacher: bool = False
    uses_groups: bool = False


class SystemConfig(ConfigEntry):
    """One row of the result tables: a training method and its overrides of the settings.

    A field that is None or empty inherits the experiment's setting. `docs/settings.md` describes
    each field.

    Attributes:
        ignore: Features to which the model is made invariant. The method `repair` fine-tunes
            for that. With any other method, they are edited out of each row at inference.
    """

    method: str = "baseline"
    params: Params = {}
    features: Annotated[dict[str, str], BeforeValidator(to_task_mapping)] = {}
    encoder: str | None = None
    learning_rate: Annotated[dict[str, LearningRate], BeforeValidator(to_task_mapping)] = {}
    epochs: PositiveCount | None = None
    batch_size: PositiveCount | None = None
    weight_decay: WeightDecay | None = None
    warmup: WarmupFraction | None = None
    max_length: SequenceLength | None = None
    best_epoch_by: Literal["accuracy", "worst_group"] | None = None
    teacher_epochs: PositiveCount | None = None
    ignore: Annotated[list[str], BeforeValidator(_parse_ignore_list)] = []
