"""Sweeps: which trials there are, how each is run and recorded, and adaptive search."""
