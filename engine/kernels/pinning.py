"""Host memory that a GPU's kernels reach in place."""

import mmap
import weakref

import torch
from torch import Tensor

from engine.arithmetic import round_up
from engine.errors import StartupError

PORTABLE_AND_MAPPED = 3  # Flags of cudaHostRegister.


def own_pages(size: int) -> Tensor:
    """Bytes that share no page with anything else, since pages are what gets pinned."""
    padded = round_up(size, mmap.PAGESIZE) + mmap.PAGESIZE
    memory = torch.empty(padded, dtype=torch.uint8, device="cpu")
    return memory[-memory.data_ptr() % mmap.PAGESIZE :][:size]


def pin(memory: Tensor, owner: object, purpose: str) -> None:
    """In place, until `owner` is dropped. torch's allocator would round up to a power of two."""
    runtime = torch.cuda.cudart()
    error = runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, PORTABLE_AND_MAPPED)
    if error != runtime.cudaError.success:
        raise StartupError(
            f"can't pin {memory.nbytes / 2**30:.1f} GiB of host memory for {purpose}: "
            f"{runtime.cudaGetErrorString(error)}; free memory, or raise `ulimit -l`"
        )
    weakref.finalize(owner, _unpin, memory).atexit = False


def _unpin(memory: Tensor) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
