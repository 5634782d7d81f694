"""The requests that have lately crashed workers. Sent again, each would crash another replica's."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager

from engine.api.errors import CRASHED_WORKERS, ApiError
from engine.errors import CrashError

BAN_S = 600
MOST_BANS = 1024


class Bans:
    def __init__(self) -> None:
        self._until: dict[bytes, float] = {}  # By digest.

    @contextmanager
    def guarding(self, fingerprint: bytes) -> Iterator[None]:
        if self._until and self._until.get(_digest(fingerprint), 0) > time.monotonic():
            raise CrashError(f"this request crashed the workers in the last {BAN_S // 60} minutes")
        try:
            yield
        except (ApiError, CrashError) as error:
            if isinstance(error, CrashError) or error.code == CRASHED_WORKERS:
                self._ban(fingerprint)
            raise

    def _ban(self, fingerprint: bytes) -> None:
        now = time.monotonic()
        live = [(digest, end) for digest, end in self._until.items() if end > now]
        self._until = dict(live[-MOST_BANS:]) | {_digest(fingerprint): now + BAN_S}


def _digest(fingerprint: bytes) -> bytes:
    return hashlib.blake2b(fingerprint).digest()
