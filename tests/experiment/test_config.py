"""Settings are coerced, and invalid ones are reported before any job runs."""

import pytest

from cfdebias import InputError
from cfdebias.experiment.config import load_settings
from cfdebias.experiment.runs import build_runs
from tests.helpers.data import (
    generate_logits,
    generate_nli_rows,
    write_jsonl,
    write_logits,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sedes": [1]}, "Unknown setting 'sedes'. Did you mean 'seeds'"),
        ({"methods": ["po"]}, "Unknown method 'po'. Did you mean 'poe'"),
        ({"tasks": ["fevre"]}, "Unknown task 'fevre'. Did you mean 'fever'"),
        ({"experiment": "labtop"}, "Did you mean 'laptop'"),
        ({"features": "as_writen"}, "Did you mean 'as_written'"),
        ({"learning_rate": {"qpp": 1}}, "Did you mean 'qqp'"),
        ({"train_rows": {"qpp": 100}}, "Did you mean 'qqp'"),
        ({"batch_size": {"qqp": 0}}, "batch_size.qqp is 0.*greater than 0"),
        ({"epochs": 0}, "epochs is 0.*greater than 0"),
        ({"data_dir": "nowhere"}, "nowhere, which is not a directory"),
        ({"losses": {"a": "no_such_module:f"}, "methods": ["a"]}, "Cannot import no_such_module:f"),
        ({"precision": "fp16"}, "Unknown precision 'fp16'"),
        ({"systems": {"a": {"method": "focal", "params": {"gama": 1}}}}, "Did you mean 'gamma'"),
        ({"systems": {"a": {"method": "poe", "params": {"gamma": 1}}}}, "takes none"),
        ({"systems": {"a": {"method": "focal", "params": {"gamma": [1, 2]}}}}, "To sweep it"),
        ({"systems": {"a": {"method": "focal", "params": {"gamma": -1}}}}, "0 or more"),
        ({"systems": {"a": {"encodr": "x"}}}, "systems.a 'encodr'. Did you mean 'encoder'"),
        ({"systems": {"a": {"method": "focl"}}}, "Did you mean 'focal'"),
        ({"systems": {"a": {"features": "weak"}}}, "Did you mean 'weak_learner'"),
        ({"systems": {"a": {"epochs": 0}}}, "systems.a.epochs is 0"),
        ({"systems": {"poe": {"epochs": 1}}}, "'poe' is reserved"),
        ({"systems": {"jtt": {"method": "poe"}}}, "'jtt' is reserved"),
        ({"losses": {"dfr": "mine:dfr"}}, "'dfr' is reserved"),
        ({"systems": {"a/b": {}}}, "used as a directory name"),
        ({"losses": {"a": {"params": {}}}}, "losses.a.function is missing"),
        ({"queries": {"te": "mine:Query"}}, "'te' is reserved"),
        ({"queries": {"a": "builtins:exec"}}, "standard library"),
        ({"challenges": {"mnli": ["hanz"]}}, "Did you mean 'hans'.*<data_dir>/mnli/hanz.jsonl"),
        ({"challenges": {"mnli": ["dev_matched"]}}, "cannot be a challenge set"),
        ({"challenges": {"mnli": ["hans"]}, "tasks": "qqp"}, "Unknown task under challenges"),
        ({"shortcuts": ["negaton"]}, "negaton"),
        ({"shortcuts": "group:genre=fiction"}, "genre, which is not a group of mnli"),
        ({"experiment": "existing", "hub_models": []}, "nothing to run"),
    ],
)
def test_load_settings_rejects_invalid_setting(overrides, message):
    with pytest.raises(InputError, match=message):
        build_runs(load_settings(overrides))


def test_load_settings_rejects_task_with_three_texts(tmp_path):
    (tmp_path / "custom.yaml").write_text("classes: [a, b]\ntexts: 3")
    with pytest.raises(InputError, match="custom has 3 texts in a row"):
        load_settings({"tasks": "custom.yaml"})


def test_load_settings_coerces_yaml_and_command_line_values():
    settings = load_settings(
        {"seeds": ["2"], "sharpness": False, "learning_rate": "5e-5", "tasks": "qqp"}
    )
    assert (settings.seeds, settings.sharpness, settings.tasks) == ([2], "off", ["qqp"])
    assert settings.learning_rate == {"default": 5e-5}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("classes: [a, b]\nbias_clas: a", "Did you mean 'bias_class'"),
        ("classes: [yes, no]\nbias_class: maybe", "Choose from: yes, no"),
        ("classes: a\nbias_class: a", "classes must be a list"),
        ("classes: [a, b]\nbias_class: a\nchallenges: [../x]", "names a file"),
        ("classes: [a, b", "not valid YAML"),
    ],
)
def test_load_settings_rejects_invalid_task_file(tmp_path, content, message):
    (tmp_path / "custom.yaml").write_text(content)
    with pytest.raises(InputError, match=f"custom.yaml.*{message}"):
        load_settings({"tasks": ["custom.yaml"]})


def test_build_runs_rejects_imported_seeds_with_different_splits(tmp_path):
    logits = generate_logits(generate_nli_rows(5))
    for name in ("1/dev_matched", "1/hans", "2/dev_matched", "2/dev_mismatched", "2/hans"):
        write_logits(tmp_path / f"logits/m/seed{name}.csv", logits)
    with pytest.raises(InputError, match="fewer seeds"):
        build_runs(load_settings({"experiment": "existing", "logits_dir": "logits"}))


def test_load_settings_parses_numeric_params():
    params = {"gamma": "5e-1"}
    settings = load_settings({"systems": {"a": {"method": "focal", "params": params}}})
    assert settings.systems["a"].params == {"gamma": 0.5}


def test_load_settings_adds_challenge_set_to_one_task(tmp_path):
    write_jsonl(tmp_path / "data/mnli/mine.jsonl", generate_nli_rows(5))
    tasks = load_settings({"data_dir": "data", "challenges": {"mnli": "mine,hans"}}).tasks_by_name
    assert (tasks["mnli"].challenges, tasks["qqp"].challenges) == (("hans", "mine"), ("paws",))


def test_build_runs_scores_explicit_hub_models_without_mnli():
    def list_existing_models(**overrides):
        runs = build_runs(load_settings(overrides))
        return [(run.task, run.model) for run in runs if run.system == "existing"]

    assert list_existing_models(tasks="fever", hub_models="a/b") == [("fever", "a/b")]
    assert list_existing_models(tasks="mnli,fever", hub_models="a/b") == [("mnli", "a/b")]
    assert list_existing_models(tasks="fever") == []


def test_load_settings_accepts_numeric_class_names(tmp_path):
    (tmp_path / "custom.yaml").write_text("classes: [0, 1]\nbias_class: 1")
    assert load_settings({"tasks": "custom.yaml"}).tasks_by_name["custom"].classes == ("0", "1")
