"""Unsupervised fine-tuning that makes a classifier invariant to a set of edits (perturbations)."""
