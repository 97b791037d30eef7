# snakemake --profile workflow/profiles/slurm --config experiment=paper
# Set your cluster's partitions and account in the three marked lines. Nothing else needs editing.
executor: slurm
jobs: 50
local-cores: 2
retries: 2 # each attempt requests more memory and time, and training resumes from its checkpoint
keep-going: true
latency-wait: 60

default-resources:
  slurm_partition: cpu # <- the partition for jobs without a GPU
  # slurm_account: my-project # <- the account, if your cluster needs one

set-resources:
  train: &gpu
    slurm_partition: gpu # <- the partition with GPUs
  predict: *gpu
