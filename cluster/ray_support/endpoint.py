"""Starts Ray Serve's proxy where the settings ask for it, or finds it there."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from ray.serve.config import HTTPOptions

from cluster.ray_support.core import serve_controller
from cluster.ray_support.environment import CONTROLLER_HOOK, HAPROXY
from cluster.ray_support.haproxy import Proxies, is_loopback
from cluster.ray_support.serve_internals import confine_proxies
from cluster.settings import ServerConfig
from engine.errors import StartupError

READY_TIMEOUT_S = 120


@dataclass(frozen=True)
class ProxyOptions:
    """What Serve fixes when it starts. The names are those of its `HTTPOptions`."""

    host: str
    port: int
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None

    @classmethod
    def of(cls, server: ServerConfig) -> "ProxyOptions":
        if not server.ssl_certfile:
            if server.ssl_keyfile:
                raise StartupError("ssl_keyfile needs ssl_certfile")
            return cls(server.host, server.port)
        files = (server.ssl_certfile, server.ssl_keyfile or server.ssl_certfile)
        # Links stay links: a certificate is often renewed by pointing one elsewhere.
        whole = [os.path.abspath(os.path.expanduser(file)) for file in files]
        return cls(server.host, server.port, *whole)

    @property
    def url(self) -> str:
        scheme = "https" if self.ssl_certfile else "http"
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return (
            f"{scheme}://[{host}]:{self.port}" if ":" in host else f"{scheme}://{host}:{self.port}"
        )

    def __str__(self) -> str:
        tls = f"with TLS from {self.ssl_certfile} and {self.ssl_keyfile}"
        return f"{self.host}:{self.port} {tls if self.ssl_certfile else 'without TLS'}"


def open_endpoint(wanted: ProxyOptions) -> None:
    """Returns once the proxy listens."""
    ours = HAPROXY[CONTROLLER_HOOK]
    if wanted.ssl_certfile and os.environ.get(CONTROLLER_HOOK, ours) != ours:
        raise StartupError(f"TLS needs {CONTROLLER_HOOK} for itself; unset it")
    serve.start("HeadOnly", dict(vars(wanted)))
    controller = serve_controller()
    running = _running_endpoint()
    if running != wanted:
        raise StartupError(
            f"Serve is running on {running} already; ask for that, or run `serve shutdown` first"
        )
    proxies = ray.get(controller.get_proxies.remote()).values()
    if not proxies:
        raise TimeoutError("it has no proxy")
    ray.get([proxy.ready.remote() for proxy in proxies], timeout=READY_TIMEOUT_S)
    confine_proxies(close_exporter=is_loopback(wanted.host))


def close_unused_endpoint() -> None:
    """A Serve whose proxy can't start would refuse the corrected settings."""
    with suppress(ValueError, ray.exceptions.RayError):
        if not serve.status().applications:
            serve.shutdown()


def check_tls(server: ServerConfig) -> None:
    """An application can't turn TLS on, so it isn't built where the TLS asked for is missing."""
    running = None
    if ray.is_initialized():
        with suppress(ValueError):  # Serve hasn't started yet.
            running = _running_endpoint()
    wanted = ProxyOptions.of(server)
    if wanted.ssl_certfile and not (running and running.ssl_certfile == wanted.ssl_certfile):
        raise StartupError(
            "ssl_certfile is Ray Serve's to set here, in its http_options; or use `quire serve`"
        )


def _running_endpoint() -> ProxyOptions:
    options, is_honoured = ray.get(serve_controller().__ray_call__.remote(_http_options))
    if options.ssl_certfile and not is_honoured:
        raise StartupError(
            "Ray's HAProxy ignores the ssl_certfile in Serve's http_options; start Serve again "
            f"with {CONTROLLER_HOOK}={HAPROXY[CONTROLLER_HOOK]}"
        )
    return ProxyOptions(options.host, options.port, options.ssl_certfile, options.ssl_keyfile)


def _http_options(controller: Any) -> tuple[HTTPOptions, bool]:
    """The endpoint's options, and whether its proxy would honour a certificate among them."""
    proxies = controller.proxy_state_manager
    if isinstance(proxies, Proxies):
        return proxies.endpoint_options, True
    return proxies.get_config(), not controller._ha_proxy_enabled
