"""Finds the runs of a step for which latent attention is quicker on expanded keys and values."""

from dataclasses import replace

import numpy as np

from engine.arithmetic import ceil_div
from engine.kernels.attention import Layout, LongRun
from engine.kernels.slot_table import SlotTable

LEAST_RUN = 1024  # A shorter one saves less than its launches cost.
# Heads times context. It bounds the memory, so a long context is expanded a few heads at a time.
MOST_EXPANDED = 1 << 17
LEAST_QUERIES = 8192  # Of those heads together. Fewer would leave most of the card idle.


def set_long_runs_aside(
    layout: Layout, table: SlotTable, heads: int
) -> tuple[Layout, list[LongRun]]:
    """A latent model's layers are all alike, so it has one cache group."""
    counts = layout.prefill_counts
    ends = layout.decodes + np.cumsum(counts)
    lengths = layout.positions[ends - 1] + 1
    at_once = np.minimum(MOST_EXPANDED // lengths, heads)
    are_long = (counts >= LEAST_RUN) & (at_once * counts >= LEAST_QUERIES)
    runs = []
    for count, end, length, some in np.stack([counts, ends, lengths, at_once], 1)[
        are_long
    ].tolist():
        pages = table.pages[0][int(layout.slots[end - 1]), : ceil_div(length, table.page_size)]
        runs.append(LongRun(slice(end - count, end), length, pages, heads_at_once=some))
    return replace(layout, skipped=are_long), runs
