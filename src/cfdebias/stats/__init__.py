"""Confidence intervals and significance tests for score differences."""
