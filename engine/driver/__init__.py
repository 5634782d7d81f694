"""The process that owns every sequence: it plans steps and reports their tokens."""
