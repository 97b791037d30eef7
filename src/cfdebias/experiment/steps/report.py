"""The step `report`: tables, figures and pages from the score files."""

from pathlib import Path

from cfdebias.core.storage import write_json
from cfdebias.experiment.records import StampFile
from cfdebias.experiment.report.captions import describe_setup
from cfdebias.experiment.report.manifest import FIGURE_TITLES, TABLE_TITLES, get_output_files
from cfdebias.experiment.report.pages import write_report


def report(directory: Path, output: Path) -> str:
    """Write an experiment's tables, figures and pages.

    Args:
        directory: The experiment's directory, which holds the score files.
        output: The stamp file to write, which lists the tables and figures that could be built.

    Returns:
        A message that points to the summary page.
    """
    write_json(directory / "work" / "caption.json", describe_setup(write_report(directory)))
    written_files = [
        file
        for name in (*TABLE_TITLES, *FIGURE_TITLES)
        for file in get_output_files(name)
        if (directory / file).exists()
    ]
    StampFile.write_stamp(output, unhashed_files=written_files)
    return f"The tables and figures are in {directory}. Start with {directory / 'README.md'}."
