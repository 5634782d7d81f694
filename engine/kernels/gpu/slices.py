"""Sampling on a slice of the vocabulary. Contenders are found by block, by rank, then overall."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels import slices
from engine.kernels.gpu.adjust import ADJUSTED, load_float
from engine.kernels.gpu.best import LANES, LOWEST, depth_of, load_finite, take_best
from engine.kernels.gpu.draw import (
    MIN_P,
    PROCESSED,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    from_order,
    noise,
    noise_keys,
    to_order,
    write_distribution,
)
from engine.kernels.gpu.scores import tally as tally
from engine.kernels.slices import Draws, Shortlist

PLACES = tl.constexpr(slices.PLACES)
MOST_LISTED = tl.constexpr(slices.MOST_LISTED)
BALLOT = tl.constexpr(slices.BALLOT)
FLOORS = tl.constexpr(8)  # Weighed in one pass.
WEIGHED = tl.constexpr(2048)  # Logits at a time.


def nominate(draws: Draws) -> Tensor:
    rows = len(draws.slots)
    blocks = max(triton.cdiv(draws.columns, LANES.value), 1)
    by_block = draws.logits.new_empty(rows, blocks, 3, PLACES.value)
    ballots = draws.logits.new_empty(rows, BALLOT.value)
    _nominate_in_block[(blocks, rows)](
        *_row(draws), draws.positions, by_block, draws.first, draws.columns, blocks, num_warps=8
    )
    _fill_ballot[(rows,)](
        *_row(draws),
        by_block,
        ballots,
        draws.columns,
        blocks,
        depth_of(draws.columns),
        num_warps=16,
    )
    return ballots


def shortlist(draws: Draws, ballots: Tensor) -> Shortlist:
    ranks, rows, _ = ballots.shape
    floors = ballots.new_empty(rows, PLACES.value)
    found = Shortlist(floors, torch.empty_like(floors, dtype=torch.int32), floors.new_empty(rows))
    _shortlist[(rows,)](
        draws.table.rows, draws.table.width, draws.slots, ballots, ballots.stride(0), *found,
        ranks, triton.next_power_of_2(ranks),
    )  # fmt: skip
    return found


def weigh(draws: Draws, floors: Tensor, best: Tensor | None) -> Tensor:
    rows, places = floors.shape
    weights = torch.empty_like(floors)
    _weigh[(places // FLOORS.value, rows)](
        *_row(draws), floors, best, weights, places, draws.columns, num_warps=16
    )
    return weights


def elect(draws: Draws, shortlist: Shortlist, masses: Tensor, results: Tensor) -> None:
    _elect[(len(draws.slots),)](
        *_row(draws), draws.positions, *shortlist, masses, draws.table.tokens, results,
        results.stride(0), draws.columns, draws.logits.shape[2], num_warps=16,
    )  # fmt: skip


def _row(draws: Draws) -> tuple[Tensor, int, int, Tensor, int, Tensor]:
    logits = draws.logits
    table = draws.table
    return logits, logits.stride(0), logits.stride(1), table.rows, table.width, draws.slots


@triton.jit
def _nominate_in_block(
    logits_ptr, plane, stride, rows_ptr, width, slots_ptr, positions_ptr, out_ptr, first_token,
    COUNT: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    state_ptr = rows_ptr + tl.load(slots_ptr + row).to(tl.int64) * width
    x_ptr = logits_ptr + row * stride + tl.load(state_ptr + ADJUSTED).to(tl.int64) * plane
    temperature = load_float(state_ptr + TEMPERATURE)
    at = block * LANES + tl.arange(0, LANES)
    x = tl.load(x_ptr + at, at < COUNT, -float("inf"))
    scores = x
    if temperature > 0:
        first, second = noise_keys(state_ptr, tl.load(positions_ptr + row))
        scores = x * (1.0 / temperature) + noise(first_token + at, first, second)
    is_sound = x < float("inf")  # A NaN is not. It outscores every token, and stands for none.
    values, scores, tokens = _contenders(
        tl.where(is_sound, x, float("inf")),
        tl.where(is_sound, scores, float("inf")),
        tl.where(is_sound, first_token + at, -1).to(tl.float32),
        state_ptr,
        0,
    )
    _store_contenders(out_ptr + (row * BLOCKS + block) * 3 * PLACES, values, scores, tokens)


@triton.jit
def _fill_ballot(
    logits_ptr, plane, stride, rows_ptr, width, slots_ptr, by_block_ptr, ballots_ptr,
    COUNT: tl.constexpr, BLOCKS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    state_ptr = rows_ptr + tl.load(slots_ptr + row).to(tl.int64) * width
    x_ptr = logits_ptr + row * stride + tl.load(state_ptr + ADJUSTED).to(tl.int64) * plane
    by_block_ptr += row * BLOCKS * 3 * PLACES
    values, scores, tokens = _merge(by_block_ptr, 3 * PLACES, state_ptr, BLOCKS, DEPTH, 0)
    _store_contenders(ballots_ptr + row * BALLOT, values, scores, tokens)

    k = _listed(state_ptr)
    largest = tl.full((MOST_LISTED,), -float("inf"), tl.float32)
    if k > 0:
        lane_best = tl.full((LANES,), LOWEST, tl.float32)
        for start in tl.range(0, COUNT, LANES, loop_unroll_factor=4):
            x = load_finite(x_ptr, start + tl.arange(0, LANES), COUNT)
            lane_best = tl.maximum(lane_best, x)
        value = float("inf")
        token = -1
        for place in range(k):
            lane_best, value, token = take_best(x_ptr, COUNT, lane_best, value, token, DEPTH)
            largest = tl.where(tl.arange(0, MOST_LISTED) == place, value, largest)
    tl.store(ballots_ptr + row * BALLOT + 3 * PLACES + tl.arange(0, MOST_LISTED), largest)


@triton.jit(do_not_specialize=["rank_stride"])
def _shortlist(
    rows_ptr, width, slots_ptr, ballots_ptr, rank_stride, floors_ptr, tokens_ptr, best_ptr,
    RANKS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    state_ptr = rows_ptr + tl.load(slots_ptr + row).to(tl.int64) * width
    ballots_ptr += row * BALLOT
    values, _, tokens = _merge(ballots_ptr, rank_stride, state_ptr, RANKS, DEPTH, 1)

    floor = -float("inf")
    k = _listed(state_ptr)
    if k > 0:
        at = tl.arange(0, DEPTH * MOST_LISTED)
        rank = at // MOST_LISTED
        listed_ptr = ballots_ptr + rank * rank_stride + 3 * PLACES + at % MOST_LISTED
        listed = tl.load(listed_ptr, rank < RANKS, -float("inf"))
        low, high = to_order(tl.full((), LOWEST, tl.float32)), to_order(tl.max(listed))
        while low < high:
            middle = (low + high + 1) >> 1
            enough = tl.sum((listed >= from_order(middle)).to(tl.int32)) >= k
            low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
        floor = from_order(low)

    place = tl.arange(0, PLACES)
    is_token = tokens >= 0
    above = tl.where(is_token, from_order(to_order(values) + 1), float("inf"))
    tl.store(floors_ptr + row * PLACES + place, tl.where(place == 0, floor, above))
    tl.store(tokens_ptr + row * PLACES + place, tl.where(is_token, tokens, -1).to(tl.int32))
    tl.store(best_ptr + row, tl.max(values))


@triton.jit
def _weigh(
    logits_ptr, plane, stride, rows_ptr, width, slots_ptr, floors_ptr, best_ptr, weights_ptr,
    places, COUNT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1).to(tl.int64)
    state_ptr = rows_ptr + tl.load(slots_ptr + row).to(tl.int64) * width
    x_ptr = logits_ptr + row * stride + tl.load(state_ptr + ADJUSTED).to(tl.int64) * plane
    place = row * places + tl.program_id(0) * FLOORS + tl.arange(0, FLOORS)
    floors = tl.load(floors_ptr + place)
    temperature = load_float(state_ptr + TEMPERATURE)
    is_needed = tl.min(floors) < float("inf")
    if best_ptr is not None:
        is_needed = is_needed & (temperature > 0) & (load_float(state_ptr + TOP_P) < 1)
        best = tl.load(best_ptr + row)
    weights = tl.zeros((FLOORS,), tl.float32)
    if is_needed:
        sums = tl.zeros((FLOORS, WEIGHED), tl.float32)
        for start in tl.range(0, COUNT, WEIGHED, loop_unroll_factor=4):
            x = load_finite(x_ptr, start + tl.arange(0, WEIGHED)[None, :], COUNT)
            each = 1.0 if best_ptr is None else tl.exp((x - best) * (1.0 / temperature))
            sums += tl.where(x >= floors[:, None], tl.where(x > LOWEST, each, 0.0), 0.0)
        weights = tl.sum(sums, 1)
    tl.store(weights_ptr + place, weights)


@triton.jit
def _elect(
    logits_ptr, plane, stride, rows_ptr, width, slots_ptr, positions_ptr, floors_ptr, tokens_ptr,
    best_ptr, masses_ptr, history_ptr, results_ptr, results_stride,
    COUNT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row).to(tl.int64)
    state_ptr = rows_ptr + slot * width
    temperature = load_float(state_ptr + TEMPERATURE)
    top_p = load_float(state_ptr + TOP_P)
    min_p = load_float(state_ptr + MIN_P)
    floor = tl.load(floors_ptr + row * PLACES)
    if (temperature > 0) & (min_p > 0):
        floor = tl.maximum(floor, tl.load(best_ptr + row) + temperature * tl.log(min_p))

    place = tl.arange(0, PLACES)
    floors = tl.load(floors_ptr + row * PLACES + place)
    is_kept = (floors > floor) & (floors < float("inf"))
    if (temperature > 0) & (top_p < 1):
        masses_ptr += row * PLACES
        is_kept = is_kept & (tl.load(masses_ptr + place) < top_p * tl.load(masses_ptr))
    winner = tl.min(tl.where(is_kept, place, PLACES))
    token = tl.load(tokens_ptr + row * PLACES + winner, winner < PLACES, -1)
    tl.store(results_ptr + row * results_stride, token)
    tl.store(history_ptr + slot * width + tl.load(positions_ptr + row), token)
    if tl.load(state_ptr + PROCESSED) != 0:
        raw_ptr = logits_ptr + row * stride
        x_ptr = raw_ptr + tl.load(state_ptr + ADJUSTED).to(tl.int64) * plane
        scale = tl.where(temperature > 0, 1.0 / temperature, 1.0)
        write_distribution(x_ptr, raw_ptr, floor, scale, COUNT, WIDTH)


@triton.jit
def _listed(state_ptr):
    """How many of the largest logits a ballot lists."""
    k = tl.load(state_ptr + TOP_K)
    return tl.where((k <= MOST_LISTED) & (load_float(state_ptr + TEMPERATURE) > 0), k, 0)


@triton.jit
def _merge(
    lists_ptr, stride, state_ptr, LISTS: tl.constexpr, DEPTH: tl.constexpr, START: tl.constexpr
):
    at = tl.arange(0, DEPTH * PLACES)
    lists_ptr += at // PLACES * stride + at % PLACES
    is_there = at < LISTS * PLACES
    values = tl.load(lists_ptr, is_there, -float("inf"))
    scores = tl.load(lists_ptr + PLACES, is_there, -float("inf"))
    tokens = tl.load(lists_ptr + 2 * PLACES, is_there, -float("inf"))
    return _contenders(values, scores, tokens, state_ptr, START)


@triton.jit
def _contenders(values, scores, tokens, state_ptr, START: tl.constexpr):
    """Their logits, scores and tokens, from place START on. With no filter, only the first."""
    is_filtered = (
        (tl.load(state_ptr + TOP_K) > 0)
        | (load_float(state_ptr + TOP_P) < 1)
        | (load_float(state_ptr + MIN_P) > 0)
    )
    place = tl.arange(0, PLACES) - START
    found_values = tl.full((PLACES,), -float("inf"), tl.float32)
    found_scores = tl.full((PLACES,), -float("inf"), tl.float32)
    found_tokens = tl.full((PLACES,), -float("inf"), tl.float32)
    best = tl.max(values)
    value = tl.full((), LOWEST, tl.float32)
    count = 0
    while (value < best) & (count < tl.where(is_filtered, PLACES - 1, 1)):
        is_likelier = values > value
        score = tl.max(tl.where(is_likelier, scores, -float("inf")))
        is_tied = is_likelier & (scores == score)
        value = tl.max(tl.where(is_tied, values, -float("inf")))
        token = tl.min(tl.where(is_tied & (values == value), tokens, float("inf")))
        found_values = tl.where(place == count, value, found_values)
        found_scores = tl.where(place == count, score, found_scores)
        found_tokens = tl.where(place == count, token, found_tokens)
        count += 1
    is_spoiled = is_filtered & (value < best)  # There are too many.
    return (
        tl.where(is_spoiled, float("inf"), found_values),
        tl.where(is_spoiled, float("inf"), found_scores),
        tl.where(is_spoiled, -1.0, found_tokens),
    )


@triton.jit
def _store_contenders(out_ptr, values, scores, tokens):
    out_ptr += tl.arange(0, PLACES)
    tl.store(out_ptr, values)
    tl.store(out_ptr + PLACES, scores)
    tl.store(out_ptr + 2 * PLACES, tokens)
