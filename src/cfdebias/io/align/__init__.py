"""Alignment of scores with a dataset: score columns to classes, and score rows to rows."""
