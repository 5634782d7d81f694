"""A causal convolution over runs of tokens, whose earlier inputs are in their states.

Its work is spans of a run's tokens. Only a run's first span reads the source, so that one also does
all the run's writes, and no other program races it for a state that is updated in place.
"""

import triton
import triton.language as tl

from engine.kernels.gpu.overlap import await_inputs
from engine.kernels.gpu.state_rows import POOL_NUMBERS, ROW, if_any, locate, read_run, read_stop

SPAN = tl.constexpr(6)  # The entry of its run, and then its own first and end token.


@triton.jit(do_not_specialize=POOL_NUMBERS)
def convolve(
    x_ptr, x_stride, taps_ptr, bias_ptr, out_ptr, spans_ptr, stops_ptr,
    pool_ptr, pages_ptr, pool_pages, first_row,
    PLANES: tl.constexpr, TOGETHER: tl.constexpr, STATE_PAGES: tl.constexpr,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, REACH_UP: tl.constexpr,
    ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one row's worth of channels, ROWS tokens at a time."""
    reach: tl.constexpr = (TAPS - 1) * DILATION
    rows_a_token: tl.constexpr = (CHANNELS + ROW - 1) // ROW
    channel = tl.program_id(0) * ROW + tl.arange(0, ROW)[None, :]
    is_channel = channel < CHANNELS
    first_row += tl.program_id(0)
    x_ptr += channel
    taps_ptr += channel * TAPS
    for span in range(tl.program_id(1), tl.load(spans_ptr), tl.num_programs(1)):
        entry_ptr = spans_ptr + (span + 1) * SPAN
        first, source, first_stop, end_stop = read_run(entry_ptr, -1)
        start = tl.load(entry_ptr + 4)
        end = tl.load(entry_ptr + 5)
        # From here on, tokens go ROWS at a time, and reach no further back than the run.
        middle = end if ROWS == 1 else tl.minimum(tl.maximum(start, first + reach), end)
        await_inputs(OVERLAP)
        for at in range(start, middle):
            token = at + tl.arange(0, 1)[:, None]
            total = tl.zeros((1, ROW), tl.float32)
            for tap in tl.static_range(TAPS):
                x = _inputs(
                    x_ptr, x_stride, token - reach + tap * DILATION, is_channel, first, source,
                    pool_ptr, pages_ptr, pool_pages, first_row, PLANES, TOGETHER, STATE_PAGES,
                    reach, rows_a_token,
                )  # fmt: skip
                total += x * tl.load(taps_ptr + tap, is_channel).to(tl.float32)
            _finish(total, bias_ptr, out_ptr, token, channel, is_channel, CHANNELS)
        if ROWS > 1:
            for at in range(middle, end, ROWS):
                tokens = at + tl.arange(0, ROWS)[:, None]
                live = (tokens < end) & is_channel
                cells = x_ptr + (tokens - reach).to(tl.int64) * x_stride
                totals = tl.zeros((ROWS, ROW), tl.float32)
                for tap in tl.static_range(TAPS):
                    seen = tl.load(cells + tap * DILATION * x_stride, live, 0.0).to(tl.float32)
                    totals += seen * tl.load(taps_ptr + tap, is_channel).to(tl.float32)
                _finish(totals, bias_ptr, out_ptr, tokens, channel, live, CHANNELS)

        back = tl.arange(0, REACH_UP)[:, None]
        kept = (back < reach) & is_channel
        for stop in range(first_stop, tl.where(start == first, end_stop, first_stop)):
            _, until, state = read_stop(stops_ptr, stop)
            tail = _inputs(
                x_ptr, x_stride, until - reach + back, kept, first, source,
                pool_ptr, pages_ptr, pool_pages, first_row, PLANES, TOGETHER, STATE_PAGES,
                reach, rows_a_token,
            )  # fmt: skip
            row = first_row + back * rows_a_token
            new = locate(state, row, pool_ptr, pages_ptr, pool_pages, PLANES, TOGETHER, STATE_PAGES)
            tl.debug_barrier()  # Other threads may still be reading what this one overwrites.
            tl.store(new + tl.arange(0, ROW)[None, :], tail, if_any(state, kept))
    await_inputs(OVERLAP)


@triton.jit
def _inputs(
    x_ptr, x_stride, token, live, first, source, pool_ptr, pages_ptr, pool_pages, first_row,
    PLANES: tl.constexpr, TOGETHER: tl.constexpr, STATE_PAGES: tl.constexpr,
    REACH: tl.constexpr, ROWS_A_TOKEN: tl.constexpr,
):  # fmt: skip
    """Those before the run's `first` token come from its source."""
    row = first_row + tl.minimum(token - first + REACH, REACH) * ROWS_A_TOKEN
    old = locate(source, row, pool_ptr, pages_ptr, pool_pages, PLANES, TOGETHER, STATE_PAGES)
    held = tl.load(old + tl.arange(0, ROW)[None, :], if_any(source, live & (token < first)), 0.0)
    return held + tl.load(x_ptr + token.to(tl.int64) * x_stride, live & (token >= first), 0.0)


@triton.jit
def _finish(total, bias_ptr, out_ptr, token, channel, live, CHANNELS: tl.constexpr):
    if bias_ptr is not None:
        total += tl.load(bias_ptr + channel, channel < CHANNELS).to(tl.float32)
    tl.store(out_ptr + token.to(tl.int64) * CHANNELS + channel, total * tl.sigmoid(total), live)
