"""What the service needs from the writer of any protocol."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec

from engine.frontend.journal import Opening
from engine.protocol.messages import Delta, Request

Json = dict[str, Any]
encode = msgspec.json.Encoder().encode
ENTRY_BYTES = 64  # Of a reply, for each unit of `weight`.


def named_event(fields: Json) -> bytes:
    """A server-sent event that is named after its `type`."""
    return b"event: %b\ndata: %b\n\n" % (fields["type"].encode(), encode(fields))


class Reply(ABC):
    """The answer to one call: the requests to run, and how their deltas are written.

    What it writes may depend on its `opening` and on the deltas, but not on how those come in
    bunches, nor on chance or the clock: another replica must be able to write the same again.
    """

    def __init__(self, requests: Sequence[Request], footprint: int, *, stream: bool) -> None:
        self.requests = requests
        self.created = int(time.time())
        self.stream = stream
        self.footprint = footprint
        self.sequences = sum(request.params.n for request in requests)
        self.prompt_tokens = sum(len(request.prompt) for request in requests)
        self.completion_tokens = 0
        self.first_token_time = math.inf
        self.sent_events = 0  # Where the protocol numbers them.
        self.unenforced: Sequence[str] = ()  # What was asked for and accepted, and doesn't hold.

    @property
    def opening(self) -> Opening:
        return Opening(self.requests, self.created)

    def reopen(self, opening: Opening) -> None:
        """Before any delta: take over the requests and the time of another engine's reply."""
        self.requests = opening.requests
        self.created = opening.created
        self.prompt_tokens = sum(len(request.prompt) for request in self.requests)

    @abstractmethod
    def weight(self, deltas: Sequence[Delta]) -> int:
        """Roughly how many entries writing these deltas takes."""

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> bytes:
        """The unstreamed body, from the one delta of each choice."""

    @abstractmethod
    def events(self, deltas: Sequence[Delta]) -> bytes:
        """The next part of the stream."""

    @abstractmethod
    def last_events(self) -> bytes:
        """What tells the client that the stream has ended well."""
