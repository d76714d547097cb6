"""The run folder: its record, checkpoints and summaries."""
