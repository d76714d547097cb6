"""Octavo beside its peers, on the same work in the same run. Each module is a command: `python -m benchmarks.NAME`."""
