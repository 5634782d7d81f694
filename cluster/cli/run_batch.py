"""`quire run-batch`: a file of requests, on an engine of its own or on a cluster's replicas."""

import asyncio
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from cluster.logs import show_logs
from cluster.settings import load_settings
from engine.api.batches.errors import BatchError
from engine.api.batches.file import BatchFile
from engine.config import EngineConfig
from engine.errors import StartupError
from engine.frontend.first_adapters import first_loads
from engine.models.checkpoint.source import checkpoint_name


def run(options: dict[str, Any]) -> None:
    source = options.pop("input_file")
    target = options.pop("output_file")
    address = options.pop("address", None)
    if address and options:
        flag = next(iter(options)).replace("_", "-")
        raise StartupError(f"--{flag} can't go with --address: the cluster's models are used")
    config = None if address else load_settings(options).models[0].engine
    show_logs()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A script's `&` has it ignored.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        with BatchFile(source, target, model=_identity(config) if config else None) as batch:
            if batch.remaining and config:
                with _driver_host(config) as host:
                    asyncio.run(_run_here(batch, config, host))
            elif batch.remaining:
                _run_on_cluster(batch, address)
            print(f"{batch.completed} answered, {batch.failed} failed", file=sys.stderr)
    except BatchError as error:
        sys.exit(f"quire: {error}")


def _identity(config: EngineConfig) -> str:
    """Checkpoints that are compared often share one served name."""
    name = config.name if config.served_model_name else ""
    overrides = (
        f"\n{json.dumps(config.hf_overrides, sort_keys=True)}" if config.hf_overrides else ""
    )
    cards = [load.adapter.card for load in first_loads(config)]
    adapters = "".join(f"\n{card.name}={card.digest}" for card in cards)
    return f"{name}\n{checkpoint_name(config)}{overrides}{adapters}"


async def _run_here(batch: BatchFile, config: EngineConfig, host: Any) -> None:
    from engine.api.service import Service
    from engine.frontend.async_engine import AsyncEngine

    engine = await AsyncEngine.start(config, host)
    try:
        await batch.run(Service(engine).answer, concurrency=2 * engine.limits.max_num_seqs)
    finally:
        await engine.close()


def _run_on_cluster(batch: BatchFile, address: str) -> None:
    from cluster.client.client import connect

    with connect(address) as client:
        reports = [report for model in client.status().values() for report in model.values()]
        # Enough waiting work to fill every replica, and to ask the autoscaler for more.
        concurrency = max(1024, 3 * sum(report["slots"] for report in reports))
        asyncio.run(batch.run(client.answer, concurrency=concurrency))


@contextmanager
def _driver_host(config: EngineConfig) -> Iterator[Any]:
    """One rank needs no Ray."""
    with ExitStack() as stack:
        if config.tensor_parallel_size == 1:
            yield None
            return
        from cluster.ranks.workers import ensure_ray
        from cluster.replica.driver_actor import ActorHost

        ensure_ray(stack)
        yield ActorHost()
