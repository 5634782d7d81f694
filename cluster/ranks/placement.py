"""What a model's ranks ask of Ray, and whether the cluster can ever give it."""

import math
from collections.abc import Iterable

import psutil
import ray
from ray.util.placement_group import PlacementGroup

from cluster.logs import logger
from cluster.ray_support.core import HEAD
from engine.config import EngineConfig
from engine.errors import StartupError

Bundle = dict[str, float]


def rank_bundles(config: EngineConfig, device: str, cpus: int) -> list[Bundle]:
    """A bundle for each rank. The replica and its driver sit in the first, and reserve nothing."""
    bundle: Bundle = {"CPU": cpus}
    if device == "cuda":
        bundle["GPU"] = math.floor(1e4 / config.ranks_per_gpu) / 1e4  # Ray counts in these steps.
    return [dict(bundle) for _ in range(config.tensor_parallel_size)]


def check_capacity(bundles: Iterable[Bundle]) -> None:
    """Refuse what would otherwise wait for ever."""
    bundles = list(bundles)
    resources = ray.cluster_resources()
    for resource in ("GPU", "CPU"):
        needed = math.ceil(sum(bundle.get(resource, 0) for bundle in bundles))
        if needed > (present := resources.get(resource, 0)):
            lack = f"this needs {needed} {resource}s and the cluster has {present:g}"
            if not may_grow():
                raise StartupError(
                    f"{lack}; lower tensor_parallel_size or min_replicas, or add nodes"
                )
            return logger.warning("%s; waiting for its autoscaler to add nodes", lack)


def may_grow() -> bool:
    return ray.get(_has_autoscaler.remote(ray.get_runtime_context().gcs_address))


@ray.remote(num_cpus=0, resources=HEAD)
def _has_autoscaler(gcs_address: str) -> bool:
    """Ray has no call for this. A fixed cluster's head runs a monitor with no configuration."""
    for process in psutil.process_iter(["cmdline"]):
        words = " ".join(process.info["cmdline"] or ()) + " "
        if "/monitor.py " in words and f"--gcs-address={gcs_address} " in words:
            return "--autoscaling-config" in words
    return True  # Under KubeRay, the autoscaler is another container.


def is_short_of_a_node(group: PlacementGroup | None) -> bool:
    """Whether one of its nodes has died, and no other has taken that one's bundles yet."""
    return group is not None and ray.util.placement_group_table(group)["state"] == "RESCHEDULING"
