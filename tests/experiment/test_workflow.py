"""End-to-end tests of `cfdebias workflow`."""

import json
import re
import shutil
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest

from cfdebias.cli import main
from cfdebias.datasets import demo
from cfdebias.experiment.report.manifest import FIGURE_TITLES, TABLE_TITLES
from tests.helpers.data import count_words_outside_tables, generate_nli_rows, write_jsonl
from tests.helpers.workflow import (
    build_minimal_config_args,
    count_planned_jobs,
    read_workflow_scores,
    run_workflow,
)

pytestmark = pytest.mark.workflow
demo_group = pytest.mark.xdist_group("demo")
DEMO_ARGS = ["--config", "seeds=[1]", "generated_rows=192", "methods=[baseline,focal]"]
WRITTEN_TABLES = [name for name in TABLE_TITLES if name != "table3"]


class DemoRun(NamedTuple):
    """A finished demo: its working directory, `results/demo` in it, and its terminal output."""

    directory: Path
    results_directory: Path
    output: str


@pytest.fixture(scope="module")
def offline_environment(tmp_path_factory):
    """Environment variables for an empty cache and a loopback Hub address with no listener."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        cache_directory = str(tmp_path_factory.mktemp("hub"))
        address = f"http://127.0.0.1:{reserved_socket.getsockname()[1]}"
        yield {"HF_HOME": cache_directory, "HF_HUB_CACHE": cache_directory, "HF_ENDPOINT": address}


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory, offline_environment):
    directory = tmp_path_factory.mktemp("demo") / "my project's directory"
    directory.mkdir()
    output = run_workflow(directory, *DEMO_ARGS, CUDA_VISIBLE_DEVICES="2,5", **offline_environment)
    return DemoRun(directory, directory / "results" / "demo", output)


@demo_group
def test_demo_finishes_offline_and_reports_the_fallback(demo_run):
    _, results_directory, output = demo_run
    assert "randomly initialised" in output
    assert re.search(r"Estimate: 4 training job\(s\) will take about \d+", output)
    for name in WRITTEN_TABLES:
        for suffix in ("md", "csv", "tex"):
            text = (results_directory / "tables" / f"{name}.{suffix}").read_text()
            assert "data is generated" in text
            assert "randomly initialised" in text
    assert not list(results_directory.glob("tables/table3.*"))
    assert (
        "**Table 3.** It needs a model under hub" in (results_directory / "README.md").read_text()
    )
    assert "data is generated" in (results_directory / "README.md").read_text()
    assert count_words_outside_tables((results_directory / "README.md").read_text()) <= 800
    assert all(
        (results_directory / "figures" / f"{name}.png").stat().st_size > 10_000
        for name in FIGURE_TITLES
    )


@demo_group
def test_demo_reports_dataset_artifacts_of_each_task(demo_run):
    artifacts = pd.read_csv(demo_run.results_directory / "tables/artifacts.csv")
    fever_artifacts = artifacts[artifacts["section"].str.startswith("FEVER")].set_index("Artifact")
    rows = demo.generate_rows("fever", "train", 192)
    matching_rows = {tuple(row.values()) for row in rows if " a " in row["second"]}
    expected_percent = (
        100 * sum(row[2] == "not enough info" for row in matching_rows) / len(matching_rows)
    )
    assert fever_artifacts.loc["a", ["Label", "Rows"]].tolist() == [
        "not enough info",
        len(matching_rows),
    ]
    assert fever_artifacts.loc["a", "Its share with (%)"] == pytest.approx(
        expected_percent, abs=0.06
    )
    assert artifacts["section"].nunique() == 3
    assert (
        "## What gives the label away"
        in (demo_run.results_directory / "pages/analysis.md").read_text()
    )


@demo_group
def test_demo_jobs_lock_only_visible_gpus(demo_run):
    lock_filenames = {
        path.name for path in demo_run.directory.glob("results/_shared/gpu_slots/*/*")
    }
    assert re.search(r"Provided resources: gpu=\D*2\b", demo_run.output)
    assert "2-0.lock" in lock_filenames <= {"2-0.lock", "5-0.lock"}


@demo_group
def test_demo_table1_matches_scores_and_provenance_has_no_path(demo_run):
    directory, results_directory, _ = demo_run
    row_filter = "task == 'qqp' and query == 'plain' and split == 'paws' and metric == 'macro_f1'"
    table = pd.read_csv(results_directory / "tables/table1.csv").set_index("Method")
    actual = table.loc["Baseline", "QQP-like (macro-F1) PAWS-like"]
    assert actual == pytest.approx(
        read_workflow_scores(directory).query(row_filter)["value"].item(), abs=0.006
    )
    assert "n/a" in (results_directory / "tables/significance.md").read_text()
    provenance = (results_directory / "provenance.json").read_text()
    assert len(json.loads(provenance)["data"]["mnli"]["hans"]["sha256"]) == 64
    assert not re.search(r'"/\w', provenance)


@demo_group
def test_demo_saved_weights_reproduce_saved_logits(demo_run, tmp_path):
    run_directory = next(demo_run.results_directory.glob("runs/qqp/baseline/seed1-*"))
    dataset_path = write_jsonl(tmp_path / "p.jsonl", demo.generate_rows("qqp", "dev", 64))
    precision = json.loads((run_directory / "history.json").read_text())["precision"]
    options = [
        "--model",
        run_directory / "weights",
        "--precision",
        precision,
        "-o",
        tmp_path / "l.csv",
    ]
    assert main(["predict", *map(str, [dataset_path, *options])]) == 0
    saved_logits = pd.read_csv(next(run_directory.glob("logits/dev-*")))
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "l.csv"), saved_logits, atol=1e-4)
    assert not list(run_directory.glob("checkpoint*"))


@demo_group
def test_workflow_rerun_and_copy_retrain_nothing(demo_run, offline_environment, tmp_path):
    targets = ["all", "results/demo/tables/table1.md"]
    assert "Nothing to be done" in run_workflow(
        demo_run.directory, *targets, *DEMO_ARGS, **offline_environment
    )
    # The copy has new modification times, and none of Snakemake's metadata.
    shutil.copytree(
        demo_run.directory / "results", tmp_path / "results", copy_function=shutil.copyfile
    )
    assert (
        not {"train", "predict", "features"}
        & count_planned_jobs(tmp_path, *DEMO_ARGS, **offline_environment).keys()
    )


@demo_group
def test_workflow_rebuilds_deleted_table_and_rejects_empty_one(
    demo_run, offline_environment, tmp_path
):
    directory = shutil.copytree(demo_run.directory, tmp_path / "copy")
    deleted_table, empty_table = (f"results/demo/tables/table{number}.tex" for number in (2, 3))
    (directory / deleted_table).unlink()
    output = run_workflow(
        directory,
        deleted_table,
        empty_table,
        "--keep-going",
        *DEMO_ARGS,
        expect_failure=True,
        **offline_environment,
    )
    assert (directory / deleted_table).read_text() == (
        demo_run.directory / deleted_table
    ).read_text()
    assert f"{empty_table} is not written" in output


@demo_group
def test_snakemake_report_lists_written_tables(demo_run, offline_environment, tmp_path):
    """Building the page would download scripts, so this only checks the files it would include."""
    summary = run_workflow(demo_run.directory, "--summary", *DEMO_ARGS, **offline_environment)
    assert set(re.findall(r"tables/(\w+)\.html", summary)) == set(WRITTEN_TABLES)


@demo_group
def test_workflow_trains_only_new_seed_or_method(demo_run, offline_environment):
    for override, expected in [("seeds=[1,2]", 4), ("methods=[baseline,conf_reg]", 3)]:
        job_counts = count_planned_jobs(
            demo_run.directory, *DEMO_ARGS, override, **offline_environment
        )
        assert job_counts["train"] == expected


@demo_group
def test_workflow_retrains_nothing_for_new_test_set_or_deleted_shared_files(
    demo_run, offline_environment, tmp_path
):
    directory = shutil.copytree(demo_run.directory, tmp_path / "copy")
    write_jsonl(
        directory / "data/qqp/paws.jsonl", demo.generate_rows("qqp", "new", 7, challenge=True)
    )
    shutil.rmtree(directory / "results/_shared/tokens")
    shutil.rmtree(directory / "results/_shared/bias_logits")
    job_counts = count_planned_jobs(directory, *DEMO_ARGS, "data_dir=data", **offline_environment)
    assert (job_counts.get("train"), job_counts["predict"]) == (None, 1)


@demo_group
def test_snapshot_has_same_tables_and_no_example_texts(demo_run, tmp_path):
    assert main(["snapshot", str(demo_run.results_directory), "-o", str(tmp_path), "--logits"]) == 0
    for file in (demo_run.results_directory / "tables").iterdir():
        assert (tmp_path / "tables" / file.name).read_bytes() == file.read_bytes()
    assert "Pairs it gets wrong" in (demo_run.results_directory / "pages/analysis.md").read_text()
    assert "Pairs it gets wrong" not in (tmp_path / "pages/analysis.md").read_text()
    saved_logits = next(demo_run.results_directory.glob("runs/qqp/baseline/seed1-*/logits/paws-*"))
    assert (
        tmp_path / "logits/baseline-qqp/seed1/paws.csv.gz"
    ).read_bytes() == saved_logits.read_bytes()


@demo_group
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_tables_compile_standalone_and_as_input(demo_run, tmp_path):
    shutil.copytree(demo_run.results_directory / "tables", tmp_path, dirs_exist_ok=True)
    inputs = "".join(rf"\input{{{name}}}\clearpage" for name in WRITTEN_TABLES)
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(preamble + inputs + r"\end{document}")
    for name in ("table1", "table7", "paper"):
        subprocess.run(["pdflatex", "-halt-on-error", name], cwd=tmp_path, check=True, input=b"")
    assert f"({len(WRITTEN_TABLES)} pages" in (tmp_path / "paper.log").read_text()


def test_paper_dry_run_needs_no_data_or_model(tmp_path, offline_environment):
    job_counts = count_planned_jobs(tmp_path, "--config", "experiment=paper", **offline_environment)
    assert job_counts["train"] == 70


def test_workflow_rejects_unknown_setting_before_any_job(tmp_path):
    assert "Did you mean 'methods'" in run_workflow(
        tmp_path, "--config", "method=poe", expect_failure=True
    )
    assert not (tmp_path / "results").exists()


def test_paper_without_gpu_fails_with_time_estimate(tmp_path, encoder_dir):
    for split in ("train", "dev_matched", "dev_mismatched", "hans"):
        write_jsonl(tmp_path / f"data/mnli/{split}.jsonl", generate_nli_rows(40))
    settings = ["experiment=paper", "tasks=[mnli]", "data_dir=data", f"encoder={encoder_dir}"]
    output = run_workflow(
        tmp_path,
        "--config",
        *settings,
        "hub_models=[]",
        expect_failure=True,
        CUDA_VISIBLE_DEVICES="",
    )
    assert re.search(r"Estimate: 30 training.*allow_cpu=true", output, re.DOTALL)
    assert not list(tmp_path.glob("results/paper/runs/*"))


def test_workflow_fails_before_training_if_model_is_unreachable(
    tmp_path, encoder_dir, offline_environment
):
    settings = build_minimal_config_args(
        encoder_dir, tasks="[mnli]", experiment="laptop", hub_models="[nobody/nothing]"
    )
    options = ["--keep-going", "--resources", "gpu=1", *settings, "jobs_per_gpu=3"]
    output = run_workflow(
        tmp_path, *options, expect_failure=True, CUDA_VISIBLE_DEVICES="2,5", **offline_environment
    )
    assert re.search(r"Provided resources: gpu=\D*3\b", output)
    assert "Cannot get the model nobody/nothing" in output
    assert not list(tmp_path.glob("results/laptop/runs/**/training.json"))


def test_workflow_fails_if_required_gpu_is_unusable(tmp_path, encoder_dir):
    settings = build_minimal_config_args(encoder_dir, allow_cpu=False)
    output = run_workflow(tmp_path, *settings, expect_failure=True, CUDA_VISIBLE_DEVICES="99")
    assert "No usable GPU, and allow_cpu is false" in output
    assert not list(tmp_path.glob("results/demo/runs/*"))


def test_workflow_supports_weak_learner_bias_file_and_discarded_weights(tmp_path, encoder_dir):
    for split, row_count in {
        "train": 192,
        "validation": 64,
        "dev": 64,
        "symmetric_v1": 64,
        "symmetric_v2": 64,
    }.items():
        bias_probs = {"supports": 0.5, "not enough info": 0.25, "refutes": 0.25}
        write_jsonl(tmp_path / f"bias/fever/{split}.jsonl", [bias_probs] * row_count)
    settings = build_minimal_config_args(
        encoder_dir,
        tasks="[qqp,fever]",
        methods="[learned_mixin]",
        features="{qqp: weak_learner, fever: file}",
        weak_encoder=encoder_dir,
        weak_rows=50,
        bias_dir="bias",
        keep_weights=False,
        test_rows=20,
    )
    run_workflow(
        tmp_path,
        "--resources",
        "gpu=0",
        "--until",
        "collect",
        *settings,
        CUDA_VISIBLE_DEVICES="2,5",
    )
    assert not list(tmp_path.glob("results/_shared/gpu_slots/*/*"))
    provenance = json.loads((tmp_path / "results/demo/provenance.json").read_text())
    for task in ("qqp", "fever"):  # FEVER's bias file covers all of dev
        row_counts = {
            split: split_record["rows"] for split, split_record in provenance["data"][task].items()
        }
        assert row_counts.pop("train") == 192
        assert row_counts.pop("dev") == 20
        assert set(row_counts.values()) == {64}
    runs = provenance["runs"]
    assert {name.split("/seed")[0]: run["train_rows"] for name, run in runs.items()} == {
        "qqp/weak_learner": 50,
        "qqp/learned_mixin": 192 - 50,
        "fever/learned_mixin": 192,
    }
    assert set(read_workflow_scores(tmp_path)["features"]) == {
        "weak_learner",
        "file",
        "extended",
        "flags",
    }
    assert not list(tmp_path.glob("results/demo/runs/**/weights"))
    write_jsonl(tmp_path / "data/qqp/paws.jsonl", demo.generate_rows("qqp", "new", 7))
    rerun_args = ["--until", "predict", *settings, "data_dir=data"]
    assert "which was not kept" in run_workflow(tmp_path, *rerun_args, expect_failure=True)


def test_existing_experiment_matches_reference_scores_on_real_logits(real_data_directory, tmp_path):
    directory_settings = [
        f"data_dir={real_data_directory / 'data'}",
        f"logits_dir={real_data_directory / 'logits'}",
    ]
    run_workflow(tmp_path, "--config", "experiment=existing", "hub_models=[]", *directory_settings)
    hans_scores = read_workflow_scores(tmp_path, "existing").query(
        "split == 'hans' and metric == 'accuracy'"
    )
    mean_scores = hans_scores.groupby(["query", "sharpness"])["value"].mean()
    actual = [
        mean_scores["plain", "none"],
        mean_scores["tie", "as_released"],
        mean_scores["te", "as_released"],
    ]
    assert actual == pytest.approx([62.36, 63.52, 65.14], abs=0.1)
    tables_directory = tmp_path / "results/existing/tables"
    row_counts = [len(pd.read_csv(tables_directory / f"table{number}.csv")) for number in (2, 7)]
    assert row_counts == [9, 30]
