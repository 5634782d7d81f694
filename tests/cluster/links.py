"""Breaks the link between a driver and a rank from outside both, as a network would."""

import ctypes
import os
import socket

import pytest

PIDFD_GETFD = 438  # The system call's number on every architecture.


def reset_link(rank, name="steps"):
    """`rank` is the `psutil.Process` of a rank on its driver's node. `name` may be "sentry".

    This borrows the rank's socket, which takes the right to trace it. Linux gives that to the same
    user's ancestor of a process, and Docker only with `--cap-add SYS_PTRACE`.
    """
    ((process, descriptor),) = [
        (process, link.fd)
        for process in (rank, *rank.children())
        for link in process.net_connections("unix")
        if os.path.basename(link.laddr).startswith(f"{name}-")
    ]
    handle = os.pidfd_open(process.pid)
    borrowed = ctypes.CDLL(None, use_errno=True).syscall(PIDFD_GETFD, handle, descriptor, 0)
    os.close(handle)
    if borrowed < 0:
        pytest.skip(f"can't borrow a rank's socket: {os.strerror(ctypes.get_errno())}")
    with socket.socket(fileno=borrowed) as link:
        link.shutdown(socket.SHUT_RDWR)
