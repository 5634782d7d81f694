"""Takes a row's largest logits one at a time, with no sort.

The row is read as a table of LANES columns. One pass finds each column's best; after that, taking
the next largest only reads one column again.
"""

import triton
import triton.language as tl

LANES = tl.constexpr(4096)
LOWEST = tl.constexpr(-3e38)  # Stands for minus infinity, which marks what is absent or taken.


@triton.jit
def load_finite(row_ptr, at, vocab):
    x = tl.load(row_ptr + at, at < vocab, 0.0)
    return tl.where(at < vocab, tl.where(x < LOWEST, LOWEST, x), -float("inf"))


@triton.jit
def take_best(row_ptr, vocab, lane_best, last_value, last_token, DEPTH: tl.constexpr):
    """Returns the new `lane_best`, and the best value and token after the last taken."""
    value, lane = tl.max(lane_best, 0, return_indices=True)
    tokens = lane + tl.arange(0, DEPTH) * LANES
    column = load_finite(row_ptr, tokens, vocab)
    # Equal values of one column are taken in a row, from the top down.
    repeated = (value == last_value) & (last_token % LANES.value == lane)
    ties = (column == value) & (tokens > tl.where(repeated, last_token, -1))
    token = tl.min(tl.where(ties, tokens, 2**30))
    left = (column < value) | (ties & (tokens > token))
    successor = tl.max(tl.where(left, column, -float("inf")))
    return tl.where(tl.arange(0, LANES) == lane, successor, lane_best), value, token


def depth_of(vocab: int) -> int:
    return max(triton.next_power_of_2(triton.cdiv(vocab, LANES.value)), 2)
