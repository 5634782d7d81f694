"""Quire's parts as Ray Serve applications: one for each model, the gateway and the router."""

import uuid
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from cluster.ranks.placement import rank_bundles
from cluster.ray_support.core import HEAD, machine_has_gpu
from cluster.ray_support.endpoint import check_tls
from cluster.replica.autoscaling import scaling_options
from cluster.replica.replica import Ingress, Replica
from cluster.routing.gateway import GATEWAY, Gateway
from cluster.routing.model import DEPLOYMENT
from cluster.routing.router import GatewayRouter
from cluster.settings import ModelConfig, ReplicaConfig, ServerConfig
from engine.config import FULL_BATCH, EngineConfig
from engine.models.checkpoint.source import pinned_name

REPORTS: dict[str, Any] = {"request_routing_stats_period_s": 0.25}
COMMON: dict[str, Any] = {
    "max_ongoing_requests": 1_000_000,  # We bound the queues ourselves, in OpenAI's words.
    "health_check_period_s": 1,
    "health_check_timeout_s": 15,  # After three, a stopped replica is replaced.
    "graceful_shutdown_wait_loop_s": 0.5,
    "logging_config": {"enable_access_log": False},
}
ON_HEAD: dict[str, Any] = {
    "ray_actor_options": {"num_cpus": 0, "resources": HEAD},
    "max_surge_percent": 100,  # It holds no GPU, so its successor can start before it stops.
}


def choose_device(config: EngineConfig) -> str:
    if config.device != "auto":
        return config.device
    if ray.is_initialized():
        return "cuda" if ray.cluster_resources().get("GPU") else "cpu"
    return "cuda" if machine_has_gpu() else "cpu"


def model_application(model: ModelConfig, ingress: Ingress) -> serve.Application:
    config = model.engine
    replicas = model.replicas
    device = choose_device(config)
    origin = uuid.uuid4().hex
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name=DEPLOYMENT,
        user_config={
            "name": config.name,
            "aliases": list(config.names[1:]),
            "checkpoint": pinned_name(config),
            "max_held": (config.max_num_seqs or FULL_BATCH) + replicas.max_queued_requests,
            "adapters_origin": origin if config.enable_lora else None,
            "lora_modules": [module.entry for module in config.first_adapters],
        },
        ray_actor_options={"num_cpus": 0},
        placement_group_bundles=rank_bundles(config, device, replicas.cpus_per_rank or 1),
        placement_group_strategy="PACK",
        request_router_config=RequestRouterConfig(**REPORTS),
        graceful_shutdown_timeout_s=replicas.drain_timeout_s,
        **scaling_options(replicas),
        **COMMON,
    )
    return deployment.bind(model, device, origin, ingress)


def gateway_application(server: ServerConfig) -> serve.Application:
    check_tls(server)
    deployment = serve.deployment(
        serve.ingress()(Gateway),
        name=GATEWAY,
        num_replicas=server.gateways,
        graceful_shutdown_timeout_s=ReplicaConfig().drain_timeout_s,
        **ON_HEAD,
        **COMMON,
    )
    return deployment.bind(server.keys, server.batch_folder, server.origins, server.retention)


def router_application(server: ServerConfig) -> serve.Application:
    check_tls(server)
    deployment = serve.deployment(GatewayRouter, name="QuireRouter", **ON_HEAD, **COMMON)
    return deployment.bind(server.keys)
