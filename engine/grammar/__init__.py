"""Output constraints: translated to llguidance grammars, compiled once, followed by cursors."""
