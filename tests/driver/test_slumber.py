"""Ranks that are lost in their sleep are replaced only at the wake-up."""

import pytest

from engine.errors import RequestError
from engine.protocol.commands import Inspect, Sleep, StartUpdate, WakeUp
from engine.protocol.steps import WorkersLost
from tests.driver.test_recovery import failures, streams
from tests.driver.toy import drain, start


def lose(*_):
    raise WorkersLost("a rank died")


@pytest.mark.parametrize("noticed_by", ["check", "control"])
def test_kept_requests_outlast_a_sleep_in_which_a_rank_is_lost(noticed_by):
    driver = start(enable_sleep_mode=True)
    requests = streams(driver, 5)
    deltas = [delta for _ in range(5) for delta in driver.turn()]
    driver.control(Sleep(mode="keep"))
    setattr(driver._workers, noticed_by, lose)
    deltas += driver.turn()
    assert (driver.busy, driver.stats().worker_restarts) == (False, 0)
    with pytest.raises(RequestError, match="the weights are asleep"):
        driver.control(StartUpdate())
    driver.control(WakeUp(("weights",)))
    assert (driver.control(Inspect()).asleep, driver.stats().worker_restarts) == (("kv_cache",), 1)
    driver.control(WakeUp())
    assert failures(requests, deltas + drain(driver)) == {}
