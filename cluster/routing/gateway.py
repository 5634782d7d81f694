"""The always-on deployment: the routes of the whole cluster, and the slow way to a replica.

With HAProxy, a model's request comes here only to be refused or to wait for a replica.
"""

import asyncio
from contextlib import aclosing
from pathlib import Path
from typing import Any, cast

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from cluster.logs import show_logs
from cluster.ray_support.serve_internals import OneRequestId, OwnApp, bind_to_node_address
from cluster.routing.directory import Directory
from engine.api.app import bare_app, build_app
from engine.api.batches.routes import batches_router
from engine.api.errors import ApiError
from engine.api.http.gate import public_path, read_body
from engine.api.metrics import CONTENT_TYPE, render_metrics
from engine.api.openai.models import model_card, models_router
from engine.api.service import ROUTES, Service
from engine.errors import EngineError

GATEWAY = "QuireGateway"
METRICS_TIMEOUT_S = 5
SCOPE_KEYS = ("type", "asgi", "http_version", "method", "scheme", "headers", "query_string")


class Gateway(OwnApp):
    async def __init__(self, api_key: str | None, batch_dir: Path) -> None:  # type: ignore[misc]
        show_logs()
        bind_to_node_address()
        self._directory = Directory()
        self._app = app = bare_app(api_key=api_key)
        app.add_middleware(OneRequestId)
        app.api_route("/health", methods=["GET", "HEAD"])(self._health)
        app.get("/metrics")(self._metrics)
        app.include_router(models_router(self._cards))
        batches = batches_router(batch_dir, self._directory.answer, self._directory.checkpoints)
        app.include_router(batches)
        for path in ROUTES:
            app.post(path)(self._forward)
        # These routes parse nothing, so the OpenAPI document comes from an app that never runs.
        described = build_app(cast(Service, None))
        described.include_router(batches)
        app.openapi = described.openapi  # type: ignore[method-assign]

    def _cards(self) -> list[dict]:
        return [model_card(m.name, m.max_model_len) for m in self._directory.models.values()]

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

    async def _forward(self, request: Request) -> Response:
        body = await read_body(request)
        member = await self._directory.acquire(body)
        scope = {key: request.scope[key] for key in SCOPE_KEYS}
        scope |= {"path": public_path(request.scope), "state": {"via": " via=gateway"}}
        request.state.note = None
        return _Forwarded(member.stream("http", scope, body))


class _Forwarded(Response):
    """A replica's answer. If the client leaves, Serve cancels this, which aborts the request."""

    def __init__(self, bunches: Any) -> None:
        super().__init__()
        self._bunches = bunches

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        streaming = False
        try:
            async with aclosing(self._bunches):
                async for messages in self._bunches:
                    for message in messages:
                        await send(message)
                        streaming |= bool(message.get("more_body"))
        except EngineError as error:
            scope["state"]["note"] = " outcome=error"  # The replica could not log it.
            refusal = ApiError(503, str(error))
            if not streaming:
                raise refusal from None
            await send({"type": "http.response.body", "body": b"data: %b\n\n" % refusal.body})
