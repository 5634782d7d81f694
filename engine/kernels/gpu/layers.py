"""Fused norm, activation, and RoPE with the write to the KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.gpu.rounding import FP8_MAX, Result, columns_at_once, store_row, warps_for
from engine.kernels.packed import Activations, Rounding

HEADS_AT_ONCE = 16


def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    kind: str,
    residual: Tensor | None = None,
    rounding: Rounding | None = None,
) -> Activations:
    tokens, width = x.shape
    result = Result.allocate(x, width, rounding)
    block = triton.next_power_of_2(width)
    _norm[(tokens,)](
        x, weight, bias, residual, eps, *result.arguments, width, block, kind,
        num_warps=warps_for(block), **overlapped(x.device),
    )  # fmt: skip
    return result.activations


def activate(x: Tensor, kind: str, gated: bool, rounding: Rounding | None = None) -> Activations:
    width = x.shape[1] // 2 if gated else x.shape[1]
    result = Result.allocate(x, width, rounding)
    block = columns_at_once(width, rounding)
    _activate[(len(x) * triton.cdiv(width, block),)](
        x, *result.arguments, width, block, kind, gated,
        num_warps=warps_for(block), **overlapped(x.device),
    )  # fmt: skip
    return result.activations


def rotate_and_store(
    qkv: Tensor,
    table: Tensor | None,
    table_rows: Tensor,
    cache: Tensor,
    locations: Tensor,
    head_norms: tuple[Tensor, Tensor] | None = None,
    eps: float = 0.0,
    norm_kind: str = "rms",
    kv_scales: Tensor | None = None,
) -> Tensor:
    """The queries are rotated where they are, so the result is a view of `qkv`."""
    page_size, kv_heads, head_dim = cache.shape[-3:]
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    query_norm, key_norm = head_norms or (None, None)
    parts = triton.cdiv(heads, HEADS_AT_ONCE) + 2 * triton.cdiv(kv_heads, HEADS_AT_ONCE)
    _rotate_and_store[(len(qkv), parts)](
        qkv, table, table_rows, cache[0], cache[1], locations, kv_scales,
        query_norm, key_norm, eps,
        HEADS=heads, KV_HEADS=kv_heads, DIM=head_dim, BLOCK=triton.next_power_of_2(head_dim),
        STRIDE=qkv.stride(0), ROTARY=0 if table is None else table.shape[1], GROUP=HEADS_AT_ONCE,
        PLUS_ONE=norm_kind == "rms_plus_one", PAGE=page_size, PAGE_STRIDE=cache.stride(1),
        **overlapped(qkv.device),
    )  # fmt: skip
    return qkv.unflatten(1, (-1, head_dim))[:, :heads]


@triton.jit
def _norm(
    x_ptr, weight_ptr, bias_ptr, residual_ptr, eps,
    wide_ptr, values_ptr, scales_ptr, scales_stride, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    token = tl.program_id(0).to(tl.int64)
    at = token * WIDTH + column
    weight = tl.load(weight_ptr + column, inside, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    if residual_ptr is not None:
        total = x + tl.load(residual_ptr + at, inside, 0.0).to(tl.float32)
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
    elif KIND == "sigmoid":
        x = tl.sigmoid(x)
    elif KIND == "relu2":
        x = tl.maximum(x, 0.0) * x
    else:
        tl.static_assert(KIND == "relu")
        x = tl.maximum(x, 0.0)
    return x


@triton.jit
def _activate(
    x_ptr, wide_ptr, values_ptr, scales_ptr, scales_stride, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    first = tl.program_id(0) % blocks * BLOCK
    column = first + tl.arange(0, BLOCK)
    inside = column < WIDTH
    cells = x_ptr + token * (2 * WIDTH if GATED else WIDTH) + column
    await_inputs(OVERLAP)
    x = activation(tl.load(cells, inside, 0.0).to(tl.float32), KIND)
    if GATED:
        x *= tl.load(cells + WIDTH, inside, 0.0).to(tl.float32)
    x = x.to(x_ptr.dtype.element_ty)
    store_row(x, token, first, wide_ptr, values_ptr, scales_ptr, scales_stride, GROUP, WIDTH)


@triton.jit
def _rotate_and_store(
    qkv_ptr, table_ptr, table_rows_ptr, keys_ptr, values_ptr, locations_ptr, kv_scales_ptr,
    query_norm_ptr, key_norm_ptr, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    ROTARY: tl.constexpr, GROUP: tl.constexpr, PLUS_ONE: tl.constexpr, PAGE: tl.constexpr,
    STRIDE: tl.constexpr, PAGE_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes up to GROUP heads of one token: all queries, all keys or all values."""
    token = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    query_parts: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    kv_parts: tl.constexpr = (KV_HEADS + GROUP - 1) // GROUP
    head = tl.arange(0, GROUP)[:, None]
    dim = tl.arange(0, BLOCK)[None, :]
    qkv_ptr += token * STRIDE
    await_inputs(OVERLAP)
    table_row = tl.load(table_rows_ptr + token).to(tl.int64)
    if part < query_parts:
        head += part * GROUP
        inside = (head < HEADS) & (dim < DIM)
        x = rotate(
            qkv_ptr + head * DIM, dim, inside, table_ptr, table_row, query_norm_ptr, eps,
            DIM, ROTARY, PLUS_ONE,
        )  # fmt: skip
        tl.debug_barrier()  # Other threads may still be reading what this one overwrites.
        tl.store(qkv_ptr + head * DIM + dim, x, inside)
    else:
        head += (part - query_parts) % kv_parts * GROUP
        inside = (head < KV_HEADS) & (dim < DIM)
        location = tl.load(locations_ptr + token)
        page_start = (location // PAGE).to(tl.int64) * PAGE_STRIDE
        at = page_start + (location % PAGE * KV_HEADS + head) * DIM + dim
        if part < query_parts + kv_parts:
            x = rotate(
                qkv_ptr + (HEADS + head) * DIM, dim, inside, table_ptr, table_row, key_norm_ptr,
                eps, DIM, ROTARY, PLUS_ONE,
            )  # fmt: skip
            _store(keys_ptr + at, x, inside, kv_scales_ptr, head)
        else:
            x = tl.load(qkv_ptr + (HEADS + KV_HEADS + head) * DIM + dim, inside).to(tl.float32)
            _store(values_ptr + at, x, inside, kv_scales_ptr, KV_HEADS + head)


@triton.jit
def rotate(
    heads_ptr, dim, inside, table_ptr, table_row, norm_ptr, eps,
    DIM: tl.constexpr, ROTARY: tl.constexpr, PLUS_ONE: tl.constexpr,
):  # fmt: skip
    half: tl.constexpr = max(ROTARY // 2, 1)
    x = tl.load(heads_ptr + dim, inside, 0.0).to(tl.float32)
    partner = tl.where(dim < half, dim + half, dim - half)
    other = tl.load(heads_ptr + partner, inside & (dim < ROTARY), 0.0).to(tl.float32)
    if norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        shift: tl.constexpr = 1.0 if PLUS_ONE else 0.0
        x *= scale * (tl.load(norm_ptr + dim, dim < DIM, 0.0).to(tl.float32) + shift)
        other *= scale * (tl.load(norm_ptr + partner, dim < ROTARY, 0.0).to(tl.float32) + shift)
    if table_ptr is not None:
        angle_ptr = table_ptr + table_row * ROTARY + dim % half
        cos = tl.load(angle_ptr, dim < ROTARY, 1.0)
        sin = tl.load(angle_ptr + half, dim < ROTARY, 0.0)
        x = x * cos + tl.where(dim < half, -other, other) * sin
    return x


@triton.jit
def _store(pointers, x, inside, scales_ptr, scale_at):
    if scales_ptr is not None:
        x /= tl.load(scales_ptr + tl.broadcast_to(scale_at, x.shape), inside, 1.0)
    if pointers.dtype.element_ty.is_fp8():
        x = tl.clamp(x, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(pointers, x.to(pointers.dtype.element_ty), inside)
