"""What crosses from one process to another. Nothing here imports torch."""
