"""Paged attention, one sequence at a time."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from engine.arithmetic import ceil_div
from engine.kernels.attention import AttentionSetup, Layout
from engine.kernels.slot_table import SlotTable
from engine.kernels.staging import Staging

QUERIES_AT_ONCE = 256  # Bounds the matrix of scores.


class TorchAttention:
    name = "torch"
    capturable = False
    shares_prefixes = False

    def __init__(self, setup: AttentionSetup, table: SlotTable) -> None:
        self._setup = setup
        self._table = table
        self._runs: list[tuple[slice, int, int]] = []  # (tokens, slot, the last one's length)

    def plan(self, layout: Layout, staging: Staging) -> None:
        slots = layout.slots
        positions = layout.positions
        breaks = np.flatnonzero((np.diff(slots) != 0) | (np.diff(positions) != 1)) + 1
        edges = sorted({*breaks.tolist(), *range(0, len(slots), QUERIES_AT_ONCE), len(slots)})
        self._runs = [
            (slice(start, end), int(slots[start]), int(positions[end - 1]) + 1)
            for start, end in pairwise(edges)
        ]

    def prepare(self) -> None:
        pass

    def run(
        self, group: int, cache: Tensor, queries: Tensor, kv_scales: Tensor | None = None
    ) -> Tensor:
        out = torch.zeros_like(queries, memory_format=torch.contiguous_format)
        for tokens, slot, length in self._runs:
            first_query = length - (tokens.stop - tokens.start)
            first_key = max(first_query + 1 - (self._setup.window or length), 0)
            seen = self._read(group, cache, slot, first_key, length)
            keys, values = seen if kv_scales is None else seen * kv_scales[:, None, :, None]
            out[tokens] = self._attend(queries[tokens].float(), keys, values)
        return out

    def _read(self, group: int, cache: Tensor, slot: int, start: int, end: int) -> Tensor:
        """Both planes of some of a slot's positions: [2, end - start, ...] float32."""
        size = self._table.page_size
        pages = self._table.pages[group][slot, start // size : ceil_div(end, size)]
        held = cache.index_select(1, pages).flatten(1, 2)
        return held[:, start % size :][:, : end - start].float()

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, unread: Tensor | None = None
    ) -> Tensor:
        """The queries are those of the last positions; keys are [length, kv_heads, head_dim]."""
        setup = self._setup
        grouped = queries.unflatten(1, (setup.kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * setup.scale
        if setup.cap is not None:
            scores = setup.cap * torch.tanh(scores / setup.cap)
        if len(queries) > 1:
            positions = torch.arange(len(keys), device=keys.device)
            back = positions[-len(queries) :, None] - positions
            scores.masked_fill_((back < 0) | (back >= (setup.window or len(keys))), -torch.inf)
        if unread is not None:  # [queries, length]
            scores.masked_fill_(unread, -torch.inf)
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1, 2)
