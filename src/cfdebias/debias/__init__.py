"""Inference-time corrections of a model's predictions: fitting, evaluation and serialization."""
