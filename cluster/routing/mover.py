"""Runs a request on a replica, and moves it to another if that one is lost."""

import asyncio
from typing import TYPE_CHECKING, Any

from cluster.link.client import Take
from cluster.link.jobs import Job, Piece, Work
from cluster.link.wire import LostError, NotTakenError
from cluster.routing.bans import GivenUpError
from engine.api.errors import WEIGHTS_INCOMPLETE, ApiError
from engine.errors import IncompleteWeightsError

if TYPE_CHECKING:
    from cluster.routing.model import Member, Model

MOST_LOSSES = 3
RETRY_S = 0.25


class Move:
    """One request's way through the replicas. It holds the journal that lets a stream go on."""

    def __init__(self, model: "Model", work: Work, text: bytes) -> None:
        """`text` is what routing goes by."""
        self.count = 0
        self._model = model
        self._work = work
        self._text = text
        self._journal: list[bytes] = []
        self._lineage: str | None = None  # Of the weights that its tokens came from.

    async def run(self, deliver: Take | None = None) -> Any:
        """Returns the result. `deliver` gets each piece once, whichever replica it is from."""

        async def take(pieces: list[Piece]) -> None:
            self._journal += [entry for _, entry in pieces if entry]
            assert deliver is not None
            await deliver([part for part, _ in pieces])

        with self._model.bans.guarding(self._work.fingerprint):
            return await self._until_answered(take)

    async def _until_answered(self, take: Take) -> Any:
        while True:
            member = await self._model.acquire(
                self._text, self._lineage, is_accepted=self.count > 0
            )
            entries = len(self._journal)
            try:
                return await member.link.call(Job(self._work, self._journal, self.count), take)
            except NotTakenError:  # As when it shared a node with the one that was lost.
                continue
            except LostError:
                self._count_loss(has_progressed=len(self._journal) > entries)
                self._note_lineage(member)
            except (ApiError, IncompleteWeightsError) as refusal:
                if not self._is_worth_retrying(refusal):
                    raise
                self._note_lineage(member)
                if self._journal:
                    self.count = max(self.count, 1)
                await asyncio.sleep(RETRY_S)

    def _note_lineage(self, member: "Member") -> None:
        """As it is now: the stream may have been kept through its replica's first update."""
        self._lineage = member.report.lineage if self._journal else None

    def _is_worth_retrying(self, refusal: ApiError | IncompleteWeightsError) -> bool:
        if isinstance(refusal, IncompleteWeightsError) or refusal.code == WEIGHTS_INCOMPLETE:
            # A replaced rank lacks what a trainer sent. Its replica's next report will say so.
            return any(not member.report.weights_owed for member in self._model.ready)
        return refusal.status == 429 and self.count > 0  # It was accepted, so it waits for room.

    def _count_loss(self, *, has_progressed: bool) -> None:
        """The request itself may be the cause, and must not take one replica after another."""
        self.count += 1
        if self.count >= MOST_LOSSES or (self.count > 1 and not has_progressed):
            raise GivenUpError(f"{self.count} replicas were lost while they ran this request")
