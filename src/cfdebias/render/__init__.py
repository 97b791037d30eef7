"""Rendering of tables, figures, HTML report pages and terminal output."""
