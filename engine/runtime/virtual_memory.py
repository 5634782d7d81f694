"""A `Region` on a card: one range of CUDA virtual addresses, from which a torch pool allocates."""

import ctypes
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from engine.arithmetic import round_up
from engine.runtime.graphs import Graphs

PIECE_BYTES = 64 << 20  # Of a copy on the host. torch rounds pinned memory up to a power of two.
Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)


class CardRegion:
    """If it `saves`, all that is not dropped waits in host memory. Otherwise all is dropped."""

    def __init__(self, *, saves: bool) -> None:
        gc.collect()  # torch can't destroy an earlier engine's pool while it fills another.
        self._saves = saves
        self._range = AddressRange(torch.cuda.current_device())
        self._pool = _pool_of(self._range.grow)
        self._saved: list[tuple[slice, Tensor]] = []
        weakref.finalize(self, self._range.unmap).atexit = False

    def holding(self) -> AbstractContextManager[None]:
        return torch.cuda.use_mem_pool(self._pool)

    def hold_graphs(self, graphs: Graphs) -> None:
        """cuBLAS keeps a workspace for each stream, and the recording one's will lie here.

        So it can't be one of torch's streams, which a trainer in this process may be given too.
        """
        own = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        graphs.home = torch.cuda.ExternalStream(int(own)), self._pool

    def release(self, dropped: Sequence[Tensor]) -> None:
        torch.cuda.synchronize()
        if self._saves:
            whole = self._range.as_tensor()
            self._saved = [
                (piece, torch.empty(len(whole[piece]), dtype=torch.uint8, pin_memory=True))
                for piece in pieces_around(whole, dropped)
            ]
            for piece, copy in self._saved:
                copy.copy_(whole[piece], non_blocking=True)
        self._range.unmap()
        torch.cuda.empty_cache()

    def restore(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # A trainer in this process may have left the room there.
        self._range.map_again()
        whole = self._range.as_tensor().zero_()
        for piece, copy in self._saved:
            whole[piece].copy_(copy, non_blocking=True)
        torch.cuda.synchronize()
        self._saved = []


class AddressRange:
    """It is never freed: torch may remember an address, so no other memory may get it."""

    def __init__(self, card: int) -> None:
        torch.cuda.synchronize(card)  # The driver's calls need this thread to have its context.
        self._card = card
        self._kind = kind = driver.CUmemAllocationProp()
        kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = access = driver.CUmemAccessDesc()
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for owner in (kind, access):
            owner.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            owner.location.id = card
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._page = _checked(driver.cuMemGetAllocationGranularity(kind, least))
        most = round_up(torch.cuda.get_device_properties(card).total_memory, self._page)
        self._start = int(_checked(driver.cuMemAddressReserve(most, 0, 0, 0)))
        self._size = 0
        self._mappings: list[tuple[int, int]] = []  # Addresses and sizes.

    def grow(self, size: int, _card: int, _stream: int) -> int | None:
        """The address of that many more bytes, or None if the card is full."""
        address = self._start + self._size
        size = round_up(size, self._page)
        try:
            self._map(address, size)
        except torch.OutOfMemoryError:
            return None
        self._size += size
        return address

    def unmap(self) -> None:
        torch.cuda.synchronize(self._card)
        while self._mappings:
            _checked(driver.cuMemUnmap(*self._mappings.pop()))

    def map_again(self) -> None:
        self._map(self._start, self._size)

    def as_tensor(self) -> Tensor:
        """Its bytes, while they are mapped."""
        interface = {"shape": (self._size,), "typestr": "|u1", "data": (self._start, False)}
        described = SimpleNamespace(__cuda_array_interface__=interface | {"version": 2})
        return torch.as_tensor(described, device=torch.device("cuda", self._card))

    def _map(self, address: int, size: int) -> None:
        status, memory = driver.cuMemCreate(size, self._kind, 0)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            free = torch.cuda.mem_get_info(self._card)[0]
            raise torch.OutOfMemoryError(
                f"it needs {size / 2**30:.1f} GiB of the card, and {free / 2**30:.1f} GiB is free"
            )
        _checked((status,))
        _checked(driver.cuMemMap(address, size, 0, memory, 0))
        self._mappings.append((address, size))
        _checked(driver.cuMemRelease(memory))  # It now lasts as long as its mapping.
        _checked(driver.cuMemSetAccess(address, size, [self._access], 1))


def pieces_around(whole: Tensor, holes: Sequence[Tensor]) -> Iterator[slice]:
    """Cover the bytes of `whole` that belong to none of `holes`."""
    spans = sorted((hole.data_ptr() - whole.data_ptr(), hole.nbytes) for hole in holes)
    inside = [(start, size) for start, size in spans if 0 <= start < len(whole)]
    covered = 0
    for start, size in [*inside, (len(whole), 0)]:
        for first in range(covered, start, PIECE_BYTES):
            yield slice(first, min(first + PIECE_BYTES, start))
        covered = max(covered, start + size)


def _pool_of(grow: Callable[[int, int, int], int | None]) -> Any:
    """A pool frees nothing before its end, when its range is unmapped anyway.

    That can come after Python's own end, so its `free` is a C function that does nothing.
    """
    callbacks = Allocate(grow), ctypes.CDLL(None).getpid
    addresses = [ctypes.cast(callback, ctypes.c_void_p).value for callback in callbacks]
    allocator = torch._C._cuda_customAllocator(*addresses)  # type: ignore[arg-type]
    # torch holds them by bare pointers, for as long as any of the pool's blocks lives.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((callbacks, allocator)))
    return torch.cuda.MemPool(allocator)


def _checked(outcome: tuple) -> Any:
    status, *values = outcome
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA's driver answered {status.name}")
    return values[0] if values else None
