"""The report's pages and table files, for experiments of several shapes."""

import re
import shutil
from dataclasses import replace

import pandas as pd
import pytest

from cfdebias.cli import main
from cfdebias.experiment.config_entries import SystemConfig
from cfdebias.experiment.report import captions
from cfdebias.experiment.report.manifest import (
    ARTIFACTS_FILE,
    AUDIT_FILE,
    CAUSAL_GRAPH_FIGURES,
    FIGURE_TITLES,
    FOLDS_FILE,
    SCORE_FILES,
    TABLE_TITLES,
)
from cfdebias.experiment.report.pages import write_figures, write_pages
from cfdebias.experiment.report.results import ExperimentResults
from tests.helpers.data import REPOSITORY_ROOT, count_words_outside_tables
from tests.helpers.experiment_results import (
    DATA_NOTE,
    LAPTOP_DIRECTORY,
    build_single_task_results,
    filter_laptop_results,
    load_laptop_results,
)

REFERENCE_DIRECTORIES = sorted(
    path.parent for path in REPOSITORY_ROOT.glob("results/reference/*/scores.csv")
)


def build_grid_results():
    """Build results with sixty custom systems, whose full description exceeds 800 words."""
    overrides = {"learning_rate": {"default": 1e-4}, "epochs": 2, "batch_size": 16, "warmup": 0.1}
    systems = {
        f"focal_{gamma}": SystemConfig(method="focal", params={"gamma": gamma}, **overrides)
        for gamma in range(60)
    }
    results = filter_laptop_results("task == 'mnli' and method == 'baseline'", systems=systems)
    scores = results.scores.query("group == '' and seed == 1")
    results = replace(
        results, scores=pd.concat([scores.assign(method=name) for name in ("baseline", *systems)])
    )
    assert len(captions.describe_setup(results).split()) > 800
    return results


def build_results_without_challenge_set():
    results = filter_laptop_results("task == 'mnli' and method == 'poe' and split != 'hans'")
    tasks = [results.provenance.tasks[0] | {"challenges": []}]
    return replace(results, provenance=results.provenance.model_copy(update={"tasks": tasks}))


def list_pages(directory):
    return [directory / "README.md", *directory.glob("pages/*")]


RESULTS_BUILDERS = {
    "every task": lambda: filter_laptop_results("task == task", task_count=3),
    "one task": build_single_task_results,
    "a grid": build_grid_results,
    "no challenge set": build_results_without_challenge_set,
}


@pytest.fixture(scope="module", params=RESULTS_BUILDERS)
def report_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    write_pages(RESULTS_BUILDERS[request.param](), directory)
    return directory


def test_summary_page_is_short_and_starts_with_note_and_verdicts(report_directory):
    page = (report_directory / "README.md").read_text()
    assert count_words_outside_tables(page) <= 800
    introduction = page[: page.index("| Claim")]
    assert DATA_NOTE in introduction
    assert count_words_outside_tables(introduction) <= 200


@pytest.mark.parametrize("path", sorted(REPOSITORY_ROOT.glob("results/reference/*/README.md")))
def test_committed_summary_page_is_short(path):
    assert count_words_outside_tables(path.read_text()) <= 800


def test_write_pages_states_setup_once_per_file(report_directory):
    for path in [*list_pages(report_directory), *report_directory.glob("tables/*")]:
        text = path.read_text()
        assert (text.count(DATA_NOTE), text.count("dev-mm 9,832")) == (1, 1), path.name
        assert text.count("standard deviation over seeds") <= 1


def test_write_pages_omits_empty_tables_and_lists_their_requirements(report_directory):
    summary_page = (report_directory / "README.md").read_text()
    requirements = summary_page.partition("## Tables not written")[2]
    table_paths = list(report_directory.glob("tables/*"))
    table_names = {path.stem for path in table_paths}
    assert len(table_paths) == 4 * len(table_names)
    for name in table_names:
        assert pd.read_csv(report_directory / f"tables/{name}.csv").iloc[0, :-1].notna().any(), name
    assert requirements.count("** It needs ") == len(TABLE_TITLES) - len(table_names) > 0
    has_table_3_requirement = "**Table 3.** It needs a model under hub" in requirements
    assert has_table_3_requirement == ("table3" not in table_names)


def test_write_pages_and_figures_remove_stale_outputs(tmp_path):
    write_pages(load_laptop_results(), tmp_path)
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/gains.png").touch()
    assert len(list(tmp_path.glob("tables/table7.*"))) == 4
    write_pages(build_results_without_challenge_set(), tmp_path)
    write_figures(build_results_without_challenge_set(), tmp_path)
    assert not list(tmp_path.glob("tables/table7.*"))
    assert {path.stem for path in tmp_path.glob("figures/*")} == {"scores", *CAUSAL_GRAPH_FIGURES}


def test_write_pages_has_no_broken_links(report_directory):
    for path in list_pages(report_directory):
        for target in re.findall(r"(?<!\\)\]\(([^)]+)\)", path.read_text()):
            if figure_match := re.fullmatch(r"(?:\.\./)?figures(?:/(\w+)\.png)?", target):
                assert figure_match[1] in (None, *FIGURE_TITLES)
            else:
                assert target in SCORE_FILES or (path.parent / target).exists()


def test_write_pages_has_no_cells_for_absent_tasks(tmp_path):
    write_pages(build_single_task_results(), tmp_path)
    text = "".join(path.read_text() for path in list_pages(tmp_path))
    assert not re.search(r"\|[^\n]*(FEVER|PAWS|not tested)", text)
    assert "## Table 3" not in text
    assert "Not tested: Queries help existing models; IPW is" in text


@pytest.mark.parametrize("directory", REFERENCE_DIRECTORIES, ids=lambda directory: directory.name)
def test_write_pages_reproduces_committed_report(tmp_path, directory):
    for name in (*SCORE_FILES, ARTIFACTS_FILE, AUDIT_FILE, FOLDS_FILE):
        if (directory / name).exists():
            shutil.copy(directory / name, tmp_path)
    write_pages(ExperimentResults.load(tmp_path), tmp_path)
    for path in [*list_pages(directory), *directory.glob("tables/*")]:
        assert (tmp_path / path.relative_to(directory)).read_text() == path.read_text()
    expected_names = {path.name for path in directory.glob("tables/*")}
    assert {path.name for path in tmp_path.glob("tables/*.md")} == expected_names


def test_report_command_needs_neither_folds_nor_audit(tmp_path):
    for name in SCORE_FILES:
        shutil.copy(LAPTOP_DIRECTORY / name, tmp_path)
    assert main(["report", str(tmp_path)]) == 0
    assert len(list(tmp_path.glob("figures/*"))) == 2 * len(FIGURE_TITLES)
    assert "do not pair the rows" in (tmp_path / "README.md").read_text()
