"""Records device work as CUDA graphs, and replays it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Graphs:
    """Work under one key must touch the same memory each time, and return nothing."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._recorder: tuple[torch.cuda.Stream, Any] | None = None
        # A stream and a pool to record in, instead of new ones. The pool must outlive the graphs.
        self.home: tuple[torch.cuda.Stream, torch.cuda.MemPool] | None = None

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        if graph := self._graphs.get(key):
            return graph.replay()
        work()
        if self._recorder is not None:
            stream, pool = self._recorder
            graph = self._graphs[key] = torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            # Not `torch.cuda.graph`, which collects garbage and empties the cache each time.
            with torch.cuda.stream(stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                work()
                graph.capture_end()
            graph.replay()  # The first launch uploads it.

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Graphs run one after another, so they can all share one pool of memory."""
        if self.home:
            self._recorder = self.home[0], self.home[1].id
        else:
            self._recorder = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        try:
            yield
        finally:
            self._recorder = None
