"""Comparison of two models from a few labels: its report, and the choice of cues to delete."""
