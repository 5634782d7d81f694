"""A trainer's end of an update: it begins one, sends the buckets, and commits or abandons it."""

import socket
import uuid
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, Literal, Protocol, Self

import msgspec
import torch
from torch import Tensor, distributed

from engine.errors import EngineError, RequestError
from engine.protocol.transfers import Rendezvous, Transfer
from engine.transfer import ipc
from engine.transfer.buckets import in_buckets, named_tensors
from engine.transfer.group import MEETING_TIMEOUT, TRAINER, TransferGroup, presence

FIRST_RANK = TRAINER + 1  # The engine's, in the group.
POLL_S = 0.01


class Receiver(Protocol):
    """`LLM`, `AsyncLLM.blocking`, `AdminClient` or a cluster's client."""

    def get_world_size(self) -> int: ...

    def init_weight_transfer_engine(self, request: Any, *, trainer_id: str) -> None: ...

    def start_weight_update(self, *, trainer_id: str) -> None: ...

    def update_weights(self, weights: Any, *, trainer_id: str) -> int: ...

    def finish_weight_update(self, weight_version: str | None, *, trainer_id: str) -> int: ...

    def abort_weight_update(self, *, trainer_id: str) -> None: ...


class Sender(ABC):
    def __init__(self, engine: Receiver) -> None:
        self._engine = engine
        self._id = uuid.uuid4().hex

    def send(self, weights: Any, weight_version: str | None = None) -> int:
        """One update, from a mapping or from pairs. Returns the new version."""
        self._prepare()
        try:
            self._engine.start_weight_update(trainer_id=self._id)
            for bucket in in_buckets(named_tensors(weights)):
                self._send(bucket)
            return self._engine.finish_weight_update(weight_version, trainer_id=self._id)
        except BaseException:
            with suppress(EngineError, RequestError):
                self._engine.abort_weight_update(trainer_id=self._id)
            self.close()
            raise

    @abstractmethod
    def close(self) -> None:
        """Give up what it holds. The next `send` gets that anew."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self) -> None:  # noqa: B027
        """Before each update."""

    @abstractmethod
    def _send(self, bucket: dict[str, Tensor]) -> None: ...

    def _announce(self, transfer: Transfer) -> None:
        """Returns once the engine has copied it."""
        self._engine.update_weights(
            {"update_info": msgspec.to_builtins(transfer)}, trainer_id=self._id
        )


class IpcSender(Sender):
    """For an engine in another process on the current card. It holds a buffer for one bucket."""

    def __init__(self, engine: Receiver) -> None:
        super().__init__(engine)
        self._buffer: Tensor | None = None

    def close(self) -> None:
        self._buffer = None

    def _send(self, bucket: dict[str, Tensor]) -> None:
        transfer = describe(bucket)
        size = ipc.buffer_size(transfer)
        if self._buffer is None or len(self._buffer) < size:
            self._buffer = None  # The old one's memory is free for the new.
            self._buffer = torch.empty(size, dtype=torch.uint8, device="cuda")
        for name, place in ipc.views(self._buffer, transfer).items():
            place.copy_(bucket[name])
        self._announce(msgspec.structs.replace(transfer, ipc_handles=ipc.share(self._buffer)))


class GroupSender(Sender):
    """Broadcasts to every rank of the engine. They reach this process at `address`."""

    def __init__(
        self,
        engine: Receiver,
        *,
        backend: Literal["nccl", "gloo"],
        address: str = "127.0.0.1",
        port: int = 0,
        timeout_s: float = 300,
    ) -> None:
        super().__init__(engine)
        self._backend = backend
        self._address = address
        self._port = port
        self._timeout_s = timeout_s
        self._group: TransferGroup | None = None

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()

    def _prepare(self) -> None:
        if self._group is not None:
            return
        size = 1 + self._engine.get_world_size()
        store = self._open_store(size)
        place = Rendezvous(self._address, store.port, FIRST_RANK, size, self._backend)
        request = {"init_info": msgspec.to_builtins(place)}
        with ThreadPoolExecutor(max_workers=1) as thread:
            joined = thread.submit(
                self._engine.init_weight_transfer_engine, request, trainer_id=self._id
            )
            while not store.check([presence(FIRST_RANK)]):
                if wait([joined], timeout=POLL_S).done:
                    joined.result()  # A refusal must not wait for the meeting's end.
                    break
            try:
                self._group = TransferGroup(store, TRAINER, size, self._backend, self._timeout_s)
            finally:
                joined.result()

    def _open_store(self, size: int) -> distributed.TCPStore:
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        # torch alone would listen on every interface.
        listener = socket.create_server((self._address, self._port), family=family)
        port = listener.getsockname()[1]
        return distributed.TCPStore(
            self._address,
            port,
            size,
            is_master=True,
            timeout=MEETING_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def _send(self, bucket: dict[str, Tensor]) -> None:
        group = self._group
        assert group is not None
        transfer = describe(bucket)
        sent = [group.broadcast(each.to(group.device).contiguous()) for each in bucket.values()]
        self._announce(transfer)
        for broadcast in sent:
            group.wait(broadcast)


def describe(bucket: dict[str, Tensor]) -> Transfer:
    dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()]
    try:
        return Transfer(list(bucket), dtypes, [list(tensor.shape) for tensor in bucket.values()])
    except ValueError as error:
        raise RequestError(str(error), "weights") from None
