"""Rounds activations to FP8: alone, or as the last act of a norm or an activation."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.arithmetic import round_up
from engine.kernels import packed
from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.packed import FP8, Activations, Rounded, Rounding
from engine.kernels.reference import packed as twin

FP8_MAX = tl.constexpr(packed.FP8_MAX)
LEAST_PEAK = tl.constexpr(twin.LEAST_PEAK)
ROW_MULTIPLE = 16  # Suits every FP8 product of cuBLAS.
COLUMNS_AT_ONCE = 1024


class Result(NamedTuple):
    """Memory for a kernel that ends in `store_row`."""

    wide: Tensor | None
    rounded: Rounded | None

    @classmethod
    def allocate(cls, x: Tensor, width: int, rounding: Rounding | None) -> "Result":
        tokens = len(x)
        wide = x.new_empty(tokens, width) if rounding is None or rounding.keeps_wide else None
        if rounding is None:
            return cls(wide, None)
        rows = round_up(tokens, ROW_MULTIPLE)
        values = x.new_empty(rows, width, dtype=FP8)
        scales = x.new_empty(width // rounding.group, rows, dtype=torch.float32)
        return cls(wide, Rounded(values, scales, tokens, x.dtype, wide))

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The wide result, the rounded one, its scales, their stride and their group."""
        if self.rounded is None:
            return self.wide, None, None, 0, None
        values, scales, *_ = self.rounded
        return self.wide, values, scales, len(values), values.shape[1] // len(scales)

    @property
    def activations(self) -> Activations:
        result = self.wide if self.rounded is None else self.rounded
        assert result is not None
        return result


def columns_at_once(width: int, rounding: Rounding | None) -> int:
    """A program must see all the values that share a scale."""
    group = rounding.group if rounding else 1
    return max(triton.next_power_of_2(group), min(COLUMNS_AT_ONCE, triton.next_power_of_2(width)))


def warps_for(columns: int) -> int:
    return min(max(columns // 256, 1), 4) if columns <= 2048 else min(columns // 512, 16)


def round_to_fp8(x: Tensor, rounding: Rounding) -> Rounded:
    tokens, width = x.shape
    result = Result.allocate(x, width, Rounding(rounding.group))
    block = columns_at_once(width, rounding)
    _round[(tokens * triton.cdiv(width, block),)](
        x, x.stride(0), *result.arguments, width, block,
        num_warps=warps_for(block), **overlapped(x.device),
    )  # fmt: skip
    assert result.rounded is not None
    return result.rounded._replace(wide=x if rounding.keeps_wide else None)


@triton.jit
def _round(
    x_ptr, x_stride, wide_ptr, values_ptr, scales_ptr, scales_stride, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    first = tl.program_id(0) % blocks * BLOCK
    column = first + tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    x = tl.load(x_ptr + token * x_stride + column, column < WIDTH, 0.0)
    store_row(x, token, first, wide_ptr, values_ptr, scales_ptr, scales_stride, GROUP, WIDTH)


@triton.jit
def store_row(
    x, token, first, wide_ptr, values_ptr, scales_ptr, scales_stride,
    GROUP: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Write a token's values from column `first` on. Those past the row's end must be zero."""
    block: tl.constexpr = x.shape[0]
    column = first + tl.arange(0, block)
    if wide_ptr is not None:
        tl.store(wide_ptr + token * WIDTH + column, x, column < WIDTH)
    if values_ptr is not None:
        count: tl.constexpr = 1 if GROUP == WIDTH else block // GROUP
        groups = tl.reshape(x.to(tl.float32), (count, block // count))
        scales = tl.maximum(tl.max(tl.abs(groups), 1), LEAST_PEAK) / FP8_MAX
        group = first // GROUP + tl.arange(0, count)
        tl.store(scales_ptr + group * scales_stride + token, scales, group < WIDTH // GROUP)
        values = tl.reshape(groups * (1 / scales)[:, None], (block,))
        values = values.to(values_ptr.dtype.element_ty)
        tl.store(values_ptr + token * WIDTH + column, values, column < WIDTH)
