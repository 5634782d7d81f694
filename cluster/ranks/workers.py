"""A model's ranks as Ray actors, behind the driver's `Workers` protocol."""

import atexit
import itertools
import os
import shutil
import tempfile
import time
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.logs import logger
from cluster.ranks.channel import connect, encode
from cluster.ranks.placement import check_capacity, rank_bundles
from cluster.ranks.rank import Collect, Place, Rank
from cluster.ray_support.embedded import attach, embedded_ray, local_cores
from cluster.weights import StoredTensors
from engine.errors import StartupError
from engine.protocol.commands import Command, UpdateWeights
from engine.protocol.steps import Guidance, Step, StepResult, WorkerSetup, WorkersLost

SHARERS = 64  # A private Ray hands out each core this often, so that no `LLM` waits for one.
NODE_LOSS_S = 90  # Longer than Ray takes to notice one.
PLACEMENT_TIMEOUT_S = 900  # Time for an autoscaler to bring a node.


def launch_workers(setup: WorkerSetup) -> "RayWorkers":
    """Start all ranks: in the caller's placement group, or else in a new one."""
    with ExitStack() as stack:
        ensure_ray(stack)
        group = ray.util.get_current_placement_group()
        if group is None or group.bundle_count < setup.config.tensor_parallel_size:
            group = _reserve(setup)
            stack.callback(ray.util.remove_placement_group, group)
        try:
            return RayWorkers(setup, group, stack)
        except RayError as error:
            raise StartupError(_describe(error)) from None


def ensure_ray(stack: ExitStack) -> None:
    """Outside Ray, join the cluster at `RAY_ADDRESS` or start one, until `stack` closes."""
    if ray.is_initialized():
        return
    if address := os.environ.get("RAY_ADDRESS"):
        attach(address)
        stack.callback(ray.shutdown)
    else:
        stack.enter_context(embedded_ray(SHARERS * local_cores()))


class RayWorkers:
    """Ray starts and watches the ranks; steps bypass it."""

    def __init__(self, setup: WorkerSetup, group: PlacementGroup, stack: ExitStack) -> None:
        ranks, places = _place_ranks(setup, group, stack)
        _gather([rank.choose_gpu.remote(places) for rank in ranks])

        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="quire-", dir="/tmp"))
        here = ray.get_runtime_context().get_node_id()
        self._channels = []
        for rank, place in zip(ranks, places, strict=True):
            endpoint = ray.get(rank.listen.remote(folder if place.node == here else None))
            try:
                channel = connect(endpoint, spin=setup.device == "cuda")
            except OSError as error:
                raise StartupError(f"can't reach a worker at {endpoint.address}: {error}") from None
            self._channels.append(stack.enter_context(closing(channel)))
        shutil.rmtree(folder)  # Links need it no more, and a driver that is killed can't tidy up.

        store = ranks[0].open_store.remote() if len(ranks) > 1 else None
        sizes = _gather([rank.load.remote(store) for rank in ranks])
        self.blocks, self.slots = sizes[0]  # The ranks have agreed on them.

        self._numbers = itertools.count()
        self._ended: list[Future] = []  # A rank's `run` ends only if it fails.
        self._runs = [rank.run.remote() for rank in ranks]
        for run in self._runs:
            run.future().add_done_callback(self._ended.append)
        self._stack = stack.pop_all()
        atexit.register(self.close)  # Runs before Ray's own, which was registered earlier.

    def send(self, message: Step | Guidance) -> None:
        self._tell_all(message)

    def collect(self) -> StepResult:
        self._tell_all(Collect())
        return self._channels[0].receive(self.check)

    def check(self) -> None:
        if self._ended:
            raise WorkersLost(_describe(self._ended[0].exception()))

    def control(self, command: Command) -> None:
        match command:
            case UpdateWeights(StoredTensors(superseded=True)):
                return  # The driver is replaying updates for new ranks, and a later one follows.
        self._tell_all(command)
        refusals = [channel.receive(self.check) for channel in self._channels]
        if all(refusals):
            raise refusals[0]
        if any(refusals):
            raise WorkersLost(f"only some ranks obeyed: {next(filter(None, refusals))}")

    def close(self) -> None:
        atexit.unregister(self.close)
        self._stack.close()

    def _tell_all(self, message: Step | Guidance | Collect | Command) -> None:
        self.check()
        pieces = encode((next(self._numbers), message))
        for channel in self._channels:
            channel.send(pieces, self.check)


def _reserve(setup: WorkerSetup) -> PlacementGroup:
    free = min(local_cores(), int(ray.available_resources().get("CPU", 0)))
    cpus = max(1, free // setup.config.tensor_parallel_size) if setup.device == "cpu" else 1
    bundles = rank_bundles(setup.config, setup.device, cpus)
    check_capacity(bundles)
    return ray.util.placement_group(bundles, strategy="PACK")


def _place_ranks(
    setup: WorkerSetup, group: PlacementGroup, stack: ExitStack
) -> tuple[list[Any], list[Place]]:
    """For some seconds after a node has died, Ray still sends actors there, and they fail."""
    deadline = time.monotonic() + NODE_LOSS_S
    while True:
        _await_placement(group)
        with ExitStack() as attempt:
            ranks = _start_ranks(setup, group)
            for rank in ranks:
                attempt.callback(ray.kill, rank)
            try:
                places = _gather([rank.place.remote() for rank in ranks])
            except RayError as error:
                if time.monotonic() > deadline:
                    raise
                logger.warning("A worker did not start (%s); trying again", type(error).__name__)
            else:
                stack.push(attempt.pop_all())
                return ranks, places
        time.sleep(3)


def _await_placement(group: PlacementGroup) -> None:
    if group.wait(10):
        return
    logger.warning("Waiting for the cluster to free or add %s", group.bundle_specs)
    if not group.wait(PLACEMENT_TIMEOUT_S):
        raise StartupError(f"the cluster has no room for {group.bundle_specs}; add nodes")


def _start_ranks(setup: WorkerSetup, group: PlacementGroup) -> list[Any]:
    config = setup.config
    if setup.device == "cuda" and config.ranks_per_gpu > 1:
        share = config.gpu_memory_utilization / config.ranks_per_gpu
        setup = setup.with_settings(enforce_eager=True, gpu_memory_utilization=share)
    return [
        Rank.options(  # type: ignore[attr-defined]
            num_cpus=bundle.get("CPU", 0),  # Ray gives torch as many threads.
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        ).remote(index, setup)
        for index, bundle in enumerate(group.bundle_specs[: config.tensor_parallel_size])
    ]


def _gather(calls: list[ray.ObjectRef]) -> list[Any]:
    """Like `ray.get`, but the first failure ends the wait: the others may be waiting for it."""
    pending = calls
    while pending:
        done, pending = ray.wait(pending)
        ray.get(done)
    return ray.get(calls)


def _describe(error: BaseException | None) -> str:
    if not isinstance(error, RayTaskError):
        return "a worker's process died; if it ran out of memory, the system's log says so"
    if isinstance(error.cause, StartupError):
        return str(error.cause)
    logger.error("%s", error)
    return f"a worker failed: {error.cause!r}"
