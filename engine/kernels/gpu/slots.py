"""Writes to the slot table, and reads a batch's inputs from it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.arithmetic import round_up
from engine.kernels.slot_table import ALIGNMENT, Inputs, Setting, SlotTable

BLOCK = tl.constexpr(256)
UNPAGED_AT_ONCE = 8192  # Elements.
ROPE_OFFSET = tl.constexpr(Setting.ROPE_OFFSET.value)


def write(table: SlotTable, changes: Tensor) -> None:
    count = changes.shape[1]
    _write[(triton.cdiv(count, BLOCK.value),)](table.rows, table.width, changes, count)


def gather(table: SlotTable, slots: Tensor, positions: Tensor) -> Inputs:
    count = len(slots)
    groups = len(table.pages)
    stride = round_up(count, ALIGNMENT)
    inputs = Inputs(
        tokens=torch.empty_like(slots),
        rope_rows=torch.empty_like(slots),
        locations=slots.new_empty(groups, stride)[:, :count],
    )
    _gather[(triton.cdiv(count, BLOCK.value),)](
        table.rows, table.pages[0], table.tokens, table.width, slots, positions, count,
        *inputs, stride, table.most_pages, groups, table.page_size,
    )  # fmt: skip
    return inputs


def pack_pages(table: SlotTable, group: int, slots: Tensor, offsets: Tensor, out: Tensor) -> None:
    """Copy each slot's first pages in a cache group to `out[offsets[row] : offsets[row + 1]]`."""
    _pack_pages[(len(slots),)](table.pages[group], table.width, slots, offsets, out)


def unpage(
    table: SlotTable, group: int, cache: Tensor, slots: Tensor, lengths: Tensor, offsets: Tensor,
    out: Tensor, longest: int,
) -> None:  # fmt: skip
    """Copy each slot's keys and values to `out[:, offsets[row] : offsets[row + 1]]`, then zeros."""
    width = out[0, 0].numel()
    block = triton.next_power_of_2(width)
    tokens = max(UNPAGED_AT_ONCE // block, 1)
    _unpage[triton.cdiv(longest, tokens), len(slots), 2](
        table.pages[group], table.width, slots, lengths, offsets, cache, cache.stride(0), out,
        out.stride(0), table.page_size, cache.stride(1), width, block, tokens,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _write(rows_ptr, width, changes_ptr, count):
    change = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = change < count
    slot = tl.load(changes_ptr + change, inside).to(tl.int64)
    column = tl.load(changes_ptr + count + change, inside)
    value = tl.load(changes_ptr + 2 * count + change, inside)
    tl.store(rows_ptr + slot * width + column, value, inside)


@triton.jit(do_not_specialize=["count"])
def _gather(
    rows_ptr, pages_ptr, history_ptr, width, slots_ptr, positions_ptr, count,
    tokens_ptr, rope_rows_ptr, locations_ptr, locations_stride, most_pages,
    GROUPS: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    row = tl.load(slots_ptr + at, inside, 0).to(tl.int64) * width
    position = tl.load(positions_ptr + at, inside, 0)
    tl.store(tokens_ptr + at, tl.maximum(tl.load(history_ptr + row + position), 0), inside)
    tl.store(rope_rows_ptr + at, position + tl.load(rows_ptr + row + ROPE_OFFSET), inside)
    for group in tl.static_range(GROUPS):
        page = tl.load(pages_ptr + row + group * most_pages + position // PAGE)
        location = page * PAGE + position % PAGE
        tl.store(locations_ptr + group * locations_stride + at, location, inside)


@triton.jit
def _pack_pages(pages_ptr, width, slots_ptr, offsets_ptr, out_ptr):
    row = tl.program_id(0)
    pages_ptr += tl.load(slots_ptr + row).to(tl.int64) * width
    offset = tl.load(offsets_ptr + row)
    count = tl.load(offsets_ptr + row + 1) - offset
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(out_ptr + offset + at, tl.load(pages_ptr + at, at < count), at < count)


@triton.jit
def _unpage(
    pages_ptr, width, slots_ptr, lengths_ptr, offsets_ptr, cache_ptr, cache_plane, out_ptr,
    out_plane, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1)
    plane = tl.program_id(2).to(tl.int64)
    position = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    is_cached = position < tl.load(lengths_ptr + row)
    pages_ptr += tl.load(slots_ptr + row).to(tl.int64) * width
    page = tl.load(pages_ptr + position // PAGE, is_cached, 0).to(tl.int64)
    cache_ptr += plane * cache_plane + page * PAGE_STRIDE + position % PAGE * WIDTH
    values = tl.load(cache_ptr + column, is_cached & (column < WIDTH), 0.0)
    token = tl.load(offsets_ptr + row) + position
    is_own = (token < tl.load(offsets_ptr + row + 1)) & (column < WIDTH)
    tl.store(out_ptr + plane * out_plane + token * WIDTH + column, values, is_own)
