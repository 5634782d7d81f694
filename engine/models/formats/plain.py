"""Weights in the model's own type."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from engine.kernels.ops import Ops
from engine.kernels.packed import Activations, wide
from engine.models.formats.base import Format, Wanted
from engine.models.formats.sources import Source


@dataclass(frozen=True, eq=False)
class Plain(Format):
    name = "plain"

    weight: Tensor

    @classmethod
    def allocate(cls, wanted: Wanted) -> Self:
        return cls(torch.empty(wanted.shape, device=wanted.device, dtype=wanted.dtype))

    @property
    def matrix(self) -> Tensor:
        return self.weight

    @property
    def tensors(self) -> list[Tensor]:
        return [self.weight]

    def fill(self, first_row: int, source: Source, rows: slice, columns: slice) -> None:
        values = source.values(rows, columns, self.weight.device)
        self.weight.view(-1, *values.shape[1:])[first_row : first_row + len(values)] = values

    def dequantize(self) -> Tensor:
        return self.weight

    def multiply(self, ops: Ops, x: Activations, bias: Tensor | None) -> Tensor:
        return ops.linear(wide(x), self.weight, bias)

    def logits(self, ops: Ops, x: Tensor, out: Tensor) -> None:
        ops.head(x, self.weight, out)
