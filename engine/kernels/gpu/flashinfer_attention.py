"""Attention on FlashInfer: `fa2` for decodes, and `fa3` for prefills where there is one.

It calls the compiled modules itself. Their Python wrappers cost about 200 µs a plan, and would
keep 24 MiB of buffers for each graph.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.arithmetic import ceil_div
from engine.kernels.attention import NOTHING_LEARNED, AttentionSetup, Layout, Learned
from engine.kernels.gpu import flashinfer_modules
from engine.kernels.gpu.slots import pack_pages, unpage
from engine.kernels.gpu.triton_attention import TritonAttention
from engine.kernels.slot_table import SlotTable
from engine.kernels.staging import Staging

DECODE_TILE = 16  # fa2's rows a program, for one query token.
LEAST_PREFILL_TILE = 64
PLAN_BYTES_A_TILE = 32  # For each head.
PLAN_BYTES_FIXED = 1 << 18
SCRATCH_SLACK = 1024  # For the alignment of its parts.
TOKENS_FIRST = 0  # The layout that FlashInfer calls NHD.
# `fa3` is a sixth quicker on keys that lie in a row, which pays for a copy if many queries read it.
LEAST_READERS = 1536
MOST_UNPAGED = 4  # Times the size of a full step's queries, which bounds that copy.
OVERREAD = 256  # Tokens. A tile reaches past a sequence's end, and must find no NaN there.


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """Sequences as FlashInfer wants them, padded with ones that have no queries."""

    slots: Tensor
    query_ends: Tensor  # [sequences + 1]
    page_ends: Tensor  # [sequences + 1] Into the kernel's list of pages.
    last_page_lengths: Tensor
    on_host: np.ndarray  # [3, sequences + 1]: query_ends, page_ends and each sequence's length.
    is_unpaged: bool = False  # Its keys are copied out first, so its ends and lengths count tokens.


class PlannedModule:
    """One compiled module, for decodes or for prefills, with the memory that holds its plan."""

    def __init__(
        self,
        module: Any,
        setup: AttentionSetup,
        table: SlotTable,
        *,
        is_fa3: bool,
        causal: bool,
        most_sequences: int,
        scratch: Tensor,
    ) -> None:
        tiles = setup.max_tokens // LEAST_PREFILL_TILE + setup.max_prefills
        plan_bytes = PLAN_BYTES_A_TILE * setup.heads * tiles + PLAN_BYTES_FIXED
        self.is_fa3 = is_fa3
        self.batch: PagedBatch | None = None  # None in a step that has no work for it.
        self._module = module
        self._setup = setup
        self._table = table
        self._causal = causal
        self._window_left = (setup.window or 0) - 1
        self._scratch = scratch
        self._pages = table.rows.new_zeros(most_sequences * table.most_pages)
        self._plan: Any = None
        self._on_device = scratch.new_empty(plan_bytes)
        self._on_host = [
            torch.empty(plan_bytes, dtype=torch.uint8, pin_memory=True) for _ in range(2)
        ]

    def plan(self, batch: PagedBatch, most_tokens: int, turn: int, *, split: bool) -> None:
        """Always in graph mode, where the launch depends on the padded sizes alone."""
        setup = self._setup
        query_ends, page_ends, lengths = map(torch.from_numpy, batch.on_host)
        graph_mode = True
        # No fixed size of split, whether splits are off, and three switches that stay off.
        fa2_only = () if self.is_fa3 else (-1, not split, 0, 0, False)
        self.batch = batch
        self._plan = self._module.plan(
            self._scratch, self._on_device, self._on_host[turn],
            query_ends, page_ends, lengths[:-1], most_tokens, len(batch.slots),
            setup.heads, setup.kv_heads, self._table.page_size, graph_mode,
            setup.head_dim, setup.head_dim, self._causal, self._window_left, *fa2_only,
        )  # fmt: skip

    def list_pages(self, group: int) -> None:
        if self.batch is not None and not self.batch.is_unpaged:
            pack_pages(self._table, group, self.batch.slots, self.batch.page_ends, self._pages)

    def run(
        self, group: int, cache: Tensor, queries: Tensor, out: Tensor, *, overlap: bool
    ) -> None:
        if (batch := self.batch) is None:
            return
        log_sum_exp = None
        # Masks, slopes and scales that we don't use.
        unused = (None,) * (4 if self.is_fa3 else 8)
        neutral = (1.0, 0) if self.is_fa3 else (1.0, 1e-4, 0)
        common = (
            out, log_sum_exp, int(self._causal), TOKENS_FIRST, self._window_left, overlap,
            *unused, self._setup.cap or 0.0, self._setup.scale, *neutral,
        )  # fmt: skip
        planned = self._scratch, self._on_device, self._plan, queries
        ends = batch.query_ends, batch.page_ends
        if batch.is_unpaged:
            self._module.ragged_run(*planned, *self._unpaged(group, cache, batch), *ends, *common)
        else:
            paging = self._pages, batch.last_page_lengths
            self._module.paged_run(*planned, cache[0], cache[1], *ends, *paging, *common)

    def _unpaged(self, group: int, cache: Tensor, batch: PagedBatch) -> tuple[Tensor, ...]:
        _, ends, lengths = batch.on_host
        planes = cache.new_empty(2, int(ends[-1]), *cache.shape[3:])
        places = batch.slots, batch.last_page_lengths, batch.page_ends
        unpage(self._table, group, cache, *places, planes, int(lengths.max()) + OVERREAD)
        return planes.unbind()


class FlashInferAttention:
    capturable = True

    def __init__(
        self, setup: AttentionSetup, table: SlotTable, triton: TritonAttention, *, decodes: bool
    ) -> None:
        """`triton` runs the decodes that share prefixes; without `decodes`, all of them."""
        properties = torch.cuda.get_device_properties(table.rows.device)
        self.name = "FlashInfer" if decodes else "FlashInfer for prefills and Triton for decodes"
        self.shares_prefixes = triton.shares_prefixes
        self._setup = setup
        self._table = table
        self._triton = triton
        self._runs_decodes = decodes
        self._can_overlap = properties.major >= 9
        # With more decodes than this fa2 never splits one, so it needs no merge either.
        self._most_split = 2 * properties.multi_processor_count // setup.kv_heads
        self._delegated = False
        self._listed_group: int | None = None

        programs = max(self._most_split, 2 * setup.max_decodes) if decodes else 0
        pieces = programs * DECODE_TILE // (setup.heads // setup.kv_heads) + 1
        piece_bytes = setup.heads * (setup.head_dim + 1) * torch.float32.itemsize
        scratch = table.rows.new_empty(pieces * piece_bytes + SCRATCH_SLACK, dtype=torch.uint8)
        fa2, fa3 = flashinfer_modules.load(setup)
        self._decode = PlannedModule(
            fa2,
            setup,
            table,
            is_fa3=False,
            causal=False,
            most_sequences=setup.max_decodes if decodes else 0,
            scratch=scratch,
        )
        self._prefill = PlannedModule(
            fa3 or fa2,
            setup,
            table,
            is_fa3=fa3 is not None,
            causal=True,
            most_sequences=setup.max_prefills + 1,
            scratch=scratch,
        )

    def plan(self, layout: Layout, staging: Staging) -> None:
        shape = layout.shape
        self._decode.batch = self._prefill.batch = None
        self._delegated = shape.shares or not self._runs_decodes
        if self._delegated:
            self._triton.plan(replace(layout, shape=shape._replace(prefills=0)), staging)
        elif shape.decodes:
            self._plan_decodes(layout, staging)
        if shape.prefills:
            self._plan_prefills(layout, staging)

    def plan_on_device(self, slots: Tensor, positions: Tensor) -> None:
        self._decode.batch = self._prefill.batch = None
        self._delegated = True
        self._triton.plan_on_device(slots, positions)

    def prepare(self) -> None:
        self._listed_group = None

    def run(
        self, group: int, cache: Tensor, queries: Tensor, learned: Learned = NOTHING_LEARNED
    ) -> Tensor:
        assert all(each is None for each in learned)  # It is never chosen for those.
        if group != self._listed_group:  # A group's layers follow each other, so this is seldom.
            self._listed_group = group
            self._prefill.list_pages(group)
            self._decode.list_pages(group)
        out = queries.new_empty(queries.shape)
        # A launch that may have no work must not overlap, or nothing would wait for its inputs.
        overlap = self._can_overlap and self._prefill.batch is None
        self._prefill.run(group, cache, queries, out, overlap=overlap)
        self._decode.run(group, cache, queries, out, overlap=overlap)
        return self._triton.run(group, cache, queries, out=out) if self._delegated else out

    def _plan_decodes(self, layout: Layout, staging: Staging) -> None:
        shape = layout.shape
        slots = layout.slots[: layout.decodes]
        lengths = layout.positions[: layout.decodes] + 1
        batch = self._stage(slots, np.ones_like(slots), lengths, shape.decodes, staging)
        split = shape.prefills > 0 or shape.decodes <= self._most_split
        self._decode.plan(batch, shape.decodes, staging.turn, split=split)

    def _plan_prefills(self, layout: Layout, staging: Staging) -> None:
        # fa2 writes its output from token 0 on, so a first sequence stands in for the decodes.
        # What it computes, on the padding page, the decode kernel then overwrites.
        table = self._table
        stand_in = min(layout.decodes, table.most_pages * table.page_size)
        counts = np.concatenate([[layout.decodes], layout.prefill_counts])
        last_tokens = np.cumsum(counts)[1:] - 1
        slots = np.concatenate([[table.padding_slot], layout.slots[last_tokens]])
        lengths = np.concatenate([[stand_in], layout.positions[last_tokens] + 1])
        size = layout.shape.prefills + 1
        is_unpaged = not layout.has_graph and self._pays_to_unpage(counts[1:], lengths[1:])
        if is_unpaged:
            lengths[0] = 0
        batch = self._stage(slots, counts, lengths, size, staging, is_unpaged=is_unpaged)
        if self._prefill.is_fa3:  # It can skip them.
            batch.on_host[0, 0] = layout.decodes
        self._prefill.plan(batch, layout.shape.tokens + size, staging.turn, split=False)

    def _pays_to_unpage(self, counts: np.ndarray, lengths: np.ndarray) -> bool:
        setup = self._setup
        tokens = int((lengths + OVERREAD).sum())
        fits = 2 * tokens * setup.kv_heads <= MOST_UNPAGED * setup.max_tokens * setup.heads
        is_read_often = counts @ lengths >= LEAST_READERS * tokens
        return self._prefill.is_fa3 and setup.window is None and fits and bool(is_read_often)

    def _stage(
        self,
        slots: np.ndarray,
        counts: np.ndarray,
        lengths: np.ndarray,
        size: int,
        staging: Staging,
        *,
        is_unpaged: bool = False,
    ) -> PagedBatch:
        page_size = self._table.page_size
        used = len(slots)
        on_host = np.zeros((3, size + 1), np.int32)
        on_host[0, 1 : used + 1] = counts
        on_host[1, 1 : used + 1] = (
            lengths + OVERREAD if is_unpaged else ceil_div(lengths, page_size)
        )
        np.cumsum(on_host[:2], axis=1, out=on_host[:2])
        on_host[2, :used] = lengths
        in_last = lengths if is_unpaged else (lengths - 1) % page_size + 1
        return PagedBatch(
            slots=staging.put(slots, size),
            query_ends=staging.put(on_host[0]),
            page_ends=staging.put(on_host[1]),
            last_page_lengths=staging.put(in_last, size),
            on_host=on_host,
            is_unpaged=is_unpaged,
        )
