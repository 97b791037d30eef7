"""The `cfdebias compare` command. Slow imports are deferred until it runs."""

import json
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from cfdebias.cli.options import (
    OPTIONAL_TASK_ARGUMENT,
    ROWS_HELP,
    add_column_options,
    add_command,
    add_inference_options,
    parse_load_spec,
    parse_model_options,
)
from cfdebias.cli.validation import validate_html_output
from cfdebias.core.errors import UndecidedError, WorseError


def add_commands(subparsers: Any) -> None:
    """Add the `compare` command to `subparsers`."""
    parser = add_command(
        subparsers,
        "compare",
        summary="test with a few labels whether a new model is more accurate than the old one",
        example="traffic.csv ./my-classifier debiaser.json -o comparison.html",
    )
    add_argument = parser.add_argument
    add_argument("rows_path", metavar="rows", help=f"{ROWS_HELP}; labels are optional")
    add_argument("old", help="the old model, a file of its logits, or a debiaser")
    add_argument(
        "new",
        help="the new model, a file of its logits, or a debiaser; a debiaser that stores no model "
        "is applied to the old one",
    )
    add_argument(
        "--edits",
        metavar="NAME,...",
        help="also measure each model's flip rate under these perturbations",
    )
    add_argument(
        "--review",
        metavar="FILE",
        default="review.csv",
        help="the CSV file to write rows that need a label to, and to read those labels from "
        "(default: review.csv)",
    )
    add_argument("--seed", metavar="N", type=int, default=0, help="random seed (default: 0)")
    add_argument("--task", **OPTIONAL_TASK_ARGUMENT)
    add_argument("--json", action="store_true", help="print one JSON object")
    add_argument(
        "-o", "--output", metavar="PAGE.html", help="also write an HTML report of the changed rows"
    )
    add_inference_options(parser.add_argument_group("options for both models"))
    add_column_options(parser)
    parser.set_defaults(run=run_compare_command)


def run_compare_command(args: Namespace) -> int:
    """Compare `args.old` with `args.new`, and print the report.

    Args:
        args: The parsed command line.

    Returns:
        The exit status: 3 if the new model is worse, and otherwise 0.

    Raises:
        UndecidedError: If a verdict needs more labels or rows.
    """
    validate_html_output(args)
    from cfdebias.api.compare import build_compared_models, compare_models
    from cfdebias.comparison import report

    old_model, new_model = build_compared_models(
        args.old, args.new, partial(parse_model_options, args)
    )
    comparison = compare_models(
        args.rows_path,
        old_model,
        new_model,
        parse_load_spec(args),
        edit_names=args.edits,
        review_path=args.review,
        seed=args.seed,
    )
    if args.output:
        sources = f"{args.old} (old) and {args.new} (new) on {Path(args.rows_path).name}"
        report.build_comparison_page(comparison, sources).write(args.output)
    if args.json:
        print(json.dumps(report.build_comparison_summary(comparison)))
    else:
        print(report.format_comparison(comparison))
    if comparison.needs:
        raise UndecidedError(comparison.needs)
    return WorseError.exit_code if comparison.verdict == "worse" else 0
