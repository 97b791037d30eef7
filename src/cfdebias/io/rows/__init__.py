"""Extraction of texts, gold labels and ids from a table."""
