"""How the recurrent kernels find their work, and the rows of a state in the pool.

Their work comes in tables, which begin with a header that holds the number of entries. A grid is
sized for a batch's shape, and its programs take entries in turn.
"""

from typing import Any

import triton
import triton.language as tl

from engine.kernels.recurrence import StatePool
from engine.protocol import spec

ROW = tl.constexpr(spec.STATE_ROW)
RUN = tl.constexpr(4)  # first token, source, first stop, end of its stops
STOP = tl.constexpr(3)  # first and end token since the stop before, state
POOL_NUMBERS = ["pool_pages", "first_row"]  # They vary, and no kernel gains from knowing them.


def pool_arguments(pool: StatePool, first_row: int) -> tuple[Any, ...]:
    planes, pages, together, _ = pool.rows.shape
    return pool.rows, pool.pages, pages, first_row, planes, together, pool.pages.shape[1]


@triton.jit
def locate(
    state, row, pool_ptr, pages_ptr, pool_pages,
    PLANES: tl.constexpr, TOGETHER: tl.constexpr, STATE_PAGES: tl.constexpr,
):  # fmt: skip
    """Where rows of a state begin. Those of no state are somewhere, and must not be touched."""
    piece = row // TOGETHER
    place = tl.minimum(piece // PLANES, STATE_PAGES - 1)
    page = tl.load(pages_ptr + tl.maximum(state, 0) * STATE_PAGES + place)
    piece_in_pool = (piece % PLANES).to(tl.int64) * pool_pages + page
    return pool_ptr + (piece_in_pool * TOGETHER + row % TOGETHER) * ROW


@triton.jit
def if_any(state, mask):
    """The mask, or nothing for `NO_STATE`."""
    return mask & (tl.broadcast_to(state, mask.shape) >= 0)


@triton.jit
def read_run(runs_ptr, run):
    runs_ptr += (run + 1) * RUN
    return tl.load(runs_ptr), tl.load(runs_ptr + 1), tl.load(runs_ptr + 2), tl.load(runs_ptr + 3)


@triton.jit
def read_stop(stops_ptr, stop):
    stops_ptr += stop * STOP
    return tl.load(stops_ptr), tl.load(stops_ptr + 1), tl.load(stops_ptr + 2)
