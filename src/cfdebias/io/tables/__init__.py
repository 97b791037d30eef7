"""Parsing of files and Python objects into table chunks, without interpreting the columns."""
