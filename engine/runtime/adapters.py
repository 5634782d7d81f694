"""A rank's LoRA adapters. They wait in host memory, and take a seat when a step needs them."""

import numpy as np
from torch import Tensor

from engine.errors import RequestError
from engine.kernels.low_rank import NO_SEAT, TILE, Tiles, count_tiles
from engine.kernels.staging import ALIGNMENT, Staging
from engine.models.adapted import Image, Seats
from engine.models.checkpoint.adapter_images import make_image
from engine.protocol.adapters import NO_ADAPTER
from engine.protocol.commands import DropAdapter, HoldAdapter, Receipt
from engine.protocol.steps import Step
from engine.protocol.worker_setup import WorkerSetup


class Usher:
    """The scheduler sees to it that no step has more adapters than there are seats."""

    def __init__(self, seats: Seats, setup: WorkerSetup) -> None:
        self._seats = seats
        self._spec = setup.spec
        a_tiling = count_tiles(setup.token_budget, seats.count) * (TILE + 1 + seats.bands)
        self._staging = Staging(2 * (a_tiling + 3 * ALIGNMENT), seats.memory.device)
        self._images: dict[int, Image] = {}
        self._seated: dict[int, int] = {}  # By number, with the latest used last.

    def obey(self, command: HoldAdapter | DropAdapter) -> Receipt:
        """Neither touches the device."""
        if isinstance(command, DropAdapter):
            del self._images[command.number]
            self._seated.pop(command.number, None)
            return Receipt([])
        try:
            self._images[command.number] = make_image(command.weights, self._seats, self._spec)
        except RequestError as refusal:
            return Receipt([], str(refusal))
        return Receipt([])

    def prepare(
        self, step: Step, first_tokens: np.ndarray, tokens: int, wanted: Tensor | None
    ) -> None:
        """Seat the step's adapters, and group its tokens by seat. Those `wanted` all sample."""
        seats = self._seats
        seats.tiles.clear()
        if step.adapters is None:
            return
        staging = self._staging
        staging.begin()
        room = seats.count, seats.bands
        by_row = self._seat(step.adapters)
        order = np.argsort(first_tokens)
        by_token = np.repeat(by_row[order], step.counts[order])
        seats.tiles[tokens] = Tiles.stage(by_token, tokens, room, staging)
        if wanted is not None and len(wanted) != tokens:
            # Their padding is token 0 again, and overwrites its hidden state.
            by_sample = np.full(len(wanted), by_token[0])
            by_sample[: step.samples.sum()] = np.repeat(by_row, step.samples)
            seats.tiles[len(wanted)] = Tiles.stage(by_sample, len(wanted), room, staging)
        staging.upload()

    def _seat(self, by_row: np.ndarray) -> np.ndarray:
        """Each row's seat."""
        unique, places = np.unique(by_row, return_inverse=True)
        numbers = unique.tolist()
        seated = self._seated
        for number in seated.keys() & numbers:
            seated[number] = seated.pop(number)
        for number in numbers:
            if number != NO_ADAPTER and number not in seated:
                empty = set(range(self._seats.count)) - set(seated.values())
                seated[number] = min(empty) if empty else seated.pop(next(iter(seated)))
                self._seats.fill(seated[number], self._images[number])
        return np.array([seated.get(number, NO_SEAT) for number in numbers])[places]
