"""A torch.distributed group of a trainer and an engine's ranks, apart from the groups they have."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from engine.protocol.transfers import Transfer

TRAINER = 0  # Its rank.
MEETING_TIMEOUT = timedelta(seconds=30)  # An engine runs no step while it waits for the others.


def presence(rank: int) -> str:
    """The key in the store by which a member says that it has come."""
    return f"present/{rank}"


class TransferGroup:
    """Its methods raise RuntimeError when a member is gone, or silent for `timeout_s`."""

    def __init__(self, store: Any, rank: int, size: int, backend: str, timeout_s: float) -> None:
        store.set(presence(rank), "")
        store.wait([presence(member) for member in range(size)])
        self._timeout = timedelta(seconds=timeout_s)
        self.device = torch.device("cpu")
        if backend == "nccl":
            self.device = torch.device("cuda", torch.cuda.current_device())
        kind: Any = (
            distributed.ProcessGroupNCCL if backend == "nccl" else distributed.ProcessGroupGloo
        )
        self._group = kind(store, rank, size, self._timeout)
        self._store = store
        # NCCL connects in its first collective, which therefore blocks.
        self.wait(self.broadcast(torch.zeros(1, device=self.device)))

    def broadcast(self, tensor: Tensor) -> Any:
        """Begin to send the trainer's contiguous tensor, or to receive it in one's own."""
        return self._group.broadcast(tensor.view(-1).view(torch.uint8), TRAINER)

    def wait(self, broadcast: Any) -> None:
        broadcast.wait(self._timeout)

    def receive(self, transfer: Transfer) -> Iterator[tuple[str, Tensor]]:
        described = zip(transfer.names, transfer.dtype_names, transfer.shapes, strict=True)
        for name, dtype, shape in described:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
            self.wait(self.broadcast(tensor))
            yield name, tensor

    def close(self) -> None:
        """The others' broadcasts fail, instead of waiting for this member."""
        self._group.abort()
        del self._group, self._store
