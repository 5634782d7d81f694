"""What `update_weights` takes, checked in the caller's process before any worker sees it."""

import os
from typing import Any

from engine.errors import RequestError, StartupError
from engine.models.checkpoint.source import pin_newest


def read_new_weights(given: Any) -> str | dict[str, Any]:
    """A folder or pinned Hub name, or dense tensors by name: from a mapping or from pairs."""
    if isinstance(given, str | os.PathLike):
        try:
            return pin_newest(os.fsdecode(given))
        except StartupError as error:
            raise RequestError(str(error), "weights") from None
    try:
        tensors = dict(given)
    except (TypeError, ValueError):
        tensors = {}
    if not tensors:
        raise RequestError("weights must be a folder, a Hub name, or named tensors", "weights")
    import torch  # Whoever has tensors has torch.

    for name, tensor in tensors.items():
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not is_plain or tensor.is_meta or tensor.layout != torch.strided:
            raise RequestError(
                f"weight {name!r:.100} must be a whole, dense torch.Tensor with its data", "weights"
            )
    return tensors
