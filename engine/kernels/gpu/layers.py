"""Norms and activations, fused with what comes before and after them."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.gpu.rounding import Result, columns_at_once, store_row, warps_for
from engine.kernels.packed import Activations, Rounding
from engine.kernels.reference import layers as twin

QUICK_GELU = tl.constexpr(twin.QUICK_GELU)


def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    kind: str,
    residual: Tensor | None = None,
    rounding: Rounding | None = None,
    scalar: Tensor | None = None,
) -> Activations:
    tokens, width = x.shape
    result = Result.allocate(x, width, rounding)
    block = triton.next_power_of_2(width)
    _norm[(tokens,)](
        x, x.stride(0), weight, bias, residual, scalar, eps, *result.arguments, width, block, kind,
        num_warps=warps_for(block), **overlapped(x.device),
    )  # fmt: skip
    return result.activations


def activate(
    x: Tensor,
    kind: str,
    gated: bool,
    rounding: Rounding | None = None,
    limit: float | None = None,
    interleaved: bool = False,
) -> Activations:
    width = x.shape[1] // 2 if gated else x.shape[1]
    result = Result.allocate(x, width, rounding)
    block = columns_at_once(width, rounding)
    _activate[(len(x) * triton.cdiv(width, block),)](
        x, *result.arguments, width, block, kind, limit, gated, interleaved,
        num_warps=warps_for(block), **overlapped(x.device),
    )  # fmt: skip
    return result.activations


@triton.jit
def _norm(
    x_ptr, X_STRIDE: tl.constexpr, weight_ptr, bias_ptr, residual_ptr, scalar_ptr, eps,
    wide_ptr, values_ptr, scales_ptr, scales_stride, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    token = tl.program_id(0).to(tl.int64)
    at = token * WIDTH + column
    weight = tl.load(weight_ptr + column, inside, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    x = tl.load(x_ptr + token * X_STRIDE + column, inside, 0.0).to(tl.float32)
    if residual_ptr is not None:
        total = x + tl.load(residual_ptr + at, inside, 0.0).to(tl.float32)
        if scalar_ptr is not None:
            total *= tl.load(scalar_ptr).to(tl.float32)
        rounded = total.to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + at, rounded, inside)
        x = rounded.to(tl.float32)
    if KIND == "layer":
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    if KIND == "rms_plus_one":
        weight += 1.0
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    if bias_ptr is not None:
        x += tl.load(bias_ptr + column, inside, 0.0).to(tl.float32)
    x = x.to(x_ptr.dtype.element_ty)
    store_row(x, token, 0, wide_ptr, values_ptr, scales_ptr, scales_stride, GROUP, WIDTH)


@triton.jit
def activation(x, KIND: tl.constexpr):
    if KIND == "silu":
        x = x * tl.sigmoid(x)
    elif KIND == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif KIND == "clamped":
        x = x * tl.sigmoid(x * QUICK_GELU)
    elif KIND == "sigmoid":
        x = tl.sigmoid(x)
    elif KIND == "relu2":
        x = tl.maximum(x, 0.0) * x
    else:
        tl.static_assert(KIND == "relu")
        x = tl.maximum(x, 0.0)
    return x


@triton.jit
def gated_activation(gate, up, KIND: tl.constexpr, LIMIT: tl.constexpr):
    if KIND == "clamped":
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL) + 1.0
    return activation(gate, KIND) * up


@triton.jit
def _activate(
    x_ptr, wide_ptr, values_ptr, scales_ptr, scales_stride, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr, LIMIT: tl.constexpr,
    GATED: tl.constexpr, INTERLEAVED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    first = tl.program_id(0) % blocks * BLOCK
    column = first + tl.arange(0, BLOCK)
    inside = column < WIDTH
    x_ptr += token * (2 * WIDTH if GATED else WIDTH)
    await_inputs(OVERLAP)
    if INTERLEAVED:
        both = 2 * first + tl.arange(0, 2 * BLOCK)
        pairs = tl.load(x_ptr + both, both < 2 * WIDTH, 0.0).to(tl.float32)
        gate, up = tl.split(tl.reshape(pairs, (BLOCK, 2)))
        x = gated_activation(gate, up, KIND, LIMIT)
    elif GATED:
        gate = tl.load(x_ptr + column, inside, 0.0).to(tl.float32)
        up = tl.load(x_ptr + WIDTH + column, inside, 0.0).to(tl.float32)
        x = gated_activation(gate, up, KIND, LIMIT)
    else:
        x = activation(tl.load(x_ptr + column, inside, 0.0).to(tl.float32), KIND)
    x = x.to(x_ptr.dtype.element_ty)
    store_row(x, token, first, wide_ptr, values_ptr, scales_ptr, scales_stride, GROUP, WIDTH)
