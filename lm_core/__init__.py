"""Data, training, scoring and sampling, written once for any model."""
