"""Paged attention, one sequence at a time."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from engine.arithmetic import ceil_div
from engine.kernels.attention import NOTHING_LEARNED, AttentionSetup, Layout, Learned
from engine.kernels.slot_table import SlotTable
from engine.kernels.staging import Staging
from engine.protocol.spec import BlockPattern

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

    def plan_on_device(self, slots: Tensor, positions: Tensor) -> None:
        decodes = enumerate(zip(slots.tolist(), positions.tolist(), strict=True))
        self._runs = [(slice(at, at + 1), slot, position + 1) for at, (slot, position) in decodes]

    def prepare(self) -> None:
        pass

    def run(
        self, group: int, cache: Tensor, queries: Tensor, learned: Learned = NOTHING_LEARNED
    ) -> Tensor:
        out = queries.new_zeros(*queries.shape[:2], self._setup.value_dim)
        for tokens, slot, length in self._runs:
            first_query = length - (tokens.stop - tokens.start)
            first_key = max(first_query + 1 - (self._setup.window or length), 0)
            seen = self._read(group, cache, slot, first_key, length)
            keys, values = self._keys_and_values(seen, learned)
            out[tokens] = self._attend(queries[tokens].float(), keys, values, learned)
        return out

    def _read(self, group: int, cache: Tensor, slot: int, start: int, end: int) -> Tensor:
        """Both planes of some of a slot's positions: [2, end - start, ...] float32."""
        size = self._table.page_size
        pages = self._table.pages[group][slot, start // size : ceil_div(end, size)]
        held = cache.index_select(1, pages).flatten(1, 2)
        return held[:, start % size :][:, : end - start].float()

    def _keys_and_values(self, planes: Tensor, learned: Learned) -> tuple[Tensor, Tensor]:
        if learned.kv_scales is not None:
            planes = planes * learned.kv_scales[:, None, :, None]
        if not (latent := self._setup.latent):
            return planes[0], planes[1]
        latents, rotated = planes.tensor_split([latent // 2], dim=-1)
        keys = torch.cat([*latents, *rotated], dim=-1)
        return keys, keys[..., :latent]

    def _attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        learned: Learned,
        unread: Tensor | None = None,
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
        if setup.pattern:
            scores.masked_fill_(self._outside(setup.pattern, scores), -torch.inf)
        weights = scores.softmax(-1)
        if learned.sinks is not None:  # This is the share of a softmax that a sink leaves.
            sinks = learned.sinks.view(setup.kv_heads, -1, 1, 1)
            weights *= (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
        return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)

    def _outside(self, pattern: BlockPattern, scores: Tensor) -> Tensor:
        """Which of the scores it leaves out. Their keys begin at position 0."""
        kv_heads, _, queries, length = scores.shape
        blocks = torch.arange(length, device=scores.device) // pattern.size
        heads = self._setup.first_head + torch.arange(self._setup.heads, device=scores.device)
        is_old = blocks[-queries:, None] - blocks >= pattern.latest
        phases = heads.view(kv_heads, -1, 1, 1) * pattern.head_step + 1
        return is_old & ((blocks + phases) % pattern.stride != 0)
