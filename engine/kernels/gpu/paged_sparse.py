"""The Triton kernel for attention over the bundles that an indexer has chosen for each token."""

import triton
import triton.language as tl

from engine.kernels.gpu.overlap import await_inputs
from engine.kernels.gpu.paged import LOG2_E, accumulate


@triton.jit(do_not_specialize=["piece_keys"])
def attend_chosen(
    queries_ptr, query_stride, keys_ptr, values_ptr, kv_scales_ptr, out_ptr,
    pages_ptr, pages_stride, slots_ptr, positions_ptr, chosen_ptr,
    first_pieces_ptr, pieces_ptr, piece_weights_ptr, piece_keys, scale,
    BUNDLE: tl.constexpr, KEPT: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, BLOCK: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one token, one KV head and one piece of its keys, for `paged.merge`.

    Tokens that read all before them are left to dense attention.
    """
    token = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    position = tl.load(positions_ptr + token)
    await_inputs(OVERLAP)
    if (position + 1) // BUNDLE <= KEPT:
        return
    pages_ptr += tl.load(slots_ptr + token).to(tl.int64) * pages_stride
    chosen_ptr += token.to(tl.int64) * (KEPT + 1)
    row = tl.arange(0, ROWS)
    dim = tl.arange(0, BLOCK)[None, :]
    head = kv_head * GROUP + row
    inside = (row < GROUP)[:, None] & (dim < DIM)
    at = token.to(tl.int64) * query_stride + head * DIM
    queries = tl.load(queries_ptr + at[:, None] + dim, inside, 0.0)
    if keys_ptr.dtype.element_ty.is_fp8():
        queries = queries.to(tl.float16)  # The hardware widens 8-bit floats to this type only.
    if kv_scales_ptr is not None:
        scale *= tl.load(kv_scales_ptr + kv_head)

    low = tl.program_id(1) * piece_keys
    high = tl.minimum(low + piece_keys, KEPT * BUNDLE + (position + 1) % BUNDLE)
    best = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(low, high, KEYS):
        key = start + tl.arange(0, KEYS)
        seen = tl.load(chosen_ptr + key // BUNDLE, key < high, 0) * BUNDLE + key % BUNDLE
        page = tl.load(pages_ptr + seen // PAGE, key < high, 0).to(tl.int64)
        place = (page * PAGE_STRIDE + (seen % PAGE * KV_HEADS + kv_head) * DIM)[:, None] + dim
        present = (key < high)[:, None] & (dim < DIM)
        keys = tl.load(keys_ptr + place, present, 0.0).to(queries.dtype)
        values = tl.load(values_ptr + place, present, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores = tl.where((key < high)[None, :], scores, -float("inf"))
        best, total, sums = accumulate(scores, scale * LOG2_E, values, best, total, sums)

    total = tl.where(total == 0, 1.0, total)  # A last piece may be empty.
    sums *= (1.0 / total)[:, None]
    if kv_scales_ptr is not None:
        sums *= tl.load(kv_scales_ptr + KV_HEADS + kv_head)
    if first_pieces_ptr is None:
        at = (token.to(tl.int64) * (KV_HEADS * GROUP) + head) * DIM
        tl.store(out_ptr + at[:, None] + dim, sums, inside)
    else:
        entry = (tl.load(first_pieces_ptr + token) + tl.program_id(1)) * (KV_HEADS * GROUP) + head
        tl.store(pieces_ptr + entry[:, None] * DIM + dim, sums, inside)
        tl.store(piece_weights_ptr + entry, best + tl.log2(total), row < GROUP)
