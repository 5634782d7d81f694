"""Whose prompt gets the next part of one step's budget."""

from engine.scheduling.callers import Callers, TenantCaller
from engine.scheduling.line import Line
from engine.scheduling.plan import Outline
from engine.scheduling.sequence import Sequence, Slots
from engine.scheduling.shares import TOLERANCE, Shares


class Turns:
    def __init__(self, line: Line, callers: Callers, shares: Shares, slots: Slots) -> None:
        self._line = line
        self._call_of = callers.call_of
        self._shares = shares
        self._slots = slots

    def next(self, outline: Outline) -> Sequence | None:
        """A running sequence that is behind, or a waiting one to admit."""
        tenants = self._line.tenants
        for sequence, tenant in self._line.prefills.items():
            if sequence not in outline.fixed and tenant not in tenants:
                tenants.append(tenant)
        if len(tenants) > 1:
            tenants.sort(key=self._rank)
        for tenant in tenants:
            if offer := self._offer(tenant, outline):
                return offer
        return None

    def _rank(self, tenant: TenantCaller) -> tuple[int, int, int]:
        """Turn by turn. If room is short, it goes to the tenant that holds least."""
        competes = self._line.is_short_of_room and self._needs_room(tenant)
        load = self._shares.load(tenant.usage) if competes else 0
        return tenant.priority, load, tenant.place

    def _needs_room(self, tenant: TenantCaller) -> bool:
        """Not for a prompt that it has begun, nor for one that its own calls must make way for."""
        if tenant.prefills:
            return False
        first = self._line.first_of(tenant) if tenant.crowds else None
        return first is None or not self._shares.has_rival_call(first)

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
        if not (tenant.line and self._line.is_most_urgent(tenant)):
            return None
        if tenant in outline.refused:
            return None
        first = self._line.first_of(tenant, but=[self._call_of[each] for each in tenant.prefills])
        if first is None or not outline.refused:
            return first
        lightest = min(self._shares.load(other.usage) for other in outline.refused)
        is_needier = self._shares.load(tenant.usage) * TOLERANCE < lightest
        return first if is_needier or self._shares.has_rival_call(first) else None
