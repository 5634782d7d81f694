"""A rank's part in sleep: it gives its memory back, and takes it again at the same addresses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.errors import RequestError, StartupError
from engine.models.checkpoint.weights import all_or_none
from engine.models.formats.host_table import HostTable
from engine.models.parallel import Group
from engine.models.shard import Shard
from engine.protocol.commands import KV_CACHE, WEIGHTS, Receipt, Sleep, WakeUp
from engine.protocol.worker_setup import WorkerSetup
from engine.runtime.regions import OrdinaryRegion, Region
from engine.runtime.runner import Runner


class Sleeper:
    """All in `weights` survives a sleep, but for scratch and level 2's matrices.

    Nothing in `kv_cache` does. What lies in neither stays on the card.
    """

    def __init__(self, setup: WorkerSetup) -> None:
        self.weights = _region(setup, saves=True)
        self.kv_cache = _region(setup, saves=False)
        self._regions = {WEIGHTS: self.weights, KV_CACHE: self.kv_cache}
        self._dropped: dict[str, list[Tensor]] = {}  # By each tag's last sleep.

    @torch.inference_mode()
    def obey(self, command: Sleep | WakeUp, shard: Shard, runner: Runner) -> Receipt:
        """The receipt names the weights that were dropped."""
        if shard.device.type == "cuda":  # A caller may come on any thread.
            torch.cuda.set_device(runner.cache.pool.device)
        if isinstance(command, WakeUp):
            return Receipt([], self._wake_up(command.tags, shard.group))
        matrices = _matrices(shard) if command.drops_weights else {}
        lost = {id(tensor): tensor for tensors in matrices.values() for tensor in tensors}
        dropped = {WEIGHTS: [*runner.scratch, *lost.values()], KV_CACHE: [runner.cache.pool]}
        for tag in command.tags:
            self._dropped[tag] = dropped[tag]
            self._regions[tag].release(dropped[tag])
        return Receipt(list(matrices))

    def _wake_up(self, tags: Sequence[str], group: Group) -> str | None:
        """All tags wake on all ranks, or else none does, and this says why."""
        restored = []
        try:
            with all_or_none(group):
                for tag in tags:
                    self._restore(tag)
                    restored.append(tag)
        except RequestError as refusal:
            for tag in restored:
                self._regions[tag].release(self._dropped[tag])
            return str(refusal)
        return None

    def _restore(self, tag: str) -> None:
        try:
            self._regions[tag].restore()
        except torch.OutOfMemoryError as error:
            raise RequestError(f"{tag} can't wake up: {error}") from None


def _region(setup: WorkerSetup, *, saves: bool) -> Region:
    if setup.device == "cpu" or not setup.config.enable_sleep_mode:
        return OrdinaryRegion()
    try:
        from engine.runtime.virtual_memory import CardRegion
    except ImportError as error:
        raise StartupError(f"enable_sleep_mode needs the package cuda-bindings: {error}") from None
    return CardRegion(saves=saves)


def _matrices(shard: Shard) -> dict[str, list[Tensor]]:
    """The values or codes that level 2 drops, by the names of the weights that fill them.

    Vectors stay: they are small, and a trainer that has some as buffers never sends those.
    """
    matrices: dict[str, list[Tensor]] = {}
    for name, (stored, copies) in shard.destinations.items():
        for copy in copies:
            if len(stored.shape) > 1 and not isinstance(copy.target, HostTable):
                matrices.setdefault(name, []).append(copy.target.tensors[0])
    return matrices
