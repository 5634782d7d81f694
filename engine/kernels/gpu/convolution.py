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
    column = tl.arange(0, ROW)[None, :]
    channel = tl.program_id(0) * ROW + column
    is_channel = channel < CHANNELS
    first_row += tl.program_id(0)
    x_ptr += channel
    for span in range(tl.program_id(1), tl.load(spans_ptr), tl.num_programs(1)):
        entry_ptr = spans_ptr + (span + 1) * SPAN
        first, source, first_stop, end_stop = read_run(entry_ptr, -1)
        start = tl.load(entry_ptr + 4)
        end = tl.load(entry_ptr + 5)
        await_inputs(OVERLAP)
        for at in range(start, end, ROWS):
            token = at + tl.arange(0, ROWS)[:, None]
            live = (token < end) & is_channel
            total = tl.zeros((ROWS, ROW), tl.float32)
            for tap in tl.static_range(TAPS):
                seen = token - reach + tap * DILATION
                x = tl.load(x_ptr + seen.to(tl.int64) * x_stride, live & (seen >= first), 0.0)
                x = x.to(tl.float32)
                if ROWS == 1 or at - reach < first:
                    row = first_row + tl.minimum(seen - first + reach, reach) * rows_a_token
                    held = locate(
                        source, row, pool_ptr, pages_ptr, pool_pages, PLANES, TOGETHER, STATE_PAGES
                    )
                    x += tl.load(held + column, if_any(source, live & (seen < first)), 0.0)
                total += x * tl.load(taps_ptr + channel * TAPS + tap, is_channel).to(tl.float32)
            if bias_ptr is not None:
                total += tl.load(bias_ptr + channel, is_channel).to(tl.float32)
            cells = out_ptr + token.to(tl.int64) * CHANNELS + channel
            tl.store(cells, total * tl.sigmoid(total), live)

        back = tl.arange(0, REACH_UP)[:, None]
        kept = (back < reach) & is_channel
        for stop in range(first_stop, tl.where(start == first, end_stop, first_stop)):
            until, state = read_stop(stops_ptr, stop)
            last = until - reach + back
            old_row = first_row + tl.minimum(last - first + reach, reach) * rows_a_token
            old = locate(
                source, old_row, pool_ptr, pages_ptr, pool_pages, PLANES, TOGETHER, STATE_PAGES
            )
            new_row = first_row + back * rows_a_token
            new = locate(
                state, new_row, pool_ptr, pages_ptr, pool_pages, PLANES, TOGETHER, STATE_PAGES
            )
            tail = tl.load(old + column, if_any(source, kept & (last < first)), 0.0)
            tail += tl.load(x_ptr + last.to(tl.int64) * x_stride, kept & (last >= first), 0.0)
            tl.debug_barrier()  # Other threads may still be reading what this one overwrites.
            tl.store(new + column, tail, if_any(state, kept))
    await_inputs(OVERLAP)
