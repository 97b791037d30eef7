"""Prompt templates and verbalizers, shared by local and remote models.

A verbalizer is the text that stands for one class in a model's output, as passed to `--answers`.
"""

import re
from collections.abc import Sequence

from cfdebias.core.dataset import get_default_field_names
from cfdebias.core.errors import InputError
from cfdebias.core.scorer import TextRow
from cfdebias.core.tasks import normalize_name

FIELD_PATTERN = re.compile(r"\{([^{}\n]+)\}")
# A slot is a text's index between two private-use characters, which no chat template contains.
SLOT_PATTERN = re.compile("\U0010fffd(\\d+)\U0010fffd")
# If the verbalizers' total probability is lower, the model's output is not one of them.
MIN_VERBALIZER_MASS = 0.1


def compile_template(prompt: str, fields: Sequence[str]) -> str:
    """Replace each `{field}` placeholder in `prompt` by a slot. Other braces are unchanged.

    Args:
        prompt: Value of `--prompt`.
        fields: Names of a row's texts, in order.

    Returns:
        A template for `fill_template`.

    Raises:
        InputError: If `prompt` has no placeholder for one of `fields`.
    """
    field_indices = _build_field_indices(fields)

    def format_slot(match: re.Match[str]) -> str:
        index = field_indices.get(normalize_name(match[1]))
        return match[0] if index is None else f"\U0010fffd{index}\U0010fffd"

    template = FIELD_PATTERN.sub(format_slot, prompt)
    used_indices = set(map(int, SLOT_PATTERN.findall(template)))
    if missing_fields := [f"{{{name}}}" for i, name in enumerate(fields) if i not in used_indices]:
        raise InputError(
            f"--prompt needs {' and '.join(missing_fields)}: each of a row's texts must have a "
            "placeholder. To use other columns, pass their names to --text."
        )
    return template


def fill_template(template: str, row: TextRow) -> str:
    """Put the texts of `row` in the slots of `template`, in one pass so that none is expanded."""
    return SLOT_PATTERN.sub(lambda slot: row[int(slot[1])], template)


def validate_prompt_columns(prompt: str, fields: Sequence[str], columns: Sequence[str]) -> None:
    """Reject a placeholder for a column that is not a text, which would be sent as `{name}`.

    Args:
        prompt: Value of `--prompt`.
        fields: Names of a row's texts.
        columns: Names of all columns of the input.

    Raises:
        InputError: If a placeholder in `prompt` is in `columns` but not in `fields`.
    """
    for name in FIELD_PATTERN.findall(prompt):
        key = normalize_name(name)
        if key not in _build_field_indices(fields) and key in map(normalize_name, columns):
            raise InputError(
                f"--prompt contains {{{name}}}, a column that is not among the text columns. "
                f"Pass --text {','.join([*fields, name])}, or remove it from the prompt."
            )


def validate_verbalizers(verbalizers: Sequence[str]) -> None:
    """Check the value of `--answers`.

    Raises:
        InputError: If there are fewer than two `verbalizers`, one is blank, or all are numbers
            but not in ascending order.
    """
    if len(verbalizers) < 2 or not all(map(str.strip, verbalizers)):
        raise InputError("--prompt needs an answer for each class, such as --answers no,yes.")
    if all(map(str.isdecimal, verbalizers)) and list(verbalizers) != sorted(verbalizers, key=int):
        raise InputError(
            "Pass numeric --answers in ascending order, and reorder --labels to match."
        )


def _build_field_indices(fields: Sequence[str]) -> dict[str, int]:
    """Map `fields`, and the aliases `text` or `first` and `second`, to their indices in a row."""
    return {
        normalize_name(name): index
        for names in (get_default_field_names(len(fields)), fields)
        for index, name in enumerate(names)
    }
