"""Sequences, pages and the scheduler. Nothing here imports torch."""
