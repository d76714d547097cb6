"""Comparing runs: one row per setting, with its seeds pooled, as a table, files and a plot."""
