"""The second half of a step: the head, sampling and scores, and their one copy to the host."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.arithmetic import ceil_div, round_up
from engine.kernels.slices import Draws
from engine.kernels.slot_table import SlotTable
from engine.kernels.staging import ALIGNMENT, Staging
from engine.models.decoder import Decoder
from engine.protocol.messages import SCORE
from engine.protocol.steps import MASK_BITS, Guidance, Step, StepResult
from engine.protocol.worker_setup import WorkerSetup
from engine.runtime.graphs import Graphs
from engine.runtime.layout import spread
from engine.runtime.vocabulary import Need, Slices, Whole

SCORING_BYTES = {"cuda": 256 << 20, "cpu": 32 << 20}  # Logits alive at once, for any prompt.
MOST_SCORED = 1024  # Tokens at once.
SCORING_STEP = 64  # On a GPU a product of a new size loads a kernel, so sizes are multiples of it.


@dataclass(frozen=True, slots=True)
class Targets:
    """Tokens to choose or to score, on the device."""

    hidden_rows: Tensor
    slots: Tensor
    positions: Tensor
    ks: Tensor

    def cut(self, start: int, end: int) -> "Targets":
        columns = self.hidden_rows, self.slots, self.positions, self.ks
        return Targets(*(column[start:end] for column in columns))


@dataclass(frozen=True, slots=True)
class Pending:
    """A result on its way to the host."""

    step: Step
    k: int
    host: np.ndarray
    first_prompt_row: int
    pooled: Tensor | None  # On the host.
    copied: torch.cuda.Event | None

    @property
    def is_ready(self) -> bool:
        return self.copied is None or self.copied.query()

    def wait(self) -> StepResult:
        if self.copied is not None:
            self.copied.synchronize()
        prompt_scores = []
        start = self.first_prompt_row
        for scoring in self.step.scorings:
            prompt_scores.append(self._table(start, scoring.count, scoring.k))
            start += scoring.count
        samples = self._table(0, int(self.step.samples.sum()), self.k)
        pooled = [] if self.pooled is None else [row.copy() for row in self.pooled.numpy()]
        return StepResult(samples, prompt_scores, pooled)

    def _table(self, start: int, count: int, k: int) -> np.ndarray:
        return self.host[start : start + count, : 1 + k].copy().view(SCORE)[..., 0]


class Sampler:
    def __init__(
        self, setup: WorkerSetup, decoder: Decoder, table: SlotTable, hidden: Tensor, graphs: Graphs
    ) -> None:
        device = hidden.device
        width = decoder.shard.vocab_rows
        rows = setup.max_samples
        self._decoder = decoder
        self._ops = decoder.ops
        self._table = table
        self._hidden = hidden
        self._graphs = graphs
        self._rows = rows
        self._first = decoder.shard.vocab_start
        self._columns = min(max(setup.sampled_vocab - self._first, 0), width)
        self._vocabulary: Whole | Slices = Whole(decoder.ops)
        if decoder.group.backend:
            self._vocabulary = Slices(
                decoder.ops,
                decoder.group,
                width=width,
                vocab=setup.spec.vocab_size,
                sampled=setup.sampled_vocab,
            )
        self._needs = np.zeros(len(table.rows), np.int8)  # By slot.

        self._scoring_step = SCORING_STEP if device.type == "cuda" else 1
        affordable = SCORING_BYTES[device.type] // (width * torch.float32.itemsize)
        # Sampling has two rows of logits for each of its own, and scoring may as well use them.
        chunk = min(max(affordable, 2 * rows), setup.token_budget, MOST_SCORED)
        self.chunk = max(chunk // SCORING_STEP, 1) * SCORING_STEP
        logit_rows = max(self.chunk, 2 * rows)
        self._logits = torch.empty(logit_rows, width, dtype=torch.float32, device=device)
        self.planes = self._logits[: 2 * rows].view(2, rows, width)

        words = SCORE.itemsize // torch.int32.itemsize
        most_scored = round_up(setup.token_budget, self._scoring_step)
        shape = rows + most_scored, 1 + setup.config.max_logprobs, words
        self._results = torch.zeros(shape, dtype=torch.int32, device=device)
        self._hosts = [
            torch.empty(shape, dtype=torch.int32, pin_memory=device.type == "cuda")
            for _ in range(2)
        ]
        self._mask_words = ceil_div(setup.sampled_vocab, MASK_BITS)
        self._guide = Staging(round_up(rows, ALIGNMENT) + rows * self._mask_words, device)
        self._mask_rows, self._masks = self._stage_masks(np.full(rows, -1), np.empty(0), rows)
        self._no_masks = torch.full_like(self._mask_rows, -1)

    @property
    def scratch(self) -> Tensor:
        return self._logits

    def stage_samples(
        self, step: Step, first_tokens: np.ndarray, ks: np.ndarray, size: int, staging: Staging
    ) -> Targets:
        """Padded to `size`. Call it first, so that its addresses never depend on the batch."""
        for admission in step.admissions:
            self._needs[admission.slot] = self._vocabulary.need_of(admission.params)
        skipped = step.counts - step.samples
        slots = np.repeat(step.slots, step.samples)
        return Targets(
            staging.put(spread(first_tokens + skipped, step.samples), self._rows)[:size],
            staging.put(slots, self._rows, fill=self._table.padding_slot)[:size],
            staging.put(spread(step.starts + skipped + 1, step.samples), self._rows)[:size],
            staging.put(ks[slots], self._rows, fill=-1)[:size],
        )

    def stage_scorings(self, step: Step, first_tokens: np.ndarray, staging: Staging) -> Targets:
        rows, starts, counts, ks = np.array(
            [(each.row, each.start, each.count, each.k) for each in step.scorings]
        ).T
        size = round_up(int(counts.sum()), self._scoring_step)
        return Targets(
            staging.put(spread(first_tokens[rows] + starts - step.starts[rows], counts), size),
            staging.put(np.repeat(step.slots[rows], counts), size),
            staging.put(spread(starts + 1, counts), size),
            staging.put(np.repeat(ks, counts), size, fill=-1),
        )

    def warm_head(self) -> None:
        for size in range(self._scoring_step, self.chunk + 1, self._scoring_step):
            self._decoder.logits(self._hidden[:1].repeat(size, 1), self._logits[:size])

    def score_prompts(self, targets: Targets) -> None:
        for start in range(0, len(targets.slots), self.chunk):
            part = targets.cut(start, start + self.chunk)
            logits = self._logits[: len(part.slots)]
            results = self._results[self._rows + start :]
            self._decoder.logits(self._hidden.index_select(0, part.hidden_rows), logits)
            self._vocabulary.score(
                logits, self._table, part.slots, part.positions, part.ks, results
            )

    def sample(self, step: Step, targets: Targets, guidance: Guidance | None) -> None:
        processors = {}
        if guidance is not None:
            guided = np.flatnonzero(np.repeat(step.guided, step.samples))
            mask_rows = np.full(self._rows, -1)
            mask_rows[guided] = guidance.mask_rows
            self._stage_masks(mask_rows, guidance.masks, len(guidance.masks))
            processors = {int(guided[row]): call for row, call in guidance.processors.items()}
        for need in self._needs_of(step):
            work = partial(self._sample, targets, need, processors)
            if processors:
                work()
            else:
                self._graphs.run((len(targets.slots), need), work)

    def draw(self, logits: Tensor, slots: Tensor, positions: Tensor, results: Tensor) -> None:
        """Guess tokens, with their slots' settings and noise, into `results` and the slots.

        `logits` is [2, rows, vocab_rows]: this rank's slice, then room for a changed copy. No
        grammar applies, and on several ranks no top-k beyond what a ballot lists.
        """
        draws = self._adjusted(logits, slots, positions, self._no_masks)
        self._vocabulary.draw(draws, results, Need.TOKENS)

    def copy_out(self, step: Step, k: int, turn: int, pooled: Tensor | None) -> Pending:
        prompt_rows = sum(scoring.count for scoring in step.scorings)
        end = self._rows + prompt_rows if prompt_rows else int(step.samples.sum())
        self._hosts[turn][:end].copy_(self._results[:end], non_blocking=True)
        copied = None
        if self._results.is_cuda:
            copied = torch.cuda.Event()
            copied.record()
        return Pending(step, k, self._hosts[turn].numpy(), self._rows, pooled, copied)

    def _stage_masks(
        self, mask_rows: np.ndarray, masks: np.ndarray, count: int
    ) -> tuple[Tensor, Tensor]:
        self._guide.begin()
        places = self._guide.put(mask_rows), self._guide.put(masks, count * self._mask_words)
        self._guide.upload()
        return places[0], places[1].view(count, self._mask_words)

    def _needs_of(self, step: Step) -> tuple[Need, ...]:
        """The greatest of the step's. Warm-up, which runs on the padding slot, has them all."""
        if step.slots[0] == self._table.padding_slot:
            return self._vocabulary.needs
        return (Need(self._needs[step.slots].max()),)

    def _sample(self, targets: Targets, need: Need, processors: dict) -> None:
        slots = targets.slots
        positions = targets.positions
        results = self._results
        logits = self.planes[:, : len(slots)]
        self._decoder.logits(self._hidden.index_select(0, targets.hidden_rows), logits[0])
        draws = self._adjusted(logits, slots, positions, self._mask_rows)
        for row, process in processors.items():
            # A processor can't bring back what a grammar or min_tokens has banned.
            before = logits[1, row]
            before.copy_(torch.where(before == -torch.inf, before, process(before)))
        self._vocabulary.draw(draws, results, need)
        if need >= Need.SCORES:
            self._vocabulary.score(logits[0], self._table, slots, positions, targets.ks, results)

    def _adjusted(
        self, logits: Tensor, slots: Tensor, positions: Tensor, mask_rows: Tensor
    ) -> Draws:
        table = self._table
        self._ops.adjust(
            logits, table, slots, positions, mask_rows, self._masks, self._columns, self._first
        )
        return Draws(logits, table, slots, positions, self._first, self._columns)
