"""How loaded an engine is, and how many replicas that calls for."""

import math
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from cluster.settings import ReplicaConfig
from engine.config import FULL_BATCH, EngineConfig
from engine.protocol.messages import Stats

LOOK_BACK_S = 5.0  # Load is averaged over this long. Serve samples it five times in that period.


def engine_load(stats: Stats, config: EngineConfig) -> float:
    """The engines that this work would fill, by slots or by KV pages, whichever is tighter.

    Slots that an engine took for itself beyond a full batch are for bursts. Filling them slows
    every stream, so they are no reason to go without another replica.
    """
    slots = (stats.running + stats.waiting) / (config.max_num_seqs or FULL_BATCH)
    awaited = (stats.waiting_tokens - stats.spared_tokens) / config.block_size
    pages = stats.pages - stats.free_pages + awaited
    return max(slots, pages / max(stats.pages, 1))


def replicas_for_load(context: AutoscalingContext) -> tuple[int, dict]:
    """Each replica reports its load over the target as its need.

    Serve applies the bounds and delays, and wakes a model when its handle has requests.
    """
    needs = (context.aggregated_metrics or {}).get("need", {})
    if any(replica not in needs for replica in context.running_replicas):
        return context.target_num_replicas, {}
    return math.ceil(sum(needs[replica] for replica in context.running_replicas)), {}


def scaling_options(config: ReplicaConfig) -> dict[str, Any]:
    if config.min_replicas == config.most:
        return {"num_replicas": config.most}
    return {
        "autoscaling_config": AutoscalingConfig(
            min_replicas=config.min_replicas,
            max_replicas=config.most,
            upscale_delay_s=config.upscale_delay_s,
            downscale_delay_s=config.downscale_delay_s,
            look_back_period_s=LOOK_BACK_S,
            metrics_interval_s=1.0,
            policy=AutoscalingPolicy(policy_function=replicas_for_load),
        )
    }
