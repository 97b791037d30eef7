"""The `--choices` option: the fields of a row that a judge or a reward model chooses between."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from cfdebias.core.errors import InputError, format_unknown_name
from cfdebias.core.tasks import normalize_name

CHOICES_USAGE_EXAMPLE = "--choices answer_a=A,answer_b=B"


@dataclass(frozen=True)
class ChoiceMapping:
    """The correspondence between candidate fields and the classes that select them.

    Attributes:
        field_indices: The index of each candidate among the row's fields.
        class_indices: The index of the class that selects each candidate, in the same order.
        class_count: The number of classes, including any that select no candidate, such as a tie.
    """

    field_indices: tuple[int, ...]
    class_indices: tuple[int, ...]
    class_count: int

    @classmethod
    def from_names(
        cls, class_by_field: Mapping[str, str], fields: Sequence[str], classes: Sequence[str]
    ) -> Self:
        """Resolve field and class names to indices.

        Args:
            class_by_field: The result of `parse_choices`.
            fields: The dataset's field names.
            classes: The task's class names.

        Raises:
            InputError: If `class_by_field` has a name that is not in `fields` or `classes`.
        """
        return cls(
            field_indices=_find_name_indices("field in --choices", class_by_field, fields),
            class_indices=_find_name_indices(
                "class in --choices", class_by_field.values(), classes
            ),
            class_count=len(classes),
        )


def _find_name_indices(
    kind: str, names: Iterable[str], valid_names: Sequence[str]
) -> tuple[int, ...]:
    """Find each of `names` in `valid_names`, ignoring case and separators."""
    normalized_names = list(map(normalize_name, valid_names))
    indices = []
    for name in names:
        if normalize_name(name) not in normalized_names:
            raise InputError(format_unknown_name(kind, name, valid_names))
        indices.append(normalized_names.index(normalize_name(name)))
    return tuple(indices)


def parse_choices(choices: str | Mapping[str, object]) -> dict[str, str]:
    """Parse the value of `--choices`.

    Args:
        choices: A string such as `"answer_a=A,answer_b=B"`, or the equivalent mapping.

    Returns:
        The name of the class that selects each field, by field name.

    Raises:
        InputError: If there are fewer than two entries, or a name is empty or repeated.
    """
    if isinstance(choices, str):
        entries = [entry.partition("=")[::2] for entry in choices.split(",")]
    else:
        entries = [(str(field), str(class_name)) for field, class_name in choices.items()]
    class_by_field = {field.strip(): class_name.strip() for field, class_name in entries}
    fields = {normalize_name(field) for field in class_by_field if field}
    classes = {normalize_name(class_name) for class_name in class_by_field.values() if class_name}
    if not len(fields) == len(classes) == len(entries) > 1:
        raise InputError(
            "--choices needs two or more fields, each with a different class: "
            f"{CHOICES_USAGE_EXAMPLE}."
        )
    return class_by_field
