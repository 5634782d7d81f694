"""Runs a function on each rank of a gloo group, in real processes and without Ray."""

import multiprocessing
import os
from datetime import timedelta

import torch
from torch import distributed

from engine.models.parallel import Group
from engine.runtime.worker import Worker


def on_ranks(size, root, function, *arguments):
    """What each rank returned."""
    # Forked ranks share one import of torch, but CUDA may not survive a fork.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    multiprocessing.set_forkserver_preload([function.__module__])
    ranks = [
        context.Process(target=_run, args=(rank, size, root, function, arguments))
        for rank in range(size)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * size
    return [torch.load(root / f"{rank}.pt", weights_only=False) for rank in range(size)]


def launch_here(config):
    """In place of `find_launcher`, it makes this process one rank of the group that it is in."""
    return lambda setup: Worker(setup, Group.current())


def _run(rank, size, root, function, arguments):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{root}/store"
    distributed.init_process_group("gloo", store, timedelta(seconds=300), size, rank)
    torch.save(function(*arguments), root / f"{rank}.pt")
    distributed.destroy_process_group()
