"""Keeps a replica's LoRA adapters the same as those of its model's others."""

import asyncio

from ray.exceptions import RayError

from cluster.adapters import AdapterRecord, Entry, agree_on_cards, read_adapters, write_adapters
from cluster.logs import logger
from cluster.weights import find_keeper
from engine.errors import RequestError
from engine.frontend.async_engine import AsyncEngine
from engine.protocol.adapters import AdapterCard
from engine.protocol.commands import LoadAdapter, UnloadAdapter


class AdapterFollower:
    """One call at a time, but for `is_behind`."""

    def __init__(self, engine: AsyncEngine, origin: str) -> None:
        entries = {name: Entry(card, key=None) for name, card in engine.adapters.items()}
        self.record = AdapterRecord(0, entries)
        self._engine = engine
        self._origin = origin

    async def drop_changed(self) -> None:
        """At the start. A folder of `lora_modules` may have changed since the others read it."""
        found = self._engine.adapters
        for name, card in (await asyncio.to_thread(agree_on_cards, self._origin, found)).items():
            if found[name].digest != card.digest:
                await self._engine.control(UnloadAdapter(name))
                logger.warning(
                    "%s has changed since the model was deployed, so this replica serves %s only "
                    "once it is loaded with load_inplace",
                    card.path,
                    name,
                )

    async def is_behind(self) -> bool:
        return await self._newer() is not None

    async def lead(self, command: LoadAdapter | UnloadAdapter, key: str | None) -> AdapterRecord:
        """Be the first to obey. Unless it is refused, it becomes the record."""
        if await self.is_behind():
            raise RequestError("a replica lacks the latest adapters; try again soon")
        await self._engine.control(command)
        loaded = self._engine.adapters
        entries = {name: each for name, each in self.record.entries.items() if name in loaded}
        if isinstance(command, LoadAdapter):
            name = command.adapter.card.name
            entries[name] = Entry(loaded[name], key)
        self.record = AdapterRecord(self.record.number + 1, entries)
        await asyncio.to_thread(write_adapters, self._origin, self.record)
        return self.record

    async def follow(self) -> None:
        if (record := await self._newer()) is None:
            return
        for name in self._engine.adapters.keys() - record.entries.keys():
            await self._engine.control(UnloadAdapter(name))
        try:
            for name, (card, key) in record.entries.items():
                if key and self._engine.adapters.get(name) != card:
                    await self._load(card, key)
        except RequestError as error:  # As when its ranks were lost in their sleep.
            logger.warning("This replica is avoided until it can load an adapter: %s", error)
        else:
            self.record = record

    async def _newer(self) -> AdapterRecord | None:
        if not self._engine.config.enable_lora:
            return None
        record = await asyncio.to_thread(read_adapters, self._origin)
        return record if record and record.number > self.record.number else None

    async def _load(self, card: AdapterCard, key: str) -> None:
        """A lost adapter costs its own requests. The replica goes on serving the others."""
        try:
            actor = await asyncio.to_thread(find_keeper)
            load = await actor.adapter_load.remote(key, card)
        except (ValueError, RayError) as error:
            logger.error("Can't get adapter %s; load it again: %s", card.name, error)
            if card.name in self._engine.adapters:  # Under its old weights.
                await self._engine.control(UnloadAdapter(card.name))
        else:
            await self._engine.control(load)
