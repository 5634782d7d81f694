"""Whose prompt gets the next part of one step's budget."""

from engine.scheduling.cache import Cache
from engine.scheduling.callers import Callers, TenantCaller
from engine.scheduling.line import Line
from engine.scheduling.plan import Outline
from engine.scheduling.sequence import Sequence, Slots
from engine.scheduling.shares import PARTS, Shares


class Turns:
    def __init__(
        self, line: Line, callers: Callers, shares: Shares, slots: Slots, cache: Cache
    ) -> None:
        self._line = line
        self._callers = callers
        self._shares = shares
        self._slots = slots
        self._cache = cache

    def next(self, outline: Outline) -> Sequence | None:
        """A running sequence that is behind, or a waiting one to admit."""
        tenants = self._line.tenants if outline.is_admitting else []
        prefilling = [t for each, t in self._line.prefills.items() if each not in outline.fixed]
        if prefilling:
            tenants = list(dict.fromkeys(tenants + prefilling))
        if len(tenants) == 1:
            return self._offer(tenants[0], outline)
        tenants.sort(key=lambda tenant: (tenant.priority, tenant.place))
        offers = ((tenant, each) for tenant in tenants if (each := self._offer(tenant, outline)))
        if self._is_nearly_full:
            return self._first_if_only_the_neediest_enters(list(offers))
        return next((sequence for _, sequence in offers), None)

    @property
    def _is_nearly_full(self) -> bool:
        vacant = len(self._slots.vacant)
        if (vacant - 1) * PARTS <= vacant + len(self._slots.sequences):
            return True
        return self._cache.free_blocks * PARTS <= self._cache.blocks

    def _first_if_only_the_neediest_enters(
        self, offers: list[tuple[TenantCaller, Sequence]]
    ) -> Sequence | None:
        """Another would take the last room only to be preempted for it."""
        entering = [tenant for tenant, sequence in offers if sequence.slot is None]
        neediest = min(entering, key=lambda each: self._shares.load(each.usage), default=None)
        allowed = (each for tenant, each in offers if each.slot is not None or tenant is neediest)
        return next(allowed, None)

    def _offer(self, tenant: TenantCaller, outline: Outline) -> Sequence | None:
        """A tenant finishes the prompt that it has begun, though short ones may pass a long one."""
        if not tenant.prefills:
            return self._entrant(tenant, outline)
        begun = next((each for each in tenant.prefills if each not in outline.fixed), None)
        if begun is not None and self._slots.behind(begun) > self._line.turn_tokens:
            entrant = self._entrant(tenant, outline)
            if entrant and len(entrant.tokens) <= min(outline.budget, tenant.credit):
                return entrant
        return begun

    def _entrant(self, tenant: TenantCaller, outline: Outline) -> Sequence | None:
        """Room is saved for one that found none: only a caller that holds less may pass it."""
        call_of = self._callers.call_of
        if not (outline.is_admitting and tenant.line and self._line.is_most_urgent(tenant)):
            return None
        refused = [call_of[sequence].tenant for sequence in outline.refused]
        if tenant in refused:
            return None
        first = self._line.first_of(tenant, but=[call_of[each] for each in tenant.prefills])
        if first is None or not refused:
            return first
        load = self._shares.load(tenant.usage)
        is_needier = all(load < self._shares.load(other.usage) for other in refused)
        return first if is_needier or self._shares.has_rival_call(first) else None
