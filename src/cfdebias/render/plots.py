"""The shared matplotlib style of all figures, and functions that lay out and save them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from cfdebias.core.errors import InputError
from cfdebias.core.storage import write_atomically

# The widths of the ACL paper template. At these widths, text prints at the sizes in RC_PARAMS.
COLUMN_WIDTH_INCHES = 3.03
PAGE_WIDTH_INCHES = 6.3
# The Okabe-Ito palette, which color-blind readers can distinguish.
QUERY_COLORS = {
    "plain": "#222222",
    "tie": "#56B4E9",
    "te": "#0072B2",
    "log_te": "#D55E00",
    "guarded": "#009E73",
    "control": "#8A8A8A",
}
# Markers distinguish the queries in grayscale print.
QUERY_MARKERS = {"plain": "o", "tie": "^", "te": "s", "log_te": "D", "guarded": "v"}
# The color and marker of each other query, reused cyclically.
FALLBACK_STYLES = (("#CC79A7", "P"), ("#E69F00", "X"), ("#882255", "<"), ("#999933", ">"))
RC_PARAMS: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1.2,
    "legend.borderaxespad": 0.1,
    "text.parse_math": False,  # a $ in a user-defined name is printed literally
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
}
# Each file format's metadata keys for the caption and the creation date. The date is omitted, so
# that equal scores produce byte-identical files.
METADATA_KEYS_BY_SUFFIX = {
    ".png": ("Description", "Creation Time"),
    ".pdf": ("Subject", "CreationDate"),
    ".svg": ("Description", "Date"),
}


class FigureOutput(NamedTuple):
    """The destination of a figure.

    Attributes:
        paths: The files to write. Each suffix selects a format.
        caption: Stored in each file's metadata, and never drawn in the image.
    """

    paths: list[Path]
    caption: str


@contextmanager
def create_figure(output: FigureOutput, width: float, height: float) -> Iterator[Figure]:
    """Create a figure in the shared style, and save it when the block ends.

    Args:
        output: The files to write and their caption.
        width: The width in inches.
        height: The height in inches.

    Yields:
        An empty figure.

    Raises:
        InputError: If a path in `output` has an unsupported suffix.
    """
    for path in output.paths:
        if path.suffix.lower() not in METADATA_KEYS_BY_SUFFIX:
            raise InputError(
                f"Cannot save a figure as {path}. "
                f"Use one of the extensions {', '.join(METADATA_KEYS_BY_SUFFIX)}."
            )
    with matplotlib.rc_context(RC_PARAMS):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        for path in output.paths:
            caption_key, date_key = METADATA_KEYS_BY_SUFFIX[path.suffix.lower()]
            with write_atomically(path) as temporary_path:
                figure.savefig(
                    temporary_path, dpi=200, metadata={caption_key: output.caption, date_key: None}
                )
            figure.set_layout_engine("none")  # later formats reuse the computed layout


def assign_query_styles(queries: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return the `color` and `marker` of each of `queries`, including user-defined ones."""
    fallback_styles = cycle(FALLBACK_STYLES)
    styles = {}
    for query in queries:
        if query in QUERY_MARKERS:
            color = QUERY_COLORS[query]
            marker = QUERY_MARKERS[query]
        else:
            color, marker = next(fallback_styles)
        styles[query] = {"color": color, "marker": marker}
    return styles


def add_subplot_grid(figure: Figure, subplot_count: int) -> list[Any]:
    """Add `subplot_count` subplots to `figure`, two per row, and return their axes."""
    return [
        figure.add_subplot((subplot_count + 1) // 2, min(subplot_count, 2), index + 1)
        for index in range(subplot_count)
    ]


def add_shared_legend(figure: Figure, column_count: int) -> None:
    """Add one legend of `column_count` columns above `figure`, with each distinct label once."""
    handle_by_label = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        handle_by_label.values(), handle_by_label, loc="outside upper center", ncols=column_count
    )
