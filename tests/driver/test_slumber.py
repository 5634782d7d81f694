"""What outlasts a sleep: requests that are kept, also when their ranks or replica are lost."""

import pytest

from engine.errors import RequestError
from engine.protocol.commands import (
    Inspect,
    Pause,
    Resume,
    Sleep,
    StartUpdate,
    UpdateWeights,
    WakeUp,
)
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


def test_a_rank_that_is_lost_between_two_wake_ups_needs_no_third():
    driver = start(enable_sleep_mode=True)
    requests = streams(driver, 2)
    driver.control(Sleep(mode="keep"))
    driver.control(WakeUp(("weights",)))
    driver._workers.check = lose
    deltas = driver.turn()
    with pytest.raises(RequestError, match="wake_up starts new ones"):
        driver.control(StartUpdate())
    driver.control(WakeUp(("kv_cache",)))
    assert driver.control(Inspect()).asleep == ()
    assert failures(requests, deltas + drain(driver)) == {}


@pytest.mark.parametrize(
    ("hold", "release"), [(Pause("keep"), Resume()), (Sleep(mode="keep"), WakeUp())]
)
def test_a_stream_that_was_kept_through_an_update_can_move_before_its_next_token(hold, release):
    lost, other = (start(enable_sleep_mode=True) for _ in range(2))
    (whole,) = streams(lost, 1)
    begun = drain(lost)[:3]
    for command in (hold, WakeUp(("weights",)), UpdateWeights("folder"), release):
        other.control(command)
    other.add(whole.after(begun))
    rest = drain(other)
    assert failures([whole], begun + rest) == {}
    assert {delta.weights_version for delta in rest} == {1}

    other.control(UpdateWeights("folder"))  # This one waits for all running requests.
    other.add(whole.after(begun))
    assert [delta.error_kind for delta in other.turn()] == ["WeightsChangedError"]
