"""The Snakemake workflow's implementation: settings, job plan, content keys and steps."""
