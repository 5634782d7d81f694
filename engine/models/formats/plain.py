"""Weights in the model's own type."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.ops import Ops
from engine.models.formats.base import Format, Piece, Stored, reachable

WIDE_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Plain(Format):
    name = "plain"
    stored_types = WIDE_TYPES

    weight: Tensor

    @classmethod
    def allocate(
        cls, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
    ) -> Self:
        return cls(torch.empty(shape, device=device, dtype=dtype))

    @classmethod
    def take(cls, stored: Stored, tensors: dict[str, Tensor]) -> Format | None:
        if (tensor := tensors.pop(stored.name, None)) is None:
            return None
        if tensor.dtype not in WIDE_TYPES:
            raise StartupError(
                f"weight {stored.name} is {tensor.dtype}, and the model holds it unquantized"
            )
        return cls(stored.upright(tensor))

    @property
    def tensors(self) -> list[Tensor]:
        return [self.weight]

    def __getitem__(self, piece: Piece) -> Self:
        return type(self)(self.weight[piece])

    def fill(self, source: Format) -> None:
        self.weight.copy_(reachable(source.dequantize(), self.weight.device))

    def dequantize(self) -> Tensor:
        return self.weight

    def multiply(self, ops: Ops, x: Tensor, bias: Tensor | None) -> Tensor:
        return ops.linear(x, self.weight, bias)

    def mix(
        self, ops: Ops, x: Tensor, down: Self, weights: Tensor, ids: Tensor, activation: str
    ) -> Tensor:
        return ops.experts(x, self.weight, down.weight, weights, ids, activation)
