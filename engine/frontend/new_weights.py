"""What `update_weights` takes, checked in the caller's process before any worker sees it."""

import os
from typing import Any

from engine.errors import RequestError, StartupError
from engine.models.checkpoint.source import pin_newest
from engine.transfer.buckets import named_tensors


def is_checkpoint(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def is_transfer(given: Any) -> bool:
    """Whether it only announces tensors, as a bucket of the open update."""
    return isinstance(given, dict) and "update_info" in given


def read_new_weights(given: Any, *, copy_to: str | None = None) -> str | dict[str, Any]:
    """A folder or pinned Hub name, or dense tensors by name: from a mapping or from pairs."""
    if not is_checkpoint(given):
        return dict(named_tensors(given, copy_to=copy_to))
    try:
        return pin_newest(os.fsdecode(given))
    except StartupError as error:
        raise RequestError(str(error), "weights") from None
