"""Serve's manager of HAProxy, with what Ray's lacks: TLS, restarts, and no unasked ports.

Serve's controller calls `install` whenever it starts, so every manager that it ever makes is ours,
also on a cluster where `quire serve` has long returned.
"""

import asyncio
import os
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.serve._private import controller, haproxy, proxy_state
from ray.serve.config import HTTPOptions

from cluster.ray_support.overrides import replaced

NO_TLS = {"ssl_certfile": None, "ssl_keyfile": None}
ANSWER_TRIES = 20
RETRY_S = 0.1


def install() -> None:
    controller.ProxyStateManager = Proxies  # type: ignore[misc,assignment]


class Proxies(proxy_state.ProxyStateManager):
    """TLS ends at HAProxy, which speaks plain HTTP to the replicas and the fallback proxy."""

    def __init__(self, http_options: HTTPOptions, **arguments: Any) -> None:
        self.endpoint_options = http_options
        if arguments["running_native_proxies"]:
            http_options = http_options.model_copy(update=NO_TLS)
            arguments["proxy_actor_class"] = ray.remote(num_cpus=0)(HAProxyManager)
        super().__init__(http_options, **arguments)

    def _start_proxy(self, *arguments: Any, **options: Any) -> Any:
        options.setdefault("http_options", self.endpoint_options)
        return super()._start_proxy(*arguments, **options)


@dataclass
class Config(haproxy.HAProxyConfig):
    @property
    def certificate_link(self) -> Path:
        return Path(self.socket_path).with_name("endpoint.pem")

    @property
    def frontend_port(self) -> Any:
        """The port ends the `bind` line of Ray's template, so that line's options can follow it."""
        port = self.http_options.port
        if not self.http_options.ssl_certfile:
            return port
        return f"{port} ssl crt '{self.certificate_link}' alpn http/1.1"


class Process(haproxy.HAProxyApi):
    """HAProxy itself. It starts when it is first given routes, so it never answers without."""

    def __init__(self, *, routed: asyncio.Event, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._routed = routed
        self._is_stopped = False
        # Whoever reaches the admin socket can reroute requests, and Ray opens it to every user.
        Path(self.cfg.socket_path).parent.chmod(0o700)
        self._files_read = self._file_times()

    @property
    def needs_reload(self) -> bool:
        """Whether it has died, or its certificate has been renewed."""
        has_died = self._proc is not None and not self._is_running()
        return has_died or self._file_times() != self._files_read

    async def start(self) -> None:
        await self._routed.wait()
        self._link_certificate()
        Path(self.cfg.server_state_file).unlink(missing_ok=True)  # That of the last reload.
        await super().start()

    async def reload(self) -> None:
        if self._is_stopped:
            return
        self._files_read = self._file_times()
        await (super().reload() if self._is_running() else self.start())

    async def stop(self) -> None:
        self._is_stopped = True
        await super().stop()

    def _link_certificate(self) -> None:
        """HAProxy wants the key in the certificate's file or beside it. Links make no copy."""
        link = self.cfg.certificate_link  # type: ignore[attr-defined]
        for place, file in zip([link, Path(f"{link}.key")], self._files(), strict=False):
            if not os.access(file, os.R_OK):
                raise RuntimeError(f"can't read {file} on the head node")
            place.unlink(missing_ok=True)
            place.symlink_to(file)

    def _files(self) -> list[str]:
        options = self.cfg.http_options
        return [file for file in (options.ssl_certfile, options.ssl_keyfile) if file]

    def _file_times(self) -> list[int]:
        return [os.stat(file).st_mtime_ns for file in self._files() if os.path.exists(file)]


class HAProxyManager(haproxy.HAProxyManager.__ray_actor_class__):  # type: ignore[attr-defined,name-defined]
    def __init__(self, http_options: HTTPOptions, **arguments: Any) -> None:
        self._routed = asyncio.Event()
        self._sweeper = start_sweeper()
        changes: dict[str, Any] = {
            "HAProxyConfig": Config,
            "HAProxyApi": partial(Process, routed=self._routed),
        }
        if is_loopback(http_options.host):
            # HAProxy's figures would be offered on every interface: by HAProxy itself, or by
            # this actor where they need a token. This leaves them on a private socket file.
            changes["haproxy_metrics_auth_required"] = lambda: True
            changes["start_metrics_wsgi_server"] = lambda *_, **__: None
        with ExitStack() as stack:
            for name, value in changes.items():
                stack.enter_context(replaced(haproxy, name, value))
            super().__init__(http_options, **arguments)

    async def check_health(self) -> bool:
        """The controller asks several times a second, and would replace this whole actor."""
        if self._haproxy.needs_reload:
            with suppress(RuntimeError):  # Ray has logged it. A running HAProxy goes on serving.
                await self._reload_haproxy()
        for _ in range(ANSWER_TRIES):
            if await super().check_health():
                return True
            if self._haproxy.needs_reload:
                return False
            await asyncio.sleep(RETRY_S)
        return False

    async def _reload_haproxy(self) -> None:
        if self._received_target_groups_broadcast:
            self._routed.set()
            await super()._reload_haproxy()


def is_loopback(host: str | None) -> bool:
    return host in ("localhost", "::1") or str(host).startswith("127.")


def start_sweeper() -> subprocess.Popen | None:
    """HAProxy would outlive a killed manager or node, and keep the port.

    This shell waits for the caller's end of a pipe to close, and then kills its process group.
    """
    if os.getpgrp() != os.getpid():
        return None
    return subprocess.Popen(["sh", "-c", "read line; kill -KILL 0"], stdin=subprocess.PIPE)
