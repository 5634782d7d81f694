"""Gates on a mixer's output, with their norm and their rounding, and on a shared expert's."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.layers import activation
from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.gpu.rounding import Result, columns_at_once, store_row, warps_for
from engine.kernels.packed import Activations, GroupNorm, Rounding


def gate(
    x: Tensor,
    gates: Tensor,
    kind: str,
    norm: GroupNorm | None = None,
    rounding: Rounding | None = None,
) -> Activations:
    tokens, width = x.shape
    weight, size, eps, after_gate = norm or (None, 1, 0.0, False)
    result = Result.allocate(x, width, rounding)
    # A program must see whole groups of the norm too.
    least = size if size.bit_count() == 1 else triton.next_power_of_2(width)
    block = max(columns_at_once(width, rounding), least)
    _gate[(tokens * triton.cdiv(width, block),)](
        x, gates, gates.stride(0), weight, eps, *result.arguments, width, block, kind,
        size, 1 if weight is None else len(weight), after_gate,
        num_warps=warps_for(block), **overlapped(x.device),
    )  # fmt: skip
    return result.activations


def add_gated(total: Tensor, term: Tensor, x: Tensor, gate: Tensor | None) -> None:
    tokens, width = total.shape
    block = triton.next_power_of_2(width)
    _add_gated[(tokens,)](
        total, term, x, gate, width, block, num_warps=warps_for(block), **overlapped(x.device)
    )


@triton.jit
def _gate(
    x_ptr, gates_ptr, gates_stride, weight_ptr, eps,
    wide_ptr, values_ptr, scales_ptr, scales_stride, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr, SIZE: tl.constexpr,
    WEIGHTS: tl.constexpr, AFTER_GATE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    first = tl.program_id(0) % blocks * BLOCK
    column = first + tl.arange(0, BLOCK)
    inside = column < WIDTH
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + column % WEIGHTS).to(tl.float32)
    await_inputs(OVERLAP)
    x = tl.load(x_ptr + token * WIDTH + column, inside, 0.0).to(tl.float32)
    gates = tl.load(gates_ptr + token * gates_stride + column, inside, 0.0).to(tl.float32)
    factors = activation(gates, KIND)
    if weight_ptr is None:
        x *= factors
    elif AFTER_GATE:
        x = _by_group(x * factors, eps, SIZE, WIDTH) * weight
    else:
        x = _by_group(x, eps, SIZE, WIDTH) * weight * factors
    x = x.to(x_ptr.dtype.element_ty)
    store_row(x, token, first, wide_ptr, values_ptr, scales_ptr, scales_stride, GROUP, WIDTH)


@triton.jit
def _by_group(x, eps, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    block: tl.constexpr = x.shape[0]
    if block % SIZE == 0:
        groups = tl.reshape(x, (block // SIZE, SIZE))
        groups *= tl.rsqrt(tl.sum(groups * groups, 1, keep_dims=True) / SIZE + eps)
        x = tl.reshape(groups, (block,))
    else:  # The block is the whole row.
        for group in range(WIDTH // SIZE):
            is_member = tl.arange(0, block) // SIZE == group
            scale = tl.rsqrt(tl.sum(tl.where(is_member, x * x, 0.0)) / SIZE + eps)
            x = tl.where(is_member, x * scale, x)
    return x


@triton.jit
def _add_gated(
    total_ptr, term_ptr, x_ptr, gate_ptr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    if gate_ptr is not None:
        gate = tl.load(gate_ptr + column, inside, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    total = tl.load(total_ptr + at, inside, 0.0).to(tl.float32)
    term = tl.load(term_ptr + at, inside, 0.0).to(tl.float32)
    if gate_ptr is not None:
        term *= tl.sigmoid(tl.sum(tl.load(x_ptr + at, inside, 0.0).to(tl.float32) * gate))
    tl.store(total_ptr + at, total + term, inside)
