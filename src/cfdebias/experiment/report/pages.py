"""Writing an experiment's report from its score files: tables, figures and Markdown pages.

The summary page, `README.md`, stays short for an experiment of any size, and links to detail pages.
"""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cfdebias.core.storage import read_json, write_atomically, write_text
from cfdebias.experiment.report import captions, claims, published, summary_table
from cfdebias.experiment.report.extra_tables import EXTRA_TABLE_BUILDERS, should_summarize_groups
from cfdebias.experiment.report.manifest import (
    CAUSAL_GRAPH_FIGURES,
    EXAMPLES_FILE,
    FIGURE_LEGENDS,
    FIGURE_TITLES,
    PAGE_TITLES,
    TABLE_REQUIREMENTS,
    TABLE_TITLES,
    get_output_files,
)
from cfdebias.experiment.report.paper_tables import PAPER_TABLE_BUILDERS
from cfdebias.experiment.report.plots import select_plot_functions
from cfdebias.experiment.report.results import ExperimentResults
from cfdebias.experiment.report.subcases import build_worst_subcases_table
from cfdebias.render.plots import FigureOutput
from cfdebias.render.tables import TEMPLATE_ENVIRONMENT, ReportTable, save_table

# The summary page truncates its lists of tasks, splits and models to this length.
MAX_LISTED_ITEMS = 4
# The names of the tables and figures on each detail page. The claims page is generated.
PAGE_CONTENTS = {
    "tables": PAPER_TABLE_BUILDERS,
    "beyond": ("gains", "tradeoff", "beyond", "significance", "groups", "shortcuts"),
    "analysis": (
        "artifacts",
        "effects",
        "bias_models",
        "atie_by_subcase",
        "subcases",
        *CAUSAL_GRAPH_FIGURES,
    ),
}

PageElement = ReportTable | str  # a table, or the name of a figure


def _render_template(name: str, results: ExperimentResults, **variables: Any) -> str:
    text = TEMPLATE_ENVIRONMENT.get_template(f"{name}.md.j2").render(
        experiment=results.settings.experiment,
        figures=FIGURE_TITLES,
        legends=FIGURE_LEGENDS,
        pages=PAGE_TITLES,
        **variables,
    )
    return re.sub(r"\n{3,}", "\n\n", text).strip() + "\n"


def _render_summary_page(
    results: ExperimentResults,
    cases_by_claim: claims.CasesByClaim,
    tables: Mapping[str, ReportTable],
) -> str:
    notes = (
        captions.get_generated_data_warning(results, results.tasks),
        *captions.collect_notes(results),
    )
    return _render_template(
        "summary",
        results,
        notes=" ".join(filter(None, notes)),
        models=captions.describe_models(results, results.systems, MAX_LISTED_ITEMS),
        training=captions.describe_training(results),
        sizes=captions.format_dataset_sizes(results, results.tasks, MAX_LISTED_ITEMS),
        inference=captions.describe_inference(results, results.tasks),
        overall=claims.summarize_verdicts(cases_by_claim),
        agreement=published.summarize_agreement(published.build_score_comparison_table(results)),
        tables=tables,
        groups=tables.get("groups") if should_summarize_groups(results) else None,
        unwritten={
            _get_table_title(name): requirement
            for name, requirement in TABLE_REQUIREMENTS.items()
            if name not in tables
        },
        reading=summary_table.SUMMARY_CAPTION,
        intervals=captions.describe_intervals(results),
        rule=claims.VERDICT_RULE_NOTE,
        untested=[
            claim.text for claim in claims.CLAIMS if cases_by_claim and claim not in cases_by_claim
        ],
        version=results.provenance.packages["cfdebias"],
    )


def _get_table_title(name: str) -> str:
    return name.replace("table", "Table ") if name in PAPER_TABLE_BUILDERS else TABLE_TITLES[name]


def _render_detail_pages(
    results: ExperimentResults,
    cases_by_claim: claims.CasesByClaim,
    tables: Mapping[str, ReportTable],
    examples: list[dict[str, Any]],
) -> dict[str, str]:
    """Render the Markdown of each page in `PAGE_TITLES`, by page name."""
    comparison_tables = (
        published.build_score_comparison_table(results),
        published.build_gain_comparison_table(results),
    )
    elements: dict[str, PageElement] = {
        name: name for name in (*select_plot_functions(results), *CAUSAL_GRAPH_FIGURES)
    }
    elements |= tables
    if subcases_table := build_worst_subcases_table(results, examples):
        elements["subcases"] = subcases_table
    elements_by_page = {
        page: [elements[name] for name in names if name in elements]
        for page, names in PAGE_CONTENTS.items()
    }
    elements_by_page["claims"] = [
        *claims.build_case_tables(results, cases_by_claim),
        *filter(None, comparison_tables),
    ]
    return {
        page: _render_detail_page(page, results, elements_by_page[page]) for page in PAGE_TITLES
    }


def _render_detail_page(page: str, results: ExperimentResults, elements: list[PageElement]) -> str:
    """Render `page`, stating the setup and the notes of its `elements` once at the top."""
    notes = dict.fromkeys(
        note for element in elements if isinstance(element, ReportTable) for note in element.notes
    )
    return _render_template(
        "page",
        results,
        page=page,
        setting=captions.describe_setup(results),
        notes=notes,
        parts=elements,
    )


def write_report(directory: Path) -> ExperimentResults:
    """Write the figures, tables and pages of an experiment.

    Args:
        directory: Experiment or snapshot that holds the score files, and receives the report.

    Returns:
        The contents of the score files.

    Raises:
        InputError: If a score file is missing or malformed.
    """
    results = ExperimentResults.load(directory)
    write_figures(results, directory)
    write_pages(results, directory)
    return results


def write_figures(results: ExperimentResults, output_directory: Path) -> None:
    """Write the figures of `results` into `output_directory`, and delete those without data."""
    plot_functions = select_plot_functions(results)
    for name, title in FIGURE_TITLES.items():
        paths = [output_directory / file for file in get_output_files(name)]
        if name in plot_functions:
            caption = f"{title}. {FIGURE_LEGENDS[name]} {captions.describe_setup(results)}"
            plot_functions[name](results, FigureOutput(paths, caption))
        elif name in CAUSAL_GRAPH_FIGURES:
            for path in paths:
                with write_atomically(path) as temporary_path:
                    shutil.copyfile(Path(__file__).with_name("figures") / path.name, temporary_path)
        else:
            _remove_stale_outputs(output_directory, name)


def write_pages(results: ExperimentResults, output_directory: Path) -> None:
    """Write the tables and pages of `results` into `output_directory`, and delete empty tables."""
    cases_by_claim = claims.evaluate_claims(results)
    all_tables = {
        "claims": claims.build_claims_table(results, cases_by_claim),
        "summary": summary_table.build_summary_table(results),
    }
    for name, build_table in (PAPER_TABLE_BUILDERS | EXTRA_TABLE_BUILDERS).items():
        all_tables[name] = build_table(results)
    written_tables = {}
    for name, table in all_tables.items():
        if table and table.data_rows:
            save_table(table, output_directory / "tables" / name)
            written_tables[name] = table
        else:
            _remove_stale_outputs(output_directory, name)
    examples_path = output_directory / EXAMPLES_FILE
    examples = read_json(examples_path) if examples_path.exists() else []
    for name, text in _render_detail_pages(
        results, cases_by_claim, written_tables, examples
    ).items():
        write_text(output_directory / "pages" / f"{name}.md", text)
    write_text(
        output_directory / "README.md",
        _render_summary_page(results, cases_by_claim, written_tables),
    )


def _remove_stale_outputs(output_directory: Path, name: str) -> None:
    """Delete the files of `name` from a run with other settings, which would look current."""
    for file in get_output_files(name):
        (output_directory / file).unlink(missing_ok=True)
