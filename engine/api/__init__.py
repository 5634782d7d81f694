"""The OpenAI-compatible HTTP surface, and batch files."""
