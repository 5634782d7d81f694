"""What every weight format does: allocate, fill, multiply and dequantize."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from engine.kernels.ops import Ops
from engine.kernels.packed import Activations, Matrix
from engine.models.formats.sources import Source
from engine.protocol.quantization import Scheme


class Wanted(NamedTuple):
    """A weight that a rank needs room for."""

    name: str  # For the refusal of a shape that the format can't hold.
    shape: tuple[int, ...]
    scheme: Scheme
    device: torch.device
    dtype: torch.dtype
    row_cuts: tuple[int, ...] = ()  # Where the checkpoint's matrices are cut to fill it.
    first_column: int = 0


class Format(ABC):
    """A weight in a rank's memory. The class is its format.

    A matrix is [out, in], and a mixture's are stacked as [experts, out, in]. Where rows are
    counted, those of a stack follow each other.
    """

    name: ClassVar[str]  # As a `Scheme` spells it.

    @classmethod
    @abstractmethod
    def allocate(cls, wanted: Wanted) -> Self:
        """Unfilled."""

    @property
    @abstractmethod
    def matrix(self) -> Matrix:
        """As the kernels take it."""

    @property
    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """All of its memory."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.matrix.shape)

    @property
    def is_wide(self) -> bool:
        """Whether it is held in the model's own type."""
        return isinstance(self.matrix, Tensor) and self.matrix.itemsize > 1

    @property
    def row_step(self) -> int:
        """Rows are filled in multiples of this."""
        return 1

    @property
    def order(self) -> Tensor | None:
        """[matrices, in]: the input that each column multiplies, if they are reordered."""
        return None

    def obstacle(self, source: Source, rows: slice, columns: slice) -> str | None:
        """Why that piece of `source` can't fill it, if it can't."""
        return None

    @abstractmethod
    def fill(self, first_row: int, source: Source, rows: slice, columns: slice) -> None:
        """Copy in a piece of `source`, converting it on the way. No address changes."""

    @abstractmethod
    def dequantize(self) -> Tensor:
        """The values that it stands for."""

    @abstractmethod
    def multiply(self, ops: Ops, x: Activations, bias: Tensor | None) -> Tensor:
        """[tokens, in] to [tokens, out]."""

    @abstractmethod
    def logits(self, ops: Ops, x: Tensor, out: Tensor) -> None:
        """The same product, into a float32 `out`."""
