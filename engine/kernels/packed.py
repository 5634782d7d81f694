"""What the quantized products multiply: packed weights, and inputs that are rounded to FP8."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
NIBBLE_RUN = 32  # 4-bit codes are packed in runs of this many.
# Where an int16 holds the sign and the magnitude of each of its four e2m1 codes. The first two lie
# as they do in a bfloat16, so that unpacking them takes one shift at most.
E2M1_PLACES = ((15, 6), (12, 3), (13, 0), (14, 9))
SCALE_RUN = 16  # A row of one-byte scales is padded with zeros to a multiple of this many.
MIDDLE = 8  # The zero point of int4 codes that have none of their own.


@dataclass(frozen=True)
class Packed:
    """A matrix of [out, in], or a stack of them for a mixture's experts.

    A weight is `(code - zero) * scale * row_scale`. The encoding says what the codes are:

    - "fp8": e4m3, with float32 scales.
    - "int4": 0 to 15, with scales in the model's type.
    - "mxfp4": e2m1, with scales that are exponents of two, plus 127.
    - "nvfp4": e2m1, with e4m3 scales, and row scales.

    A run of 4-bit codes fills eight int16, and code `8 * i + j` is the i-th in the j-th. So a
    thread finds in one word just the codes that it has to hand to the tensor cores.
    """

    encoding: str
    block: tuple[int, int]  # The rows and the columns that share a scale.
    codes: Tensor  # [..., out, in], or [..., out, in / 4] for 4 bits
    scales: Tensor  # [..., out / block rows, in / block columns]
    zeros: Tensor | None = None  # uint8, shaped as the scales
    row_scales: Tensor | None = None  # [..., out] float32
    order: Tensor | None = None  # [..., in] int32: the input that each column multiplies
    rounds_inputs: bool = False  # To FP8, with a scale for each block's columns (W8A8).

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.scales.shape[-1] * self.block[1]

    @property
    def tensors(self) -> list[Tensor]:
        held = self.codes, self.scales, self.zeros, self.row_scales, self.order
        return [tensor for tensor in held if tensor is not None]

    def __getitem__(self, expert: int) -> "Packed":
        def own(stack: Tensor | None) -> Tensor | None:
            return None if stack is None else stack[expert]

        return replace(
            self,
            codes=self.codes[expert],
            scales=self.scales[expert],
            zeros=own(self.zeros),
            row_scales=own(self.row_scales),
            order=own(self.order),
        )


class Rounding(NamedTuple):
    """Asks a norm or an activation for its result in FP8, which saves the product a kernel."""

    group: int  # The columns that share a scale.
    keeps_wide: bool = False


class Rounded(NamedTuple):
    """Activations in FP8. Rows past `tokens` are padding, and may hold anything."""

    values: Tensor  # [rows, width]
    scales: Tensor  # [width / group, rows] float32, contiguous
    tokens: int
    dtype: torch.dtype  # What they were rounded from.
    wide: Tensor | None = None  # [tokens, width], if it was asked for

    @property
    def group(self) -> int:
        return self.values.shape[1] // len(self.scales)


class GroupNorm(NamedTuple):
    """An RMS norm over each `size` columns, on one side of a gate."""

    weight: Tensor  # [size], or one for every column
    size: int
    eps: float
    after_gate: bool


Matrix = Tensor | Packed
Activations = Tensor | Rounded


def rounding_for(matrix: Matrix) -> Rounding | None:
    """How a product with this matrix takes its input, if not as it is."""
    if isinstance(matrix, Packed) and matrix.rounds_inputs:
        return Rounding(matrix.block[1])
    return None


def also_wide(rounding: Rounding | None) -> Rounding | None:
    """For an input that a plain product reads too."""
    return rounding._replace(keeps_wide=True) if rounding else None


def suited(x: Activations, rounding: Rounding | None) -> Activations:
    """An input as a product with this `rounding` can take it. Another may have asked for it."""
    is_alike = isinstance(x, Rounded) and rounding and x.group == rounding.group
    return x if is_alike else wide(x)


def wide(x: Activations) -> Tensor:
    """The values before any rounding, which must have kept them."""
    if isinstance(x, Tensor):
        return x
    assert x.wide is not None
    return x.wide
