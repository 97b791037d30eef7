"""Normalization of the public API's arguments, which users may pass in several forms."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from cfdebias.core.choices import parse_choices
from cfdebias.core.tasks import Task, load_task
from cfdebias.debias.options import NameListOption
from cfdebias.io import ReadOptions

LIST_OPTIONS = ("scores", "labels", "gold_labels")


class CommonOptions(TypedDict, total=False):
    """The keyword arguments that `audit`, `probe`, `repair` and `compare` share.

    Attributes:
        task: A built-in task or a task file. By default the classes are the model's.
        text: The text columns, in the order in which the model receives them.
        first: The column of a pair's premise, evidence or first question.
        second: The column of a pair's hypothesis, claim or second question.
        label: The column of the gold labels.
        id: The column that joins the scores to the rows.
        gold_labels: The classes that the gold labels 0, 1, … stand for.
        choices: For a judge: the class that selects each field that holds a candidate answer.
        encoding: The encoding of the input files. The default is UTF-8.
        scores: The columns that hold the scores, or the one output of a multi-label model to use.
        labels: The class of each output, if the outputs have no names.
        precision: "auto" (which is fp32), "fp32" or "bf16".
        trust_remote_code: Whether the model may run the Python code in its repository.
        allow_import: Whether the model or features that a debiaser file names may be imported.
        prompt: For a generative model: a template with a {name} placeholder for each field.
        answers: For a generative model: the response that stands for each class.
        api: The URL of an OpenAI-compatible chat server that runs the model.
        concurrency: The maximum number of concurrent requests to `api`.
        cache: A file that stores the model's outputs for later calls.
    """

    task: str | Path | None
    text: NameListOption
    first: str | None
    second: str | None
    label: str | None
    id: str | None
    gold_labels: NameListOption
    choices: str | Mapping[str, str] | None
    encoding: str | None
    scores: NameListOption
    labels: NameListOption
    precision: str
    trust_remote_code: bool
    allow_import: bool
    prompt: str | None
    answers: NameListOption
    api: str | None
    concurrency: int | None
    cache: str | Path | None


def to_name_tuple(names: Any) -> tuple[str, ...] | None:
    """Convert `names`, a single name or an iterable, to a tuple of strings. None stays None."""
    if names is None:
        return None
    return (names,) if isinstance(names, str) else tuple(map(str, names))


def parse_name_list(names: Any) -> tuple[str, ...] | None:
    """Convert `names`, a comma-separated string or an iterable, to a tuple. None stays None."""
    return to_name_tuple(map(str.strip, names.split(",")) if isinstance(names, str) else names)


def resolve_task(task: str | Path | Task | None) -> Task | None:
    """Load `task` if it is a name or a path, and otherwise return it unchanged."""
    return task if task is None or isinstance(task, Task) else load_task(task)


def build_read_options(option_values: Mapping[str, Any]) -> ReadOptions:
    """Build `ReadOptions` from the values that a user passed.

    Args:
        option_values: Values by field name of `ReadOptions`, except that the key for
            `extra_columns` is "keep". A list may be a comma-separated string.

    Returns:
        The options, with the lists and `choices` parsed.
    """
    field_values = dict(option_values)
    field_values["extra_columns"] = to_name_tuple(field_values.pop("keep", None)) or ()
    for name in LIST_OPTIONS:
        if not isinstance(value := option_values.get(name), Mapping):
            field_values[name] = parse_name_list(value)
    if choices := option_values.get("choices"):
        field_values["choices"] = parse_choices(choices)
    return ReadOptions(**field_values)


def resolve_probs_and_labels(probs: Any, y: Any) -> tuple[Any, Any]:
    """Detect gold labels in the position of `probs`, where scikit-learn's `fit(X, y)` puts them.

    Args:
        probs: The second positional argument of a `Debiaser` method.
        y: The third argument.

    Returns:
        `(None, probs)` if `y` is None and `probs` has one name or integer per row, which cannot
        be scores. Otherwise `(probs, y)`.
    """
    if y is not None or probs is None or isinstance(probs, str | Path | Mapping):
        return probs, y
    if isinstance(probs, list | tuple):
        values = probs
    elif getattr(probs, "ndim", None) == 1:
        values = probs.tolist()
    else:
        return probs, y
    if len(values) and all(map(_is_label, values)):
        return None, probs
    return probs, y


def _is_label(value: Any) -> bool:
    """Return whether `value` is a name, an integer, or a missing label (None or NaN)."""
    if isinstance(value, float | np.floating):
        return bool(value != value or float(value).is_integer())
    return value is None or isinstance(value, str | int | np.integer | np.bool_)
