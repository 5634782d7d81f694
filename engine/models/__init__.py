"""Model descriptions, the one decoder that runs them, and its weights."""
