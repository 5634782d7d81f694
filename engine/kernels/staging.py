"""Packs a step's small arrays into one buffer, which reaches the device in one copy."""

import numpy as np
import torch
from torch import Tensor

from engine.arithmetic import round_up

ALIGNMENT = 4  # Values. Triton compiles a kernel again for a pointer that is not on 16 bytes.


class Staging:
    """The same sizes in the same order land at the same addresses, which CUDA graphs need.

    Two host buffers take turns. At most two steps are in flight, so a buffer's last copy is done
    by the time it is filled again.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        pinned = device.type == "cuda"
        self._hosts = [torch.empty(size, dtype=torch.int32, pin_memory=pinned) for _ in range(2)]
        self._arrays = [host.numpy() for host in self._hosts]
        self._device = torch.empty(size, dtype=torch.int32, device=device)
        self._used = 0
        self.turn = 0

    @property
    def room(self) -> int:
        return len(self._device) - self._used

    def begin(self) -> None:
        self.turn = 1 - self.turn
        self._used = 0

    def put(self, values: np.ndarray, size: int | None = None, fill: int = 0) -> Tensor:
        """Where `values` will be after `upload`, flat, and padded with `fill` to `size`."""
        start = self._used
        end = start + (values.size if size is None else size)
        host = self._arrays[self.turn][start:end]
        host[: values.size] = values.reshape(-1)
        host[values.size :] = fill
        self._used = round_up(end, ALIGNMENT)
        return self._device[start:end]

    def put_any(self, values: np.ndarray) -> Tensor:
        """In their own shape, by a copy of their own if there is no room. Not for a graph."""
        if values.size <= self.room:
            return self.put(values).view(values.shape)
        return torch.from_numpy(np.ascontiguousarray(values)).to(self._device.device)

    def upload(self) -> None:
        self._device[: self._used].copy_(self._hosts[self.turn][: self._used], non_blocking=True)
