"""Sparse attention and its indexer, one sequence at a time."""

import torch
from torch import Tensor

from engine.kernels.attention import NOTHING_LEARNED, AttentionSetup, Learned
from engine.kernels.packed import wide
from engine.kernels.reference.attention import TorchAttention
from engine.kernels.reference.layers import norm, rotate
from engine.kernels.slot_table import SlotTable
from engine.kernels.sparse_attention import IndexerInputs


class TorchSparseAttention(TorchAttention):
    def __init__(self, setup: AttentionSetup, table: SlotTable) -> None:
        super().__init__(setup, table)
        assert setup.indexer is not None
        self._indexer = setup.indexer

    def select(self, group: int, index: Tensor, inputs: IndexerInputs) -> Tensor:
        spec = self._indexer
        width = (spec.heads + 1) * spec.head_dim
        heads = inputs.projected[:, :width].unflatten(1, (-1, spec.head_dim))  # The key is last.
        queries = _placed(heads[:, :-1], inputs.query_norm, inputs.rope_rows, inputs)
        _write(index, inputs.locations, heads[:, -1])
        for run in self._runs:
            self._finish_bundles(group, index, inputs, *run)
        chosen = inputs.locations.new_zeros(len(queries), spec.kept + 1)
        for tokens, slot, length in self._runs:
            keys = self._keys(group, index, slot, 0, length)[spec.bundle - 1 :: spec.bundle]
            chosen[tokens] = self._choose(queries[tokens].float(), keys, length)
        return chosen

    def run(
        self,
        group: int,
        cache: Tensor,
        queries: Tensor,
        learned: Learned = NOTHING_LEARNED,
        chosen: Tensor | None = None,
    ) -> Tensor:
        assert chosen is not None
        size = self._indexer.bundle
        out = torch.zeros_like(queries, memory_format=torch.contiguous_format)
        for tokens, slot, length in self._runs:
            keys, values = self._keys_and_values(self._read(group, cache, slot, 0, length), learned)
            bundles = length // size + 1
            unread = chosen.new_ones(tokens.stop - tokens.start, bundles, dtype=torch.bool)
            unread.scatter_(1, chosen[tokens].long(), value=False)
            unread = unread.repeat_interleave(size, dim=1)[:, :length]
            out[tokens] = self._attend(queries[tokens].float(), keys, values, learned, unread)
        return out

    def _keys(self, group: int, index: Tensor, slot: int, start: int, end: int) -> Tensor:
        return torch.cat(self._read(group, index, slot, start, end).unbind(), dim=1)

    def _finish_bundles(
        self,
        group: int,
        index: Tensor,
        inputs: IndexerInputs,
        tokens: slice,
        slot: int,
        length: int,
    ) -> None:
        """Those whose last token is in this run."""
        size = self._indexer.bundle
        first = length - (tokens.stop - tokens.start)
        start = first // size * size
        end = length // size * size
        lasts = slice(tokens.start + start + size - 1 - first, tokens.stop, size)
        if start < end:
            means = self._keys(group, index, slot, start, end).unflatten(0, (-1, size)).mean(1)
            rope_rows = inputs.rope_rows[lasts] - (size - 1)
            keys = _placed(means.to(index.dtype)[:, None], inputs.key_norm, rope_rows, inputs)
            _write(index, inputs.locations[lasts], keys[:, 0])

    def _choose(self, queries: Tensor, keys: Tensor, length: int) -> Tensor:
        """The queries are those of the last positions. A short row repeats its last bundle."""
        spec = self._indexer
        device = queries.device
        positions = torch.arange(length - len(queries), length, device=device)
        finished = (positions[:, None] + 1) // spec.bundle  # [tokens, 1]: whole bundles up to each
        scores = queries.new_zeros(len(queries), len(keys))
        for head in queries.unbind(1):
            scores += (head @ keys.T).relu()
        scores.masked_fill_(torch.arange(len(keys), device=device) >= finished, -torch.inf)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : spec.kept]
        chosen = finished.repeat(1, spec.kept + 1)
        chosen[:, : best.shape[1]] = best.sort().values.minimum(finished)
        return chosen


def _placed(heads: Tensor, weight: Tensor, rope_rows: Tensor, inputs: IndexerInputs) -> Tensor:
    """[tokens, heads, head_dim], normalised and rotated."""
    normed = wide(norm(heads, weight, None, inputs.eps, "rms_plus_one"))
    return rotate(normed, inputs.rope_table[rope_rows, None])


def _write(index: Tensor, locations: Tensor, keys: Tensor) -> None:
    page_size = index.shape[2]
    index[:, locations // page_size, locations % page_size] = torch.stack(keys.chunk(2, dim=1))
