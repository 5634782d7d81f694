"""Drafts tokens on the device, after a step has sampled.

The device itself works out how many of the step's guesses held, and drafts on from there. So it is
busy while the driver commits the step and plans the next, which finds its drafts in the slot table.
A guess is drawn with the noise of its position, so it tends to be the token that will be sampled.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.arithmetic import round_up
from engine.kernels.attention import Shape
from engine.kernels.slot_table import ALIGNMENT, SlotTable
from engine.kernels.staging import Staging
from engine.models.decoder import Tap
from engine.models.drafters import Drafter
from engine.protocol.messages import SCORE
from engine.protocol.speculation import EagleSpec, MtpSpec
from engine.protocol.steps import Step, StepResult
from engine.protocol.worker_setup import WorkerSetup
from engine.runtime.cache import KvCache
from engine.runtime.graphs import Graphs
from engine.runtime.sampler import Sampler
from engine.runtime.shapes import Shapes


class Drafted(NamedTuple):
    """The rows that get a draft, on the device. Each is at its first sample."""

    slots: Tensor
    tokens: Tensor  # Its place in the batch.
    positions: Tensor  # Of the token that it samples.
    guesses: Tensor  # How many follow it in this step.


class Proposal(NamedTuple):
    """What a step has staged, for the drafter's turn after it has sampled."""

    shape: Shape
    slots: Tensor
    positions: Tensor
    drafted: Drafted


@dataclass(frozen=True, slots=True)
class PendingDrafts:
    """The guesses that a step checks, on their way to the host."""

    step: Step
    first_tokens: np.ndarray
    batch: Tensor
    copied: torch.cuda.Event | None

    @property
    def is_ready(self) -> bool:
        return self.copied is None or self.copied.query()

    def wait(self) -> StepResult:
        if self.copied is not None:
            self.copied.synchronize()
        step = self.step
        batch = self.batch.numpy()
        ends = self.first_tokens + step.counts
        drafts = {
            row: batch[ends[row] - step.samples[row] + 1 : ends[row]].copy()
            for row in np.flatnonzero(step.samples > 1).tolist()
        }
        return StepResult(np.empty((0, 1), SCORE), prompt_scores=[], drafts=drafts)


class Proposer:
    def __init__(
        self,
        setup: WorkerSetup,
        drafter: Drafter,
        *,
        table: SlotTable,
        cache: KvCache,
        sampler: Sampler,
        hidden: Tensor,
        shapes: Shapes,
        graphs: Graphs,
    ) -> None:
        assert setup.draft is not None
        assert setup.speculation is not None
        budget = setup.token_budget
        longest = setup.speculation.num_speculative_tokens
        self._drafter = drafter
        self._ops = drafter.shard.ops
        self._table = table
        self._cache = cache
        self._sampler = sampler
        self._shapes = shapes
        self._graphs = graphs
        self._lead = setup.draft.lead
        most_drafts = min(setup.max_guesses, setup.slots)
        self.most_rows = rows = shapes.fit_samples(max(most_drafts, 1))

        self.taps: list[Tap] = []
        self._features = hidden
        if isinstance(head := setup.draft.head, EagleSpec):
            tapped = hidden.new_zeros(budget, len(head.taps), hidden.shape[1])
            self.taps = list(map(Tap, head.taps, tapped.unbind(1)))
            self._features = tapped.flatten(1)
        taps_last_layer = any(tap.layer == len(setup.spec.layers) for tap in self.taps)
        # Then the model's last MLP must run for every token, and not only for those that sample.
        self.reads_all_hidden = isinstance(head, MtpSpec) or taps_last_layer
        self._condensed = hidden.new_zeros(budget, drafter.carried_size)
        self._carried = hidden.new_zeros(rows, drafter.carried_size)
        self._batch = table.rows.new_zeros(budget + longest)  # Its tokens, before any is sampled.
        self._depths = torch.arange(longest, dtype=torch.int32, device=hidden.device)
        # Of each row's cache entry, of the token that it reads, and of its guess.
        self._positions = table.rows.new_zeros(3, round_up(rows, ALIGNMENT))
        self._offsets = table.rows.new_tensor([[-self._lead], [0], [1]])
        self._results = table.rows.new_zeros(rows, 1, SCORE.itemsize // torch.int32.itemsize)

    def stage(self, step: Step, first_tokens: np.ndarray, staging: Staging) -> Drafted:
        """It takes the same room in every step."""
        rows = step.drafting.rows if step.drafting else first_tokens[:0]
        skipped = step.counts[rows] - step.samples[rows]
        size = self._shapes.fit_samples(len(rows))
        most = self.most_rows
        return Drafted(
            staging.put(step.slots[rows], most, fill=self._table.padding_slot)[:size],
            staging.put(first_tokens[rows] + skipped, most)[:size],
            staging.put(step.first_sampled[rows], most, fill=1)[:size],
            staging.put(step.samples[rows] - 1, most)[:size],
        )

    def report_drafts(
        self, step: Step, first_tokens: np.ndarray, slots: Tensor, positions: Tensor
    ) -> PendingDrafts:
        """The driver gets the very tokens that the model reads, so no draft can be stale."""
        tokens = self._table.tokens[slots, positions]
        self._batch[: len(tokens)] = tokens
        on_host = tokens.to("cpu", non_blocking=True)
        copied = None
        if tokens.is_cuda:
            copied = torch.cuda.Event()
            copied.record()
        return PendingDrafts(step, first_tokens, on_host, copied)

    def propose(self, proposal: Proposal, length: int) -> None:
        """The drafter must follow every step, even if it drafts nothing."""
        shape, slots, positions, drafted = proposal
        self._graphs.run(("follow", shape), partial(self._follow, slots, positions))
        if length:
            rows = len(drafted.slots)
            self._graphs.run(("accept", rows), partial(self._accept, drafted))
            for _ in range(length):
                self._graphs.run(("guess", rows), partial(self._guess, drafted.slots))

    def _follow(self, slots: Tensor, positions: Tensor) -> None:
        """Give the drafter keys and values for the step's tokens."""
        entries = self._ops.gather(self._table, slots, positions)
        tokens = self._ops.gather(self._table, slots, positions + self._lead).tokens
        condensed = self._drafter.condense(self._features[: len(slots)])
        self._condensed[: len(slots)] = condensed
        caches = self._cache.open_draft(entries.locations)
        self._drafter.store(tokens, positions, caches, condensed)

    def _accept(self, drafted: Drafted) -> None:
        """Move each row to the last token that the driver will keep."""
        slots, tokens, positions, guesses = (column[:, None] for column in drafted)
        depths = self._depths
        sampled = self._table.tokens[slots, (positions + depths).clamp(max=self._table.max_length)]
        is_right = (sampled == self._batch[1:][tokens + depths]) & (depths < guesses)
        held = is_right.cumprod(1, dtype=torch.int32).sum(1, dtype=torch.int32)
        rows = len(held)
        torch.add(drafted.positions + held, self._offsets, out=self._positions[:, :rows])
        torch.index_select(self._condensed, 0, drafted.tokens + held, out=self._carried[:rows])

    def _guess(self, slots: Tensor) -> None:
        """Draw one more token for each row, into its slot."""
        rows = len(slots)
        entry_at, token_at, guess_at = self._positions[:, :rows]
        self._cache.plan_guesses(slots, entry_at)
        caches = self._cache.open_draft(self._ops.gather(self._table, slots, entry_at).locations)
        tokens = self._ops.gather(self._table, slots, token_at).tokens
        hidden, carried = self._drafter.forward(tokens, entry_at, caches, self._carried[:rows])
        self._carried[:rows] = carried
        logits = self._sampler.planes[:, :rows]
        self._drafter.logits(hidden, logits[0])
        self._sampler.draw(logits, slots, guess_at, self._results[:rows])
        self._positions += 1
