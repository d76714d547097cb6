"""Comparing runs: a row a setting with its seeds pooled, as a table, files and a plot."""
