"""Checks of the output paths and of `--encoding`, which commands run before any slow work."""

import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from cfdebias.core.errors import InputError

# The flag of each option that names an output file.
OUTPUT_OPTIONS = {"output": "-o", "plot": "--plot"}
MODEL_PATH_OPTIONS = ("model", "old", "new")
# A file with one of these suffixes is not part of a model, even if it is in a model's directory.
NON_MODEL_SUFFIXES = (".csv", ".gz", ".html", ".htm", ".png", ".pdf", ".svg")
# The options whose files are read without `--encoding`.
ENCODING_EXEMPT_OPTIONS = ("model", "debiaser", "cache", "review")
BINARY_TABLE_SUFFIXES = (".parquet", ".xlsx", ".npy", ".npz")


def validate_output_paths(args: Namespace) -> None:
    """Raise `InputError` if an output file in `args` is a directory, an input or Python code."""
    for output_option, flag in OUTPUT_OPTIONS.items():
        if not (output_name := getattr(args, output_option, None)):
            continue
        output_path = Path(output_name)
        if output_path.is_dir():
            raise InputError(f"{output_path} is a directory. Pass a file name to {flag}.")
        if output_path.suffix == ".py" or any(
            _would_overwrite_input(output_path, input_option, input_path)
            for input_option, input_path in _iter_input_paths(args)
        ):
            raise InputError(
                f"{output_path} is also an input, or is Python code. Pass another name to {flag}."
            )


def validate_csv_output(args: Namespace) -> None:
    """Run `validate_output_paths`, and reject an `args.output` with another format's suffix."""
    validate_output_paths(args)
    suffixes = Path(args.output or "").suffixes[-2:]
    if {".json", ".jsonl", ".parquet", ".xlsx", ".npy"} & set(suffixes):
        raise InputError(
            f"The output is CSV, but {args.output} has another format's suffix. Use .csv."
        )


def validate_html_output(args: Namespace) -> None:
    """Run `validate_output_paths`, and reject an `args.output` without an HTML suffix."""
    validate_output_paths(args)
    if args.output and Path(args.output).suffix.lower() not in (".html", ".htm"):
        raise InputError(
            "-o writes an HTML report, so its name must end in .html. For scripts, use --json."
        )


def validate_encoding_option(args: Namespace) -> None:
    """Raise `InputError` if `args.encoding` is set but no input is a text file."""
    if not getattr(args, "encoding", None):
        return
    input_paths = [
        path for option, path in _iter_input_paths(args) if option not in ENCODING_EXEMPT_OPTIONS
    ]
    if input_paths and all(
        path.is_dir() or path.suffix in BINARY_TABLE_SUFFIXES for path in input_paths
    ):
        raise InputError("--encoding has no effect, because no input is a text file. Omit it.")


def _iter_input_paths(args: Namespace) -> Iterator[tuple[str, Path]]:
    """Yield `(option, path)` for the inputs in `args`, and for those in a debiaser or task file."""
    from cfdebias.core.tasks import load_task
    from cfdebias.scorers.saved_debiaser import is_debiaser, resolve_debiaser_state

    for option, value in vars(args).items():
        if option in (*OUTPUT_OPTIONS, "command") or not isinstance(value, str):
            continue
        # The value may be one path, or a comma-separated list that includes paths.
        for candidate in filter(None, {value, *(part.strip(' "') for part in value.split(","))}):
            if os.path.exists(candidate) or option in ("cache", "review"):
                yield option, Path(candidate)
        if option in MODEL_PATH_OPTIONS and is_debiaser(value):
            yield option, Path(resolve_debiaser_state(value, args.allow_import).model or value)
        if option == "task":
            for split_path in load_task(value).files.values():
                yield option, Path(split_path)


def _would_overwrite_input(output_path: Path, input_option: str, input_path: Path) -> bool:
    """Return whether `output_path` is `input_path`, or an existing input file inside it."""
    from cfdebias.scorers.saved_debiaser import is_debiaser

    if not output_path.is_file():
        return not output_path.exists() and output_path.resolve() == input_path.resolve()
    if not input_path.is_dir():
        return input_path.exists() and output_path.samefile(input_path)
    if input_option in MODEL_PATH_OPTIONS and (
        output_path.suffix in NON_MODEL_SUFFIXES or is_debiaser(output_path)
    ):
        return False
    return output_path.parent.resolve().is_relative_to(input_path.resolve())
