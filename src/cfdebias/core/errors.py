"""User-facing exceptions, the user-facing warning, and functions that format their messages."""

import difflib
import inspect
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile


class InputError(ValueError):
    """An error that the user can fix. Its message names the location, the cause and the fix.

    Attributes:
        exit_code: The exit code of a command that fails with this error.
        workflow_message: The message for a workflow job, which has settings instead of
            command-line options. By default it is the error's message.
    """

    exit_code = 1

    def __init__(self, *args: object, workflow_message: str | None = None) -> None:
        super().__init__(*args)
        self.workflow_message = workflow_message or str(self)


class WorseError(InputError):
    """The debiased or repaired model is worse than the original model, so it was not saved."""

    exit_code = 3


class UndecidedError(InputError):
    """A verdict needs more data. The message gives the number of labels, rows or calls."""

    exit_code = 4


class InputWarning(UserWarning):
    """The operation continued, but its result may not be what the user intended."""


def warn_user(message: str) -> None:
    """Issue `message` as an `InputWarning`, attributed to the nearest caller outside cfdebias."""
    frames = traceback.walk_stack(inspect.currentframe())
    module_names = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    internal_modules = takewhile(lambda name: name.partition(".")[0] == "cfdebias", module_names)
    warnings.warn(message, InputWarning, stacklevel=1 + len(list(internal_modules)))


def format_unknown_name(kind: str, name: object, valid_names: Iterable[str]) -> str:
    """Format the error message for an unknown name.

    Args:
        kind: What the name denotes, such as `"task"`.
        name: The unknown name.
        valid_names: The names that are accepted.

    Returns:
        A message that lists `valid_names` and suggests the closest match, if there is one.
    """
    choices = list(valid_names)
    close_matches = difflib.get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
    suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    return f"Unknown {kind} {name!r}.{suggestion} Choose from: {', '.join(choices)}."


def validate_known_name(kind: str, name: object, valid_names: Iterable[str]) -> None:
    """Raise an `InputError` for an unknown `kind` unless `name` is in `valid_names`."""
    choices = list(valid_names)
    if name not in choices:
        raise InputError(format_unknown_name(kind, name, choices))


def summarize_error(error: BaseException | str) -> str:
    """Shorten the message of `error`, so that another error message can quote it.

    Returns:
        At most 300 characters of the first line, without a final period. If the message is empty,
        the name of the exception's type.
    """
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300].rstrip(".")


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Exit with the message of an `InputError` that the block raises, without a traceback."""
    try:
        yield
    except InputError as error:
        sys.exit(f"Error: {error}")
