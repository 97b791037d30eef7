"""The `cfdebias audit` command. Slow imports are deferred until it runs."""

import json
from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cfdebias.cli.options import (
    GROUP_ARGUMENT,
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
from cfdebias.core.errors import InputError

if TYPE_CHECKING:
    from cfdebias.auditing.data_audit import DataAudit
    from cfdebias.auditing.text_report import FixSuggestion
    from cfdebias.io import LoadSpec
    from cfdebias.scorers.loading import LazyModel

# An encoder that is small enough to train on a CPU, and its learning rate. The key says whether
# the dataset is in English.
SMALL_ENCODERS = {
    True: ("google/bert_uncased_L-2_H-128_A-2", "3e-4"),
    False: ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "5e-5"),
}
IGNORE_ORDER_SUGGESTION = (
    "To ask in every order, and abstain where the answers differ, fit with --ignore order."
)


def add_commands(subparsers: Any) -> None:
    """Add the `audit` command to `subparsers`."""
    parser = add_command(
        subparsers,
        "audit",
        summary="find a classifier's shortcuts or, without a model, a dataset's artifacts",
        example="dev.csv --model ./my-classifier -o audit.html",
    )
    add_argument = parser.add_argument
    add_argument("rows_path", metavar="rows", help=f"labeled {ROWS_HELP}")
    add_argument("--task", **OPTIONAL_TASK_ARGUMENT)
    add_argument("--group", **GROUP_ARGUMENT)
    add_argument(
        "--against", metavar="FILE", help="without a model: find rows that are also in this file"
    )
    add_argument("--json", action="store_true", help="print one JSON object")
    add_argument("-o", "--output", metavar="PAGE.html", help="also write an HTML report")
    add_model_options(parser, required=False)
    add_column_options(parser)
    parser.set_defaults(run=run_audit_command)


def run_audit_command(args: Namespace) -> None:
    """Audit the model or logits in `args`, or the dataset if there are neither."""
    validate_html_output(args)
    load_spec = parse_load_spec(args, tuple(args.group or ()))
    model = parse_model_options(args)
    if model or args.logits:
        _audit_model(args, model, load_spec)
    else:
        _audit_dataset(args, load_spec)


def _audit_model(args: Namespace, model: "LazyModel | None", load_spec: "LoadSpec") -> None:
    from cfdebias.api.audit import audit_model_rows
    from cfdebias.auditing.html_report import build_model_audit_page
    from cfdebias.auditing.text_report import FixSuggestion, format_model_audit
    from cfdebias.debias.suggestions import iter_suggestions

    audit, dataset = audit_model_rows(args.rows_path, args.logits, model, load_spec, args.against)
    # The iterator is lazy, because each suggestion is verified by fitting its correction.
    suggestions: Iterable[FixSuggestion] = iter_suggestions(
        audit, partial(_format_fit_command, args)
    )
    if audit.judge_biases:  # no correction is fitted for a judge
        command = format_shell_command(args, "fit", ignore="order", output="debiaser.json")
        order_suggestion = FixSuggestion(IGNORE_ORDER_SUGGESTION, command if args.model else "")
        suggestions = [order_suggestion] + [FixSuggestion("")] * len(audit.shortcuts)
    if args.output:
        suggestions = list(suggestions)
        sources = f"{args.model or Path(args.logits).name} on {Path(args.rows_path).name}"
        build_model_audit_page(audit, sources, dataset, suggestions).write(args.output)
    if args.json:
        summary = {**audit.build_summary(), "shortcuts": audit.shortcuts.to_dict("records")}
        print(json.dumps(summary))
    else:
        print(format_model_audit(audit, suggestions))


def _audit_dataset(args: Namespace, load_spec: "LoadSpec") -> None:
    from cfdebias.api.audit import audit_dataset_rows
    from cfdebias.auditing.data_report import build_data_audit_page, format_data_audit

    for option in ("allow-import", "trust-remote-code"):
        if getattr(args, option.replace("-", "_")):
            raise InputError(f"--{option} has no effect without a model or scores. Omit it.")
    audit = audit_dataset_rows(args.rows_path, load_spec, args.against)
    suggestion = _suggest_train_command(args, audit)
    if args.output:
        build_data_audit_page(audit, Path(args.rows_path).name, suggestion).write(args.output)
    if args.json:
        artifacts = audit.artifacts.to_dict("records")
        summary = {**audit.build_summary(), "artifacts": artifacts, "command": suggestion.command}
        print(json.dumps(summary))
    else:
        print(format_data_audit(audit, suggestion))


def _suggest_train_command(args: Namespace, audit: "DataAudit") -> "FixSuggestion":
    """Suggest a command that trains a model to avoid the strongest artifacts in `audit`."""
    from cfdebias.auditing.text_report import MAX_PRINTED_FINDINGS, FixSuggestion
    from cfdebias.text.language import is_english_corpus

    if audit.artifacts.empty:
        return FixSuggestion("")
    if len(audit.dataset.fields) > 2:
        return FixSuggestion(
            "cfdebias train takes rows of one text or two, so it cannot train on these."
        )
    classes = audit.task.classes
    if set(audit.gold_labels) != set(range(len(classes))):
        return FixSuggestion(
            f"cfdebias train needs rows of each of {', '.join(classes)}, and of no other class."
        )
    strongest_flags = audit.artifacts["flag"][:MAX_PRINTED_FINDINGS].drop_duplicates().tolist()
    encoder, learning_rate = SMALL_ENCODERS[is_english_corpus(audit.dataset.second)]
    command = format_shell_command(
        args,
        "train",
        method="poe",
        shortcuts=format_name_list(strongest_flags),
        encoder=encoder,
        learning_rate=learning_rate,
        output="debiased-model",
    )
    return FixSuggestion(
        "This trains a small model against the strongest. Take the honest ones out of "
        "--shortcuts. For a larger model, change --encoder and leave out --learning-rate.",
        command,
    )


def _format_fit_command(args: Namespace, shortcut: str, tolerance: int | None = None) -> str:
    """Format the `cfdebias fit` command that corrects for `shortcut`."""
    return format_shell_command(
        args,
        "fit",
        group=args.group if shortcut == "auto" else None,
        shortcuts=format_name_list([shortcut]),
        tolerance=tolerance,
        output="debiaser.json",
    )
