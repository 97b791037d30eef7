"""Progress bars on standard error, which appear only after a delay."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

ProgressCallback = Callable[[int], object]  # receives the number of newly completed units
_is_bar_active = ContextVar("is_bar_active", default=False)


@contextmanager
def show_progress_bar(description: str, total: int | None = None) -> Iterator[Any]:
    """Show a progress bar for the duration of the block.

    On a terminal, the bar appears after 2 seconds and is erased at the end. In a log file, it is
    updated at most every 20 seconds. A bar that is nested in another bar's block is hidden.

    Args:
        description: The text before the bar.
        total: The total number of rows, or None if it is unknown.

    Yields:
        The `tqdm` bar.
    """
    delay, min_interval = (2, 0.2) if sys.stderr.isatty() else (20, 20)
    is_nested = _is_bar_active.get()
    with tqdm(
        desc=description,
        total=total,
        unit=" rows",
        leave=False,
        disable=is_nested,
        delay=delay,
        mininterval=min_interval,
        maxinterval=60,
    ) as bar:
        _is_bar_active.set(True)
        try:
            yield bar
        finally:
            _is_bar_active.set(is_nested)


def scale_progress_to_rows(
    progress: ProgressCallback, row_count: int, unit_count: int
) -> ProgressCallback:
    """Adapt a callback that counts rows to one that counts other units, such as tokens.

    The longest rows run first, so counting rows would overestimate the remaining time at the start.

    Args:
        progress: The callback that counts rows.
        row_count: The total number of rows.
        unit_count: The total number of units.

    Returns:
        A callback that takes a number of units, and reports the same fraction of `row_count`.
    """
    completed_count = 0

    def report_units(increment: int) -> None:
        nonlocal completed_count
        reported_row_count = completed_count * row_count // unit_count
        completed_count += increment
        progress(completed_count * row_count // unit_count - reported_row_count)

    return report_units
