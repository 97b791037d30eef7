"""Score records and Markdown tables for the scoreboards."""

from collections.abc import Sequence
from typing import NamedTuple

from tabulate import tabulate


class ScoreRecord(NamedTuple):
    """One accuracy of the removal scoreboard.

    Attributes:
        method: Debiasing method, or `"plain"` for the original model.
        test_set: Name of the split or of its slice.
        row_count: Number of evaluated rows.
        accuracy: Accuracy in percent.
    """

    method: str
    test_set: str
    row_count: int
    accuracy: float


def format_markdown_table(
    rows: Sequence[Sequence[object]], headers: Sequence[str], *, text_column_count: int = 1
) -> str:
    """Format a Markdown table whose cells, unlike those of a report, may contain markup.

    Args:
        rows: Cell values, which are converted with `str`.
        headers: Column titles.
        text_column_count: Number of leading columns to align left. The rest are aligned right.

    Returns:
        The table, without a trailing newline.
    """
    cells = [list(map(str, row)) for row in rows]
    alignments = ["left"] * text_column_count + ["right"] * (len(headers) - text_column_count)
    return tabulate(cells, headers, "pipe", colalign=alignments, disable_numparse=True)
