"""The `cfdebias probe` command. Slow imports are deferred until it runs."""

import json
from argparse import SUPPRESS, ArgumentTypeError, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cfdebias.cli.options import (
    OPTIONAL_TASK_ARGUMENT,
    ROWS_HELP,
    add_column_options,
    add_command,
    add_model_options,
    format_name_list,
    format_shell_command,
    parse_load_spec,
    parse_model_options,
)
from cfdebias.cli.validation import validate_html_output
from cfdebias.core.errors import UndecidedError, WorseError

if TYPE_CHECKING:
    from cfdebias.probing.search import Probe

GATE_ERROR_BY_VERDICT = {"failed": WorseError, "undecided": UndecidedError}


def add_commands(subparsers: Any) -> None:
    """Add the `probe` command to `subparsers`."""
    parser = add_command(
        subparsers,
        "probe",
        summary="find a model's shortcuts without labels, by perturbing the text",
        example="traffic.csv --model ./my-classifier --against last-year.csv -o probe.html",
    )
    add_argument = parser.add_argument
    add_argument("rows_path", metavar="rows", help=f"{ROWS_HELP}; labels are optional")
    add_argument(
        "--against",
        metavar="FILE",
        help="reference rows from an earlier period: also find the features that have drifted",
    )
    add_argument(
        "--edits",
        metavar="NAME,...",
        help="the perturbations to test: case, punctuation, typos, filler, gender, names, places, "
        "identity, order, a word list, word:WORD or MODULE:FUNCTION; with --choices also length, "
        "format and tone",
    )
    add_argument(
        "--max-calls",
        metavar="N",
        type=int,
        default=20_000,
        help="maximum number of texts to send to the model (default: 20000)",
    )
    add_argument(
        "--max-flips",
        metavar="PERCENT",
        type=float,
        help="run as a gate: exit with 3 if a perturbation's flip rate exceeds this limit, and "
        "with 4 if that is undecided",
    )
    add_argument("--seed", metavar="N", type=int, default=0, help="random seed (default: 0)")
    add_argument("--task", **OPTIONAL_TASK_ARGUMENT)
    add_argument("--json", action="store_true", help="print one JSON object")
    add_argument("-o", "--output", metavar="PAGE.html", help="also write an HTML report")
    add_argument("--logits", type=_reject_logits_option, help=SUPPRESS)
    add_model_options(parser, allow_logits=False)
    add_column_options(parser)
    parser.set_defaults(run=run_probe_command)


def _reject_logits_option(_: str) -> None:
    raise ArgumentTypeError(
        "probe runs the model on edited texts, so saved scores cannot be used. "
        "Pass --model, or with labeled rows use `cfdebias audit --logits`."
    )


def run_probe_command(args: Namespace) -> None:
    """Probe `args.model`, and print the report.

    Args:
        args: The parsed command line.

    Raises:
        WorseError: If the gate fails.
        UndecidedError: If the gate is undecided.
    """
    validate_html_output(args)
    from cfdebias.api.probe import probe_model
    from cfdebias.probing import report

    probe = probe_model(
        args.rows_path,
        parse_model_options(args),
        parse_load_spec(args),
        against=args.against,
        edit_names=args.edits,
        max_flips=args.max_flips,
        max_calls=args.max_calls,
        seed=args.seed,
    )
    suggest_fix = partial(_suggest_fix_command, args, probe)
    if args.output:
        sources = f"{args.model} on {Path(args.rows_path).name}"
        if args.against:
            sources += f", against {Path(args.against).name}"
        report.build_probe_page(probe, suggest_fix, sources).write(args.output)
    if args.json:
        print(json.dumps(report.build_probe_summary(probe)), flush=True)
    else:
        print(report.format_probe(probe, suggest_fix), flush=True)
    if probe.gate and (error_class := GATE_ERROR_BY_VERDICT.get(probe.gate.verdict)):
        raise error_class(probe.gate.reason)


def _suggest_fix_command(
    args: Namespace, probe: "Probe", finding_names: Sequence[str]
) -> dict[str, str]:
    """Return `advice` on `finding_names`, and the `command` that removes them if there is one."""
    edits = probe.edits[probe.edits["name"].isin(finding_names)]
    ignore_value = format_name_list(finding_names)
    if edits["can_ignore"].all():
        command = format_shell_command(args, "fit", ignore=ignore_value, output="debiaser.json")
        return {"advice": "If the model should ignore this:", "command": command}
    if edits["needs_scores"].any():
        return {"advice": "To remove this, the model must give scores and not only its answers."}
    if probe.can_repair:
        command = format_shell_command(args, "repair", ignore=ignore_value, output="repaired")
        return {"advice": "To train this away:", "command": command}
    return {"advice": "Only training removes this, and cfdebias repair cannot train this model."}
