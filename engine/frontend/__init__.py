"""The caller's side of the engine: prompts become requests, and deltas become results."""
