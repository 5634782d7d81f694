"""What it takes to replace lost workers: their setup, and the weights that they were given."""

import logging
from collections.abc import Mapping
from typing import Any

from engine.errors import StartupError
from engine.protocol.commands import ReloadWeights, UpdateWeights
from engine.protocol.steps import Launcher, Workers, WorkersLost
from engine.protocol.worker_setup import WorkerSetup

log = logging.getLogger("quire")
ATTEMPTS = 3  # In a row. After that the driver ends, so that its replica can be placed anew.


class Recovery:
    def __init__(self, launch: Launcher, setup: WorkerSetup) -> None:
        self.restarts = 0
        self._launch = launch
        self._setup = setup
        self._checkpoint: str | None = None
        self._tensors: Mapping[str, Any] | None = None  # All that have changed since.

    def remember(self, update: UpdateWeights) -> None:
        """A whole checkpoint replaces all earlier updates, and tensors join those before them."""
        if not update.is_kept:
            return
        if not isinstance(update.weights, Mapping):
            self._checkpoint = update.weights
            self._tensors = None
        elif update.kept_as is not None:
            self._tensors = update.kept_as
        else:
            self._tensors = {**(self._tensors or {}), **update.weights}

    def reloads(self) -> list[UpdateWeights | ReloadWeights]:
        """What gives running workers the weights that new ones would have."""
        return [*([] if self._checkpoint else [ReloadWeights()]), *self._updates()]

    def replace_workers(self) -> Workers:
        """New workers with the served weights. These can be lost too, before they are ready."""
        for _ in range(ATTEMPTS):
            self.restarts += 1
            try:
                return self._start()
            except (WorkersLost, StartupError) as error:
                log.warning("The new workers did not start (%s)", error)
                reason = str(error)
        raise StartupError(f"no new workers started in {ATTEMPTS} attempts: {reason}")

    def _updates(self) -> list[UpdateWeights]:
        kept = self._checkpoint, self._tensors
        return [UpdateWeights(weights) for weights in kept if weights is not None]

    def _start(self) -> Workers:
        workers = self._launch(self._setup)
        try:
            for update in self._updates():
                if refusal := workers.control(update).refusal:
                    # Serving other weights under the same version would be worse.
                    raise StartupError(f"new workers can't load the updated weights: {refusal}")
        except (WorkersLost, StartupError):
            workers.close()
            raise
        return workers
