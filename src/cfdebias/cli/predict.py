"""The `cfdebias predict` command. Slow imports are deferred until it runs."""

from argparse import Namespace
from functools import partial
from itertools import starmap
from typing import Any

from cfdebias.cli.options import (
    ROWS_HELP,
    add_column_options,
    add_command,
    add_model_options,
    parse_model_options,
    parse_read_options,
)
from cfdebias.cli.validation import validate_csv_output


def add_commands(subparsers: Any) -> None:
    """Add the `predict` command to `subparsers`."""
    parser = add_command(
        subparsers,
        "predict",
        summary="write a model's logits; resumes if interrupted",
        example="dev.jsonl --model cross-encoder/nli-MiniLM2-L6-H768 -o logits.csv",
    )
    parser.add_argument("rows_path", metavar="rows", help=ROWS_HELP)
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="the CSV file to write (default: standard output)"
    )
    add_model_options(parser, allow_logits=False)
    add_column_options(parser, include_gold_labels=False)
    parser.set_defaults(run=run_predict_command)


def run_predict_command(args: Namespace) -> None:
    """Run `args.model` on `args.rows_path` in chunks, and write the logits as CSV."""
    from cfdebias.core.progress import show_progress_bar
    from cfdebias.io import LoadSpec, build_logits_frame, stream_dataset, write_csv

    validate_csv_output(args)
    read_options = parse_read_options(args)
    model = parse_model_options(args)
    assert model
    load_spec = model.resolve_load_spec(LoadSpec(read_options=read_options))
    iter_chunks = partial(stream_dataset, args.rows_path, load_spec.task, load_spec.read_options)
    # This first pass finds any error in the file before inference, which may take hours.
    row_count = sum(map(len, iter_chunks()))
    with show_progress_bar("Running the model", row_count) as progress_bar:
        scored_chunks = model.stream_logits(iter_chunks(), read_options, progress_bar.update)
        write_csv(args.output, starmap(build_logits_frame, scored_chunks))
