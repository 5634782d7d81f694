"""How much work one engine takes: what its queue holds, and which heavy requests may start."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from engine.api.errors import ApiError
from engine.api.limits import (
    HEAVY_BYTES,
    MAX_HELD_BYTES,
    MAX_HELD_SEQUENCES,
    MAX_ROOM_SECONDS,
    ROOM_BYTES,
)


class Capacity:
    """Counts requests, and also their sizes: a queue of the largest would exhaust memory.

    A full queue still takes a tenant up to an even share, or another could lock it out.
    """

    def __init__(self, requests: int) -> None:
        self._most = {
            "requests": requests,
            "bytes": MAX_HELD_BYTES,
            "sequences": MAX_HELD_SEQUENCES,
        }
        self._held = {what: Counter[str]() for what in self._most}  # By tenant.

    @contextmanager
    def holding(self, tenant: str, **amounts: int) -> Iterator[None]:
        for what, amount in amounts.items():
            if not self._fits(tenant, what, amount):
                message = f"the queue is full, at {self._most[what]:,} {what}; try again shortly"
                raise ApiError(429, message, code="queue_full")
        for what, amount in amounts.items():
            self._held[what][tenant] += amount
        try:
            yield
        finally:
            for what, amount in amounts.items():
                self._held[what][tenant] -= amount

    def _fits(self, tenant: str, what: str, amount: int) -> bool:
        held, most = self._held[what], self._most[what]
        if held.total() + amount <= most:
            return True
        sharers = {tenant, *+held}
        return held[tenant] + amount <= most // len(sharers)


class Room:
    """The memory that heavy requests share. They wait for it in order, and light ones never do."""

    def __init__(self) -> None:
        self._free = ROOM_BYTES
        self._first_in_line = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def taking(self, footprint: int) -> AsyncIterator[None]:
        """One that needs more than all of it runs alone."""
        size = min(footprint, ROOM_BYTES) if footprint > HEAVY_BYTES else 0
        if size:
            await self._take(size)
        try:
            yield
        finally:
            self._free += size
            self._freed.set()

    async def _take(self, size: int) -> None:
        try:
            async with asyncio.timeout(MAX_ROOM_SECONDS), self._first_in_line:
                while self._free < size:
                    self._freed.clear()
                    await self._freed.wait()
                self._free -= size
        except TimeoutError:  # A stream whose reader has stalled keeps its room.
            message = "other large requests have the memory that this one needs; try again later"
            raise ApiError(429, message, code="queue_full") from None
