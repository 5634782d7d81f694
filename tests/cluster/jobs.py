"""Jobs for `run_together`, in a module that a new process imports quickly."""

import os
import signal
import subprocess


def answer(value, begin):
    return value


def stop_with_a_child(pids, begin):
    child = subprocess.Popen(["sleep", "600"])
    pids.write_text(f"{os.getpid()} {child.pid}")
    begin("in all_reduce")
    os.kill(os.getpid(), signal.SIGSTOP)


def wait_for_ever(begin):
    signal.pause()


def die(begin):
    begin("joining the others")
    os.kill(os.getpid(), signal.SIGKILL)


def fail(begin):
    begin("joining the others")
    raise RuntimeError("NCCL error:\n  no room")
