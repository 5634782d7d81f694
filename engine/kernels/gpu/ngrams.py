"""Reads n-gram embeddings straight from pinned host memory, and gates them into the streams."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels import ngrams
from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.gpu.rounding import warps_for
from engine.kernels.gpu.streams import norm_one
from engine.kernels.ngrams import NgramTable
from engine.kernels.slot_table import History

LEAST_MATCH = tl.constexpr(ngrams.LEAST_MATCH)


def look_up_ngrams(table: NgramTable, history: History) -> Tensor:
    tokens, slots, positions = history
    heads = table.heads.shape[1]
    dim = table.rows.shape[1]
    stretches = len(table.scale_starts)
    # Older cards have no FP8 type, so the kernel takes the bits apart.
    rows = table.rows if table.scales is None else table.rows.view(torch.uint8)
    out = slots.new_empty(len(slots), heads * dim, dtype=table.dtype)
    _look_up_ngrams[(len(slots) * heads,)](
        rows, table.scales, table.scale_starts, table.multipliers, table.heads, table.boundary,
        tokens, tokens.stride(0), slots, positions, out,
        LONGEST=len(table.multipliers), HEADS=heads, DIM=dim, BLOCK=triton.next_power_of_2(dim),
        STRETCHES=stretches, STRETCHES_UP=triton.next_power_of_2(stretches),
        num_warps=1, **overlapped(slots.device),
    )  # fmt: skip
    return out


def add_ngrams(
    streams: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    norms: tuple[Tensor, Tensor],
    eps: float,
) -> Tensor:
    width = values.shape[1]
    count = streams.shape[1] // width
    block = triton.next_power_of_2(width)
    out = streams.new_empty(streams.shape)
    _add_ngrams[(len(streams) * count,)](
        streams, queries, keys, values, keys.stride(0), *norms, out, eps, count / width**0.5,
        count, width, block, num_warps=warps_for(block), **overlapped(streams.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["boundary"])
def _look_up_ngrams(
    rows_ptr, scales_ptr, scale_starts_ptr, multipliers_ptr, heads_ptr, boundary,
    history_ptr, history_stride, slots_ptr, positions_ptr, out_ptr,
    LONGEST: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    STRETCHES: tl.constexpr, STRETCHES_UP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one token."""
    token = tl.program_id(0) // HEADS
    heads_ptr += tl.program_id(0) % HEADS
    await_inputs(OVERLAP)
    length = tl.load(heads_ptr)
    position = tl.load(positions_ptr + token)
    history_ptr += tl.load(slots_ptr + token).to(tl.int64) * history_stride
    hashed = tl.maximum(tl.load(history_ptr + position), 0).to(tl.int64) * tl.load(multipliers_ptr)
    has_ended = position < 0
    for back in tl.static_range(1, LONGEST):
        earlier = tl.maximum(tl.load(history_ptr + tl.maximum(position - back, 0)), 0)
        has_ended = has_ended | (position < back) | (earlier == boundary)
        earlier = tl.where(has_ended, boundary, earlier).to(tl.int64)
        hashed ^= tl.where(back < length, earlier * tl.load(multipliers_ptr + back), 0)
    row = tl.load(heads_ptr + 2 * HEADS) + hashed % tl.load(heads_ptr + HEADS)

    column = tl.arange(0, BLOCK)
    found = tl.load(rows_ptr + row * DIM + column, column < DIM)
    if scales_ptr is not None:
        stretch = tl.arange(0, STRETCHES_UP)
        starts = tl.load(scale_starts_ptr + stretch, stretch < STRETCHES, 0)
        own = tl.max(tl.where((stretch < STRETCHES) & (starts <= row), stretch, 0))
        found = _widen(found) * tl.load(scales_ptr + own)
    tl.store(out_ptr + tl.program_id(0).to(tl.int64) * DIM + column, found, column < DIM)


@triton.jit
def _widen(codes):
    """e4m3 is a float16 with a shorter exponent, whose bias is 8 less."""
    codes = codes.to(tl.int32)
    bits = ((codes & 0x80) << 8) | ((codes & 0x7F) << 7)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _add_ngrams(
    streams_ptr, queries_ptr, keys_ptr, values_ptr, stride, key_norm_ptr, out_norm_ptr, out_ptr,
    eps, scale, COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one stream of one token."""
    token = (tl.program_id(0) // COUNT).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    channel = tl.program_id(0) % COUNT * WIDTH + column
    at = token * (COUNT * WIDTH) + channel
    key_norm = tl.load(key_norm_ptr + channel, inside, 0.0)
    out_norm = tl.load(out_norm_ptr + channel, inside, 0.0)
    await_inputs(OVERLAP)
    key = tl.load(keys_ptr + token * stride + channel, inside, 0.0).to(tl.float32)
    query = tl.load(queries_ptr + at, inside, 0.0).to(tl.float32)
    match = tl.sum(norm_one(key, key_norm, eps, WIDTH) * query) * scale
    root = tl.sqrt(tl.maximum(tl.abs(match), LEAST_MATCH))
    gate = tl.sigmoid(tl.where(match > 0, root, tl.where(match < 0, -root, 0.0)))
    added = gate * tl.load(values_ptr + token * stride + column, inside, 0.0).to(tl.float32)
    stream = tl.load(streams_ptr + at, inside, 0.0).to(tl.float32)
    tl.store(streams_ptr + at, stream + added, inside)
    tl.store(out_ptr + at, norm_one(added, out_norm, eps, WIDTH), inside)
