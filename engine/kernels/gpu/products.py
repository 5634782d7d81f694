"""Matrix products: cuBLAS, but for a few tokens at a time and for results that ignore the batch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from engine.kernels.gpu.card import Card, describe_card
from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.gpu.thin_products import thin_product, thin_tile


class ProductTile(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    warps: int
    stages: int

    def cover(self, tokens: int, outputs: int) -> int:
        """How many of them make up a result."""
        return triton.cdiv(tokens, self.rows) * triton.cdiv(outputs, self.columns)

    def fit(self, card: Card) -> "ProductTile":
        """With no more stages than the card has room for, which changes no order of sums."""
        stage_bytes = (self.rows + self.columns) * self.depth_bytes
        in_registers = 0 if card.multiplies_from_shared else 1
        most = card.shared_bytes // stage_bytes + in_registers
        return self._replace(stages=min(self.stages, most))


LARGE_TILES = (
    ProductTile(rows=128, columns=256, depth_bytes=128, warps=8, stages=4),
    ProductTile(rows=128, columns=128, depth_bytes=128, warps=8, stages=4),
    ProductTile(rows=64, columns=128, depth_bytes=256, warps=4, stages=4),
)
SMALL_TILE = ProductTile(rows=64, columns=64, depth_bytes=256, warps=4, stages=5)
NARROW_TILE = ProductTile(rows=64, columns=32, depth_bytes=512, warps=4, stages=4)
ENOUGH_TILES = 96
MANY = 8192  # Inputs or outputs, past which a wider tile is the quicker.
BAND = tl.constexpr(8)  # Rows of tiles.
MOST_NARROW = 256  # Outputs, as of a router. Each token then reads the weights for itself.
MOST_NARROW_TOKENS = 16


Product = Callable[[Tensor, Tensor, Tensor | None, Tensor], None]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (product := _own_product(x, weight)) is None:
        return functional.linear(x, weight, bias)
    out = x.new_empty(len(x), len(weight))
    product(x, weight, bias, out)
    return out


def head(x: Tensor, weight: Tensor, out: Tensor) -> None:
    if product := _own_product(x, weight):
        product(x, weight, None, out)
    elif x.dtype == out.dtype:
        torch.mm(x, weight.T, out=out)
    else:
        torch.mm(x, weight.T, out_dtype=out.dtype, out=out)


def _own_product(x: Tensor, weight: Tensor) -> Product | None:
    """Our kernels fetch weights while the kernel before them runs, which pays for few tokens."""
    if len(x) == 1:
        return vector_product
    if len(weight) <= MOST_NARROW and len(x) <= MOST_NARROW_TOKENS:
        is_tuned = describe_card(x.device).is_hopper and x.itemsize == 2
        return vector_product if is_tuned else None
    tile = thin_tile(x, weight)
    return tile and partial(thin_product, tile=tile)


def invariant_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = x.new_empty(len(x), len(weight))
    tiled_product(x, weight, bias, out)
    return out


def invariant_head(x: Tensor, weight: Tensor, out: Tensor) -> None:
    tiled_product(x, weight, None, out)


def vector_product(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    outputs, inputs = weight.shape
    rows = 2
    columns = min(1024 if inputs <= MANY else 2048, triton.next_power_of_2(inputs))
    _vector_product[triton.cdiv(outputs, rows), len(x)](
        x, weight, bias, out, x.stride(0), out.stride(0), outputs, inputs, rows, columns,
        **overlapped(x.device),
    )  # fmt: skip


def tiled_product(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Each result sums its terms in one order, first to last, whatever the tile."""
    tokens = len(x)
    outputs, inputs = weight.shape
    tile = _tile(tokens, outputs).fit(describe_card(x.device))
    _tiled_product[(tile.cover(tokens, outputs),)](
        x, weight, bias, out, tokens, x.stride(0), out.stride(0), OUTPUTS=outputs, INPUTS=inputs,
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth_bytes // x.itemsize,
        num_warps=tile.warps, num_stages=tile.stages, **overlapped(x.device),
    )  # fmt: skip


def _tile(tokens: int, outputs: int) -> ProductTile:
    """The largest tile that still gives most multiprocessors one."""
    for tile in LARGE_TILES:
        if tokens > tile.rows // 2 and tile.cover(tokens, outputs) >= ENOUGH_TILES:
            return tile
    return SMALL_TILE if tokens > SMALL_TILE.rows or outputs > MANY else NARROW_TILE


@triton.jit
def _vector_product(
    x_ptr, weight_ptr, bias_ptr, out_ptr, x_stride, out_stride, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    x_ptr += tl.program_id(1) * x_stride
    out_ptr += tl.program_id(1) * out_stride
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    weight_ptr += tl.minimum(row, OUTPUTS - 1).to(tl.int64)[:, None] * INPUTS + column
    # The first weights load while the kernel that makes `x` is still running.
    weights = tl.load(weight_ptr, column < INPUTS, 0.0, eviction_policy="evict_first")
    await_inputs(OVERLAP)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.static_range(0, INPUTS, COLUMNS):
        x = tl.load(x_ptr + start + column, start + column < INPUTS, 0.0)
        sums += weights.to(tl.float32) * x.to(tl.float32)
        if start + COLUMNS < INPUTS:
            inside = start + COLUMNS + column < INPUTS
            weights = tl.load(
                weight_ptr + start + COLUMNS, inside, 0.0, eviction_policy="evict_first"
            )
    result = tl.sum(sums, 1)
    if bias_ptr is not None:
        result += tl.load(bias_ptr + row, row < OUTPUTS).to(tl.float32)
    tl.store(out_ptr + row, result, row < OUTPUTS)


@triton.jit
def banded(tile, down, ACROSS: tl.constexpr, HEIGHT: tl.constexpr):
    """A tile's row and column, in a grid of `down` by `ACROSS`.

    Tiles go column by column through a band of `HEIGHT` rows, whose inputs stay in the L2 cache.
    """
    first = tile // (HEIGHT * ACROSS) * HEIGHT
    place = tile - first * ACROSS
    height = tl.minimum(down - first, HEIGHT)
    return first + place % height, place // height


@triton.jit(do_not_specialize=["tokens"])
def _tiled_product(
    x_ptr, weight_ptr, bias_ptr, out_ptr, tokens, x_stride, out_stride,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile_row, tile_column = banded(tl.program_id(0), tl.cdiv(tokens, ROWS), across, BAND)
    row = (tile_row * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tile_column * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    depth = tl.arange(0, DEPTH)
    x_ptr += row * x_stride + depth[None, :]
    weight_ptr += tl.minimum(column, OUTPUTS - 1) * INPUTS + depth[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    if bias_ptr is not None:  # First, where Triton would move it for a loop of one step.
        sums += tl.load(bias_ptr + column, column < OUTPUTS).to(tl.float32)
    await_inputs(OVERLAP)
    for start in range(0, INPUTS, DEPTH):
        if INPUTS % DEPTH == 0:
            x = tl.load(x_ptr + start, row < tokens, 0.0)
            weights = tl.load(weight_ptr + start)
        else:
            inside = start + depth < INPUTS
            x = tl.load(x_ptr + start, (row < tokens) & inside[None, :], 0.0)
            weights = tl.load(weight_ptr + start, inside[:, None], 0.0)
        sums = tl.dot(x, weights, sums, input_precision="ieee")
    tl.store(out_ptr + row * out_stride + column, sums, (row < tokens) & (column < OUTPUTS))
