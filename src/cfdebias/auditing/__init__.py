"""Audits that find shortcuts in a model's errors or in a labeled dataset, and their reports."""
