"""The `cfdebias workflow` command, which runs the packaged Snakefile in the working directory."""

import os
import sys

from cfdebias.experiment.resources import find_workflow_root

SLURM_PROFILE_PATH = "workflow/profiles/slurm"


def run_snakemake(snakemake_args: list[str]) -> int:
    """Replace this process with Snakemake, and pass it `snakemake_args`."""
    workflow_root = find_workflow_root()
    argv = [sys.executable, "-m", "snakemake", "--snakefile", str(workflow_root / "Snakefile")]
    for argument in snakemake_args:
        # This relative path means the packaged profile, unless the working directory has a copy.
        is_packaged_profile = argument == SLURM_PROFILE_PATH and not os.path.isdir(argument)
        argv.append(str(workflow_root / argument) if is_packaged_profile else argument)
    os.execv(sys.executable, argv)
