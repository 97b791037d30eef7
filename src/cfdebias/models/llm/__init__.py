"""Prompted language models as classifiers, run locally or on a chat server."""
