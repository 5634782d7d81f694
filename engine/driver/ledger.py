"""Which version the weights are, and whether they are all of it.

There is no room for a second copy, so buckets are written in place. An update that is abandoned
therefore leaves weights of no version. They are *owed*: nothing runs until an update has them all.
"""

import logging
import time
from collections.abc import Collection, Iterable

from engine.errors import IncompleteWeightsError, RequestError

log = logging.getLogger("quire")


class Ledger:
    def __init__(self, timeout_s: float) -> None:
        self.version = 0
        self.label: str | None = None  # The trainer's own name for the version.
        self.is_open = False
        self.owed: set[str] = set()
        self.unkept: set[str] = set()  # Those whose values only the ranks have.
        self._written: set[str] = set()  # By the open update.
        self._timeout_s = timeout_s
        self._deadline = 0.0
        self._mishap: str | None = None  # What ended the last update, if no commit did.

    @property
    def fault(self) -> IncompleteWeightsError | None:
        """Why no request can run."""
        if not self.owed or self.is_open:
            return None
        return IncompleteWeightsError(
            f"the weights are incomplete ({self._mishap}); {self._advice}"
        )

    def begin(self) -> None:
        self.abandon("another began")
        self.is_open = True
        self.note([])

    def check_open(self) -> None:
        if not self.is_open:
            why = f" ({self._mishap})" if self._mishap else ""
            raise RequestError(f"no update is open{why}; call start_weight_update")

    def note(self, written: Iterable[str]) -> None:
        self._written.update(written)
        self._deadline = time.monotonic() + self._timeout_s

    def commit(self, version: int | None, label: str | None, *, is_kept: bool) -> None:
        self.check_open()
        if lacking := self.owed - self._written:
            self.abandon(f"it lacked {min(lacking)}")
            raise RequestError(f"this update lacks {min(lacking)}; {self._advice}", "weights")
        if is_kept:
            self.unkept -= self._written
        else:
            self.unkept |= self._written
        self.version = self.version + 1 if version is None else version
        self.label = label
        self.owed.clear()
        self._close(mishap=None)

    def abandon(self, reason: str) -> None:
        if self.is_open:
            log.warning("An update was abandoned after %d weights: %s", len(self._written), reason)
            self.owed |= self._written
            self._close(f"an update was abandoned: {reason}")

    def expire(self) -> None:
        if self.is_open and time.monotonic() > self._deadline:
            self.abandon(f"its trainer was silent for {self._timeout_s:g} s")

    def miss(self, names: Collection[str]) -> None:
        """Other replicas have newer values of these, and nobody has kept them."""
        if names:
            self.abandon("other replicas have committed another")
            self.unkept.update(names)
            self.owed.update(names)
            self._mishap = "this replica missed an update"

    def drop(self, names: Collection[str]) -> None:
        if names:
            self.owed.update(names)
            self._mishap = "sleep dropped them, and reload_weights was not called"

    def reload(self, reason: str) -> None:
        """The ranks load all that is kept, which also undoes what no update has committed."""
        self.owed = set(self.unkept)
        self._close(reason)

    @property
    def _advice(self) -> str:
        return (
            f"send a whole checkpoint, or one update with all {len(self.owed)} weights that are "
            f"in doubt, such as {min(self.owed)}"
        )

    def _close(self, mishap: str | None) -> None:
        self.is_open = False
        self._written = set()
        self._mishap = mishap
