"""The kernels of Gated DeltaNet and Mamba-2: token by token, or in chunks on the tensor cores.

Within a chunk, the outputs and the new state are matrix products of its inputs and the old state.
`prepare` does all that doesn't need that state, for every chunk at once, and `scan` does the rest
in order. A strengths pointer of None means Mamba-2, which has no delta rule.
"""

import triton
import triton.language as tl

from engine.kernels import recurrence
from engine.kernels.gpu.overlap import await_inputs
from engine.kernels.gpu.state_rows import POOL_NUMBERS, ROW, if_any, locate, read_run, read_stop

LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(2**LEVELS.value)
CHUNK_ENTRY = tl.constexpr(2)  # first token, end token
# A token's factors: on the old state's answer to its query and to its key, on what it writes, and
# the decay since its chunk began.
FACTORS = tl.constexpr(4)
NORM_EPS = tl.constexpr(recurrence.NORM_EPS)


@triton.jit(do_not_specialize=POOL_NUMBERS)
def step(
    qkv_ptr, out_ptr, skip_ptr, runs_ptr, stops_ptr,
    steps_ptr, strengths_ptr, steps_stride, log_rates_ptr, step_bias_ptr, low, high,
    pool_ptr, pages_ptr, pool_pages, first_row,
    PLANES: tl.constexpr, TOGETHER: tl.constexpr, STATE_PAGES: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_UP: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS rows of one head's matrix. Its bits don't depend on how runs are cut."""
    head, value = _head_and_values(VALUE_DIM, ROWS)
    dim = tl.arange(0, KEYS)
    width: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    query_at = head // (HEADS // KEY_HEADS) * KEY_DIM + dim
    value_at = head * VALUE_DIM + value
    row, column, inside = _cells(value_at, value, first_row, KEY_DIM, VALUE_DIM, KEY_UP, KEYS)
    rate = tl.exp(tl.load(log_rates_ptr + head))
    bias = tl.load(step_bias_ptr + head)
    for run in range(tl.program_id(1), tl.load(runs_ptr), tl.num_programs(1)):
        _, source, first_stop, end_stop = read_run(runs_ptr, run)
        old = locate(source, row, pool_ptr, pages_ptr, pool_pages, PLANES, TOGETHER, STATE_PAGES)
        # No kernel of this step has written it, so it loads while the one before still runs.
        matrix = tl.load(old + column, if_any(source, inside), 0.0)
        for stop in range(first_stop, end_stop):
            start, until, state = read_stop(stops_ptr, stop)
            new = locate(state, row, pool_ptr, pages_ptr, pool_pages, PLANES, TOGETHER, STATE_PAGES)
            await_inputs(OVERLAP)
            for each in range(start, until):
                token = tl.cast(each, tl.int64)
                inputs_ptr = qkv_ptr + token * width
                query = tl.load(inputs_ptr + query_at, dim < KEY_DIM, 0.0).to(tl.float32)
                inputs_ptr += KEY_HEADS * KEY_DIM
                key = tl.load(inputs_ptr + query_at, dim < KEY_DIM, 0.0).to(tl.float32)
                inputs_ptr += KEY_HEADS * KEY_DIM
                values = tl.load(inputs_ptr + value_at, value < VALUE_DIM, 0.0).to(tl.float32)
                size = _step_size(tl.load(steps_ptr + token * steps_stride + head), bias, low, high)
                matrix *= tl.exp(-rate * size)
                if strengths_ptr is None:
                    written = values * size
                else:
                    strength = tl.load(strengths_ptr + token * steps_stride + head).to(tl.float32)
                    query *= tl.rsqrt((tl.sum(query * query) + NORM_EPS) * KEY_DIM)
                    key *= tl.rsqrt(tl.sum(key * key) + NORM_EPS)
                    written = (values - tl.sum(matrix * key[None, :], 1)) * tl.sigmoid(strength)
                matrix += written[:, None] * key[None, :]
                result = tl.sum(matrix * query[None, :], 1)
                if skip_ptr is not None:
                    result += values * tl.load(skip_ptr + head)
                tl.store(
                    out_ptr + token * (HEADS * VALUE_DIM) + value_at, result, value < VALUE_DIM
                )
            tl.store(new + column, matrix, if_any(state, inside))
    await_inputs(OVERLAP)


@triton.jit(do_not_specialize=["tokens"])
def prepare(
    qkv_ptr, reads_ptr, writes_ptr, factors_ptr, tokens, chunks_ptr,
    steps_ptr, strengths_ptr, steps_stride, log_rates_ptr, step_bias_ptr, low, high,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`reads` says how much of each token's write another's output has.

    `writes` gives the writes from what the old state gets wrong of each value (the WY form).
    """
    head = tl.program_id(0)
    place = tl.arange(0, CHUNK)
    dim = tl.arange(0, KEYS)[None, :]
    width: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    qkv_ptr += head // (HEADS // KEY_HEADS) * KEY_DIM + dim
    rate = tl.exp(tl.load(log_rates_ptr + head))
    bias = tl.load(step_bias_ptr + head)
    await_inputs(OVERLAP)
    count = tl.load(chunks_ptr)
    # Masks that were made ahead of the loop would not fit the registers.
    for chunk in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        entry_ptr = chunks_ptr + (chunk + 1) * CHUNK_ENTRY
        token = tl.load(entry_ptr).to(tl.int64) + place
        live = token < tl.load(entry_ptr + 1)
        present = live[:, None] & (dim < KEY_DIM)
        queries = tl.load(qkv_ptr + token[:, None] * width, present, 0.0)
        keys = tl.load(qkv_ptr + token[:, None] * width + KEY_HEADS * KEY_DIM, present, 0.0)
        size = _step_size(tl.load(steps_ptr + token * steps_stride + head, live), bias, low, high)
        log_decays = tl.where(live, -rate * size, 0.0)
        since_start = tl.cumsum(log_decays, 0)
        is_earlier = place[:, None] >= place[None, :]
        gaps = since_start[:, None] - since_start[None, :]
        between = tl.exp(tl.where(is_earlier, gaps, -float("inf")))
        square = (token[:, None] * HEADS + head) * CHUNK + place[None, :]
        if strengths_ptr is None:
            query_scale = tl.full((CHUNK,), 1.0, tl.float32)
            key_scale = tl.where(live, size, 0.0)
        else:
            query_scale = tl.rsqrt((_squares(queries) + NORM_EPS) * KEY_DIM)
            key_scale = tl.rsqrt(_squares(keys) + NORM_EPS)
        between *= key_scale[None, :]
        reads = tl.dot(queries, tl.trans(keys), input_precision="ieee") * between
        tl.store(reads_ptr + square, reads * query_scale[:, None], live[:, None])
        if strengths_ptr is not None:
            strength = tl.load(strengths_ptr + token * steps_stride + head, live, 0.0)
            strength = tl.where(live, tl.sigmoid(strength.to(tl.float32)), 0.0)
            overlaps = tl.dot(keys, tl.trans(keys), input_precision="ieee") * between
            inverse = _invert(overlaps * (strength * key_scale)[:, None], keys.dtype == tl.float32)
            tl.store(writes_ptr + square, inverse * strength[None, :], live[:, None])
        decays = tl.exp(since_start)
        until_end = tl.exp(tl.min(since_start) - since_start)
        own_ptr = factors_ptr + head * FACTORS * tokens + token
        tl.store(own_ptr, query_scale * decays, live)
        tl.store(own_ptr + tokens, key_scale * decays, live)
        tl.store(own_ptr + 2 * tokens, key_scale * until_end, live)
        tl.store(own_ptr + 3 * tokens, decays, live)


@triton.jit(do_not_specialize=["tokens", *POOL_NUMBERS])
def scan(
    qkv_ptr, out_ptr, skip_ptr, runs_ptr, stops_ptr, reads_ptr, writes_ptr, factors_ptr, tokens,
    pool_ptr, pages_ptr, pool_pages, first_row,
    PLANES: tl.constexpr, TOGETHER: tl.constexpr, STATE_PAGES: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_UP: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS rows of one head's matrix. Tokens are the columns of its products."""
    head, value = _head_and_values(VALUE_DIM, ROWS)
    place = tl.arange(0, CHUNK)
    dim = tl.arange(0, KEYS)[None, :]
    width: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    value_at = head * VALUE_DIM + value
    # Within a chunk. Only its start needs 64 bits, which spares registers.
    query_cells = place[:, None] * width + head // (HEADS // KEY_HEADS) * KEY_DIM + dim
    value_cells = place[None, :] * width + 2 * KEY_HEADS * KEY_DIM + value_at[:, None]
    out_cells = place[None, :] * (HEADS * VALUE_DIM) + value_at[:, None]
    square = (place[:, None] * HEADS + head) * CHUNK + place[None, :]
    factors_ptr += head * FACTORS * tokens
    row, column, inside = _cells(value_at, value, first_row, KEY_DIM, VALUE_DIM, KEY_UP, KEYS)
    narrow: tl.constexpr = qkv_ptr.dtype.element_ty
    await_inputs(OVERLAP)
    for run in range(tl.program_id(1), tl.load(runs_ptr), tl.num_programs(1)):
        _, source, first_stop, end_stop = read_run(runs_ptr, run)
        old = locate(source, row, pool_ptr, pages_ptr, pool_pages, PLANES, TOGETHER, STATE_PAGES)
        matrix = tl.load(old + column, if_any(source, inside), 0.0)
        for stop in range(first_stop, end_stop):
            start, until, state = read_stop(stops_ptr, stop)
            for first in tl.range(start, until, CHUNK, num_stages=STAGES):
                live = place < until - first
                present = live[:, None] & (dim < KEY_DIM)
                is_value = live[None, :] & (value < VALUE_DIM)[:, None]
                token = tl.cast(first, tl.int64)
                inputs_ptr = qkv_ptr + token * width
                own_ptr = factors_ptr + token
                keys = tl.load(inputs_ptr + KEY_HEADS * KEY_DIM + query_cells, present, 0.0)
                values = tl.load(inputs_ptr + value_cells, is_value, 0.0)
                known = matrix.to(narrow)
                written = values.to(tl.float32)
                if writes_ptr is not None:
                    recalled = tl.dot(known, tl.trans(keys), input_precision="ieee")
                    written -= recalled * tl.load(own_ptr + tokens + place, live, 0.0)[None, :]
                    writes = tl.load(
                        writes_ptr + token * HEADS * CHUNK + square, live[:, None], 0.0
                    )
                    wrong = written.to(writes.dtype)
                    written = tl.dot(wrong, tl.trans(writes), input_precision="ieee")
                whole = written.to(narrow)
                decayed = written * tl.load(own_ptr + 2 * tokens + place, live, 0.0)[None, :]
                matrix *= tl.min(tl.load(own_ptr + 3 * tokens + place, live, 1.0))
                matrix = tl.dot(decayed.to(narrow), keys, matrix, input_precision="ieee")

                queries = tl.load(inputs_ptr + query_cells, present, 0.0)
                result = tl.dot(known, tl.trans(queries), input_precision="ieee")
                result *= tl.load(own_ptr + place, live, 0.0)[None, :]
                reads = tl.load(reads_ptr + token * HEADS * CHUNK + square, live[:, None], 0.0)
                result = tl.dot(whole, tl.trans(reads), result, input_precision="ieee")
                if skip_ptr is not None:
                    result += values.to(tl.float32) * tl.load(skip_ptr + head)
                tl.store(out_ptr + token * (HEADS * VALUE_DIM) + out_cells, result, is_value)
            new = locate(state, row, pool_ptr, pages_ptr, pool_pages, PLANES, TOGETHER, STATE_PAGES)
            tl.store(new + column, matrix, if_any(state, inside))


@triton.jit
def _head_and_values(VALUE_DIM: tl.constexpr, ROWS: tl.constexpr):
    blocks: tl.constexpr = (VALUE_DIM + ROWS - 1) // ROWS
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)


@triton.jit
def _cells(
    value_at, value, first_row,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_UP: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A tile of the matrices: each cell's row and column in a state, and whether it exists."""
    side_by_side: tl.constexpr = ROW // KEY_UP
    dim = tl.arange(0, KEYS)[None, :]
    row = first_row + value_at[:, None] // side_by_side
    column = value_at[:, None] % side_by_side * KEY_UP + dim
    return row, column, (value < VALUE_DIM)[:, None] & (dim < KEY_DIM)


@triton.jit
def _step_size(given, bias, low, high):
    """A softplus that is accurate for small results too, and then the limits."""
    x = given.to(tl.float32) + bias
    small = tl.exp(-tl.abs(x))
    series = small * (1.0 - small * (0.5 - small / 3.0))
    size = tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1.0 + small))
    return tl.minimum(tl.maximum(size, low), high)


@triton.jit
def _squares(x):
    x = x.to(tl.float32)
    return tl.sum(x * x, 1)


@triton.jit
def _invert(lower, EXACT: tl.constexpr):
    """The inverse of the identity plus what `lower` has below its diagonal.

    It joins the inverses of diagonal blocks in pairs. The shorter way, a product of powers, has
    terms that grow without bound when keys repeat.
    """
    row = tl.arange(0, CHUNK)[:, None]
    column = tl.arange(0, CHUNK)[None, :]
    narrow: tl.constexpr = tl.float32 if EXACT else tl.float16
    lower = tl.where(row > column, lower, 0.0)
    inverse = tl.where(row == column, 1.0, tl.where(row ^ column == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        joints = tl.where((row ^ column) >> level == 1, -lower, 0.0).to(narrow)
        blocks = inverse.to(narrow)
        half = tl.dot(joints, blocks, input_precision="ieee")
        inverse = tl.dot(blocks, half.to(narrow), inverse, input_precision="ieee")
    return inverse
