"""Finds the request that crashes the workers, by halving the suspects (bisection).

Whatever runs at a loss is a suspect until it has got some tokens further. A loss that comes only
once therefore changes nothing. If suspects meet another, they are tried in groups while all else
waits. Only a crash costs a restart, so the likeliest culprits come last, in the smallest groups.
"""

from collections import defaultdict

from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence

# More than the steps in flight can add. It doubles each time that a sequence is suspected anew, so
# that a request that crashes only now and then is found too.
TOKENS_TO_CLEAR = 16

Trial = list[Sequence]


class Suspects:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._slots = scheduler.slots
        self._trials: list[Trial] = []  # The first is under way.
        self._accused: str | None = None  # It ran alone at the last loss, and nothing else since.

    def note_loss(self) -> str | None:
        """Call it before the scheduler restarts. Returns the culprit's id, once that is certain."""
        running = list(self._slots.sequences.values())
        if not running:
            return None
        is_repeat = any(map(self._is_suspect, running))
        for sequence in running:
            if not self._is_suspect(sequence):
                margin = TOKENS_TO_CLEAR << sequence.suspicions
                sequence.cleared_at = self._length(sequence) + margin
                sequence.suspicions += 1
        requests = self._by_request(running)
        alone = running[0].request.id if len(requests) == 1 else None
        if alone is not None and alone == self._accused:
            return alone
        self._accused = alone
        if is_repeat or alone is not None:
            self._trials[:1] = _halves(requests)
        return None

    def review(self) -> None:
        """Drop those that are cleared or have ended, and let only the first trial left run."""
        while self._trials:
            if trial := [sequence for sequence in self._trials[0] if self._is_suspect(sequence)]:
                self._trials[0] = trial
                self._scheduler.confine(set(trial))
                return
            del self._trials[0]
            self._accused = None
        self._scheduler.confine(None)

    def _is_suspect(self, sequence: Sequence) -> bool:
        return sequence in self._scheduler and self._length(sequence) < sequence.cleared_at

    def _length(self, sequence: Sequence) -> int:
        return len(self._slots.tokens_of(sequence))

    def _by_request(self, sequences: list[Sequence]) -> list[Trial]:
        """Those that have generated most without harm come first."""
        requests = defaultdict(list)
        for sequence in sorted(sequences, key=lambda each: each.given_length - self._length(each)):
            requests[sequence.request.id].append(sequence)
        return list(requests.values())


def _halves(requests: list[Trial]) -> list[Trial]:
    """Half of the requests, then half of the rest, and so on down to the last one."""
    trials = []
    while requests:
        half = max(len(requests) // 2, 1)
        trials.append([sequence for request in requests[:half] for sequence in request])
        requests = requests[half:]
    return trials
