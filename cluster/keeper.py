"""The actor that owns updated tensors and adapters, and gives a model its commands in order."""

import asyncio
import uuid
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import ray

from cluster.errors import plain_errors
from cluster.fleet import Fleet
from cluster.ray_support.core import (
    HEAD,
    NAMESPACE,
    serve_controller,
)
from cluster.ray_support.deployments import take_census
from cluster.ray_support.forwarding import ADOPTING
from cluster.routing.directory import Directory
from cluster.weights import Packed, Version, keeper_name
from engine.errors import RequestError, StartupError
from engine.models.checkpoint.source import pin_newest
from engine.protocol.adapters import Adapter, AdapterCard, AdapterWeights, Roster
from engine.protocol.commands import Command, LoadAdapter, UnloadAdapter, UpdateWeights

SWEEP_S = 2


def start_keeper() -> Any:
    """Gives the one that runs already, if any does."""
    return Keeper.options(  # type: ignore[attr-defined]
        name=keeper_name(),
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        scheduling_strategy="DEFAULT",  # Not in the placement group of a replica that makes it.
        runtime_env={"env_vars": ADOPTING},  # It asks the Hub as the replicas do.
    ).remote()


async def steer(name: str | None, command: Command) -> Any:
    """Have every replica of a model obey, from any process of the cluster."""
    actor = await asyncio.to_thread(start_keeper)
    with plain_errors("the keeper"):
        return await actor.control.remote(name, command)


@ray.remote(num_cpus=0, resources=HEAD)
class Keeper:
    """Owns tensors and adapters, and runs each model's commands in turn, whatever clients do."""

    async def __init__(self) -> None:  # type: ignore[misc]
        self._directory = Directory()
        self._tensors: dict[str, dict[str, ray.ObjectRef]] = {}
        self._latest: dict[str, list[str]] = {}  # By key: the names that its own update had.
        self._adapters: dict[str, AdapterWeights] = {}  # By key.
        self._fleets: dict[Any, Fleet] = {}  # By model.
        self._owners: dict[str, tuple[str, str | None]] = {}  # By key: origin and code version.
        self._controller = await asyncio.to_thread(serve_controller)
        self._sweeping = asyncio.create_task(self._sweep())

    async def tensors(self, key: str, only_latest: bool) -> dict[str, ray.ObjectRef]:
        tensors = self._tensors[key]
        return {name: tensors[name] for name in self._latest[key]} if only_latest else tensors

    async def adapter_load(self, key: str, card: AdapterCard) -> LoadAdapter:
        return LoadAdapter(Adapter(card, self._adapters[key]), replaces=True)

    async def control(self, name: str | None, command: Command) -> Any:
        if isinstance(command, UpdateWeights):  # Replicas that start later must get them too.
            return await self.update(name, command.weights)
        if isinstance(command, LoadAdapter | UnloadAdapter):
            return await self._change_adapters(name, command)
        fleet = await self._fleet(name)
        async with nullcontext() if command.overtakes else fleet.turn:
            return await fleet.obey(command)

    async def update(self, name: str | None, weights: str | dict[str, Packed]) -> int:
        """One replica tries the weights and records them. The rest follow, or are replaced."""
        fleet = await self._fleet(name)
        async with fleet.turn:
            first = await fleet.model.acquire()
            old = await first.call("catch_up")
            census = await take_census(self._controller)
            new = await asyncio.to_thread(self._follow, old, weights)
            if new.tensors:
                code_version = census.code_versions.get(first.id) if census else None
                self._owners[new.tensors] = (old.origin, code_version)
            try:
                await first.call("adopt", new)
            except RequestError:
                self._free(new.tensors)
                raise
            await fleet.catch_up()
            self._free(old.tensors)
            return new.number

    async def _change_adapters(
        self, name: str | None, command: LoadAdapter | UnloadAdapter
    ) -> Roster:
        """As with weights, one replica tries it and records it, and the rest follow."""
        fleet = await self._fleet(name)
        async with fleet.turn:
            first = await fleet.model.acquire()
            census = await take_census(self._controller)
            key = None
            if isinstance(command, LoadAdapter):
                await self._directory.check_unused(command.adapter.card.name, fleet.model)
                key = uuid.uuid4().hex
                self._adapters[key] = command.adapter.weights
            try:
                origin, unneeded, record = await first.call("change_adapters", command, key)
            except RequestError:
                self._free(key)
                raise
            if key:
                self._owners[key] = origin, census.code_versions.get(first.id) if census else None
            await fleet.catch_up()
            for old in unneeded:
                self._free(old)
            return Roster([entry.card for entry in record.entries.values()])

    async def _fleet(self, name: str | None) -> Fleet:
        await self._directory.loaded()
        model = self._directory.find(name)
        return self._fleets.setdefault(model, Fleet(model))

    async def _sweep(self) -> None:
        """Free the tensors of models that were removed or deployed again, and end with Serve."""
        with suppress(ray.exceptions.ActorDiedError):  # A controller that restarts hasn't died.
            while True:
                await asyncio.sleep(SWEEP_S)
                owners = dict(self._owners)  # Later ones may be of replicas that the census lacks.
                if census := await take_census(self._controller):
                    for key, owner in owners.items():
                        if not census.needs(*owner):
                            self._free(key)
        ray.kill(ray.get_runtime_context().current_actor)

    def _free(self, key: str | None) -> None:
        if key:
            self._tensors.pop(key, None)
            self._latest.pop(key, None)
            self._adapters.pop(key, None)
            self._owners.pop(key, None)

    def _follow(self, old: Version, weights: str | dict[str, Packed]) -> Version:
        number = old.number + 1
        if isinstance(weights, str):
            try:  # For a client that can't reach the Hub itself.
                path = pin_newest(weights)
            except StartupError as error:
                raise RequestError(str(error), "weights") from None
            return Version(number, path, number, origin=old.origin).held_as(old)
        if old.tensors and old.tensors not in self._tensors:
            raise RequestError("earlier tensors are lost; give a whole checkpoint", "weights")
        key = uuid.uuid4().hex
        earlier = self._tensors[old.tensors] if old.tensors else {}
        self._tensors[key] = earlier | {name: ray.put(data) for name, data in weights.items()}
        self._latest[key] = list(weights)
        return replace(old, number=number, tensors=key)
