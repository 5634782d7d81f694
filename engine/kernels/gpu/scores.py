"""Logprobs: log-sum-exp, a token's value and rank, and the k best, from one pass over each row."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.best import LANES, LOWEST, depth_of, load_finite, take_best
from engine.kernels.slot_table import SlotTable


def score(
    logits: Tensor, table: SlotTable, slots: Tensor, positions: Tensor, ks: Tensor, results: Tensor
) -> None:
    vocab = logits.shape[1]
    entries = results.shape[1]
    _score[(len(slots),)](
        logits, logits.stride(0), table.tokens, table.width, slots, positions, ks, results,
        vocab, entries, triton.next_power_of_2(entries + 1), depth_of(vocab), num_warps=16,
    )  # fmt: skip


def tally(logits: Tensor, own: Tensor, ks: Tensor, entries: int) -> Tensor:
    rows, vocab = logits.shape
    tallies = logits.new_empty(rows, entries + 1, 3)
    _tally[(rows,)](
        logits, logits.stride(0), own, ks, tallies,
        vocab, entries, triton.next_power_of_2(entries + 1), depth_of(vocab), num_warps=16,
    )  # fmt: skip
    return tallies


@triton.jit(do_not_specialize_on_alignment=["results_ptr"])
def _score(
    logits_ptr, stride, history_ptr, width, slots_ptr, positions_ptr, ks_ptr, results_ptr,
    VOCAB: tl.constexpr, ENTRIES: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    k = tl.load(ks_ptr + row)
    if k < 0:
        return
    logits_ptr += row * stride
    history_ptr += tl.load(slots_ptr + row).to(tl.int64) * width
    own_token = tl.load(history_ptr + tl.load(positions_ptr + row))
    own = load_finite(logits_ptr, tl.maximum(own_token, 0), VOCAB)
    tokens, values, ranks, best, total = _survey(logits_ptr, own, k, VOCAB, BLOCK, DEPTH)

    entry = tl.arange(0, BLOCK)
    logprobs = tl.where(values == LOWEST, -float("inf"), values - best - tl.log(total))
    results_ptr += (row * ENTRIES + entry) * 3
    tl.store(results_ptr, tl.where(entry == 0, own_token, tokens), entry <= k)
    tl.store(results_ptr + 1, logprobs.to(tl.int32, bitcast=True), entry <= k)
    tl.store(results_ptr + 2, ranks, entry <= k)


@triton.jit
def _tally(
    logits_ptr, stride, own_ptr, ks_ptr, tallies_ptr,
    VOCAB: tl.constexpr, ENTRIES: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    k = tl.load(ks_ptr + row)
    if k < 0:
        return
    own = load_finite(own_ptr + row, 0, 1)
    taken = tl.minimum(k, VOCAB)
    logits_ptr += row * stride
    tokens, values, ranks, best, total = _survey(logits_ptr, own, taken, VOCAB, BLOCK, DEPTH)

    entry = tl.arange(0, BLOCK)
    values = tl.where(entry <= taken, values, -float("inf"))
    counts = tl.where(entry <= taken, ranks, 0).to(tl.float32)
    tallies_ptr += (row * (ENTRIES + 1) + entry) * 3
    tl.store(tallies_ptr, tokens.to(tl.float32), entry <= ENTRIES)
    tl.store(tallies_ptr + 1, tl.where(entry == ENTRIES, best, values), entry <= ENTRIES)
    tl.store(tallies_ptr + 2, tl.where(entry == ENTRIES, total, counts), entry <= ENTRIES)


@triton.jit
def _survey(logits_ptr, own, k, VOCAB: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr):
    """Tokens, logits and ranks, of `own` and then the k best; the largest logit; and the mass."""
    lane = tl.arange(0, LANES)
    lane_best = tl.full((LANES,), LOWEST, tl.float32)
    lane_sum = tl.zeros((LANES,), tl.float32)
    lane_rank = tl.zeros((LANES,), tl.int32)
    for start in tl.range(0, VOCAB, LANES, loop_unroll_factor=2):
        x = load_finite(logits_ptr, start + lane, VOCAB)
        # One of the two terms is always exp(0).
        smaller = tl.exp(-tl.abs(x - lane_best))
        lane_sum = tl.where(x > lane_best, lane_sum * smaller + 1.0, lane_sum + smaller)
        lane_best = tl.maximum(lane_best, x)
        lane_rank += (x >= own).to(tl.int32)
    best = tl.max(lane_best)
    total = tl.sum(lane_sum * tl.exp(lane_best - best))

    entry = tl.arange(0, BLOCK)
    tokens = tl.zeros((BLOCK,), tl.int32)
    values = tl.where(entry == 0, own, float("inf"))
    ranks = tl.zeros((BLOCK,), tl.int32)
    value = float("inf")
    token = -1
    kth = float("inf")
    # One more than k is taken, to see whether the last is tied with tokens that are left out.
    for place in range(1, tl.where(k > 0, k + 2, 0)):
        kth = value
        lane_best, value, token = take_best(logits_ptr, VOCAB, lane_best, value, token, DEPTH)
        tokens = tl.where(entry == place, token, tokens)
        values = tl.where(entry == place, value, values)
        ranks = tl.where(values == value, place, ranks)
    if (k > 0) & (value == kth):
        tied = tl.zeros((LANES,), tl.int32)
        for start in range(0, VOCAB, LANES):
            tied += (load_finite(logits_ptr, start + lane, VOCAB) >= kth).to(tl.int32)
        ranks = tl.where(values == kth, tl.sum(tied), ranks)
    ranks = tl.where(entry == 0, tl.sum(lane_rank), ranks)
    return tokens, values, ranks, best, total
