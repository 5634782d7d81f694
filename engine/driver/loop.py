"""The engine's loop: it plans steps, hands them to the workers and reports what comes back."""

import logging
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tokenizers

from engine.driver.reporter import Reporter
from engine.errors import EngineError, RequestError, StartupError
from engine.grammar.compiler import GrammarCompiler
from engine.grammar.cursor import Grammar
from engine.protocol.messages import Delta, Request, Stats
from engine.protocol.steps import Launcher, WorkerSetup, WorkersLost
from engine.scheduling.drafts import Drafter
from engine.scheduling.plan import Plan
from engine.scheduling.scheduler import Scheduler

log = logging.getLogger("quire")
CRASHES_TO_FAIL = 2  # A request that was running at this many may be their cause.


@dataclass(frozen=True)
class DriverSetup:
    workers: WorkerSetup
    tokenizer_json: str | None
    eos_ids: frozenset[int]


class Driver:
    """Not thread-safe: one thread adds requests and calls `turn`."""

    def __init__(self, setup: DriverSetup, launch: Launcher, *, warm: bool = False) -> None:
        """`warm` prepares for grammars while the workers load, so that the first stalls nobody."""
        shape, config, text = setup.workers, setup.workers.config, setup.tokenizer_json
        self._grammars = GrammarCompiler(text, shape.sampled_vocab) if text else None
        self._compilers = ThreadPoolExecutor(2, "quire-grammar")
        if warm and self._grammars:
            self._compilers.submit(self._grammars.warm)
        self._launch = launch
        self._workers = launch(shape)
        # Replacements get the same pool, since requests were admitted against it.
        self._relaunch_setup = replace(
            shape, config=replace(config, num_gpu_blocks_override=self._workers.pages)
        )
        self.pool_tokens = self._workers.pages * config.block_size
        self.scheduler = Scheduler(
            pages=self._workers.pages,
            page_size=config.block_size,
            slots=config.max_num_seqs,
            max_length=min(shape.max_model_len, self.pool_tokens),
            token_budget=shape.token_budget,
            prefix_caching=config.enable_prefix_caching,
            long_rope_after=shape.spec.long_rope_after,
        )
        self._drafter = None
        if config.prompt_lookup:
            self._drafter = Drafter(self.scheduler.slots, shape.max_samples)
        tokenizer = tokenizers.Tokenizer.from_str(text) if text else None
        self._reporter = Reporter(
            self.scheduler, tokenizer, setup.eos_ids, shape.spec.vocab_size, shape.sampled_vocab
        )
        self._compiling: dict[str, tuple[Request, Future[Grammar]]] = {}
        self._flying: Plan | None = None  # Sent to the workers and not yet committed.
        self._weight_updates: list[Any] = []  # What replacement workers must apply, in order.

    @property
    def busy(self) -> bool:
        return bool(self._flying or self.scheduler.busy or self._compiling)

    def add(self, request: Request) -> None:
        if request.grammar is None or self._grammars is None:
            return self._reporter.start(request, None)
        future = self._compilers.submit(self._grammars.compile, request.grammar, request.stop_ids)
        self._compiling[request.id] = request, future

    def abort(self, request_id: str) -> None:
        if compiling := self._compiling.pop(request_id, None):
            compiling[1].cancel()
        self._reporter.drop(request_id)

    def turn(self) -> list[Delta]:
        """Launch one step and commit the one before it, so the host works while the device does."""
        try:
            self._start_compiled()
            plan = self.scheduler.plan(self._drafts())
            if plan:
                self._send(plan)
            self._commit()
            if plan and plan.step.guided.any():
                self._workers.send(guidance := self._reporter.guidance(plan))
                self._reporter.jump_forward(guidance.masks)
            self._flying = plan
            if not self.busy:
                self._workers.check()
        except WorkersLost as loss:
            self._recover(loss)
        return self._reporter.take_deltas()

    def update_weights(self, weights: Any, version: int | None, *, keep: bool = True) -> int:
        """Change the weights of an idle engine. With `keep`, replacement workers get them too."""
        try:
            self._workers.update_weights(weights)
        except WorkersLost as loss:
            self._recover(loss)
            raise EngineError(f"the update failed, and the old weights are back: {loss}") from None
        if keep:
            earlier = self._weight_updates if isinstance(weights, Mapping) else []
            if isinstance(weights, dict) and earlier and isinstance(earlier[-1], dict):
                weights = earlier.pop() | weights
            self._weight_updates = [*earlier, weights]
        self.reset_prefix_cache()
        reporter = self._reporter
        reporter.weights_version = reporter.weights_version + 1 if version is None else version
        return reporter.weights_version

    def reset_prefix_cache(self) -> None:
        self.scheduler.pool.forget()

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return Stats(
            running=len(scheduler.slots.sequences),
            waiting=len(scheduler.waiting) + len(self._compiling),
            waiting_tokens=scheduler.waiting.tokens,
            pages=scheduler.pool.size,
            free_pages=scheduler.pool.free,
            preemptions=scheduler.preemptions,
            weights_version=self._reporter.weights_version,
            **self._reporter.counts,
        )

    def close(self) -> None:
        self._compilers.shutdown(wait=False, cancel_futures=True)
        self._workers.close()

    def _start_compiled(self) -> None:
        if self._compiling and not (self._flying or self.scheduler.busy):
            wait([future for _, future in self._compiling.values()], 0.02, FIRST_COMPLETED)
        for request, future in list(self._compiling.values()):
            if future.done():
                del self._compiling[request.id]
                if error := future.exception():
                    reason = f"the grammar did not compile: {error}"
                    self._reporter.fail(request.id, reason, by_grammar=True)
                else:
                    self._reporter.start(request, future.result())

    def _drafts(self) -> dict[int, np.ndarray] | None:
        """A guess needs the sequence's latest token, so the step in flight is committed first."""
        if self._drafter is None:
            return None
        waiting = bool(self.scheduler.waiting)
        if self._flying and (self._flying.drafts or (not waiting and self._drafter.promising())):
            self._commit()
        return None if self._flying or waiting else self._drafter.guess()

    def _send(self, plan: Plan) -> None:
        self._workers.send(plan.step)
        self._reporter.counts["steps"] += 1
        self._reporter.counts["computed_tokens"] += int(plan.step.counts.sum())

    def _commit(self) -> None:
        if plan := self._flying:
            self._reporter.commit(plan, self._workers.collect())
            self._flying = None
            if self._drafter is not None:
                self._drafter.review(plan)

    def _recover(self, loss: WorkersLost) -> None:
        """Replace every rank. Sequences go on from their tokens, with their cursors untouched."""
        log.warning("Lost a worker (%s); starting new ones", loss)
        self._flying = None
        suspects = set()
        for sequence in self.scheduler.slots.sequences.values():
            sequence.crashes += 1
            if sequence.crashes >= CRASHES_TO_FAIL:
                suspects.add(sequence.request.id)
        for request_id in suspects:
            self._reporter.fail(request_id, "the workers crashed twice while running this request")
        self.scheduler.restart()
        self._workers.close()
        self._workers = self._launch(self._relaunch_setup)
        try:
            for weights in self._weight_updates:
                self._workers.update_weights(weights)
        except RequestError as error:
            # Serving other weights under the same version would be worse.
            raise StartupError(f"new workers can't load the updated weights: {error}") from None
        self._reporter.counts["worker_restarts"] += 1
