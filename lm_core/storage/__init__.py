"""Files on a disk or in a bucket: atomic writes, `gs://` and the cache."""
