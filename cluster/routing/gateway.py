"""The always-on deployment: it has the routes of the whole cluster, and holds every stream.

A proxy can't splice two responses into one, so this is what lets a stream outlive its replica. It
parses no request and no token: the replicas do, and it passes their bytes on.
"""

import asyncio
import gc
from collections.abc import Sequence
from pathlib import Path

from fastapi import Depends, Response

from cluster.keeper import steer
from cluster.logs import show_logs
from cluster.ray_support.serve_internals import (
    OneRequestId,
    OwnApp,
    answer_directly,
    bind_to_node_address,
)
from cluster.routing.directory import Directory
from engine.api.admin.routes import admin_router
from engine.api.app import add_model_routes, bare_app, line_answerer
from engine.api.batches.routes import batches_router
from engine.api.call import Call
from engine.api.capacity import Capacity
from engine.api.drain import Drain
from engine.api.endpoints import ENDPOINTS
from engine.api.errors import ApiError
from engine.api.metrics import CONTENT_TYPE, render_metrics
from engine.api.openai.models import model_card, models_router
from engine.api.responses.memory import ResponseMemory
from engine.api.responses.store import ResponseStore, Retention
from engine.api.tenants import Keys

GATEWAY = "QuireGateway"
METRICS_TIMEOUT_S = 5


class Gateway(OwnApp):
    async def __init__(  # type: ignore[misc]
        self, keys: Keys, batch_dir: Path, allowed_origins: Sequence[str], retention: Retention
    ) -> None:
        show_logs()
        bind_to_node_address()
        self._directory = directory = Directory()
        self._has_keys = keys.tenants is not None
        self._drain = Drain()
        self._capacity = Capacity(requests=0)  # The replicas count those.
        self._app = app = bare_app(keys, self._drain, allowed_origins)
        app.add_middleware(OneRequestId)
        store = ResponseStore(batch_dir, retention)
        add_model_routes(app, ResponseMemory(store, self._run))
        app.head("/health", include_in_schema=False)(self._health)
        app.get("/health")(self._health)
        app.get("/metrics", response_class=Response)(self._metrics)
        app.include_router(models_router(self._cards))
        if keys.admin:
            app.include_router(admin_router(keys.admin, steer))
        answer = line_answerer(ResponseMemory(store, self._run_line).run, keys, self._drain)
        app.include_router(
            batches_router(batch_dir, answer, directory.checkpoints, aliases=directory.aliases),
            dependencies=[Depends(directory.look_up_adapters)],  # One may have just been loaded.
        )
        answer_directly(app, ENDPOINTS)
        await directory.loaded()  # A gateway that replaces another must know the models at once.
        await directory.look_up_adapters()
        gc.freeze()  # A full collection would walk all of Ray while streams wait.

    async def drain(self) -> None:
        await self._drain.finish()

    async def _run(self, call: Call) -> bytes:
        """The body is kept for as long as the call may have to move."""
        if self._has_keys:
            call.credentials = None
        with self._capacity.holding(call.tenant.name, bytes=len(call.data)):
            return await self._directory.run(call)

    async def _run_line(self, call: Call) -> bytes:
        """Its batch keeps the answer only if the adapter is then still the same.

        The directory's own look at the records can be a second old, and would miss a change.
        """
        try:
            return await self._directory.run(call)
        finally:
            await self._directory.look_up_adapters()

    async def _cards(self) -> list[dict]:
        directory = self._directory
        await directory.look_up_adapters()
        named = directory.by_any_name
        return [model_card(name, model.max_model_len) for name, model in named.items()] + [
            model_card(name, model.max_model_len, model.adapters[name].parent)
            for name, model in directory.by_adapter.items()
        ]

    async def _health(self) -> dict[str, str]:
        models = self._directory.models.values()
        if not models or not all(model.healthy for model in models):
            raise ApiError(503, "a model has no replica that is ready")
        return {"status": "ok"}

    async def _metrics(self) -> Response:
        members = [m for model in self._directory.models.values() for m in model.members.values()]
        calls = [asyncio.wait_for(member.call("metrics"), METRICS_TIMEOUT_S) for member in members]
        answers = zip(members, await asyncio.gather(*calls, return_exceptions=True), strict=True)
        snapshots = {member.name: found for member, found in answers if isinstance(found, list)}
        return Response(render_metrics(snapshots), media_type=CONTENT_TYPE)
