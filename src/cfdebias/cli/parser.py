"""The top-level argument parser, and the options of the commands that `cli.debias` handles.

This module has no slow imports, so that `--help` is fast.
"""

from argparse import ArgumentParser, BooleanOptionalAction
from typing import Any

from cfdebias.cli import audit, compare, predict, probe, repair, train
from cfdebias.cli.options import (
    GROUP_ARGUMENT,
    ROWS_HELP,
    TASK_ARGUMENT,
    add_column_options,
    add_command,
    add_model_options,
)
from cfdebias.core import __version__

FEATURES_METAVAR = "as_released|as_written|extended|second_sentence"


def _parse_sharpness(text: str) -> str | float:
    try:
        return float(text)
    except ValueError:
        return text


def _add_debiaser_options(parser: Any) -> None:
    parser.add_argument("debiaser", help="a file written by cfdebias fit")
    parser.add_argument("rows_path", metavar="rows", help=ROWS_HELP)
    add_model_options(parser, required=False)
    add_column_options(parser)


def _add_fit_command(subparsers: Any) -> None:
    parser = add_command(
        subparsers,
        "fit",
        summary="fit a debiaser on validation rows",
        example="dev.jsonl --logits logits.csv --shortcuts auto -o debiaser.json",
    )
    add_argument = parser.add_argument
    add_argument("rows_path", metavar="validation", help=f"in-distribution {ROWS_HELP}")
    add_argument(
        "--task",
        metavar=TASK_ARGUMENT["metavar"],
        help="a built-in task or a task file; required without --shortcuts or --ignore",
    )
    add_argument("-o", "--output", metavar="FILE", required=True, help="the JSON file to write")
    add_argument(
        "--train",
        metavar="FILE",
        help="labeled rows on which to count the shortcut features or fit the bias model",
    )
    add_argument(
        "--keep-probabilities",
        action=BooleanOptionalAction,
        help="keep the probabilities of rows that no edit or shortcut affects (default), or "
        "calibrate all rows",
    )
    add_argument(
        "--max-loss",
        metavar="POINTS",
        type=float,
        help="save the debiaser even if it lowers the validation score by up to this many "
        "percentage points",
    )

    add_argument = parser.add_argument_group(
        "ignoring cues, by editing them out before --model runs"
    ).add_argument
    add_argument(
        "--ignore",
        metavar="auto|NAME,...",
        help="perturbations such as gender, or cues such as word:honestly; auto needs --against",
    )
    add_argument(
        "--against",
        metavar="REFERENCE",
        help="for auto: reference rows on which the model performed well; labels are optional",
    )
    add_argument(
        "--review",
        metavar="FILE",
        help="for auto: the CSV file of rows to label (default: next to the output)",
    )

    add_argument = parser.add_argument_group(
        "conditional logit adjustment (the guarded query), the default without --ignore"
    ).add_argument
    add_argument(
        "--shortcuts",
        metavar="auto|NAME,...",
        help="auto for all findings of an audit, or names such as negation or word:spielberg "
        "(default: the task's shortcuts)",
    )
    add_argument(
        "--tolerance",
        metavar="POINTS",
        type=float,
        help="maximum accuracy drop on each shortcut's bias-aligned rows (default: 5)",
    )
    add_argument("--group", **GROUP_ARGUMENT)

    add_argument = parser.add_argument_group("or a correction with a bias model").add_argument
    add_argument(
        "--query",
        metavar="tie|te|log_te",
        help="the inference method; required for the next three options",
    )
    add_argument(
        "--features",
        metavar=FEATURES_METAVAR,
        help="the bias model (default: extended for log_te, otherwise as_released)",
    )
    add_argument(
        "--sharpness",
        metavar="as_released|as_written|off|budget|NUMBER",
        type=_parse_sharpness,
        help="the correction strength c, or the method that estimates it "
        "(default: budget for log_te, otherwise as_released)",
    )
    add_argument(
        "--budget",
        metavar="POINTS",
        type=float,
        help="maximum drop in the in-distribution score (default: 0.5)",
    )
    add_model_options(parser)
    add_column_options(parser)


def _add_debiasing_commands(subparsers: Any) -> None:
    """Add `fit`, `apply`, `evaluate` and `fit-bias` to `subparsers`."""
    _add_fit_command(subparsers)

    parser = add_command(
        subparsers,
        "apply",
        summary="write the original and the debiased predictions",
        example="debiaser.json test.jsonl --logits test-logits.csv -o predictions.csv",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="the CSV file to write (default: standard output)"
    )
    _add_debiaser_options(parser)

    parser = add_command(
        subparsers,
        "evaluate",
        summary="evaluate the original and the debiased predictions on labeled rows",
        example="debiaser.json hans.txt --logits hans-logits.csv --by subcase",
    )
    parser.add_argument(
        "--by",
        metavar="COLUMN",
        action="append",
        help="also report each value of this column, and the worst group; repeat to group by "
        "several columns",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--plot",
        metavar="FILE",
        help="plot the trade-off against the validation score: .png, .pdf or .svg",
    )
    _add_debiaser_options(parser)

    parser = add_command(
        subparsers,
        "fit-bias",
        summary="fit a bias model like those included in the package",
        example="train.jsonl --task mnli --features extended -o mnli-extended.json",
    )
    add_argument = parser.add_argument
    add_argument("rows_path", metavar="train", help=f"labeled {ROWS_HELP}")
    add_argument("--task", required=True, **TASK_ARGUMENT)
    add_argument("--features", required=True, metavar=FEATURES_METAVAR)
    add_argument("-o", "--output", metavar="FILE", required=True, help="the JSON file to write")
    add_column_options(parser)


def _add_workflow_commands(subparsers: Any) -> None:
    """Add `workflow`, `report` and `snapshot` to `subparsers`."""
    add_command(
        subparsers,
        "workflow",
        summary="reproduce the paper's tables in this directory; takes all Snakemake options",
        example="--cores 2 --config experiment=laptop",
    )

    parser = add_command(
        subparsers,
        "report",
        summary="regenerate an experiment's tables and figures from its score files",
        example="results/reference/laptop",
    )
    parser.add_argument(
        "experiment_directory", metavar="directory", help="a finished experiment or a snapshot"
    )

    parser = add_command(
        subparsers,
        "snapshot",
        summary="copy a finished experiment's scores and report, without any data",
        example="results/laptop -o results/reference/laptop",
    )
    parser.add_argument("experiment_directory", metavar="directory", help="a finished experiment")
    parser.add_argument("-o", "--output", metavar="DIR", required=True)
    parser.add_argument(
        "--logits",
        action="store_true",
        help="also copy the logits of trained runs and Hub models, in the layout of logits_dir",
    )


def build_parser() -> ArgumentParser:
    """Build the parser for `cfdebias` and all of its commands."""
    parser = ArgumentParser(
        prog="cfdebias",
        description="Find a text classifier's shortcuts, and remove them.",
        epilog="cfdebias COMMAND --help shows a command's options and an example.",
    )
    parser.add_argument("--version", action="version", version=f"cfdebias {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    audit.add_commands(subparsers)
    probe.add_commands(subparsers)
    predict.add_commands(subparsers)
    _add_debiasing_commands(subparsers)
    repair.add_commands(subparsers)
    compare.add_commands(subparsers)
    train.add_commands(subparsers)
    _add_workflow_commands(subparsers)
    return parser
