"""Memory that can be given back while its addresses stay, since tensors and graphs hold those."""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from torch import Tensor

from engine.arithmetic import round_up
from engine.runtime.graphs import Graphs


class Region(Protocol):
    def holding(self) -> AbstractContextManager[None]:
        """A block whose new tensors lie in this region."""

    def hold_graphs(self, graphs: Graphs) -> None:
        """Have them record into this region."""

    def release(self, dropped: Sequence[Tensor]) -> None:
        """`dropped` are contiguous, and will come back as zeros."""

    def restore(self) -> None:
        """After `torch.OutOfMemoryError` it is still released."""


class OrdinaryRegion:
    """Memory as torch gives it. That of a CPU can be released, and comes back when touched."""

    def holding(self) -> AbstractContextManager[None]:
        return nullcontext()

    def hold_graphs(self, graphs: Graphs) -> None:
        pass

    def release(self, dropped: Sequence[Tensor]) -> None:
        for tensor in dropped:
            _give_back(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)

    def restore(self) -> None:
        pass


def _give_back(start: int, end: int) -> None:
    """The system takes the whole pages. Those at the edges also hold other things."""
    first = min(round_up(start, mmap.PAGESIZE), end)
    last = max(end - end % mmap.PAGESIZE, first)
    size = ctypes.c_size_t(last - first)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(first), size, mmap.MADV_DONTNEED)
    ctypes.memset(start, 0, first - start)
    ctypes.memset(last, 0, end - last)
