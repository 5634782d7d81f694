"""A rank's part in an update: it gets each bucket, has all ranks agree, and copies it in place."""

from collections.abc import Iterator
from datetime import timedelta

from torch import Tensor, distributed

from engine.config import EngineConfig
from engine.errors import RequestError
from engine.models.checkpoint.weights import all_or_none, reload_weights, update_weights
from engine.models.decoder import Decoder
from engine.protocol.commands import (
    Bucket,
    Command,
    JoinGroup,
    LeaveGroup,
    Receipt,
    ReloadWeights,
    StartUpdate,
    UpdateWeights,
)
from engine.protocol.transfers import Rendezvous, Transfer
from engine.transfer import ipc
from engine.transfer.buckets import in_buckets
from engine.transfer.group import MEETING_TIMEOUT, TransferGroup


class Updater:
    def __init__(self, decoder: Decoder, config: EngineConfig) -> None:
        self._decoder = decoder
        self._device = decoder.embedding.device
        self._config = config
        self._group: TransferGroup | None = None
        self._written: set[str] = set()  # Since the update began.

    def obey(self, command: Command) -> Receipt:
        written: list[str] = []
        try:
            match command:
                case UpdateWeights(weights):
                    written += update_weights(self._decoder, weights, self._config.hf_overrides)
                case ReloadWeights():
                    written += reload_weights(self._decoder, self._config)
                case Bucket(Transfer() | dict() as tensors):
                    for names in self._write(tensors):
                        written += names
                case StartUpdate():
                    self._written.clear()
                case JoinGroup(place):
                    self._join(place)
                case LeaveGroup():
                    self.leave()
                case _:
                    raise RequestError(f"a worker can't obey {type(command).__name__}")
        except RequestError as refusal:
            return Receipt(written, str(refusal))
        return Receipt(written)

    def leave(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()

    def _write(self, tensors: Transfer | dict[str, Tensor]) -> Iterator[list[str]]:
        """Yields the names of the weights as they are written."""
        parts = self._parts(tensors)
        while True:
            with all_or_none(self._decoder.group):
                part = next(parts, None)
            if part is None:
                return
            names = update_weights(self._decoder, part, written=self._written)
            self._written.update(names)
            yield names

    def _parts(self, tensors: Transfer | dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """A trainer may announce a whole model at once, for which there is no room."""
        try:
            if not isinstance(tensors, Transfer):
                yield tensors
            elif tensors.ipc_handles is not None:
                yield ipc.views(ipc.open_shared(tensors.ipc_handles, self._device), tensors)
            elif self._group is None:
                raise RequestError("no trainer's group is joined; call init_weight_transfer_engine")
            else:
                yield from in_buckets(self._group.receive(tensors))
        except RuntimeError as error:
            raise RequestError(f"the tensors did not arrive: {_first_line(error)}") from None

    def _join(self, place: Rendezvous) -> None:
        ranks = self._decoder.group
        place.check_room(ranks.size)
        backend = place.backend or ("nccl" if self._device.type == "cuda" else "gloo")
        if backend == "nccl" and self._device.type != "cuda":
            raise RequestError("nccl needs an engine on a GPU; use backend 'gloo'")
        timeout_s = self._config.weight_update_timeout_s
        patience = min(MEETING_TIMEOUT, timedelta(seconds=timeout_s))
        rank = place.rank_offset + ranks.rank
        with all_or_none(ranks):
            try:
                address = place.master_address, place.master_port
                store = distributed.TCPStore(*address, timeout=patience)
                self._group = TransferGroup(store, rank, place.world_size, backend, timeout_s)
            except (RuntimeError, ValueError) as error:
                raise RequestError(f"can't join the group: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
