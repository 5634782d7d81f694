"""Which replica should answer: the one that holds the prompt's prefix, unless it is overloaded."""

import re
import time
from codecs import BOM_UTF8
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from engine.api.anthropic.schemas import BILLING_MARK
from engine.api.unreadable import cause_of, not_json
from engine.config import FULL_BATCH
from engine.errors import RequestError

BLOCK_BYTES = 128
MAX_BLOCKS = 2**18
POPULAR_BRANCHES = 4  # A prefix that goes on in so many ways is worth holding everywhere.
REPORT_LAG_S = 1.0
LEAST_SLACK = 4  # Requests that a replica may have beyond the idlest, for the sake of its cache.
_BILLING = re.compile(BILLING_MARK.encode() + rb'[^"\\]*')


@dataclass(frozen=True)
class Report:
    """What a replica says of itself, several times a second."""

    ready: bool = False
    requests: int = 0
    slots: int = 1
    room: int = 0  # Further requests that it would accept.
    load: float = 0.0
    running: int = 0
    waiting: int = 0
    kv_use: float = 0.0
    weights_version: int = 0
    max_model_len: int | None = None
    lineage: str = ""  # Replicas of one lineage and version have the same weights and tokens.
    weights_owed: int = 0  # As in `Stats`.
    adapter_changes: int = 0  # The loads and unloads that it has followed.

    @property
    def weights(self) -> tuple[int, bool, int]:
        """The greater, the better."""
        return self.weights_version, not self.weights_owed, self.adapter_changes


@dataclass(eq=False)
class Candidate:
    id: str
    report: Report = Report()
    sent: deque[float] = field(default_factory=deque)  # When, for those the report may lack.
    last_new_prefix: float = 0.0

    @property
    def unreported(self) -> int:
        while self.sent and self.sent[0] < time.monotonic() - REPORT_LAG_S:
            self.sent.popleft()
        return len(self.sent)

    @property
    def requests(self) -> int:
        return self.report.requests + self.unreported


class Glance(msgspec.Struct):
    """The parts of a request's body that routing needs, left unparsed."""

    model: str | None = None
    cache_salt: msgspec.Raw = msgspec.Raw()
    previous_response_id: str | None = None
    tools: msgspec.Raw = msgspec.Raw()
    system: msgspec.Raw = msgspec.Raw()
    instructions: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()
    query: msgspec.Raw = msgspec.Raw()

    @classmethod
    def at(cls, body: bytes) -> "Glance":
        """A body that can't be read has no model and no text."""
        try:
            return cls.read(body)
        except RequestError:
            return cls()

    @classmethod
    def read(cls, body: bytes) -> "Glance":
        body = body.removeprefix(BOM_UTF8)
        try:
            return msgspec.json.decode(body, type=cls)
        except msgspec.ValidationError as error:
            raise RequestError(
                f"the body must be a JSON object of the right types: {error}"
            ) from None
        except RecursionError:
            raise RequestError("the body's JSON is nested too deeply") from None
        except ValueError as error:
            raise not_json(cause_of(error, body)) from None

    @property
    def text(self) -> bytes:
        system = _BILLING.sub(b"", bytes(self.system), count=1)
        parts: Any = [self.cache_salt, self.tools, system, self.instructions]
        return b"".join([*parts, self.input, self.messages, self.prompt, self.query])


C = TypeVar("C", bound=Candidate)


@dataclass(slots=True)
class _Block:
    replica: str  # The id of the one that got it last.
    branches: int = 0  # The prompts that went on from it in a new way.


class PrefixPicker:
    """Remembers where prompts went, as chains of hashed blocks of their text."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, _Block] = OrderedDict()

    def pick(self, candidates: Sequence[C], text: bytes) -> C:
        choice = min(candidates, key=lambda c: (c.requests, c.last_new_prefix))
        if len(candidates) > 1:
            chain = list(_chain(text))
            holder = self._holder(chain)
            preferred = next((c for c in candidates if c.id == holder), None)
            if preferred and not _overloaded(preferred, choice):
                choice = preferred
            else:
                choice.last_new_prefix = time.monotonic()
            self._remember(chain, choice.id)
        choice.sent.append(time.monotonic())
        return choice

    def _holder(self, chain: list[int]) -> str | None:
        """Who last got the longest known prefix, unless that is, say, a common system prompt."""
        for key in reversed(chain):
            if block := self._blocks.get(key):
                if key != chain[-1]:
                    block.branches += 1
                return block.replica if block.branches < POPULAR_BRANCHES else None
        return None

    def _remember(self, chain: list[int], replica: str) -> None:
        for key in chain:
            self._blocks.setdefault(key, _Block(replica)).replica = replica
            self._blocks.move_to_end(key)
        while len(self._blocks) > MAX_BLOCKS:
            self._blocks.popitem(last=False)


def _overloaded(replica: Candidate, idlest: Candidate) -> bool:
    batch = min(replica.report.slots, FULL_BATCH)
    slack = max(LEAST_SLACK, batch // 8, idlest.requests // 4)
    return replica.requests > idlest.requests + slack


def _chain(text: bytes) -> Iterator[int]:
    """Blocks grow with their offset, so that a megabyte takes only about 150."""
    key = start = 0
    while (end := start + max(BLOCK_BYTES, start // 16)) <= len(text):
        key = hash((key, text[start:end]))
        start = end
        yield key
