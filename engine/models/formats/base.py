"""What every weight format does: allocate, read, fill, multiply and dequantize."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.errors import StartupError
from engine.kernels.ops import Ops

Piece = slice | tuple[slice | int, ...]  # An index into a weight's unpacked shape.


class Stored(NamedTuple):
    """A weight as the checkpoint has it."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False  # A matrix of [in, out].

    def upright(self, tensor: Tensor) -> Tensor:
        """The checkpoint's tensor, checked, and with a matrix's outputs first."""
        if tensor.shape != self.shape:
            raise StartupError(
                f"weight {self.name} has shape {tuple(tensor.shape)}, not {self.shape}"
            )
        return tensor.T if self.transposed else tensor


class Format(ABC):
    """A weight, in a rank's memory or in a checkpoint. The class is its format.

    A matrix is [out, in], and a mixture's are stacked as [experts, out, in].
    """

    name: ClassVar[str]  # As settings and specs spell it.
    stored_types: ClassVar[tuple[torch.dtype, ...]]  # Of its tensors in a checkpoint.
    weight: Tensor

    @classmethod  # noqa: B027
    def check(cls, config: EngineConfig, device: torch.device, dtype: torch.dtype) -> None:
        """Refuse settings, or a card, that this format can't run with."""

    @classmethod
    @abstractmethod
    def allocate(
        cls, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
    ) -> Self:
        """Unfilled. `name` is for the refusal of a shape that the format can't hold."""

    @classmethod
    @abstractmethod
    def take(cls, stored: Stored, tensors: dict[str, Tensor]) -> "Format | None":
        """Remove from `tensors` the pieces of one weight, as something that `fill` accepts."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)

    @property
    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """All of its memory."""

    @abstractmethod
    def __getitem__(self, piece: Piece) -> Self:
        """A view."""

    @abstractmethod
    def fill(self, source: "Format") -> None:
        """Copy in a weight of the same shape, converting it on the way. No address changes."""

    @abstractmethod
    def dequantize(self) -> Tensor:
        """The values that it stands for."""

    @abstractmethod
    def multiply(self, ops: Ops, x: Tensor, bias: Tensor | None) -> Tensor:
        """[tokens, in] to [tokens, out]."""

    def mix(
        self, ops: Ops, x: Tensor, down: Self, weights: Tensor, ids: Tensor, activation: str
    ) -> Tensor:
        """`ops.experts`, with this as `gate_up`. Only for a format that allocates stacks."""
        raise NotImplementedError


def reachable(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor`, read into pinned memory if it is to go to a GPU.

    From pageable memory the GPU's driver would do the reading, one thread at a time.
    """
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor
    with torch.cuda.device(device):
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
