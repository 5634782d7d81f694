"""The deployment that HAProxy asks where each request should go. No token passes through it."""

import hmac

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from cluster.ray_support.serve_internals import (
    ProxyTargets,
    bind_to_node_address,
    router_application,
)
from cluster.routing.directory import Directory, Member
from cluster.routing.gateway import GATEWAY
from cluster.routing.picker import Glance
from engine.api.errors import ApiError
from engine.api.service import ROUTES

PATH_HEADER = "x-serve-router-request-path"
SETTLED_PATH = "/health?settled"  # Also waits until no ready model needs the gateway.


@router_application
class Router:
    """A request goes straight to a replica that can take it now; all else goes to the gateway.

    It never holds a request until a replica appears. HAProxy learns of one by starting a new
    process, and the old process, which holds that request, would fail it.
    """

    async def __init__(self, api_key: str | None) -> None:  # type: ignore[misc]
        bind_to_node_address()
        self._authorization = api_key and f"Bearer {api_key}".encode()
        self._directory = Directory()
        self._targets = ProxyTargets()

    async def __call__(self, request: Request) -> Response:
        if member := self._choose(request, await request.body()):
            return self._decision(member.id)
        if request.headers.get(PATH_HEADER) != SETTLED_PATH or self._is_settled():
            for replica_id in self._targets.applications:
                if f"#{GATEWAY}#" in replica_id:
                    return self._decision(replica_id)
        body = ApiError(503, "the server is starting; try again soon").body
        return Response(body, 503, {"Retry-After": "1"}, "application/json")

    def _choose(self, request: Request, body: bytes) -> Member | None:
        if request.headers.get(PATH_HEADER, "").partition("?")[0] not in ROUTES:
            return None
        given = request.headers.get("authorization", "").encode("latin-1")
        if self._authorization and not hmac.compare_digest(given, self._authorization):
            return None
        glance = Glance.at(body)  # Empty for a body that HAProxy has cut short.
        try:
            model = self._directory.find(glance.model)
        except ApiError:
            return None
        return model.pick(glance.text, among=self._targets.applications)

    def _is_settled(self) -> bool:
        models = self._directory.models.values()
        known = self._targets.applications
        return all(model.healthy and {m.id for m in model.ready} <= {*known} for model in models)

    def _decision(self, replica_id: str) -> Response:
        application = self._targets.applications[replica_id]
        return JSONResponse({"application": application, "replica_id": replica_id})
