"""What latent attention (MLA) does before and after it attends."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.heads import store
from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.heads import LatentNorm

TILE = 64  # Of tokens, inputs and outputs. With one for all batches, a token's bits never change.


def by_head(x: Tensor, weights: Tensor, out: Tensor) -> None:
    heads, inputs, outputs = weights.shape
    _by_head[triton.cdiv(len(x), TILE) * triton.cdiv(outputs, TILE), heads](
        x, weights, out, len(x), *x.stride()[:2], *weights.stride(), *out.stride()[:2],
        inputs, outputs, TILE, num_stages=3 if x.itemsize == 2 else 1, **overlapped(x.device),
    )  # fmt: skip


def store_latent(
    compressed: Tensor,
    queries: Tensor,
    out: Tensor,
    norm: LatentNorm,
    table: Tensor,
    rope_rows: Tensor,
    adjacent_pairs: bool,
    cache: Tensor,
    locations: Tensor,
) -> None:
    tokens, heads, rotated = queries.shape
    half = len(norm.weight) // 2
    _store_latent[(tokens,)](
        compressed, queries, out, *norm, table, rope_rows, cache[0], cache[1], locations,
        compressed.stride(0), *queries.stride()[:2], *out.stride()[:2],
        HEADS=heads, HEADS_UP=triton.next_power_of_2(heads),
        HALF=half, HALF_UP=triton.next_power_of_2(half),
        PAIRS=rotated // 2, PAIRS_UP=triton.next_power_of_2(rotated // 2), ADJACENT=adjacent_pairs,
        PAGE=cache.shape[2], PAGE_STRIDE=cache.stride(1), **overlapped(queries.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _by_head(
    x_ptr, weights_ptr, out_ptr, tokens, X_TOKEN: tl.constexpr, X_HEAD: tl.constexpr,
    WEIGHT_HEAD: tl.constexpr, WEIGHT_INPUT: tl.constexpr, WEIGHT_OUTPUT: tl.constexpr,
    OUT_TOKEN: tl.constexpr, OUT_HEAD: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The constants that are named after two things are strides."""
    across: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    head = tl.program_id(1)
    step = tl.arange(0, BLOCK)
    token = (tl.program_id(0) // across * BLOCK + step).to(tl.int64)[:, None]
    column = (tl.program_id(0) % across * BLOCK + step)[None, :]
    x_ptr += token * X_TOKEN + head * X_HEAD
    weights_ptr += head * WEIGHT_HEAD + column * WEIGHT_OUTPUT
    await_inputs(OVERLAP)
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, INPUTS, BLOCK):
        depth = start + step
        x = tl.load(x_ptr + depth[None, :], (token < tokens) & (depth < INPUTS)[None, :], 0.0)
        inside = (depth < INPUTS)[:, None] & (column < OUTPUTS)
        weights = tl.load(weights_ptr + depth[:, None] * WEIGHT_INPUT, inside, 0.0)
        sums = tl.dot(x, weights, sums, input_precision="ieee")
    cells = out_ptr + token * OUT_TOKEN + head * OUT_HEAD + column
    tl.store(cells, sums, (token < tokens) & (column < OUTPUTS))


@triton.jit
def _store_latent(
    compressed_ptr, queries_ptr, out_ptr, weight_ptr, eps, table_ptr, rope_rows_ptr,
    first_ptr, second_ptr, locations_ptr, STRIDE: tl.constexpr,
    QUERY_TOKEN: tl.constexpr, QUERY_HEAD: tl.constexpr,
    OUT_TOKEN: tl.constexpr, OUT_HEAD: tl.constexpr, HEADS: tl.constexpr, HEADS_UP: tl.constexpr,
    HALF: tl.constexpr, HALF_UP: tl.constexpr, PAIRS: tl.constexpr, PAIRS_UP: tl.constexpr,
    ADJACENT: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    compressed_ptr += token * STRIDE
    await_inputs(OVERLAP)
    location = tl.load(locations_ptr + token)
    place = (location // PAGE).to(tl.int64) * PAGE_STRIDE + location % PAGE * (HALF + PAIRS)

    dim = tl.arange(0, HALF_UP)
    first = tl.load(compressed_ptr + dim, dim < HALF, 0.0).to(tl.float32)
    second = tl.load(compressed_ptr + HALF + dim, dim < HALF, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(first * first + second * second) / (2 * HALF) + eps)
    first *= scale * tl.load(weight_ptr + dim, dim < HALF, 0.0)
    second *= scale * tl.load(weight_ptr + HALF + dim, dim < HALF, 0.0)
    store(first_ptr + place + dim, first, dim < HALF)
    store(second_ptr + place + dim, second, dim < HALF)

    pair = tl.arange(0, PAIRS_UP)[None, :]
    inside = pair < PAIRS
    angles_ptr = table_ptr + tl.load(rope_rows_ptr + token).to(tl.int64) * (2 * PAIRS) + pair
    cos = tl.load(angles_ptr, inside, 0.0)
    sin = tl.load(angles_ptr + PAIRS, inside, 0.0)
    left, right = _turn(compressed_ptr + 2 * HALF, pair, inside, cos, sin, PAIRS, ADJACENT)
    store(first_ptr + place + HALF + pair, left, inside)
    store(second_ptr + place + HALF + pair, right, inside)

    head = tl.arange(0, HEADS_UP)[:, None]
    present = inside & (head < HEADS)
    heads_ptr = queries_ptr + token * QUERY_TOKEN + head * QUERY_HEAD
    lefts, rights = _turn(heads_ptr, pair, present, cos, sin, PAIRS, ADJACENT)
    cells = out_ptr + token * OUT_TOKEN + head * OUT_HEAD + pair
    tl.store(cells, lefts, present)
    tl.store(cells + PAIRS, rights, present)


@triton.jit
def _turn(x_ptr, pair, inside, cos, sin, PAIRS: tl.constexpr, ADJACENT: tl.constexpr):
    cells = x_ptr + (2 * pair if ADJACENT else pair)
    left = tl.load(cells, inside, 0.0).to(tl.float32)
    right = tl.load(cells + (1 if ADJACENT else PAIRS), inside, 0.0).to(tl.float32)
    return left * cos - right * sin, right * cos + left * sin
