"""FP8 matrix products: one kernel quantizes each token, and torch's scaled product follows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.reference.fp8 import FP8, FP8_MAX, LEAST_PEAK


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rows are padded to a multiple of 16, which suits every FP8 product; padding is unwritten."""
    tokens, width = x.shape
    rows = triton.cdiv(tokens, 16) * 16
    block = triton.next_power_of_2(width)
    values = x.new_empty(rows, width, dtype=FP8)
    scales = x.new_empty(rows, dtype=torch.float32)
    _quantize[(tokens,)](
        x, x.stride(0), values, scales, width, block, FP8_MAX, LEAST_PEAK,
        num_warps=min(max(block // 512, 1), 16), **overlapped(x.device),
    )  # fmt: skip
    return values, scales


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
    values, token_scales = quantize(x)
    product = torch._scaled_mm(
        values, weight.T, token_scales.view(-1, 1), scales.view(1, -1),
        bias=bias, out_dtype=x.dtype, use_fast_accum=True,
    )  # fmt: skip
    return product[: len(x)]


@triton.jit
def _quantize(
    x, stride, values, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    MAX: tl.constexpr, LEAST_PEAK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    row = tl.load(x + token * stride + column, column < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row)), LEAST_PEAK) / MAX
    tl.store(scales + token, scale)
    scaled = (row * (1 / scale)).to(values.dtype.element_ty)
    tl.store(values + token * WIDTH + column, scaled, column < WIDTH)
