"""A model's ranks as Ray actors, behind the driver's `Workers` protocol."""

import atexit
import itertools
import os
import tempfile
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from socket import socket
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.logs import logger
from cluster.ranks.channel import Channel, ChannelEndpoint, LinkBroken, Watch, connect, encode
from cluster.ranks.placement import check_capacity, rank_bundles
from cluster.ranks.rank import Collect, Introduction, Rank
from cluster.ranks.roll_call import ROUND_S, RollCall
from cluster.ray_support.embedded import attach, embedded_ray, local_cores
from cluster.ray_support.forwarding import forwarded_variables
from engine.errors import StartupError
from engine.protocol.commands import REFUSED_ELSEWHERE, Command, Receipt
from engine.protocol.pulse import Pulse
from engine.protocol.steps import Guidance, Step, StepResult, WorkersLost
from engine.protocol.worker_setup import WorkerSetup

SHARERS = 64  # A private Ray hands out each core this often, so that no `LLM` waits for one.
NODE_LOSS_S = 90  # Longer than Ray takes to notice one.
PLACEMENT_TIMEOUT_S = 900  # Time for an autoscaler to bring a node.
FIRST_ANSWER_S = 45  # For a new rank, which has no sentry yet. Each further try gets twice as long.
START_ATTEMPTS = 3  # For ranks that hang while they load.
EXPLANATION_S = 1  # How long Ray may take to say why a link broke.
BROKEN_LINK = "the link to a worker broke"


def launch_workers(setup: WorkerSetup, pulse: Pulse | None = None) -> "RayWorkers":
    """Start all ranks: in the caller's placement group, or else in a new one.

    `pulse` is the driver's, if a front end watches it.
    """
    with ExitStack() as stack:
        ensure_ray(stack)
        group = ray.util.get_current_placement_group()
        if group is None or group.bundle_count < setup.config.tensor_parallel_size:
            group = _reserve(setup)
            stack.callback(ray.util.remove_placement_group, group)
        for attempts_left in reversed(range(START_ATTEMPTS)):
            try:
                return RayWorkers(setup, group, stack, pulse)
            except RayError as error:
                raise StartupError(_describe(error)) from None
            except WorkersLost as loss:
                reason = str(loss)
            if attempts_left:
                logger.warning("The workers did not start (%s); trying again", reason)
        raise StartupError(f"the workers did not start in {START_ATTEMPTS} attempts: {reason}")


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
    """Ray starts the ranks and sees them die; steps bypass it, and sentries see them hang."""

    def __init__(
        self, setup: WorkerSetup, group: PlacementGroup, stack: ExitStack, pulse: Pulse | None
    ) -> None:
        """Takes `stack` over if it succeeds, and leaves no rank behind if not."""
        self._numbers = itertools.count()
        self._runs: list[Future] = []
        self._ended: list[Future] = []  # A rank's `run` ends only if it or its link fails.
        with ExitStack() as attempt:
            # Links need the folder only to connect, and a driver that is killed can't tidy up.
            with tempfile.TemporaryDirectory(prefix="quire-", dir="/tmp") as folder:
                ranks, introductions = _place_ranks(setup, group, attempt, folder)
                steps = [attempt.enter_context(_reach(each.steps)) for each in introductions]
                sentries = [attempt.enter_context(_reach(each.sentry)) for each in introductions]
            self._channels = [Channel(link, spin=setup.device == "cuda") for link in steps]
            _gather([rank.accept.remote() for rank in ranks], _deadline(FIRST_ANSWER_S))
            self._roll_call = RollCall(sentries, setup.config.hang_timeout_s, pulse)

            places = [each.place for each in introductions]
            self._await([rank.choose_gpu.remote(places) for rank in ranks])
            store = ranks[0].open_store.remote() if len(ranks) > 1 else None
            sizes = self._await([rank.load.remote(store) for rank in ranks])
            self.blocks, self.slots = sizes[0]  # The ranks have agreed on them.

            self._calls = [rank.run.remote() for rank in ranks]
            self._runs = [call.future() for call in self._calls]
            for run in self._runs:
                run.add_done_callback(self._ended.append)
            stack.push(attempt.pop_all())
        self._stack = stack.pop_all()
        atexit.register(self.close)  # Runs before Ray's own, which was registered earlier.

    def send(self, message: Step | Guidance) -> None:
        self._tell_all(message, self._watch_step)

    def collect(self) -> StepResult:
        self._tell_all(Collect(), self._watch_step)
        return self._receive(self._channels[0], self._watch_step)

    def check(self) -> None:
        self._watch(step_is_due=False)

    def control(self, command: Command) -> Receipt:
        """A rank may sleep through a long download here, so only silence is a hang."""
        self._tell_all(command, self.check)
        receipts = [self._receive(channel, self.check) for channel in self._channels]
        refusals = [receipt.refusal for receipt in receipts if receipt.refusal]
        if 0 < len(refusals) < len(receipts):
            raise WorkersLost(f"only some ranks obeyed: {refusals[0]}")
        refusal = min(refusals, key=REFUSED_ELSEWHERE.__eq__, default=None)
        written = dict.fromkeys(name for receipt in receipts for name in receipt.written)
        return Receipt(list(written), refusal)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._stack.close()

    def _tell_all(self, message: Step | Guidance | Collect | Command, watch: Watch) -> None:
        watch()
        pieces = encode((next(self._numbers), message))
        try:
            for channel in self._channels:
                channel.send(pieces, watch)
        except LinkBroken:
            raise self._loss() from None

    def _receive(self, channel: Channel, watch: Watch) -> Any:
        try:
            return channel.receive(watch)
        except LinkBroken:
            raise self._loss() from None

    def _watch_step(self) -> None:
        self._watch(step_is_due=True)

    def _watch(self, *, step_is_due: bool) -> None:
        if self._ended:
            raise self._loss()
        try:
            self._roll_call.take(step_is_due=step_is_due)
        except LinkBroken:
            raise self._loss() from None

    def _loss(self) -> WorkersLost:
        """A link also breaks when its rank dies, and then Ray knows more."""
        ended = self._ended or list(wait(self._runs, EXPLANATION_S, FIRST_COMPLETED).done)
        error = ended[0].exception() if ended else None
        return WorkersLost(_describe(error) if error else BROKEN_LINK)

    def _await(self, calls: list[ray.ObjectRef]) -> list[Any]:
        """Wait for a stage of the start. A rank that dies in one would die in it again."""
        try:
            return _gather(calls, lambda: self._roll_call.take(step_is_due=False))
        except LinkBroken:
            with suppress(WorkersLost):
                _gather(calls, _deadline(EXPLANATION_S))
            raise WorkersLost(BROKEN_LINK) from None


def _reach(endpoint: ChannelEndpoint) -> socket:
    try:
        return connect(endpoint)
    except OSError as error:
        raise StartupError(f"can't reach a worker at {endpoint.address}: {error}") from None


def _reserve(setup: WorkerSetup) -> PlacementGroup:
    free = min(local_cores(), int(ray.available_resources().get("CPU", 0)))
    cpus = max(1, free // setup.config.tensor_parallel_size) if setup.device == "cpu" else 1
    bundles = rank_bundles(setup.config, setup.device, cpus)
    check_capacity(bundles)
    return ray.util.placement_group(bundles, strategy="PACK")


def _place_ranks(
    setup: WorkerSetup, group: PlacementGroup, stack: ExitStack, folder: str
) -> tuple[list[Any], list[Introduction]]:
    """For some seconds after a node has died, Ray still sends actors there, and they fail."""
    deadline = time.monotonic() + NODE_LOSS_S
    here = ray.get_runtime_context().get_node_id()
    patience_s = FIRST_ANSWER_S
    while True:
        _await_placement(group)
        with ExitStack() as attempt:
            ranks = _start_ranks(setup, group)
            for rank in ranks:
                attempt.callback(ray.kill, rank)
            calls = [rank.introduce.remote(here, folder) for rank in ranks]
            try:
                introductions = _gather(calls, _deadline(patience_s))
            except RayError as error:
                if time.monotonic() > deadline:
                    raise
                logger.warning("A worker did not start (%s); trying again", type(error).__name__)
            except WorkersLost as loss:
                if patience_s > PLACEMENT_TIMEOUT_S:
                    raise StartupError(f"a worker did not start: {loss}") from None
                logger.warning("A worker did not start (%s); trying again", loss)
                patience_s *= 2
                deadline = time.monotonic() + NODE_LOSS_S
            else:
                stack.push(attempt.pop_all())
                return ranks, introductions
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
        ).remote(index, setup, forwarded_variables())
        for index, bundle in enumerate(group.bundle_specs[: config.tensor_parallel_size])
    ]


def _gather(calls: list[ray.ObjectRef], watch: Watch) -> list[Any]:
    """Like `ray.get`, but the first failure ends the wait: the others may be waiting for it."""
    pending = calls
    while pending:
        done, pending = ray.wait(pending, timeout=ROUND_S)
        ray.get(done)
        if not done:
            watch()
    return ray.get(calls)


def _deadline(seconds: float) -> Watch:
    end = time.monotonic() + seconds

    def watch() -> None:
        if time.monotonic() > end:
            raise WorkersLost(f"no answer came in {seconds:g} s")

    return watch


def _describe(error: BaseException | None) -> str:
    if not isinstance(error, RayTaskError):
        return "a worker's process died; if it ran out of memory, the system's log says so"
    if isinstance(error.cause, StartupError):
        return str(error.cause)
    logger.error("%s", error)
    return f"a worker failed: {error.cause!r}"
