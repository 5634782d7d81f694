"""LoRA's two products (shrink and expand), on tiles of tokens that share an adapter.

Both wait on memory, not on arithmetic. No tile or order of sums depends on the batch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels import low_rank
from engine.kernels.gpu.card import describe_card
from engine.kernels.gpu.layers import gated_activation
from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.low_rank import Bank, Tiles

BAND = tl.constexpr(low_rank.BAND)


class ShrinkTile(NamedTuple):
    span: int  # The inputs that one program sums (split-K).
    depth_bytes: int
    warps: int
    stages: int


class ExpandTile(NamedTuple):
    columns: int
    warps: int


SHRINK_TILE = ShrinkTile(span=1024, depth_bytes=256, warps=4, stages=3)
EXPAND_TILE = ExpandTile(columns=128, warps=4)
GATED_TILE = ExpandTile(columns=64, warps=4)


def shrink(x: Tensor, bank: Bank, tiles: Tiles) -> Tensor:
    tile = SHRINK_TILE
    _, bands, heads, width, inputs = bank.down.shape
    count, rows = tiles.rows.shape
    depth = tile.depth_bytes // x.itemsize
    span = triton.cdiv(inputs if heads > 1 else min(inputs, tile.span), depth) * depth
    splits = triton.cdiv(inputs, span)
    block = triton.next_power_of_2(width)
    stage_bytes = (rows + block) * tile.depth_bytes
    narrow = x.new_empty(len(x), bands, heads, width)
    parts = None
    if splits > 1:
        parts = x.new_empty(count, bands, splits, rows, width, dtype=torch.float32)
    _shrink[count * splits, bands, heads](
        x, bank.down, bank.bands, *tiles, parts, narrow, *x.stride()[:2], *bank.down.stride()[:3],
        BANDS=bands, HEADS=heads, WIDTH=width, INPUTS=inputs, ROWS=rows, BLOCK=block, DEPTH=depth,
        SPAN=span, SPLITS=splits, num_warps=tile.warps,
        num_stages=min(tile.stages, describe_card(x.device).shared_bytes // stage_bytes),
        **overlapped(x.device),
    )  # fmt: skip
    return narrow


def expand(narrow: Tensor, bank: Bank, tiles: Tiles, out: Tensor) -> None:
    _launch_expand(narrow, bank, tiles, out, EXPAND_TILE)


def expand_gated(
    narrow: Tensor, bank: Bank, tiles: Tiles, x: Tensor, kind: str, limit: float | None
) -> Tensor:
    """The widest tensor of a layer is then read once, as it is without adapters."""
    activated = x.new_empty(len(x), x.shape[1] // 2)
    _launch_expand(narrow, bank, tiles, x[:, None], GATED_TILE, activated, kind, limit)
    return activated


def _launch_expand(
    narrow: Tensor,
    bank: Bank,
    tiles: Tiles,
    x: Tensor,
    tile: ExpandTile,
    activated: Tensor | None = None,
    kind: str | None = None,
    limit: float | None = None,
) -> None:
    _, bands, heads, width = narrow.shape
    count, rows = tiles.rows.shape
    outputs = (x if activated is None else activated).shape[-1]
    is_uniform = bank.run == 0 or (bank.run % tile.columns == 0 and outputs % tile.columns == 0)
    _expand[count * triton.cdiv(outputs, tile.columns), heads](
        narrow, bank.up, bank.bands, bank.owners, tiles.rows, tiles.seats, x, activated,
        *x.stride()[:2], *bank.up.stride()[:3], BANDS=bands, HEADS=heads, WIDTH=width,
        OUTPUTS=outputs, ROWS=rows, COLUMNS=tile.columns, UNIFORM=is_uniform, KIND=kind,
        LIMIT=limit, num_warps=tile.warps, num_stages=1, **overlapped(x.device),
    )  # fmt: skip


@triton.jit
def _shrink(
    x_ptr, down_ptr, bands_ptr, rows_ptr, seats_ptr, counters_ptr, parts_ptr, narrow_ptr,
    X_ROW: tl.constexpr, X_HEAD: tl.constexpr, SEAT_STRIDE: tl.constexpr,
    BAND_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, BANDS: tl.constexpr, HEADS: tl.constexpr,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    DEPTH: tl.constexpr, SPAN: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0) // SPLITS
    split = tl.program_id(0) % SPLITS
    band = tl.program_id(1)
    head = tl.program_id(2)
    row = tl.load(rows_ptr + tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    seat = tl.load(seats_ptr + tile).to(tl.int64)
    bands = tl.load(bands_ptr + seat, seat >= 0, 0)
    await_inputs(OVERLAP)
    if band >= bands:
        return
    column = tl.arange(0, BLOCK)[None, :]
    depth = split * SPAN + tl.arange(0, DEPTH)
    x_ptr += row * X_ROW + head * X_HEAD + depth[None, :]
    down_ptr += seat * SEAT_STRIDE + band.to(tl.int64) * BAND_STRIDE + head * HEAD_STRIDE
    down_ptr += column * INPUTS + depth[:, None]
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, SPAN, DEPTH):
        inside = start + depth < INPUTS
        x = tl.load(x_ptr + start, (row >= 0) & inside[None, :], 0.0)
        down = tl.load(down_ptr + start, (column < WIDTH) & inside[:, None], 0.0)
        sums = tl.dot(x, down, sums, input_precision="ieee")
    is_real = (row >= 0) & (column < WIDTH)
    narrow_ptr += ((row * BANDS + band) * HEADS + head) * WIDTH + column
    if SPLITS == 1:
        tl.store(narrow_ptr, sums, is_real)
    else:
        # Whichever program ends last adds the parts up, from first to last.
        place = tile * BANDS + band
        parts_ptr += (place * SPLITS * ROWS + tl.arange(0, ROWS)[:, None]) * WIDTH + column
        tl.store(parts_ptr + split * ROWS * WIDTH, sums, is_real)
        tl.debug_barrier()
        if tl.atomic_add(counters_ptr + place, 1, sem="acq_rel") == SPLITS - 1:
            total = tl.zeros((ROWS, BLOCK), tl.float32)
            for part in tl.static_range(SPLITS):
                at = parts_ptr + part * ROWS * WIDTH
                total += tl.load(at, is_real, 0.0, cache_modifier=".cg")
            tl.store(narrow_ptr, total, is_real)
            tl.store(counters_ptr + place, 0)


@triton.jit
def _expand(
    narrow_ptr, up_ptr, bands_ptr, owners_ptr, rows_ptr, seats_ptr, x_ptr, activated_ptr,
    X_ROW: tl.constexpr, X_HEAD: tl.constexpr, SEAT_STRIDE: tl.constexpr,
    BAND_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, BANDS: tl.constexpr, HEADS: tl.constexpr,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    UNIFORM: tl.constexpr, KIND: tl.constexpr, LIMIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) // blocks
    first = tl.program_id(0) % blocks * COLUMNS
    head = tl.program_id(1)
    row = tl.load(rows_ptr + tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    is_empty = tl.load(rows_ptr + tile * ROWS) < 0
    seat = tl.load(seats_ptr + tile).to(tl.int64)
    bands = tl.load(bands_ptr + seat, seat >= 0, 0)
    await_inputs(OVERLAP)
    if is_empty if KIND is not None else bands == 0:
        return
    column = first + tl.arange(0, COLUMNS)[None, :]
    inside = column < OUTPUTS
    is_real = (row >= 0) & inside
    x_ptr += row * X_ROW + head * X_HEAD + column
    narrow_ptr += (row * BANDS * HEADS + head) * WIDTH
    up_ptr += seat * SEAT_STRIDE + head * HEAD_STRIDE
    x = tl.load(x_ptr, is_real, 0.0)
    if KIND is not None:
        ups = tl.load(x_ptr + OUTPUTS, is_real, 0.0)
    term = _term(
        narrow_ptr, up_ptr, owners_ptr, first, row >= 0, inside, bands,
        BAND_STRIDE, HEADS, WIDTH, UNIFORM,
    )  # fmt: skip
    if KIND is None:
        tl.store(x_ptr, x.to(tl.float32) + term, is_real)
    else:
        up_term = _term(
            narrow_ptr, up_ptr, owners_ptr, OUTPUTS + first, row >= 0, inside, bands,
            BAND_STRIDE, HEADS, WIDTH, UNIFORM,
        )  # fmt: skip
        y = gated_activation(x.to(tl.float32) + term, ups.to(tl.float32) + up_term, KIND, LIMIT)
        tl.store(activated_ptr + row * OUTPUTS + column, y, is_real)


@triton.jit
def _term(
    narrow_ptr, up_ptr, owners_ptr, first, has_row, inside, bands,
    BAND_STRIDE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, UNIFORM: tl.constexpr,
):  # fmt: skip
    """The adapter's term for the outputs from `first` on. If UNIFORM, one module owns them all."""
    column = first + tl.arange(0, inside.shape[1])[None, :]
    rank = tl.arange(0, BAND)
    narrow_ptr += rank[None, :]
    up_ptr += column * BAND + rank[:, None]
    if UNIFORM:
        narrow_ptr += tl.load(owners_ptr + first) * BAND
    else:
        owners = tl.load(owners_ptr + column, inside, 0)
    term = tl.zeros((has_row.shape[0], inside.shape[1]), tl.float32)
    for band in range(bands):
        for module in tl.static_range(1 if UNIFORM else WIDTH // BAND):
            is_owned = inside if UNIFORM else inside & (owners == module)
            up = tl.load(up_ptr + tl.cast(band, tl.int64) * BAND_STRIDE, is_owned, 0.0)
            narrow = tl.load(narrow_ptr + band * HEADS * WIDTH + module * BAND, has_row, 0.0)
            term = tl.dot(narrow, up, term, input_precision="ieee")
    return term
