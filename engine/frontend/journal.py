"""What a stream has delivered, in a form from which another engine can go on.

The engine that serves a stream writes an entry with each piece of it. Whoever passes the pieces on
keeps the entries without reading them, and hands them to the next engine if this one is lost.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from engine.protocol.messages import Delta, Request


class Opening(NamedTuple):
    """What another engine would settle differently: the requests' seeds and ids, and the time."""

    requests: Sequence[Request]
    created: int = 0


class _Entry(msgspec.Struct, array_like=True):
    opening: bytes  # Pickled, in the first entry alone.
    deltas: list[Delta]


class Journal:
    def __init__(self, entries: Iterable[bytes] = ()) -> None:
        """`entries` are those of the engines that had the stream before."""
        past = [msgspec.msgpack.decode(entry, type=_Entry) for entry in entries]
        self.delivered = [delta for entry in past for delta in entry.deltas]
        self._opening: Opening | None = pickle.loads(past[0].opening) if past else None
        self._unsent_opening = b""
        self._unsent: list[Delta] = []

    def open(self, fresh: Opening) -> Opening:
        """The opening that holds: the stream's first."""
        if self._opening is None:
            self._opening = fresh
            self._unsent_opening = pickle.dumps(fresh, pickle.HIGHEST_PROTOCOL)
        return self._opening

    def remaining(self) -> list[Request]:
        """What is left to generate."""
        assert self._opening is not None
        if not self.delivered:
            return list(self._opening.requests)
        deltas = defaultdict(list)
        for delta in self.delivered:
            deltas[delta.request_id].append(delta)
        rests = (request.after(deltas[request.id]) for request in self._opening.requests)
        return [rest for rest in rests if rest is not None]

    def record(self, deltas: Iterable[Delta]) -> None:
        """Call it before the piece that holds these is sent."""
        self._unsent += deltas

    def take_entry(self) -> bytes:
        """What must travel with the next piece. Until there are deltas, that is nothing."""
        if not self._unsent:
            return b""
        entry = msgspec.msgpack.encode(_Entry(self._unsent_opening, self._unsent))
        self._unsent_opening = b""
        self._unsent = []
        return entry
