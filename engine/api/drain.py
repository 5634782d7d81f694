"""Draining: a server that is about to stop refuses new work and finishes what it has."""

import asyncio
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from engine.api.errors import ApiError

DRAINING = "Draining: finishing the running requests. A second signal stops at once"


def stop_signals() -> list[signal.Signals]:
    ignores_hangup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # As `nohup` leaves it.
    return [signal.SIGINT, signal.SIGTERM, *([] if ignores_hangup else [signal.SIGHUP])]


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down; try again", code="shutting_down")


class Drain:
    def __init__(self) -> None:
        self.has_begun = False
        self._running = 0
        self._idle = asyncio.Event()
        self._idle.set()

    async def finish(self) -> None:
        """Begin, and wait until the running work has ended."""
        self.has_begun = True
        await self.idle()

    async def idle(self) -> None:
        await self._idle.wait()

    @contextmanager
    def admitting(self) -> Iterator[None]:
        """Around one piece of work, which is refused once the drain has begun."""
        if self.has_begun:
            raise shutting_down()
        with self.awaiting():
            yield

    @contextmanager
    def awaiting(self) -> Iterator[None]:
        """Around work that is part of a request which another process has admitted."""
        self._running += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()
