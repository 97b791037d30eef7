"""The inputs of a fit besides the validation rows: its options and its training data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

from cfdebias.core.dataset import TextDataset
from cfdebias.core.tasks import Task

# A comma-separated string, a sequence of names, or None if the option is unspecified.
NameListOption = str | Sequence[str] | None


@dataclass(frozen=True)
class DebiaserOptions:
    """The options of `Debiaser` and `cfdebias fit`, under the names that `Debiaser` documents.

    None means that the user did not specify the option.
    """

    query: str | None = None
    features: str | None = None
    sharpness: str | float | None = None
    budget: float | None = None
    shortcuts: NameListOption = None
    tolerance: float | None = None
    group: NameListOption = None
    keep_probabilities: bool | None = None
    ignore: NameListOption = None
    max_loss: float | None = None

    @classmethod
    def from_attributes(cls, source: object) -> "DebiaserOptions":
        """Copy the options from the attributes of `source`. An empty `group` becomes None."""
        values = {field.name: getattr(source, field.name) for field in fields(cls)}
        return cls(**values | {"group": values["group"] or None})

    def get_specified_names(self, option_names: Sequence[str]) -> list[str]:
        """Return those of `option_names` whose value is not None."""
        return [name for name in option_names if getattr(self, name) is not None]


@dataclass(frozen=True)
class TrainingDataSource:
    """Labeled training rows, which are read only if the query needs them.

    Attributes:
        read_dataset: Reads the rows for a task, including the specified extra columns.
        is_explicit: Whether the rows were passed as `train`, rather than listed in a task file.
    """

    read_dataset: Callable[[Task, Sequence[str]], TextDataset]
    is_explicit: bool
