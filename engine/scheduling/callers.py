"""Who sequences belong to. Within a priority there are tenants, and within a tenant, calls."""

from dataclasses import dataclass, field
from itertools import count

from engine.protocol.messages import Request
from engine.scheduling.queue import Queue
from engine.scheduling.sequence import Sequence


@dataclass(eq=False, slots=True)
class Usage:
    """What a caller's running sequences hold. The choices of a request hold its prompt once."""

    sequences: dict[Sequence, None] = field(default_factory=dict)  # In the order of admission.
    choices: dict[str, int] = field(default_factory=dict)  # How many of them, by request.
    tokens: int = 0

    def tokens_with(self, sequence: Sequence) -> int:
        """Its tokens if a waiting sequence joined it."""
        shared = sequence.prompt_length if sequence.request.id in self.choices else 0
        return self.tokens + len(sequence.tokens) - shared

    def add(self, sequence: Sequence) -> None:
        self.tokens = self.tokens_with(sequence)
        self.sequences[sequence] = None
        self.choices[sequence.request.id] = self.choices.get(sequence.request.id, 0) + 1

    def remove(self, sequence: Sequence) -> None:
        del self.sequences[sequence]
        self.tokens -= sequence.charged
        if others := self.choices.pop(sequence.request.id) - 1:
            self.choices[sequence.request.id] = others
            self.tokens += sequence.prompt_length

    def copy(self) -> "Usage":
        return Usage(self.sequences.copy(), self.choices.copy(), self.tokens)


@dataclass(eq=False, slots=True, kw_only=True)
class Caller:
    usage: Usage = field(default_factory=Usage)
    place: int = 0  # In its line: the lowest has the next turn.
    spent: int = 0  # Prompt tokens of its present turn.


@dataclass(eq=False, slots=True, kw_only=True)
class TenantCaller(Caller):
    """A tenant's sequences of one priority."""

    priority: int
    calls: dict[str, "CallCaller"] = field(default_factory=dict)
    line: list["CallCaller"] = field(default_factory=list)  # Those that wait, by place.
    crowds: dict["CallCaller", None] = field(default_factory=dict)  # Those that run several.
    prefills: list[Sequence] = field(default_factory=list)  # Running, with tokens to catch up on.
    credit: int = 0  # Tokens of short prompts that may pass a long one.


@dataclass(eq=False, slots=True, kw_only=True)
class CallCaller(Caller):
    """The sequences of requests that were sent together, or of one that stands alone."""

    tenant: TenantCaller
    waiting: Queue = field(default_factory=Queue)
    unfinished: int = 0


class Callers:
    """Knows a caller for as long as it has an unfinished sequence."""

    def __init__(self) -> None:
        self.tenants: dict[int, dict[str, TenantCaller]] = {}  # By priority and name.
        self.call_of: dict[Sequence, CallCaller] = {}
        self.places = count()

    def join(self, request: Request, sequences: list[Sequence]) -> None:
        tenants = self.tenants.setdefault(request.priority, {})
        if (tenant := tenants.get(request.tenant)) is None:
            tenant = tenants[request.tenant] = TenantCaller(priority=request.priority)
        if (call := tenant.calls.get(request.call_name)) is None:
            call = tenant.calls[request.call_name] = CallCaller(tenant=tenant)
        if not (tenant.line or tenant.prefills):
            tenant.place = next(self.places)
        if not call.waiting:
            call.place = next(self.places)
        call.unfinished += len(sequences)
        for sequence in sequences:
            self.call_of[sequence] = call

    def leave(self, sequence: Sequence) -> None:
        request = sequence.request
        call = self.call_of.pop(sequence)
        call.unfinished -= 1
        if not call.unfinished:
            del call.tenant.calls[request.call_name]
        if not call.tenant.calls:
            del self.tenants[request.priority][request.tenant]
        if not self.tenants[request.priority]:
            del self.tenants[request.priority]

    def hold(self, sequence: Sequence) -> None:
        """It has taken a slot."""
        call = self.call_of[sequence]
        sequence.charged = len(sequence.tokens)
        call.usage.add(sequence)
        call.tenant.usage.add(sequence)
        if len(call.usage.sequences) > 1:
            call.tenant.crowds[call] = None

    def grow(self, sequence: Sequence, length: int) -> None:
        if (more := length - sequence.charged) > 0:
            call = self.call_of[sequence]
            sequence.charged = length
            call.usage.tokens += more
            call.tenant.usage.tokens += more

    def release(self, sequence: Sequence) -> None:
        call = self.call_of[sequence]
        call.usage.remove(sequence)
        call.tenant.usage.remove(sequence)
        if len(call.usage.sequences) == 1:
            del call.tenant.crowds[call]
