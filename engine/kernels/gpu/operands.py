"""The two sides of a product as kernel arguments, and the room that a card has for their tiles."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from engine.kernels.gpu.card import describe_card
from engine.kernels.gpu.rounding import round_to_fp8
from engine.kernels.packed import NIBBLE_RUN, Activations, Matrix, Rounded, rounding_for

RESERVED_BYTES = 8 << 10  # Of shared memory, for what the stages leave out.


class Operands(NamedTuple):
    """In the order of a kernel's first arguments. The matrix's are those of a `Packed`."""

    x: Tensor  # [tokens, inputs]
    x_stride: int
    x_scales: Tensor | None  # [inputs / group, tokens], if x is rounded to FP8
    x_scale_stride: int
    codes: Tensor  # Or a plain matrix itself.
    scales: Tensor | None
    zeros: Tensor | None
    row_scales: Tensor | None
    encoding: str | None  # None for a plain matrix.
    inputs: int
    block_rows: int  # The rows that share a scale.
    group: int  # The inputs that do.

    @classmethod
    def of(cls, x: Activations, matrix: Matrix) -> "Operands":
        """Rounds `x` if the matrix needs that, and the kernel before has not."""
        inputs = matrix.shape[-1]
        if isinstance(x, Tensor) and (rounding := rounding_for(matrix)):
            x = round_to_fp8(x, rounding)
        x_scales = x.scales if isinstance(x, Rounded) else None
        assert x_scales is None or x_scales.stride(1) == 1
        values = x.values if isinstance(x, Rounded) else x
        left = values, values.stride(0), x_scales, 0 if x_scales is None else x_scales.stride(0)
        if isinstance(matrix, Tensor):
            return cls._make((*left, matrix, None, None, None, None, inputs, 1, inputs))
        codes = matrix.codes if matrix.rounds_inputs else _as_bytes(matrix.codes)
        right = codes, _as_bytes(matrix.scales), matrix.zeros, matrix.row_scales
        return cls._make((*left, *right, matrix.encoding, inputs, *matrix.block))

    @property
    def kind(self) -> str:
        """How the tensor cores get the weights: "plain", "rounded" like x, or "widened"."""
        if self.encoding is None:
            return "plain"
        return "widened" if self.x_scales is None else "rounded"

    @property
    def is_grouped(self) -> bool:
        return self.group < self.inputs

    @property
    def right(self) -> tuple[Any, ...]:
        """The matrix's arguments alone."""
        return self[self._fields.index("codes") :]

    def fit(self, rows: int, columns: int, depth: int, stages: int) -> tuple[int, int]:
        """A tile's depth and stages, from those that suit 16-bit inputs on an H100."""
        card = describe_card(self.x.device)
        if self.kind == "rounded" and self.is_grouped:
            depth = min(depth, self.group)
        if self.kind == "widened" and (self.x.itemsize > 2 or not card.is_hopper):
            depth = min(depth, 64)  # The widened weights pass through shared memory too.
        if self.x.itemsize > 2:
            depth //= 2
        depth = max(min(depth, triton.next_power_of_2(self.inputs)), NIBBLE_RUN)
        row_bytes = self.codes.shape[-1] * self.codes.itemsize
        stage_bytes = rows * depth * self.x.itemsize + columns * depth * row_bytes // self.inputs
        if self.encoding == "int4":  # A word for each scale and each zero point.
            groups = depth // math.gcd(depth, self.group)
            stage_bytes += columns * groups * (4 if self.zeros is None else 8)
        elif self.encoding in ("mxfp4", "nvfp4"):
            groups = depth // self.group
            stage_bytes += columns * groups * (4 if groups < 4 else 1)
        return depth, min(stages, (card.shared_bytes - RESERVED_BYTES) // stage_bytes)


def _as_bytes(tensor: Tensor) -> Tensor:
    """Triton refuses a pointer to FP8 on a card that has none."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
