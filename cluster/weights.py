"""Updated weights: where they are kept, so that every replica and rank gets the same version."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import ray

from cluster.ray_support.core import (
    NAMESPACE,
    read_record,
    serve_id,
    settle_record,
    write_record,
)
from engine.config import EngineConfig
from engine.errors import RequestError
from engine.models.checkpoint.source import pin_commits
from engine.protocol.commands import Command, MissUpdate, UpdateWeights

KEEPER = "quire-weights"

Packed = tuple[str, tuple[int, ...], np.ndarray]  # A tensor without torch: dtype, shape, bytes.


@dataclass(frozen=True)
class StoredTensors(Mapping[str, Any]):
    """Named tensors in Ray's object store. Only the rank that reads them needs torch."""

    key: str
    only_latest: bool = False  # Those of the update that made the key, without earlier ones.

    @cached_property
    def _references(self) -> dict[str, ray.ObjectRef]:
        try:
            return ray.get(find_keeper().tensors.remote(self.key, self.only_latest))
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
    sent_number: int = 0  # The last since `path` that a trainer sent straight to the ranks.
    is_paused: bool = False
    asleep: tuple[str, ...] = ()  # Tags.
    sleep_level: int = 1

    def held_as(self, other: "Version") -> "Version":
        """These weights, with the pause and the sleep of `other`."""
        return replace(
            self, is_paused=other.is_paused, asleep=other.asleep, sleep_level=other.sleep_level
        )

    def steps_from(self, number: int) -> Iterator[Command]:
        """What brings a replica from version `number` to this one, or as near as it can get."""
        if self.path and self.path_number > number:
            yield UpdateWeights(self.path, self.path_number)
            number = self.path_number
        if number >= self.number:
            return
        is_next = number + 1 == self.number != self.sent_number
        missed = read_unkept(self.origin) if self.sent_number and not is_next else []
        if self.tensors:
            news = StoredTensors(self.tensors, only_latest=is_next)
            whole = StoredTensors(self.tensors)
            yield UpdateWeights(news, self.number, kept_as=whole, missed=missed)
        else:
            yield MissUpdate(missed)


def read_version(origin: str) -> Version:
    """`origin` names one deployment of a model, so a new one starts from its own checkpoint."""
    record = read_record(origin)
    return replace(pickle.loads(record) if record else Version(), origin=origin)


def write_version(origin: str, version: Version) -> None:
    write_record(origin, pickle.dumps(version))


def read_unkept(origin: str) -> list[str]:
    record = read_record(f"{origin}-unkept")
    assert record is not None
    return pickle.loads(record)


def write_unkept(origin: str, names: list[str]) -> None:
    """The weights whose values only the running ranks have. Write it before its version."""
    write_record(f"{origin}-unkept", pickle.dumps(names))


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


def keeper_name() -> str:
    """Each run of Serve has its own keeper, which ends with it."""
    return f"{KEEPER}-{serve_id()}"


def find_keeper() -> Any:
    """Raises ValueError if there is none."""
    return ray.get_actor(keeper_name(), NAMESPACE)
