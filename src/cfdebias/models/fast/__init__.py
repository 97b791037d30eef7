"""The fast path, which computes the same results as transformers with less arithmetic."""
