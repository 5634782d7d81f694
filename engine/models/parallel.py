"""The collectives between the ranks that share a model."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Group:
    """`Group()` is one rank alone, whose collectives do nothing."""

    rank: int = 0
    size: int = 1
    backend: str | None = None  # "nccl" or "gloo"; gloo also takes CUDA tensors.

    @classmethod
    def current(cls) -> "Group":
        """torch.distributed's default group. Its collectives run even when it has one rank."""
        backend = "nccl" if "nccl" in distributed.get_backend() else "gloo"
        return cls(distributed.get_rank(), distributed.get_world_size(), backend)

    @property
    def capturable(self) -> bool:
        """Whether the collectives can run inside a CUDA graph."""
        return self.backend != "gloo"

    def share(self, total: int) -> slice:
        """This rank's part of `total` things, which must divide evenly."""
        return slice(self.rank * total // self.size, (self.rank + 1) * total // self.size)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        if self.backend:
            distributed.all_reduce(x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`: [ranks, *x.shape]."""
        if not self.backend:
            return x[None]
        gathered = x.new_empty(self.size, *x.shape)
        # torch 2.11 has only the old name, and later releases warn about it.
        gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
        gather(gathered.flatten(0, 1), x)
        return gathered

    def broadcast(self, x: Tensor) -> None:
        """Overwrite a contiguous `x` with rank 0's."""
        if self.backend:
            distributed.broadcast(x, src=0)

    def minimum(self, n: int) -> int:
        """The least `n` of any rank. Waits for them all."""
        if not self.backend:
            return n
        value = torch.tensor([n], device="cuda" if self.backend == "nccl" else "cpu")
        distributed.all_reduce(value, distributed.ReduceOp.MIN)
        return int(value)
