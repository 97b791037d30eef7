"""Options for reading rows and scores, and helpers that suggest options in error messages."""

import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product, takewhile
from typing import Any, Literal

from cfdebias.core.errors import InputError
from cfdebias.core.tasks import Task, normalize_name

GOLD_LABELS_OPTION = "--gold-labels (gold_labels= in Python)"
LABELS_OPTION = "--labels (labels in Python and the workflow)"
SCORES_OPTION = "--scores (scores= in Python)"
# The value of --id that matches rows by their order.
MATCH_BY_POSITION = "position"
# The value of --id that matches rows by a pandas index or by mapping keys, which are not columns.
MATCH_BY_INDEX = "index"


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading rows and scores.

    The columns of a file without a header are named "0", "1" and so on. None means that the value
    is inferred from the data. The last three attributes are internal and have no option.

    Attributes:
        first: Column of the first text of a pair.
        second: Column of the second text of a pair.
        label: Column of the gold labels.
        id: Column by which rows are matched with scores, `MATCH_BY_POSITION` or `MATCH_BY_INDEX`.
        extra_columns: Additional columns to keep in the dataset, as `:<normalized name>`.
        text: Column of each text field.
        scores: Score columns, or the single column that holds a list of scores in each cell.
        labels: Class of each score column.
        gold_labels: Classes that the gold labels stand for.
        choices: For each candidate-answer field, the class that selects it.
        encoding: Text encoding of the files. None means UTF-8.
        fitted_on_logits: Whether the same model's validation scores were logits.
        require_task_columns: Whether to forbid substitutes for the task's text columns.
        expected_scale: Scale of the first output of the same model function.

    Raises:
        InputError: If `encoding` is not a known text encoding.
    """

    first: str | None = None
    second: str | None = None
    label: str | None = None
    id: str | None = None
    extra_columns: tuple[str, ...] = ()
    text: Sequence[str] | None = None
    scores: Sequence[str] | None = None
    labels: Sequence[str] | None = None
    gold_labels: Sequence[str] | None = None
    choices: Mapping[str, str] | None = None
    encoding: str | None = None
    fitted_on_logits: bool = False
    require_task_columns: bool = False
    expected_scale: str | None = None

    def __post_init__(self) -> None:
        """Convert integer column names to strings, and arrays or "a,b" to tuples of strings."""
        for option in ("first", "second", "label", "id"):
            if isinstance(name := getattr(self, option), int):
                object.__setattr__(self, option, str(name))
        for option in ("text", "scores", "labels", "gold_labels"):
            names = getattr(self, option)
            if isinstance(names, int):
                names = [names]
            elif isinstance(names, str):
                names = names.split(",")
            elif isinstance(names, Mapping) and option == "gold_labels":
                names = [f"{label}={name}" for label, name in names.items()]
            if names is not None:
                object.__setattr__(self, option, tuple(map(str, names)))

        try:
            "text".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise InputError(
                f"--encoding {self.encoding} is not a known text encoding. Pass a Python codec "
                "name, such as cp1252."
            ) from error

    @property
    def named_columns(self) -> list[str]:
        """The dataset columns that any option names."""
        names = (
            self.first,
            self.second,
            *(self.text or ()),
            self.label,
            self.id,
            *self.extra_columns,
        )
        return [name for name in names if name is not None]

    def resolve_text_columns(self, columns: Collection[str]) -> "ReadOptions":
        """Undo the split of `text` at commas if the unsplit value is one of `columns`."""
        joined_name = ",".join(self.text or ())
        if "," in joined_name and normalize_name(joined_name) in columns:
            return replace(self, text=[joined_name])
        return self


DEFAULT_READ_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class LoadSpec:
    """A caller's settings and requirements for loading a dataset with its scores.

    Attributes:
        task: The task. None infers the classes from the scores, or else from the gold labels.
        read_options: The user's column and class options.
        label_policy: How gold labels are handled. "needed" drops the unlabeled rows, and so does
            "optional" if any row has a label. The other policies keep every row. With those, a
            label that is not a class is an error ("checked"), a warning ("known") or ignored
            ("unused").
        y: The gold labels, or the name of their column. A column name is moved to
            `read_options.label`.
        saved_column_classes: Class of each score column, as saved from a previous read.
        allow_hard_predictions: Whether to accept predicted classes instead of scores.
    """

    task: Task | None = None
    read_options: ReadOptions = DEFAULT_READ_OPTIONS
    label_policy: Literal["needed", "optional", "checked", "known", "unused"] = "unused"
    y: Any = None
    saved_column_classes: Mapping[str, str] = field(default_factory=dict)
    allow_hard_predictions: bool = False

    def __post_init__(self) -> None:
        # A string that names a class is the label of a single row, not a column name.
        if isinstance(self.y, str) and not (
            self.task and normalize_name(self.y) in self.task.label_by_alias
        ):
            object.__setattr__(self, "read_options", replace(self.read_options, label=self.y))
            object.__setattr__(self, "y", None)


def format_option(option: str, *values: str) -> str:
    """Format `option` with its comma-separated `values`, quoted for a shell."""
    value = ",".join(values).replace(" ", "_")[:20_000]
    return option + ("=" if value.startswith("-") else " ") + shlex.quote(value)


def format_gold_labels_option(label_to_class: Mapping[str, str]) -> str:
    """Format the --gold-labels option that specifies the mapping `label_to_class`."""
    entries: Iterable[str] = label_to_class.values()
    if list(label_to_class) != list(map(str, range(len(label_to_class)))):
        entries = (f"{label.replace(',', '.')}={name}" for label, name in label_to_class.items())
    return format_option("--gold-labels", *entries)


def suggest_classes(names: Sequence[str], classes: Iterable[str]) -> dict[str, str]:
    """Suggest a class for each unrecognized name.

    Args:
        names: Labels or column names that are not classes.
        classes: Candidate classes.

    Returns:
        For each name, the unassigned class with the longest common prefix, or else the next
        unassigned class. Once all classes are assigned, the closest one is reused.
    """

    def get_prefix_length(pair: tuple[str, str]) -> int:
        character_matches = map(str.__eq__, *map(normalize_name, pair))
        # A common prefix of up to two characters counts as no similarity.
        return max(2, sum(takewhile(bool, character_matches)))

    pairs = sorted(product(names, classes), key=get_prefix_length, reverse=True)
    assignments: dict[str, str] = {}
    for name, candidate in pairs:
        if name not in assignments and candidate not in assignments.values():
            assignments[name] = candidate
    closest_classes = dict(reversed(pairs))
    return {name: assignments.get(name, closest_classes[name]) for name in names}


def format_name_list(names: Iterable[str], separator: str = ", ") -> str:
    """Join `names` with `separator` for a message, eliding the middle of more than 12."""
    items = list(names)
    return separator.join(items if len(items) <= 12 else [*items[:10], "…", items[-1]])
