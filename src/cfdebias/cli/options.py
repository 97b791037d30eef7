"""Defining and parsing the options that commands share, and formatting suggested commands.

Slow imports are deferred, so that `--help` is fast.
"""

import csv
import io
import re
import shlex
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cfdebias.cli.resume import get_resume_cache_path
from cfdebias.core.task_metadata import BUILT_IN_METADATA
from cfdebias.models import PRECISIONS

if TYPE_CHECKING:
    from cfdebias.io import LoadSpec, ReadOptions
    from cfdebias.scorers.loading import LazyModel

ROWS_HELP = "rows of text: JSONL, JSON, CSV, TSV, Parquet or xlsx, optionally compressed"
MODEL_HELP = "a Hub model, a directory, a debiaser, or a custom function or scikit-learn pipeline"
COLUMN_HELP = {
    "first": "the premise, evidence or first question",
    "second": "the hypothesis, claim or second question",
    "text": "the text column, or several such as question,answer_a,answer_b",
    "label": "the gold label",
    "id": "the row id that joins --logits to the rows; or the keyword position or index",
}
TASK_ARGUMENT = {
    "metavar": "|".join([*BUILT_IN_METADATA, "FILE"]),
    "help": "a built-in task or a task file",
}
OPTIONAL_TASK_ARGUMENT = {
    **TASK_ARGUMENT,
    "help": "a built-in task or a task file (default: the model's classes)",
}
GROUP_ARGUMENT = {
    "metavar": "COLUMN",
    "action": "append",
    "help": "also test each value of this column as a shortcut; may be repeated",
}
# Options that are passed once per value. Other list options are comma-separated.
REPEATABLE_OPTIONS = ("group",)


def add_command(subparsers: Any, name: str, summary: str, example: str) -> Any:
    """Add a subcommand.

    Args:
        subparsers: The result of `ArgumentParser.add_subparsers`.
        name: The command's name.
        summary: Its one-line description, in lowercase and without a final period.
        example: The arguments of the example at the end of its help.

    Returns:
        The command's parser.
    """
    return subparsers.add_parser(
        name,
        help=summary,
        description=summary[0].upper() + summary[1:] + ".",
        epilog=f"example:\n  cfdebias {name} {example}",
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def parse_comma_list(text: str) -> list[str]:
    """Split `text` at commas, and strip the whitespace around each name."""
    return [name.strip() for name in text.split(",")]


def add_model_options(parser: Any, *, allow_logits: bool = True, required: bool = True) -> None:
    """Add `--model` and the inference options.

    Args:
        parser: The command's parser.
        allow_logits: Whether to add `--logits` as an alternative. If not, `--model` is required.
        required: With `allow_logits`, whether one of `--model` and `--logits` is required.
    """
    group = parser.add_argument_group("model options")
    source_group = group.add_mutually_exclusive_group(required=required) if allow_logits else group
    source_group.add_argument(
        "--model", metavar="ID|DIR|MODULE:NAME", help=MODEL_HELP, required=not allow_logits
    )
    if allow_logits:
        source_group.add_argument(
            "--logits", metavar="FILE", help="the model's saved logits or probabilities"
        )
    add_inference_options(group)


def add_inference_options(group: Any) -> None:
    """Add the options for running a model and reading its scores to the argument `group`."""
    add_argument = group.add_argument
    add_argument(
        "--scores",
        metavar="NAME,...",
        type=parse_comma_list,
        help="the columns of --logits to read, or one output of a multi-label model",
    )
    add_argument(
        "--prompt",
        metavar="TEXT",
        help="for a generative model: a template with a placeholder per field, such as {text}",
    )
    add_argument(
        "--answers",
        metavar="A,B",
        type=parse_comma_list,
        help="for a generative model: the response that stands for each class",
    )
    add_argument(
        "--labels",
        metavar="A,B,C",
        type=parse_comma_list,
        help="the class of each output, in order, if the output names are missing or wrong",
    )
    add_argument("--api", metavar="URL", help="an OpenAI-compatible chat server to run the model")
    add_argument(
        "--concurrency", metavar="N", type=int, help="concurrent requests to --api (default: 8)"
    )
    add_argument(
        "--dry-run", action="store_true", help="print the maximum number of model calls, and exit"
    )
    add_argument("--cache", metavar="FILE", help="store the model's outputs for later commands")
    add_argument("--precision", choices=PRECISIONS, help="inference precision (usually fp32)")
    add_argument(
        "--allow-import",
        action="store_true",
        help="allow importing the custom model or features that a debiaser file names",
    )
    add_argument(
        "--trust-remote-code",
        action="store_true",
        help="allow running the Python code in the model's repository",
    )


def add_column_options(parser: Any, *, include_gold_labels: bool = True) -> None:
    """Add the column options to `parser`, and `--gold-labels` if `include_gold_labels` is true."""
    group = parser.add_argument_group(
        "input columns, if they are not detected; a.b selects a field of a nested record"
    )
    for name, help_text in COLUMN_HELP.items():
        group.add_argument(f"--{name}", metavar="COLUMN", help=help_text)
    group.add_argument(
        "--choices",
        metavar="FIELD=CLASS,...",
        help="for a judge: each field that holds a candidate answer, and the class that selects it",
    )
    group.add_argument("--encoding", metavar="NAME", help="input file encoding (default: utf-8)")
    if include_gold_labels:
        group.add_argument(
            "--gold-labels",
            metavar="A,B,C",
            type=parse_comma_list,
            help="the classes that the gold labels 0, 1, … stand for",
        )


def parse_read_options(args: Namespace, extra_columns: tuple[str, ...] = ()) -> "ReadOptions":
    """Build the `ReadOptions` for `args`, which also read `extra_columns`."""
    from cfdebias.scorers.arguments import build_read_options

    option_names = (*COLUMN_HELP, "scores", "labels", "gold_labels", "choices", "encoding")
    option_values = {name: getattr(args, name, None) for name in option_names}
    return build_read_options({**option_values, "keep": extra_columns})


def parse_load_spec(args: Namespace, extra_columns: tuple[str, ...] = ()) -> "LoadSpec":
    """Build the `LoadSpec` for the task and columns in `args`, plus `extra_columns`."""
    from cfdebias.io import LoadSpec
    from cfdebias.scorers.arguments import resolve_task

    task = resolve_task(getattr(args, "task", None))
    return LoadSpec(task, parse_read_options(args, extra_columns))


def parse_model_options(args: Namespace, model_name: str | None = None) -> "LazyModel | None":
    """Build the model that a command runs.

    Args:
        args: The parsed command line.
        model_name: The model for a command that has no `--model` option, such as `compare`.

    Returns:
        The model with its options, or None if no model is named, as with `--logits`.
    """
    from cfdebias.scorers.loading import build_lazy_model

    option_names = ("prompt", "answers", "scores", "api", "concurrency", "cache", "allow_import")
    return build_lazy_model(
        getattr(args, "model", model_name),
        precision=args.precision or "auto",
        trust_remote_code=args.trust_remote_code,
        is_cli_process=True,
        resume_cache_path=get_resume_cache_path(args),
        **{name: getattr(args, name, None) for name in option_names},
    )


def format_shell_command(args: Namespace, command: str, **overrides: Any) -> str:
    """Format a command for the user to run next, on the same rows and model as the current one.

    Args:
        args: The current command line, whose task, model and column options are inherited.
        command: The name of the next command.
        **overrides: Options to add or replace, which must include `output`. None omits an option.

    Returns:
        `cfdebias COMMAND ROWS OPTIONS`, quoted for a shell.
    """
    shared_parser = ArgumentParser()
    add_model_options(shared_parser)
    add_column_options(shared_parser)
    inherited_names = [*vars(shared_parser.parse_args(["--model", "any"])), "task"]
    output_path = Path(overrides["output"])
    # The output must not replace the model or its predecessors, so increment the numeric suffix.
    if match := re.fullmatch(rf"{output_path.stem}(?:-(\d+))?", Path(args.model or "").stem):
        overrides["output"] = output_path.with_stem(f"{output_path.stem}-{int(match[1] or 1) + 1}")
    rows_path = args.rows_path
    argv = ["cfdebias", command, f"./{rows_path}" if rows_path.startswith("-") else rows_path]
    option_values = {name: getattr(args, name, None) for name in inherited_names} | overrides
    for name, value in option_values.items():
        flag = "-o" if name == "output" else f"--{name.replace('_', '-')}"
        if value is True:
            argv.append(flag)
        elif value:
            for item in value if name in REPEATABLE_OPTIONS else [value]:
                text = ",".join(item) if isinstance(item, list | tuple) else str(item)
                argv += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return shlex.join(argv)


def format_name_list(names: Sequence[str]) -> str:
    """Join `names` for `--shortcuts` or `--ignore`, quoting a name with a comma as CSV does."""
    buffer = io.StringIO()
    csv.writer(buffer).writerow(names)
    return buffer.getvalue().removesuffix("\r\n")
