"""The deployment that HAProxy asks where each request should go. No token passes through it."""

import asyncio
import hmac

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from cluster.directory import Directory, Member
from cluster.gateway import GATEWAY
from cluster.routing import Glance
from cluster.serve_internals import ProxyTargets, bind_to_node_address, router_application
from engine.api.errors import ApiError
from engine.api.service import ROUTES

PATH_HEADER = "x-serve-router-request-path"
GATEWAY_TIMEOUT_S = 45  # Within the time that HAProxy waits for us.


@router_application
class Router:
    """A request goes straight to a replica that can take it now; all else goes to the gateway."""

    async def __init__(self, api_key: str | None) -> None:  # type: ignore[misc]
        bind_to_node_address()
        self._authorization = api_key and f"Bearer {api_key}".encode()
        self._directory = Directory()
        self._targets = ProxyTargets()

    async def __call__(self, request: Request) -> Response:
        if member := self._choose(request, await request.body()):
            return self._decision(member.id)
        for _ in range(GATEWAY_TIMEOUT_S * 10):
            for replica_id in self._targets.applications:
                if f"#{GATEWAY}#" in replica_id:
                    return self._decision(replica_id)
            await asyncio.sleep(0.1)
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

    def _decision(self, replica_id: str) -> Response:
        application = self._targets.applications[replica_id]
        return JSONResponse({"application": application, "replica_id": replica_id})
