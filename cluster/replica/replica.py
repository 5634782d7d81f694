"""A Serve replica: one engine, and its own HTTP ingress, so that tokens make no other hop."""

import asyncio
import gc
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cluster.client.relay import Prompt
from cluster.logs import logger, show_logs
from cluster.ray_support.serve_internals import OneRequestId, OwnApp, bind_to_node_address
from cluster.replica.autoscaling import engine_load
from cluster.replica.driver_actor import ActorHost
from cluster.routing.picker import Report
from cluster.settings import ModelConfig
from cluster.weights import Version, read_version, write_version
from engine.api.app import build_app
from engine.api.service import Service
from engine.errors import EngineError
from engine.frontend.async_engine import AsyncEngine
from engine.frontend.collect import Collector
from engine.outputs import RequestOutput
from engine.protocol.commands import Command, UpdateWeights

GATHER_S = 0.02  # An item of a Ray stream costs about a millisecond, so tokens travel in bunches.


class Replica(OwnApp):
    async def __init__(  # type: ignore[misc]
        self,
        model: ModelConfig,
        device: str,
        origin: str,
        api_key: str | None,
        batch_dir: Path | None,
    ) -> None:
        show_logs()
        bind_to_node_address()
        self._model = model
        self._origin = origin
        self._engine = await AsyncEngine.start(model.engine, ActorHost(), device=device)
        self._service = Service(
            self._engine, max_queued_requests=model.replicas.max_queued_requests
        )
        self._app = build_app(self._service, api_key=api_key, batch_dir=batch_dir)
        self._app.add_middleware(OneRequestId)
        self._python_requests = self._steps_seen = 0
        self._version = Version()
        self._updating = asyncio.Lock()
        gc.freeze()  # A full collection would walk all of transformers while streams wait.
        self._stale = False  # It could not take the weights that the others have.
        await self.catch_up()

    async def __del__(self) -> None:
        if hasattr(self, "_engine"):
            await self._engine.close()

    # What Serve asks.

    async def reconfigure(self, _: Any) -> None:
        """The user config is for `Directory` to read."""

    async def check_health(self) -> None:
        if self._stale or not self._engine.healthy:
            raise EngineError("its weights are out of date" if self._stale else "its driver died")
        # It may have missed an update while it was starting.
        newest = await asyncio.to_thread(read_version, self._origin)
        if newest.number > self._version.number and not self._updating.locked():
            self._catching_up = asyncio.create_task(self.catch_up())

    async def record_routing_stats(self) -> dict[str, Any]:
        stats = self._engine.stats
        slots = self._engine.limits.max_num_seqs
        requests = self._service.in_flight + self._python_requests
        report = Report(
            ready=self._engine.healthy and not self._stale,
            requests=requests,
            slots=slots,
            room=slots + self._model.replicas.max_queued_requests - requests,
            load=engine_load(stats, self._engine.config),
            running=stats.running,
            waiting=stats.waiting,
            kv_use=1 - stats.free_pages / max(stats.pages, 1),
            weights_version=self._version.number,
            max_model_len=self._engine.intake.max_model_len,
        )
        return asdict(report)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        stats = self._engine.stats
        # A request that came and went between two samples must still keep the last replica up.
        worked = stats.steps > self._steps_seen
        self._steps_seen = stats.steps
        least = 1e-3 if worked or self._updating.locked() else 0.0
        need = engine_load(stats, self._engine.config) / self._model.replicas.target_load
        return {"need": max(need, least)}

    # What the gateway, the relay and the keeper ask.

    async def ping(self) -> None:
        """Waiting for this call wakes a model."""

    async def metrics(self) -> list[Any]:
        return self._service.metrics.snapshot()

    async def answer(self, url: str, body: bytes) -> tuple[int, bytes]:
        return await self._service.answer(url, body)

    async def control(self, command: Command) -> int | None:
        return await self._engine.control(command)

    async def http(self, scope: dict, body: bytes) -> AsyncGenerator[list[Any], None]:
        """Answer a request that the gateway has read, as lists of ASGI messages."""
        inbox: asyncio.Queue[Any] = asyncio.Queue()
        outbox: asyncio.Queue[Any] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        task = asyncio.create_task(self._app(scope, inbox.get, outbox.put))
        task.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while True:
                messages = [await outbox.get()]
                messages += [outbox.get_nowait() for _ in range(outbox.qsize())]
                yield [message for message in messages if message is not None]
                if messages[-1] is None:
                    await task
                    return
                if messages[-1].get("more_body"):
                    await asyncio.sleep(GATHER_S)
        finally:
            task.cancel()

    async def generate(self, prompt: Prompt) -> RequestOutput:
        with self._counted():
            text, request = await asyncio.to_thread(self._request, prompt, stream=False)
            collector = Collector(request, text, self._engine.intake.tokenizer)
            async with aclosing(self._engine.generate([request])) as bunches:
                async for deltas in bunches:
                    for delta in deltas:
                        collector.add(delta)
            return collector.output

    async def stream(self, prompt: Prompt) -> AsyncGenerator[RequestOutput, None]:
        """Each output holds only what is new."""
        with self._counted():
            text, request = await asyncio.to_thread(self._request, prompt, stream=True)
            unfinished = request.params.n
            async with aclosing(self._engine.generate([request])) as bunches:
                async for deltas in bunches:
                    collector = Collector(request, text, self._engine.intake.tokenizer)
                    for delta in deltas:
                        collector.add(delta)
                        unfinished -= delta.finish_reason is not None
                    collector.output.finished = not unfinished
                    yield collector.output
                    await asyncio.sleep(GATHER_S if unfinished else 0)

    async def adopt(self, version: Version) -> None:
        """Be the first to take these weights; if they fit, they become every replica's."""
        async with self._updating:
            await self._load(version)
            await asyncio.to_thread(write_version, self._origin, version)

    async def catch_up(self) -> Version:
        async with self._updating:
            version = await asyncio.to_thread(read_version, self._origin)
            try:
                await self._load(version)
            except Exception as error:
                logger.error("Can't load version %d of the weights: %s", version.number, error)
                self._stale = True
                raise
            return version

    async def _load(self, version: Version) -> None:
        for weights, number in version.steps_from(self._version.number):
            await self._engine.control(UpdateWeights(weights, number))
        self._version = version

    def _request(self, prompt: Prompt, *, stream: bool) -> tuple[str | None, Any]:
        intake = self._engine.intake
        options = prompt.template_options
        if options is None:
            return intake.requests([prompt.content], prompt.params, stream=stream)[0]
        return intake.chat_requests([prompt.content], prompt.params, stream=stream, **options)[0]

    @contextmanager
    def _counted(self) -> Iterator[None]:
        self._python_requests += 1
        try:
            yield
        finally:
            self._python_requests -= 1
