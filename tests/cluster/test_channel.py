"""The link between a driver and a rank, over real sockets."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from cluster.ranks.channel import Channel, LinkBroken, Listener, connect, encode


def linked(folder=None):
    """A driver's end, which spins, and a rank's."""
    listener = Listener(folder, "127.0.0.1")
    return Channel(connect(listener.endpoint), spin=True), Channel(listener.accept(), spin=False)


def give_up_after(looks):
    counter = itertools.count(1)

    def watch():
        if next(counter) >= looks:
            raise TimeoutError

    return watch


@pytest.mark.parametrize("local", [True, False], ids=["file", "tcp"])
def test_messages_arrive_whole_and_in_order(tmp_path_factory, local):
    rank, driver = linked(str(tmp_path_factory.mktemp("s")) if local else None)
    masks = np.arange(2**22, dtype=np.int32).reshape(256, -1)
    sent = [(masks, masks + 1) if i % 1000 == 0 else (np.array([i]),) for i in range(3000)]
    with ThreadPoolExecutor() as thread:
        thread.submit(lambda: [driver.send(encode(each), give_up_after(1000)) for each in sent])
        for arrays in sent:
            got = rank.receive(give_up_after(1000))
            assert np.array_equal(got, arrays)
            assert got[0].flags.writeable  # torch warns about arrays that aren't.


def test_a_large_array_is_not_copied():
    masks = np.zeros((256, 4008), np.int32)
    head, _, part = encode(masks)
    assert len(head) < 1000
    assert np.shares_memory(np.frombuffer(part, np.int32), masks)


@pytest.mark.parametrize("password", [b"", b"x" * 32])
def test_nothing_is_read_from_a_peer_without_the_password(password):
    listener = Listener(None, "127.0.0.1")
    stranger = Channel(connect(replace(listener.endpoint, password=password)), spin=False)
    stranger.send(encode("stranger"), give_up_after(1))
    Channel(connect(listener.endpoint), spin=False).send(encode("driver"), give_up_after(1))
    assert Channel(listener.accept(), spin=False).receive(give_up_after(1000)) == "driver"


@pytest.mark.timeout(30)
@pytest.mark.parametrize("local", [True, False], ids=["file", "tcp"])
def test_a_broken_link_ends_every_wait(tmp_path_factory, local):
    driver, rank = linked(str(tmp_path_factory.mktemp("s")) if local else None)
    driver.send(encode("unread"))  # So closing is a reset.
    rank.close()
    with pytest.raises(LinkBroken):
        driver.receive()
    with pytest.raises(LinkBroken):
        driver.send(encode(np.zeros(2**24)))


def test_no_wait_for_a_silent_peer_outlasts_the_watch():
    driver, _rank = linked()
    with pytest.raises(TimeoutError):
        driver.receive(give_up_after(2))
    with pytest.raises(TimeoutError):
        driver.send(encode(np.zeros(2**24)), give_up_after(2))
