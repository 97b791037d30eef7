"""The entry point of the `cfdebias` command."""

import errno
import gc
import logging
import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from cfdebias.cli.parser import build_parser
from cfdebias.cli.resume import manage_resume_cache
from cfdebias.cli.validation import validate_encoding_option
from cfdebias.core.errors import InputError, InputWarning


def _show_warning(message: Any, *_: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _dispatch_command(args: Namespace) -> int | None:
    """Run the command's handler, and return its exit status or None for success.

    The handler is `args.run` if the subparser sets one, and otherwise in `debias.COMMANDS`.
    """
    validate_encoding_option(args)
    if getattr(args, "dry_run", False):
        from cfdebias.cli.dry_run import print_call_estimate

        print_call_estimate(args)
        return None
    with manage_resume_cache(args):
        if hasattr(args, "run"):
            return args.run(args)
        from cfdebias.cli import debias

        return debias.COMMANDS[args.command](args)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one `cfdebias` command.

    Args:
        argv: The arguments after the program name, or None for `sys.argv[1:]`.

    Returns:
        The exit status: 0 for success, 1 for an input or file error, 3 for a regression or a
        failed gate, 4 for an undecided result, 130 for an interrupt, and 141 for a broken pipe.
    """
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["workflow"] and argv[1:] not in (["-h"], ["--help"]):
        from cfdebias.cli.workflow import run_snakemake

        return run_snakemake(argv[1:])
    if argv[:1] == ["step"]:
        from cfdebias.experiment import job

        job.main(argv[1:])
    args = build_parser().parse_args(argv)
    # Rows contain no reference cycles, and the garbage collector is slow to scan them.
    gc.set_threshold(100_000)
    logging.basicConfig(format="%(message)s")
    # These loggers report how files were read, and which modules are imported.
    for logger_name in ("cfdebias.data", "cfdebias.plugins"):
        logging.getLogger(logger_name).setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            warnings.simplefilter("default", InputWarning)
            exit_status = _dispatch_command(args)
            sys.stdout.flush()
    except InputError as error:
        print(f"error: {error}" if error.exit_code == 1 else error, file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:  # for example, when the output is piped to `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        from cfdebias.core.storage import TEMPORARY_PREFIX_PATTERN

        # A failed `write` call has no filename, whereas a failed `open` may be that of any file.
        failed_path = error.filename or getattr(args, "output", None) or "the output"
        path = re.sub(TEMPORARY_PREFIX_PATTERN, "", str(failed_path))
        verb = "access" if path == error.filename else "write"
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        hint = "Free some disk space" if is_disk_full else "Check the path"
        message = f"Cannot {verb} {path}: {error.strerror}. {hint}." if error.errno else error
        print(f"error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return exit_status or 0
