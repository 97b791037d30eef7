"""Extraction of model scores from a table: their columns, class names and scale."""
