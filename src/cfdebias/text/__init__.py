"""Tokenization, spans, duplicates and language detection."""
