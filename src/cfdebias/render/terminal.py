"""Tables and paragraphs for a terminal, without control characters that could move its cursor."""

import textwrap
from collections.abc import Sequence

from tabulate import tabulate

TERMINAL_WIDTH = 100


def replace_unprintable(text: str) -> str:
    """Replace each unprintable character of `text` with a space."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_terminal_table(
    headers: Sequence[str], rows: Sequence[Sequence[str]], text_column_count: int = 1
) -> str:
    """Format a table as aligned plain text.

    Args:
        headers: The column names.
        rows: The formatted cells of each row.
        text_column_count: The number of leading columns to left-align. The other columns hold
            numbers, and are right-aligned.
    """
    alignments = ["left"] * text_column_count + ["right"] * (len(headers) - text_column_count)
    cells = [[replace_unprintable(cell) for cell in row] for row in rows]
    return tabulate(cells, headers, "plain", colalign=alignments, disable_numparse=True)


def wrap_paragraph(text: str) -> str:
    """Wrap `text` at `TERMINAL_WIDTH`, replacing its unprintable characters."""
    return textwrap.fill(replace_unprintable(text), TERMINAL_WIDTH)
