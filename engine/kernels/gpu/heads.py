"""The heads' norms and RoPE, fused with the write to the KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.gpu.rounding import FP8_MAX
from engine.kernels.heads import HeadNorms, Rotation

HEADS_AT_ONCE = 16


def rotate_and_store(
    qkv: Tensor,
    rotation: Rotation | None,
    rope_rows: Tensor,
    cache: Tensor,
    locations: Tensor | None,
    norms: HeadNorms | None = None,
    kv_scales: Tensor | None = None,
) -> Tensor:
    """The queries are rotated where they are, so the result is a view of `qkv`."""
    page_size, kv_heads, head_dim = cache.shape[-3:]
    kv_heads = 0 if locations is None else kv_heads
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    table, apart, query_scales = rotation or (None, 1, None)
    query_norm, key_norm, eps, kind, norms_values = norms or (None, None, 0.0, "rms", False)
    parts = triton.cdiv(heads, HEADS_AT_ONCE) + 2 * triton.cdiv(kv_heads, HEADS_AT_ONCE)
    _rotate_and_store[(len(qkv), parts)](
        qkv, table, rope_rows, query_scales, cache[0], cache[1], locations, kv_scales,
        query_norm, key_norm, eps,
        HEADS=heads, KV_HEADS=kv_heads, DIM=head_dim, BLOCK=triton.next_power_of_2(head_dim),
        STRIDE=qkv.stride(0), ROTARY=0 if table is None else table.shape[1], APART=apart,
        GROUP=HEADS_AT_ONCE, PLUS_ONE=kind == "rms_plus_one", NORMS_VALUES=norms_values,
        PAGE=page_size, PAGE_STRIDE=cache.stride(1), num_warps=4 if head_dim <= 256 else 8,
        **overlapped(qkv.device),
    )  # fmt: skip
    return qkv.unflatten(1, (-1, head_dim))[:, :heads]


@triton.jit
def _rotate_and_store(
    qkv_ptr, table_ptr, rope_rows_ptr, query_scales_ptr, keys_ptr, values_ptr, locations_ptr,
    kv_scales_ptr, query_norm_ptr, key_norm_ptr, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    ROTARY: tl.constexpr, APART: tl.constexpr, GROUP: tl.constexpr, PLUS_ONE: tl.constexpr,
    NORMS_VALUES: tl.constexpr, PAGE: tl.constexpr, STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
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
    rope_row = tl.load(rope_rows_ptr + token).to(tl.int64)
    if part < query_parts:
        head += part * GROUP
        inside = (head < HEADS) & (dim < DIM)
        x = rotate(
            qkv_ptr + head * DIM, dim, inside, table_ptr, rope_row, query_norm_ptr, eps,
            DIM, ROTARY, APART, PLUS_ONE,
        )  # fmt: skip
        if query_scales_ptr is not None:
            x *= tl.load(query_scales_ptr + rope_row)
        tl.debug_barrier()  # Other threads may still be reading what this one overwrites.
        tl.store(qkv_ptr + head * DIM + dim, x, inside)
    elif locations_ptr is not None:
        head += (part - query_parts) % kv_parts * GROUP
        inside = (head < KV_HEADS) & (dim < DIM)
        location = tl.load(locations_ptr + token)
        page_start = (location // PAGE).to(tl.int64) * PAGE_STRIDE
        at = page_start + (location % PAGE * KV_HEADS + head) * DIM + dim
        if part < query_parts + kv_parts:
            x = rotate(
                qkv_ptr + (HEADS + head) * DIM, dim, inside, table_ptr, rope_row, key_norm_ptr,
                eps, DIM, ROTARY, APART, PLUS_ONE,
            )  # fmt: skip
            store(keys_ptr + at, x, inside, kv_scales_ptr, head)
        else:
            x = tl.load(qkv_ptr + (HEADS + KV_HEADS + head) * DIM + dim, inside, 0.0).to(tl.float32)
            if NORMS_VALUES:
                x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
            store(values_ptr + at, x, inside, kv_scales_ptr, KV_HEADS + head)


@triton.jit
def rotate(
    heads_ptr, dim, inside, table_ptr, rope_row, norm_ptr, eps,
    DIM: tl.constexpr, ROTARY: tl.constexpr, APART: tl.constexpr, PLUS_ONE: tl.constexpr,
):  # fmt: skip
    """ROTARY dimensions turn, in pairs that lie APART."""
    turns = (dim % APART < ROTARY // 2) & (dim < 2 * APART)
    x = tl.load(heads_ptr + dim, inside, 0.0).to(tl.float32)
    partner = tl.where(dim < APART, dim + APART, dim - APART)
    other = tl.load(heads_ptr + partner, inside & turns, 0.0).to(tl.float32)
    if norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        shift: tl.constexpr = 1.0 if PLUS_ONE else 0.0
        x *= scale * (tl.load(norm_ptr + dim, dim < DIM, 0.0).to(tl.float32) + shift)
        other *= scale * (tl.load(norm_ptr + partner, turns, 0.0).to(tl.float32) + shift)
    if table_ptr is not None:
        angle_ptr = table_ptr + rope_row * ROTARY + dim % APART
        cos = tl.load(angle_ptr, turns, 1.0)
        sin = tl.load(angle_ptr + ROTARY // 2, turns, 0.0)
        x = x * cos + tl.where(dim < APART, -other, other) * sin
    return x


@triton.jit
def store(pointers, x, inside, scales_ptr=None, scale_at=None):
    if scales_ptr is not None:
        x /= tl.load(scales_ptr + tl.broadcast_to(scale_at, x.shape), inside, 1.0)
    if pointers.dtype.element_ty.is_fp8():
        x = tl.clamp(x, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(pointers, x.to(pointers.dtype.element_ty), inside)
