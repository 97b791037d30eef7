"""The `cfdebias train` and `cfdebias check` commands. Slow imports are deferred until one runs."""

import logging
import tempfile
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cfdebias.cli.options import (
    ROWS_HELP,
    TASK_ARGUMENT,
    add_column_options,
    add_command,
    parse_comma_list,
    parse_read_options,
)
from cfdebias.core.errors import InputError
from cfdebias.models import PRECISIONS, hub
from cfdebias.models.methods import ACCURACY, METHODS, REPAIR, WORST_GROUP

PRECISION_ARGUMENT = {
    "choices": PRECISIONS,
    "default": "auto",
    "help": "auto selects bf16 if the hardware supports it (default: auto)",
}


def add_commands(subparsers: Any) -> None:
    """Add the `train` and `check` commands to `subparsers`."""
    parser = add_command(
        subparsers,
        "train",
        summary="train one model with any method, and save it in the transformers format",
        example="train.jsonl --validation dev.jsonl --task mnli \\\n"
        "      --encoder google-bert/bert-base-uncased --method poe -o my-model",
    )
    add_argument = parser.add_argument
    add_argument("train", metavar="TRAIN", help=f"labeled {ROWS_HELP}")
    add_argument(
        "--validation",
        metavar="FILE",
        help="the rows for selecting the best epoch (default: hold out a tenth)",
    )
    add_argument(
        "--task",
        metavar=TASK_ARGUMENT["metavar"],
        help="a built-in task or a task file (default: the classes of TRAIN)",
    )
    add_argument("--encoder", metavar="ID|DIR", required=True, help="a Hub model or a directory")
    method_names = ", ".join(name for name in METHODS if name != REPAIR)
    add_argument(
        "--method", metavar="NAME", default="baseline", help=f"{method_names} (default: baseline)"
    )
    add_argument(
        "--features", metavar="NAME", help="the method's bias model (default: as_released)"
    )
    add_argument(
        "--shortcuts",
        metavar="NAME,...",
        help="instead of --features: fit the bias model on these shortcuts, as audit names them",
    )
    add_argument(
        "--groups",
        metavar="NAME,...",
        type=parse_comma_list,
        help="the columns or flags that define the groups together with the label "
        "(default: the task's groups)",
    )
    add_argument(
        "--best-epoch-by",
        choices=(ACCURACY, WORST_GROUP),
        help="the validation metric that selects the epoch (default: depends on the method)",
    )
    add_argument(
        "--seed", metavar="N", type=_build_int_parser(0), default=1, help="random seed (default: 1)"
    )
    add_argument(
        "--learning-rate",
        metavar="X",
        type=_parse_learning_rate,
        help="(default: 5e-5 for mnli, otherwise 2e-5)",
    )
    add_argument("--epochs", metavar="N", type=_build_int_parser(1), default=3, help="(default: 3)")
    add_argument(
        "--batch-size", metavar="N", type=_build_int_parser(1), default=32, help="(default: 32)"
    )
    add_argument(
        "--max-length",
        metavar="N",
        type=_build_int_parser(8),
        default=512,
        help="maximum sequence length in tokens (default: 512)",
    )
    add_argument("--precision", **PRECISION_ARGUMENT)
    add_argument("-o", "--output", metavar="DIR", required=True, help="the model's directory")
    add_column_options(parser)
    parser.set_defaults(run=run_train_command)

    parser = add_command(
        subparsers,
        "check",
        summary="test in a few minutes, without data, whether this machine is ready to train",
        example="--require-gpu",
    )
    add_argument = parser.add_argument
    add_argument("--encoder", metavar="ID|DIR", help="(default: BERT-base with random weights)")
    add_argument("--precision", **PRECISION_ARGUMENT)
    add_argument(
        "--require-gpu", action="store_true", help="fail without a GPU, as allow_cpu: false does"
    )
    parser.set_defaults(run=run_check_command)


def _build_int_parser(minimum: int) -> Callable[[str], int]:
    """Return an argparse type for a 64-bit integer that is at least `minimum`."""

    # argparse prints this name in its error message: "invalid integer value".
    def integer(text: str) -> int:
        if not minimum <= int(text) < 2**63:
            raise ArgumentTypeError(f"{text} is out of range; the minimum is {minimum}")
        return int(text)

    return integer


def _parse_learning_rate(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise ArgumentTypeError(f"{text} is not a number between 0 and 1, such as 2e-5")


def run_train_command(args: Namespace) -> None:
    """Train a model, save it in `args.output`, and print its validation accuracy."""
    from cfdebias.api.train import TrainOptions, train_model

    logging.getLogger("cfdebias.models").setLevel(logging.INFO)
    options = TrainOptions(
        train=args.train,
        validation=args.validation,
        encoder=args.encoder,
        output=args.output,
        task=args.task,
        method=args.method,
        features=args.features,
        shortcuts=args.shortcuts,
        groups=args.groups,
        best_epoch_by=args.best_epoch_by,
        seed=args.seed,
        learning_rate=args.learning_rate,
        epochs=args.epochs,
        batch_size=args.batch_size,
        max_length=args.max_length,
        precision=args.precision,
    )
    record = train_model(options, parse_read_options(args))
    if best_epoch := record.get("kept_epoch"):
        epoch_index = best_epoch - 1
        selection = f"epoch {best_epoch} of {args.epochs}"
    else:  # DFR refits only the last layer, so it has no epochs and one validation result
        epoch_index = 0
        selection = "its last layer fitted on validation"
    summary = (
        f"Wrote {args.output}: {args.method} on {record['train_rows']:,} rows, {selection}, with "
        f"{record['validation_accuracy'][epoch_index]:.2f}% right on "
        f"{record['validation_rows']:,} validation rows"
    )
    if worst_group_accuracies := record.get("validation_worst_group"):
        summary += f", and {worst_group_accuracies[epoch_index]:.2f}% in their worst group"
    print(f"{summary}.")


def run_check_command(args: Namespace) -> None:
    """Run the training diagnostics, and print each result as it arrives.

    Args:
        args: The parsed command line.

    Raises:
        InputError: If a GPU is required or expected, but none is usable.
    """
    from cfdebias.models import devices, diagnostics

    def print_result(name: str, result: str) -> None:
        print(f"{name:<12}{result}", flush=True)

    print_result("software", diagnostics.LIBRARY_VERSIONS)
    if (args.require_gpu or devices.is_gpu_expected()) and (diagnosis := devices.diagnose_gpu()):
        cpu_hint = "" if args.require_gpu else " To check the CPU, set CUDA_VISIBLE_DEVICES=-1."
        raise InputError(
            f"No usable GPU, so jobs with allow_cpu: false would fail. {diagnosis}{cpu_hint}"
        )
    devices.tune_process(training=True)
    device = devices.select_device(args.precision)
    print_result("device", device.format_description())
    encoder = args.encoder
    if encoder:
        encoder = hub.locate_model(encoder, hub.download_model(encoder))
    with tempfile.TemporaryDirectory(prefix="cfdebias-check-") as temporary_directory:
        for name, result in diagnostics.run_diagnostics(device, Path(temporary_directory), encoder):
            print_result(name, result)
    print("This machine is ready." if device.is_cuda else "This machine is ready, without a GPU.")
