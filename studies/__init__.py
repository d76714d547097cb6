"""The studies behind docs/results.md. Each is a sweep file, and `python -m studies.NAME` also prints its table."""
