"""`cfdebias step NAME`: runs one workflow job, with its log file, lock and GPU slot.

The step is the function NAME in `experiment/steps/NAME.py`, and its options are that function's
parameters. Only the rules use these options, and they are not part of the stable interface.
"""

import argparse
import errno
import gc
import importlib
import inspect
import logging
import os
import pkgutil
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn, TextIO, get_origin

from cfdebias.core.errors import InputError, InputWarning, summarize_error
from cfdebias.core.storage import create_file_lock, remove_path
from cfdebias.experiment import steps
from cfdebias.experiment.execution.fork_server import delegate_job, serve_jobs
from cfdebias.experiment.execution.gpu_slots import SLOTS_ENV_VAR, acquire_gpu_slot

THREAD_ENV_PREFIXES = ("OMP", "MKL", "OPENBLAS", "RAYON")


def _list_step_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(steps.__path__)]


def main(argv: list[str]) -> NoReturn:
    """Run the job `argv`, the arguments after `cfdebias step`, and exit with its status."""
    options = _build_common_parser().parse_known_args(argv)[0]
    # Neither CUDA nor thread pools, which are sized when their library is imported, survive a fork.
    can_fork = options.threads == 1 and not (options.gpu and os.environ.get(SLOTS_ENV_VAR))
    exit_status = delegate_job(argv) if can_fork else None
    if exit_status is None:
        _set_up_process(options.threads)
        exit_status = _run_job(argv)
    # A normal interpreter shutdown frees torch's objects one by one, which takes a second.
    os._exit(exit_status)


def _set_up_process(thread_count: int) -> None:
    """Limit thread pools to `thread_count`. Call this before importing any numerical library."""
    for prefix in THREAD_ENV_PREFIXES:
        os.environ[f"{prefix}_NUM_THREADS"] = str(thread_count)
    # At the default threshold, garbage collection takes a fifth of the import time.
    gc.set_threshold(100_000)


def _build_common_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("cfdebias step", add_help=False, allow_abbrev=False)
    parser.add_argument("step", choices=_list_step_names())
    parser.add_argument("--log", type=Path, help="log to this file instead of the terminal")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--gpu", action="store_true", help="acquire a GPU slot of the workflow")
    parser.add_argument(
        "--checksums", type=Path, help="fail if a source listed in this JSON file has changed"
    )
    return parser


def _parse_step_arguments(step: Callable[..., Any], argv: list[str]) -> dict[str, Any]:
    """Parse `argv` into keyword arguments, with one option for each parameter of `step`.

    A list or tuple takes any number of values. An option whose parameter has a default may have
    no value, which is what a rule passes for an empty input.
    """
    parser = argparse.ArgumentParser(
        "cfdebias step",
        description=step.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        parents=[_build_common_parser()],
        allow_abbrev=False,
    )
    parameters = inspect.signature(step).parameters
    for name, parameter in parameters.items():
        flags = ["-o", "--output"] if name == "output" else ["--" + name.replace("_", "-")]
        is_required = parameter.default is parameter.empty
        nargs = None if is_required else "?"
        if get_origin(parameter.annotation) in (list, tuple):
            nargs = "*"
        parser.add_argument(*flags, nargs=nargs, required=is_required)
    values = vars(parser.parse_args(argv))
    return {name: values[name] for name in parameters if values[name] is not None}


def _run_job(argv: list[str]) -> int:
    """Run the job `argv` in this process, and return its exit status.

    All output goes to the log. The step's result, warnings and errors also go to the terminal.
    """
    options = _build_common_parser().parse_known_args(argv)[0]
    exit_status = 0
    terminal = os.fdopen(os.dup(2), "w", buffering=1)
    try:
        if message := _call_step(options, argv, terminal):
            print(message, file=terminal)
    except SystemExit as exit_request:
        # Raised by argparse, or by training once it has saved a checkpoint after SIGTERM.
        exit_status = exit_request.code if isinstance(exit_request.code, int) else 1
    except KeyboardInterrupt:
        exit_status = 128 + signal.SIGINT
    except Exception as error:
        exit_status = 1
        explanation = explain_error(error)
        if not explanation:
            traceback.print_exc()
        message = f"Error in {options.step}: {explanation or summarize_error(error) + '.'}"
        log_hint = f" The log is {options.log}." if options.log else ""
        # Print to the terminal first, because writing the log fails if the disk is full.
        print(message + log_hint, file=terminal)
        if options.log:
            print(message, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    return exit_status


def _call_step(options: argparse.Namespace, argv: list[str], terminal: TextIO) -> Any:
    """Call the step while holding its lock and GPU slot, and return its result."""
    from pydantic import validate_call

    from cfdebias.experiment.hashing.checksums import verify_source_checksums

    with ExitStack() as locks:
        if options.log:
            # An orphaned job of a killed workflow may still be writing the same output.
            locks.enter_context(create_file_lock(options.log.with_suffix(".lock")))
        if options.gpu:
            locks.enter_context(acquire_gpu_slot())
        step = getattr(importlib.import_module(f"{steps.__name__}.{options.step}"), options.step)
        arguments = _parse_step_arguments(step, argv)
        _configure_logging(options.log, terminal)
        if options.checksums:
            verify_source_checksums(options.checksums)
        message = validate_call(step)(**arguments)
        if options.checksums:
            try:
                verify_source_checksums(options.checksums)
            except InputError:
                remove_path(Path(arguments["output"]))
                raise
        return message


def _configure_logging(log_path: Path | None, terminal: TextIO) -> None:
    """Redirect stdout and stderr to `log_path`, and print each InputWarning to `terminal`."""

    def show_warning(message: Any, category: type[Warning], *_: Any) -> None:
        if log_path or category is not InputWarning:
            logging.warning("%s", message)
        if category is InputWarning:
            print(f"Warning: {message}", file=terminal)

    if log_path:
        with log_path.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("cfdebias").setLevel(logging.INFO)
    warnings.showwarning = show_warning  # type: ignore[assignment]


def explain_error(error: BaseException) -> str | None:
    """Explain a failure that is caused by the input or the environment.

    Args:
        error: The exception that a step raised.

    Returns:
        The cause and the fix, or None for an unexpected error, which needs a traceback.
    """
    error_text = str(error).lower()
    if isinstance(error, InputError):
        return error.workflow_message
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"{error.filename} is missing. Run the workflow, or the step that writes it, first."
    if getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT) or "no space left" in error_text:
        return (
            "The disk is full. Free some space, or set results_dir or keep_weights=false, and run "
            "the same command again. Finished jobs are not repeated."
        )
    if (
        isinstance(error, MemoryError)
        or "out of memory" in error_text
        or "allocate memory" in error_text
    ):
        return (
            "Out of memory. Lower jobs_per_gpu or --cores. If that is not enough, lower max_length "
            "or batch_size, which changes the hyperparameters and therefore retrains the models."
        )
    return None


# `fork_server.start_server` runs this module as a script.
if __name__ == "__main__":
    _set_up_process(thread_count=1)
    serve_jobs(
        int(sys.argv[1]), [f"{steps.__name__}.{name}" for name in _list_step_names()], _run_job
    )
