"""The engine's loop: it plans steps, hands them to the workers and reports what comes back."""

import logging
from dataclasses import dataclass

import tokenizers

from engine.arithmetic import ceil_div
from engine.driver.adapters import Adapters
from engine.driver.cursors import CursorMaker
from engine.driver.guidance import Guide
from engine.driver.ledger import Ledger
from engine.driver.recovery import Recovery
from engine.driver.reporter import Reporter
from engine.driver.slumber import NoWorkers, Slumber
from engine.driver.suspects import Suspects
from engine.driver.updates import Updates
from engine.errors import (
    CrashError,
    EngineError,
    GrammarError,
    StartupError,
    WeightsChangedError,
)
from engine.grammar.cursor import Cursor
from engine.protocol.adapters import Roster
from engine.protocol.commands import (
    AbortRequests,
    Command,
    FinishUpdate,
    Inspect,
    ListAdapters,
    LoadAdapter,
    Pause,
    PauseMode,
    ReloadWeights,
    ResetPrefixCache,
    Resume,
    Sleep,
    Standing,
    UnloadAdapter,
    UpdateWeights,
    WakeUp,
)
from engine.protocol.messages import Delta, Limits, Request, Stats
from engine.protocol.steps import Launcher, WorkersLost
from engine.protocol.worker_setup import WorkerSetup
from engine.scheduling.cache import Cache
from engine.scheduling.guessers import choose_guesser
from engine.scheduling.plan import Plan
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
        self._setup = settled
        self._recovery = Recovery(launch, settled)
        self._ledger = Ledger(config.weight_update_timeout_s)
        self._slumber = Slumber(self._ledger, is_enabled=config.enable_sleep_mode)
        self._updates = Updates(self._ledger, self._recovery, self._slumber)
        self._adapters = Adapters(config)
        self._is_paused = False
        self._keeps_requests = False  # Of the latest pause or sleep.
        self._oldest_version = 0  # Running requests have been kept through every update since.

        self.scheduler = _make_scheduler(settled, workers.blocks, longest)
        self._guesser = choose_guesser(self.scheduler, settled)
        text = setup.tokenizer_json
        tokenizer = tokenizers.Tokenizer.from_str(text) if text else None
        self._reporter = Reporter(self.scheduler, tokenizer, setup.eos_ids, settled.spec.vocab_size)
        self._guide = Guide(self.scheduler, self._reporter, settled)
        self._suspects = Suspects(self.scheduler)
        self._flying: Plan | None = None  # Sent to the workers and not yet committed.

    @property
    def busy(self) -> bool:
        """Whether `turn` has work to do."""
        return not self.is_held and (self._is_stepping or len(self._cursors) > 0)

    @property
    def is_held(self) -> bool:
        """Whether requests must wait, for a `Resume`, a `WakeUp` or the end of an update."""
        return self._is_paused or self.is_asleep or self._ledger.is_open

    @property
    def is_asleep(self) -> bool:
        return bool(self._slumber.tags)

    def turn(self) -> list[Delta]:
        """Launch one step and commit the one before it, so the host works while the device does."""
        self._guide.begin_turn()
        self._ledger.expire()
        try:
            if not self.is_held:
                self._refuse_if_incomplete()
                self._start_compiled()
                plan = self._plan()
                self._launch(plan)
                self._commit()
                self._read_drafts(plan)
                self._guide_samples(plan)
                self._flying = plan
            self._discard_retired_adapters()
            if not self.busy:
                self._workers.check()
        except WorkersLost as loss:
            self._recover(loss)
        self._suspects.review()
        return self._reporter.take_deltas()

    def add(self, request: Request) -> None:
        if refusal := self._refusal(request) or self._adapters.refusal(request):
            return self._reporter.fail(request.id, refusal)
        request = self._adapters.bind(request)
        if request.grammar is None:
            self._start(request, cursors={})
        else:
            self._cursors.submit(request)

    def abort(self, request_id: str) -> None:
        self._cursors.cancel(request_id)
        self._reporter.drop(request_id)

    def control(self, command: Command) -> Standing | Roster | int | None:
        """The caller waits until the driver is idle, if the command needs that."""
        match command:
            case ResetPrefixCache(running_too=True):
                self._land()
                self.scheduler.restart()
            case ResetPrefixCache():
                self.scheduler.cache.forget()
            case Pause():
                self._pause(command)
            case Resume():
                self._is_paused = False
            case Sleep():
                self._sleep(command)
            case WakeUp():
                self._wake_up(command)
                return self._standing(with_names=False)
            case AbortRequests():
                return self._abort_with_output(command)
            case LoadAdapter() | UnloadAdapter():
                return self._change_adapters(command)
            case ListAdapters():
                return self._adapters.roster
            case Inspect(with_names):
                return self._standing(with_names=with_names)
            case _:
                return self._update(command)
        return None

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
            weights_owed=len(self._ledger.owed),
            **self._reporter.counts,
            **scheduler.fetches.counts,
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

    # Requests that arrive.

    def _refusal(self, request: Request) -> EngineError | None:
        """Why a request that another engine accepted can't run here."""
        longest = self.limits.longest_sequence
        if len(request.prompt) + request.max_tokens > longest:
            return EngineError(f"this engine holds {longest} tokens at most")
        served = self._reporter.weights_version
        begun = request.weights_version
        if begun is not None and not self._oldest_version <= begun <= served:
            return WeightsChangedError(
                f"the request began under weights version {request.weights_version}, and can't "
                f"go on under version {served}; send it again from its start"
            )
        return None

    def _start(self, request: Request, cursors: dict[int, Cursor]) -> None:
        self._guide.open(self._reporter.start(request, cursors))

    # The stages of a turn.

    def _refuse_if_incomplete(self) -> None:
        if fault := self._ledger.fault:
            for request in self._requests():
                self._cursors.cancel(request.id)
                self._reporter.fail(request.id, fault)

    def _start_compiled(self) -> None:
        for request, cursors in self._cursors.take_finished(may_wait=not self._is_stepping):
            if error := cursors.exception():
                reason = f"the grammar did not compile: {error}"
                self._reporter.fail(request.id, GrammarError(reason))
            else:
                self._start(request, cursors.result())

    def _plan(self) -> Plan | None:
        if self._flying and self._guesser.awaits(self._flying):
            self._commit()
        return self._guesser.plan(is_settled=self._flying is None)

    def _launch(self, plan: Plan | None) -> None:
        if plan:
            self._adapters.supply(plan.step, self._workers)
            self._workers.send(plan.step)
            self._reporter.counts["steps"] += 1
            self._reporter.counts["computed_tokens"] += int(plan.step.counts.sum())

    def _commit(self) -> None:
        if plan := self._flying:
            self._reporter.commit(plan, self._workers.collect())
            self._flying = None
            self._guesser.review(plan)

    def _read_drafts(self, plan: Plan | None) -> None:
        """A drafter's guesses arrive while the step that checks them runs."""
        if plan and plan.drafts and self._setup.draft:
            plan.drafts.update(self._workers.collect().drafts)

    def _guide_samples(self, plan: Plan | None) -> None:
        if plan and plan.step.guided.any():
            guidance, masked = self._guide.guidance(plan)
            self._workers.send(guidance)
            self._guide.jump_forward(plan, masked, guidance.masks)

    def _discard_retired_adapters(self) -> None:
        if self._adapters.retired:
            compiling = {request.adapter_number for request in self._cursors.requests}
            in_use = self.scheduler.seating.parties.keys() | compiling
            self._adapters.discard_retired(in_use, self._workers)

    # Commands.

    def _update(self, command: Command) -> int:
        try:
            self._updates.obey(command, self._workers)
        except WorkersLost as loss:
            self._recover(loss)
            outcome = self._ledger.fault or "the old weights are back"
            raise EngineError(f"the update failed, and {outcome}: {loss}") from None
        if isinstance(command, UpdateWeights | FinishUpdate):
            if not (self.is_held and self._keeps_requests):
                self._oldest_version = self._ledger.version
            self._reporter.change_version(self._ledger.version)
            self.scheduler.change_version(self._ledger.version)
        elif isinstance(command, ReloadWeights):  # Its folder may hold other weights by now.
            self.scheduler.restart()
        return self._ledger.version

    def _change_adapters(self, command: LoadAdapter | UnloadAdapter) -> Roster:
        try:
            self._adapters.obey(command, self._workers)
            self._discard_retired_adapters()
        except WorkersLost as loss:
            self._recover(loss)
            raise EngineError(
                f"a rank was lost as the adapters changed; try again: {loss}"
            ) from None
        return self._adapters.roster

    def _land(self) -> None:
        """Leave no step under way."""
        try:
            self._commit()
        except WorkersLost as loss:
            self._recover(loss)

    def _stop_running(self, mode: PauseMode) -> None:
        self._keeps_requests = mode == "keep"
        self._land()
        if mode == "abort":
            self._abort_with_output(AbortRequests())

    def _pause(self, pause: Pause) -> None:
        self._is_paused = True
        self._stop_running(pause.mode)
        if pause.clear_cache:
            self.scheduler.restart()

    def _sleep(self, sleep: Sleep) -> None:
        self._slumber.check(sleep)
        self._stop_running(sleep.mode)
        self.scheduler.restart()
        try:
            self._slumber.sleep(sleep, self._workers)
        except WorkersLost as loss:
            self._recover(loss)

    def _wake_up(self, wake: WakeUp) -> None:
        try:
            if not isinstance(self._workers, NoWorkers):
                return self._slumber.wake_up(wake, self._workers)
        except WorkersLost as loss:
            self._recover(loss)
        try:
            self._workers = self._recovery.replace_workers()
        except StartupError as error:
            raise EngineError(f"the ranks were lost in their sleep, and {error}") from None
        rest = tuple(tag for tag in self._slumber.tags if tag not in wake.tags)
        self._slumber.tags = ()
        if rest:
            self._sleep(Sleep(mode="keep", tags=rest))

    def _abort_with_output(self, command: AbortRequests) -> int:
        requests = [request for request in self._requests() if command.covers(request.label)]
        for request in requests:
            self._cursors.cancel(request.id)
            self._reporter.abort(request)
        return len(requests)

    def _requests(self) -> list[Request]:
        return self._reporter.requests + self._cursors.requests

    def _standing(self, *, with_names: bool) -> Standing:
        config = self._setup.config
        ledger = self._ledger
        return Standing(
            model=config.name,
            dtype=self._setup.dtype,
            max_model_len=self.limits.longest_sequence,
            logprobs_mode=config.logprobs_mode,
            lora_config=config.lora_config,
            ranks=config.tensor_parallel_size,
            version=ledger.version,
            label=str(ledger.version) if ledger.label is None else ledger.label,
            is_paused=self._is_paused,
            asleep=self._slumber.tags,
            sleep_level=self._slumber.level,
            is_in_group=self._updates.is_in_group,
            unkept=sorted(ledger.unkept) if with_names else [],
        )

    # Lost ranks.

    def _recover(self, loss: WorkersLost) -> None:
        """Replace every rank. Sequences go on from their tokens, with their cursors untouched."""
        when = " at wake_up" if self.is_asleep else ""
        log.warning("Lost a worker (%s); starting new ones%s", loss, when)
        self._flying = None
        self._updates.note_loss()
        self._adapters.note_loss()
        if (culprit := self._suspects.note_loss()) is not None:
            log.warning("Request %s crashed the workers twice while it ran alone", culprit)
            reason = "this request crashed the workers twice while it ran alone; don't repeat it"
            self._reporter.fail(culprit, CrashError(reason))
        self.scheduler.restart()
        self._workers.close()
        if self.is_asleep:
            self._workers = NoWorkers()
        else:
            self._workers = self._recovery.replace_workers()


def _make_scheduler(setup: WorkerSetup, blocks: int, longest: int) -> Scheduler:
    budget = setup.token_budget
    cache = Cache(
        setup.cache_layout, blocks, setup.slots, host_blocks=setup.host_blocks, chunk=budget
    )
    slots = Slots(min(setup.slots, budget), longest)  # Each needs a token of every step.
    return Scheduler(
        cache,
        slots,
        token_budget=budget,
        prefix_caching=setup.config.enable_prefix_caching,
        long_rope_after=setup.spec.long_rope_after,
        max_loras=setup.config.max_loras,
    )
