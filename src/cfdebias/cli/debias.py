"""The handlers of `fit`, `apply`, `evaluate`, `fit-bias`, `report` and `snapshot`.

This module is slow to import, so the options of these commands are defined in `parser`.
"""

import json
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from cfdebias.api.fit import fit_debiaser, load_rows_for_debiaser
from cfdebias.bias_model.config import get_bias_model_config
from cfdebias.bias_model.model import fit_bias_model
from cfdebias.cli.options import parse_load_spec, parse_model_options, parse_read_options
from cfdebias.cli.validation import validate_csv_output, validate_output_paths
from cfdebias.core.errors import InputError
from cfdebias.core.progress import show_progress_bar
from cfdebias.core.tasks import load_task
from cfdebias.debias.evaluation import evaluate_debiaser, format_evaluation
from cfdebias.debias.explain import iter_explanations
from cfdebias.debias.ignore import format_coverage
from cfdebias.debias.options import DebiaserOptions
from cfdebias.debias.serialization import load_debiaser_state, save_debiaser_state
from cfdebias.debias.state import DebiaserState
from cfdebias.io import LoadSpec, read_labeled_dataset, write_csv
from cfdebias.render import terminal
from cfdebias.scorers.loading import LazyModel
from cfdebias.scorers.saved_debiaser import get_stored_model, get_stored_options


def run_fit_command(args: Namespace) -> None:
    """Fit a debiaser, save it to `args.output`, and print a summary to standard error."""
    validate_output_paths(args)
    if not (args.task or args.shortcuts or args.ignore):
        raise InputError(
            "Pass --task, --ignore, or --shortcuts auto to correct for all findings of an audit."
        )
    review_path = args.review
    if args.against and not review_path:
        from cfdebias.api.review import get_default_review_path

        review_path = get_default_review_path(args.output)
    state = fit_debiaser(
        DebiaserOptions.from_attributes(args),
        args.rows_path,
        args.logits,
        parse_model_options(args),
        parse_load_spec(args),
        train=args.train,
        against=args.against,
        review_path=review_path,
    )
    save_debiaser_state(state, args.output)
    print(_format_fit_summary(state), file=sys.stderr)


def _format_fit_summary(state: DebiaserState) -> str:
    summary = state.validation_summary
    text = ""
    if "auto" in summary:
        text += terminal.wrap_paragraph(summary["auto"]["summary"]) + "\n"
    if state.edits:
        text += format_coverage(summary["reached"], summary["all_rows"]) + "\n"
    if state.correction:
        text += state.correction.query.describe_fit(state.correction.features, summary)
    has_labels = summary["labelled"]
    if not has_labels and "reached" in summary:
        return f"{text}{summary['changed']:,} of {summary['rows']:,} predictions change."
    qualifier = "" if has_labels else " (estimated)"
    if summary.get("cross_fitted"):
        qualifier = " (cross-fitted)"
    template = "on {rows:,} rows: {plain:.2f} plain, {debiased:.2f} debiased"
    if has_labels:
        template += " ({better:,} mended, {worse:,} broken)"
    return f"{text}Validation {state.task.metric}{qualifier} {template.format(**summary)}."


def load_debiaser_and_model(args: Namespace) -> tuple[DebiaserState, LazyModel | None]:
    """Load the debiaser file `args.debiaser`, and select the model to run.

    Args:
        args: The parsed command line. The stored model name and model options are copied into it,
            where the user passed none.

    Returns:
        The fitted state and the model. The model is None if `--logits` is passed and the debiaser
        ignores no cues.

    Raises:
        InputError: If `--choices` is passed, or a model is needed but none is named.
    """
    state = load_debiaser_state(args.debiaser, allow_import=args.allow_import)
    if args.choices:
        raise InputError("--choices is an option of cfdebias fit, which stores it. Omit it.")
    if not args.model and (state.edits or not args.logits):
        if not state.model:
            required_options = "--model" if state.edits else "--logits or --model"
            raise InputError(f"{args.debiaser} does not name its model. Pass {required_options}.")
        args.model = get_stored_model(state)
    if args.model:
        for name, stored_value in get_stored_options(state).items():
            setattr(args, name, getattr(args, name) or stored_value)
    return state, parse_model_options(args)


def run_apply_command(args: Namespace) -> None:
    """Write each row's original and debiased predictions to `args.output` as CSV."""
    state, model = load_debiaser_and_model(args)
    validate_csv_output(args)
    load_spec = LoadSpec(read_options=parse_read_options(args))
    scored_rows = load_rows_for_debiaser(state, args.rows_path, args.logits, model, load_spec)
    row_count = len(scored_rows.dataset)
    counts = Counter[str]()

    def iter_tables_with_progress() -> Iterator[pd.DataFrame]:
        with show_progress_bar("Debiasing", row_count) as progress_bar:
            for table in iter_explanations(state, scored_rows):
                counts["changed"] += table["changed"].sum()
                counts["no_prediction"] += table["debiased"].isna().sum()
                progress_bar.update(len(table))
                yield table
                if progress_bar.n == progress_bar.total:
                    progress_bar.close()  # before `iter_explanations` logs its final lines

    write_csv(args.output, iter_tables_with_progress())
    print(f"{counts['changed']:,} of {row_count:,} predictions changed.", file=sys.stderr)
    if counts["no_prediction"]:
        print(f"{counts['no_prediction']:,} rows have no answer.", file=sys.stderr)


def run_evaluate_command(args: Namespace) -> None:
    """Print the metrics of the original and debiased predictions on `args.rows_path`."""
    group_columns = tuple(dict.fromkeys(args.by or ()))
    state, model = load_debiaser_and_model(args)
    validate_output_paths(args)
    read_options = parse_read_options(args, group_columns)
    load_spec = LoadSpec(read_options=read_options, label_policy="needed")
    scored_rows = load_rows_for_debiaser(state, args.rows_path, args.logits, model, load_spec)
    metrics = evaluate_debiaser(state, scored_rows, group_columns, args.plot)
    print(json.dumps(metrics) if args.json else format_evaluation(state, metrics, group_columns))


def run_fit_bias_command(args: Namespace) -> None:
    """Fit a bias model on `args.rows_path`, and save it to `args.output`."""
    validate_output_paths(args)
    if args.choices:
        raise InputError("--choices has no effect on a bias model. Omit it.")
    task = load_task(args.task)
    get_bias_model_config(task, args.features)  # validates --features before the rows are read
    task, dataset = read_labeled_dataset(args.rows_path, task, parse_read_options(args))
    bias_model = fit_bias_model(dataset, task, get_bias_model_config(task, args.features))
    bias_model.save(args.output)
    print(json.dumps(dict(bias_model.metadata), indent=2), file=sys.stderr)


def run_report_command(args: Namespace) -> None:
    """Regenerate the tables and figures in `args.experiment_directory`."""
    from cfdebias.experiment.report.pages import write_report

    write_report(Path(args.experiment_directory))


def run_snapshot_command(args: Namespace) -> None:
    """Copy the scores and the report in `args.experiment_directory` to `args.output`."""
    from cfdebias.experiment.report.snapshot import take_snapshot

    take_snapshot(Path(args.experiment_directory), Path(args.output), include_logits=args.logits)


COMMANDS = {
    "fit": run_fit_command,
    "apply": run_apply_command,
    "evaluate": run_evaluate_command,
    "fit-bias": run_fit_bias_command,
    "report": run_report_command,
    "snapshot": run_snapshot_command,
}
