"""Thinking in the field `encrypted_content`, which is all that some clients send back.

It is encoded and not encrypted, since the same text stands beside it in the clear.
"""

from base64 import b64decode, b64encode
from contextlib import suppress

_MARK = "quire:"


def packed(text: str) -> str:
    return _MARK + b64encode(text.encode()).decode()


def unpacked(content: object) -> str | None:
    """None if another server wrote it."""
    if isinstance(content, str) and content.startswith(_MARK):
        with suppress(ValueError):
            return b64decode(content.removeprefix(_MARK), validate=True).decode()
    return None
