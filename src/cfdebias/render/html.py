"""The HTML report page of `audit` and `probe`, which has no scripts and no external resources.

Every string field is plain text, which the template escapes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jinja2

from cfdebias.core.storage import PathLike, write_text
from cfdebias.cues.highlight import HighlightedExample


@dataclass(frozen=True)
class HtmlTable:
    """A table whose first column is text and whose other columns are numbers.

    A long table is initially collapsed.
    """

    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class HtmlFinding:
    """One finding of a report.

    Attributes:
        title: The finding's heading.
        summary: A sentence or two, from which a reader could recompute the metrics.
        estimate: The value and the lower and upper confidence bounds to plot, or None.
        tag: One word that is shown beside the title, such as `"cause"`.
        metrics: Formatted values by label.
        examples: Example rows, with the relevant spans highlighted.
        advice: What `command` does, or why there is no command.
        command: A shell command that addresses the finding.
        details: Additional sentences, which are listed under the summary.
        table: An optional table, which is shown under the metrics.
    """

    title: str
    summary: str
    estimate: tuple[float, float, float] | None = None
    tag: str = ""
    metrics: Mapping[str, str] = field(default_factory=dict)
    examples: Sequence[HighlightedExample] = ()
    advice: str = ""
    command: str = ""
    details: Sequence[str] = ()
    table: HtmlTable | None = None


@dataclass(frozen=True)
class HtmlSection:
    """Findings of one kind. The page shows the overview of every section before any details.

    Attributes:
        title: The section's heading.
        introduction: The paragraph under the heading.
        findings: The findings, in display order.
        axis_label: The quantity that the findings' estimates measure.
        advice: What `command` does, or why there is no command.
        command: A shell command that addresses all the findings together.
        table: An optional table, which is shown under the overview plot.
    """

    title: str
    introduction: str
    findings: Sequence[HtmlFinding] = ()
    axis_label: str = ""
    advice: str = ""
    command: str = ""
    table: HtmlTable | None = None

    @property
    def ticks(self) -> range:
        """Axis ticks at round numbers, which span 0 and every confidence interval."""
        values = [value for finding in self.findings for value in finding.estimate or ()]
        low = min([0, *values])
        high = max([1, *values])
        step = next((step for step in (1, 2, 5, 10, 25) if high - low <= 4 * step), 50)
        return range(step * math.floor(low / step), step * math.ceil(high / step) + 1, step)


@dataclass(frozen=True)
class HtmlPage:
    """A complete report page.

    Attributes:
        title: The document title, such as "Shortcut audit of my-model on dev.csv".
        headline: The main result, which is shown as the top heading.
        sections: The sections, in display order.
        notes: Sentences on what was tested and what could not be tested.
        legend: The definition of each term that the page uses.
    """

    title: str
    headline: str
    sections: Sequence[HtmlSection]
    notes: Sequence[str] = ()
    legend: Mapping[str, str] = field(default_factory=dict)

    def write(self, path: PathLike) -> None:
        """Render the page and write it to `path` atomically."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("cfdebias.render"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        write_text(path, environment.get_template("page.html").render(page=self))
