"""The driver's side of the sentries: it asks after every rank, and gives up on those that hang."""

import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from cluster.logs import logger
from cluster.ranks.channel import LinkBroken
from cluster.ranks.sentry import QUESTION
from engine.driver.watchdog import Sign, Watchdog
from engine.protocol.pulse import Pulse
from engine.protocol.steps import WorkersLost

ROUND_S = 0.25


class RollCall:
    """It runs in the driver's own thread, whenever that waits, and never blocks."""

    def __init__(
        self, links: Sequence[socket.socket], timeout_s: float, pulse: Pulse | None = None
    ) -> None:
        """`pulse` is the driver's, if a front end watches it."""
        self._links = links
        self._names = [f"rank {rank}" for rank in range(len(links))]
        self._watchdog = Watchdog(timeout_s, len(links))
        self._pulse = pulse
        self._next_round = 0.0
        self.is_late = False
        for link in links:
            link.setblocking(False)
            with suppress(OSError):  # The first round finds it broken.
                link.send(QUESTION)

    def take(self, *, step_is_due: bool) -> None:
        """Raises `WorkersLost` or `LinkBroken`. Between rounds it only reads the clock."""
        if (now := time.monotonic()) < self._next_round:
            return
        self._next_round = now + ROUND_S
        watchdog = self._watchdog
        watchdog.note([_hear(link) for link in self._links], work_is_due=step_is_due)
        if watchdog.is_hung:
            raise WorkersLost(watchdog.describe(self._names))
        if watchdog.is_late and not self.is_late:
            logger.warning("The workers are late: %s", watchdog.describe(self._names))
        if self.is_late and not watchdog.is_late:
            logger.info("The workers are back")
        self.is_late = watchdog.is_late
        if self._pulse is not None:
            self._pulse.ranks_are_late = self.is_late
            self._pulse.beat()


def _hear(link: socket.socket) -> Sign:
    """Read the answer to the last question, and ask the next."""
    try:
        if not (answer := link.recv(1)):
            raise LinkBroken
        link.send(QUESTION)
    except BlockingIOError:
        return Sign.SILENT
    except OSError:
        raise LinkBroken from None
    return Sign(answer[0])
