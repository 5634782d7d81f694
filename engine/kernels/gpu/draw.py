"""Gumbel-max sampling under top-k, top-p and min-p, with no sort.

The first kernel draws from the whole row. The second accepts that token if it passes the filters;
if not, it draws again with the same noise among the likelier tokens, which hold all that pass. So
the result is the one that filtering first would give.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.adjust import ADJUSTED, load_float
from engine.kernels.gpu.best import LANES, LOWEST, depth_of, load_finite, take_best
from engine.kernels.slot_table import Setting, SlotTable

MOST_TAKEN = tl.constexpr(256)  # For a larger top-k, bisection is quicker than taking one by one.
SUMMARIES = tl.constexpr(4)  # Numbers that `_summarise` keeps of a block.
HARDWARE_LOG = tl.constexpr(not triton.knobs.runtime.interpret)
TEMPERATURE = tl.constexpr(Setting.TEMPERATURE.value)
TOP_P = tl.constexpr(Setting.TOP_P.value)
MIN_P = tl.constexpr(Setting.MIN_P.value)
TOP_K = tl.constexpr(Setting.TOP_K.value)
KEY_LOW = tl.constexpr(Setting.KEY_LOW.value)
KEY_HIGH = tl.constexpr(Setting.KEY_HIGH.value)
PROCESSED = tl.constexpr(Setting.PROCESSED.value)


def draw(
    logits: Tensor, table: SlotTable, slots: Tensor, positions: Tensor, results: Tensor, vocab: int
) -> None:
    blocks = triton.cdiv(vocab, LANES.value)
    summaries = logits.new_empty(len(slots), SUMMARIES.value, blocks)
    row = logits, logits.stride(0), logits.stride(1), table.rows, table.width, slots, positions
    _summarise[(blocks, len(slots))](*row, summaries, vocab, blocks, num_warps=8)
    _choose[(len(slots),)](
        *row, summaries, table.tokens, results, results.stride(0), vocab, logits.shape[2],
        blocks, depth_of(vocab), num_warps=16,
    )  # fmt: skip


@triton.jit
def _summarise(
    logits_ptr, plane, stride, rows_ptr, width, slots_ptr, positions_ptr, summaries_ptr,
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """For one block of a row: its largest logit, its mass, and its winner's score and token."""
    block = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    state_ptr = rows_ptr + tl.load(slots_ptr + row).to(tl.int64) * width
    logits_ptr += row * stride + tl.load(state_ptr + ADJUSTED).to(tl.int64) * plane
    temperature = load_float(state_ptr + TEMPERATURE)
    scale = tl.where(temperature > 0, 1.0 / temperature, 1.0)
    at = block * LANES + tl.arange(0, LANES)
    x = tl.load(logits_ptr + at, at < VOCAB, -float("inf"))
    best = tl.maximum(tl.max(x), LOWEST)
    mass = tl.sum(tl.exp((x - best) * scale))
    if temperature > 0:
        first, second = noise_keys(state_ptr, tl.load(positions_ptr + row))
        x = x * scale + noise(at, first, second)
    score = tl.max(x)
    token = tl.min(tl.where(x == score, at, VOCAB - 1))
    summaries_ptr += row * SUMMARIES * BLOCKS + block
    tl.store(summaries_ptr, best)
    tl.store(summaries_ptr + BLOCKS, mass)
    tl.store(summaries_ptr + 2 * BLOCKS, score)
    tl.store(summaries_ptr + 3 * BLOCKS, token.to(tl.float32))


@triton.jit
def _choose(
    logits_ptr, plane, stride, rows_ptr, width, slots_ptr, positions_ptr, summaries_ptr,
    history_ptr, results_ptr, results_stride,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row).to(tl.int64)
    position = tl.load(positions_ptr + row)
    state_ptr = rows_ptr + slot * width
    raw_ptr = logits_ptr + row * stride
    x_ptr = raw_ptr + tl.load(state_ptr + ADJUSTED).to(tl.int64) * plane
    temperature = load_float(state_ptr + TEMPERATURE)
    scale = tl.where(temperature > 0, 1.0 / temperature, 1.0)
    processed = tl.load(state_ptr + PROCESSED) != 0

    block = tl.arange(0, DEPTH)
    summaries_ptr += row * SUMMARIES * BLOCKS + block
    bests = tl.load(summaries_ptr, block < BLOCKS, LOWEST)
    best = tl.max(bests)
    masses = tl.load(summaries_ptr + BLOCKS, block < BLOCKS, 0.0)
    total = tl.sum(masses * tl.exp((bests - best) * scale))
    scores = tl.load(summaries_ptr + 2 * BLOCKS, block < BLOCKS, -float("inf"))
    winners = tl.load(summaries_ptr + 3 * BLOCKS, block < BLOCKS, 0.0).to(tl.int32)
    token = tl.min(tl.where(scores == tl.max(scores), winners, VOCAB - 1))
    floor = -float("inf")  # Tokens below it are filtered out.
    if (total > 0) & (best > LOWEST):  # Not so for a NaN, or a row with no token left.
        if temperature > 0:
            top_k = tl.load(state_ptr + TOP_K)
            top_p = load_float(state_ptr + TOP_P)
            if top_k > 0:
                floor = _kth_largest(x_ptr, top_k, best, VOCAB, DEPTH)
                if top_p < 1:
                    total = _weight_from(x_ptr, floor, best, scale, VOCAB)
            if processed & (top_p < 1):
                floor = tl.maximum(floor, _bisect(x_ptr, top_p * total, best, scale, VOCAB))
                top_p = 1.0
            floor = tl.maximum(floor, best + temperature * tl.log(load_float(state_ptr + MIN_P)))
            first, second = noise_keys(state_ptr, position)
            rejected = True
            while rejected:
                value = tl.load(x_ptr + token)
                rejected = value < floor
                # A token with more than the mass that top-p drops is surely kept.
                doubtful = tl.exp((value - best) * scale) <= (1 - top_p) * total
                if (value >= floor) & (value < best) & (top_p < 1) & doubtful:
                    above = from_order(to_order(value) + 1)
                    rejected = _weight_from(x_ptr, above, best, scale, VOCAB) >= top_p * total
                    floor = tl.where(rejected, above, floor)
                if rejected:
                    token = _draw_from(x_ptr, floor, best, scale, first, second, VOCAB)
    else:
        token = -1
    tl.store(results_ptr + row * results_stride, token)
    tl.store(history_ptr + slot * width + position, token)
    if processed:
        tl.debug_barrier()
        write_distribution(x_ptr, raw_ptr, floor, scale, VOCAB, WIDTH)


@triton.jit
def write_distribution(x_ptr, out_ptr, floor, scale, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    for start in range(0, WIDTH, LANES):
        at = start + tl.arange(0, LANES)
        x = tl.load(x_ptr + at, at < VOCAB, -float("inf"))
        tl.store(out_ptr + at, tl.where(x < floor, -float("inf"), x * scale), at < WIDTH)


@triton.jit
def _draw_from(x_ptr, floor, best, scale, first, second, VOCAB: tl.constexpr):
    scores = tl.full((LANES,), -float("inf"), tl.float32)
    tokens = tl.zeros((LANES,), tl.int32)
    for start in range(0, VOCAB, LANES):
        at = start + tl.arange(0, LANES)
        x = tl.load(x_ptr + at, at < VOCAB, -float("inf"))
        score = (x - best) * scale + noise(at, first, second)  # Finite for the best, always.
        better = (x >= floor) & (score > scores)
        scores = tl.where(better, score, scores)
        tokens = tl.where(better, at, tokens)
    return tl.min(tl.where(scores == tl.max(scores), tokens, VOCAB - 1))


@triton.jit
def _weight_from(x_ptr, floor, best, scale, VOCAB: tl.constexpr):
    """The mass of the logits from `floor` up; with a scale of 0, their number."""
    sums = tl.zeros((LANES,), tl.float32)
    for start in tl.range(0, VOCAB, LANES, loop_unroll_factor=4):
        x = load_finite(x_ptr, start + tl.arange(0, LANES), VOCAB)
        sums += tl.where((x >= floor) & (x > LOWEST), tl.exp((x - best) * scale), 0.0)
    return tl.sum(sums)


@triton.jit
def _kth_largest(x_ptr, k, best, VOCAB: tl.constexpr, DEPTH: tl.constexpr):
    value = float("inf")
    if k > MOST_TAKEN:
        value = _bisect(x_ptr, k.to(tl.float32), best, 0.0, VOCAB)
    else:
        lane_best = tl.full((LANES,), LOWEST, tl.float32)
        for start in tl.range(0, VOCAB, LANES, loop_unroll_factor=4):
            lane_best = tl.maximum(
                lane_best, load_finite(x_ptr, start + tl.arange(0, LANES), VOCAB)
            )
        token = -1
        for _ in range(k):
            lane_best, value, token = take_best(x_ptr, VOCAB, lane_best, value, token, DEPTH)
    return value


@triton.jit
def _bisect(x_ptr, weight, best, scale, VOCAB: tl.constexpr):
    """The highest floor that leaves at least `weight`."""
    low, high = to_order(tl.full((), LOWEST, tl.float32)), to_order(best)
    while low < high:
        middle = (low + high + 1) >> 1
        enough = _weight_from(x_ptr, from_order(middle), best, scale, VOCAB) >= weight
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return from_order(low)


@triton.jit
def to_order(x):
    """Numbers the floats in their order, with both zeros as 0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@triton.jit
def from_order(order):
    size = tl.abs(order).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(order < 0, -size, size)


@triton.jit
def noise_keys(state_ptr, position):
    low = tl.load(state_ptr + KEY_LOW).to(tl.uint32, bitcast=True)
    high = tl.load(state_ptr + KEY_HIGH).to(tl.uint32, bitcast=True)
    first = _mix(low + position.to(tl.uint32) * 0x9E3779B1)
    return first, _mix((first ^ high) * 0x9E3779B1)


@triton.jit
def noise(tokens, first, second):
    """`reference.sampling.gumbel_noise`."""
    bits = _mix(_mix(tokens.to(tl.uint32) + first) ^ second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    series = u * (1.0 + u * (0.5 + u * (0.33333334 + u * 0.25)))
    return -_log(tl.where(u < 0.03, series, -_log(1.0 - u)))


@triton.jit
def _log(x):
    """A logarithm good to about 2e-7, in two instructions rather than twenty."""
    if HARDWARE_LOG:
        x = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    else:
        x = tl.log2(x)
    return x * 0.6931471805599453


@triton.jit
def _mix(x):
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
