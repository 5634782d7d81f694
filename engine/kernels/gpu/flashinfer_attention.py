"""Attention on FlashInfer: `fa2` for decodes, and `fa3` for prefills where there is one.

It calls the compiled modules itself. Their Python wrappers cost about 200 µs a plan, and would
keep 24 MiB of buffers for each graph.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.kernels.attention import AttentionSpec, Layout
from engine.kernels.gpu import flashinfer_modules
from engine.kernels.gpu.slots import pack_pages
from engine.kernels.gpu.triton_attention import TritonAttention
from engine.kernels.slot_table import SlotTable
from engine.kernels.staging import Staging

DECODE_TILE = 16  # fa2's rows a program, for one query token.


@dataclass(frozen=True, slots=True)
class Rows:
    """Sequences as FlashInfer wants them, padded with ones that have no queries."""

    slots: Tensor
    query_ends: Tensor  # [rows + 1]
    page_ends: Tensor  # [rows + 1] Into `pages`.
    last_page_lengths: Tensor
    pages: Tensor
    on_host: tuple[Tensor, Tensor, Tensor]  # query_ends, page_ends and each row's length


class Kernel:
    """One module, with the memory that holds its plan."""

    def __init__(self, module: Any, is_fa3: bool, plan_bytes: int, device: torch.device) -> None:
        self.module, self.is_fa3 = module, is_fa3
        self.plan: Any = None
        self.on_device = torch.empty(plan_bytes, dtype=torch.uint8, device=device)
        self.on_host = [
            torch.empty(plan_bytes, dtype=torch.uint8, pin_memory=True) for _ in range(2)
        ]


class FlashInferAttention:
    capturable = True

    def __init__(
        self, spec: AttentionSpec, table: SlotTable, triton: TritonAttention, decodes: bool
    ) -> None:
        """`triton` runs the decodes that share prefixes; without `decodes`, all of them."""
        self.name = "FlashInfer" if decodes else "FlashInfer for prefills and Triton for decodes"
        device, group = table.rows.device, spec.heads // spec.kv_heads
        self._spec, self._table, self._triton, self._runs_decodes = spec, table, triton, decodes
        self.shares_prefixes = triton.shares_prefixes
        properties = torch.cuda.get_device_properties(device)
        self._overlap = properties.major >= 9
        self._split_rows = 2 * properties.multi_processor_count // spec.kv_heads
        programs = max(self._split_rows, 2 * spec.max_decodes) if decodes else 0
        scratch = 4 * spec.heads * (programs * DECODE_TILE // group + 1) * (spec.head_dim + 1)
        self._scratch = torch.empty(scratch + 1024, dtype=torch.uint8, device=device)
        plan_bytes = 32 * spec.heads * (spec.max_tokens // 64 + spec.max_prefills) + (1 << 18)
        self._kernels: dict[int | None, tuple[Kernel, Kernel]] = {}
        for window in dict.fromkeys(spec.windows):
            fa2, fa3 = flashinfer_modules.load(spec, window)
            self._kernels[window] = (
                Kernel(fa2, False, plan_bytes, device),
                Kernel(fa3 or fa2, fa3 is not None, plan_bytes, device),
            )
        most_pages = table.pages.shape[1]
        self._decode_pages = table.rows.new_zeros(spec.max_decodes * most_pages)
        self._prefill_pages = table.rows.new_zeros((spec.max_prefills + 1) * most_pages)
        self._decodes: Rows | None = None
        self._prefills: Rows | None = None
        self._delegated = False

    def plan(self, layout: Layout, staging: Staging) -> None:
        shape, count = layout.shape, layout.decodes
        self._decodes = self._prefills = None
        self._delegated = shape.shares or not self._runs_decodes
        if self._delegated:
            self._triton.plan(replace(layout, shape=shape._replace(prefills=0)), staging)
        elif shape.decodes:
            slots, lengths = layout.slots[:count], layout.positions[:count] + 1
            self._decodes = self._rows(
                slots, 1, lengths, shape.decodes, self._decode_pages, staging
            )
            # With this many rows fa2 never splits one, so it needs no merge either.
            split = bool(shape.prefills) or shape.decodes <= self._split_rows
            for window, (kernel, _) in self._kernels.items():
                self._plan(kernel, self._decodes, shape.decodes, window, False, split, staging)
        if shape.prefills:
            self._plan_prefills(layout, staging)

    def prepare(self) -> None:
        for rows in (self._decodes, self._prefills):
            if rows is not None:
                pack_pages(self._table, rows.slots, rows.page_ends, rows.pages)

    def run(self, layer: int, queries: Tensor, cache: Tensor) -> Tensor:
        window, out = self._spec.windows[layer], queries.new_empty(queries.shape)
        decode, prefill = self._kernels[window]
        keys, values = cache.unbind()
        if self._prefills is not None:
            self._run(prefill, self._prefills, queries, keys, values, out, window, True)
        if self._decodes is not None:
            self._run(decode, self._decodes, queries, keys, values, out, window, False)
        return self._triton.run(layer, queries, cache, out) if self._delegated else out

    def _plan_prefills(self, layout: Layout, staging: Staging) -> None:
        # fa2 writes its output from token 0 on, so a first row stands in for the decodes. What it
        # computes, on the padding page, the decode kernel then overwrites. fa3 just skips it.
        counts = np.concatenate([[layout.decodes], layout.prefill_counts])
        last = np.cumsum(counts)[1:] - 1
        slots = np.concatenate([[self._table.padding_slot], layout.slots[last]])
        stand_in = min(layout.decodes, self._table.pages.shape[1] * self._table.page_size)
        lengths = np.concatenate([[stand_in], layout.positions[last] + 1])
        size = layout.shape.prefills + 1
        rows = self._prefills = self._rows(
            slots, counts, lengths, size, self._prefill_pages, staging
        )
        for window, (_, kernel) in self._kernels.items():
            rows.on_host[0][0] = layout.decodes if kernel.is_fa3 else 0
            self._plan(kernel, rows, layout.shape.tokens + size, window, True, False, staging)

    def _rows(
        self,
        slots: np.ndarray,
        counts: np.ndarray | int,
        lengths: np.ndarray,
        size: int,
        pages: Tensor,
        staging: Staging,
    ) -> Rows:
        page_size, used = self._table.page_size, len(slots)
        host = np.zeros((3, size + 1), np.int32)
        host[0, 1 : used + 1], host[1, 1 : used + 1] = counts, -(-lengths // page_size)
        np.cumsum(host[:2], axis=1, out=host[:2])
        host[2, :used] = lengths
        return Rows(
            staging.put(slots, size),
            staging.put(host[0]),
            staging.put(host[1]),
            staging.put((lengths - 1) % page_size + 1, size),
            pages,
            (
                torch.from_numpy(host[0]),
                torch.from_numpy(host[1]),
                torch.from_numpy(host[2, :size]),
            ),
        )

    def _plan(
        self,
        kernel: Kernel,
        rows: Rows,
        most_tokens: int,
        window: int | None,
        causal: bool,
        split: bool,
        staging: Staging,
    ) -> None:
        """Always in graph mode, where the launch depends on the padded sizes alone."""
        spec, fa2_only = self._spec, () if kernel.is_fa3 else (-1, not split, 0, 0, False)
        kernel.plan = kernel.module.plan(
            self._scratch, kernel.on_device, kernel.on_host[staging.turn], *rows.on_host,
            most_tokens, len(rows.slots), spec.heads, spec.kv_heads, self._table.page_size, True,
            spec.head_dim, spec.head_dim, causal, (window or 0) - 1, *fa2_only,
        )  # fmt: skip

    def _run(
        self,
        kernel: Kernel,
        rows: Rows,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        window: int | None,
        causal: bool,
    ) -> None:
        cap, scale = self._spec.cap or 0.0, self._spec.scale
        # A launch that may have no work must not overlap, or nothing would wait for its inputs.
        overlap = self._overlap and self._prefills is None
        unused = (None,) * (4 if kernel.is_fa3 else 8)
        neutral = (1.0, 0) if kernel.is_fa3 else (1.0, 1e-4, 0)
        kernel.module.paged_run(
            self._scratch, kernel.on_device, kernel.plan, queries, keys, values,
            rows.query_ends, rows.page_ends, rows.pages, rows.last_page_lengths, out, None,
            int(causal), 0, (window or 0) - 1, overlap, *unused, cap, scale, *neutral,
        )  # fmt: skip
