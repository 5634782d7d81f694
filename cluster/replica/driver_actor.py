"""The driver as an actor beside its replica, from where it can launch the ranks."""

from concurrent.futures import Future
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from cluster.logs import logger, show_logs
from cluster.ranks.workers import launch_workers
from engine.driver.process import DriverJob, serve_driver
from engine.protocol.pulse import Pulse


@ray.remote(num_cpus=0)
class DriverActor:
    def run(self, job: DriverJob) -> None:
        show_logs()
        try:
            serve_driver(job, partial(launch_workers, pulse=Pulse(job.pulse)))
        except Exception:
            logger.exception("The driver failed")


class ActorHost:
    """A `DriverHost`. The replica owns the driver, which owns the ranks: they die with it."""

    def __init__(self) -> None:
        # Made now, so that its process starts while the replica reads the tokenizer.
        here = ray.get_runtime_context().get_node_id()
        place: Any = NodeAffinitySchedulingStrategy(here, soft=False)
        if group := ray.util.get_current_placement_group():
            place = PlacementGroupSchedulingStrategy(group, 0)
        self._actor = DriverActor.options(scheduling_strategy=place).remote()  # type: ignore[attr-defined]
        self._run: Future | None = None

    def start(self, job: DriverJob) -> None:
        self._result = self._actor.run.remote(job)
        self._run = self._result.future()

    def alive(self) -> bool:
        return self._run is not None and not self._run.done()

    def stop(self) -> None:
        """Ray gives a process that does not answer five seconds, and then sends SIGKILL."""
        ray.kill(self._actor)
