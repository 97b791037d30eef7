"""Shared foundations: errors, storage, tasks, datasets, metrics, `Scorer` and its cache."""

__version__ = "0.4.0"
