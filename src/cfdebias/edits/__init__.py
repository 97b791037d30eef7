"""Edits (meaning-preserving text perturbations), and their word lists."""
