"""Bunches the pieces of flowing streams, so that writing them takes a third of the loop's time.

A loop that does nothing but write accepts one connection for each round of all streams.
"""

import asyncio
import time

UNPACED_SECONDS = 0.0005
LONGEST_PAUSE_SECONDS = 0.025
PAUSE_RATIO = 2  # To the time spent writing, which is then a third of the whole.


class Pacer:
    def __init__(self) -> None:
        self._due: set[asyncio.Event] = set()
        self._has_due = asyncio.Event()

    def wake_soon(self, reader: asyncio.Event) -> None:
        self._due.add(reader)
        self._has_due.set()

    async def run(self) -> None:
        while await self._has_due.wait():
            self._has_due.clear()
            start = time.monotonic()
            readers, self._due = self._due, set()
            for reader in readers:
                reader.set()
            await asyncio.sleep(0)  # They run,
            await asyncio.sleep(0)  # and what they wrote is sent.
            if (spent := time.monotonic() - start) > UNPACED_SECONDS:
                await asyncio.sleep(min(PAUSE_RATIO * spent, LONGEST_PAUSE_SECONDS))
