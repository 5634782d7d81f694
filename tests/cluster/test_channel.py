"""The link between a driver and a rank, over real sockets."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import zmq

from cluster.channel import Channel, encode


@pytest.fixture
def context():
    context = zmq.Context()
    yield context
    context.destroy()


def give_up_after(looks):
    counter = itertools.count(1)

    def watch():
        if next(counter) >= looks:
            raise TimeoutError

    return watch


@pytest.mark.parametrize("local", [True, False], ids=["ipc", "tcp"])
def test_messages_arrive_whole_and_in_order(context, tmp_path_factory, local):
    rank, driver = Channel(context), Channel(context)
    folder = str(tmp_path_factory.mktemp("s"))
    driver.connect(rank.listen_locally(folder) if local else rank.listen_on("127.0.0.1"))
    masks = np.arange(2**20, dtype=np.int32).reshape(256, -1)
    sent = [masks if i % 1000 == 0 else np.array([i]) for i in range(3000)]
    for array in sent:
        driver.send(encode(array))
    for array in sent:
        got = rank.receive(give_up_after(1000))
        assert np.array_equal(got, array)
        assert got.flags.writeable  # torch warns about arrays that aren't.
    rank.close()


def test_a_large_array_is_not_copied():
    masks = np.zeros((256, 4008), np.int32)
    head, frame = encode(masks)
    assert len(head) < 1000
    assert np.shares_memory(np.frombuffer(frame, np.int32), masks)


@pytest.mark.parametrize("password", [None, "wrong"])
def test_tcp_reads_nothing_from_a_peer_without_the_password(context, password):
    rank, stranger, driver = Channel(context), Channel(context), Channel(context)
    endpoint = rank.listen_on("127.0.0.1")
    stranger.connect(replace(endpoint, password=password))
    stranger.send(encode("stranger"))
    with pytest.raises(TimeoutError):
        rank.receive(give_up_after(10))
    driver.connect(endpoint)
    driver.send(encode("driver"))
    assert rank.receive(give_up_after(1000)) == "driver"
    rank.close()
