"""The engine's loop: it plans steps, hands them to the workers and reports what comes back."""

import logging
from dataclasses import dataclass

import tokenizers

from engine.arithmetic import ceil_div
from engine.driver.cursors import CursorMaker
from engine.driver.guidance import Guide
from engine.driver.recovery import Recovery
from engine.driver.reporter import Reporter
from engine.driver.suspects import Suspects
from engine.errors import (
    CrashError,
    EngineError,
    GrammarError,
    RequestError,
    WeightsChangedError,
)
from engine.grammar.cursor import Cursor
from engine.protocol.commands import Command, ResetPrefixCache, UpdateWeights
from engine.protocol.messages import Delta, Limits, Request, Stats
from engine.protocol.steps import Launcher, WorkerSetup, WorkersLost
from engine.scheduling.cache import Cache
from engine.scheduling.drafts import Drafts
from engine.scheduling.plan import Plan
from engine.scheduling.prompt_lookup import Drafter
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Slots

log = logging.getLogger("quire")


@dataclass(frozen=True)
class DriverSetup:
    workers: WorkerSetup
    tokenizer_json: str | None
    eos_ids: frozenset[int]


class Driver:
    """Not thread-safe: one thread adds requests and calls `turn`."""

    def __init__(self, setup: DriverSetup, launch: Launcher, *, warm: bool = False) -> None:
        """`warm` prepares for grammars while the workers load, so that the first stalls nobody."""
        self._cursors = CursorMaker(setup.tokenizer_json, setup.workers.sampled_vocab, warm=warm)
        self._workers = workers = launch(setup.workers)
        # Replacements get the same pool and slots, since requests were admitted against them.
        settled = setup.workers.with_settings(
            num_gpu_blocks_override=workers.blocks, max_num_seqs=workers.slots
        )
        config = settled.config
        self._layout = layout = settled.cache_layout
        longest = layout.longest_sequence(workers.blocks, settled.max_model_len)
        self.limits = Limits(max_num_seqs=workers.slots, longest_sequence=longest)
        self._recovery = Recovery(launch, settled)

        # Each running sequence needs a token of every step.
        slots = Slots(min(workers.slots, settled.token_budget), longest)
        self.scheduler = Scheduler(
            Cache(layout, workers.blocks, workers.slots),
            slots,
            token_budget=settled.token_budget,
            prefix_caching=config.enable_prefix_caching,
            long_rope_after=settled.spec.long_rope_after,
        )
        self._drafter = Drafter(slots, settled.max_samples) if config.prompt_lookup else None
        text = setup.tokenizer_json
        tokenizer = tokenizers.Tokenizer.from_str(text) if text else None
        self._reporter = Reporter(self.scheduler, tokenizer, setup.eos_ids, settled.spec.vocab_size)
        self._guide = Guide(self.scheduler, self._reporter, settled)
        self._suspects = Suspects(self.scheduler)
        self._flying: Plan | None = None  # Sent to the workers and not yet committed.

    @property
    def busy(self) -> bool:
        return self._is_stepping or len(self._cursors) > 0

    def turn(self) -> list[Delta]:
        """Launch one step and commit the one before it, so the host works while the device does."""
        self._guide.begin_turn()
        try:
            self._start_compiled()
            plan = self.scheduler.plan(self._drafts())
            self._launch(plan)
            self._commit()
            self._guide_samples(plan)
            self._flying = plan
            if not self.busy:
                self._workers.check()
        except WorkersLost as loss:
            self._recover(loss)
        self._suspects.review()
        return self._reporter.take_deltas()

    def add(self, request: Request) -> None:
        if refusal := self._refusal(request):
            self._reporter.fail(request.id, refusal)
        elif request.grammar is None:
            self._start(request, cursors={})
        else:
            self._cursors.submit(request)

    def abort(self, request_id: str) -> None:
        self._cursors.cancel(request_id)
        self._reporter.drop(request_id)

    def control(self, command: Command) -> int | None:
        """The caller waits until the driver is idle, if the command needs that."""
        match command:
            case UpdateWeights():
                return self._update_weights(command)
            case ResetPrefixCache():
                self.scheduler.cache.forget()
                return None
        raise RequestError(f"the driver can't obey {type(command).__name__}")

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return Stats(
            running=len(scheduler.slots.sequences),
            waiting=len(scheduler.waiting) + len(self._cursors),
            waiting_tokens=scheduler.waiting.tokens,
            spared_tokens=self._spared_tokens(),
            pages=scheduler.cache.blocks,
            free_pages=scheduler.cache.free_blocks,
            preemptions=scheduler.preemptions,
            worker_restarts=self._recovery.restarts,
            weights_version=self._reporter.weights_version,
            **self._reporter.counts,
        )

    def close(self) -> None:
        self._cursors.close()
        self._workers.close()

    @property
    def _is_stepping(self) -> bool:
        return self._flying is not None or self.scheduler.busy

    def _spared_tokens(self) -> int:
        """As if all that wait were of their mean length."""
        if not (waiting := self.scheduler.waiting):
            return 0
        blocks = len(waiting) * self._layout.blocks_for(ceil_div(waiting.tokens, len(waiting)))
        return max(waiting.tokens - blocks * self._layout.page_size, 0)

    def _refusal(self, request: Request) -> EngineError | None:
        """Why a request that another engine accepted can't run here."""
        longest = self.limits.longest_sequence
        if len(request.prompt) + request.max_tokens > longest:
            return EngineError(f"this engine holds {longest} tokens at most")
        served = self._reporter.weights_version
        if request.weights_version not in (None, served):
            return WeightsChangedError(
                f"the request began under weights version {request.weights_version}, and can't "
                f"go on under version {served}; send it again from its start"
            )
        return None

    def _start(self, request: Request, cursors: dict[int, Cursor]) -> None:
        self._guide.open(self._reporter.start(request, cursors))

    def _start_compiled(self) -> None:
        for request, cursors in self._cursors.take_finished(may_wait=not self._is_stepping):
            if error := cursors.exception():
                reason = f"the grammar did not compile: {error}"
                self._reporter.fail(request.id, GrammarError(reason))
            else:
                self._start(request, cursors.result())

    def _drafts(self) -> Drafts:
        """A guess needs the sequence's latest token, so the step in flight is committed first."""
        if self._drafter is None:
            return {}
        waiting = bool(self.scheduler.waiting)
        if self._flying and (self._flying.drafts or (not waiting and self._drafter.promising())):
            self._commit()
        return {} if self._flying or waiting else self._drafter.guess()

    def _launch(self, plan: Plan | None) -> None:
        if plan:
            self._workers.send(plan.step)
            self._reporter.counts["steps"] += 1
            self._reporter.counts["computed_tokens"] += int(plan.step.counts.sum())

    def _commit(self) -> None:
        if plan := self._flying:
            self._reporter.commit(plan, self._workers.collect())
            self._flying = None
            if self._drafter is not None:
                self._drafter.review(plan)

    def _guide_samples(self, plan: Plan | None) -> None:
        if plan and plan.step.guided.any():
            guidance, masked = self._guide.guidance(plan)
            self._workers.send(guidance)
            self._guide.jump_forward(masked, guidance.masks)

    def _update_weights(self, update: UpdateWeights) -> int:
        try:
            self._workers.control(update)
        except WorkersLost as loss:
            self._recover(loss)
            raise EngineError(f"the update failed, and the old weights are back: {loss}") from None
        self._recovery.remember(update)
        self.scheduler.cache.forget()
        following = self._reporter.weights_version + 1
        self._reporter.weights_version = following if update.version is None else update.version
        return self._reporter.weights_version

    def _recover(self, loss: WorkersLost) -> None:
        """Replace every rank. Sequences go on from their tokens, with their cursors untouched."""
        log.warning("Lost a worker (%s); starting new ones", loss)
        self._flying = None
        if (culprit := self._suspects.note_loss()) is not None:
            log.warning("Request %s crashed the workers twice while it ran alone", culprit)
            reason = "this request crashed the workers twice while it ran alone; don't repeat it"
            self._reporter.fail(culprit, CrashError(reason))
        self.scheduler.restart()
        self._workers.close()
        self._workers = self._recovery.replace_workers()
