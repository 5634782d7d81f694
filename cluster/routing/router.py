"""With several gateways, the deployment that HAProxy asks which one a request should go to."""

import zlib

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from cluster.ray_support.serve_internals import (
    ProxyTargets,
    bind_to_node_address,
    router_application,
)
from cluster.routing.gateway import GATEWAY
from cluster.routing.picker import Candidate, Glance, PrefixPicker, Report
from engine.api.errors import ApiError
from engine.api.http.gate import credentials, error_response
from engine.api.responses.ids import conversation_of
from engine.api.tenants import Keys
from engine.config import FULL_BATCH

SETTLED_PATH = "/health"


@router_application
class GatewayRouter:
    """No token passes through it.

    A gateway remembers which replica got each prefix, so a prefix keeps to one gateway. So does a
    key with a rate limit, which is counted there, and a stored conversation, whose text isn't here.
    """

    async def __init__(self, keys: Keys) -> None:  # type: ignore[misc]
        bind_to_node_address()
        self._keys = keys
        self._targets = ProxyTargets()
        self._picker = PrefixPicker()
        self._gateways: dict[str, Candidate] = {}

    async def __call__(self, request: Request) -> Response:
        body = await request.body()  # HAProxy may have cut it short.
        applications = self._targets.applications
        self._gateways = {
            id: self._gateways.get(id) or Candidate(id, Report(slots=FULL_BATCH))
            for id in sorted(applications)
            if f"#{GATEWAY}#" in id
        }
        if not (gateways := list(self._gateways.values())):
            refusal = ApiError(503, "the server is starting; try again soon")
            return error_response(refusal, request.url.path)
        glance = Glance.at(body)
        if name := self._limited_tenant(request) or conversation_of(glance.previous_response_id):
            choice = gateways[zlib.crc32(name.encode()) % len(gateways)]
        else:
            choice = self._picker.pick(gateways, glance.text)
        return JSONResponse({"application": applications[choice.id], "replica_id": choice.id})

    def _limited_tenant(self, request: Request) -> str | None:
        try:
            tenant = self._keys.admit(credentials(request.scope))
        except ApiError:
            return None  # The gateway refuses it.
        return tenant.name if tenant.requests_per_minute else None
