"""The `cfdebias repair` command. Slow imports are deferred until it runs."""

import json
import logging
from argparse import SUPPRESS, Namespace
from typing import Any

from cfdebias.cli.options import (
    OPTIONAL_TASK_ARGUMENT,
    ROWS_HELP,
    add_column_options,
    add_command,
    add_model_options,
    parse_load_spec,
    parse_model_options,
)
from cfdebias.models.repair.config import RepairConfig

# These are hidden from the help but still parsed, so that the error can suggest an alternative.
UNSUPPORTED_OPTIONS = ("prompt", "answers", "api", "concurrency", "choices")
# The metavar and the help text of the shared options that mean something else in this command.
HELP_OVERRIDES = {
    "model": ("ID|DIR", "a transformers classifier, which may be multi-label or have one output"),
    "scores": ("NAME", "the output of a multi-label model to report on; all outputs are trained"),
    "precision": (None, "training precision (default: the fastest that the device supports)"),
}


def add_commands(subparsers: Any) -> None:
    """Add the `repair` command to `subparsers`."""
    parser = add_command(
        subparsers,
        "repair",
        summary="fine-tune a copy of a model to ignore cues, without labels; resumable",
        example="rows.csv --model ./my-classifier --ignore filler,word:honestly -o repaired",
    )
    add_argument = parser.add_argument
    add_argument("rows_path", metavar="rows", help=f"{ROWS_HELP}; labels are optional")
    add_argument(
        "--ignore",
        metavar="auto|NAME,...",
        required=True,
        help="perturbations such as gender, or cues as word:… and phrase:…",
    )
    add_argument("--against", metavar="FILE", help="for auto: reference rows from before the drift")
    add_argument(
        "--review",
        metavar="FILE",
        help="for auto: the CSV file of rows to label (default: DIR.review.csv)",
    )
    add_argument(
        "--validation",
        metavar="FILE",
        help="the rows to evaluate on (default: hold out a fifth, up to 300)",
    )
    add_argument(
        "--max-loss",
        metavar="POINTS",
        type=float,
        help="the accuracy drop on labeled held-out rows to accept",
    )
    add_argument("--task", **OPTIONAL_TASK_ARGUMENT)
    add_argument("--json", action="store_true", help="print one JSON object")
    add_argument("-o", "--output", metavar="DIR", required=True, help="the new model's directory")

    add_argument = parser.add_argument_group("training options").add_argument
    add_argument(
        "--layers",
        metavar="N",
        type=int,
        help="number of top layers to fine-tune (default: a third, and at least 2)",
    )
    add_argument("--epochs", metavar="N", type=int, help="(default: 1, or up to 5 on few rows)")
    add_argument(
        "--learning-rate", metavar="X", type=float, help="(default: 5e-5 for a hidden size of 768)"
    )
    add_argument(
        "--batch-size", metavar="N", type=int, default=RepairConfig.batch_size, help="(default: 16)"
    )
    add_argument(
        "--seed", metavar="N", type=int, default=RepairConfig.seed, help="random seed (default: 1)"
    )
    add_model_options(parser, allow_logits=False)
    add_column_options(parser)
    for action in parser._actions:
        if action.dest in UNSUPPORTED_OPTIONS:
            action.help = SUPPRESS
        elif action.dest in HELP_OVERRIDES:
            action.metavar, action.help = HELP_OVERRIDES[action.dest]
    parser.set_defaults(run=run_repair_command)


def run_repair_command(args: Namespace) -> None:
    """Fine-tune a copy of `args.model`, save it in `args.output`, and print the report."""
    from cfdebias.api.repair import RepairOptions, repair_model
    from cfdebias.models.repair.report import format_repair_report

    logging.getLogger("cfdebias.models").setLevel(logging.INFO)
    options = RepairOptions(
        ignore=args.ignore,
        output=args.output,
        against=args.against,
        review=args.review,
        validation=args.validation,
        max_loss=args.max_loss,
    )
    config = RepairConfig(
        layers=args.layers,
        learning_rate=args.learning_rate,
        epochs=args.epochs,
        batch_size=args.batch_size,
        seed=args.seed,
    )
    model = parse_model_options(args)
    report = repair_model(args.rows_path, model, parse_load_spec(args), options, config)
    if args.json:
        print(json.dumps(report))
    elif report["ignore"]:
        print(f"{format_repair_report(report)}\n\nWrote {args.output}.")
