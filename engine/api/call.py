"""One request to a model's route, as each part that handles it sees it."""

import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote

import msgspec

from engine.api.error_formats import error_format
from engine.api.errors import ApiError
from engine.api.tenants import Tenant
from engine.frontend.journal import Journal

_HEADER_CHARACTERS = 1500


class Tally(msgspec.Struct):
    """What is known of a call so far, for its headers, log line, metrics and trace."""

    unknown_fields: str = ""  # A header's value, as is the next.
    unenforced: str = ""
    sent_events: int = 0
    needed_key: bool = False  # The replica has keys of its own, which the gateway knows nothing of.
    prompt_tokens: int | None = None  # Once it is accepted.
    completion_tokens: int = 0
    outcome: str = "aborted"


@dataclass
class Call:
    url: str
    data: bytes
    id: str
    tenant: Tenant = field(default_factory=Tenant)
    is_line: bool = False  # Of a batch file.
    credentials: tuple[bytes, ...] | None = None  # From its headers, while no key has admitted it.
    has_store: bool = False  # Someone on its way keeps responses, and has looked its history up.
    label: str | None = None  # What its body calls it, in place of `id`.
    adapter: str | None = None  # If its body names one as its model.
    traceparent: str = ""  # W3C's header: the caller's span.
    write: Callable[[bytes], Awaitable[None]] | None = None  # Takes a stream's events.
    journal: Journal | None = None  # Kept where its stream may go on elsewhere.
    moves: int = 0  # From one replica to another.
    tally: Tally = field(default_factory=Tally)
    arrival: float = field(default_factory=time.monotonic)
    first_token_time: float | None = None

    @property
    def fingerprint(self) -> bytes:
        """The same for a call that is sent again."""
        return self.data


# Returns the body, or a stream's last events. Raises ApiError; cancelling aborts. A stream opens
# with an empty `write`, once nothing can be refused any more.
Run = Callable[[Call], Awaitable[bytes]]


def header_list(entries: Sequence[str], safe: str = "/") -> str:
    """Proxies refuse long headers, so the end of a long list is only counted."""
    shown: list[str] = []
    room = _HEADER_CHARACTERS
    for entry in entries:
        text = quote(entry[:200], safe).strip()
        room -= len(text) + len(", ")
        if room < 0:
            return ", ".join([*shown, f"and {len(entries) - len(shown)} more"])
        shown.append(text)
    return ", ".join(shown)


async def answer_line(run: Run, url: str, body: bytes, tenant: Tenant) -> tuple[int, bytes]:
    """One line of a batch, behind interactive requests: its status and its body."""
    try:
        return 200, await run(Call(url, body, uuid.uuid4().hex, tenant, is_line=True))
    except ApiError as error:
        return error.status, error_format(url).body(error)
