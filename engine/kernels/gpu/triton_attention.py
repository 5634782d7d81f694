"""Attention on Triton: any head size, no nvcc, shared prefixes read once, and determinism.

Long decodes are cut into pieces that are merged afterwards (flash decoding), and a shared prefix is
one more piece (cascade attention).
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engine.arithmetic import ceil_div, enumerate_parts, round_up
from engine.kernels.attention import LEAST_SHARERS, NOTHING_LEARNED, AttentionSetup, Layout, Learned
from engine.kernels.gpu import paged
from engine.kernels.gpu.attention_tiles import (
    LIGHT_BATCHES,
    LIGHT_TILE,
    AttentionTile,
    attention_card,
    block_for,
    choose_tiles,
    merge_tile,
    suits_light_tile,
    with_head_groups,
)
from engine.kernels.gpu.overlap import overlapped
from engine.kernels.slot_table import SlotTable
from engine.kernels.staging import Staging

ITEM = paged.ITEM.value
WHOLE = paged.WHOLE.value
NO_WINDOW = 2**30
PROGRAMS_A_PROCESSOR = 4  # Long decodes are cut until there are about this many.
SHARED_PROGRAMS_A_PROCESSOR = 2
MOST_BLIND_CUTS = 32  # Of a decode whose length the host doesn't know.


@dataclass(frozen=True, slots=True)
class Launch:
    tile: AttentionTile
    items: Tensor  # [items * ITEM] int32, laid out as `paged.ITEM` says
    is_decode: bool = False
    members: Tensor | None = None  # [decodes] int32: the tokens that share prefixes, by prefix


class TritonAttention:
    name = "Triton"
    capturable = True

    def __init__(
        self, setup: AttentionSetup, table: SlotTable, deterministic: bool = False
    ) -> None:
        device = table.rows.device
        card = attention_card(device)
        processors = card.processors
        setup = with_head_groups(setup, card)
        self.shares_prefixes = not deterministic and setup.window is None
        self.decode_tile, self.prefill_tile = choose_tiles(setup, card, deterministic=deterministic)
        self._has_light_tile = not deterministic and suits_light_tile(setup, card)
        self._setup = setup
        self._table = table
        self._deterministic = deterministic
        self._skips_masks = not (deterministic or setup.window or setup.pattern)
        self._window = setup.window or NO_WINDOW
        self._heads_a_kv_head = setup.heads // setup.kv_heads
        self._tile_tokens = self.prefill_tile.rows // self._heads_a_kv_head
        self._extra_items = ceil_div(PROGRAMS_A_PROCESSOR * processors, setup.kv_heads)
        self._shared_items = max(SHARED_PROGRAMS_A_PROCESSOR * processors // setup.kv_heads, 1)
        own_pieces = setup.max_decodes + self._extra_items
        shared_pieces = setup.max_decodes + self._shared_items * self._tile_tokens
        shape = own_pieces + shared_pieces, setup.heads
        self._pieces = torch.empty(*shape, setup.value_dim, dtype=torch.float32, device=device)
        self._piece_weights = self._pieces.new_empty(shape)
        self._launches: list[Launch] = []
        self._first_pieces: Tensor | None = None  # [decodes + 1] Where each token's pieces begin.

    def plan(self, layout: Layout, staging: Staging) -> None:
        self._positions = staging.put(layout.positions, layout.shape.tokens)
        self._launches = []
        self._first_pieces = None
        if layout.shape.prefills:
            self._plan_prefills(layout, staging)
        if layout.shape.decodes:
            self._plan_decodes(layout, staging)

    def plan_on_device(self, slots: Tensor, positions: Tensor) -> None:
        decodes = len(slots)
        cuts = min(max(self._extra_items // decodes, 1), MOST_BLIND_CUTS)
        items = slots.new_empty(decodes * cuts * ITEM)
        self._first_pieces = slots.new_empty(decodes + 1)
        self._positions = positions
        tile = self._tile_for(decodes)
        self._launches = [Launch(tile, items, is_decode=True)]
        paged.cut_decodes[(decodes,)](
            slots, positions, items, self._first_pieces, self._window, cuts,
            MOST_BLIND_CUTS, tile.keys, num_warps=1,
        )  # fmt: skip

    def prepare(self) -> None:
        pass

    def run(
        self,
        group: int,
        cache: Tensor,
        queries: Tensor,
        learned: Learned = NOTHING_LEARNED,
        out: Tensor | None = None,
    ) -> Tensor:
        setup = self._setup
        table = self._table
        dim = setup.value_dim
        rotated = setup.head_dim - dim
        size, latest, stride, step = setup.pattern or [None] * 4
        block = block_for(dim)
        out = queries.new_empty(*queries.shape[:2], dim) if out is None else out
        options = overlapped(queries.device)
        for launch in self._launches:
            tile = launch.tile
            whole_only = not launch.is_decode and launch.members is None
            paged.attend[(len(launch.items) // ITEM * setup.kv_heads,)](
                queries, queries.stride(0), cache[0], cache[1], *learned, out,
                table.pages[group], table.width, launch.items, launch.members, self._positions,
                None if whole_only else self._first_pieces, self._pieces, self._piece_weights,
                setup.scale, self._window, setup.first_head, CAP=setup.cap, KV_HEADS=setup.kv_heads,
                GROUP=self._heads_a_kv_head, DIM=dim, BLOCK=block,
                ROTATED=rotated, ROTATED_BLOCK=block_for(rotated),
                SPARSE_SIZE=size, SPARSE_LATEST=latest, SPARSE_STRIDE=stride, SPARSE_STEP=step,
                PAGE=table.page_size, PAGE_STRIDE=cache.stride(1), ROWS=tile.rows, KEYS=tile.keys,
                SKIPS_MASKS=self._skips_masks and not launch.is_decode,
                num_warps=tile.warps, num_stages=tile.stages, **options,
            )  # fmt: skip
        if self._first_pieces is not None:
            tokens = len(self._first_pieces) - 1
            merged = merge_tile(tokens, block)
            paged.merge[(tokens, ceil_div(setup.heads, merged.heads))](
                out, self._first_pieces, self._pieces, self._piece_weights,
                HEADS=setup.heads, MERGED_HEADS=merged.heads, DIM=dim, BLOCK=block,
                AT_ONCE=merged.pieces, num_warps=merged.warps, **options,
            )  # fmt: skip
        return out

    def _tile_for(self, decodes: int) -> AttentionTile:
        is_middling = decodes * self._setup.kv_heads in LIGHT_BATCHES
        return LIGHT_TILE if self._has_light_tile and is_middling else self.decode_tile

    def _plan_prefills(self, layout: Layout, staging: Staging) -> None:
        counts = layout.prefill_counts
        size = self._tile_tokens
        wanted = counts if layout.skipped is None else np.where(layout.skipped, 0, counts)
        run, tile = enumerate_parts(ceil_div(wanted, size))
        run_starts = layout.decodes + np.cumsum(counts) - counts
        first = run_starts[run] + tile * size
        tokens = np.minimum(counts[run] - tile * size, size)
        start = layout.positions[first]
        low = self._window_start(start, self.prefill_tile)
        items = _items(first, tokens, layout.slots[first], low, start + tokens, WHOLE)
        longest_first = items[np.argsort(low - start)]
        most = layout.shape.tokens // size + layout.shape.prefills
        self._launches.append(Launch(self.prefill_tile, staging.put(longest_first, most * ITEM)))

    def _plan_decodes(self, layout: Layout, staging: Staging) -> None:
        shape = layout.shape
        high = layout.positions[: layout.decodes] + 1
        tile = self._tile_for(shape.decodes)
        low = self._window_start(high - 1, tile)
        shared_pieces = np.zeros_like(high)
        if shape.shares and self.shares_prefixes:
            self._plan_shared(layout, low, shared_pieces, staging)
        items, pieces = self._decode_items(layout.slots, low, high, shared_pieces, tile.keys)
        most = shape.decodes + (0 if self._deterministic else self._extra_items)
        staged = staging.put(items, most * ITEM)
        self._launches.append(Launch(tile, staged, is_decode=True))
        if not self._deterministic:
            ends = np.concatenate([[0], np.cumsum(pieces)])
            self._first_pieces = staging.put(ends, shape.decodes + 1, fill=ends[-1])

    def _decode_items(
        self,
        slots: np.ndarray,
        low: np.ndarray,
        high: np.ndarray,
        shared_pieces: np.ndarray,
        keys: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The items, and how many pieces each token's result is in (0 if it is whole)."""
        lengths = high - low
        longest = max(ceil_div(int(lengths.sum()), self._extra_items * keys), 1) * keys
        cuts = np.ones_like(lengths) if self._deterministic else ceil_div(lengths, longest)
        sizes = round_up(ceil_div(lengths, cuts), keys)
        cuts = ceil_div(lengths, sizes)  # Rounding up may have left the last piece empty.
        pieces = np.where(cuts + shared_pieces > 1, cuts + shared_pieces, 0)
        token, cut = enumerate_parts(cuts)
        start = low[token] + cut * sizes[token]
        end = np.minimum(start + sizes[token], high[token])
        piece = np.where(pieces[token] > 0, shared_pieces[token] + cut, WHOLE)
        return _items(token, 1, slots[token], start, end, piece), pieces

    def _plan_shared(
        self, layout: Layout, low: np.ndarray, shared_pieces: np.ndarray, staging: Staging
    ) -> None:
        """Give each shared prefix items of its own, and move its members' `low` past it."""
        size = self._tile_tokens
        tiles = sum(ceil_div(len(members), size) for members, _ in layout.shared)
        cuts = max(self._shared_items // max(tiles, 1), 1)
        items = []
        first = 0
        for members, length in layout.shared:
            step = round_up(ceil_div(length, cuts), self.prefill_tile.keys)
            slot = layout.slots[members[0]]
            for at in range(0, len(members), size):
                tokens = min(size, len(members) - at)
                for piece, start in enumerate(range(0, length, step)):
                    end = min(start + step, length)
                    items.append((first + at, tokens, slot, start, end, piece))
            low[members] = length
            shared_pieces[members] = ceil_div(length, step)
            first += len(members)
        decodes = layout.shape.decodes
        most = max(self._shared_items, decodes // LEAST_SHARERS + decodes // size)
        order = np.concatenate([members for members, _ in layout.shared] or [low[:0]])
        staged = staging.put(np.array(items), most * ITEM)
        sharers = staging.put(order, decodes)
        self._launches.append(Launch(self.prefill_tile, staged, members=sharers))

    def _window_start(self, positions: np.ndarray, tile: AttentionTile) -> np.ndarray:
        """Rounded down, so that a position is in the same tile of keys whoever reads it."""
        return np.maximum(positions + 1 - self._window, 0) // tile.keys * tile.keys


def _items(*columns: np.ndarray | int) -> np.ndarray:
    """[items, ITEM]. A number stands for a whole column."""
    items = np.empty((np.size(columns[0]), ITEM), np.int32)
    for index, column in enumerate(columns):
        items[:, index] = column
    return items
