# This profile applies to every run and overrides --profile, so it sets no resources.

# A killed run is restarted with the same command. Snakemake's lock files would outlive their
# process, so the workflow holds its own lock, which the operating system releases. Every output is
# written atomically by a rename, so an output that exists is complete.
nolock: true
ignore-incomplete: true

# Changes to settings, data and losses change the keys in file names, so no other trigger is needed.
# Editing the text of a rule reruns nothing.
rerun-triggers: mtime

# There are many similar jobs, so the default scheduler's linear program would only add overhead.
scheduler: greedy
