"""Dense products with packed weights: our kernels while the weights' bytes count, then cuBLAS."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from engine.kernels.gpu.card import Card, describe_card
from engine.kernels.gpu.operands import Operands
from engine.kernels.gpu.overlap import await_inputs, fetch_ahead, overlapped
from engine.kernels.gpu.packed_tile import packed_tile, restored, widen
from engine.kernels.gpu.rounding import round_to_fp8
from engine.kernels.packed import Activations, Packed, Rounded, rounding_for

MOST_SPLITS = tl.constexpr(8)
MOST_SPLIT_TILES = 1024
LINES_AHEAD = tl.constexpr(4)
WIDEN_FROM = 640  # Tokens, from which it pays to widen a whole matrix for cuBLAS.
CUBLAS_BLOCK = (128, 128)
LEAST_SPLIT_STEPS = 4  # Of the loop, in one split.


class PackedTile(NamedTuple):
    rows: int  # Tokens.
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1  # Of the inputs, so that a narrow result still fills the card (split-K).

    def cover(self, tokens: int, outputs: int) -> int:
        """How many of them make up a result."""
        return triton.cdiv(tokens, self.rows) * triton.cdiv(outputs, self.columns)


class PackedProducts:
    """`ops.packed_linear`. If `deterministic`, each result sums its terms first to last."""

    def __init__(self, *, deterministic: bool = False) -> None:
        self._deterministic = deterministic
        self._arrivals: Tensor | None = None  # Counts each tile's splits, and ends at zero.

    def __call__(
        self, x: Activations, matrix: Packed, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        device = matrix.codes.device
        if self._arrivals is None:
            self._arrivals = torch.zeros(MOST_SPLIT_TILES, dtype=torch.int32, device=device)
        if isinstance(x, Tensor) and matrix.order is not None:
            x = x.index_select(1, matrix.order)
        if isinstance(x, Tensor) and (rounding := rounding_for(matrix)):
            x = round_to_fp8(x, rounding)
        card = describe_card(device)
        tokens = x.tokens if isinstance(x, Rounded) else len(x)
        outputs, _ = matrix.shape
        operands = Operands.of(x, matrix)

        if out is None and not self._deterministic:
            if isinstance(x, Rounded) and _suits_cublas(x, matrix, card):
                return _scaled_product(x, matrix, bias)
            if isinstance(x, Tensor) and tokens >= WIDEN_FROM:
                return functional.linear(x, widen_all(operands), bias)
        if out is None:
            out = torch.empty(tokens, outputs, dtype=x.dtype, device=device)
        if isinstance(x, Rounded) and tokens == 1 and not self._deterministic:
            vector_product(operands, bias, out)
        else:
            tile = self._tile(operands, tokens, outputs, card)
            tiled_product(operands, bias, out, tile, self._arrivals)
        return out

    def _tile(self, operands: Operands, tokens: int, outputs: int, card: Card) -> PackedTile:
        if operands.kind == "widened":
            tile = _tile_for_widening(tokens, outputs, card)
        else:  # A smaller tile swaps the operands, which determinism can't rely on.
            least = 64 if self._deterministic else 1
            tile = _tile_for_fp8(max(tokens, least), outputs, operands.is_grouped, card)
        depth, stages = operands.fit(tile.rows, tile.columns, tile.depth, tile.stages)
        steps = operands.inputs // depth
        most = 1 if self._deterministic else min(steps // LEAST_SPLIT_STEPS, MOST_SPLITS.value)
        return tile._replace(depth=depth, stages=stages, splits=max(min(tile.splits, most), 1))


def _tile_for_fp8(tokens: int, outputs: int, is_grouped: bool, card: Card) -> PackedTile:
    rows = min(max(triton.next_power_of_2(tokens), 16), 64)
    small = PackedTile(rows, columns=64, depth=256, warps=4, stages=4)
    if (count := small.cover(tokens, outputs)) <= 2 * card.processors:
        # A step can't cross a group, so more of them must be in flight.
        stages = {16: 7, 32: 6, 64: 5}[rows] if is_grouped else small.stages
        return small._replace(stages=stages, splits=round(card.processors / count))
    if tokens <= 64 or is_grouped:
        return PackedTile(rows, columns=128, depth=128, warps=4, stages=5 if rows == 16 else 4)
    large = PackedTile(rows=128, columns=256, depth=128, warps=8, stages=4)
    is_filled = large.cover(tokens, outputs) >= card.processors * 2 // 3
    return large if is_filled else large._replace(columns=128)


def _tile_for_widening(tokens: int, outputs: int, card: Card) -> PackedTile:
    """Widening is work that only more programs hide, so these aim at several to a processor."""
    rows = min(max(triton.next_power_of_2(tokens), 16), 64)
    small = PackedTile(rows, columns=64, depth=256, warps=4, stages=3)
    count = small.cover(tokens, outputs)
    if tokens <= 128 and count <= 2 * card.processors:
        if rows == 64 and count > card.processors * 2 // 3:  # Its partial sums would cost more.
            return small
        return small._replace(splits=2 ** int(math.log2(3 * card.processors / count)))
    if tokens <= 16:
        return small._replace(columns=128)
    if tokens <= 64:
        return small._replace(columns=256, warps=16)
    large = PackedTile(rows=128, columns=128, depth=64, warps=4, stages=4)
    if (count := large.cover(tokens, outputs)) > card.processors * 2 // 3:
        return large
    return large._replace(depth=128, warps=8, stages=3, splits=round(card.processors / count))


def _suits_cublas(x: Rounded, matrix: Packed, card: Card) -> bool:
    """It is the quicker once the smallest tiles no longer run all at once."""
    outputs, inputs = matrix.shape
    tiles = triton.cdiv(x.tokens, 64) * triton.cdiv(outputs, 64)
    if x.tokens <= 64 or tiles <= 2 * card.processors:
        return False
    if not x.values.is_cuda or x.dtype != torch.bfloat16:
        return False
    if matrix.block == CUBLAS_BLOCK:  # It wants each row of scales aligned to 16 bytes.
        return card.cublas_has_blocks and matrix.scales.shape[1] % 4 == 0
    return matrix.block == (1, inputs)


def _scaled_product(x: Rounded, matrix: Packed, bias: Tensor | None) -> Tensor:
    sides = x.values, matrix.codes.T, x.scales.T, matrix.scales.T
    if matrix.block != CUBLAS_BLOCK:
        product = torch._scaled_mm(*sides, bias=bias, out_dtype=x.dtype, use_fast_accum=True)
        return product[: x.tokens]
    product = torch._scaled_mm(*sides, out_dtype=x.dtype)[: x.tokens]
    return product if bias is None else product.add_(bias)


def vector_product(operands: Operands, bias: Tensor | None, out: Tensor) -> None:
    _, outputs = out.shape
    rows = 2
    warps = 2 if operands.inputs <= 8192 else 4
    columns = 512 * warps  # A run of 16 for each thread.
    _vector_product[(triton.cdiv(outputs, rows),)](
        *operands, bias, out, outputs, rows, columns, num_warps=warps, **overlapped(out.device)
    )


def tiled_product(
    operands: Operands, bias: Tensor | None, out: Tensor, tile: PackedTile, arrivals: Tensor
) -> None:
    tokens, outputs = out.shape
    grid = triton.cdiv(tokens, tile.rows), triton.cdiv(outputs, tile.columns), tile.splits
    partial_sums = None
    if tile.splits > 1:
        partial_sums = out.new_empty(*grid, tile.rows, tile.columns, dtype=torch.float32)
    _tiled_product[grid](
        *operands, bias, out, out.stride(0), partial_sums, arrivals, tokens, outputs,
        tile.rows, tile.columns, tile.depth, tile.stages,
        num_warps=tile.warps, num_stages=tile.stages, **overlapped(out.device),
    )  # fmt: skip


def widen_all(operands: Operands) -> Tensor:
    """The whole matrix, in the inputs' type."""
    outputs = len(operands.codes)
    rows = 8
    depth = 512
    out = operands.x.new_empty(outputs, operands.inputs)
    grid = triton.cdiv(outputs, rows) * triton.cdiv(operands.inputs, depth)
    _widen_all[(grid,)](*operands.right, out, outputs, rows, depth)
    return out


@triton.jit(do_not_specialize=["x_scale_stride"])
def _vector_product(
    x, x_stride, x_scales, x_scale_stride, codes, scales, zeros, row_scales,
    ENCODING: tl.constexpr, INPUTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    bias, out, outputs, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One token in FP8 by FP8 weights, without the tensor cores. A thread takes runs of 16."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    matrix_row = tl.minimum(row, outputs - 1).to(tl.int64)
    run = tl.arange(0, COLUMNS // 16)[:, None] * 16
    column = run[:, :, None] + tl.arange(0, 16)[None, None, :]
    cells = codes + matrix_row[None, :, None] * INPUTS + column
    scales += matrix_row[None, :] // BLOCK_ROWS * (INPUTS // GROUP)
    # The first weights load while the kernel that makes `x` is still running.
    weights = tl.load(cells, column < INPUTS, 0.0, eviction_policy="evict_first")
    await_inputs(OVERLAP)
    sums = tl.zeros((COLUMNS // 16, ROWS), tl.float32)
    for start in tl.static_range(0, INPUTS, COLUMNS):
        values = tl.load(x + start + column, start + column < INPUTS, 0.0)
        products = tl.sum(weights.to(tl.float32) * values.to(tl.float32), 2)
        if GROUP < INPUTS:
            group = tl.minimum(start + run, INPUTS - 1) // GROUP
            products *= tl.load(scales + group) * tl.load(x_scales + group * x_scale_stride)
        sums += products
        if start + COLUMNS < INPUTS:
            inside = start + COLUMNS + column < INPUTS
            weights = tl.load(cells + start + COLUMNS, inside, 0.0, eviction_policy="evict_first")
    if GROUP == INPUTS:
        sums *= tl.load(scales) * tl.load(x_scales)
    result = tl.sum(sums, 0)
    if bias is not None:
        result += tl.load(bias + matrix_row).to(tl.float32)
    tl.store(out + row, result, row < outputs)


@triton.jit
def _widen_all(
    codes, scales, zeros, row_scales,
    ENCODING: tl.constexpr, INPUTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    out, outputs, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    steps: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    start = tl.program_id(0) % steps * DEPTH
    row = tl.program_id(0) // steps * ROWS + tl.arange(0, ROWS)
    matrix_row = tl.minimum(row, outputs - 1).to(tl.int64)
    weights = widen(
        codes, scales, zeros, matrix_row, start, out.dtype.element_ty,
        ENCODING, INPUTS, BLOCK_ROWS, GROUP, DEPTH,
    )  # fmt: skip
    weights = restored(weights, row_scales, matrix_row, out.dtype.element_ty, ENCODING)
    column = start + tl.arange(0, DEPTH)[None, :]
    inside = (row < outputs)[:, None] & (column < INPUTS)
    tl.store(out + matrix_row[:, None] * INPUTS + column, weights, inside)


@triton.jit(do_not_specialize=["x_scale_stride", "tokens"])
def _tiled_product(
    x, x_stride, x_scales, x_scale_stride, codes, scales, zeros, row_scales,
    ENCODING: tl.constexpr, INPUTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    bias, out, out_stride, partial_sums, arrivals, tokens, outputs, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid is [tiles of tokens, tiles of columns, splits of the inputs]."""
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    splits = tl.num_programs(2)
    share = tl.cdiv(tl.cdiv(INPUTS, DEPTH), splits) * DEPTH
    first = tl.program_id(2) * share
    last = tl.minimum(first + share, INPUTS)
    # Rows past the end repeat the last, so the loop needs no mask for them.
    x_row = tl.minimum(token, tokens - 1).to(tl.int64)
    matrix_row = tl.minimum(column, outputs - 1).to(tl.int64)
    if OVERLAP and x_scales is not None:
        # The first weights reach the L2 cache while the kernel that makes `x` is still running.
        fetch_ahead(codes + matrix_row[None, :] * INPUTS, first, INPUTS, LINES_AHEAD)
    await_inputs(OVERLAP)
    sums = packed_tile(
        x, x_stride, x_scales, x_scale_stride, codes, scales, zeros, row_scales, ENCODING, INPUTS,
        BLOCK_ROWS, GROUP, x_row, token < tokens, matrix_row, first, last, DEPTH, STAGES,
    )  # fmt: skip

    inside = (token < tokens)[:, None] & (column < outputs)[None, :]
    if partial_sums is not None:
        # The program that ends last adds up the splits, always in the same order.
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        cell = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        size: tl.constexpr = ROWS * COLUMNS
        partial_sums += tile * splits * size
        tl.store(partial_sums + tl.program_id(2) * size + cell, sums, inside)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1) < splits - 1:
            return
        tl.store(arrivals + tile, 0)
        sums = tl.zeros_like(sums)
        for split in tl.static_range(MOST_SPLITS):
            at = cell + split * size
            present = inside & (at < splits * size)
            sums += tl.load(partial_sums + at, present, 0.0, cache_modifier=".cg")
    if bias is not None:
        sums += tl.load(bias + matrix_row).to(tl.float32)[None, :]
    tl.store(out + token.to(tl.int64)[:, None] * out_stride + column[None, :], sums, inside)
