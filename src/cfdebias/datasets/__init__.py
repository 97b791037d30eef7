"""Datasets of the built-in tasks: sources, downloads, splits and the demo corpus."""
