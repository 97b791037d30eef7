"""Groups in the experiment plan: what they retrain, and which settings are rejected."""

import pytest

from cfdebias import InputError
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.experiment.config import load_settings
from cfdebias.experiment.keys import WorkflowKeys
from cfdebias.experiment.plan import ExperimentPlan
from tests.helpers.data import write_jsonl

ROWS = [
    {"text": "he is never late", "label": "a", "sex": "m"},
    {"text": "she is late", "label": "", "sex": "f"},
    {"text": "she is early", "label": "b", "sex": "f"},
]


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write_jsonl(tmp_path / "data/custom/train.jsonl", ROWS)
    return tmp_path


def build_plan(directory, groups="[sex]", **settings):
    (directory / "custom.yaml").write_text(f"classes: [a, b]\ngroups: {groups}")
    defaults = {"tasks": "custom.yaml", "data_dir": "data", "seeds": 1, "methods": "baseline"}
    return ExperimentPlan(
        WorkflowKeys(load_settings({"experiment": "laptop", **defaults, **settings}))
    )


def compute_training_keys(*plan_args, **settings):
    plan = build_plan(*plan_args, **settings)
    return {run.system: plan.keys.get_training_key(run.training_spec) for run in plan.runs.values()}


def test_groups_change_retrains_only_systems_that_use_groups(directory):
    systems = {"chosen": {"best_epoch_by": "worst_group"}, "blind": {"ignore": "gender"}}
    systems["repair"] = {"method": "repair", "ignore": "gender"}
    settings = {"methods": "baseline,poe,conf_reg,group_dro,jtt,dfr", "systems": systems}
    before, after = (
        compute_training_keys(directory, group_names, **settings)
        for group_names in ("[sex]", "[negation]")
    )
    assert {system for system in before if before[system] != after[system]} == {
        "group_dro",
        "jtt",
        "dfr",
        "chosen",
    }
    assert (
        compute_training_keys(directory, "[]", methods="baseline,poe,conf_reg").items()
        < before.items()
    )
    assert before["blind"] == before["baseline"]


def test_training_key_ignores_params_at_their_defaults(directory):
    params = {"dro": {"step_size": 0.01}, "fast": {"step_size": 1}}
    systems = {name: {"method": "group_dro", "params": values} for name, values in params.items()}
    systems["six"] = {"method": "jtt", "params": {"upweight": 6}}
    systems["late"] = {"method": "jtt", "teacher_epochs": 2}
    systems["one"] = {"method": "dfr", "params": {"fits": 1}}
    training_keys = compute_training_keys(directory, methods="group_dro,jtt,dfr", systems=systems)
    assert training_keys["dro"] == training_keys["group_dro"]
    assert len(set(training_keys.values())) == len(training_keys) - 1


def test_plan_trains_one_epoch_teacher_for_jtt_and_reuses_baseline_for_dfr(directory):
    specs = build_plan(directory, methods="baseline,jtt,dfr").training_specs.values()
    assert sorted(spec.epochs for spec in specs if spec.method == "baseline") == [1, 3]


def test_plan_rejects_custom_loss_with_built_in_name(directory):
    (directory / "custom_dfr.py").write_text("def loss(batch): return batch")
    with pytest.raises(InputError, match="'dfr' is reserved"):
        build_plan(directory, "[]", methods="dfr", losses={"dfr": "custom_dfr:loss"})


def test_mnli_groups_are_omitted_from_serialized_task():
    assert BUILT_IN_TASKS["mnli"].groups == ("negation",)
    assert "groups" not in BUILT_IN_TASKS["mnli"].to_dict()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groups": "[]", "methods": "jtt"}, "jtt needs groups, and custom has none"),
        ({"methods": "repair"}, "needs the key ignore"),
        ({"methods": "dfr", "keep_weights": False}, "keep_weights=true"),
        ({"shortcuts": "group:age=1"}, "column age, which is not a group of custom"),
        ({"systems": {"s": {"teacher_epochs": 1}}}, "has no effect"),
        ({"systems": {"s": {"ignore": "filler"}}}, "cannot be ignored at inference"),
        ({"systems": {"s": {"ignore": "gendr"}}}, "Did you mean 'gender'"),
        ({"systems": {"s": {"method": "dfr", "params": {"fits": 0.5}}}}, "positive integer"),
        ({"systems": {"s": {"method": "jtt", "params": {"upweigt": 2}}}}, "mean 'upweight'"),
    ],
)
def test_plan_rejects_inconsistent_settings(directory, settings, message):
    with pytest.raises(InputError, match=message):
        build_plan(directory, **settings)
