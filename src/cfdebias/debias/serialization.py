"""The debiaser file: a `DebiaserState` as versioned JSON that a user can read and edit."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cfdebias.bias_model.model import BiasModel
from cfdebias.core.choices import ChoiceMapping, parse_choices
from cfdebias.core.errors import InputError, WorseError, summarize_error
from cfdebias.core.plugins import is_import_path
from cfdebias.core.storage import PathLike, read_versioned_json, write_versioned_json
from cfdebias.core.tasks import parse_task
from cfdebias.debias.ignore import deserialize_edits, serialize_edits
from cfdebias.debias.queries.guarded_query import ShortcutSchema
from cfdebias.debias.queries.registry import ConstantPenaltyQuery, get_query_class
from cfdebias.debias.state import DebiaserState, ScoreCorrection
from cfdebias.edits.ignore import validate_and_sort_edits

# A file is written with the lowest format version that can represent it.
# Version 2 supports the query guarded, and single-text tasks.
# Version 3 supports ignored edits and model options, and tokenizes before Unicode normalization.
# Version 4 supports debiasers without a query, length limits, three or more texts, choices, an API
# server, and the model's fingerprint.
DEBIASER_VERSION = 4
# The file keys that belong to a query. Each query uses a subset of them.
QUERY_KEYS = ("sharpness", "budget", "c", "state", "shortcuts")
UnitInterval = Annotated[float, Field(ge=0, le=1)]


class _StrictSchema(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _CurveSchema(_StrictSchema):
    c: list[float]
    score: list[float]


class _ValidationSchema(BaseModel):
    """The entries of the validation summary that are read after loading. Others are allowed."""

    temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None


class _QueryValidationSchema(_ValidationSchema):
    rows: int
    labelled: bool
    plain: float
    debiased: float
    curves: dict[str, _CurveSchema]
    rules: dict[str, dict[str, float]]
    prior: list[UnitInterval] = []
    flagged: dict[str, UnitInterval] = {}


class _ModelOptionsSchema(_StrictSchema):
    prompt: str | None = None
    answers: list[str] | None = None
    scores: list[str] | None = None
    api: str | None = None


class _WordListSchema(_StrictSchema):
    name: str
    families: list[list[str]]


class _DebiaserSchema(_StrictSchema):
    task: dict[str, Any]
    query: str | None = None
    features: str = ""
    sharpness: float | str | None = None
    budget: float | None = None
    c: float | None = None
    state: dict[str, Any] | None = None
    shortcuts: list[ShortcutSchema] | None = None
    ignore: list[str | _WordListSchema] = []
    choices: dict[str, str] = {}
    normalise_first: bool = False
    control_penalty: float = 0
    model: str | None
    fingerprint: str | None = None
    model_options: _ModelOptionsSchema = _ModelOptionsSchema()
    columns: dict[str, str]
    validation: dict[str, Any]
    bias_model: dict[str, Any] | None = None


def save_debiaser_state(state: DebiaserState, path: PathLike) -> None:
    """Write `state` to the debiaser file `path`.

    Raises:
        WorseError: If the validation labels showed that the debiaser makes the model worse.
    """
    if state.regression_message:
        raise WorseError(state.regression_message)
    content: dict[str, Any] = {
        # The files of a custom task are machine-specific paths, and a fitted debiaser needs none.
        "task": {**state.task.to_dict(), "files": {}},
        "model": state.model,
        "columns": state.columns,
        "validation": state.validation_summary,
    }
    optional_content: dict[str, Any] = {
        "ignore": serialize_edits(state.edits),
        "choices": state.choices,
        "fingerprint": state.fingerprint,
        "model_options": state.model_options,
    }
    if correction := state.correction:
        content |= {
            "query": correction.query.name,
            "features": correction.features,
            "control_penalty": correction.control.c,
            **correction.query.to_dict(state.classes),
        }
        if correction.bias_model:
            optional_content["bias_model"] = correction.bias_model.to_dict()
        optional_content["normalise_first"] = correction.normalize_first
    content |= {key: value for key, value in optional_content.items() if value}
    content = _DebiaserSchema(**content).model_dump(exclude_unset=True)
    write_versioned_json(path, "debiaser", _get_min_format_version(state), content)


def _get_min_format_version(state: DebiaserState) -> int:
    text_count = state.task.texts or 1
    if not state.query or text_count > 2 or state.fingerprint or "api" in state.model_options:
        return 4
    if state.edits or state.model_options:
        return max(3, state.query.file_version)
    return max(2 if text_count == 1 else 1, state.query.file_version)


def load_debiaser_state(path: PathLike, *, allow_import: bool) -> DebiaserState:
    """Read a debiaser file of any supported version.

    Args:
        path: The debiaser file.
        allow_import: Whether the bias model may use features that import user code.

    Raises:
        InputError: If the file is invalid, or needs an import and `allow_import` is False.
    """
    content = read_versioned_json(path, "debiaser", DEBIASER_VERSION)
    try:
        content = _migrate_version_3(_migrate_version_2(content))
        state = _deserialize_state(_DebiaserSchema(**content))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"no {error}" if isinstance(error, KeyError) else summarize_error(error)
        if isinstance(error, ValidationError):
            details = error.errors()[0]
            cause = f"{'.'.join(map(str, details['loc']))}: {details['msg']}"
        raise InputError(f"{path} is damaged ({cause}). Fit the debiaser again.") from error
    if state.correction and (bias_model := state.correction.bias_model):
        import_paths = list(filter(is_import_path, bias_model.extractor.feature_names))
        if import_paths and not allow_import:
            raise InputError(
                f"{path} would import and run {', '.join(import_paths)}. If you trust that code, "
                "pass --allow-import (allow_import=True in Python)."
            )
    return state


def _migrate_version_2(content: dict[str, Any]) -> dict[str, Any]:
    """Remove from `content` the purely informational keys of a version 2 guarded query."""
    if content.get("sharpness") != "tolerance":
        return content
    is_active = any(entry["c"] for entry in content["shortcuts"])
    for key in ("c", "tolerance"):
        if is_active and content.get(key) == 0:
            raise ValueError(f"{key} has no effect at the top level: each shortcut has its own c")
    legacy_values = {
        key: content.pop(key, None) for key in ("sharpness", "budget", "c", "tolerance")
    }
    summary = content["validation"] | {"tolerance": legacy_values["tolerance"]}
    return content | {"validation": summary, "normalise_first": True}


def _migrate_version_3(content: dict[str, Any]) -> dict[str, Any]:
    """Remove from `content` the no-op query of a version 3 debiaser that only ignores edits."""
    return content | {"query": None, "state": None} if content.get("query") == "ignore" else content


def _deserialize_state(record: _DebiaserSchema) -> DebiaserState:
    summary_schema = _QueryValidationSchema if record.query else _ValidationSchema
    summary_schema.model_validate(record.validation, strict=True)
    content = record.model_dump()
    state = DebiaserState(
        task=parse_task(record.task),
        model_options=record.model_options.model_dump(exclude_none=True),
        columns=record.columns,
        validation_summary=record.validation,
        choices=record.choices,
        model=record.model,
        fingerprint=record.fingerprint,
    )
    choices = None
    if record.choices:
        field_names = state.task.columns[: state.task.texts]
        choices = ChoiceMapping.from_names(
            parse_choices(record.choices), field_names, state.classes
        )
    correction = _deserialize_correction(record, state) if record.query else None
    query_content = correction.query.to_dict(state.classes) if correction else {}
    for key in QUERY_KEYS:
        if content[key] is not None and key not in query_content:
            raise ValueError(f"{key} has no effect on the query {record.query}")
    edits = validate_and_sort_edits(deserialize_edits(content["ignore"], choices))
    return replace(state, edits=edits, correction=correction)


def _deserialize_correction(record: _DebiaserSchema, state: DebiaserState) -> ScoreCorrection:
    query_class = get_query_class(str(record.query))
    bias_model = None
    if query_class.uses_bias_model:
        bias_model = BiasModel.from_dict(record.bias_model or {})
        if bias_model.classes != state.task.classes:
            raise ValueError("bias_model.classes differs from task.classes")
    return ScoreCorrection(
        query=query_class.from_dict(record.model_dump(), state.classes),
        features=record.features,
        bias_model=bias_model,
        control=ConstantPenaltyQuery().copy_with_strength(record.control_penalty),
        normalize_first=record.normalise_first,
    )
