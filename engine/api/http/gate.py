"""What every route needs from HTTP: the gate in front of it, a bounded body, and errors."""

import logging
import re
import time
import uuid
from base64 import b64decode
from collections.abc import Container
from contextlib import ExitStack, suppress
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.api.drain import Drain
from engine.api.error_formats import error_format
from engine.api.errors import ApiError, internal_error
from engine.api.limits import MAX_BODY_BYTES
from engine.api.tenants import Keys, RateLimits
from engine.api.unreadable import compressed_with, not_json
from engine.protocol.messages import DEFAULT_TENANT

log = logging.getLogger("quire.requests")

_REQUEST_ID = re.compile(rb"[ -~]{1,256}")
_PROBES = ("/health", "/metrics")
_CLIENT_LEFT = 499  # nginx's status for it. It appears only in the log.


class Gate:
    """ASGI middleware: keys and their rates, the drain, `X-Request-Id`, and the log of requests.

    Routes find `id` and `tenant` in `request.state`, and may put words for the log in its `note`.
    """

    def __init__(self, app: ASGIApp, keys: Keys, drain: Drain, exempt: Container[str]) -> None:
        """Routes that are `exempt` check a key of their own, and answer during a drain."""
        self._exempt = exempt
        self._app = app
        self._keys = keys
        self._drain = drain
        self._rates = RateLimits()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start = time.monotonic()
        status = _CLIENT_LEFT
        id = dict(scope["headers"]).get(b"x-request-id", b"")
        if not _REQUEST_ID.fullmatch(id):
            id = uuid.uuid4().hex.encode()
        state = scope["state"] = {**scope.get("state", {}), "id": id.decode(), "note": ""}
        path = public_path(scope)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [(name, id) for name in error_format(path).id_headers]
                message["headers"] = [*message.get("headers", ()), *ids]
            await send(message)

        try:
            with ExitStack() as stack:
                try:
                    self._admit(scope, stack)
                except ApiError as refusal:
                    return await error_response(refusal, path)(scope, receive, send_with_id)
                await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception:
            if status != _CLIENT_LEFT:
                raise  # The response has begun, and only cutting it tells the client.
            log.exception("a request failed")
            await error_response(internal_error(), path)(scope, receive, send_with_id)
        finally:
            if not (path in _PROBES and status in (200, 503)):
                seconds = time.monotonic() - start
                line = "%s %s %d %.3fs id=%s%s"
                shown = quote(path[:200], errors="replace"), status, seconds, quote(id)
                log.info(line, scope["method"], *shown, _named(state) + state["note"])

    def _admit(self, scope: Scope, stack: ExitStack) -> None:
        path = public_path(scope)
        if path in self._exempt:
            return
        if path != "/health":
            scope["state"]["tenant"] = self._keys.admit(credentials(scope))
        if path != "/metrics":  # A drain can be watched to its end.
            stack.enter_context(self._drain.admitting())
        if scope["method"] == "POST" and path != "/health":
            self._rates.spend(scope["state"]["tenant"])


def _named(state: dict) -> str:
    tenant = state.get("tenant")
    return f" tenant={quote(tenant.name)}" if tenant and tenant.name != DEFAULT_TENANT else ""


def public_path(scope: Scope) -> str:
    """The path that the client asked for, without the prefix that a proxy has added."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


def credentials(scope: Scope) -> tuple[bytes, ...]:
    """The keys that a request brings. Anthropic's clients may fill the two headers differently."""
    headers = dict(scope["headers"])
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    keys = [bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
    if scheme.lower() == b"basic":  # As from http://user:KEY@host, for clients that set no header.
        with suppress(ValueError):
            keys.append(b64decode(bearer).partition(b":")[2])
    return tuple(filter(None, map(bytes.strip, keys)))


def error_response(error: ApiError, path: str) -> Response:
    return Response(error_format(path).body(error), error.status, error.headers, "application/json")


def limited(request: Request, most: int) -> Request:
    """The same request, whose body raises a 413 past `most` bytes, declared or not."""
    refusal = ApiError(413, f"the body is larger than {most >> 20} MiB", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > most:
        raise refusal
    size = 0

    async def receive() -> Message:
        nonlocal size
        message = await request.receive()
        size += len(message.get("body", b""))
        if size > most:
            raise refusal
        return message

    return Request(request.scope, receive)


async def read_body(request: Request) -> bytes:
    body = await limited(request, MAX_BODY_BYTES).body()
    encoding = request.headers.get("content-encoding", "identity")
    if encoding != "identity" and not body[:64].lstrip().startswith(b"{"):
        raise not_json(compressed_with(f"{encoding:.20}"))
    return body
