"""The ids of responses and of their items.

An item's id holds its response's, so a reference to it can be looked up. All responses of one
conversation begin with the same digits, which keeps them to one gateway.
"""

import re

RESPONSE_ID = re.compile(r"resp_([0-9a-f]{8})[0-9a-f]{24}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9]+")


def conversation_of(response_id: str | None) -> str | None:
    found = RESPONSE_ID.fullmatch(response_id or "")
    return found[1] if found else None


def response_id(key: str, previous: str | None) -> str:
    start = conversation_of(previous) or ""
    return f"resp_{start}{key[len(start) :]}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}{response_id.removeprefix('resp')}{index}"


def response_of(item_id: str) -> str | None:
    found = _ITEM_ID.fullmatch(item_id)
    return f"resp_{found[1]}" if found else None
