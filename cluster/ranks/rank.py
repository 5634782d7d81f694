"""The worker actor: one rank of a model, which takes its steps from a channel."""

import gc
import itertools
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import psutil
import ray

from cluster.logs import show_logs
from cluster.ranks.channel import Channel, ChannelEndpoint, LinkBroken, Listener, encode
from cluster.ranks.sentry import post_sentry
from cluster.ray_support.forwarding import adopt_variables
from engine.protocol.commands import Command
from engine.protocol.pulse import Phase
from engine.protocol.steps import Guidance, Step
from engine.protocol.worker_setup import WorkerSetup

# Long enough for the slowest rank to download its weights. The driver notices a lost rank.
COLLECTIVE_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Place:
    node: str
    gpu: str | None


@dataclass(frozen=True)
class Introduction:
    place: Place
    steps: ChannelEndpoint
    sentry: ChannelEndpoint


@dataclass(frozen=True)
class Collect:
    """Asks for the result of the oldest step."""


def interface_settings(ip: str) -> dict[str, str]:
    """gloo and NCCL would go by the host's name, which may not lead to the address Ray uses."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(known.address == ip for known in addresses):
            # Without the sign NCCL takes a prefix, so that eth1 would also mean eth10.
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    return {}


@ray.remote
class Rank:
    def __init__(self, rank: int, setup: WorkerSetup, variables: dict[str, str]) -> None:
        adopt_variables(variables)
        self._rank = rank
        self._setup = setup
        self._size = setup.config.tensor_parallel_size
        self._ip = ray.util.get_node_ip_address()
        if rank == 0:
            show_logs()

    def introduce(self, driver_node: str, driver_folder: str) -> Introduction:
        gpus = ray.get_gpu_ids()
        place = Place(ray.get_runtime_context().get_node_id(), str(gpus[0]) if gpus else None)
        folder = driver_folder if place.node == driver_node else None
        self._steps_listener = Listener(folder, self._ip, name="steps")
        self._sentry_listener = Listener(folder, self._ip, name="sentry")
        return Introduction(place, self._steps_listener.endpoint, self._sentry_listener.endpoint)

    def accept(self) -> None:
        """Take both of the driver's links. From here on, it sees whether this rank hangs."""
        self._pulse, self._sentry = post_sentry(self._sentry_listener.accept())
        self._channel = Channel(self._steps_listener.accept(), spin=self._setup.device == "cuda")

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
        from engine.runtime.watched_worker import WatchedWorker

        if store:
            self._join(store)
        group = Group.current() if store else Group()
        self._worker = WatchedWorker(self._setup, group, pulse=self._pulse)
        return self._worker.blocks, self._worker.slots

    def run(self) -> None:
        """Obey the driver until its link breaks. Ray ends this actor if the driver dies."""
        gc.freeze()  # A full collection over torch's objects would stall a step.
        self._pulse.enter(Phase.BOOKKEEPING)
        with suppress(LinkBroken):
            self._follow(self._channel)

    def _follow(self, channel: Channel) -> None:
        collected_early = False

        def collect() -> None:
            result = self._worker.collect()
            if self._rank == 0:
                channel.send(encode(result))

        for expected in itertools.count():
            number, message = channel.receive()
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
                    channel.send(encode(self._worker.control(message)))

    def _join(self, address: tuple[str, int]) -> None:
        import torch
        import torch.distributed as dist

        for name, value in interface_settings(self._ip).items():
            os.environ.setdefault(name, value)
        if self._setup.config.enable_sleep_mode:  # NCCL would hold on to memory that is unmapped.
            os.environ["NCCL_GRAPH_REGISTER"] = "0"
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
