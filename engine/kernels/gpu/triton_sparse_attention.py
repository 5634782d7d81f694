"""Sparse attention on Triton. A token early enough to read everything runs on the dense kernels.

Grids follow a batch's shape, and loops each token's own position. So inside a graph, a short
context pays for a few launches that find no work. Scores are held for a turn's tokens at a time.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.arithmetic import ceil_div, enumerate_parts, next_power_of_2, round_up
from engine.kernels.attention import NOTHING_LEARNED, AttentionSetup, Layout, Learned
from engine.kernels.gpu import indexer, paged, paged_sparse
from engine.kernels.gpu.attention_tiles import (
    FEW_TOKENS_MERGE,
    AttentionTile,
    attention_card,
    block_for,
    choose_tiles,
)
from engine.kernels.gpu.card import LEAST_DOT, Card
from engine.kernels.gpu.overlap import overlapped
from engine.kernels.gpu.triton_attention import TritonAttention
from engine.kernels.slot_table import SlotTable
from engine.kernels.sparse_attention import IndexerInputs
from engine.kernels.staging import Staging
from engine.protocol.spec import IndexerSpec

SCORES_BYTES = 256 << 20  # 1,024 tokens a turn, at 262,144 positions in bundles of 4.
PICKED_AT_ONCE = 2048
PROGRAMS_A_PROCESSOR = 2


class TritonSparseAttention:
    name = "Triton"
    capturable = True
    shares_prefixes = False

    def __init__(
        self, setup: AttentionSetup, table: SlotTable, deterministic: bool = False
    ) -> None:
        assert setup.indexer is not None
        device = table.rows.device
        card = attention_card(device)
        self._setup = setup
        self._indexer = setup.indexer
        self._table = table
        self._deterministic = deterministic
        self._dense = TritonAttention(setup, table, deterministic)
        self._programs = PROGRAMS_A_PROCESSOR * card.processors
        self._tile, _ = choose_tiles(setup, card, deterministic=False)
        self._score_tile = _score_tile(setup.indexer, setup.dtype, card)
        bundles = max(table.max_length // setup.indexer.bundle, 1)
        self._picked_at_once = min(PICKED_AT_ONCE, next_power_of_2(bundles))
        width = round_up(bundles, self._picked_at_once)
        row_bytes = width * torch.float32.itemsize
        turn_tokens = min(max(SCORES_BYTES // row_bytes, 1), setup.max_tokens)
        self._scores = torch.empty(turn_tokens, width, dtype=torch.float32, device=device)

    def plan(self, layout: Layout, staging: Staging) -> None:
        shape = layout.shape
        chooses = layout.positions >= self._indexer.dense_length
        # At position 0 a token costs the dense kernels next to nothing. Its result is overwritten.
        early = np.where(chooses, 0, layout.positions)
        self._dense.plan(
            replace(layout, shape=shape._replace(shares=False), positions=early), staging
        )
        self._slots = staging.put(layout.slots, shape.tokens, fill=self._table.padding_slot)
        self._positions = staging.put(layout.positions, shape.tokens)
        self._plan_scores(layout, np.flatnonzero(chooses), staging)
        self._plan_pieces(shape.tokens, chooses, staging)

    def prepare(self) -> None:
        pass

    def select(self, group: int, index: Tensor, inputs: IndexerInputs) -> Tensor:
        spec = self._indexer
        table = self._table
        tile = self._score_tile
        projected = inputs.projected
        tokens = len(projected)
        turn_tokens = len(self._scores)
        overlap = overlapped(projected.device)
        sizes: dict[str, Any] = {
            "HEADS": spec.heads,
            "DIM": spec.head_dim,
            "BLOCK": block_for(spec.head_dim),
            "PAGE": table.page_size,
            "PAGE_STRIDE": index.stride(1),
            **overlap,
        }
        memory = projected, projected.stride(0), index, index.stride(0)
        places = table.pages[group], table.width, self._slots, self._positions
        rope = inputs.rope_table, inputs.rope_rows
        rotary = inputs.rope_table.shape[1]
        heads_up = next_power_of_2(spec.heads)
        scores = self._scores, self._scores.stride(0)
        chosen = self._slots.new_empty(tokens, spec.kept + 1)

        indexer.store_keys[(tokens,)](
            *memory, inputs.locations, *rope, inputs.query_norm, inputs.eps,
            HEADS_UP=heads_up, ROTARY=rotary, **sizes,
        )  # fmt: skip
        indexer.finish_bundles[(tokens,)](
            *memory, *places, *rope, inputs.key_norm, inputs.eps,
            BUNDLE=spec.bundle, ROTARY=rotary, num_warps=1, **sizes,
        )  # fmt: skip
        for turn, first in enumerate(range(0, tokens, turn_tokens)):
            indexer.score_bundles[(self._programs,)](
                *memory, *places, self._items, self._first_items, turn, *scores,
                TURN_TOKENS=turn_tokens, HEADS_UP=heads_up, BUNDLE=spec.bundle, ROWS=tile.rows,
                KEYS=tile.keys, num_warps=tile.warps, num_stages=tile.stages, **sizes,
            )  # fmt: skip
            indexer.pick_bundles[(min(tokens - first, turn_tokens),)](
                *scores, self._positions, turn, chosen, TURN_TOKENS=turn_tokens,
                BUNDLE=spec.bundle, KEPT=spec.kept, BLOCK=self._picked_at_once,
                num_warps=8, **overlap,
            )  # fmt: skip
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
        setup = self._setup
        table = self._table
        tile = self._tile
        tokens = len(queries)
        block = block_for(setup.head_dim)
        overlap = overlapped(queries.device)
        pieces = piece_weights = None
        if self._first_pieces is not None:
            piece_weights = self._scores.new_empty(tokens * self._pieces, setup.heads)
            pieces = self._scores.new_empty(*piece_weights.shape, setup.head_dim)

        out = self._dense.run(group, cache, queries, learned)
        paged_sparse.attend_chosen[tokens * setup.kv_heads, self._pieces](
            queries, queries.stride(0), cache[0], cache[1], learned.kv_scales, out,
            table.pages[group], table.width, self._slots, self._positions, chosen,
            self._first_pieces, pieces, piece_weights, self._piece_keys, setup.scale,
            BUNDLE=self._indexer.bundle, KEPT=self._indexer.kept, KV_HEADS=setup.kv_heads,
            GROUP=setup.heads // setup.kv_heads, DIM=setup.head_dim, BLOCK=block,
            PAGE=table.page_size, PAGE_STRIDE=cache.stride(1), ROWS=tile.rows, KEYS=tile.keys,
            num_warps=tile.warps, num_stages=tile.stages, **overlap,
        )  # fmt: skip
        if self._first_pieces is not None:
            merged = FEW_TOKENS_MERGE
            paged.merge[tokens, ceil_div(setup.heads, merged.heads)](
                out, self._first_pieces, pieces, piece_weights,
                HEADS=setup.heads, MERGED_HEADS=merged.heads, DIM=setup.head_dim, BLOCK=block,
                AT_ONCE=merged.pieces, num_warps=merged.warps, **overlap,
            )  # fmt: skip
        return out

    def _plan_scores(self, layout: Layout, tokens: np.ndarray, staging: Staging) -> None:
        """Cut the tokens that choose into items, none of which spans two sequences or turns."""
        turn_tokens = len(self._scores)
        size = self._score_tile.rows // next_power_of_2(self._indexer.heads)
        begins = tokens % turn_tokens == 0
        begins[:1] = True
        begins[1:] |= np.diff(layout.slots[tokens]) != 0
        begins[1:] |= np.diff(layout.positions[tokens]) != 1
        starts = np.flatnonzero(begins)
        counts = np.diff(starts, append=len(tokens))
        run, part = enumerate_parts(ceil_div(counts, size))
        firsts = tokens[starts[run]] + part * size
        items = np.column_stack([firsts, np.minimum(counts[run] - part * size, size)])
        turns = ceil_div(layout.shape.tokens, turn_tokens)
        self._items = staging.put(items, layout.shape.tokens * indexer.ITEM.value)
        self._first_items = staging.put(np.searchsorted(firsts, np.arange(turns + 1) * turn_tokens))

    def _plan_pieces(self, tokens: int, chooses: np.ndarray, staging: Staging) -> None:
        """Few tokens would leave the card idle, so their keys are cut (flash decoding)."""
        most_keys = self._indexer.dense_length
        uncut_programs = tokens * self._setup.kv_heads
        wanted = 1 if self._deterministic else max(self._programs // uncut_programs, 1)
        self._piece_keys = round_up(ceil_div(most_keys, wanted), self._tile.keys)
        self._pieces = ceil_div(most_keys, self._piece_keys)
        self._first_pieces = None
        if self._pieces > 1:
            ends = np.concatenate([[0], np.cumsum(chooses) * self._pieces])
            self._first_pieces = staging.put(ends, tokens + 1, fill=ends[-1])


def _score_tile(spec: IndexerSpec, dtype: torch.dtype, card: Card) -> AttentionTile:
    """Its rows are tokens times heads. Decodes and prefills share it, and so score alike."""
    heads = next_power_of_2(spec.heads)
    key_bytes = next_power_of_2(spec.head_dim) * dtype.itemsize
    if card.is_hopper and key_bytes <= 512:
        keys = 128 if key_bytes <= 256 else 64
        return AttentionTile(max(heads, 64), keys, warps=4, stages=2)
    least_rows = 32 if key_bytes <= 256 else LEAST_DOT
    return AttentionTile(max(heads, least_rows), keys=32, warps=4, stages=1)
