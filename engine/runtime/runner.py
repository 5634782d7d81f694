"""Runs steps on one device. Nothing here waits for the device, but for `collect`."""

from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.kernels.attention import Layout, Shape
from engine.kernels.slot_table import History, SlotTable
from engine.kernels.staging import Staging
from engine.models.decoder import Decoder
from engine.models.drafters import Drafter
from engine.protocol.steps import Guidance, Step, StepResult
from engine.protocol.worker_setup import WorkerSetup
from engine.runtime.adapters import Usher
from engine.runtime.cache import KvCache
from engine.runtime.graphs import Graphs
from engine.runtime.layout import lay_out
from engine.runtime.pooler import Pooler
from engine.runtime.proposer import PendingDrafts, Proposal, Proposer
from engine.runtime.sampler import Pending, Sampler, Targets
from engine.runtime.shapes import Shapes
from engine.runtime.sharing import Sharing
from engine.runtime.slots import SlotWriter

# Upper bounds on the numbers that a step stages, for each back end.
STAGED_A_TOKEN = 32
STAGED_A_SAMPLE = 256
STAGED_ANYWAY = 1 << 16
STAGED_CHANGES = 3 << 19  # More slot writes than this take a copy of their own.


class Unsampled(NamedTuple):
    """What a step's first half leaves for its second, which may wait for a `Guidance`."""

    step: Step
    samples: Targets
    pooled: Tensor | None
    proposal: Proposal | None


class Runner:
    def __init__(
        self,
        setup: WorkerSetup,
        decoder: Decoder,
        device: torch.device,
        drafter: Drafter | None = None,
    ) -> None:
        config = setup.config
        samples = setup.max_samples
        budget = setup.token_budget
        groups = len(setup.cache_layout.groups)
        self.table = SlotTable(setup.slots, setup.max_model_len, config.block_size, device, groups)
        self.cache = KvCache(setup, self.table, decoder.group.rank)
        can_capture = device.type == "cuda" and self.cache.capturable and decoder.group.capturable
        shares = self.cache.shares_prefixes
        self.shapes = Shapes(
            samples, budget, graphs=can_capture and not config.enforce_eager, shares=shares
        )
        self.graphs = Graphs()
        self._decoder = decoder
        self._ops = decoder.ops
        self._writer = SlotWriter(
            self.table, decoder.long_rope_offset, setup.sampled_vocab, setup.spec.lookback
        )
        # The first group is one that keeps every token, if any does.
        self._sharing = Sharing(self._writer.pages[:, 0], config.block_size) if shares else None
        staged = STAGED_A_TOKEN * budget + STAGED_A_SAMPLE * samples + STAGED_ANYWAY
        self._staging = Staging(staged * self.cache.planners + STAGED_CHANGES, device)
        self._hidden = decoder.embedding.new_zeros(budget, setup.spec.hidden_size)
        self.sampler = Sampler(setup, decoder, self.table, self._hidden, self.graphs)
        self.usher = Usher(decoder.shard.seats, setup) if decoder.shard.seats else None
        self._pooler = Pooler(decoder, self._hidden, setup.verdict_ids)
        self.proposer = None
        if drafter is not None:
            self.proposer = Proposer(
                setup,
                drafter,
                table=self.table,
                cache=self.cache,
                sampler=self.sampler,
                hidden=self._hidden,
                shapes=self.shapes,
                graphs=self.graphs,
            )
        self._unsampled: Unsampled | None = None
        self._pending: deque[Pending | PendingDrafts] = deque()

    def forward(self, step: Step, forced_layout: Layout | None = None) -> None:
        """Launch a step. Only warm-up forces a layout, in order to reach a given shape."""
        assert len(self._pending) < 2, "the host buffers serve two steps at a time"
        staging = self._staging
        sampler = self.sampler
        proposer = self.proposer
        changes = self._writer.changes(step)
        if self._sharing is not None and step.admissions:
            self._sharing.note_admissions([admission.slot for admission in step.admissions])
        layout, first_tokens = lay_out(step, self.shapes, self._sharing)
        layout = forced_layout or layout

        staging.begin()
        size = self.shapes.fit_samples(int(step.samples.sum())) if step.samples.any() else 0
        samples = sampler.stage_samples(step, first_tokens, self._writer.ks, size, staging)
        drafted = proposer.stage(step, first_tokens, staging) if proposer else None
        slots = staging.put(layout.slots, layout.shape.tokens, fill=self.table.padding_slot)
        positions = staging.put(layout.positions, layout.shape.tokens)
        self.cache.plan(step, layout, first_tokens, staging)
        scorings = sampler.stage_scorings(step, first_tokens, staging) if step.scorings else None
        firsts = self._pooler.stage(step, first_tokens, staging) if step.poolings else None
        staged_changes = None if changes is None else staging.put_any(changes)
        if states := self.cache.states:
            states.stage_new_states(step, staging)
        staging.upload()

        if staged_changes is not None:
            self._ops.write(self.table, staged_changes)
        if states:
            states.write_new_states()
        is_guided = step.guided.any()
        if is_guided:  # Masks are filled while the model runs. Otherwise its launch comes first.
            self._report_drafts(step, first_tokens, slots, positions)
        reads_few = _reads_only_samples(step) and not (proposer and proposer.reads_all_hidden)
        wanted = self._wanted_rows(layout.shape, samples) if reads_few else None
        if self.usher:
            self.usher.prepare(step, first_tokens, layout.shape.tokens, wanted)
        key = layout.shape, step.adapters is None  # A step without adapters pays nothing for them.
        self.graphs.run(key, partial(self._forward, slots, positions, wanted))
        if not is_guided:
            self._report_drafts(step, first_tokens, slots, positions)
        if scorings is not None:
            sampler.score_prompts(scorings)
        pooled = None if firsts is None else self._pooler.pool(step, first_tokens, firsts)
        proposal = Proposal(layout.shape, slots, positions, drafted) if drafted else None
        self._unsampled = Unsampled(step, samples, pooled, proposal)
        if not is_guided:
            self.sample(guidance=None)

    def sample(self, guidance: Guidance | None) -> None:
        assert self._unsampled is not None
        step, samples, pooled, proposal = self._unsampled
        self._unsampled = None
        if len(samples.slots):
            self.sampler.sample(step, samples, guidance)
        k = max(int(self._writer.ks[step.slots].max()), 0)
        self._pending.append(self.sampler.copy_out(step, k, self._staging.turn, pooled))
        if self.proposer and proposal:
            self.proposer.propose(proposal, step.drafting.length if step.drafting else 0)

    @property
    def scratch(self) -> list[Tensor]:
        """Large tensors that may as well be zeros while no sequence runs."""
        return [self.table.rows, self._hidden, self.sampler.scratch]

    @property
    def has_result(self) -> bool:
        return bool(self._pending) and self._pending[0].is_ready

    def collect(self) -> StepResult:
        return self._pending.popleft().wait()

    def _report_drafts(
        self, step: Step, first_tokens: np.ndarray, slots: Tensor, positions: Tensor
    ) -> None:
        if self.proposer and step.samples.max() > 1:
            self._pending.append(self.proposer.report_drafts(step, first_tokens, slots, positions))

    def _wanted_rows(self, shape: Shape, samples: Targets) -> Tensor | None:
        """The tokens whose hidden states are read, if they are few and no graph runs the step."""
        rows = samples.hidden_rows
        if self.shapes.has_graph(shape) or 2 * len(rows) >= shape.tokens:
            return None
        return rows if len(rows) else rows.new_zeros(1)  # A kernel needs a row.

    def _forward(self, slots: Tensor, positions: Tensor, wanted: Tensor | None) -> None:
        inputs = self._ops.gather(self.table, slots, positions)
        caches = self.cache.open(inputs.locations)
        history = History(self.table.tokens, slots, positions)
        taps = self.proposer.taps if self.proposer else ()
        hidden = self._decoder.forward(
            inputs.tokens, inputs.rope_rows, caches, wanted, history, taps
        )
        self._hidden[slice(len(slots)) if wanted is None else wanted] = hidden


def _reads_only_samples(step: Step) -> bool:
    """Whether no other token's hidden state is scored or pooled."""
    is_last = (each.count == 1 and step.samples[each.row] for each in step.poolings)
    return not step.scorings and all(is_last)
