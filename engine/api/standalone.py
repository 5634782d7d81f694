"""Serves one engine with uvicorn, without Ray."""

import asyncio
import gc
import signal
import socket
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import uvicorn
import uvloop

from engine.api.app import build_app
from engine.api.service import Service
from engine.config import EngineConfig
from engine.errors import EngineError, StartupError
from engine.frontend.async_engine import AsyncEngine

_GRACE_SECONDS = 5  # How long requests may go on after a signal. A second signal ends them at once.
_BACKLOG = 4096


def bind(host: str, port: int) -> socket.socket:
    """A listening socket, or a StartupError that says what to change."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (")[0].lower()
        raise StartupError(
            f"can't listen on {host}:{port} ({cause}); choose another --port or --host"
        ) from None
    # Connections inherit it. Without it, a token can wait 40 ms for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve_standalone(
    config: EngineConfig,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    max_queued_requests: int = 4096,
    batch_dir: Path | None = None,
) -> None:
    """Returns after SIGINT or SIGTERM. Raises StartupError, or EngineError if the engine dies."""

    async def main(listener: socket.socket) -> None:
        task = asyncio.current_task()
        assert task
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        engine = await AsyncEngine.start(config)
        try:
            service = Service(engine, max_queued_requests=max_queued_requests)
            app = build_app(service, api_key=api_key, batch_dir=batch_dir)
            gc.freeze()  # A full collection would walk all of transformers while streams wait.
            sys.setswitchinterval(0.001)  # How long a busy thread can keep the loop waiting.
            await _serve(app, service, listener)
        finally:
            await engine.close()

    with (
        bind(host, port) as listener,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
        suppress(asyncio.CancelledError),
    ):
        runner.run(main(listener))


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()  # uvicorn would raise the signal again before the engine is closed.


async def _serve(app: Any, service: Service, listener: socket.socket) -> None:
    """Runs until it is cancelled or the engine is gone."""
    settings = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        ws="none",
        backlog=_BACKLOG,
        timeout_keep_alive=75,  # Longer than clients', so that they never reuse a closed socket.
        timeout_graceful_shutdown=_GRACE_SECONDS + 2,
    )
    server = _Server(settings)
    host, port = listener.getsockname()[:2]
    serving = asyncio.create_task(server.serve([listener]))
    try:
        while not (server.started or serving.done()):
            await asyncio.sleep(0.01)
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        print(f"Serving {service.engine.config.name} at http://{address}", flush=True)
        while service.engine.healthy and not serving.done():
            await asyncio.wait([serving], timeout=0.5)
        raise EngineError("the engine has stopped; the log above says why")
    finally:
        server.should_exit = True
        with suppress(asyncio.CancelledError):
            await asyncio.wait([serving], timeout=_GRACE_SECONDS)
        await service.engine.close()  # Ends the remaining streams with an error event.
        await serving
