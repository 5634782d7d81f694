"""The indexer's Triton kernels: store the keys, finish bundles, score them, and pick the best.

A score is one product in one shape of tile, and picking only compares and counts. So a token's
choice doesn't depend on its batch.
"""

import triton
import triton.language as tl

from engine.kernels.gpu.heads import rotate
from engine.kernels.gpu.overlap import await_inputs

ITEM = tl.constexpr(2)  # first token, tokens
TOP_SHIFT = tl.constexpr(30)  # Of the highest pair of bits in a score.


@triton.jit
def _cells(
    index_ptr, plane_stride, page, offset, dim, DIM: tl.constexpr, PAGE_STRIDE: tl.constexpr
):
    """Where a key's values are: half in each plane."""
    half: tl.constexpr = DIM // 2
    start = page.to(tl.int64) * PAGE_STRIDE + offset * half
    return index_ptr + start + (dim // half).to(tl.int64) * plane_stride + dim % half


@triton.jit
def store_keys(
    projected_ptr, stride, index_ptr, plane_stride: tl.int64, locations_ptr,
    rope_ptr, rope_rows_ptr, norm_ptr, eps,
    HEADS: tl.constexpr, HEADS_UP: tl.constexpr, ROTARY: tl.constexpr,
    DIM: tl.constexpr, BLOCK: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program writes one token's key as it is, and norms and rotates its queries in place."""
    token = tl.program_id(0)
    projected_ptr += token.to(tl.int64) * stride
    head = tl.arange(0, HEADS_UP)[:, None]
    dim = tl.arange(0, BLOCK)[None, :]
    await_inputs(OVERLAP)
    location = tl.load(locations_ptr + token)
    cells = _cells(
        index_ptr, plane_stride, location // PAGE, location % PAGE, dim, DIM, PAGE_STRIDE
    )
    tl.store(cells, tl.load(projected_ptr + HEADS * DIM + dim, dim < DIM), dim < DIM)
    inside = (head < HEADS) & (dim < DIM)
    rope_row = tl.load(rope_rows_ptr + token).to(tl.int64)
    queries = rotate(
        projected_ptr + head * DIM, dim, inside, rope_ptr, rope_row, norm_ptr, eps,
        DIM, ROTARY, ROTARY // 2, PLUS_ONE=True,
    )  # fmt: skip
    tl.debug_barrier()  # Other threads may still be reading what this one overwrites.
    tl.store(projected_ptr + head * DIM + dim, queries, inside)


@triton.jit
def finish_bundles(
    projected_ptr, stride, index_ptr, plane_stride: tl.int64, pages_ptr, pages_stride,
    slots_ptr, positions_ptr, rope_ptr, rope_rows_ptr, norm_ptr, eps,
    HEADS: tl.constexpr, BUNDLE: tl.constexpr, ROTARY: tl.constexpr,
    DIM: tl.constexpr, BLOCK: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """If a program's token is a bundle's last, the bundle's key takes the place of its own."""
    token = tl.program_id(0)
    position = tl.load(positions_ptr + token)
    await_inputs(OVERLAP)
    if position % BUNDLE != BUNDLE - 1:
        return
    pages_ptr += tl.load(slots_ptr + token).to(tl.int64) * pages_stride
    dim = tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((1, BLOCK), tl.float32)
    for member in tl.static_range(BUNDLE):
        seen = position - (BUNDLE - 1) + member
        page = tl.load(pages_ptr + seen // PAGE)
        cells = _cells(index_ptr, plane_stride, page, seen % PAGE, dim, DIM, PAGE_STRIDE)
        total += tl.load(cells, dim < DIM, 0.0).to(tl.float32)
    # `rotate` reads memory, and the token's projected key is no longer needed.
    mean_ptr = projected_ptr + token.to(tl.int64) * stride + HEADS * DIM
    tl.store(mean_ptr + dim, total / BUNDLE, dim < DIM)
    tl.debug_barrier()
    rope_row = tl.load(rope_rows_ptr + token).to(tl.int64) - (BUNDLE - 1)
    key = rotate(
        mean_ptr, dim, dim < DIM, rope_ptr, rope_row, norm_ptr, eps,
        DIM, ROTARY, ROTARY // 2, PLUS_ONE=True,
    )  # fmt: skip
    tl.store(cells, key, dim < DIM)


@triton.jit(do_not_specialize=["turn"])
def score_bundles(
    projected_ptr, stride, index_ptr, plane_stride: tl.int64, pages_ptr, pages_stride,
    slots_ptr, positions_ptr, items_ptr, first_items_ptr, turn, scores_ptr, scores_stride,
    TURN_TOKENS: tl.constexpr, HEADS: tl.constexpr, HEADS_UP: tl.constexpr, BUNDLE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
    DIM: tl.constexpr, BLOCK: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """An item is consecutive tokens of a sequence. If items are few, programs share their keys."""
    at_once: tl.constexpr = ROWS // HEADS_UP
    first_item = tl.load(first_items_ptr + turn)
    items = tl.load(first_items_ptr + turn + 1) - first_item
    parts = tl.cdiv(tl.num_programs(0), tl.maximum(items, 1))
    row = tl.arange(0, ROWS)[:, None]
    dim = tl.arange(0, BLOCK)[None, :]
    member = tl.arange(0, at_once)[:, None]
    await_inputs(OVERLAP)
    for work in range(tl.program_id(0), items * parts, tl.num_programs(0)):
        first = tl.load(items_ptr + (first_item + work % items) * ITEM)
        count = tl.load(items_ptr + (first_item + work % items) * ITEM + 1)
        own_pages_ptr = pages_ptr + tl.load(slots_ptr + first).to(tl.int64) * pages_stride
        bundles = (tl.load(positions_ptr + first) + count) // BUNDLE
        live = (row // HEADS_UP < count) & (row % HEADS_UP < HEADS) & (dim < DIM)
        at = (first + row // HEADS_UP).to(tl.int64) * stride + row % HEADS_UP * DIM
        queries = tl.load(projected_ptr + at + dim, live, 0.0)
        out_ptr = scores_ptr + (first % TURN_TOKENS + member).to(tl.int64) * scores_stride
        for start in range(work // items * KEYS, bundles, parts * KEYS):
            bundle = start + tl.arange(0, KEYS)
            present = bundle < bundles
            last = bundle * BUNDLE + (BUNDLE - 1)
            page = tl.load(own_pages_ptr + last // PAGE, present, 0)[:, None]
            cells = _cells(
                index_ptr, plane_stride, page, (last % PAGE)[:, None], dim, DIM, PAGE_STRIDE
            )
            keys = tl.load(cells, present[:, None] & (dim < DIM), 0.0)
            products = tl.maximum(tl.dot(queries, tl.trans(keys), input_precision="ieee"), 0.0)
            scores = tl.sum(tl.reshape(products, (at_once, HEADS_UP, KEYS)), 1)
            tl.store(out_ptr + bundle[None, :], scores, (member < count) & present[None, :])


@triton.jit
def _ranks(scores_ptr, bundle, bundles):
    """The bits of a float that is not negative order as it does. Past the end, a rank is -1."""
    bits = tl.load(scores_ptr + bundle).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.where(bundle < bundles, bits, -1)


@triton.jit(do_not_specialize=["turn"])
def pick_bundles(
    scores_ptr, scores_stride, positions_ptr, turn, chosen_ptr,
    TURN_TOKENS: tl.constexpr, BUNDLE: tl.constexpr, KEPT: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program finds one token's lowest score to keep, two bits at a time (radix select).

    Rows of scores are padded to whole BLOCKs.
    """
    token = turn * TURN_TOKENS + tl.program_id(0)
    bundles = (tl.load(positions_ptr + token) + 1) // BUNDLE
    await_inputs(OVERLAP)
    if bundles <= KEPT:
        return
    scores_ptr += tl.program_id(0).to(tl.int64) * scores_stride
    chosen_ptr += token.to(tl.int64) * (KEPT + 1)
    lane = tl.arange(0, BLOCK)

    # `reaching` scores are `floor` or more, and `above` of those are `1 << shift` more than that.
    floor = bundles * 0
    above = bundles * 0
    reaching = bundles
    shift = floor + (TOP_SHIFT + 2)
    while (shift > 0) & (reaching > KEPT):
        shift -= 2
        ones = tl.zeros((BLOCK,), tl.int32)
        twos = tl.zeros((BLOCK,), tl.int32)
        threes = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, bundles, BLOCK):
            digits = (_ranks(scores_ptr, start + lane, bundles) - floor) >> shift
            ones += (digits >= 1).to(tl.int32)
            twos += (digits >= 2).to(tl.int32)
            threes += (digits >= 3).to(tl.int32)
        one, two, three = tl.sum(ones), tl.sum(twos), tl.sum(threes)
        digit = (
            (one >= KEPT).to(tl.int32) + (two >= KEPT).to(tl.int32) + (three >= KEPT).to(tl.int32)
        )
        floor += digit << shift
        reaching = _one_of(digit, reaching, one, two, three)
        above = _one_of(digit, one, two, three, above)

    room = KEPT - above  # For those between, earliest first.
    higher_before = bundles * 0
    between_before = bundles * 0
    for start in range(0, bundles, BLOCK):
        digits = (_ranks(scores_ptr, start + lane, bundles) - floor) >> shift
        is_higher = (digits > 0).to(tl.int32)
        is_between = (digits == 0).to(tl.int32)
        higher = higher_before + tl.cumsum(is_higher)
        between = between_before + tl.cumsum(is_between)
        is_kept = (digits > 0) | ((digits == 0) & (between <= room))
        tl.store(chosen_ptr + higher + tl.minimum(between, room) - 1, start + lane, is_kept)
        higher_before += tl.sum(is_higher)
        between_before += tl.sum(is_between)
    tl.store(chosen_ptr + KEPT, bundles)


@triton.jit
def _one_of(index, first, second, third, fourth):
    return tl.where(
        index < 2, tl.where(index == 0, first, second), tl.where(index == 2, third, fourth)
    )
