"""Paged attention, one sequence at a time."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from engine.kernels.attention import AttentionSpec, Layout
from engine.kernels.slot_table import SlotTable
from engine.kernels.staging import Staging

QUERIES_AT_ONCE = 256  # Bounds the matrix of scores.


class TorchAttention:
    name = "torch"
    capturable = False
    shares_prefixes = False

    def __init__(self, spec: AttentionSpec, table: SlotTable) -> None:
        self._spec = spec
        self._table = table
        self._runs: list[tuple[slice, int, int]] = []  # (tokens, slot, the last one's length)

    def plan(self, layout: Layout, staging: Staging) -> None:
        slots, positions = layout.slots, layout.positions
        breaks = np.flatnonzero((np.diff(slots) != 0) | (np.diff(positions) != 1)) + 1
        edges = sorted({*breaks.tolist(), *range(0, len(slots), QUERIES_AT_ONCE), len(slots)})
        self._runs = [
            (slice(start, end), int(slots[start]), int(positions[end - 1]) + 1)
            for start, end in pairwise(edges)
        ]

    def prepare(self) -> None:
        pass

    def run(self, layer: int, queries: Tensor, cache: Tensor) -> Tensor:
        out = torch.zeros_like(queries, memory_format=torch.contiguous_format)
        for tokens, slot, length in self._runs:
            pages = self._table.pages[slot, : -(-length // self._table.page_size)]
            keys, values = cache.index_select(1, pages).flatten(1, 2)[:, :length].float()
            out[tokens] = self._attend(queries[tokens].float(), keys, values, layer)
        return out

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, layer: int) -> Tensor:
        """The queries are those of the last positions; keys are [length, kv_heads, head_dim]."""
        spec, window = self._spec, self._spec.windows[layer]
        grouped = queries.unflatten(1, (spec.kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * spec.scale
        if spec.cap is not None:
            scores = spec.cap * torch.tanh(scores / spec.cap)
        if len(queries) > 1 or window is not None:
            positions = torch.arange(len(keys), device=keys.device)
            back = positions[-len(queries) :, None] - positions
            scores.masked_fill_((back < 0) | (back >= (window or len(keys))), -torch.inf)
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1, 2)
