"""Measure a dry run of the `paper` experiment, and a clean run of the demo of `make tables`.

The baseline is a Snakemake dry run of one empty rule, which is a lower bound for any workflow.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import harness


def main() -> None:
    """Measure the three commands in a temporary directory, and print the results."""
    options = harness.build_argument_parser(__doc__).parse_args()
    workflow_command = [*harness.CFDEBIAS_COMMAND, "workflow"]
    baseline_command = [sys.executable, "-m", "snakemake", "-n", "--snakefile", "empty.smk"]
    dry_run_command = [*workflow_command, "-n", "--config", "experiment=paper"]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "empty.smk").write_text("rule all:\n    input: []\n")
        measure_command = partial(harness.measure_command, working_directory=Path(directory))
        results = {
            "dry_run_peer": measure_command(baseline_command, repeat_count=3),
            "dry_run_paper": measure_command(dry_run_command, repeat_count=3),
            "demo": measure_command([*workflow_command, "--cores", "all"]),
        }
    harness.print_result(options, results)


if __name__ == "__main__":
    main()
