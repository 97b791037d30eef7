"""End-to-end tests of a grid of systems, of changes to it, and of previous releases' results."""

import json
import re
import shutil
import tarfile
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest
import yaml

from cfdebias.api import train
from cfdebias.api.output_directory import validate_output_directory
from cfdebias.cli import main
from cfdebias.experiment.report.pages import write_pages
from cfdebias.experiment.report.results import ExperimentResults
from tests.helpers.data import REPOSITORY_ROOT, generate_nli_rows, save_classifier, write_jsonl
from tests.helpers.workflow import (
    build_minimal_config_args,
    collect_step_commands,
    count_planned_jobs,
    parse_job_counts,
    read_workflow_scores,
    run_shell_command,
    run_workflow,
)

pytestmark = pytest.mark.workflow
grid_group = pytest.mark.xdist_group("grid")
GRID_ARGS = ["--configfile", "grid.yaml"]
USER_MODULE_SOURCE = """
import numpy as np

SCALE = {}
SCALE["soft"] = 1.0


def soft(batch, power=1):
    gold = batch.gold[:, None]
    bias_error = 1 - batch.log_bias.gather(1, gold).exp()
    return -(SCALE["soft"] * bias_error**power * batch.log_main.gather(1, gold)).squeeze(1)


class Always:
    title = "one class"

    def __init__(self, name):
        self.name = name

    def effects(self, rows):
        return np.zeros_like(rows.main) + [name == self.name for name in rows.classes]
"""
SYSTEMS = {
    "focal_1": {"method": "focal", "params": {"gamma": 1}},
    "soft_2": {"method": "soft", "params": {"power": 2}},
    "soft_again": {"method": "soft"},  # the same weights as soft_2
    "claims_only": {"features": "second_sentence"},  # the baseline's weights
}


class GridRun(NamedTuple):
    """The grid's first run: its working directory, and the result of `run_grid`."""

    directory: Path
    training_counts: tuple[int, int]


def run_grid(directory, *arguments):
    """Run the grid, and count the `train` jobs and the models that were actually trained."""

    def stat_history_files():
        return {
            (path, path.stat().st_mtime_ns)
            for path in directory.glob("results/*/runs/**/history.json")
        }

    before = stat_history_files()
    job_counts = parse_job_counts(run_workflow(directory, *GRID_ARGS, *arguments))
    return job_counts.get("train", 0), len(stat_history_files() - before)


@pytest.fixture(scope="module")
def grid_run(tmp_path_factory, encoder_dir):
    directory = tmp_path_factory.mktemp("grid") / "a grid's directory"
    directory.mkdir()
    settings = {
        "experiment": "grid",
        "tasks": ["mnli"],
        "generated_rows": 192,
        "seeds": [1],
        "encoder": str(encoder_dir),
        "epochs": 1,
        "learning_rate": 1e-3,
        "threads": 1,
        "methods": ["baseline"],
        "systems": SYSTEMS,
        "losses": {"soft": {"function": "mine:soft", "params": {"power": 2}}},
        "queries": {"always": {"class": "mine:Always", "params": {"name": "entailment"}}},
    }
    (directory / "grid.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    (directory / "mine.py").write_text(USER_MODULE_SOURCE)
    return GridRun(directory, run_grid(directory))


@pytest.fixture
def directory(grid_run, tmp_path):
    """A copy of the finished grid that a test may modify."""
    return shutil.copytree(grid_run.directory, tmp_path / "copy")


def read_table(directory, name):
    return pd.read_csv(directory / f"results/grid/tables/{name}.csv")


@grid_group
def test_workflow_trains_only_what_each_change_requires(grid_run, directory):
    assert grid_run.training_counts == (3, 3)
    original_scores = read_workflow_scores(directory, "grid")

    rows = generate_nli_rows(40, "further")
    for row in rows:
        row["label"] = "entailment" if row["label"] == "entailment" else "neutral"
    write_jsonl(directory / "data/mnli/two_classes.jsonl", rows)
    challenge_args = ["--config", "data_dir=data", "challenges={mnli: [two_classes]}"]
    challenge_args += ["gold_labels={mnli/two_classes: [neutral=non-entailment]}"]
    assert run_grid(directory, *challenge_args) == (0, 0)
    extended_scores = read_workflow_scores(directory, "grid")
    assert (
        extended_scores.query("split != 'two_classes'")
        .reset_index(drop=True)
        .equals(original_scores)
    )
    accuracies = read_table(directory, "table1").set_index("Method")["MNLI-like (acc) two_classes"]
    entailment_percent = 100 * sum(row["label"] == "entailment" for row in rows) / len(rows)
    assert accuracies["soft_2 + one class"] == pytest.approx(entailment_percent)

    (directory / "mine.py").write_text(USER_MODULE_SOURCE.replace("= 1.0", "= 0.5"))
    assert run_grid(directory, "--until", "collect", *challenge_args) == (1, 1)
    assert len(list(directory.glob("results/grid/runs/mnli/soft_2/*"))) == 2

    (directory / "mine.py").write_text(USER_MODULE_SOURCE)
    assert run_grid(directory, "--until", "collect") == (0, 0)
    assert read_workflow_scores(directory, "grid").equals(original_scores)


@grid_group
def test_tables_include_systems_and_custom_queries(grid_run):
    system_names = ["Baseline", *SYSTEMS]
    query_suffixes = ["", " + TIE", " + TE", " + one class"]
    assert read_table(grid_run.directory, "table1")["Method"].tolist() == [
        name + suffix for name in system_names for suffix in query_suffixes
    ]
    for name in ("table2", "significance", "effects"):
        assert set(system_names) <= set(read_table(grid_run.directory, name)["Method"]), name
    assert read_table(grid_run.directory, "table5")["Method"].tolist() == ["focal_1"]
    assert "claims_only + TE" in set(read_table(grid_run.directory, "table6")["Method"])
    assert {"soft_2 acc", "Baseline + one class acc"} <= set(
        read_table(grid_run.directory, "table7")
    )
    assert {"focal_1 + one class", "focal_1 + guarded rule"} <= set(
        read_table(grid_run.directory, "beyond").Method
    )
    assert {"one class gain", "guarded rule gain"} <= set(
        read_table(grid_run.directory, "significance")
    )
    assert set(system_names) <= set(read_table(grid_run.directory, "shortcuts"))
    assert (
        "focal_1 is focal with gamma 1;" in read_table(grid_run.directory, "table1")["caption"][0]
    )
    feature_sets = (
        read_workflow_scores(grid_run.directory, "grid")
        .query("query == 'te'")
        .groupby("method")["features"]
        .first()
    )
    assert (feature_sets["claims_only"], feature_sets["baseline"]) == (
        "second_sentence",
        "as_released",
    )


@grid_group
def test_custom_loss_receives_params(grid_run):
    """The loss `soft` with power 2 equals the focal loss at its default gamma, not at gamma 1."""
    provenance = json.loads((grid_run.directory / "results/grid/provenance.json").read_text())
    run_directories = provenance["run_folders"]
    assert run_directories["mnli/soft_again/seed1"] == run_directories["mnli/soft_2/seed1"]
    log_directory = grid_run.directory / "results/grid/logs/train"

    def read_first_loss(system):
        text = (log_directory / f"{run_directories[f'mnli/{system}/seed1']}.log").read_text()
        return float(text.split("loss ")[1][:6])

    # The first batch and the initial model are the same, and each sample weight is in (0, 1).
    assert read_first_loss("baseline") > read_first_loss("focal_1") > read_first_loss("soft_2")


@grid_group
def test_renamed_system_is_not_retrained(directory):
    config_path = directory / "grid.yaml"
    config_path.write_text(config_path.read_text().replace("soft_2", "renamed"))
    job_counts = count_planned_jobs(directory, *GRID_ARGS)
    assert (job_counts.get("train"), job_counts["score"]) == (None, 1)


@grid_group
def test_targeted_table_or_score_file_is_never_stale(directory):
    table_path = "results/grid/tables/table1.md"
    scores_path = "results/grid/scores.csv"
    job_counts = count_planned_jobs(directory, table_path, *GRID_ARGS, "--config", "seeds=[1,2]")
    assert (
        job_counts["train"],
        job_counts["collect"],
        job_counts["significance"],
        job_counts["report"],
    ) == (3, 1, 1, 1)
    (directory / "mine.py").write_text(USER_MODULE_SOURCE.replace("= 1.0", "= 0.5"))
    job_counts = count_planned_jobs(directory, scores_path, *GRID_ARGS)
    assert (job_counts["train"], job_counts["collect"], job_counts.get("report")) == (1, 1, None)
    (directory / "mine.py").write_text(USER_MODULE_SOURCE)
    next(directory.glob("results/grid/runs/mnli/baseline/*/training.json")).unlink()
    assert {"train", "report"} <= count_planned_jobs(directory, table_path, *GRID_ARGS).keys()
    run_workflow(directory, table_path, *GRID_ARGS, "--config", "data_note=Anew.")
    assert "Anew." in (directory / table_path).read_text()


@grid_group
def test_deleted_or_truncated_score_file_is_rebuilt(directory):
    path = directory / "results/grid/scores.csv"
    original_content = path.read_bytes()
    path.write_bytes(
        original_content[: original_content.index(b"\n", len(original_content) // 2) + 1]
    )
    final_rules = {"collect", "significance", "report", "all", "total"}
    assert count_planned_jobs(directory, *GRID_ARGS).keys() == final_rules
    run_workflow(directory, *GRID_ARGS, "--until", "collect")
    assert path.read_bytes() == original_content
    path.unlink()
    assert count_planned_jobs(directory, *GRID_ARGS).keys() == final_rules


@grid_group
def test_printed_command_runs_standalone_and_fails_if_module_changed(directory):
    (run_directory,) = directory.glob("results/grid/runs/mnli/soft_2/*")
    expected = {file: file.read_bytes() for file in run_directory.glob("logits/*")}
    shutil.rmtree(run_directory)
    (command,) = collect_step_commands(directory, *GRID_ARGS)["train"]

    (directory / "mine.py").write_text(USER_MODULE_SOURCE.replace("= 1.0", "= 0.5"))
    result = run_shell_command(directory, command)
    assert re.search(r"mine:\w+ changed while the workflow was running", result.stderr)
    assert (result.returncode, run_directory.exists()) == (1, False)
    # A cluster job requests its output by name, and parses the Snakefile again.
    target = (run_directory / "training.json").relative_to(directory)
    assert "changed while the workflow" in run_workflow(
        directory, "-n", target, *GRID_ARGS, expect_failure=True
    )

    (directory / "mine.py").write_text(USER_MODULE_SOURCE + "# A comment.\n")
    assert run_shell_command(directory, command).returncode == 0
    assert {file: file.read_bytes() for file in run_directory.glob("logits/*")} == expected


def test_job_with_changed_input_fails_and_writes_nothing(tmp_path):
    write_jsonl(file := tmp_path / "data/mnli/hans.jsonl", generate_nli_rows(5))
    commands = collect_step_commands(
        tmp_path, "--config", "experiment=laptop", "tasks=mnli", "data_dir=data"
    )
    write_jsonl(file, generate_nli_rows(6))
    for command in (commands["fetch"][0], commands["train"][0], *commands["collect"]):
        assert "data/mnli/hans.jsonl changed while" in run_shell_command(tmp_path, command).stderr
    assert not list(tmp_path.glob("results/_shared/sources/*/*"))


def test_first_release_results_are_reused_with_same_scores(tmp_path):
    """The sample has no weights, and one of its four runs uses a custom loss."""
    with tarfile.open(REPOSITORY_ROOT / "tests/stored/workflow-0.1.0.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert run_shell_command(tmp_path, "cfdebias report results/demo").returncode == 0
    before = read_workflow_scores(tmp_path)
    job_counts = parse_job_counts(
        run_workflow(tmp_path, "--until", "collect", "--configfile", "settings.yaml")
    )
    assert job_counts.keys() == {"score", "audit", "artifacts", "collect", "total"}
    after = read_workflow_scores(tmp_path)
    assert len(before.merge(after)) == len(before) > 400
    assert set(after["query"]) - set(before["query"]) == {"guarded", "control_guarded"}


def test_second_release_results_and_model_are_reused(tmp_path, monkeypatch):
    """The sample also has folds.csv, shortcuts.csv, and a model directory written by `train`."""
    with tarfile.open(REPOSITORY_ROOT / "tests/stored/workflow-0.2.0.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    write_pages(ExperimentResults.load(tmp_path / "results/demo"), tmp_path / "report")
    files = [tmp_path / "results/demo" / name for name in ("scores.csv", "folds.csv")]
    before = [pd.read_csv(file, keep_default_na=False) for file in files]
    job_counts = parse_job_counts(
        run_workflow(tmp_path, "--until", "collect", "--configfile", "settings.yaml")
    )
    assert job_counts.keys() == {"score", "audit", "artifacts", "collect", "total"}
    for stored_frame, file in zip(before, files, strict=True):
        assert (
            len(stored_frame.merge(pd.read_csv(file, keep_default_na=False)))
            == len(stored_frame)
            > 50
        )

    monkeypatch.chdir(tmp_path)
    assert main(["predict", "rows.csv", "--model", "trained", "-o", "now.csv"]) == 0
    actual, expected = (
        pd.read_csv(tmp_path / name, index_col=0) for name in ("now.csv", "then.csv")
    )
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)
    # `train` recognizes the directory as its output, and may overwrite it.
    validate_output_directory(tmp_path / "trained", None, *train.RECORD_SPEC)


def test_third_release_runs_are_reused_after_docstring_edit(tmp_path):
    """One run has a loss that calls another module, and two have a custom bias feature."""
    with tarfile.open(REPOSITORY_ROOT / "tests/stored/workflow-0.3.0.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    settings = ["--configfile", "settings.yaml"]
    before = read_workflow_scores(tmp_path).query("query in ('plain', 'tie', 'te', 'log_te')")
    assert "train" not in parse_job_counts(run_workflow(tmp_path, "--until", "collect", *settings))
    assert len(before.merge(read_workflow_scores(tmp_path))) == len(before) > 100

    module_path = tmp_path / "mine.py"
    module_path.write_text(
        module_path.read_text().replace("Words in", "In").replace("scaled", "halved")
    )
    assert count_planned_jobs(tmp_path, *settings).keys() == {
        "significance",
        "report",
        "all",
        "total",
    }
    (tmp_path / "helpers.py").write_text("def scale(): return 0.25")
    assert count_planned_jobs(tmp_path, *settings)["train"] == 2


GROUP_LOSS_SOURCE = """
def mine(batch):
    assert (batch.group % 2 == batch.gold).all() and batch.group_sizes.sum() == 320
    return -batch.log_main.gather(1, batch.gold[:, None])[:, 0] / batch.group_sizes[batch.group]
"""
GROUP_SETTINGS = {
    "losses": {"mine": {"function": "mine:mine", "uses_groups": True, "uses_bias": False}},
    "shortcuts": ["group:side=x"],
    "systems": {
        "custom": {"method": "mine"},
        "jtt": {"method": "jtt", "params": {"upweight": 3}},
        "dfr": {"method": "dfr", "params": {"c": 0.5, "fits": 2}},
        "blind": {"ignore": ["word:never", "word:not"]},
        "repair": {"method": "repair", "ignore": "word:never", "params": {"rows": 60, "epochs": 1}},
    },
}


def assert_group_results(directory, challenge_rows):
    """Check the worst group against pandas, and each method's requirements in the table."""
    results_directory = directory / "results/demo"
    worst_group_scores = read_workflow_scores(directory).query(
        "metric == 'worst_group' and split == 'later' and query == 'plain'"
    )
    logits = {}
    for entry in json.loads((results_directory / "work/logits.json").read_text()):
        run_logits = pd.read_csv(results_directory / entry["logits"]["later"])[["0", "1"]]
        logits[entry["method"]] = run_logits
        correct_mask = challenge_rows["label"] == run_logits.to_numpy().argmax(axis=1)
        correct_by_group = correct_mask.groupby(
            "side=" + challenge_rows["Side"] + ", label=" + challenge_rows["label"].astype(str)
        )
        (worst_group,) = worst_group_scores[
            worst_group_scores["method"] == entry["method"]
        ].itertuples()
        assert worst_group.value == pytest.approx(100 * correct_by_group.mean().min(), abs=1e-3)
        assert worst_group.group == correct_by_group.mean().idxmin()
        assert int(worst_group.rows) == correct_by_group.size()[worst_group.group]
    assert (
        len({run_logits.to_numpy().tobytes() for run_logits in logits.values()}) == len(logits) == 7
    )
    assert len(list(results_directory.glob("runs/mood/baseline/*"))) == 1  # shared by four systems
    (dfr_record_path,) = results_directory.glob("runs/mood/dfr/*/training.json")
    assert json.loads(dfr_record_path.read_text())["c"] == 0.5
    groups_table = (
        pd.read_csv(results_directory / "tables/groups.csv")
        .drop_duplicates("Method")
        .set_index("Method")
    )
    requirements = groups_table[["Needs labels", "Needs groups"]].apply(tuple, axis=1)
    assert requirements["custom"] == ("train", "train")
    assert requirements["JTT"] == ("train, validation", "validation")
    assert requirements["DFR"] == ("validation", "validation")
    assert requirements["blind"] == requirements["Repair"] == ("no", "no")
    assert requirements["external + guarded rule"] == ("validation", "validation, inference")


def test_workflow_supports_single_text_task_with_groups_and_numeric_classes(tmp_path, encoder_dir):
    """Without mnli in `tasks`, a model under `hub_models` is scored on the custom task."""
    rows = [
        {"text": row["hypothesis"], "label": int(row["label"] == "contradiction"), "Side": side}
        for row, side in zip(generate_nli_rows(460), "xyy" * 460, strict=False)
    ]
    write_jsonl(tmp_path / "data/mood/train.jsonl", rows[:400])
    write_jsonl(tmp_path / "data/mood/later.jsonl", rows[400:])
    (tmp_path / "mood.yaml").write_text("classes: [0, 1]\ngroups: [side]")
    (tmp_path / "mine.py").write_text(GROUP_LOSS_SOURCE)
    (tmp_path / "more.yaml").write_text(yaml.safe_dump(GROUP_SETTINGS))
    save_classifier(tmp_path / "external", ["0", "1"])
    settings = build_minimal_config_args(
        encoder_dir, tasks="[mood.yaml]", methods="[poe]", hub_models="[external]"
    )
    overrides = ["data_dir=data", "challenges={mood: [later]}", "epochs=1", "generated_rows=null"]
    run_workflow(tmp_path, "--configfile", "more.yaml", *settings, *overrides)
    assert_group_results(tmp_path, pd.DataFrame(rows[400:]))
    command = "cfdebias step predict --model-record results/_shared/models/external-*.json"
    command += " --model-name external --dataset-path results/_shared/sources/mood/later*"
    result = run_shell_command(tmp_path, f"{command} --task-source fever -o x")
    assert result.returncode == 1
    assert "external" in result.stderr
    tables = {
        number: pd.read_csv(tmp_path / f"results/demo/tables/table{number}.csv")
        for number in (1, 3)
    }
    assert tables[1].set_index("Method")["mood (acc) later"].notna()["PoE + TE"]
    assert tables[3].set_index("Model")["mood (acc) later"].notna()["external + TE"]
    provenance = json.loads((tmp_path / "results/demo/provenance.json").read_text())
    # Only contradictions are negated, so a bias model of n-grams beats always predicting 0.
    majority_percent = 100 * sum(row["label"] == 0 for row in rows[400:]) / 60
    assert provenance["bias_models"]["mood"]["as_released"]["scores"]["later"] > majority_percent
