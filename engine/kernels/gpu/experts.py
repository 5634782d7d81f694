"""A mixture of experts as two grouped products, with no host sync and no atomics.

A pair is one token's choice of one expert, numbered `token * top_k + choice`. A tile is up to
`rows` pairs of the same expert, which read its weights together. Grids are sized for the worst
routing, and programs without a tile return at once.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.layers import activation
from engine.kernels.gpu.overlap import await_inputs, overlapped

H100_SHARED_BYTES = 227 << 10


class Tiling(NamedTuple):
    rows: int  # Pairs.
    columns: int  # Rows of the weight.
    depth_bytes: int  # Of a row, in one step of the loop.
    warps: int
    together: int  # Tiles that run side by side, and so find each other's weights in L2.


# Small tiles give even one token enough programs to fill the memory bus.
FEW = Tiling(rows=16, columns=64, depth_bytes=256, warps=4, together=1)
SOME = Tiling(rows=64, columns=128, depth_bytes=128, warps=4, together=1)
MANY = Tiling(rows=128, columns=256, depth_bytes=128, warps=8, together=8)


def route(scores: Tensor, top_k: int, kind: str, jitter: float = 0.0) -> tuple[Tensor, Tensor]:
    tokens, count = scores.shape
    weights = scores.new_empty(tokens, top_k, dtype=torch.float32)
    ids = scores.new_empty(tokens, top_k, dtype=torch.int32)
    _route[(tokens,)](
        scores, scores.stride(0), weights, ids, jitter, kind,
        count, triton.next_power_of_2(count), top_k, triton.next_power_of_2(top_k),
        num_warps=1, **overlapped(scores.device),
    )  # fmt: skip
    return weights, ids


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    ids: Tensor,
    kind: str,
    tiling: Tiling | None = None,
) -> Tensor:
    """With a fixed `tiling`, a token's result has the same bits in any batch."""
    tokens, top_k = ids.shape
    count, hidden, width = down.shape
    pairs = tokens * top_k
    overlap = overlapped(x.device)
    tiling = tiling or (FEW if pairs <= 8 * count else SOME if pairs <= 64 * count else MANY)
    # So few pairs seldom share an expert: each is then its own tile, which saves a launch.
    grouped = tokens > 1 and 4 * pairs > count
    members = sizes = ids
    if grouped:
        members = ids.new_empty(count, tokens)
        sizes = ids.new_empty(count)
        choices = triton.next_power_of_2(top_k)
        _group[(count,)](ids, members, sizes, tokens, top_k, choices, 512, **overlap)
    tiles = min(pairs, pairs // tiling.rows + count) if grouped else pairs
    stage_bytes = (tiling.rows + tiling.columns) * tiling.depth_bytes
    stages = min(4, _shared_bytes(x.device) // stage_bytes)

    def multiply(inputs: Tensor, matrices: Tensor, out: Tensor, kind: str | None) -> Tensor:
        _, outputs, depth = matrices.shape
        blocks = triton.cdiv(outputs, tiling.columns)
        _multiply[tiling.together, blocks, triton.cdiv(tiles, tiling.together)](
            inputs, inputs.stride(0), matrices, out, weights, ids, members, sizes,
            tokens, int(grouped), kind, count, triton.next_power_of_2(count), top_k,
            outputs, depth, tiling.rows, tiling.columns, tiling.depth_bytes // x.element_size(),
            num_warps=tiling.warps, num_stages=stages, **overlap,
        )  # fmt: skip
        return out

    inner = multiply(x, gate_up, x.new_empty(pairs, width), kind)
    terms = multiply(inner, down, x.new_empty(pairs, hidden), None)
    total = x.new_empty(tokens, hidden)
    _add_up[tokens, triton.cdiv(hidden, 1024)](terms, total, hidden, top_k, 1024, **overlap)
    return total


@cache
def _shared_bytes(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter.
        return H100_SHARED_BYTES
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


@triton.jit
def _route(
    scores, stride, weights, ids, jitter, KIND: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERTS_UP: tl.constexpr, TOP_K: tl.constexpr, TOP_K_UP: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, EXPERTS_UP)
    choice = tl.arange(0, TOP_K_UP)
    left = tl.load(scores + token * stride + expert, expert < EXPERTS, 0.0).to(tl.float32)
    # -inf marks what can't be chosen, so no score may be -inf or NaN: padded rows hold anything.
    left = tl.where(expert < EXPERTS, tl.where(left > -3e38, left, -3e38), -float("inf"))
    highest = tl.max(left)
    total = tl.sum(tl.exp(left - highest))
    chosen = tl.zeros([TOP_K_UP], tl.int32)
    shares = tl.zeros([TOP_K_UP], tl.float32)
    for k in tl.static_range(TOP_K):
        best, best_expert = tl.max(left, 0, return_indices=True)
        if KIND == "sparsemixer":
            far = (best - left) / tl.maximum(tl.abs(left), best) > 2 * jitter
            share = 1 / tl.sum(tl.where(far, 0.0, tl.exp(left - best)))
        else:
            share = tl.exp(best - highest)
        chosen = tl.where(choice == k, best_expert, chosen)
        shares = tl.where(choice == k, share, shares)
        left = tl.where(expert == best_expert, -float("inf"), left)
    if KIND == "softmax":
        shares /= total
    elif KIND == "top_softmax":
        shares /= tl.sum(shares)
    tl.store(weights + token * TOP_K + choice, shares, choice < TOP_K)
    tl.store(ids + token * TOP_K + choice, chosen, choice < TOP_K)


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


@triton.jit(do_not_specialize=["tokens", "grouped"])
def _multiply(
    inputs, stride, matrices, out, weights, ids, members, sizes, tokens, grouped,
    ACTIVATION: tl.constexpr, EXPERTS: tl.constexpr, EXPERTS_UP: tl.constexpr, TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """With an activation, tokens by gate and up; without, pairs by down, times their weights."""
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
    if expert >= EXPERTS:
        return

    column = block * COLUMNS + tl.arange(0, COLUMNS)
    step = tl.arange(0, STEP)
    # Columns past the end wrap around, so the loop needs no mask for them.
    matrix_row = column % OUTPUTS
    input_row = pair
    if ACTIVATION is not None:
        # Gate and up take turns, which leaves each two in one thread's registers.
        matrix_row = matrix_row // 2 + matrix_row % 2 * (OUTPUTS // 2)
        input_row = pair // TOP_K
    left = inputs + input_row.to(tl.int64)[:, None] * stride + step[None, :]
    right = matrices + (expert.to(tl.int64) * OUTPUTS + matrix_row)[None, :] * DEPTH + step[:, None]
    product = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, DEPTH, STEP):
        if DEPTH % STEP == 0:
            a = tl.load(left + start, live[:, None], 0.0)
            b = tl.load(right + start)
        else:
            inside = start + step < DEPTH
            a = tl.load(left + start, live[:, None] & inside[None, :], 0.0)
            b = tl.load(right + start, inside[:, None], 0.0)
        product = tl.dot(a, b, product, input_precision="ieee")

    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(product, [ROWS, COLUMNS // 2, 2]))
        _store(out, activation(gate, ACTIVATION) * up, pair, live, block, OUTPUTS // 2)
    else:
        weight = tl.load(weights + pair, live, 0.0)
        _store(out, product * weight[:, None], pair, live, block, OUTPUTS)


@triton.jit
def _store(out, values, pair, live, block, WIDTH: tl.constexpr):
    column = (block * values.shape[1] + tl.arange(0, values.shape[1]))[None, :]
    cells = out + pair.to(tl.int64)[:, None] * WIDTH + column
    tl.store(cells, values.to(out.dtype.element_ty), live[:, None] & (column < WIDTH))


@triton.jit
def _add_up(
    terms, total, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A fixed order of addition, which atomics in the product would not give."""
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.zeros([BLOCK], tl.float32)
    for k in tl.static_range(TOP_K):
        values += tl.load(terms + (token * TOP_K + k) * HIDDEN + column, column < HIDDEN, 0.0)
    tl.store(total + token * HIDDEN + column, values.to(total.dtype.element_ty), column < HIDDEN)
