"""The driver's one interface to speculation: what stands between it and the scheduler's plans."""

from typing import Protocol

from engine.protocol.worker_setup import WorkerSetup
from engine.scheduling.plan import Plan
from engine.scheduling.prompt_lookup import PromptLookup
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.speculator import Speculator


class Guesser(Protocol):
    def awaits(self, flying: Plan) -> bool:
        """Whether that step must be committed before the next one is planned."""

    def plan(self, *, is_settled: bool) -> Plan | None:
        """The next step, with any drafts. `is_settled` says that no step is in flight."""

    def review(self, plan: Plan) -> None:
        """Learn from a step that is committed."""


class NoGuesser:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def awaits(self, flying: Plan) -> bool:
        return False

    def plan(self, *, is_settled: bool) -> Plan | None:
        return self._scheduler.plan({})

    def review(self, plan: Plan) -> None:
        pass


def choose_guesser(scheduler: Scheduler, setup: WorkerSetup) -> Guesser:
    if setup.speculation is None:
        return NoGuesser(scheduler)
    if setup.draft is None:
        return PromptLookup(scheduler, setup.speculation, setup.max_samples)
    return Speculator(scheduler, setup.speculation, setup.max_guesses, setup.max_model_len)
