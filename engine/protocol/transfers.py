"""What a trainer says of the tensors that it sends. All of it is plain JSON, under vLLM's keys."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Meta

from engine.errors import RequestError

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, lt=2**62)]
ITEMSIZES = {
    **dict.fromkeys(["float64", "int64"], 8),
    **dict.fromkeys(["float32", "int32"], 4),
    **dict.fromkeys(["bfloat16", "float16"], 2),
    **dict.fromkeys(["float8_e4m3fn", "float8_e8m0fnu", "uint8", "bool"], 1),
}
MOST_BYTES = 1 << 40  # Of one tensor.
PACKED = "packed is vLLM's own wire format; leave it out, and send the tensors one by one"


class Rendezvous(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`init_info`: where a trainer, which is rank 0, waits for the engine's ranks."""

    master_address: Annotated[str, Meta(min_length=1, max_length=255)]
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1)]  # The number of the engine's first rank.
    world_size: Annotated[int, Meta(ge=2, le=1 << 16)]
    backend: Literal["nccl", "gloo"] | None = None  # By default, the one for the engine's device.
    packed: bool = False

    def __post_init__(self) -> None:
        if self.packed:
            raise ValueError(PACKED)

    @classmethod
    def read(cls, request: Any) -> Self:
        return _read(request, "init_info", cls)

    def check_room(self, ranks: int) -> None:
        if self.rank_offset + ranks > self.world_size:
            raise RequestError(
                f"world_size {self.world_size} has no room for the engine's {ranks} ranks from "
                f"rank_offset {self.rank_offset}",
                "init_info",
            )


class IpcHandle(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A buffer in another process's GPU memory, as torch shares one."""

    memory: bytes
    size: Count
    offset: Count
    counter_file: Annotated[str, Meta(pattern=r"^/torch_\w+$")]  # Counts those that have it open.
    counter_offset: Annotated[int, Meta(ge=0, lt=10_000)]
    event: bytes
    has_event: bool


class Transfer(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """`update_info`: tensors that lie in a shared buffer, or else come as broadcasts in order."""

    names: Annotated[list[str], Meta(min_length=1)]
    dtype_names: list[str]
    shapes: list[Annotated[list[Annotated[int, Meta(ge=1)]], Meta(max_length=8)]]
    ipc_handles: dict[str, IpcHandle] | None = None  # By the UUID of each card.
    packed: bool = False

    def __post_init__(self) -> None:
        if self.packed:
            raise ValueError(PACKED)
        if not len(set(self.names)) == len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names must all differ, and have one of dtype_names and shapes each")
        if unknown := set(self.dtype_names) - ITEMSIZES.keys():
            raise ValueError(f"the dtype {min(unknown)!r:.40} is not one of {', '.join(ITEMSIZES)}")
        if max(self.sizes) > MOST_BYTES:
            raise ValueError(f"one of shapes asks for over {MOST_BYTES >> 30} GiB")

    @classmethod
    def read(cls, request: Any) -> Self:
        return _read(request, "update_info", cls)

    @property
    def sizes(self) -> list[int]:
        """In bytes."""
        pairs = zip(self.dtype_names, self.shapes, strict=True)
        return [ITEMSIZES[dtype] * math.prod(shape) for dtype, shape in pairs]


def _read(request: Any, key: str, kind: type[T]) -> T:
    if not isinstance(request, Mapping) or request.keys() != {key}:
        raise RequestError(f"give an object whose one key is {key}", key)
    try:
        return msgspec.convert(request[key], kind)
    except msgspec.ValidationError as error:
        raise RequestError(f"{key}: {error!s:.300}", key) from None
