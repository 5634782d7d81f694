"""An MLP's gate and up products on Hopper, fused with its activation (SwiGLU and its kin).

For many tokens cuBLAS multiplies a little quicker, but its result would go out to memory and come
back. For 33 to 64 tokens this saves a launch, and for fewer it gains nothing.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from engine.arithmetic import ceil_div
from engine.kernels.gpu import products
from engine.kernels.gpu.card import describe_card
from engine.kernels.gpu.layers import activate, gated_activation
from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.gpu.products import banded
from engine.kernels.gpu.thin_products import (
    TILES,
    CopiedTile,
    fetch_first_lines,
    staggered,
    suits_copy_engine,
    thin_tile,
)
from engine.kernels.packed import wide

# Half of a tile's outputs are the gate's.
LARGE_TILE = CopiedTile(tokens=128, outputs=256, depth=64, warps=8, stages=4)
THIN_TILE = TILES[-1]
BAND = tl.constexpr(16)  # Rows of tiles.
LEAST_WAVES = 6  # Tiles for each processor. With fewer, the last wave leaves too many of them idle.
MOST_INPUTS = 2048  # With more, the trip to memory costs less than cuBLAS's lead is worth.


def gated_linear(x: Tensor, weight: Tensor, kind: str, limit: float | None = None) -> Tensor:
    if suits_fusing(x, weight):
        return gated_product(x, weight, kind, limit)
    if thin_tile(x, weight) == THIN_TILE:
        return thin_gated_product(x, weight, kind, limit)
    return wide(activate(products.linear(x, weight), kind, gated=True, limit=limit))


def invariant_gated_linear(
    x: Tensor, weight: Tensor, kind: str, limit: float | None = None
) -> Tensor:
    return wide(activate(products.invariant_linear(x, weight), kind, gated=True, limit=limit))


def suits_fusing(x: Tensor, weight: Tensor) -> bool:
    outputs = len(weight) // 2
    is_large = _count_tiles(len(x), outputs) >= LEAST_WAVES * describe_card(x.device).processors
    is_shallow = x.shape[1] <= MOST_INPUTS
    return is_large and is_shallow and suits_copy_engine(x, weight, other_stride=outputs)


def gated_product(x: Tensor, weight: Tensor, kind: str, limit: float | None) -> Tensor:
    tile = LARGE_TILE
    outputs = len(weight) // 2
    out = x.new_empty(len(x), outputs)
    columns = tile.outputs // 2
    programs = min(_count_tiles(len(x), outputs), describe_card(x.device).processors)
    _gated_product[(programs,)](
        *_describe_operands(x, weight, tile),
        TensorDescriptor.from_tensor(out, [tile.tokens, columns]),
        len(x), outputs, x.shape[1], tile.tokens, columns, tile.depth, kind, limit,
        num_warps=tile.warps, num_stages=tile.stages, **overlapped(x.device),
    )  # fmt: skip
    return out


def thin_gated_product(x: Tensor, weight: Tensor, kind: str, limit: float | None) -> Tensor:
    tile = THIN_TILE
    outputs = len(weight) // 2
    out = x.new_empty(len(x), outputs)
    columns = tile.outputs // 2
    _thin_gated_product[(ceil_div(outputs, columns),)](
        *_describe_operands(x, weight, tile),
        weight, out, len(x), outputs, x.shape[1], tile.tokens, columns, tile.depth, kind, limit,
        num_warps=tile.warps, num_stages=tile.stages, **overlapped(x.device),
    )  # fmt: skip
    return out


def _describe_operands(
    x: Tensor, weight: Tensor, tile: CopiedTile
) -> tuple[TensorDescriptor, TensorDescriptor]:
    """One load of the weights brings the gate's rows, and the same rows of the up product."""
    halves = weight.unflatten(0, (2, -1))
    return (
        TensorDescriptor.from_tensor(x, [tile.tokens, tile.depth]),
        TensorDescriptor.from_tensor(halves, [2, tile.outputs // 2, tile.depth]),
    )


def _count_tiles(tokens: int, outputs: int) -> int:
    return ceil_div(tokens, LARGE_TILE.tokens) * ceil_div(2 * outputs, LARGE_TILE.outputs)


@triton.jit(do_not_specialize=["tokens"])
def _gated_product(
    x, halves, out, tokens, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    KIND: tl.constexpr, LIMIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program goes from tile to tile (it is persistent), and loads one as it finishes another."""
    across: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    down = tl.cdiv(tokens, ROWS)
    await_inputs(OVERLAP)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        tile_row, tile_column = banded(tile, down, across, BAND)
        row = tile_row * ROWS
        column = tile_column * COLUMNS
        sums = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            weights = halves.load([0, column, start]).reshape(2 * COLUMNS, DEPTH)
            sums = tl.dot(x.load([row, start]), weights.T, sums)
        out.store([row, column], _activated(sums, KIND, LIMIT).to(out.dtype))


@triton.jit(do_not_specialize=["tokens"])
def _thin_gated_product(
    x, halves, weight_ptr, out_ptr, tokens, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    KIND: tl.constexpr, LIMIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The weights are the product's right side. On its left they would go through registers."""
    first = tl.program_id(0) * COLUMNS
    if OVERLAP:
        both = tl.arange(0, 2 * COLUMNS)
        rows = both // COLUMNS * OUTPUTS + tl.minimum(first + both % COLUMNS, OUTPUTS - 1)
        fetch_first_lines(weight_ptr, rows, INPUTS, DEPTH)
    sums = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
    await_inputs(OVERLAP)
    for count in range((INPUTS + DEPTH - 1) // DEPTH):
        start = staggered(count, INPUTS, DEPTH)
        weights = halves.load([0, first, start]).reshape(2 * COLUMNS, DEPTH)
        sums = tl.dot(x.load([0, start]), weights.T, sums)
    token = tl.arange(0, ROWS)[:, None]
    column = first + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < OUTPUTS)
    tl.store(out_ptr + token * OUTPUTS + column, _activated(sums, KIND, LIMIT), inside)


@triton.jit
def _activated(sums, KIND: tl.constexpr, LIMIT: tl.constexpr):
    """`sums` is [tokens, gate then up]."""
    gate, up = sums.reshape(sums.shape[0], 2, sums.shape[1] // 2).permute(0, 2, 1).split()
    return gated_activation(gate, up, KIND, LIMIT)
