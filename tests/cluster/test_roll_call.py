"""Hangs are told from slow work: real processes, each with its sentry, and no Ray."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

from cluster.ranks.channel import LinkBroken
from cluster.ranks.rank import interface_settings
from cluster.ranks.roll_call import RollCall
from engine.protocol.steps import WorkersLost
from tests.cluster.running import environment
from tests.servers import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a thread's use")

TIMEOUT_S = 2
RANK = """
import ctypes, os, socket, sys, time
from cluster.ranks.sentry import post_sentry
from engine.protocol.pulse import Phase

def spin(seconds=1e9):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass

pulse, sentry = post_sentry(socket.socket(fileno=int(sys.argv[1])))
"""
ASLEEP = "pulse.enter(Phase.CPU_STEP); time.sleep(1e6)"
ON_DEVICE = "pulse.enter(Phase.GPU_STEP); spin()"
COMPUTING = "pulse.enter(Phase.CPU_STEP); spin()"
LOOPING = "pulse.enter(Phase.BOOKKEEPING); spin()"
ONE_CORE = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
SLOW = {
    "a long step on a CPU": f"{ONE_CORE}; {COMPUTING}",
    "a thread that the one above starves": f"{ONE_CORE}; os.nice(19); {LOOPING}",
    "one call that keeps the GIL": "pulse.enter(Phase.CPU_STEP); sum(range(10**15))",
    "a compile": f"pulse.is_compiling = True; {ON_DEVICE}",
    "a download": "time.sleep(1e6)",
    "a load that keeps the GIL": "pulse.enter(Phase.LOADING); ctypes.PyDLL(None).sleep(10**6)",
    "steps on a GPU": "while True: pulse.enter(Phase.GPU_STEP); spin(0.3)",
}


@pytest.fixture
def start():
    """Starts a rank for each program. Returns their processes and a roll call of them."""
    with ExitStack() as stack:

        def start_one(program):
            ours, theirs = map(stack.enter_context, socket.socketpair())
            words = [sys.executable, "-c", RANK + program, str(theirs.fileno())]
            rank = subprocess.Popen(words, pass_fds=[theirs.fileno()], env=environment())
            stack.enter_context(rank)
            stack.callback(rank.kill)
            theirs.close()
            ours.send(b"?")
            assert ours.recv(1)  # Its sentry is up.
            return psutil.Process(rank.pid), ours

        def start_all(*programs, timeout_s=TIMEOUT_S):
            ranks, links = zip(*map(start_one, programs), strict=True)
            return ranks, RollCall(links, timeout_s)

        yield start_all


def call_for(roll_call, seconds, *, step_is_due=True, until=lambda: False):
    """Returns whether `until` came true."""
    end = time.monotonic() + seconds
    while time.monotonic() < end and not until():
        roll_call.take(step_is_due=step_is_due)
        time.sleep(0.02)
    return until()


def test_a_stopped_rank_is_named_even_with_no_step_due(start):
    ranks, roll_call = start(COMPUTING, COMPUTING)
    ranks[1].suspend()
    with pytest.raises(WorkersLost, match="rank 1 has not answered"):
        call_for(roll_call, 30, step_is_due=False)


def test_a_rank_whose_node_is_out_of_reach_is_lost(start):
    (rank,), roll_call = start(COMPUTING)
    (sentry,) = rank.children()
    sentry.suspend()
    try:
        with pytest.raises(WorkersLost, match="rank 0 has not answered"):
            call_for(roll_call, 30)
    finally:
        sentry.kill()


def test_a_pause_makes_a_rank_late_and_no_more(start):
    (rank,), roll_call = start(COMPUTING, timeout_s=6)
    rank.suspend()
    assert call_for(roll_call, 30, until=lambda: roll_call.is_late)
    rank.resume()
    assert call_for(roll_call, 30, until=lambda: not roll_call.is_late)


@pytest.mark.parametrize("program", [ASLEEP, ON_DEVICE, LOOPING], ids=["gloo", "nccl", "loop"])
def test_ranks_that_all_wait_in_a_step_are_lost(start, program):
    _, roll_call = start(program, ASLEEP)
    with pytest.raises(WorkersLost, match=r"no progress .* raise hang_timeout_s"):
        call_for(roll_call, 30)


def test_slow_work_is_no_hang_while_another_rank_waits_for_it(start):
    """All kinds run at once, so the host is overloaded too."""
    roll_calls = {kind: start(ASLEEP, program)[1] for kind, program in SLOW.items()}
    lost = set()
    end = time.monotonic() + 3 * TIMEOUT_S
    while time.monotonic() < end:
        for kind, roll_call in roll_calls.items():
            try:
                roll_call.take(step_is_due=True)
            except WorkersLost:
                lost.add(kind)
        time.sleep(0.02)
    assert lost == set()


def test_a_sentry_ends_with_its_rank_and_leaves_no_file(start):
    (rank,), roll_call = start(ASLEEP)
    (sentry,) = rank.children()
    assert not os.path.exists(sentry.cmdline()[-2])
    rank.kill()
    with pytest.raises(LinkBroken):
        call_for(roll_call, 30, step_is_due=False)
    wait_until(lambda: not sentry.is_running() or sentry.status() == psutil.STATUS_ZOMBIE)


def test_nccl_is_given_an_interfaces_whole_name():
    settings = interface_settings("127.0.0.1")
    assert settings == {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}
