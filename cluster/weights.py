"""Updated weights: where they are kept, so that every replica and rank gets the same version."""

import asyncio
import pickle
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import ray

from cluster.ray_support.core import (
    HEAD,
    NAMESPACE,
    read_record,
    serve_controller,
    serve_id,
    settle_record,
    write_record,
)
from cluster.ray_support.deployments import take_census
from cluster.ray_support.forwarding import ADOPTING
from engine.config import EngineConfig
from engine.errors import RequestError, StartupError
from engine.models.checkpoint.source import pin_commits, pin_newest

KEEPER = "quire-weights"
SWEEP_S = 2

Packed = tuple[str, tuple[int, ...], np.ndarray]  # A tensor without torch: dtype, shape, bytes.


@dataclass(frozen=True)
class StoredTensors(Mapping[str, Any]):
    """Named tensors in Ray's object store. Only the rank that reads them needs torch."""

    key: str

    @property
    def superseded(self) -> bool:
        """Whether a later update holds all of these names."""
        return self.key in ray.get(keeper(create=False).retired.remote())

    @cached_property
    def _references(self) -> dict[str, ray.ObjectRef]:
        try:
            return ray.get(keeper(create=False).tensors.remote(self.key))
        except (ValueError, ray.exceptions.RayError):
            raise RequestError("the updated weights are lost; deploy the model again") from None

    def __getitem__(self, name: str) -> Any:
        import torch

        dtype, shape, data = ray.get(self._references[name])
        with warnings.catch_warnings(action="ignore"):  # It is read-only, and only read.
            return torch.from_numpy(data).view(getattr(torch, dtype)).reshape(shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._references)

    def __len__(self) -> int:
        return len(self._references)


@dataclass(frozen=True)
class Version:
    """A checkpoint, and all tensors that were changed after it."""

    number: int = 0
    path: str | None = None
    path_number: int = 0
    tensors: str | None = None  # Their key.
    origin: str = ""

    def steps_from(self, number: int) -> Iterator[tuple[Any, int]]:
        """The updates that bring a replica from version `number` to this one."""
        if self.path and self.path_number > number:
            yield self.path, self.path_number
        if self.tensors and self.number > number:
            yield StoredTensors(self.tensors), self.number


def read_version(origin: str) -> Version:
    """`origin` names one deployment of a model, so a new one starts from its own checkpoint."""
    record = read_record(origin)
    return replace(pickle.loads(record) if record else Version(), origin=origin)


def write_version(origin: str, version: Version) -> None:
    write_record(origin, pickle.dumps(version))


def agree_on_commits(origin: str, config: EngineConfig) -> EngineConfig:
    """For settings that nobody has pinned: a deployment's first replica pins them for all."""
    key = f"{origin}-commits"
    record = read_record(key)
    if record is None:
        pinned = pin_commits(config)
        record = settle_record(key, pickle.dumps((pinned.revision, pinned.tokenizer)))
    revision, tokenizer = pickle.loads(record)
    return replace(config, revision=revision, tokenizer=tokenizer)


def pack(tensors: Mapping[str, Any]) -> dict[str, Packed]:
    import torch  # Whoever has tensors has torch.

    packed = {}
    for name, tensor in tensors.items():
        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        packed[name] = (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)
    return packed


def keeper(*, create: bool) -> Any:
    """Each run of Serve has its own, which ends with it."""
    name = f"{KEEPER}-{serve_id()}"
    if not create:
        return ray.get_actor(name, NAMESPACE)
    return Keeper.options(  # type: ignore[attr-defined]
        name=name,
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        runtime_env={"env_vars": ADOPTING},  # It asks the Hub as the replicas do.
    ).remote()


@ray.remote(num_cpus=0, resources=HEAD)
class Keeper:
    """Owns the tensors, and runs updates one at a time, also if their client goes away."""

    async def __init__(self) -> None:  # type: ignore[misc]
        # Ranks import this module, and need no Serve.
        from cluster.routing.directory import Directory

        self._directory = Directory()
        self._lock = asyncio.Lock()
        self._tensors: dict[str, dict[str, ray.ObjectRef]] = {}
        self._retired: set[str] = set()
        self._owners: dict[str, tuple[str, str | None]] = {}  # By key: origin and code version.
        self._controller = await asyncio.to_thread(serve_controller)
        self._sweeping = asyncio.create_task(self._sweep())

    async def tensors(self, key: str) -> dict[str, ray.ObjectRef]:
        return self._tensors[key]

    async def retired(self) -> set[str]:
        return self._retired

    async def update(self, name: str, weights: str | dict[str, Packed]) -> int:
        """One replica tries the weights and records them. The rest follow, or are replaced."""
        async with self._lock:
            await self._directory.loaded()
            model = self._directory.find(name)
            first = await model.acquire()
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
            calls = [member.call("catch_up") for member in model.members.values()]
            await asyncio.gather(*calls, return_exceptions=True)
            if old.tensors:
                self._retired.add(old.tensors)
                self._free(old.tensors)
            return new.number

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
            self._owners.pop(key, None)

    def _follow(self, old: Version, weights: str | dict[str, Packed]) -> Version:
        number = old.number + 1
        if isinstance(weights, str):
            try:  # For a client that can't reach the Hub itself.
                return Version(number, pin_newest(weights), number, origin=old.origin)
            except StartupError as error:
                raise RequestError(str(error), "weights") from None
        if old.tensors and old.tensors not in self._tensors:
            raise RequestError("earlier tensors are lost; give a whole checkpoint", "weights")
        key = uuid.uuid4().hex
        earlier = self._tensors[old.tensors] if old.tensors else {}
        self._tensors[key] = earlier | {name: ray.put(data) for name, data in weights.items()}
        return replace(old, number=number, tensors=key)
