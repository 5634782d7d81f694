"""The worker actor: one rank of a model, which takes its steps from a channel."""

import gc
import itertools
import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import psutil
import ray

from cluster.logs import show_logs
from cluster.ranks.channel import Endpoint, Listener, encode
from engine.errors import RequestError
from engine.protocol.commands import Command
from engine.protocol.steps import Guidance, Step, WorkerSetup

# Long enough for the slowest rank to download its weights. A dead rank is noticed by the driver.
COLLECTIVE_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Place:
    node: str
    gpu: str | None


@dataclass(frozen=True)
class Collect:
    """Asks for the result of the oldest step."""


@ray.remote
class Rank:
    def __init__(self, rank: int, setup: WorkerSetup) -> None:
        self._rank = rank
        self._setup = setup
        self._size = setup.config.tensor_parallel_size
        self._ip = ray.util.get_node_ip_address()
        if rank == 0:
            show_logs()

    def place(self) -> Place:
        gpus = ray.get_gpu_ids()
        return Place(ray.get_runtime_context().get_node_id(), str(gpus[0]) if gpus else None)

    def listen(self, folder: str | None) -> Endpoint:
        """`folder` is the driver's, if it is on this node."""
        self._listener = Listener(folder, self._ip)
        return self._listener.endpoint

    def choose_gpu(self, places: list[Place]) -> None:
        """See the cards of all ranks on this node, so that NCCL can reach them directly."""
        own = places[self._rank]
        if own.gpu is not None:
            cards = sorted({str(place.gpu) for place in places if place.node == own.node})
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
            import torch

            torch.cuda.set_device(cards.index(own.gpu))

    def open_store(self) -> tuple[str, int]:
        """On rank 0: where the ranks meet. torch alone would listen on every interface."""
        from torch.distributed import TCPStore

        family = socket.AF_INET6 if ":" in self._ip else socket.AF_INET
        listener = socket.create_server((self._ip, 0), family=family)
        port = listener.getsockname()[1]
        self._store = TCPStore(
            self._ip, port, self._size, is_master=True, timeout=COLLECTIVE_TIMEOUT,
            wait_for_workers=False, master_listen_fd=listener.detach(),
        )  # fmt: skip
        return self._ip, port

    def load(self, store: tuple[str, int] | None) -> tuple[int, int]:
        """Join the other ranks and load this one's shard. Returns its blocks and its slots."""
        from engine.models.parallel import Group
        from engine.runtime.worker import Worker

        if store:
            self._join(store)
        self._worker = Worker(self._setup, Group.current() if store else Group())
        return self._worker.blocks, self._worker.slots

    def run(self) -> None:
        """Obey the driver until it kills this actor. Ray ends it too if the driver dies."""
        channel = self._listener.accept(spin=self._setup.device == "cuda")
        gc.freeze()  # A full collection over torch's objects would stall a step.
        collected_early = False

        def collect() -> None:
            result = self._worker.collect()
            if self._rank == 0:
                channel.send(encode(result), lambda: None)

        for expected in itertools.count():
            number, message = channel.receive(lambda: None)
            if number != expected:
                raise RuntimeError(f"message {expected} was lost on the way to rank {self._rank}")
            match message:
                case Step() | Guidance():
                    # The driver asks for it next, and can commit it while this step is launched.
                    if isinstance(message, Step) and self._worker.has_result:
                        collect()
                        collected_early = True
                    self._worker.send(message)
                case Collect():
                    if not collected_early:
                        collect()
                    collected_early = False
                case Command():
                    channel.send(encode(self._obey(message)), lambda: None)

    def _obey(self, command: Command) -> RequestError | None:
        try:
            self._worker.control(command)
        except RequestError as refusal:
            return refusal
        return None

    def _join(self, address: tuple[str, int]) -> None:
        import torch
        import torch.distributed as dist

        # Both libraries would go by the host's name, which may not lead to the address Ray uses.
        for name, addresses in psutil.net_if_addrs().items():
            if any(known.address == self._ip for known in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
        if self._rank > 0:
            self._store = dist.TCPStore(
                *address, self._size, is_master=False, timeout=COLLECTIVE_TIMEOUT
            )
        use_nccl = self._setup.device == "cuda" and self._setup.config.ranks_per_gpu == 1
        dist.init_process_group(
            "nccl" if use_nccl else "gloo",
            store=self._store,
            rank=self._rank,
            world_size=self._size,
            timeout=COLLECTIVE_TIMEOUT,
            device_id=torch.device("cuda", torch.cuda.current_device()) if use_nccl else None,
        )
