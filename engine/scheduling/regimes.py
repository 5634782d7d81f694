"""LongRoPE: a sequence that grows past a limit has other factors at every position.

Its KV is then computed again, and never mixes with that of the short regime.
"""

from engine.scheduling.sequence import NEVER, Sequence, Slots


class Regimes:
    def __init__(self, long_after: int | None) -> None:
        self._long_after = long_after or NEVER

    def assign(self, sequence: Sequence) -> None:
        """Put a waiting sequence in the regime of its length."""
        is_long = len(sequence.tokens) > self._long_after
        sequence.chain.move_to(sequence.chain.scope._replace(long_rope=is_long))

    def end_of(self, sequence: Sequence) -> int:
        """The greatest length in its present regime."""
        return NEVER if sequence.chain.scope.long_rope else self._long_after

    def outgrown(self, slots: Slots) -> list[int]:
        """The slots that must start again in the long regime."""
        if self._long_after == NEVER:
            return []
        order = slots.order
        stopped = order[slots.known[order] > slots.longest[order]].tolist()
        return [slot for slot in stopped if slots.known[slot] > self.end_of(slots.sequences[slot])]
