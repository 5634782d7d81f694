"""Gated residual streams: a branch joins them inside their norm, and the next reads their mix."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.gpu.rounding import Result, columns_at_once, store_row, warps_for
from engine.kernels.packed import Activations, Rounding


def norm_streams(
    streams: Tensor,
    weight: Tensor,
    eps: float,
    count: int,
    branch: Tensor | None = None,
    gates: Tensor | None = None,
) -> Tensor:
    width = streams.shape[1] // count
    block = triton.next_power_of_2(width)
    out = streams.new_empty(streams.shape)
    _norm_streams[(len(streams) * count,)](
        streams, weight, branch, gates, 0 if gates is None else gates.stride(0), out, eps,
        count, width, block, num_warps=warps_for(block), **overlapped(streams.device),
    )  # fmt: skip
    return out


def mix_streams(
    normed: Tensor, gates: Tensor, count: int, rounding: Rounding | None = None
) -> Activations:
    width = normed.shape[1] // count
    result = Result.allocate(normed, width, rounding)
    block = columns_at_once(width, rounding)
    _mix_streams[(len(normed) * triton.cdiv(width, block),)](
        normed, gates, *result.arguments, count, width, block,
        num_warps=warps_for(block), **overlapped(normed.device),
    )  # fmt: skip
    return result.activations


@triton.jit
def norm_one(x, weight, eps, WIDTH: tl.constexpr):
    """Of one stream, which is zero past its end."""
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * (1.0 + weight.to(tl.float32))


@triton.jit(do_not_specialize=["gates_stride"], do_not_specialize_on_alignment=["gates_ptr"])
def _norm_streams(
    streams_ptr, weight_ptr, branch_ptr, gates_ptr, gates_stride, out_ptr, eps,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one stream of one token."""
    token = (tl.program_id(0) // COUNT).to(tl.int64)
    stream = tl.program_id(0) % COUNT
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = (token * COUNT + stream) * WIDTH + column
    weight = tl.load(weight_ptr + stream * WIDTH + column, inside, 0.0)
    await_inputs(OVERLAP)
    x = tl.load(streams_ptr + at, inside, 0.0)
    if branch_ptr is not None:
        gate = 2.0 * tl.sigmoid(tl.load(gates_ptr + token * gates_stride + stream).to(tl.float32))
        branch = tl.load(branch_ptr + token * WIDTH + column, inside, 0.0).to(tl.float32)
        x = (x.to(tl.float32) + gate * branch).to(x.dtype)
        tl.store(streams_ptr + at, x, inside)
    tl.store(out_ptr + at, norm_one(x.to(tl.float32), weight, eps, WIDTH) * (1.0 / COUNT), inside)


@triton.jit
def _mix_streams(
    normed_ptr, gates_ptr, wide_ptr, values_ptr, scales_ptr, scales_stride, GROUP: tl.constexpr,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    first = tl.program_id(0) % blocks * BLOCK
    column = first + tl.arange(0, BLOCK)
    inside = column < WIDTH
    await_inputs(OVERLAP)
    total = tl.zeros((BLOCK,), tl.float32)
    for stream in tl.static_range(COUNT):
        at = (token * COUNT + stream) * WIDTH + column
        gates = tl.sigmoid(tl.load(gates_ptr + at, inside, 0.0).to(tl.float32))
        total += gates * tl.load(normed_ptr + at, inside, 0.0).to(tl.float32)
    mixed = total.to(normed_ptr.dtype.element_ty)
    store_row(mixed, token, first, wide_ptr, values_ptr, scales_ptr, scales_stride, GROUP, WIDTH)
