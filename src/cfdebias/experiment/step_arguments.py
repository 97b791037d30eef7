"""Command-line arguments of the steps that are too long to write inline in the rules."""

import json

from cfdebias.experiment.config_entries import get_task_setting
from cfdebias.experiment.inputs import get_public_name
from cfdebias.experiment.plan import ExperimentPlan, Wildcards
from cfdebias.experiment.runs import ExperimentRun, get_grouped_splits


def _format_options(**options: object) -> list[str]:
    """Format each of `options` that is not None as `--name value...`."""
    arguments = []
    for name, value in options.items():
        if value is not None:
            values = value if isinstance(value, list) else [value]
            arguments += [f"--{name}".replace("_", "-"), *map(str, values)]
    return arguments


class StepArguments:
    """Builds the options that pass the settings to each step.

    Args:
        plan: The experiment's runs, in which a job is looked up by its wildcards.
    """

    def __init__(self, plan: ExperimentPlan) -> None:
        self.plan = plan
        self.keys = plan.keys
        self.settings = plan.settings

    def format_settings(self, *names: str) -> list[str]:
        """Return an option for each of the workflow settings in `names`."""
        return _format_options(**{name: getattr(self.settings, name) for name in names})

    def build_fetch_args(self, wildcards: Wildcards) -> list[str]:
        """Return the options of the `fetch` job with `wildcards`."""
        return _format_options(
            gold_labels=self.settings.gold_labels.get(f"{wildcards.task}/{wildcards.split}"),
            generated_rows=self.keys.get_generated_row_count(wildcards.task, wildcards.split),
        )

    def build_split_args(self, wildcards: Wildcards) -> list[str]:
        """Return the options of the `split` job with `wildcards`."""
        held_out_splits, max_rows = self.keys.get_split_parameters(wildcards.task, wildcards.split)
        return _format_options(held_out_splits=held_out_splits, max_rows=max_rows)

    def build_groups_args(self, wildcards: Wildcards) -> list[str]:
        """Return the options of the `groups` job with `wildcards`."""
        splits, required_splits = self.plan.get_grouped_splits(wildcards.task)
        return _format_options(splits=splits, required_splits=required_splits)

    def build_train_args(self, wildcards: Wildcards) -> list[str]:
        """Return the method and hyperparameter options of the `train` job with `wildcards`."""
        spec = self.plan.get_training_spec(wildcards)
        method = self.settings.get_method(spec.method)
        return _format_options(
            loss=method.loss,
            sampler=method.sampler_path,
            adjustment=method.adjustment_path,
            grouped_splits=get_grouped_splits(self.settings, spec) or None,
            params=spec.params,
            encoder=spec.encoder,
            max_length=spec.max_length,
            **spec.hyperparameters,
            **self.keys.get_row_selection(spec),
        )

    def build_predict_args(self, wildcards: Wildcards) -> list[str]:
        """Return the options of the `predict` job with `wildcards`.

        Only an existing model and a run with `ignore` need any.
        """
        task_source = self.plan.get_task_source(wildcards)
        if run := self.plan.find_ignore_run(wildcards):
            return _format_options(task_source=task_source, ignore=list(run.ignore))
        if not isinstance(model := self.plan.get_prediction_model(wildcards), str):
            return []
        return _format_options(
            model_name=model, task_source=task_source, labels=self.settings.labels.get(model)
        )

    def build_score_args(self, wildcards: Wildcards) -> list[str]:
        """Return the model and inference options of the `score` job with `wildcards`."""
        run = self.plan.get_run(wildcards)
        queries = self.settings.model_dump(include={"queries"})["queries"]
        return self.format_settings("sharpness", "budget", "tolerance") + _format_options(
            model_name=get_public_name(run.model),
            labels=self._get_labels(run),
            feature_set=run.features,
            shortcuts=get_task_setting(run.task, self.settings.shortcuts),
            queries=json.dumps(queries) if queries else None,
        )

    def format_audit_runs(self, wildcards: Wildcards) -> str:
        """Return the JSON value of `--runs` for the `audit` job with `wildcards`."""
        return json.dumps(
            [
                (get_public_name(run.model), run.system, run.seed, self._get_labels(run))
                for run in self.plan.audited_runs[wildcards.task]
            ]
        )

    def _get_labels(self, run: ExperimentRun) -> list[str] | None:
        """Return the configured class order of `run`. Trained models name their classes."""
        return None if run.training_spec else self.settings.labels.get(run.model)
