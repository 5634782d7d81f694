"""Serves one engine with uvicorn, without Ray."""

import asyncio
import gc
import logging
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import uvicorn
import uvloop

from engine.api.app import build_app
from engine.api.drain import DRAINING, Drain, stop_signals
from engine.api.responses.store import Retention
from engine.api.service import Service
from engine.api.tenants import NO_KEYS, Keys
from engine.config import EngineConfig
from engine.errors import EngineError, StartupError
from engine.frontend.async_engine import AsyncEngine

_LAST_WRITES_SECONDS = 2
_BACKLOG = 4096

log = logging.getLogger("quire")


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
    keys: Keys = NO_KEYS,
    allowed_origins: Sequence[str] = (),
    ssl_certfile: str | None = None,
    ssl_keyfile: str | None = None,
    traces_endpoint: str | None = None,
    drain_timeout_s: float = 1800,
    max_queued_requests: int = 4096,
    batch_dir: Path | None = None,
    retention: Retention = Retention(),
) -> None:
    """Drains and returns after a signal to stop, and at once after a second.

    Raises StartupError, or EngineError if the engine dies.
    """

    async def main(listener: socket.socket) -> None:
        task = asyncio.current_task()
        assert task
        for number in stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        engine = await AsyncEngine.start(config)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(engine.close)
            service = Service(
                engine, max_queued_requests=max_queued_requests, traces_endpoint=traces_endpoint
            )
            stack.push_async_callback(service.close)
            drain = Drain()
            app = build_app(
                service,
                keys=keys,
                batch_dir=batch_dir,
                drain=drain,
                allowed_origins=allowed_origins,
                retention=retention,
            )
            server = _Server(app, ssl_certfile, ssl_keyfile)
            gc.freeze()  # A full collection would walk all of transformers while streams wait.
            sys.setswitchinterval(0.001)  # How long a busy thread can keep the loop waiting.
            async with server.running(listener, engine) as (url, serving):
                print(f"Serving {config.name} at {url}", flush=True)
                with suppress(asyncio.CancelledError):
                    while engine.healthy and not serving.done():
                        await asyncio.wait([serving], timeout=0.5)
                    raise EngineError("the engine has stopped; the log above says why")
                task.uncancel()
                log.info(DRAINING)
                with suppress(TimeoutError):
                    await asyncio.wait_for(drain.finish(), drain_timeout_s)

    with (
        bind(host, port) as listener,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
        suppress(asyncio.CancelledError),
    ):
        runner.run(main(listener))


class _Server(uvicorn.Server):
    def __init__(self, app: Any, ssl_certfile: str | None, ssl_keyfile: str | None) -> None:
        settings = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            ws="none",
            backlog=_BACKLOG,
            timeout_keep_alive=75,  # Longer than clients', so that they never reuse a closed one.
            timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
            ssl_certfile=ssl_certfile,
            ssl_keyfile=ssl_keyfile,
        )
        super().__init__(settings)

    def capture_signals(self) -> Any:
        return nullcontext()  # uvicorn would raise the signal again before the engine is closed.

    @asynccontextmanager
    async def running(
        self, listener: socket.socket, engine: AsyncEngine
    ) -> AsyncIterator[tuple[str, asyncio.Task[None]]]:
        """Gives its URL and its task."""
        host, port = listener.getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        serving = asyncio.create_task(self.serve([listener]))
        try:
            while not (self.started or serving.done()):
                await asyncio.sleep(0.01)
            yield f"{'https' if self.config.is_ssl else 'http'}://{address}", serving
        finally:
            self.should_exit = True
            await engine.close()  # Ends the remaining streams with an error event.
            await serving
