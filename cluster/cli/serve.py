"""`quire serve`: on a Ray of its own, on a running cluster, or without Ray Serve."""

import asyncio
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from cluster.logs import logger, show_logs
from cluster.ray_support.environment import EMBEDDED, private_places, serve_environment
from cluster.settings import ModelConfig, ReplicaConfig, Settings, load_settings
from engine.api.drain import DRAINING, stop_signals
from engine.errors import StartupError
from engine.lora_modules import LoraModule

PATH_SETTINGS = ("model", "tokenizer", "chat_template", "generation_config")
STOPS = stop_signals()  # Read before any of them is set.


def run(options: dict[str, Any]) -> None:
    standalone = options.pop("standalone", False)
    settings = load_settings(options)
    show_logs()
    if standalone:
        _standalone(settings)
    elif settings.server.address:
        _on_cluster(settings)
    else:
        with suppress(KeyboardInterrupt):
            _embedded(settings)


def _standalone(settings: Settings) -> None:
    from engine.api.standalone import serve_standalone

    server = settings.server
    model, *others = settings.models
    queue = model.replicas.max_queued_requests
    drain_s = model.replicas.drain_timeout_s
    is_one = model.replicas == ReplicaConfig(max_queued_requests=queue, drain_timeout_s=drain_s)
    if others or server.address or server.gateways > 1 or not is_one:
        raise StartupError("--standalone runs one replica of one model; leave it out for more")
    serve_standalone(
        model.engine,
        host=server.host,
        port=server.port,
        keys=server.keys,
        allowed_origins=server.origins,
        ssl_certfile=server.ssl_certfile,
        ssl_keyfile=server.ssl_keyfile,
        traces_endpoint=server.otlp_traces_endpoint,
        drain_timeout_s=drain_s,
        max_queued_requests=queue,
        batch_dir=server.batch_folder,
        retention=server.retention,
    )


def _embedded(settings: Settings) -> None:
    from engine.api.standalone import bind
    from engine.models.checkpoint.source import find_model
    from engine.models.families import read_spec

    _interrupt_on_signals()
    with bind(settings.server.host, settings.server.port) as listener:
        server = replace(settings.server, port=listener.getsockname()[1])
        for model in settings.models:  # What can be refused before Ray starts.
            folder = find_model(model.engine.model, model.engine.revision)
            spec = read_spec(folder, overrides=model.engine.hf_overrides)
            spec = spec.placing_experts(whole=model.engine.enable_expert_parallel)
            spec.check_split(model.engine.tensor_parallel_size)
        os.environ.update(EMBEDDED | serve_environment() | private_places() | dict(os.environ))
    logger.info("Starting Ray")
    import ray

    from cluster.ray_support.embedded import embedded_ray, exit_if_ray_stops, local_cores

    ranks = sum(m.replicas.most * m.engine.tensor_parallel_size for m in settings.models)
    share = max(1, local_cores() // ranks)
    models = [_with_cores(model, share) for model in settings.models]
    cpus = ranks * max(m.replicas.cpus_per_rank or 1 for m in models)
    with embedded_ray(cpus), exit_if_ray_stops():
        _interrupt_on_signals()  # Ray has put in its own.
        logger.info("Starting Ray Serve and the replicas")
        from cluster.deploy.drain import drain
        from cluster.deploy.rollout import deploy

        _announce(settings, deploy(Settings(server, models)))
        logger.info("Python clients: connect(%r)", ray.get_runtime_context().gcs_address)
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(5)
        _interrupt_on_signals()
        logger.info(DRAINING)
        asyncio.run(drain(max(model.replicas.drain_timeout_s for model in models)))
        _ignore_signals()


def _on_cluster(settings: Settings) -> None:
    """Deploy and return. The applications stay, and running this again updates them."""
    server = settings.server
    if str(server.address).startswith("ray://") or server.port == 0:
        raise StartupError("deploy from one of the cluster's nodes, with --address auto and a port")
    environment = {name: os.environ.setdefault(name, v) for name, v in serve_environment().items()}
    import ray

    from cluster.deploy.rollout import deploy
    from cluster.ranks.placement import may_grow
    from cluster.ray_support.embedded import attach
    from cluster.ray_support.forwarding import ADOPTING

    attach(str(server.address), runtime_env={"env_vars": environment | ADOPTING})
    addresses = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    is_narrow = server.host not in ("0.0.0.0", "::") and addresses != {"127.0.0.1"}
    if is_narrow and (len(addresses) > 1 or may_grow()):
        raise StartupError("the proxy must reach replicas on other nodes; pass --host 0.0.0.0")
    models = [replace(m, engine=_with_whole_paths(m.engine)) for m in settings.models]
    _announce(settings, deploy(Settings(server, models)))


def _with_cores(model: ModelConfig, cores: int) -> ModelConfig:
    cores = model.replicas.cpus_per_rank or cores
    return replace(model, replicas=replace(model.replicas, cpus_per_rank=cores))


def _with_whole_paths(config: Any) -> Any:
    """The cluster's processes have another working folder."""
    given = {name: getattr(config, name) for name in PATH_SETTINGS}
    local = {name: path for name, path in given.items() if path and os.path.exists(path)}
    paths = {name: str(Path(path).absolute()) for name, path in local.items()}
    modules = [_with_whole_path(module).entry for module in config.first_adapters]
    name = config.served_model_name or config.model
    return replace(config, served_model_name=name, lora_modules=modules or None, **paths)


def _with_whole_path(module: LoraModule) -> LoraModule:
    if not os.path.exists(module.path):
        return module
    return LoraModule(module.name, os.path.abspath(module.path), module.base_model_name)


def _announce(settings: Settings, url: str) -> None:
    print(f"Serving {', '.join(m.engine.name for m in settings.models)} at {url}")
    sys.stdout.flush()


def _interrupt_on_signals() -> None:
    """For one signal only, since more would cut the clean-up short."""

    def interrupt(*_: object) -> None:
        _ignore_signals()
        raise KeyboardInterrupt

    for number in STOPS:
        signal.signal(number, interrupt)


def _ignore_signals() -> None:
    for number in STOPS:
        signal.signal(number, signal.SIG_IGN)
