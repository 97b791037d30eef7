"""Running the workflow's jobs: locally, on GPUs and on Slurm."""
