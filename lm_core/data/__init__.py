"""From text to batches: files -> readers -> splits -> encode -> store -> batches. `prepare` runs the first five."""
