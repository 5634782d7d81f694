"""Lays a step's rows out as tokens, in the order that attention wants."""

import numpy as np

from engine.kernels.attention import Layout
from engine.protocol.steps import Step
from engine.runtime.shapes import Shapes
from engine.runtime.sharing import Sharing

SHORT_RUN = 9  # Up to this many tokens, the decode kernel does a run sooner than the prefill's.


def spread(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each start counted up `counts` times: ([5, 9], [2, 1]) gives [5, 6, 9]."""
    ends = np.cumsum(counts)
    return np.repeat(starts - ends + counts, counts) + np.arange(counts.sum())


def lay_out(step: Step, shapes: Shapes, sharing: Sharing | None) -> tuple[Layout, np.ndarray]:
    """The layout, and the index in it of each row's first token."""
    short = step.counts <= SHORT_RUN
    if step.counts[short].sum() > shapes.max_decodes:
        short = step.counts == 1
    # The longest decodes start first, so that the kernel doesn't end on one of them alone.
    order = np.argsort(np.where(short, -step.starts, 1), kind="stable")
    counts = step.counts[order]
    short_rows = int(short.sum())
    first_tokens = np.empty_like(order)
    first_tokens[order] = np.cumsum(counts) - counts
    slots = np.repeat(step.slots[order], counts)
    positions = spread(step.starts[order], counts)
    prefill_counts = counts[short_rows:]
    decodes = len(slots) - int(prefill_counts.sum())
    shared = sharing.find(slots[:decodes], positions[:decodes]) if sharing else []
    shape = shapes.fit(len(slots), decodes, len(prefill_counts), shares=bool(shared))
    shared = shared if shape.shares else []
    has_graph = shapes.has_graph(shape)
    layout = Layout(shape, slots, positions, decodes, prefill_counts, shared, has_graph=has_graph)
    return layout, first_tokens
