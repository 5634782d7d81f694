"""Messages over one connection, and the heartbeat that tells a vanished peer from a quiet one."""

import asyncio
import hmac
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from engine.errors import EngineError

BEAT_S = 1.0
MISSED_BEATS = 10
READ_BYTES = 2**20
HEADER = struct.Struct("<BQQ")  # The kind, the call's number and the size of the pickle after it.


class Kind(IntEnum):
    BEAT = 0
    ASK = 1
    CANCEL = 2
    PIECE = 3
    RESULT = 4
    ERROR = 5
    TAKEN = 6  # Sent before the call begins.


class LostError(EngineError):
    """The replica, its driver or the way to it failed while it had the call."""


class NotTakenError(LostError):
    """The replica had failed already, and never began the call."""


@dataclass(frozen=True)
class LinkEndpoint:
    """Messages are pickles, so each end proves itself before the other reads one."""

    host: str
    port: int
    callers_password: bytes
    replicas_password: bytes


class Wire:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._unsent: list[bytes] = []
        self._missed_beats = 0

    def give_password(self, password: bytes) -> None:
        self._writer.write(password)

    async def expect_password(self, password: bytes) -> None:
        async with asyncio.timeout(MISSED_BEATS * BEAT_S):
            given = await self._reader.readexactly(len(password))
        if not hmac.compare_digest(given, password):
            raise ConnectionRefusedError("the password is wrong")

    def send(self, kind: Kind, number: int = 0, value: Any = None) -> None:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unsent += HEADER.pack(kind, number, len(data)), data

    def flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self._writer.is_closing():
            self._writer.write(b"".join(unsent))

    async def listen(self, receive: Callable[[int, int, Any], None]) -> None:
        """Pass on each message, until the connection ends or the peer falls silent."""
        beating = asyncio.create_task(self._beat())
        buffer = bytearray()
        try:
            while data := await self._reader.read(READ_BYTES):
                self._missed_beats = 0
                buffer += data
                del buffer[: _deliver(buffer, receive)]
        finally:
            beating.cancel()

    def close(self) -> None:
        """What was sent before still leaves."""
        self.flush()
        self._writer.close()

    async def closed(self) -> None:
        await self._writer.wait_closed()

    def abort(self) -> None:
        self._writer.transport.abort()

    async def _beat(self) -> None:
        """Beats are counted, not timed, so that a pause of this process blames no peer."""
        while self._missed_beats < MISSED_BEATS:
            self.send(Kind.BEAT)
            await asyncio.sleep(BEAT_S)
            self._missed_beats += 1
        self.abort()


def _deliver(buffer: bytearray, receive: Callable[[int, int, Any], None]) -> int:
    """Returns the size of the whole messages at the buffer's start."""
    used = 0
    with memoryview(buffer) as view:
        while (start := used + HEADER.size) <= len(view):
            kind, number, size = HEADER.unpack_from(view, used)
            if start + size > len(view):
                break
            used = start + size
            if kind != Kind.BEAT:
                receive(kind, number, pickle.loads(view[start:used]))
    return used
