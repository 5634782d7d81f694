"""The requests that have lately crashed workers. Sent again, each would crash another replica's."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager

from engine.api.errors import CRASHED_WORKERS, ApiError
from engine.errors import CrashError, EngineError

BAN_S = 600
MOST_BANS = 1024

Until = dict[bytes, float]  # By digest, oldest first.


class GivenUpError(EngineError):
    """Replica after replica was lost while it ran the request, or one of its neighbours."""


class Bans:
    def __init__(self) -> None:
        self._banned: Until = {}
        self._given_up: Until = {}  # Once may be a neighbour's doing, so the second time bans.

    @contextmanager
    def guarding(self, fingerprint: bytes) -> Iterator[None]:
        if _holds(self._banned, fingerprint):
            raise CrashError(f"this request crashed the workers in the last {BAN_S // 60} minutes")
        try:
            yield
        except GivenUpError:
            is_second = _holds(self._given_up, fingerprint)
            _add(self._banned if is_second else self._given_up, fingerprint)
            raise
        except (ApiError, CrashError) as error:
            if isinstance(error, CrashError) or error.code == CRASHED_WORKERS:
                _add(self._banned, fingerprint)
            raise


def _holds(until: Until, fingerprint: bytes) -> bool:
    return bool(until) and until.get(_digest(fingerprint), 0) > time.monotonic()


def _add(until: Until, fingerprint: bytes) -> None:
    digest = _digest(fingerprint)
    until.pop(digest, None)
    until[digest] = time.monotonic() + BAN_S
    if len(until) > MOST_BANS:
        del until[next(iter(until))]


def _digest(fingerprint: bytes) -> bytes:
    return hashlib.blake2b(fingerprint).digest()
