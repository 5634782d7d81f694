"""Takes a trainer's commands to all replicas of one model. Only descriptions of tensors pass."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import msgspec

from engine.errors import EngineError, RequestError
from engine.protocol.commands import (
    AbandonUpdate,
    AbortRequests,
    Bucket,
    Command,
    FinishUpdate,
    Inspect,
    JoinGroup,
    LeaveGroup,
    ListAdapters,
    Pause,
    ReloadWeights,
    Resume,
    Signed,
    Sleep,
    Standing,
    StartUpdate,
    WakeUp,
)

if TYPE_CHECKING:
    from cluster.routing.model import Member, Model


class Fleet:
    """Its caller holds `turn` for each command, but for those that overtake."""

    def __init__(self, model: "Model") -> None:
        self.model = model
        self.turn = asyncio.Lock()
        self._updating: list[Member] = []  # Those that began the open update.
        self._trainer_id: str | None = None  # Whose that is.
        self._grouped: set[str] = set()  # The ids of those that joined the last group.

    async def obey(self, command: Command) -> Any:
        match command:
            case Bucket() | FinishUpdate() if self._is_anothers(command):
                pass  # Each replica refuses it, and the open update goes on.
            case Inspect():
                return _joined(await _tell(await self._awake(), command))
            case ListAdapters():
                return await (await self.model.acquire()).call("control", command)
            case AbortRequests():
                return sum(await _tell(self._members, command))
            case Pause() | Resume():
                return await self._hold_or_release(command)
            case Sleep() | WakeUp() | ReloadWeights():
                await self.catch_up()  # One that has just started may be a step behind.
                await self._hold_or_release(command)
                return await self.obey(Inspect())
            case JoinGroup():
                return await self._join(command)
            case StartUpdate():
                return await self._start(command)
            case Bucket():
                return await self._write(command)
            case FinishUpdate():
                return await self._finish(command)
            case AbandonUpdate() if command.covers(self._trainer_id):
                self._updating = []
        await _tell(self._members, command)
        return None

    async def catch_up(self) -> None:
        """Bring every replica to the recorded version. One that fails is replaced."""
        await _call(self._members, "catch_up")

    @property
    def _members(self) -> list["Member"]:
        return sorted(self.model.members.values(), key=lambda member: member.id)

    def _is_anothers(self, command: Signed) -> bool:
        return bool(self._updating) and command.trainer_id != self._trainer_id

    async def _awake(self) -> list["Member"]:
        await self.model.acquire()
        return self._members

    async def _hold_or_release(self, command: Command) -> None:
        members = await self._awake()
        try:
            await _tell(members, command)
        finally:  # For those that start later.
            await _call(members, "record")

    async def _join(self, join: JoinGroup) -> None:
        place = join.place
        members = await self._awake()
        sizes = [standing.ranks for standing in await _tell(members, Inspect())]
        place.check_room(sum(sizes))
        offsets = accumulate(sizes, initial=place.rank_offset)
        places = [msgspec.structs.replace(place, rank_offset=each) for each in offsets]
        joins = [replace(join, place=each) for each in places]
        self._grouped = {member.id for member in members}
        pairs = zip(members, joins, strict=False)
        _checked(await _gather(member.call("control", join) for member, join in pairs))

    async def _start(self, start: StartUpdate) -> None:
        members = await self._awake()
        _checked(await _call(members, "catch_up"))
        in_group = [standing.is_in_group for standing in await _tell(members, Inspect())]
        # A broadcast would wait for a member that is gone, until its timeout.
        is_whole = all(in_group) and self._grouped <= {member.id for member in members}
        if any(in_group) and not is_whole:
            await _tell(members, LeaveGroup())
            raise RequestError(
                "a replica has started or stopped since the trainer's group was formed; "
                "call init_weight_transfer_engine again"
            )
        self._updating = members
        self._trainer_id = start.trainer_id
        await self._all_or_none(start)

    async def _write(self, bucket: Bucket) -> int:
        try:
            return max(await self._all_or_none(bucket))
        except (RequestError, EngineError):
            if bucket.may_be_broadcast:
                await _call(self._members, "control", LeaveGroup())
            raise

    async def _finish(self, finish: FinishUpdate) -> int:
        """A replica that refuses serves nobody, so the others may commit without it."""
        members = self._updating or await self._awake()  # Which then say that none is open.
        self._updating = []
        versions = [each for each in await _call(members, "catch_up") if not _is_error(each)]
        number = 1 + max((version.number for version in versions), default=0)
        outcomes = await _call(members, "commit", replace(finish, version=number))
        await _call(members, "record")
        await self.catch_up()
        errors = list(filter(_is_error, outcomes))
        if 0 < len(errors) < len(members):
            raise EngineError(
                f"{len(errors)} of {len(members)} replicas did not commit version {number}, and "
                f"serve nothing until the next update: {errors[0]}"
            )
        _checked(outcomes)
        return number

    async def _all_or_none(self, command: Command) -> list[Any]:
        members = self._updating or await self._awake()
        try:
            return await _tell(members, command)
        except (RequestError, EngineError) as error:
            self._updating = []
            await _call(members, "control", AbandonUpdate(str(error)))
            raise


def _joined(standings: list[Standing]) -> Standing:
    return msgspec.structs.replace(
        max(standings, key=lambda standing: standing.version),
        ranks=sum(standing.ranks for standing in standings),
        replicas=len(standings),
        is_paused=all(standing.is_paused for standing in standings),
        asleep=max((standing.asleep for standing in standings), key=len),
    )


async def _tell(members: list["Member"], command: Command) -> list[Any]:
    """Raises the first error, once all have answered."""
    return _checked(await _call(members, "control", command))


async def _call(members: list["Member"], method: str, *arguments: Any) -> list[Any]:
    return await _gather(member.call(method, *arguments) for member in members)


async def _gather(calls: Iterable[Any]) -> list[Any]:
    return await asyncio.gather(*calls, return_exceptions=True)


def _checked(outcomes: list[Any]) -> list[Any]:
    for error in filter(_is_error, outcomes):
        raise error
    return outcomes


def _is_error(outcome: Any) -> bool:
    return isinstance(outcome, BaseException)
