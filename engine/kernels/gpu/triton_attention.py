"""Attention on Triton: any head size, no nvcc, shared prefixes read once, and determinism."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from engine.kernels.attention import AttentionSpec, Layout
from engine.kernels.gpu import paged
from engine.kernels.gpu.overlap import overlapped
from engine.kernels.slot_table import SlotTable
from engine.kernels.staging import Staging

ITEM, WHOLE = paged.ITEM.value, paged.WHOLE.value
NO_WINDOW = 2**30
PROGRAMS_A_PROCESSOR = 4  # Long decodes are cut until there are about this many.


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True, slots=True)
class Launch:
    tile: Tile
    items: Tensor
    members: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Work:
    """A step's launches for the layers of one window."""

    launches: list[Launch]
    first_pieces: Tensor | None  # [decodes + 1] Where each token's pieces begin.


class TritonAttention:
    name = "Triton"
    capturable = True

    def __init__(self, spec: AttentionSpec, table: SlotTable, deterministic: bool = False) -> None:
        device = table.rows.device
        self._spec, self._table, self._deterministic = spec, table, deterministic
        self._group = spec.heads // spec.kv_heads
        self.shares_prefixes = not deterministic and None in spec.windows
        self.decode_tile, self.prefill_tile = _tiles(spec, deterministic, device)
        processors = 8
        if device.type == "cuda":
            processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._extra_items = triton.cdiv(PROGRAMS_A_PROCESSOR * processors, spec.kv_heads)
        self._shared_items = max(2 * processors // spec.kv_heads, 1)
        tile_tokens = self.prefill_tile.rows // self._group
        pieces = 2 * spec.max_decodes + self._extra_items + self._shared_items * tile_tokens
        self._pieces = torch.empty(
            pieces, spec.heads, spec.head_dim, dtype=torch.float32, device=device
        )
        self._piece_weights = self._pieces.new_empty(pieces, spec.heads)
        self._work: dict[int | None, Work] = {}

    def plan(self, layout: Layout, staging: Staging) -> None:
        self._positions = staging.put(layout.positions, layout.shape.tokens)
        self._work = {
            window: self._plan_window(layout, window, staging)
            for window in dict.fromkeys(self._spec.windows)
        }

    def prepare(self) -> None:
        pass

    def run(self, layer: int, queries: Tensor, cache: Tensor, out: Tensor | None = None) -> Tensor:
        spec, table, window = self._spec, self._table, self._spec.windows[layer]
        work, block = self._work[window], max(triton.next_power_of_2(spec.head_dim), 16)
        out = queries.new_empty(queries.shape) if out is None else out
        options = overlapped(queries.device)
        pieces = self._pieces, self._piece_weights
        for launch in work.launches:
            tile = launch.tile
            whole_only = tile is self.prefill_tile and launch.members is None
            paged.attend[(len(launch.items) // ITEM * spec.kv_heads,)](
                queries, queries.stride(0), cache[0], cache[1], out, table.pages, table.width,
                launch.items, launch.members, self._positions,
                None if whole_only else work.first_pieces, *pieces,
                spec.scale, window or NO_WINDOW, spec.cap, spec.kv_heads, self._group,
                spec.head_dim, block, table.page_size, tile.rows, tile.keys,
                num_warps=tile.warps, num_stages=tile.stages, **options,
            )  # fmt: skip
        if work.first_pieces is not None:
            # A few tokens come in many pieces, and many tokens in few.
            tokens = len(work.first_pieces) - 1
            at_once, warps = (8, 4) if tokens < 32 else (2, 1)
            paged.merge[(tokens, triton.cdiv(spec.heads, 4))](
                out, work.first_pieces, *pieces, spec.heads, spec.head_dim, block, at_once,
                num_warps=warps, **options,
            )  # fmt: skip
        return out

    def _plan_window(self, layout: Layout, window: int | None, staging: Staging) -> Work:
        shape, launches, first_pieces = layout.shape, [], None
        if shape.prefills:
            most = shape.tokens // (self.prefill_tile.rows // self._group) + shape.prefills
            staged = staging.put(self._prefill_items(layout, window), most * ITEM)
            launches.append(Launch(self.prefill_tile, staged))
        if shape.decodes:
            high = layout.positions[: layout.decodes] + 1
            low = self._window_start(high - 1, window, self.decode_tile)
            shared_pieces = np.zeros_like(high)
            if shape.shares and window is None:
                launches.append(self._share(layout, low, shared_pieces, staging))
            items, pieces = self._decode_items(layout.slots, low, high, shared_pieces)
            most = shape.decodes + (0 if self._deterministic else self._extra_items)
            launches.append(Launch(self.decode_tile, staging.put(items, most * ITEM)))
            if not self._deterministic:
                ends = np.concatenate([[0], np.cumsum(pieces)])
                first_pieces = staging.put(ends, shape.decodes + 1, ends[-1])
        return Work(launches, first_pieces)

    def _prefill_items(self, layout: Layout, window: int | None) -> np.ndarray:
        counts, size = layout.prefill_counts, self.prefill_tile.rows // self._group
        run, tile = _enumerate_parts(-(-counts // size))
        first = layout.decodes + (np.cumsum(counts) - counts)[run] + tile * size
        tokens, start = np.minimum(counts[run] - tile * size, size), layout.positions[first]
        low = self._window_start(start, window, self.prefill_tile)
        items = _items(first, tokens, layout.slots[first], low, start + tokens, WHOLE)
        return items[np.argsort(low - start)]  # The longest first.

    def _decode_items(
        self, slots: np.ndarray, low: np.ndarray, high: np.ndarray, shared_pieces: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The items, and how many pieces each token's result is in (0 if it is whole)."""
        lengths, keys = high - low, self.decode_tile.keys
        longest = max(-(-int(lengths.sum()) // (self._extra_items * keys)), 1) * keys
        cuts = np.ones_like(lengths) if self._deterministic else -(-lengths // longest)
        sizes = -(-lengths // (cuts * keys)) * keys
        cuts = -(-lengths // sizes)
        pieces = np.where(cuts + shared_pieces > 1, cuts + shared_pieces, 0)
        token, cut = _enumerate_parts(cuts)
        start = low[token] + cut * sizes[token]
        end = np.minimum(start + sizes[token], high[token])
        piece = np.where(pieces[token] > 0, shared_pieces[token] + cut, WHOLE)
        return _items(token, 1, slots[token], start, end, piece), pieces

    def _share(
        self, layout: Layout, low: np.ndarray, shared_pieces: np.ndarray, staging: Staging
    ) -> Launch:
        """Give each shared prefix items of its own, and move its members' `low` past it."""
        size, keys = self.prefill_tile.rows // self._group, self.prefill_tile.keys
        tiles = sum(triton.cdiv(len(members), size) for members, _ in layout.shared)
        cuts, items, first = max(self._shared_items // max(tiles, 1), 1), [], 0
        for members, length in layout.shared:
            step, slot = triton.cdiv(length, cuts * keys) * keys, layout.slots[members[0]]
            items += [
                (
                    first + at,
                    min(size, len(members) - at),
                    slot,
                    start,
                    min(start + step, length),
                    n,
                )
                for at in range(0, len(members), size)
                for n, start in enumerate(range(0, length, step))
            ]
            low[members], shared_pieces[members] = length, triton.cdiv(length, step)
            first += len(members)
        decodes = layout.shape.decodes
        most = max(self._shared_items, decodes // 4 + decodes // size)
        order = np.concatenate([members for members, _ in layout.shared] or [low[:0]])
        staged = staging.put(np.array(items), most * ITEM)
        return Launch(self.prefill_tile, staged, staging.put(order, decodes))

    @staticmethod
    def _window_start(positions: np.ndarray, window: int | None, tile: Tile) -> np.ndarray:
        """Rounded down, so that a position is in the same tile of keys whoever reads it."""
        return np.maximum(positions + 1 - (window or NO_WINDOW), 0) // tile.keys * tile.keys


def _tiles(spec: AttentionSpec, deterministic: bool, device: torch.device) -> tuple[Tile, Tile]:
    """For decodes and for prefills. Tuned on an H100; other cards get tiles that need less room."""
    group = triton.next_power_of_2(spec.heads // spec.kv_heads)
    key_bytes = triton.next_power_of_2(spec.head_dim) * spec.dtype.itemsize
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    if is_hopper and key_bytes <= 512:
        keys = 128 if spec.fp8_cache and key_bytes <= 256 else 64
        decode = Tile(max(group, 16), keys, 2 if key_bytes * keys <= 8192 else 4, 2)
        prefill = Tile(max(group, 128), 64, 4 if key_bytes <= 256 else 8, 3)
    else:
        decode = Tile(max(group, 16), 64 if key_bytes <= 128 else 32, 4, 2)
        prefill = decode._replace(rows=max(group, 64 if key_bytes <= 512 else 16))
    if deterministic:  # Only the same tile gives the same bits.
        decode = prefill = prefill._replace(rows=max(group, min(prefill.rows, 64)), warps=4)
    return decode, prefill


def _enumerate_parts(parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For [2, 1]: owners [0, 0, 1] and numbers [0, 1, 0]."""
    owners = np.repeat(np.arange(len(parts)), parts)
    return owners, np.arange(len(owners)) - (np.cumsum(parts) - parts)[owners]


def _items(*columns: np.ndarray | int) -> np.ndarray:
    items = np.empty((np.size(columns[0]), ITEM), np.int32)
    for index, column in enumerate(columns):
        items[:, index] = column
    return items
