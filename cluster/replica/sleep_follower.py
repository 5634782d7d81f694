"""Keeps a replica as asleep as its model's others, until a trainer's calls reach it directly."""

from cluster.weights import Version
from engine.frontend.async_engine import AsyncEngine
from engine.protocol.commands import TAGS, WEIGHTS, ReloadWeights, Sleep, WakeUp


class SleepFollower:
    def __init__(self, engine: AsyncEngine) -> None:
        self.is_steered = False
        self._engine = engine
        self._tags: tuple[str, ...] = ()
        self._level = 1

    def is_behind(self, version: Version) -> bool:
        return not self.is_steered and version.asleep != self._tags

    async def follow(self, version: Version) -> None:
        if not self.is_behind(version):
            return
        if version.asleep:
            await self._engine.control(Sleep(version.sleep_level, "keep", version.asleep))
            if WEIGHTS in version.asleep:
                self._level = version.sleep_level
        await self._wake_up(tuple(tag for tag in TAGS if tag not in version.asleep))
        self._tags = version.asleep

    async def wake_weights(self) -> None:
        """For an update that it has missed."""
        if not self.is_steered and WEIGHTS in self._tags:
            await self._wake_up((WEIGHTS,))

    async def _wake_up(self, tags: tuple[str, ...]) -> None:
        """The others may have had their weights back from a call that this one missed."""
        if woken := tuple(tag for tag in tags if tag in self._tags):
            await self._engine.control(WakeUp(woken))
            self._tags = tuple(tag for tag in self._tags if tag not in woken)
            if WEIGHTS in woken and self._level == 2:
                await self._engine.control(ReloadWeights())
