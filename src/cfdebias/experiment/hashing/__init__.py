"""The content hashes that name the workflow's output files."""
