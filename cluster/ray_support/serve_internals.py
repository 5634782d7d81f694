"""Everything that we take from Ray Serve's private API."""

import asyncio
import pickle
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Container
from contextlib import suppress
from operator import attrgetter
from typing import Any

import ray
from ray import serve
from ray.serve._private import constants, replica
from ray.serve._private.common import RequestMetadata
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
from starlette.applications import Starlette
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.ray_support.core import serve_controller
from cluster.ray_support.haproxy import start_sweeper

# HAProxy asks an application of this kind where each request should go.
router_application = serve._router_application
PROXY_TIMEOUT_S = 30


def haproxy_is_on() -> bool:
    """Whether the running Serve, whoever started it, uses HAProxy."""
    return ray.get(serve_controller().__ray_call__.remote(attrgetter("_ha_proxy_enabled")))


def bind_to_node_address() -> None:
    """Call from a constructor: Serve opens a replica's gRPC port next, on every interface."""
    ip = ray.util.get_node_ip_address()
    bind = replica.add_port_to_grpc_server
    address = f"[{ip}]:0" if ":" in ip else f"{ip}:0"
    replica.add_port_to_grpc_server = lambda server, _: bind(server, address)


def answer_directly(app: ASGIApp, paths: Container[str]) -> None:
    """Call from a constructor: requests for these paths skip Serve's wrapper, and its counts.

    The wrapper would be a quarter of a gateway's work for a request. A replica that leaves still
    finishes these requests, since Serve waits for its HTTP server to empty.
    """
    through_serve = replica.Replica._direct_ingress_asgi

    def ingress(self: Any, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        root = scope["root_path"] + self._route_prefix.rstrip("/")
        if scope["path"].removeprefix(root) in paths:
            return app({**scope, "root_path": root}, receive, send)
        return through_serve(self, scope, receive, send)

    replica.Replica._direct_ingress_asgi = ingress  # type: ignore[assignment, method-assign]


def confine_proxies(*, close_exporter: bool) -> None:
    """For a Serve that was started without our manager of HAProxy: mend the running one."""

    def confine(proxy: Any) -> None:
        # Its own figures are offered on every interface, whatever host was asked for.
        if close_exporter and (server := getattr(proxy, "_exporter_server", None)):
            proxy._exporter_server = None
            server.shutdown()
            server.server_close()
        if hasattr(proxy, "_haproxy") and not hasattr(proxy, "_sweeper"):
            proxy._sweeper = start_sweeper()

    proxies = ray.get(serve_controller().get_proxies.remote()).values()
    ray.get([proxy.__ray_call__.remote(confine) for proxy in proxies])


def deployment_handle(deployment: str, application: str) -> Any:
    """Made without asking the controller, which would block the event loop."""
    return serve.get_deployment_handle(deployment, application, _check_exists=False)


class OwnApp:
    """A base for a deployment whose constructor builds its HTTP application, as `_app`."""

    _app: Starlette

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app


class OneRequestId:
    """Middleware that drops our `X-Request-Id`, since Serve adds the same one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def send_without_id(message: Message) -> Awaitable[None]:
            if headers := message.get("headers"):
                message["headers"] = [pair for pair in headers if pair[0] != b"x-request-id"]
            return send(message)

        await self._app(scope, receive, send_without_id)


def follow_deployments(callback: Callable[[list[Any]], None]) -> LongPollClient:
    """`callback` gets the ids, with `name` and `app_name`, of those that serve HTTP."""
    return _listen({LongPollNamespace.ROUTE_TABLE: lambda table: callback(list(table))})


def follow_deployment(
    deployment: Any, on_config: Callable, on_replicas: Callable
) -> LongPollClient:
    return _listen(
        {
            (LongPollNamespace.DEPLOYMENT_CONFIG, deployment): on_config,
            (LongPollNamespace.DEPLOYMENT_TARGETS, deployment): on_replicas,
        }
    )


class ProxyTargets:
    """The replicas that every HAProxy can send a request to now, with their applications."""

    def __init__(self) -> None:
        self.applications: dict[str, str] = {}  # By replica id.
        self._changed = asyncio.Event()
        self._client = _listen({LongPollNamespace.TARGET_GROUPS: self._update})
        self._task = asyncio.create_task(self._confirm())

    def _update(self, routing: Any) -> None:
        self._version = routing.version
        self._wanted = {
            target.name: group.app_name
            for group in routing.target_groups
            for target in group.targets
        }
        self.applications = self._still_wanted(self.applications)
        self._changed.set()

    def _still_wanted(self, applications: dict[str, str]) -> dict[str, str]:
        return {id: name for id, name in applications.items() if id in self._wanted}

    async def _confirm(self) -> None:
        """A replica leaves at once, but joins only when the proxies have reloaded."""
        while await self._changed.wait():
            self._changed.clear()
            version = self._version
            wanted = self._wanted
            with suppress(ray.exceptions.RayError, TimeoutError):
                proxies = (await serve_controller().get_proxies.remote()).values()
                reloads = [
                    proxy.serving.remote(expected_routing_config_version=version)
                    for proxy in proxies
                ]
                async with asyncio.timeout(PROXY_TIMEOUT_S):
                    await asyncio.gather(*reloads, return_exceptions=True)
            self.applications = self._still_wanted(wanted)


class ReplicaLink:
    """Calls to one chosen replica. Serve counts them, so a draining replica waits for them."""

    def __init__(self, replica_id: str) -> None:
        self._id = replica_id
        self._actor: Any = None

    async def call(self, method: str, *arguments: Any) -> Any:
        actor = await self._find()
        result = actor.handle_request.remote(_metadata(method, streaming=False), *arguments)
        try:
            return await result
        except asyncio.CancelledError:
            ray.cancel(result)
            raise

    async def stream(self, method: str, *arguments: Any) -> AsyncGenerator[Any, None]:
        actor = await self._find()
        results = actor.handle_request_streaming.options(num_returns="streaming").remote(
            _metadata(method, streaming=True), *arguments
        )
        try:
            async for result in results:
                yield await result
        except (asyncio.CancelledError, GeneratorExit):
            ray.cancel(results)
            raise

    async def _find(self) -> Any:
        try:
            self._actor = self._actor or await asyncio.to_thread(
                ray.get_actor, self._id, constants.SERVE_NAMESPACE
            )
        except ValueError:
            raise ray.exceptions.RayActorError() from None
        return self._actor


def _listen(callbacks: dict[Any, Callable]) -> LongPollClient:
    """Deliver the controller's broadcasts on the running event loop."""
    loop = asyncio.get_running_loop()
    return LongPollClient(
        serve_controller(), callbacks, loop, client_id=f"quire-{uuid.uuid4().hex}"
    )


def _metadata(method: str, *, streaming: bool) -> bytes:
    call_id = uuid.uuid4().hex
    return pickle.dumps(RequestMetadata(call_id, call_id, method, is_streaming=streaming))
