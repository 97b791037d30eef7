"""The experiment `paper`, from downloads to Tables 1–7, with small models and few rows."""

import json
import os
import re
import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cfdebias.datasets import demo, splits
from tests.helpers.data import REPOSITORY_ROOT
from tests.helpers.publishers import ROW_COUNT, rewrite_task_sources, run_mock_hub_server
from tests.helpers.workflow import read_workflow_scores, run_workflow

CONDA_PREFIX = os.environ.get("CFDEBIAS_TEST_CONDA")  # built from envs/conda.yaml
SUBCASE_COUNT = len(demo.NLI_CHALLENGE_TEMPLATES)  # in the server's mock of HANS
HUB_MODELS = [
    "ishan/bert-base-uncased-mnli",
    "FacebookAI/roberta-large-mnli",
    "facebook/bart-large-mnli",
]


def mark_paper_test(test):
    """Mark `test` as a workflow test on the worker that has the fixture `paper_results`."""
    return pytest.mark.workflow(pytest.mark.xdist_group("paper")(test))


@pytest.fixture(scope="module")
def paper_results(tmp_path_factory):
    """The output directory of a run in a copy of the checkout, whose tasks use a local server.

    Without a conda environment there is no spaCy, so the run then uses `entities=rule`.
    """
    directory = tmp_path_factory.mktemp("paper")
    for name in ("src", "workflow", "envs", "profiles"):
        shutil.copytree(REPOSITORY_ROOT / name, directory / name)
    for name in ("Snakefile", "config.yaml"):
        shutil.copy(REPOSITORY_ROOT / name, directory)
    config_args = ["--config", "experiment=paper", "seeds=[1]", "allow_cpu=true", "threads=1"]
    with run_mock_hub_server(directory / "server") as server:
        for file in directory.glob("src/cfdebias/core/built_in_tasks/*.toml"):
            rewrite_task_sources(server, file)
        environment = {**server.environment, "PYTHONPATH": str(directory / "src")}
        environment["CUDA_VISIBLE_DEVICES"] = ""
        if CONDA_PREFIX:
            config_args = ["--sdm", "conda", *config_args]
            link_conda_environment(directory, config_args, environment)
        else:
            config_args.append("entities=rule")
        run_workflow(directory, *config_args, **environment)
    return directory / "results/paper"


def link_conda_environment(directory, config_args, environment):
    """Link `CONDA_PREFIX` at the path where Snakemake would otherwise build the environment."""
    output = run_workflow(directory, "--list-conda-envs", *config_args, **environment)
    link = directory / re.search(r"conda\.yaml\t.*\t(.*)", output)[1]
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(Path(CONDA_PREFIX).resolve())
    link.with_suffix(".env_setup_done").touch()


def read_table(paper_results, number):
    """Read table `number`, without the columns that only its CSV format has."""
    cells = pd.read_csv(paper_results / f"tables/table{number}.csv")
    return cells.filter(regex=r"^(?!caption$|section$|.* (sd|mark)$)")


@mark_paper_test
def test_paper_table1_has_twelve_rows_and_seven_columns(paper_results):
    table = read_table(paper_results, 1).set_index("Method").iloc[:12]
    methods = ("Baseline", "Reweighting", "PoE", "Conf-Reg")
    assert list(table.index) == [
        method + query for method in methods for query in ("", " + TIE", " + TE")
    ]
    split_titles = ["dev-mm", "HANS", "dev", "symm v1", "symm v2", "dev", "PAWS"]
    assert [name.partition(") ")[2] for name in table] == split_titles
    assert table.notna().all(axis=None)
    row_filter = "method == 'poe' and split == 'hans' and query == 'plain' and metric == 'accuracy'"
    expected = (
        read_workflow_scores(paper_results.parents[1], "paper").query(row_filter)["value"].item()
    )
    assert table.loc["PoE", "MNLI (acc) HANS"] == pytest.approx(expected, abs=0.006)


@mark_paper_test
@pytest.mark.parametrize(
    ("number", "shape"),
    [(2, (18, 8)), (3, (9, 3)), (5, (3, 3)), (6, (16, 8)), (7, (SUBCASE_COUNT, 13))],
)
def test_paper_tables_have_published_shapes_and_no_missing_cell(paper_results, number, shape):
    assert read_table(paper_results, number).shape == shape
    assert read_table(paper_results, number).notna().all(axis=None)


@mark_paper_test
def test_paper_datasets_come_from_first_working_source(paper_results):
    sources = read_table(paper_results, 4)["Source"].str.rpartition("/")[2]
    assert sources.tolist() == [
        *(["multi_nli"] * 3 + ["heuristics_evaluation_set.txt"]),
        *(["fever_gold_evidence"] * 2 + ["fever.dev.jsonl?dl=1"]),
        *("fever_symmetric_generated.jsonl", "fever_symmetric_test.jsonl"),
        *(["glue"] * 3 + ["dev_and_test.tsv"]),
    ]
    assert "a substitute for the paper's file" in (paper_results / "tables/table1.md").read_text()
    paws = splits.read_prepared_split(next(paper_results.parent.glob("_shared/sources/qqp/paws-*")))
    assert [text[-5:] for row in paws.get_texts() for text in row] == [" café"] * 2 * ROW_COUNT


@mark_paper_test
def test_paper_records_revision_of_each_hub_model(paper_results):
    assert read_table(paper_results, 3)["Model"][::3].tolist() == HUB_MODELS
    models = json.loads((paper_results / "provenance.json").read_text())["models"]
    assert all(len(models[name]["revision"]) == 40 for name in HUB_MODELS)


@mark_paper_test
@pytest.mark.skipif(
    not CONDA_PREFIX, reason="needs conda, and an environment in CFDEBIAS_TEST_CONDA"
)
def test_paper_jobs_run_in_conda_environment_with_spacy(paper_results):
    packages = json.loads((paper_results / "provenance.json").read_text())["packages"]
    pinned_versions = read_conda_pins()
    assert all(
        packages[name] == pinned_versions[name] for name in ("spacy", "transformers", "pandas")
    )
    models = [
        file.read_text() for file in paper_results.parent.glob("_shared/bias_models/fever/*.json")
    ]
    assert any("spacy_entity_overlap" in model for model in models)


def parse_pins(lines):
    """Return the version, or the range, of each package in the requirement `lines`."""
    matches = (re.match(r"([\w.-]+) ?=*(.*)", line) for line in lines if not line.startswith("#"))
    return {canonicalize_name(pin[1]): pin[2] for pin in matches}


def read_conda_pins():
    *packages, pip = yaml.safe_load((REPOSITORY_ROOT / "envs/conda.yaml").read_text())[
        "dependencies"
    ]
    pypi_names = {"pytorch": "torch", "matplotlib-base": "matplotlib"}
    return {
        pypi_names.get(name, name): pin
        for name, pin in parse_pins([*packages, *pip["pip"]]).items()
    }


def test_environments_pin_each_dependency_within_its_range():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    pip_pins = parse_pins((REPOSITORY_ROOT / "envs/requirements.txt").read_text().splitlines())
    conda_pins = read_conda_pins()
    for requirement in map(Requirement, project["dependencies"]):
        assert pip_pins[requirement.name] in requirement.specifier, requirement
    job_requirements = [*project["dependencies"], *project["optional-dependencies"]["spacy"]]
    job_requirements = [
        requirement
        for requirement in map(Requirement, job_requirements)
        if "snakemake" not in requirement.name
    ]
    for requirement in job_requirements:
        pin = conda_pins.pop(requirement.name)
        assert requirement.specifier == pin if pin[0] == ">" else pin in requirement.specifier, (
            requirement
        )
    assert conda_pins.pop("python") in Requirement(f"python{project['requires-python']}").specifier
    assert conda_pins.keys() == {"pip", "spacy-model-en-core-web-sm"}
