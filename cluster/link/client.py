"""The caller's end: it keeps a connection to one replica, and runs calls over it."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from cluster.link.wire import (
    BEAT_S,
    MISSED_BEATS,
    READ_BYTES,
    Kind,
    LinkEndpoint,
    LostError,
    NotTakenError,
    Wire,
)
from engine.errors import EngineError
from engine.frontend.pacing import Pacer

RECONNECT_S = 0.25
UNPACED_PIECES = 2  # A stream's opening and its first token.

Take = Callable[[list[Any]], Awaitable[None]]  # Gets all pieces that are waiting.


@dataclass(eq=False)
class _CallInbox:
    pieces: list[Any] = field(default_factory=list)
    is_taken: bool = False
    received: int = 0
    ending: tuple[int, Any] | None = None
    filled: asyncio.Event = field(default_factory=asyncio.Event)


class Link:
    def __init__(
        self, locate: Callable[[], Awaitable[LinkEndpoint]], pacer: Pacer, on_up: Callable[[], None]
    ) -> None:
        self._locate = locate
        self._pacer = pacer
        self._on_up = on_up
        self._wire: Wire | None = None
        self._inboxes: dict[int, _CallInbox] = {}
        self._numbers = itertools.count()
        self._is_retired = False
        self._task = asyncio.create_task(self._keep_connected())

    @property
    def is_up(self) -> bool:
        return self._wire is not None

    def retire(self) -> None:
        """Close once the running calls have ended."""
        self._is_retired = True
        if not self._inboxes:
            self._task.cancel()

    async def call(self, job: Any, take: Take) -> Any:
        """Returns the result. Every piece that arrived before a failure is taken first."""
        if (wire := self._wire) is None:
            raise NotTakenError("the replica is out of reach")
        number = next(self._numbers)
        wire.send(Kind.ASK, number, job)
        inbox = self._inboxes[number] = _CallInbox()
        try:
            while inbox.pieces or inbox.ending is None:
                if not inbox.pieces:
                    inbox.filled.clear()
                    await inbox.filled.wait()
                pieces, inbox.pieces = inbox.pieces, []
                if pieces:
                    await take(pieces)
        finally:
            del self._inboxes[number]
            if inbox.ending is None:
                wire.send(Kind.CANCEL, number)
            if self._is_retired:
                self.retire()
        kind, value = inbox.ending
        if kind == Kind.ERROR:
            raise value
        return value

    async def _keep_connected(self) -> None:
        endpoint = None
        while not self._is_retired:
            with suppress(OSError, EOFError, EngineError):
                endpoint = endpoint or await self._locate()
                await self._use(endpoint)
            await asyncio.sleep(RECONNECT_S)

    async def _use(self, endpoint: LinkEndpoint) -> None:
        async with asyncio.timeout(MISSED_BEATS * BEAT_S):
            ends = await asyncio.open_connection(endpoint.host, endpoint.port, limit=READ_BYTES)
        wire = Wire(*ends)
        try:
            wire.give_password(endpoint.callers_password)
            await wire.expect_password(endpoint.replicas_password)
            self._wire = wire
            self._on_up()
            await wire.listen(self._receive)
        finally:
            self._wire = None
            wire.abort()
            for number, inbox in self._inboxes.items():
                if inbox.ending is None:
                    kind = LostError if inbox.is_taken else NotTakenError
                    self._receive(Kind.ERROR, number, kind("the replica was lost"))

    def _receive(self, kind: int, number: int, value: Any) -> None:
        if (inbox := self._inboxes.get(number)) is None:
            return
        if kind == Kind.TAKEN:
            inbox.is_taken = True
            return
        if kind != Kind.PIECE:
            inbox.ending = kind, value
            return inbox.filled.set()
        inbox.pieces.append(value)
        inbox.received += 1
        if inbox.received > UNPACED_PIECES:
            self._pacer.wake_soon(inbox.filled)
        else:
            inbox.filled.set()
