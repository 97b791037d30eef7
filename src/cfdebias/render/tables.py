"""Report tables, and their rendering as Markdown, CSV, LaTeX and HTML.

Text is escaped in every format, so that it is never interpreted as markup. LaTeX and HTML use
templates, because neither tabulate nor pandas' Styler can write a heading that spans a whole row.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from tabulate import tabulate

from cfdebias.core.storage import write_text
from cfdebias.io import write_rows

SIGNED_FORMAT = "+.2f"
HTML_COLUMNS_PER_PART = 6  # numeric columns in each part of a wide HTML table
LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "{*}", '"': "''"},
    **{"±": r"$\pm$", "↑": r"$\uparrow$", "↓": r"$\downarrow$", "→": r"$\to$", "×": r"$\times$"},
    **{"†": r"$^\dagger$", "–": "--", "−": "$-$", "’": "'", "…": r"\dots{}"},
}


@dataclass(frozen=True)
class NumericCell:
    """A table cell that holds a number.

    Attributes:
        mean: The value, which is usually a mean over seeds.
        sd: The standard deviation, or None to omit it.
        marker: A suffix of the value, such as a significance star.
        format_spec: The format specification of the numbers.
        interval: The lower and upper confidence bounds, or None to omit them.
    """

    mean: float
    sd: float | None = None
    marker: str = ""
    format_spec: str = ".2f"
    interval: tuple[float, float] | None = None

    @classmethod
    def from_values(
        cls, values: Any, marker: str = "", format_spec: str = ".2f"
    ) -> "NumericCell | None":
        """Summarize `values` by their mean and sample standard deviation.

        Returns:
            The cell, or None if `values` is empty. A single value has no standard deviation.
        """
        if not len(values):
            return None
        sd = float(np.std(values, ddof=1)) if len(values) > 1 else None
        return cls(float(np.mean(values)), sd, marker, format_spec)

    def __str__(self) -> str:
        mean, sd = self.format_mean_and_sd()
        interval = f" [{', '.join(self.format_interval_bounds())}]" if self.interval else ""
        return mean + self.marker + (f" ± {sd}" if sd else "") + interval

    def format_mean_and_sd(self) -> tuple[str, str]:
        """Format `mean` and `sd`. The latter has no sign, and is "" if it is None."""
        sd = "" if self.sd is None else format(self.sd, self.format_spec.lstrip("+"))
        return self._format_value(self.mean), sd

    def format_interval_bounds(self) -> list[str]:
        """Format the two bounds of `interval`, or return an empty list if it is None."""
        return [self._format_value(bound) for bound in self.interval or ()]

    def _format_value(self, value: float) -> str:
        """Format `value` with the `z` option added, so that it never prints as negative zero."""
        return format(value, self.format_spec.replace(".", "z.", 1).replace(",z", "z,"))


TableCell = NumericCell | str | None
# A row that is a string is a section heading, or a horizontal rule if the string is empty.
TableRow = Sequence[TableCell] | str


@dataclass(frozen=True)
class ReportTable:
    """A table of results, independent of its output format.

    A report page prints `setup_description` and `notes` once for all its tables. A table in a
    standalone file includes them in its caption.

    Attributes:
        title: The table's title.
        caption: The explanation that is specific to this table.
        columns: The group heading and the name of each column. The group may be "".
        rows: Data rows, section headings and horizontal rules.
        setup_description: The data, models and seeds of the results.
        notes: Explanations of notation, such as the meaning of a star.
    """

    title: str
    caption: str
    columns: Sequence[tuple[str, str]]
    rows: Sequence[TableRow]
    setup_description: str = ""
    notes: Sequence[str] = ()

    @property
    def full_caption(self) -> str:
        """The caption for a standalone file, which includes `notes` and `setup_description`."""
        return " ".join(filter(None, (self.caption, *self.notes, self.setup_description)))

    @property
    def headers(self) -> list[str]:
        """Each column's name, prefixed by its group heading."""
        return [f"{group} {name}".strip() for group, name in self.columns]

    @property
    def data_rows(self) -> list[Sequence[TableCell]]:
        """The rows that are neither section headings nor horizontal rules."""
        return [row for row in self.rows if not isinstance(row, str)]

    def get_numeric_column_mask(self) -> list[bool]:
        """Return, for each column, whether it contains a `NumericCell`."""
        data_rows = self.data_rows
        return [
            any(isinstance(row[index], NumericCell) for row in data_rows)
            for index in range(len(self.columns))
        ]


class ColumnGroupSpan(NamedTuple):
    """The inclusive range of columns under one group heading, numbered from 1."""

    group: str
    first_column: int
    last_column: int


def _format_plain_cell(cell: TableCell) -> str:
    return "–" if cell is None else str(cell)


def escape_markdown(text: str) -> str:
    """Escape the Markdown syntax in `text`, and collapse its whitespace.

    An underscore inside a word is not markup, so it stays unescaped to keep the source readable.
    """
    escaped = re.sub(r"[\\`*\[\]<>|#$~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return " ".join(escaped.split())


def _format_markdown_cell(cell: TableCell) -> str:
    """Format `cell` so that a line can break before a confidence interval, but not inside it."""
    text = escape_markdown(_format_plain_cell(cell))
    return text.replace(", ", ",\N{NO-BREAK SPACE}") if isinstance(cell, NumericCell) else text


def render_markdown_grid(
    table: ReportTable, format_cell: Callable[[TableCell], str] = _format_markdown_cell
) -> str:
    """Render `table` as Markdown without title or caption, applying `format_cell` to each cell."""
    rows = [
        [f"*{escape_markdown(row)}*", *[""] * (len(table.columns) - 1)]
        if isinstance(row, str)
        else list(map(format_cell, row))
        for row in filter(None, table.rows)
    ]
    headers = list(map(escape_markdown, table.headers))
    alignments = [
        "right" if is_numeric else "left" for is_numeric in table.get_numeric_column_mask()
    ]
    return tabulate(rows, headers, "pipe", colalign=alignments, disable_numparse=True) + "\n"


def render_markdown(table: ReportTable) -> str:
    """Render `table` as a Markdown file. Scripts may parse it, so it has no no-break spaces."""
    grid = render_markdown_grid(table, lambda cell: escape_markdown(_format_plain_cell(cell)))
    return f"**{escape_markdown(table.title)}.** {escape_markdown(table.full_caption)}\n\n{grid}"


def build_csv_rows(table: ReportTable) -> list[list[Any]]:
    """Convert `table` to CSV rows in which every number can be parsed as a number.

    Returns:
        The header row, and then the data rows. Standard deviations, markers, confidence bounds and
        section headings have separate columns, if they occur. The last column holds the caption,
        in the first data row.
    """
    records = []
    section = ""
    for row in table.rows:
        if isinstance(row, str):
            section = row or section
            continue
        record = {"section": section}
        for header, cell in zip(table.headers, row, strict=True):
            if isinstance(cell, NumericCell):
                mean, sd = (text.replace(",", "").lstrip("+") for text in cell.format_mean_and_sd())
                record |= {header: mean, f"{header} sd": sd, f"{header} mark": cell.marker.strip()}
                for suffix, bound in zip(
                    ("low", "high"), cell.format_interval_bounds(), strict=False
                ):
                    record[f"{header} {suffix}"] = bound.lstrip("+")
            else:
                record[header] = cell or ""
        records.append(record)
    optional_columns = [
        *(f"{header} {suffix}" for suffix in ("sd", "mark") for header in table.headers),
        *(f"{header} {suffix}" for header in table.headers for suffix in ("low", "high")),
        "section",
    ]
    columns = table.headers + [
        column for column in optional_columns if any(record.get(column) for record in records)
    ]
    data_rows = [[record.get(column, "") for column in columns] for record in records]
    captions = [f"{table.title}. {table.full_caption}", *[""] * (len(data_rows) - 1)]
    return [
        [*columns, "caption"],
        *([*row, caption] for row, caption in zip(data_rows, captions, strict=True)),
    ]


def escape_latex(text: str) -> str:
    """Escape `text` for LaTeX. A character that pdflatex's default fonts lack becomes `U+XXXX`."""

    def escape_character(character: str) -> str:
        is_supported = " " <= character <= "~" or (
            "À" <= character <= "ÿ" and character not in "ÐÞðþ÷"
        )
        return LATEX_ESCAPES.get(
            character, character if is_supported else f"U+{ord(character):04X}"
        )

    return "".join(map(escape_character, " ".join(text.split())))


def _format_latex_value(value: TableCell | int) -> str:
    """Format and escape `value`. The LaTeX template applies this to every value that it prints."""
    if isinstance(value, NumericCell):
        mean, sd = value.format_mean_and_sd()
        uncertainty = rf"\,{{\scriptsize$\pm${sd}}}" if sd else ""
        if value.interval:
            uncertainty += rf"\,{{\scriptsize[{', '.join(value.format_interval_bounds())}]}}"
        return (
            mean.replace("-", "$-$") + escape_latex(value.marker) + uncertainty.replace("-", "$-$")
        )
    return str(value) if isinstance(value, int) else escape_latex(_format_plain_cell(value))


TEMPLATE_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("cfdebias.render"),
    autoescape=jinja2.select_autoescape(["html.j2"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATE_ENVIRONMENT.filters |= {
    "plain": _format_plain_cell,
    "text": escape_markdown,
    "grid": render_markdown_grid,
}
LATEX_ENVIRONMENT = TEMPLATE_ENVIRONMENT.overlay(
    block_start_string="<%",
    block_end_string="%>",
    variable_start_string="<<",
    variable_end_string=">>",
    comment_start_string="<#",
    comment_end_string="#>",
    finalize=_format_latex_value,
)


def render_latex(table: ReportTable) -> str:
    r"""Render `table` as a LaTeX file that works both standalone and with `\input`."""
    spans = []
    for group, columns in groupby(enumerate(table.columns, 1), lambda column: column[1][0]):
        column_numbers = [number for number, _ in columns]
        spans.append(ColumnGroupSpan(group, column_numbers[0], column_numbers[-1]))
    # LaTeX prints the table number itself, so it is removed from the title.
    match = re.fullmatch(r"Table (\d+): (.*)", table.title)
    return LATEX_ENVIRONMENT.get_template("table.tex.j2").render(
        table=table,
        spans=spans,
        number=int(match[1]) if match else None,
        title=match[2] if match else table.title,
    )


def render_html_table(table: ReportTable) -> str:
    """Render `table` as an HTML file.

    A wide table is split into parts, each of which repeats the text columns that label the rows.
    """
    numeric_mask = table.get_numeric_column_mask()
    column_count = len(table.columns)
    indices = range(column_count)
    label_count = numeric_mask.index(True) if any(numeric_mask) else column_count
    is_wide = column_count - label_count > 1.5 * HTML_COLUMNS_PER_PART
    part_width = HTML_COLUMNS_PER_PART if is_wide else column_count
    parts = [
        [*indices[:label_count], *indices[start : start + part_width]]
        for start in indices[label_count::part_width] or [label_count]
    ]
    return TEMPLATE_ENVIRONMENT.get_template("table.html.j2").render(
        table=table, parts=parts, numeric=numeric_mask
    )


def save_table(table: ReportTable, path_stem: Path) -> None:
    """Write `table` to `path_stem` with each of the suffixes .md, .tex, .html and .csv."""
    write_text(path_stem.with_suffix(".md"), render_markdown(table))
    write_text(path_stem.with_suffix(".tex"), render_latex(table))
    write_text(path_stem.with_suffix(".html"), render_html_table(table))
    write_rows(path_stem.with_suffix(".csv"), build_csv_rows(table))
