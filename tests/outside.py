"""Other projects' files, which a checkout may have beside it in `../shared`."""

from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared"


def outside_text(path: str) -> str:
    """Skips the test if the file is absent."""
    if not (SHARED / path).is_file():
        pytest.skip(f"needs ../shared/{path}")
    return (SHARED / path).read_text(encoding="utf-8")
