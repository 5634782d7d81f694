"""A mixture of experts (MoE) as two grouped products, with no host sync and no atomics.

A pair is one token's choice of one expert, numbered `token * top_k + choice`. A tile is up to
`rows` pairs of the same expert, which read its weights together. Grids are sized for the worst
routing, and programs without a tile return at once. Another rank's experts get no tile.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.layers import activate, activation, gated_activation
from engine.kernels.gpu.operands import Operands
from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.gpu.packed_tile import packed_tile
from engine.kernels.packed import Activations, Matrix, Packed, rounding_for


class Tiling(NamedTuple):
    rows: int  # Pairs.
    columns: int  # Rows of the weight.
    depth: int  # Inputs in one step of the loop, if the weights have 16 bits or fewer.
    warps: int
    stages: int
    together: int = 1  # Tiles that run side by side, and so find each other's weights in L2.


# By `Operands.kind`, or for gpt-oss's large experts by their encoding, and then by the most pairs
# that an expert may get on average. Small tiles give even one token enough programs.
TILINGS = {
    "plain": {
        8: Tiling(rows=16, columns=64, depth=128, warps=4, stages=4),
        64: Tiling(rows=64, columns=128, depth=64, warps=4, stages=4),
        math.inf: Tiling(rows=128, columns=256, depth=64, warps=8, stages=4, together=8),
    },
    "rounded": {
        8: Tiling(rows=16, columns=64, depth=128, warps=4, stages=4),
        16: Tiling(rows=32, columns=128, depth=128, warps=4, stages=3),
        64: Tiling(rows=64, columns=128, depth=128, warps=4, stages=4),
        math.inf: Tiling(rows=64, columns=128, depth=128, warps=4, stages=4, together=8),
    },
    "widened": {
        8: Tiling(rows=16, columns=64, depth=256, warps=4, stages=3),
        24: Tiling(rows=32, columns=128, depth=128, warps=4, stages=3),
        64: Tiling(rows=64, columns=128, depth=128, warps=4, stages=3),
        math.inf: Tiling(rows=128, columns=128, depth=128, warps=4, stages=3, together=8),
    },
    "mxfp4": {
        0.2: Tiling(rows=16, columns=64, depth=128, warps=4, stages=4),
        8: Tiling(rows=16, columns=64, depth=256, warps=4, stages=3),
        24: Tiling(rows=32, columns=128, depth=256, warps=4, stages=3),
        160: Tiling(rows=64, columns=128, depth=128, warps=4, stages=4),
        math.inf: Tiling(rows=128, columns=128, depth=128, warps=4, stages=3, together=8),
    },
}
DETERMINISTIC_PAIRS = 64  # Stands for every batch's average, so that all get one tiling.
# With this many experts to a pair, pairs seldom share one. Each is then its own tile, which saves a
# launch.
SPARSE_EXPERTS_A_PAIR = 4
GROUPED_AT_ONCE = 512  # Tokens.
ADDED_AT_ONCE = 1024  # Columns.


def experts(
    x: Activations,
    gate_up: Matrix,
    down: Matrix,
    weights: Tensor,
    ids: Tensor,
    kind: str,
    limit: float | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    deterministic: bool = False,
) -> Tensor:
    """If `deterministic`, one tiling serves every batch, so a token's bits don't depend on it."""
    tokens, top_k = ids.shape
    count, hidden, width = down.shape
    gated = gate_up.shape[1] > width
    routed = Routed(weights, ids, count, deterministic=deterministic)
    if rounding_for(gate_up) or rounding_for(down):
        product = routed.multiply(x, gate_up, up_bias)
        inner = activate(product, kind, gated, rounding_for(down), limit)
    else:
        inner = routed.multiply(x, gate_up, up_bias, activation=kind, limit=limit, gated=gated)
    terms = routed.multiply(inner, down, down_bias, weighted=True)
    total = terms.new_empty(tokens, hidden)
    _add_up[tokens, triton.cdiv(hidden, ADDED_AT_ONCE)](
        terms, ids, total, count, hidden, top_k, ADDED_AT_ONCE, **overlapped(ids.device)
    )
    return total


class Routed:
    """A batch's pairs, listed by expert."""

    def __init__(self, weights: Tensor, ids: Tensor, count: int, *, deterministic: bool) -> None:
        tokens, top_k = ids.shape
        self._weights = weights
        self._ids = ids
        self._members = self._sizes = ids  # The kernel reads these two only if grouped.
        self._deterministic = deterministic
        self._grouped = tokens > 1 and count < SPARSE_EXPERTS_A_PAIR * ids.numel()
        if self._grouped:
            self._members = ids.new_empty(count, tokens)
            self._sizes = ids.new_empty(count)
            _group[(count,)](
                ids, self._members, self._sizes, tokens,
                top_k, triton.next_power_of_2(top_k), GROUPED_AT_ONCE, **overlapped(ids.device),
            )  # fmt: skip

    def multiply(
        self,
        x: Activations,
        matrices: Matrix,
        biases: Tensor | None = None,
        *,
        activation: str | None = None,
        limit: float | None = None,
        gated: bool = False,
        weighted: bool = False,
    ) -> Tensor:
        """A row for each pair. `x` has one for each pair too if `weighted`, else for each token."""
        ids = self._ids
        tokens, top_k = ids.shape
        count, outputs, _ = matrices.shape
        pairs = ids.numel()
        pairs_a_row = 1 if weighted else top_k
        if isinstance(matrices, Packed) and matrices.order is not None:
            assert isinstance(x, Tensor)
            order = matrices.order[ids.flatten().clamp(0, count - 1)]
            x = x[:, None].expand(-1, pairs_a_row, -1).flatten(0, 1).gather(1, order.long())
            pairs_a_row = 1
        operands = Operands.of(x, matrices)
        load = DETERMINISTIC_PAIRS if self._deterministic else pairs / count
        tilings = TILINGS["mxfp4" if operands.encoding == "mxfp4" else operands.kind]
        tiling = next(tiling for most, tiling in tilings.items() if load <= most)
        depth, stages = operands.fit(tiling.rows, tiling.columns, tiling.depth, tiling.stages)
        tiles = min(pairs, pairs // tiling.rows + count) if self._grouped else pairs
        blocks = triton.cdiv(outputs, tiling.columns)
        out = ids.new_empty(pairs, outputs // 2 if gated else outputs, dtype=x.dtype)
        _multiply[tiling.together, blocks, triton.cdiv(tiles, tiling.together)](
            *operands, biases, out, self._weights if weighted else None,
            ids, self._members, self._sizes, tokens, int(self._grouped),
            activation, limit, gated, count, triton.next_power_of_2(count),
            top_k, pairs_a_row, outputs, tiling.rows, tiling.columns, depth, stages,
            num_warps=tiling.warps, num_stages=stages, **overlapped(ids.device),
        )  # fmt: skip
        return out


@triton.jit(do_not_specialize=["tokens"])
def _group(
    ids, members, sizes, tokens,
    TOP_K: tl.constexpr, TOP_K_UP: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """List one expert's pairs in its row of `members`. A token chooses an expert once at most."""
    await_inputs(OVERLAP)
    expert = tl.program_id(0)
    choice = tl.arange(0, TOP_K_UP)[None, :]
    size = 0
    start = 0
    while start < tokens:
        token = (start + tl.arange(0, BLOCK))[:, None]
        pairs = token * TOP_K + choice
        chosen = tl.load(ids + pairs, (token < tokens) & (choice < TOP_K), -1)
        pair = tl.max(tl.where(chosen == expert, pairs, -1), 1)
        found = (pair >= 0).to(tl.int32)
        tl.store(members + expert * tokens + size + tl.cumsum(found, 0) - 1, pair, pair >= 0)
        size += tl.sum(found)
        start += BLOCK
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["x_scale_stride", "tokens", "grouped"])
def _multiply(
    x, x_stride, x_scales, x_scale_stride, codes, scales, zeros, row_scales,
    ENCODING: tl.constexpr, INPUTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    biases, out, weights, ids, members, sizes, tokens, grouped,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    GATED: tl.constexpr, EXPERTS: tl.constexpr, EXPERTS_UP: tl.constexpr, TOP_K: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    block = tl.program_id(1)
    row = tl.arange(0, ROWS)
    if grouped:
        each = tl.arange(0, EXPERTS_UP)
        each_size = tl.load(sizes + each, each < EXPERTS, 0)
        each_tiles = tl.cdiv(each_size, ROWS)
        before = tl.cumsum(each_tiles, 0) <= tile
        expert = tl.sum(before.to(tl.int32))
        place = (tile - tl.sum(tl.where(before, each_tiles, 0))) * ROWS + row
        live = place < tl.sum(tl.where(each == expert, each_size, 0))
        pair = tl.load(members + expert * tokens + place, live, 0)
    else:
        expert = tl.load(ids + tile, tile < tokens * TOP_K, EXPERTS)
        live = row == 0
        pair = tl.zeros([ROWS], tl.int32) + tile
    if expert < 0 or expert >= EXPERTS:
        return

    # Columns past the end wrap around, so the loop needs no mask for them.
    matrix_row = (block * COLUMNS + tl.arange(0, COLUMNS)) % OUTPUTS
    if GATED:
        # Gate and up take turns, which leaves each two in one thread's registers.
        matrix_row = matrix_row // 2 + matrix_row % 2 * (OUTPUTS // 2)
    matrix_row = expert.to(tl.int64) * OUTPUTS + matrix_row
    x_row = (pair // PAIRS_A_ROW).to(tl.int64)
    if ENCODING is None:
        product = _plain_tile(x + x_row * x_stride, live, codes, matrix_row, INPUTS, DEPTH)
    else:
        product = packed_tile(
            x, x_stride, x_scales, x_scale_stride, codes, scales, zeros, row_scales,
            ENCODING, INPUTS, BLOCK_ROWS, GROUP, x_row, live, matrix_row, 0, INPUTS, DEPTH, STAGES,
        )  # fmt: skip

    if biases is not None:
        product += tl.load(biases + matrix_row).to(tl.float32)[None, :]
    if weights is not None:
        product *= tl.load(weights + pair, live, 0.0)[:, None]
    if GATED:
        gate, up = tl.split(tl.reshape(product, [ROWS, COLUMNS // 2, 2]))
        _store(out, gated_activation(gate, up, ACTIVATION, LIMIT), pair, live, block, OUTPUTS // 2)
    elif ACTIVATION is not None:
        _store(out, activation(product, ACTIVATION), pair, live, block, OUTPUTS)
    else:
        _store(out, product, pair, live, block, OUTPUTS)


@triton.jit
def _plain_tile(x_rows, live, matrices, matrix_row, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    step = tl.arange(0, DEPTH)
    left = x_rows[:, None] + step[None, :]
    right = matrices + matrix_row[None, :] * INPUTS + step[:, None]
    product = tl.zeros([x_rows.shape[0], matrix_row.shape[0]], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        if INPUTS % DEPTH == 0:
            a = tl.load(left + start, live[:, None], 0.0)
            b = tl.load(right + start)
        else:
            inside = start + step < INPUTS
            a = tl.load(left + start, live[:, None] & inside[None, :], 0.0)
            b = tl.load(right + start, inside[:, None], 0.0)
        product = tl.dot(a, b, product, input_precision="ieee")
    return product


@triton.jit
def _store(out, values, pair, live, block, WIDTH: tl.constexpr):
    column = (block * values.shape[1] + tl.arange(0, values.shape[1]))[None, :]
    cells = out + pair.to(tl.int64)[:, None] * WIDTH + column
    tl.store(cells, values.to(out.dtype.element_ty), live[:, None] & (column < WIDTH))


@triton.jit
def _add_up(
    terms, ids, total, EXPERTS: tl.constexpr, HIDDEN: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A fixed order of addition, which atomics in the product would not give."""
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.zeros([BLOCK], tl.float32)
    for k in tl.static_range(TOP_K):
        pair = token * TOP_K + k
        expert = tl.load(ids + pair)
        term = tl.load(terms + pair * HIDDEN + column, column < HIDDEN, 0.0)
        values += tl.where((expert >= 0) & (expert < EXPERTS), term, 0.0)
    tl.store(total + token * HIDDEN + column, values.to(total.dtype.element_ty), column < HIDDEN)
