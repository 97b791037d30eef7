# Objects and input functions that the rules share.
#
# Each output's name ends in a key: a hash of everything that determines the file
# (cfdebias.experiment.keys). `paths` returns a file's path under the current settings, and `plan`
# looks up a job's parameters by the key in its wildcards.
#
# An input is marked `ancient` if its key is part of the output's key, which makes its modification
# time irrelevant.

import json
import re

from cfdebias.core.errors import exit_on_input_error
from cfdebias.experiment.execution.rerun_triggers import RerunTriggers
from cfdebias.experiment.inputs import get_public_name
from cfdebias.experiment.paths import WorkflowPaths
from cfdebias.experiment.plan import ExperimentPlan
from cfdebias.experiment.report.manifest import (
    FIGURE_LEGENDS,
    FIGURE_TITLES,
    PAGE_TITLES,
    TABLE_TITLES,
    get_output_files,
)
from cfdebias.experiment.step_arguments import StepArguments

SHARED_DIR = session.shared_directory
OUTPUT_DIR = session.output_directory
CONDA_ENV = "../../envs/conda.yaml"

settings = session.settings
keys = session.keys
with exit_on_input_error():
    plan = ExperimentPlan(keys)
# The checksums of all sources of the plan's keys. A job fails if one of them has changed.
CHECKSUMS_PATH = keys.source_checksums.save()
paths = WorkflowPaths(plan, rules, OUTPUT_DIR)
step_arguments = StepArguments(plan)
rerun_triggers = RerunTriggers(session, paths)


def require_until_done(rule_name, get_inputs):
    """Declare the paths from `get_inputs` as inputs that only unfinished jobs require."""
    return ancient(rerun_triggers.require_until_done(rule_name, get_inputs))


def require_for_training(get_paths):
    """Declare an input of the rule `train`. `get_paths` maps a `TrainingJobSpec` to paths."""
    return require_until_done(
        "train", lambda wildcards: get_paths(plan.get_training_spec(wildcards))
    )


def scale_by_attempt(initial_amount):
    """Return a resource function that requests `initial_amount` times the attempt number."""
    return lambda wildcards, attempt: initial_amount * attempt


def get_split_dataset(wildcards):
    """Return the dataset file of the task and split in `wildcards`."""
    return paths.get_dataset_path(wildcards.task, wildcards.split)


def get_training_dataset(wildcards):
    """Return the training split's dataset file for the task in `wildcards`."""
    return paths.get_dataset_path(wildcards.task, "train")


def get_bias_model_feature_set(wildcards):
    """Return the feature set of the `bias_model` job with `wildcards`."""
    return plan.get_feature_set(wildcards, keys.get_bias_model_key)


def get_bias_logits_feature_set(wildcards):
    """Return the feature set of the `bias_logits` job with `wildcards`."""
    return plan.get_feature_set(wildcards, keys.get_bias_logits_key, wildcards.split)


def mark_for_report(name):
    """Return the file of the table or figure `name`, marked for `snakemake --report`."""
    category = "Tables" if name in TABLE_TITLES else "Figures"
    description = TABLE_TITLES.get(name) or f"{FIGURE_TITLES[name]}. {FIGURE_LEGENDS[name]}"
    labels = {"name": name, "shows": description}
    path = OUTPUT_DIR / get_output_files(name)[0]
    return report(path, caption="../report/caption.rst", category=category, labels=labels)


def read_report_caption(wildcards, output):
    """Return the experiment's description for `snakemake --report`, escaped as reStructuredText."""
    caption_path = OUTPUT_DIR / "work/caption.json"
    caption = json.loads(caption_path.read_bytes()) if caption_path.exists() else ""
    return re.sub(r"([\\*`_|:<>])", r"\\\1", caption)
