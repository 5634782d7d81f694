"""Which parts of the ranks' memory are asleep, and what may be asked of them meanwhile."""

from dataclasses import replace

from engine.driver.ledger import Ledger
from engine.errors import EngineError, RequestError
from engine.protocol.commands import TAGS, WEIGHTS, WEIGHTS_ASLEEP, Command, Receipt, Sleep, WakeUp
from engine.protocol.steps import Guidance, Step, StepResult, Workers


class Slumber:
    def __init__(self, ledger: Ledger, *, is_enabled: bool) -> None:
        self.tags: tuple[str, ...] = ()  # Those that are asleep.
        self.level = 1  # Of the weights' last sleep.
        self._ledger = ledger
        self._is_enabled = is_enabled

    def check(self, sleep: Sleep) -> None:
        if not self._is_enabled:
            raise RequestError("this engine can't sleep; start it with enable_sleep_mode")
        if self._ledger.is_open:
            raise RequestError("an update is open; finish or abort it first")
        if WEIGHTS in self.tags and sleep.level > self.level:
            raise RequestError("the weights sleep at level 1; wake them up first", "level")

    def check_weights(self) -> None:
        if WEIGHTS in self.tags:
            raise RequestError(WEIGHTS_ASLEEP)

    def sleep(self, sleep: Sleep, workers: Workers) -> None:
        sleep = replace(sleep, tags=tuple(tag for tag in sleep.tags if tag not in self.tags))
        # First, so that a rank that is lost now is lost in its sleep.
        self.tags = tuple(tag for tag in TAGS if tag in self.tags + sleep.tags)
        if WEIGHTS in sleep.tags:
            self.level = sleep.level
        self._ledger.drop(workers.control(sleep).written)

    def wake_up(self, wake: WakeUp, workers: Workers) -> None:
        woken = tuple(tag for tag in self.tags if tag in wake.tags)
        if woken and (refusal := workers.control(WakeUp(woken)).refusal):
            raise EngineError(f"{refusal}; free the card's memory, and call wake_up again")
        self.tags = tuple(tag for tag in self.tags if tag not in woken)


class NoWorkers:
    """In place of ranks that were lost in their sleep. New ones would take a trainer's memory."""

    blocks = 0
    slots = 0

    def send(self, message: Step | Guidance) -> None:
        raise AssertionError("no step runs during sleep")

    def collect(self) -> StepResult:
        raise AssertionError("no step runs during sleep")

    def check(self) -> None:
        pass

    def control(self, command: Command) -> Receipt:
        return Receipt([], "the ranks were lost in their sleep; wake_up starts new ones")

    def close(self) -> None:
        pass
