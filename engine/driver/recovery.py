"""What it takes to replace lost workers: their setup, and the weights that they were given."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from engine.errors import RequestError, StartupError
from engine.protocol.commands import UpdateWeights
from engine.protocol.steps import Launcher, Workers, WorkerSetup
from engine.scheduling.sequence import Sequence

CRASHES_TO_FAIL = 2  # A request that was running at this many may be their cause.


class Recovery:
    def __init__(self, launch: Launcher, setup: WorkerSetup) -> None:
        self._launch = launch
        self._setup = setup
        self._updates: list[UpdateWeights] = []  # In order.

    def remember(self, update: UpdateWeights) -> None:
        """A whole checkpoint replaces all earlier updates, and tensors join those before them."""
        if not update.keep:
            return
        if not isinstance(update.weights, Mapping):
            self._updates.clear()
        last = self._updates[-1].weights if self._updates else None
        if isinstance(update.weights, dict) and isinstance(last, dict):
            self._updates[-1] = replace(update, weights=last | update.weights)
        else:
            self._updates.append(update)

    def launch(self) -> Workers:
        return self._launch(self._setup)

    def restore(self, workers: Workers) -> None:
        try:
            for update in self._updates:
                workers.control(update)
        except RequestError as error:
            # Serving other weights under the same version would be worse.
            raise StartupError(f"new workers can't load the updated weights: {error}") from None


def find_suspects(running: Iterable[Sequence]) -> set[str]:
    """Count a crash against each sequence. Returns the requests that have seen too many."""
    suspects = set()
    for sequence in running:
        sequence.crashes += 1
        if sequence.crashes >= CRASHES_TO_FAIL:
            suspects.add(sequence.request.id)
    return suspects
