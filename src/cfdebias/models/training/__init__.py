"""The training loop, and complete training runs."""
