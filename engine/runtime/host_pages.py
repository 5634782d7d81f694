"""One rank's share of the prefix cache's host tier, and the stream that copies to and from it."""

import math
from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.choose import choose_page_copy
from engine.kernels.pinning import own_pages, pin
from engine.models.parallel import Group
from engine.protocol.steps import Copies, PageCopy
from engine.protocol.worker_setup import WorkerSetup
from engine.runtime.cache import OWN_PAGES, block_bytes
from engine.runtime.memory import GIB

WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # Bits move as they are, NaN or not.


class Launched(NamedTuple):
    number: int
    ended: torch.cuda.Event
    pairs: Tensor  # The kernel reads them from host memory as it goes.


class HostPages:
    """On a CPU, a copy is over at once."""

    def __init__(self, setup: WorkerSetup, group: Group) -> None:
        layout = setup.cache_layout
        pages = setup.host_blocks * len(layout.groups)
        memory = _commit_memory(setup, group)
        self._stream = None
        if setup.device == "cuda":
            pin(memory, self, "kv_offloading_size")
            self._stream = torch.cuda.Stream()
        by_plane = memory.view(pages, 2 * layout.depth, -1)
        self._memory = by_plane.view(WORDS[math.gcd(by_plane.shape[-1], max(WORDS))])
        self._copy_pages = choose_page_copy(torch.device(setup.device))
        self._launched: deque[Launched] = deque()
        self._last_over = 0

    def warm_up(self, pool: Tensor) -> None:
        """Compile both directions, on the page that padding writes to."""
        for to_host in (True, False):
            self._start(pool, PageCopy(0, to_host, pages=[-OWN_PAGES], host_pages=[0]))
        self.wait()

    def follow(self, copies: Copies, pool: Tensor) -> None:
        """Before a step is launched. `pool` is [planes, pages, elements]."""
        if self._stream and copies.new:
            self._stream.wait_stream(torch.cuda.current_stream())
        for copy in copies.new:
            self._start(pool, copy)
        awaited = [each for each in self._launched if each.number <= copies.awaited]
        if awaited:
            torch.cuda.current_stream().wait_event(awaited[-1].ended)

    def last_over(self) -> int:
        """The number of the latest copy that has ended."""
        while self._launched and self._launched[0].ended.query():
            self._last_over = self._launched.popleft().number
        return self._last_over

    def wait(self) -> None:
        """Wait for the copies, so that none outlives the pool."""
        if self._stream:
            self._stream.synchronize()

    def _start(self, pool: Tensor, copy: PageCopy) -> None:
        pairs = torch.empty(len(copy.pages), 2, dtype=torch.int32, pin_memory=pool.is_cuda)
        pairs.numpy()[:] = np.column_stack([np.add(copy.pages, OWN_PAGES), copy.host_pages])
        words = pool.view(self._memory.dtype)
        run = partial(self._copy_pages, words, self._memory, pairs, to_host=copy.to_host)
        if self._stream is None:
            run()
            self._last_over = copy.number
            return
        with torch.cuda.stream(self._stream):
            run()
        self._launched.append(Launched(copy.number, self._stream.record_event(), pairs))


def _commit_memory(setup: WorkerSetup, group: Group) -> Tensor:
    """Ranks take turns, so that each sees what those before it have left of its node's memory."""
    setting = f"kv_offloading_size {setup.config.kv_offloading_size:g}"
    size = setup.host_blocks * block_bytes(setup)
    least = setup.cache_layout.blocks_for(1)
    if setup.host_blocks < least:
        needed = least * block_bytes(setup) * group.size / GIB
        raise StartupError(f"{setting} holds no prefix, since the shortest takes {needed:.2g} GiB")
    for rank in range(group.size):
        if rank == group.rank:
            if size > (free := psutil.virtual_memory().available):
                whose = f" on rank {rank}" if group.size > 1 else ""
                raise StartupError(
                    f"{setting} needs {size / GIB:.1f} GiB of host memory{whose} and "
                    f"{free / GIB:.1f} GiB is free; lower it, or free memory"
                )
            memory = own_pages(size).zero_()  # It is granted only once it is written to.
        group.minimum(rank)
    return memory
