"""CUDA IPC: a bucket lies in one buffer of the trainer's, which a rank on that card reads in place.

Opening a buffer costs far more than copying a tensor into it, so tensors don't go one by one.
"""

from itertools import accumulate

import torch
from torch import Tensor

from engine.arithmetic import round_up
from engine.errors import RequestError
from engine.protocol.transfers import IpcHandle, Transfer

ALIGNMENT = 256  # Bytes. Each tensor starts at a multiple.


def buffer_size(transfer: Transfer) -> int:
    return _edges(transfer)[-1]


def views(buffer: Tensor, transfer: Transfer) -> dict[str, Tensor]:
    """The tensors' places in a buffer of bytes."""
    if len(buffer) < (needed := buffer_size(transfer)):
        raise RequestError(f"the tensors take {needed} bytes, and their buffer has {len(buffer)}")
    places = zip(_edges(transfer), transfer.sizes, strict=False)
    described = zip(transfer.names, transfer.dtype_names, transfer.shapes, places, strict=True)
    return {
        name: buffer[start : start + size].view(getattr(torch, dtype)).view(shape)
        for name, dtype, shape, (start, size) in described
    }


def share(buffer: Tensor) -> dict[str, IpcHandle]:
    """For one reader. The buffer must stay as it is until that has answered."""
    torch.cuda.synchronize(buffer.device)
    _, memory, size, offset, file, place, event, has_event = buffer.untyped_storage()._share_cuda_()
    handle = IpcHandle(memory, size, offset, file.decode(), place, event or b"", has_event)
    return {_card(buffer.device): handle}


def open_shared(handles: dict[str, IpcHandle], device: torch.device) -> Tensor:
    """The buffer on this rank's card. It is closed when its last view is dropped."""
    if device.type != "cuda":
        raise RequestError("ipc_handles need an engine on a GPU; send these by a process group")
    if (handle := handles.get(_card(device))) is None:
        raise RequestError(f"ipc_handles has no buffer on the engine's card, {_card(device)}")
    storage = torch.UntypedStorage._new_shared_cuda(
        device.index,
        handle.memory,
        handle.size,
        handle.offset,
        handle.counter_file.encode(),
        handle.counter_offset,
        handle.event,
        handle.has_event,
    )
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def _edges(transfer: Transfer) -> list[int]:
    return list(accumulate((round_up(size, ALIGNMENT) for size in transfer.sizes), initial=0))


def _card(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)
