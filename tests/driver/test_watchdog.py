"""When a watchdog calls processes late and hung, at the default timeout and on a test's clock."""

from types import SimpleNamespace

import pytest

from engine import EngineConfig
from engine.driver.watchdog import Sign, Watchdog

ROUND_S = 0.25


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("engine.driver.watchdog.time", clock)
    return clock


@pytest.fixture
def watchdog(clock):
    return Watchdog(EngineConfig(model="m").hang_timeout_s, processes=2)


@pytest.fixture
def watch(clock, watchdog):
    """Shows the same signs for some seconds, and returns the verdict."""

    def watch(seconds, *signs, work_is_due=True):
        for _ in range(int(seconds / ROUND_S)):
            clock.now += ROUND_S
            watchdog.note(signs, work_is_due=work_is_due)
        return "hung" if watchdog.is_hung else "late" if watchdog.is_late else "fine"

    return watch


@pytest.mark.parametrize(
    "signs", [(Sign.WORKING, Sign.SILENT), (Sign.WAITING, Sign.WAITING)], ids=["silent", "stuck"]
)
def test_a_fault_is_late_after_five_seconds_and_hung_after_thirty(watch, signs):
    verdicts = [watch(seconds, *signs) for seconds in (5, ROUND_S, 25 - ROUND_S, ROUND_S)]
    assert verdicts == ["fine", "late", "late", "hung"]


def test_waiting_is_fine_while_another_works_or_nothing_is_due(watch):
    assert watch(600, Sign.WAITING, Sign.WORKING) == "fine"
    assert watch(600, Sign.WAITING, Sign.WAITING, work_is_due=False) == "fine"


def test_the_watchers_own_pause_does_not_count(clock, watch):
    clock.now += 600
    assert watch(ROUND_S, Sign.SILENT, Sign.SILENT) == "fine"


def test_gpu_steps_may_grow_past_the_timeout_and_are_then_forgotten(watch):
    for seconds in range(4, 60, 4):
        assert watch(seconds, Sign.WAITING, Sign.WAITING) == "fine"
        watch(ROUND_S, Sign.WORKING, Sign.WORKING)
    watch(3600, Sign.WORKING, Sign.WORKING)
    assert watch(31, Sign.WAITING, Sign.WAITING) == "hung"
