"""Inference methods (the paper's causal queries)."""
