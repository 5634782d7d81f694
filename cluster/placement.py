"""What a model's ranks ask of Ray, and whether the cluster can ever give it."""

import math
from collections.abc import Iterable

import ray

from engine.config import EngineConfig
from engine.errors import StartupError

Bundle = dict[str, float]


def rank_bundles(config: EngineConfig, device: str, cpus: int) -> list[Bundle]:
    """A bundle for each rank. The replica and its driver sit in the first, and reserve nothing."""
    bundle: Bundle = {"CPU": cpus}
    if device == "cuda":
        bundle["GPU"] = math.floor(1e4 / config.ranks_per_gpu) / 1e4  # Ray counts in these steps.
    return [dict(bundle) for _ in range(config.tensor_parallel_size)]


def capacity(resource: str) -> float:
    """How much the cluster has, or its autoscaler may grow to."""
    most = ray._private.state.state.get_max_resources_from_cluster_config() or {}
    return max(ray.cluster_resources().get(resource, 0), most.get(resource, 0))


def check_capacity(bundles: Iterable[Bundle]) -> None:
    """Refuse what would otherwise wait for ever."""
    bundles = list(bundles)
    for resource in ("GPU", "CPU"):
        needed = math.ceil(sum(bundle.get(resource, 0) for bundle in bundles))
        if needed > (present := capacity(resource)):
            raise StartupError(
                f"this needs {needed} {resource}s and the cluster has {present:g}; "
                "lower tensor_parallel_size or min_replicas, or add nodes"
            )
