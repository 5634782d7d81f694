"""The replica's end: it runs each call that arrives, and sends back its pieces and its result."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from cluster.link.wire import READ_BYTES, Kind, LinkEndpoint, Wire
from cluster.logs import logger
from engine.api.errors import ApiError
from engine.errors import EngineError, RequestError

GOODBYE_S = 5

Emit = Callable[[Any], None]  # Sends a piece.
Answer = Callable[[Any, Emit], Awaitable[Any]]


class LinkServer:
    endpoint: LinkEndpoint

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._wires: set[Wire] = set()

    async def start(self, host: str) -> None:
        self._server = await asyncio.start_server(self._serve, host, 0, limit=READ_BYTES)
        port = self._server.sockets[0].getsockname()[1]
        self.endpoint = LinkEndpoint(host, port, secrets.token_bytes(), secrets.token_bytes())

    def hang_up(self) -> None:
        """The callers find their running calls lost, and can't connect again."""
        self._server.close()
        self.give_up_calls()

    def give_up_calls(self) -> None:
        for wire in self._wires:
            wire.close()

    async def close(self) -> None:
        self.hang_up()
        closing = asyncio.gather(*(wire.closed() for wire in self._wires), return_exceptions=True)
        with suppress(TimeoutError):
            await asyncio.wait_for(closing, GOODBYE_S)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A caller that goes away leaves no call running."""
        wire = Wire(reader, writer)
        calls: dict[int, asyncio.Task[None]] = {}

        def receive(kind: int, number: int, job: Any) -> None:
            if kind == Kind.ASK:
                wire.send(Kind.TAKEN, number)
                calls[number] = asyncio.create_task(self._run(wire, number, job))
                calls[number].add_done_callback(lambda _: calls.pop(number))
            elif number in calls:
                calls[number].cancel()

        try:
            with suppress(OSError, EOFError):
                await wire.expect_password(self.endpoint.callers_password)
                wire.give_password(self.endpoint.replicas_password)
                self._wires.add(wire)
                await wire.listen(receive)
        finally:
            self._wires.discard(wire)
            wire.abort()
            for call in calls.values():
                call.cancel()

    async def _run(self, wire: Wire, number: int, job: Any) -> None:
        try:
            result = await self._answer(job, partial(wire.send, Kind.PIECE, number))
            wire.send(Kind.RESULT, number, result)
        except (ApiError, EngineError, RequestError) as error:
            wire.send(Kind.ERROR, number, error)
        except Exception as error:
            logger.exception("A request failed")
            wire.send(Kind.ERROR, number, EngineError(f"the replica failed: {error!r}"))
