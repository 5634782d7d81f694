"""Measurements of speed. Run each with `python -m benchmarks.NAME --help`."""
