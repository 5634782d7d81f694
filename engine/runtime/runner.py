"""Runs steps on one device. Nothing here waits for the device, but for `collect`."""

from collections import deque
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.kernels.attention import AttentionSpec, Layout
from engine.kernels.choose import choose_attention
from engine.kernels.slot_table import SlotTable
from engine.kernels.staging import Staging
from engine.models.decoder import Decoder
from engine.protocol.steps import Guidance, Step, StepResult, WorkerSetup
from engine.runtime.graphs import Graphs
from engine.runtime.layout import lay_out
from engine.runtime.sampler import Pending, Rows, Sampler
from engine.runtime.shapes import Shapes
from engine.runtime.sharing import Sharing
from engine.runtime.slots import SlotWriter

STAGED_CHANGES = 1 << 19  # More than this many slot writes in a step take a copy of their own.


class Runner:
    def __init__(self, setup: WorkerSetup, decoder: Decoder, device: torch.device) -> None:
        config, spec, dtype = setup.config, setup.spec, getattr(torch, setup.dtype)
        samples, budget = setup.max_samples, setup.token_budget
        self._decoder, self._ops = decoder, decoder.ops
        self.table = SlotTable(config.max_num_seqs, setup.max_model_len, config.block_size, device)
        heads, kv_heads = spec.local_heads(decoder.group.size)
        sizes = AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=spec.head_dim,
            scale=spec.attention_scale,
            cap=spec.attention_cap,
            windows=tuple(w if w and w < setup.max_model_len else None for w in spec.windows),
            dtype=dtype,
            fp8_cache=config.kv_cache_dtype == "fp8",
            max_tokens=budget,
            max_decodes=Shapes(samples, budget, False, False).max_decodes,
            max_prefills=samples,
        )
        self.attention = choose_attention(config, sizes, self.table, setup.build_kernels)
        capturable = (
            device.type == "cuda" and self.attention.capturable and decoder.group.capturable
        )
        shares = self.attention.shares_prefixes
        self.shapes = Shapes(samples, budget, capturable and not config.enforce_eager, shares)
        self.graphs = Graphs()
        self._writer = SlotWriter(self.table, decoder.long_rope_offset, setup.sampled_vocab)
        self._sharing = Sharing(self._writer.pages, config.block_size) if shares else None
        self._staging = Staging(32 * budget + 256 * samples + 3 * STAGED_CHANGES + 65536, device)
        self._hidden = torch.zeros(budget, spec.hidden_size, dtype=dtype, device=device)
        self.sampler = Sampler(setup, decoder, self.table, self._hidden, self.graphs)
        kv_dtype = torch.float8_e4m3fn if sizes.fp8_cache else dtype
        page = config.block_size, kv_heads, spec.head_dim
        # Keys and values: [layers, 2, pages, page_size, kv_heads, head_dim].
        self.cache = torch.zeros(spec.layers, 2, 1, *page, dtype=kv_dtype, device=device)
        self._unsampled: tuple[Step, Rows] | None = None
        self._pending: deque[Pending] = deque()

    def make_pool(self, pages: int) -> None:
        """Allocate `pages`, and one more that takes the keys and values of padding."""
        layers, _, _, *page = self.cache.shape
        allocate = self.cache.new_zeros if self.cache.is_cuda else self.cache.new_empty
        self.cache = allocate(layers, 2, pages + 1, *page)
        self.cache[:, :, pages].zero_()
        self.table.pages[self.table.padding_slot] = pages

    def forward(self, step: Step, forced_layout: Layout | None = None) -> None:
        """Launch a step. Only warm-up forces a layout, in order to reach a given shape."""
        assert len(self._pending) < 2, "the host buffers serve two steps at a time"
        staging, sampler = self._staging, self.sampler
        changes = self._writer.changes(step)
        if self._sharing is not None and step.admissions:
            self._sharing.note_admissions([admission.slot for admission in step.admissions])
        layout, first_tokens = lay_out(step, self.shapes, self._sharing)
        layout = forced_layout or layout
        staging.begin()
        size = self.shapes.fit_samples(int(step.samples.sum())) if step.samples.any() else 0
        samples = sampler.stage_samples(step, first_tokens, self._writer.ks, size, staging)
        slots = staging.put(layout.slots, layout.shape.tokens, self.table.padding_slot)
        positions = staging.put(layout.positions, layout.shape.tokens)
        self.attention.plan(layout, staging)
        scorings = sampler.stage_scorings(step, first_tokens, staging) if step.scorings else None
        staged_changes = None if changes is None else self._stage_changes(changes)
        staging.upload()

        if staged_changes is not None:
            self._ops.write(self.table, staged_changes)
        self.graphs.run(layout.shape, partial(self._forward, slots, positions))
        if scorings is not None:
            sampler.score_prompts(scorings)
        self._unsampled = step, samples
        if not step.guided.any():
            self.sample(None)

    def sample(self, guidance: Guidance | None) -> None:
        assert self._unsampled is not None
        (step, rows), self._unsampled = self._unsampled, None
        if len(rows.slots):
            self.sampler.sample(step, rows, guidance)
        k = max(int(self._writer.ks[step.slots].max()), 0)
        self._pending.append(self.sampler.copy_out(step, k, self._staging.turn))

    @property
    def has_result(self) -> bool:
        return bool(self._pending) and (
            (copied := self._pending[0].copied) is None or copied.query()
        )

    def collect(self) -> StepResult:
        return self._pending.popleft().wait()

    def _stage_changes(self, changes: np.ndarray) -> Tensor:
        if changes.size <= self._staging.room:
            return self._staging.put(changes).view(3, -1)
        return torch.from_numpy(np.ascontiguousarray(changes)).to(self.cache.device)

    def _forward(self, slots: Tensor, positions: Tensor) -> None:
        inputs = self._ops.gather(self.table, slots, positions)
        self.attention.prepare()
        self._hidden[: len(slots)] = self._decoder.forward(*inputs, self.cache, self._attend)

    def _attend(self, layer: int, queries: Tensor) -> Tensor:
        return self.attention.run(layer, queries, self.cache[layer])
