"""The Triton kernel for paged attention, and the merge of results that were computed in pieces.

Its work is a list of items. An item is some consecutive tokens, a slot, and a range of that slot's
positions: a tile of a prefill, a piece of a decode, or a piece of a prefix that several share.
"""

import triton
import triton.language as tl

from engine.kernels.gpu.overlap import await_inputs

ITEM = tl.constexpr(6)  # first token, tokens, slot, first position, end position, piece
WHOLE = tl.constexpr(-1)  # The piece of an item that covers all that its tokens can see.
LEAST_RUN = tl.constexpr(8)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _tanh(x):
    """Accurate near 0 too, where most capped scores are."""
    square = x * x
    series = x * (1.0 + square * (-0.33333334 + square * (0.13333334 - square * 0.053968254)))
    return tl.where(square < 0.09, series, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@triton.jit
def accumulate(scores, factor, values, best, total, sums):
    """One tile of an online softmax. Times `factor`, the scores are base-2 logarithms.

    Keys that a row can't see change none of its bits, which determinism relies on.
    """
    new_best = tl.maximum(best, tl.max(scores, 1) * factor)
    weights = tl.exp2(scores * factor - new_best[:, None])
    kept = tl.exp2(best - new_best)
    sums = tl.dot(weights.to(values.dtype), values, sums * kept[:, None], input_precision="ieee")
    return new_best, total * kept + tl.sum(weights, 1), sums


@triton.jit
def _places(
    pages_ptr, start, high, KEYS: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """Where the keys from `start` on lie in a plane.

    With one load for each key's page, a thread would wait for up to 16 of them in turn. So a run of
    keys in one page shares a load, unless the runs are too short.
    """
    run: tl.constexpr = min(PAGE & -PAGE, KEYS)  # It divides `start`.
    key = tl.arange(0, KEYS)
    if run < LEAST_RUN:
        pages = tl.load(pages_ptr + (start + key) // PAGE, start + key < high, 0).to(tl.int64)
        return pages * PAGE_STRIDE + (start + key) % PAGE * WIDTH
    else:
        places = tl.zeros((KEYS,), tl.int64)
        for index in tl.static_range(KEYS // run):
            first = tl.cast(start + index * run, tl.uint32)
            page = tl.load(pages_ptr + first // PAGE, start + index * run < high, 0).to(tl.int64)
            place = page * PAGE_STRIDE + (first % PAGE).to(tl.int32) * WIDTH
            places = tl.where(key // run == index, place, places)
        return places + key % run * WIDTH


@triton.jit
def _halves(first_ptr, second_ptr, place, dim, read, WIDTH: tl.constexpr):
    """Vectors of which each plane of the cache holds a half."""
    half: tl.constexpr = WIDTH // 2
    cells = tl.where(dim < half, first_ptr + dim, second_ptr + (dim - half))
    return tl.load(cells + place, read[:, None] & (dim < WIDTH), 0.0)


@triton.jit(do_not_specialize=["window", "first_head"])
def attend(
    queries_ptr, query_stride, keys_ptr, values_ptr, kv_scales_ptr, sinks_ptr, out_ptr,
    pages_ptr, pages_stride,
    items_ptr, members_ptr, positions_ptr, first_pieces_ptr, pieces_ptr, piece_weights_ptr,
    scale, window, first_head, CAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, BLOCK: tl.constexpr, ROTATED: tl.constexpr, ROTATED_BLOCK: tl.constexpr,
    SPARSE_SIZE: tl.constexpr, SPARSE_LATEST: tl.constexpr, SPARSE_STRIDE: tl.constexpr,
    SPARSE_STEP: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SKIPS_MASKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one item and one KV head; its rows are tokens times the GROUP query heads.

    With latent attention a key is the value and ROTATED more, and all KV_HEADS read the same one.
    The SPARSE arguments are a `BlockPattern`, or None.
    """
    items_ptr += tl.program_id(0) // KV_HEADS * ITEM
    kv_head = tl.program_id(0) % KV_HEADS
    # The plan was on the device before the step's first kernel, so it needs no wait.
    count = tl.load(items_ptr + 1)
    piece = tl.load(items_ptr + 5)
    low, high = tl.load(items_ptr + 3), tl.load(items_ptr + 4)
    pages_ptr += tl.load(items_ptr + 2).to(tl.int64) * pages_stride
    row = tl.arange(0, ROWS)
    dim = tl.arange(0, BLOCK)[None, :]
    live = row // GROUP < count
    token = tl.load(items_ptr) + row // GROUP
    if members_ptr is not None:
        token = tl.load(members_ptr + token, live, 0)
    position = tl.load(positions_ptr + token, live, 0)
    earliest = tl.min(tl.where(live, position, 2**30))
    position = position[:, None]
    await_inputs(OVERLAP)
    if count == 0:
        return
    head = kv_head * GROUP + row % GROUP
    inside = live[:, None] & (dim < DIM)
    queries_ptr += (token.to(tl.int64) * query_stride + head * (DIM + ROTATED))[:, None]
    queries = tl.load(queries_ptr + dim, inside, 0.0)
    if keys_ptr.dtype.element_ty.is_fp8():
        queries = queries.to(tl.float16)  # The hardware widens 8-bit floats to this type only.
    if ROTATED:
        turn = tl.arange(0, ROTATED_BLOCK)[None, :]
        rotated_queries = tl.load(queries_ptr + DIM + turn, live[:, None] & (turn < ROTATED), 0.0)
        rotated_queries = rotated_queries.to(queries.dtype)
    if kv_scales_ptr is not None:
        scale *= tl.load(kv_scales_ptr + kv_head)

    best = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    if sinks_ptr is not None:  # Only a token's first piece counts it.
        best = tl.where(piece <= 0, tl.load(sinks_ptr + head) * LOG2_E, best)
        total = tl.where(piece <= 0, 1.0, total)
    width: tl.constexpr = (DIM + ROTATED) // 2 if ROTATED else KV_HEADS * DIM  # Of a token's keys.
    # A prefill's rows all see most of its keys, and those tiles need no mask.
    masked_from = low
    if SKIPS_MASKS:
        masked_from += (tl.minimum(earliest + 1, high) - low) // KEYS * KEYS
    for masked in tl.static_range(0 if SKIPS_MASKS else 1, 2):
        for start in range(masked_from if masked else low, high if masked else masked_from, KEYS):
            seen = start + tl.arange(0, KEYS)
            read = seen < high if masked else tl.full((KEYS,), True, tl.int1)
            place = _places(pages_ptr, start, high, KEYS, PAGE, PAGE_STRIDE, width)[:, None]
            if SPARSE_SIZE is not None:  # A block that none of these heads sees costs no bandwidth.
                block = seen // SPARSE_SIZE
                phase = block + (first_head + kv_head * GROUP) * SPARSE_STEP + 1
                to_stride = SPARSE_STRIDE - 1 - (phase - 1) % SPARSE_STRIDE
                is_latest = earliest // SPARSE_SIZE - block < SPARSE_LATEST
                read &= is_latest | (to_stride <= (GROUP - 1) * SPARSE_STEP)
            if ROTATED:
                values = _halves(keys_ptr, values_ptr, place, dim, read, DIM).to(queries.dtype)
                rotated = _halves(keys_ptr, values_ptr, place + DIM // 2, turn, read, ROTATED)
                scores = tl.dot(queries, tl.trans(values), input_precision="ieee")
                rotated = tl.trans(rotated.to(queries.dtype))
                scores = tl.dot(rotated_queries, rotated, scores, input_precision="ieee")
            else:
                place += kv_head * DIM
                present = read[:, None] & (dim < DIM)
                keys = tl.load(keys_ptr + (place + dim), present, 0.0).to(queries.dtype)
                values = tl.load(values_ptr + (place + dim), present, 0.0).to(queries.dtype)
                scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            factor = scale * LOG2_E
            if CAP is not None:
                scores = _tanh(scores * (scale / CAP))
                factor = CAP * LOG2_E
            if masked:
                back = position - seen[None, :]
                visible = (back >= 0) & (back < window) & (seen < high)[None, :]
                if SPARSE_SIZE is not None:
                    phases = phase[None, :] + (row % GROUP * SPARSE_STEP)[:, None]
                    is_recent = position // SPARSE_SIZE - block[None, :] < SPARSE_LATEST
                    visible &= is_recent | (phases % SPARSE_STRIDE == 0)
                scores = tl.where(visible, scores, -float("inf"))
            best, total, sums = accumulate(scores, factor, values, best, total, sums)

    total = tl.where(total == 0, 1.0, total)  # A head may see nothing of a piece.
    sums *= (1.0 / total)[:, None]
    if kv_scales_ptr is not None:
        sums *= tl.load(kv_scales_ptr + KV_HEADS + kv_head)
    if piece == WHOLE:
        at = (token.to(tl.int64) * (KV_HEADS * GROUP) + head) * DIM
        tl.store(out_ptr + at[:, None] + dim, sums, inside)
    elif first_pieces_ptr is not None:
        entry = (tl.load(first_pieces_ptr + token, live, 0) + piece) * (KV_HEADS * GROUP) + head
        tl.store(pieces_ptr + entry[:, None] * DIM + dim, sums, inside)
        tl.store(piece_weights_ptr + entry, best + tl.log2(total), live)


@triton.jit(do_not_specialize=["window", "cuts"])
def cut_decodes(
    slots_ptr, positions_ptr, items_ptr, first_pieces_ptr, window, cuts,
    MOST_CUTS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Write `cuts` items for each decode. Of a short one, the last are empty."""
    token = tl.program_id(0)
    high = tl.load(positions_ptr + token) + 1
    low = tl.maximum(high - window, 0) // KEYS * KEYS
    size = tl.cdiv(high - low, cuts * KEYS) * KEYS
    piece = tl.arange(0, MOST_CUTS)
    start = low + piece * size
    items_ptr += (token * cuts + piece) * ITEM
    tl.store(items_ptr, token, piece < cuts)
    tl.store(items_ptr + 1, 1, piece < cuts)
    tl.store(items_ptr + 2, tl.load(slots_ptr + token), piece < cuts)
    tl.store(items_ptr + 3, start, piece < cuts)
    tl.store(items_ptr + 4, tl.minimum(start + size, high), piece < cuts)
    tl.store(items_ptr + 5, piece, piece < cuts)
    tl.store(first_pieces_ptr + token, token * cuts)
    tl.store(first_pieces_ptr + token + 1, (token + 1) * cuts)


@triton.jit
def merge(
    out_ptr, first_pieces_ptr, pieces_ptr, piece_weights_ptr,
    HEADS: tl.constexpr, MERGED_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Average each token's pieces by their weights, which are base-2 logarithms."""
    token = tl.program_id(0)
    first = tl.load(first_pieces_ptr + token)
    end = tl.load(first_pieces_ptr + token + 1)
    await_inputs(OVERLAP)
    if first == end:
        return
    head = tl.program_id(1) * MERGED_HEADS + tl.arange(0, MERGED_HEADS)
    dim = tl.arange(0, BLOCK)
    best = tl.full((MERGED_HEADS,), -1e30, tl.float32)
    total = tl.zeros((MERGED_HEADS,), tl.float32)
    sums = tl.zeros((MERGED_HEADS, BLOCK), tl.float32)
    for start in range(first, end, AT_ONCE):
        piece = start + tl.arange(0, AT_ONCE)[:, None]
        entry = piece * HEADS + head[None, :]
        present = (piece < end) & (head < HEADS)[None, :]
        logs = tl.load(piece_weights_ptr + entry, present, -float("inf"))
        at = entry[:, :, None] * DIM + dim[None, None, :]
        values = tl.load(pieces_ptr + at, present[:, :, None] & (dim < DIM)[None, None, :], 0.0)
        new_best = tl.maximum(best, tl.max(logs, 0))
        weights = tl.exp2(logs - new_best[None, :])
        kept = tl.exp2(best - new_best)
        best = new_best
        total = total * kept + tl.sum(weights, 0)
        sums = sums * kept[:, None] + tl.sum(weights[:, :, None] * values, 0)
    at = (token * HEADS + head)[:, None] * DIM + dim[None, :]
    tl.store(out_ptr + at, sums / total[:, None], (head < HEADS)[:, None] & (dim < DIM)[None, :])
