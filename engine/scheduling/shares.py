"""Fair shares of slots and pages: how much a caller holds, and whose sequences give way.

A load is the larger of a caller's part of the slots and its part of the pool (dominant resource
fairness). A caller may preempt another only if that one holds clearly more than it then would
itself, so the loser can't take the room back. Nobody loses its last running sequence to fairness.
"""

from collections.abc import Container, Iterator

from engine.scheduling.callers import CallCaller, Caller, Callers, TenantCaller, Usage
from engine.scheduling.sequence import Sequence

# Calls are compared in whole parts of the engine. So those that are smaller than one part are all
# equal: they are served in the order of their arrival, with all their choices together.
PARTS = 16
# A tenant gives way once it holds this many times another's load. A smaller gap closes by itself,
# as sequences end, and at no cost in lost work.
TOLERANCE = 1.5

Left = dict[Caller, Usage]  # What callers would still hold, after preemptions that are weighed.


class Shares:
    def __init__(self, callers: Callers, *, slots: int, pool_tokens: int) -> None:
        self._callers = callers
        self._slots = slots
        self._pool_tokens = pool_tokens

    def load(self, usage: Usage) -> int:
        return self._load(len(usage.sequences), usage.tokens)

    def level_with(self, call: CallCaller, sequence: Sequence) -> int:
        """The call's level once a waiting sequence has entered. Its first one is free."""
        usage = call.usage
        if not usage.sequences:
            return 0
        return self._level(usage, len(usage.sequences) + 1, usage.tokens_with(sequence))

    def has_rival_call(self, claimant: Sequence) -> bool:
        """Whether another call of its tenant would have to give way to a waiting sequence."""
        return self._over_its_call(claimant, {}) is not None

    def victims(self, claimant: Sequence, spared: Container[Sequence]) -> Iterator[Sequence]:
        """Those of its own priority that a waiting sequence may preempt, in order."""
        left: Left = {}
        while victim := self._next_victim(claimant, left, spared):
            yield victim
            call = self._callers.call_of[victim]
            for caller in (call, call.tenant):
                if caller not in left:
                    left[caller] = caller.usage.copy()
                left[caller].remove(victim)

    def instead_of(self, latest: Sequence, spared: Container[Sequence]) -> Sequence:
        """Who gives up its pages when they run out: the latest, unless another caller has more."""
        call = self._callers.call_of[latest]
        tenant = self._heaviest_tenant(call.tenant.priority, self.load(call.tenant.usage), {})
        if tenant is not None:
            return self._victim_of(tenant, {}, spared) or latest
        rival = self._heaviest_call(call.tenant, 0, {})
        if rival is None or rival is call:
            return latest
        return _youngest(rival.usage, spared) or latest

    def _next_victim(
        self, claimant: Sequence, left: Left, spared: Container[Sequence]
    ) -> Sequence | None:
        own = self._callers.call_of[claimant].tenant
        usage = left.get(own, own.usage)
        load = self._load(len(usage.sequences) + 1, usage.tokens_with(claimant))
        tenant = self._heaviest_tenant(own.priority, load, left)
        if tenant and (victim := self._victim_of(tenant, left, spared)):
            return victim
        call = self._over_its_call(claimant, left)
        return None if call is None else _youngest(left.get(call, call.usage), spared)

    def _over_its_call(self, claimant: Sequence, left: Left) -> CallCaller | None:
        own = self._callers.call_of[claimant]
        if not own.tenant.crowds:
            return None
        return self._heaviest_call(own.tenant, self.level_with(own, claimant), left)

    def _victim_of(
        self, tenant: TenantCaller, left: Left, spared: Container[Sequence]
    ) -> Sequence | None:
        caller = self._heaviest_call(tenant, 0, left) or tenant
        return _youngest(left.get(caller, caller.usage), spared)

    def _heaviest_tenant(self, priority: int, own_load: int, left: Left) -> TenantCaller | None:
        heaviest = None
        above = own_load * TOLERANCE
        for tenant in self._callers.tenants[priority].values():
            usage = left.get(tenant, tenant.usage)
            if len(usage.sequences) > 1 and (load := self.load(usage)) > above:
                heaviest, above = tenant, load
        return heaviest

    def _heaviest_call(self, tenant: TenantCaller, above: int, left: Left) -> CallCaller | None:
        heaviest = None
        for call in reversed(tenant.crowds):
            usage = left.get(call, call.usage)
            count = len(usage.sequences)
            if count > 1 and (level := self._level(usage, count, usage.tokens)) > above:
                heaviest, above = call, level
        return heaviest

    def _level(self, usage: Usage, sequences: int, tokens: int) -> int:
        """One prompt is left out, since a call that stands alone may have one of any length."""
        load = self._load(sequences, tokens - next(iter(usage.sequences)).prompt_length)
        return (load * PARTS - 1) // (self._slots * self._pool_tokens)

    def _load(self, sequences: int, tokens: int) -> int:
        """The whole engine is slots times pool tokens, which keeps this an integer."""
        return max(sequences * self._pool_tokens, tokens * self._slots)


def _youngest(usage: Usage, spared: Container[Sequence]) -> Sequence | None:
    """It has the least work to lose."""
    return next((each for each in reversed(usage.sequences) if each not in spared), None)
