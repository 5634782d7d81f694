"""A Serve replica: one engine, the link that gateways reach it by, and its own HTTP ingress."""

import asyncio
import gc
import hashlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import ray

from cluster.adapters import AdapterRecord, agree_on_modules
from cluster.keeper import steer
from cluster.link.jobs import Job
from cluster.link.server import Emit, LinkServer
from cluster.link.wire import LinkEndpoint
from cluster.logs import logger, show_logs
from cluster.ranks.placement import is_short_of_a_node
from cluster.ray_support.serve_internals import OneRequestId, OwnApp, bind_to_node_address
from cluster.replica.adapter_follower import AdapterFollower
from cluster.replica.answers import Answers
from cluster.replica.autoscaling import engine_load
from cluster.replica.driver_actor import ActorHost
from cluster.replica.sleep_follower import SleepFollower
from cluster.routing.picker import Report
from cluster.settings import ModelConfig
from cluster.weights import (
    Version,
    agree_on_commits,
    read_version,
    write_unkept,
    write_version,
)
from engine.api.app import build_app
from engine.api.drain import Drain
from engine.api.responses.store import Retention
from engine.api.service import Service
from engine.api.tenants import Keys
from engine.errors import EngineError, RequestError
from engine.frontend.async_engine import AsyncEngine
from engine.frontend.model_info import ModelInfo
from engine.models.checkpoint.source import pinned_name
from engine.protocol.commands import (
    WEIGHTS,
    WEIGHTS_ASLEEP,
    Command,
    FinishUpdate,
    Inspect,
    LoadAdapter,
    Pause,
    Resume,
    Sleep,
    UnloadAdapter,
    WakeUp,
)

LEAST_NEED = 1e-3  # In replicas. Any need above 0 keeps the last one up.


@dataclass(frozen=True)
class Ingress:
    """What a replica takes from the server's settings."""

    keys: Keys
    traces_endpoint: str | None
    batch_dir: Path | None = None  # Where it stands alone, as are the next two.
    allowed_origins: tuple[str, ...] = ()
    retention: Retention = Retention()


class Replica(OwnApp):
    async def __init__(  # type: ignore[misc]
        self, model: ModelConfig, device: str, origin: str, ingress: Ingress
    ) -> None:
        show_logs()
        bind_to_node_address()
        config = await asyncio.to_thread(agree_on_commits, origin, model.engine)
        config = await asyncio.to_thread(agree_on_modules, origin, config)
        self._model = model
        self._origin = origin
        self._engine = await AsyncEngine.start(config, ActorHost(), device=device)
        self._service = Service(
            self._engine,
            max_queued_requests=model.replicas.max_queued_requests,
            traces_endpoint=ingress.traces_endpoint,
        )
        self._drain = Drain()
        self._app = build_app(
            self._service,
            keys=ingress.keys,
            batch_dir=ingress.batch_dir,
            drain=self._drain,
            allowed_origins=ingress.allowed_origins,
            retention=ingress.retention,
            control=lambda name, command: steer(name or config.name, command),
        )
        self._app.add_middleware(OneRequestId)
        self._answers = Answers(self._service, ingress.keys)
        self._first_lineage = _lineage(self._engine.intake.info)
        self._place = ray.util.get_current_placement_group()
        self._steps_seen = 0
        self._version = Version()
        self._is_paused = False
        self._is_steered = False  # Until pauses reach it directly, it follows their record.
        self._sleep = SleepFollower(self._engine)
        self._adapters = AdapterFollower(self._engine, origin)
        self._updating = asyncio.Lock()
        gc.freeze()  # A full collection would walk all of transformers while streams wait.
        self._stale = False  # It could not take the weights that the others have.
        await self._adapters.drop_changed()
        await self.catch_up()
        link = LinkServer(self._answer)
        await link.start(ray.util.get_node_ip_address())
        self._link = link

    async def __del__(self) -> None:
        """Serve doesn't see the link's calls. It gives this `drain_timeout_s`; then they move."""
        if hasattr(self, "_link"):
            if self._is_paused and self._engine.healthy:  # No `Resume` will reach it any more.
                await self._engine.control(Resume())
            if self._engine.healthy and (await self._engine.control(Inspect())).asleep:
                self._link.hang_up()  # Nor will a `WakeUp`, so its calls move at once.
            await self._drain.idle()
            await self._link.close()
            await self._service.close()
        elif hasattr(self, "_engine"):
            await self._engine.close()

    # What Serve asks.

    async def reconfigure(self, _: Any) -> None:
        """The user config is for `Directory` to read."""

    async def check_health(self) -> None:
        if self._stale or not self._engine.healthy:
            raise EngineError("its weights are out of date" if self._stale else "its driver died")
        if not self._engine.ready and await asyncio.to_thread(is_short_of_a_node, self._place):
            self._link.give_up_calls()  # A new node can take minutes, and no request is to blame.
        # It may have missed an update while it was starting.
        newest = await asyncio.to_thread(read_version, self._origin)
        is_behind = newest.number > self._version.number or self._has_missed_pause(newest)
        is_behind = is_behind or self._sleep.is_behind(newest) or await self._adapters.is_behind()
        if is_behind and not self._updating.locked():
            self._catching_up = asyncio.create_task(self.catch_up())

    async def record_routing_stats(self) -> dict[str, Any]:
        stats = self._engine.stats
        slots = self._engine.limits.max_num_seqs
        requests = self._service.in_flight + self._answers.prompts_in_flight
        report = Report(
            ready=self._engine.ready and not self._stale,
            requests=requests,
            slots=slots,
            room=slots + self._model.replicas.max_queued_requests - requests,
            load=engine_load(stats, self._engine.config),
            running=stats.running,
            waiting=stats.waiting,
            kv_use=1 - stats.free_pages / max(stats.pages, 1),
            weights_version=self._version.number,
            weights_owed=stats.weights_owed,
            adapter_changes=self._adapters.record.number,
            max_model_len=self._engine.intake.max_model_len,
            # Each deployment counts its own updates.
            lineage=self._origin if self._version.number else self._first_lineage,
        )
        return asdict(report)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        stats = self._engine.stats
        # A request that came and went between two samples must still keep the last replica up.
        worked = stats.steps > self._steps_seen
        self._steps_seen = stats.steps
        # What a trainer sent to the ranks would be lost with the last of them.
        least = (
            LEAST_NEED if worked or self._updating.locked() or self._version.sent_number else 0.0
        )
        need = engine_load(stats, self._engine.config) / self._model.replicas.target_load
        return {"need": max(need, least)}

    # What the gateway, the relay and the keeper ask.

    async def ping(self) -> None:
        """Waiting for this call wakes a model."""

    async def metrics(self) -> list[Any]:
        return self._service.metrics.snapshot()

    async def endpoint(self) -> LinkEndpoint:
        return self._link.endpoint

    async def control(self, command: Command) -> Any:
        if isinstance(command, Pause | Resume):
            self._is_steered = True
            self._is_paused = isinstance(command, Pause)
        if isinstance(command, Sleep | WakeUp):
            self._sleep.is_steered = True
        return await self._engine.control(command)

    async def adopt(self, version: Version) -> None:
        """Be the first to take these weights; if they fit, they become every replica's."""
        if WEIGHTS in version.asleep:
            raise RequestError(WEIGHTS_ASLEEP)
        async with self._updating:
            await self._load(version)
        await self.record()

    async def change_adapters(
        self, command: LoadAdapter | UnloadAdapter, key: str | None
    ) -> tuple[str, set[str], AdapterRecord]:
        """Returns its origin, the keys that no record needs any more, and the new record."""
        async with self._updating:
            await self._adapters.follow()
            keys = self._adapters.record.keys
            record = await self._adapters.lead(command, key)
            return self._origin, keys - record.keys, record

    async def commit(self, finish: FinishUpdate) -> None:
        """Nobody else learns of the version before `record`."""
        async with self._updating:
            number = await self._engine.control(finish)
            self._version = replace(self._version, number=number, sent_number=number)

    async def record(self) -> None:
        """Tell replicas that start later of its weights, if newer, and of its pause and sleep."""
        async with self._updating:
            version = recorded = await asyncio.to_thread(read_version, self._origin)
            if self._version.number > version.number:
                standing = await self._engine.control(Inspect(with_names=True))
                await asyncio.to_thread(write_unkept, self._origin, standing.unkept)
                version = self._version.held_as(version)
            if self._is_steered:
                version = replace(version, is_paused=self._is_paused)
            if self._sleep.is_steered:
                standing = await self._engine.control(Inspect())
                version = replace(version, asleep=standing.asleep, sleep_level=standing.sleep_level)
            if version != recorded:  # Another replica may be writing a newer one.
                await asyncio.to_thread(write_version, self._origin, version)

    async def catch_up(self) -> Version:
        async with self._updating:
            await self._adapters.follow()
            version = await asyncio.to_thread(read_version, self._origin)
            while True:
                try:
                    await self._load(version)
                    return version
                except Exception as error:
                    tried, version = version, await asyncio.to_thread(read_version, self._origin)
                    if version.number == tried.number:  # Else a newer one has freed its tensors.
                        logger.error(
                            "Can't load version %d of the weights: %s", tried.number, error
                        )
                        self._stale = True
                        raise

    async def _load(self, version: Version) -> None:
        if self._has_missed_pause(version):
            self._is_paused = version.is_paused
            await self._engine.control(Pause("keep") if version.is_paused else Resume())
        if version.number >= self._version.number:
            for command in await asyncio.to_thread(list, version.steps_from(self._version.number)):
                await self._sleep.wake_weights()
                await self._engine.control(command)
            self._version = version
        await self._sleep.follow(version)

    def _has_missed_pause(self, version: Version) -> bool:
        return not self._is_steered and version.is_paused != self._is_paused

    async def _answer(self, job: Job, emit: Emit) -> Any:
        try:
            with self._drain.awaiting():
                return await self._answers.answer(job, emit)
        finally:
            if not self._engine.healthy:  # To its callers, that is the loss of the replica.
                self._link.hang_up()


def _lineage(info: ModelInfo) -> str:
    """Equal for engines that can go on with each other's tokens, whatever their other settings."""
    config = info.config
    tokenizer = info.tokenizer and info.tokenizer.json
    traits: tuple = pinned_name(config), config.load_format, config.quantization, tokenizer
    traits += (config.hf_overrides,) if config.hf_overrides else ()
    return hashlib.sha256(repr(traits).encode()).hexdigest()[:16]
