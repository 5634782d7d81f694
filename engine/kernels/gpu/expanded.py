"""Attention for one run of a prompt, on the keys and values that its latent was expanded to."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.attention_tiles import block_for
from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.gpu.paged import LOG2_E, accumulate

ROWS = 128
NARROW = 320  # Of a token in all, as DeepSeek's. Shared memory then holds more keys.


def attend_run(
    queries: Tensor,
    rotated_queries: Tensor,
    expanded: Tensor,
    rotated_keys: Tensor,
    scale: float,
    out: Tensor,
) -> None:
    tokens, heads, key_dim = queries.shape
    sizes = key_dim, rotated_keys.shape[1], out.shape[2]
    blocks = [block_for(size) for size in sizes]
    _attend_run[heads, triton.cdiv(tokens, ROWS)](
        queries, *queries.stride()[:2], rotated_queries, *rotated_queries.stride()[:2],
        out, *out.stride()[:2], expanded, rotated_keys, tokens, len(expanded), scale,
        *sizes, *blocks, ROWS, KEYS=64 if sum(blocks) <= NARROW else 32,
        num_warps=8, num_stages=3, **overlapped(out.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "length"])
def _attend_run(
    queries_ptr, query_token, query_head, rotated_queries_ptr, rotated_token, rotated_head,
    out_ptr, out_token, out_head, expanded_ptr, rotated_keys_ptr, tokens, length, scale,
    KEY: tl.constexpr, ROTATED: tl.constexpr, VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, ROTATED_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Two strides follow each of the first three pointers. The longest tiles start first."""
    head = tl.program_id(0)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS
    token = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    position = length - tokens + token.to(tl.int32)
    dim = tl.arange(0, KEY_BLOCK)[None, :]
    turn = tl.arange(0, ROTATED_BLOCK)[None, :]
    column = tl.arange(0, VALUE_BLOCK)[None, :]
    await_inputs(OVERLAP)
    queries_ptr += token * query_token + head * query_head
    rotated_queries_ptr += token * rotated_token + head * rotated_head
    queries = tl.load(queries_ptr + dim, (token < tokens) & (dim < KEY), 0.0)
    rotated_queries = tl.load(rotated_queries_ptr + turn, (token < tokens) & (turn < ROTATED), 0.0)

    best = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, VALUE_BLOCK), tl.float32)
    masked_from = (length - tokens + first) // KEYS * KEYS
    high = tl.minimum(length - tokens + first + ROWS, length)
    for masked in tl.static_range(2):
        for start in range(masked_from if masked else 0, high if masked else masked_from, KEYS):
            seen = start + tl.arange(0, KEYS)
            row = (tl.minimum(seen, length - 1) if masked else seen)[:, None]
            cells = expanded_ptr + (row * tl.num_programs(0) + head) * (KEY + VALUE)
            keys = tl.load(cells + dim, dim < KEY, 0.0)
            values = tl.load(cells + KEY + column, column < VALUE, 0.0)
            rotated = tl.load(rotated_keys_ptr + row * ROTATED + turn, turn < ROTATED, 0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            scores = tl.dot(rotated_queries, tl.trans(rotated), scores, input_precision="ieee")
            if masked:
                scores = tl.where(seen[None, :] <= position, scores, -float("inf"))
            best, total, sums = accumulate(scores, scale * LOG2_E, values, best, total, sums)
    cells_out = out_ptr + token * out_token + head * out_head + column
    tl.store(cells_out, sums * (1.0 / total)[:, None], (token < tokens) & (column < VALUE))
