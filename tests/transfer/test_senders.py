"""`GroupSender` with an engine that never joins its group."""

from datetime import timedelta

import pytest

from engine import GroupSender, RequestError
from engine.transfer import senders


class Absent:
    """It answers the call to join, with an error if it has one, and no rank comes."""

    def __init__(self, error=None):
        self._error = error

    def get_world_size(self):
        return 1

    def init_weight_transfer_engine(self, request, *, trainer_id):
        if self._error:
            raise self._error


@pytest.mark.parametrize("kind", [RequestError, TimeoutError])
def test_a_failed_call_to_join_ends_the_update_with_its_error(kind):
    error = kind("the engine's")
    with pytest.raises(kind) as caught:
        GroupSender(Absent(error), backend="gloo").send({})
    assert caught.value is error


def test_ranks_that_never_come_are_awaited_only_for_the_meetings_time(monkeypatch):
    monkeypatch.setattr(senders, "MEETING_TIMEOUT", timedelta(seconds=2))
    with pytest.raises(RuntimeError, match="timeout"):
        GroupSender(Absent(), backend="gloo").send({})
