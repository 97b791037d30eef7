"""Functions that describe what is public or stored, as JSON values.

`make_release_samples.py` stored their results under release 0.4.0. Expected names are strings in
those files, so no refactoring tool can rename them together with the code.
"""

import argparse
import inspect
import json
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors import safe_open

import cfdebias
from cfdebias.cli.parser import build_parser
from cfdebias.experiment.config import load_settings
from cfdebias.experiment.keys import WorkflowKeys
from cfdebias.experiment.runs import build_runs
from tests.compatibility.release_inputs import (
    COMPARE_COMMAND,
    PREDICT_COMMAND,
    STORED,
    TRAIN_COMMAND,
    interrupt_command,
    run_command,
    run_workflow,
)

KEY_PATTERN = re.compile(r"\b[0-9a-f]{10}\b")


def get_snapshot_path(name):
    return STORED / f"{name.replace('_', '-')}-0.4.0.json"


def describe_json(value):
    """Map the path of each object in `value` to its sorted keys. `[]` is any list element."""
    keys_by_path = defaultdict(set)

    def visit(node, path):
        if isinstance(node, list | tuple):
            for element in node:
                visit(element, f"{path}[]")
        elif isinstance(node, dict) and not path.endswith(("packages", "param_groups[]")):
            for key, child in node.items():
                name = "N" if str(key).isdigit() else KEY_PATTERN.sub("KEY", str(key))
                keys_by_path[path].add(name)
                if not (isinstance(child, dict) and set(child) == {"tensor"}):
                    visit(child, f"{path}.{name}")

    visit(value, "$")
    return {path: ", ".join(sorted(keys)) for path, keys in keys_by_path.items()}


def describe_frame(frame):
    return ", ".join(map(str, frame.columns))


def describe_file(path):
    """Return the keys, columns or array names of a file, or None for any other format."""
    path = Path(path)
    if path.suffix == ".json":
        return describe_json(json.loads(path.read_text()))
    if ".csv" in path.suffixes:
        return describe_frame(pd.read_csv(path, nrows=0))
    if path.suffix == ".parquet":
        frame = pd.read_parquet(path)
        return {"columns": describe_frame(frame), "attrs": describe_json(frame.attrs)}
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            return ", ".join(sorted(arrays.files))
    if path.name == "head.safetensors":
        with safe_open(path, "np") as file:
            return ", ".join(sorted(file.keys()))
    return None


def describe_checkpoint(path):
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    return describe_json(metadata | {"state": json.loads(metadata["state"])})


def describe_signature(function):
    """Return the parameters' names, kinds and defaults, without annotations."""
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    if inspect.isfunction(function) and function.__module__ == "cfdebias.models.losses":
        # A loss receives its batch by position, so that parameter's name is not public.
        parameters[0] = parameters[0].replace(name="batch")
    return str(inspect.Signature(parameters))


def snapshot_training_keys():
    systems = {
        "focal": {"method": "focal", "params": {"gamma": 1}},
        "learned_mixin": {"method": "learned_mixin", "params": {"entropy_weight": 0.1}},
        "group_dro": {"method": "group_dro", "params": {"step_size": 0.1, "adjustment": 1}},
        "jtt": {"method": "jtt", "params": {"upweight": 3}, "teacher_epochs": 2},
        "dfr": {"method": "dfr", "params": {"c": 0.5, "fits": 2}},
        "repair": {"method": "repair", "ignore": ["gender", "synonyms.txt"]},
        "repair_params": {
            "method": "repair",
            "ignore": ["word:honestly", "release_user_code:shout"],
            "params": {"rows": 9, "layers": 1, "learning_rate": 1e-3, "epochs": 2, "batch_size": 4},
        },
        "overrides": {
            "encoder": "classifier",
            "learning_rate": 1e-3,
            "epochs": 1,
            "batch_size": 8,
            "weight_decay": 0,
            "warmup": 0,
            "max_length": 64,
            "best_epoch_by": "worst_group",
        },
    }
    custom_task = {"tasks": ["mood.yaml"], "seeds": [1]}
    experiments = {
        "paper": {},
        "methods": custom_task
        | {
            "methods": ["poe", "group_dro", "jtt", "dfr", "custom"],
            "losses": {"custom": "release_user_code:loss"},
        },
        "params": custom_task | {"methods": [], "systems": systems},
        **{
            features: {"features": features, "methods": ["poe"], "seeds": [1]}
            for features in ("weak_learner", "as_written", "extended", "second_sentence")
        },
    }
    snapshot = {}
    for name, overrides in experiments.items():
        settings = load_settings({"experiment": "paper", **overrides})
        keys = WorkflowKeys(settings)
        snapshot[name] = {
            f"{run.task}/{run.system}/seed{run.seed}": keys.get_training_key(run.training_spec)
            for run in build_runs(settings)
            if run.training_spec
        }
    return snapshot


def snapshot_command_options():
    """Map each command's flags, or positional indices, to their argparse settings."""
    (subparsers,) = build_parser()._subparsers._group_actions
    snapshot = {}
    for command, parser in subparsers.choices.items():
        positionals = parser._get_positional_actions()
        options = snapshot[command] = {}
        for action in parser._actions:
            if isinstance(action, argparse._HelpAction):
                continue
            name = " ".join(action.option_strings) or f"positional {positionals.index(action)}"
            settings = {
                "action": type(action).__name__.strip("_").removesuffix("Action"),
                "default": action.default,
                "choices": action.choices and list(action.choices),
                "nargs": action.nargs or None,
                "required": action.required or None,
            }
            options[name] = " ".join(f"{k}={v}" for k, v in settings.items() if v is not None)
    return snapshot


def snapshot_python_api():
    from release_user_code import biased, unbiased

    from cfdebias.models import losses
    from cfdebias.scorers.arguments import CommonOptions

    methods = "fit predict predict_proba effects explain score evaluate save load"
    loss_names = (
        "Prediction cross_entropy inverse_probability_weighting product_of_experts GroupDRO "
        "confidence_regularisation clark_reweighting debiased_focal_loss learned_mixin"
    )
    owners = {
        cfdebias: "Debiaser audit compare probe repair",
        cfdebias.Debiaser: methods,
        losses: loss_names,
    }
    snapshot = {
        "names": ", ".join(sorted(cfdebias.__all__)),
        "common keywords": ", ".join(sorted(CommonOptions.__annotations__)),
        "signatures": {
            name: describe_signature(getattr(owner, name))
            for owner, names in owners.items()
            for name in names.split()
        },
    }

    debiaser = cfdebias.Debiaser(model=biased, shortcuts="auto").fit("current.csv")
    probe = cfdebias.probe("current.csv", biased, "reference.csv", max_calls=6000)
    gate = cfdebias.probe("current.csv", biased, edits="gender", max_flips=1).gate
    comparison = cfdebias.compare("current.csv", biased, unbiased, edits="gender")
    documented_attributes = {
        "Debiaser": (debiaser, "c_ classes_ " + " ".join(debiaser.get_params())),
        "probe": (
            probe,
            "edits terms cues broken gate noise noise_rows steady unanswered calls skipped "
            "score_range reference_rows rows",
        ),
        "gate": (gate, "verdict reason calls_needed edits"),
        "compare": (
            comparison,
            "rows changed labelled mended broken gain low high confidence verdict needs "
            "unanswered edits changes",
        ),
    }
    frames = {
        "audit of a model": cfdebias.audit("current.csv", model=biased),
        "audit of data": cfdebias.audit("reference.csv"),
        "Debiaser.explain": debiaser.explain("dev.csv"),
        "Debiaser.effects": debiaser.effects("dev.csv"),
    }
    snapshot["attributes"] = {}
    for title, (owner, names) in documented_attributes.items():
        values = {name: getattr(owner, name) for name in names.split()}
        snapshot["attributes"][title] = ", ".join(values)
        frames |= {f"{title}.{k}": v for k, v in values.items() if isinstance(v, pd.DataFrame)}
    snapshot["columns"] = {title: describe_frame(frame) for title, frame in frames.items()}
    snapshot["attrs"] = {title: describe_json(f.attrs) for title, f in frames.items() if f.attrs}
    snapshot["Debiaser.evaluate"] = describe_json(debiaser.evaluate("hard.csv", by="side"))
    return snapshot


def snapshot_command_outputs():
    """Describe the JSON that the commands print and the files that they write, without torch."""
    model = "--model release_user_code:biased"
    judge = "judged.csv --text question,a,b --choices a=A,b=B --model release_user_code:judge"
    files = {
        "logits.csv": f"predict current.csv {model}",
        "guarded.json": f"fit current.csv {model} --shortcuts auto",
        "ignore.json": f"fit current.csv {model} --ignore gender,synonyms.txt --max-loss 100",
        "auto.json": f"fit current.csv {model} --ignore auto --against reference.csv",
        "judge.json": f"fit {judge} --ignore order --max-loss 100",
        "tie.json": f"fit dev.csv {model} --task mood.yaml --query tie --max-loss 100",
        "bias.json": "fit-bias train.csv --task mood.yaml --features extended",
        "guarded.csv": f"apply guarded.json hard.csv {model}",
        "ignore.csv": f"apply ignore.json hard.csv {model}",
        "tie.csv": f"apply tie.json hard.csv {model} --allow-import",
    }
    snapshot = {}
    for name, command in files.items():
        run_command(f"{command} -o {name}")
        snapshot[name] = describe_file(name)
    exit_statuses = {
        f"audit current.csv {model} --group side": 0,
        "audit reference.csv --against current.csv": 0,
        f"audit {judge}": 0,
        f"probe current.csv {model} --against reference.csv --max-calls 6000": 0,
        f"probe current.csv {model} --edits gender,release_user_code:shout --max-flips 1": 3,
        f"probe {judge} --max-calls 1000": 0,
        f"probe current.csv {model} --dry-run": 0,
        f"evaluate guarded.json hard.csv {model} --by side": 0,
        f"evaluate ignore.json hard.csv {model}": 0,
        f"evaluate tie.json hard.csv {model} --allow-import": 0,
        "compare current.csv release_user_code:biased auto.json --allow-import --edits gender": 0,
    }
    for command, status in exit_statuses.items():
        snapshot[command] = describe_json(json.loads(run_command(f"{command} --json", status)))
    run_command(COMPARE_COMMAND, expected_status=4)
    snapshot["review.csv"] = describe_file("review.csv")
    return snapshot


def snapshot_training_outputs():
    """Describe what `train`, `repair` and a transformers model's cache store."""
    repair = (
        "repair current.csv --model classifier --ignore word:honestly,gender --epochs 1 "
        "--precision fp32 --max-loss 100 --json -o repaired"
    )
    snapshot = {}
    interrupt_command(TRAIN_COMMAND, step_count=7)
    (checkpoint,) = Path(".trained.training").glob("*/checkpoint.safetensors")
    snapshot["train checkpoint"] = describe_checkpoint(checkpoint)
    run_command(TRAIN_COMMAND)
    snapshot["training.json"] = describe_file("trained/training.json")
    interrupt_command(repair, step_count=2)
    snapshot["repair checkpoint"] = describe_checkpoint(".repaired.repairing/state")
    snapshot["repair --json"] = describe_json(json.loads(run_command(repair)))
    snapshot["repair.json"] = describe_file("repaired/repair.json")
    run_command(PREDICT_COMMAND)
    snapshot["cache header"] = json.loads(Path("cache.jsonl").read_text().splitlines()[0])
    return snapshot


def snapshot_workflow_outputs():
    """Describe every result file but logs and intermediate scores, which follow the code."""
    run_workflow()
    snapshot = {}
    for path in sorted(Path("results").rglob("*")):
        is_temporary = {"logs", "work", "checksums", "benchmarks"} & set(path.parts)
        is_hidden = path.name.startswith(".")
        if not path.is_file() or is_hidden or (is_temporary and path.name != "logits.json"):
            continue
        # The columns of a table are wording, and transformers owns the files of an encoder.
        is_opaque = {"tables", "encoder"} & set(path.parts)
        name = KEY_PATTERN.sub("KEY", path.as_posix())
        snapshot[name] = None if is_opaque else describe_file(path)
    scores = pd.read_csv("results/demo/scores.csv", keep_default_na=False)
    for column in ("method", "query", "features", "sharpness", "metric"):
        snapshot[f"values of {column}"] = ", ".join(sorted(set(scores[column])))
    return snapshot
