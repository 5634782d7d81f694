"""The sequences that have a prompt to compute, in their callers' lines (deficit round robin).

Tenants of one priority take turns of one step's budget each. So do the calls of a tenant, but a
prompt is finished before the next begins, and if it has only a few choices they follow it at once.
"""

from bisect import bisect_left, insort
from collections.abc import Container, Iterator
from operator import attrgetter

from engine.scheduling.callers import CallCaller, Callers, TenantCaller
from engine.scheduling.sequence import Sequence
from engine.scheduling.shares import Shares

PLACE = attrgetter("place")


class Line:
    """Its length, tokens and items are those of the sequences without a slot."""

    def __init__(self, callers: Callers, shares: Shares, turn_tokens: int) -> None:
        self.tokens = 0
        self.turn_tokens = turn_tokens
        self.prefills: dict[Sequence, TenantCaller] = {}  # They have a slot, and need more steps.
        self.is_short_of_room = False  # The last step ran out of slots or pages, not of budget.
        self.allowed: set[Sequence] | None = None  # If set, all others wait without a turn.
        self._callers = callers
        self._shares = shares
        self._members: dict[Sequence, bool] = {}  # Whether each is in line, or set aside.
        self._tenants: dict[int, dict[TenantCaller, None]] = {}  # Those that wait, by priority.
        self._priorities: list[int] = []  # Its keys, in order.

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._members)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._members

    @property
    def tenants(self) -> list[TenantCaller]:
        """Those that wait at the most urgent priority."""
        return list(self._tenants[self._priorities[0]]) if self._priorities else []

    def is_most_urgent(self, tenant: TenantCaller) -> bool:
        """Whether a tenant that waits is one of `tenants`."""
        return tenant.priority == self._priorities[0]

    def first_of(self, tenant: TenantCaller, but: Container[CallCaller] = ()) -> Sequence | None:
        """The next of the first call in line. If room is short, of the first that holds least."""
        first = None
        lowest = 0
        for call in tenant.line:
            if call in but:
                continue
            sequence = call.waiting.first
            level = self._shares.level_with(call, sequence) if self.is_short_of_room else 0
            if level == 0:
                return sequence
            if first is None or level < lowest:
                first, lowest = sequence, level
        return first

    def add(self, sequence: Sequence) -> None:
        is_in_line = self.allowed is None or sequence in self.allowed
        self._members[sequence] = is_in_line
        self.tokens += len(sequence.tokens)
        if is_in_line:
            call = self._callers.call_of[sequence]
            if not call.waiting:
                self._line_up(call)
            call.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.tokens -= len(sequence.tokens)
        if self._members.pop(sequence):
            call = self._callers.call_of[sequence]
            call.waiting.remove(sequence)
            if not call.waiting:
                self._step_out(call)

    def set_aside(self, sequence: Sequence) -> None:
        """It still waits, but without a turn."""
        self.remove(sequence)
        self._members[sequence] = False
        self.tokens += len(sequence.tokens)

    def bring_back(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)

    def confine(self, allowed: set[Sequence] | None) -> None:
        before, self.allowed = self.allowed, allowed
        changed = self._members if before is None or allowed is None else before ^ allowed
        for sequence in [each for each in changed if each in self._members]:
            self.bring_back(sequence)

    def charge(self, sequence: Sequence, tokens: int, *, is_done: bool) -> None:
        """A running sequence has had its turn at a step's budget."""
        call = self._callers.call_of[sequence]
        tenant = call.tenant
        is_long = not is_done or sequence in self.prefills
        credit = tenant.credit + (tokens if is_long else -tokens)
        tenant.credit = min(max(credit, 0), self.turn_tokens)
        if is_done:
            self.end_prefill(sequence)
        elif sequence not in self.prefills:
            self.prefills[sequence] = tenant
            tenant.prefills.append(sequence)

        tenant.spent += tokens
        if tenant.spent >= self.turn_tokens:
            tenant.spent -= self.turn_tokens
            tenant.place = next(self._callers.places)
        call.spent += tokens
        if is_done and call.spent >= self.turn_tokens and self._may_end_turn(call, sequence):
            call.spent %= self.turn_tokens
            self._step_out(call)
            call.place = next(self._callers.places)
            self._line_up(call)

    def end_prefill(self, sequence: Sequence) -> None:
        if tenant := self.prefills.pop(sequence, None):
            tenant.prefills.remove(sequence)

    def _may_end_turn(self, call: CallCaller, served: Sequence) -> bool:
        if not call.waiting:
            return False
        following = call.waiting.first
        is_new_prompt = following.request is not served.request
        return is_new_prompt or self._shares.level_with(call, following) > 0

    def _line_up(self, call: CallCaller) -> None:
        tenant = call.tenant
        insort(tenant.line, call, key=PLACE)
        if tenant.priority not in self._tenants:
            self._tenants[tenant.priority] = {}
            insort(self._priorities, tenant.priority)
        self._tenants[tenant.priority][tenant] = None

    def _step_out(self, call: CallCaller) -> None:
        tenant = call.tenant
        del tenant.line[bisect_left(tenant.line, call.place, key=PLACE)]
        if not tenant.line:
            del self._tenants[tenant.priority][tenant]
        if not self._tenants[tenant.priority]:
            del self._tenants[tenant.priority]
            del self._priorities[bisect_left(self._priorities, tenant.priority)]
