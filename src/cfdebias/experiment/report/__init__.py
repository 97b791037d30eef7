"""An experiment's report: its tables, figures and pages, and the paper's published numbers."""
