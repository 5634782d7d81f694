"""The commands that steer an engine, and their answers.

A `Command` takes one road, `control`, from a client to the driver and on to the ranks. A new one is
a class here and a case wherever it has work to do.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args

import msgspec

from engine.errors import RequestError
from engine.protocol.adapters import Adapter, AdapterWeights
from engine.protocol.transfers import Rendezvous, Transfer

PauseMode = Literal["abort", "wait", "keep"]
REFUSED_ELSEWHERE = "another rank refused the weights"
WEIGHTS = "weights"
KV_CACHE = "kv_cache"
TAGS = WEIGHTS, KV_CACHE  # The parts of the ranks' memory that can sleep.
WEIGHTS_ASLEEP = "the weights are asleep; call wake_up(['weights']) first"


@dataclass(frozen=True)
class Command:
    overtakes: ClassVar[bool] = False  # It doesn't wait for the commands before it.

    @property
    def needs_idle(self) -> bool:
        """If so, it waits until no request is running, and later ones wait for it."""
        return False


@dataclass(frozen=True)
class UpdateWeights(Command):
    """A whole update at once, which is checked before it is copied. The answer is its version."""

    needs_idle = True

    weights: Any  # A folder or Hub name, or a mapping of names to tensors.
    version: int | None = None  # None counts up by one.
    keep: bool = True  # Whether replacement workers must get them too.
    kept_as: Any = None  # What those get instead: all tensors since the last checkpoint.
    missed: Sequence[str] = ()  # As in `MissUpdate`, with no request in between.

    @property
    def is_kept(self) -> bool:
        """A checkpoint's name costs nothing to keep."""
        return self.keep or not isinstance(self.weights, Mapping)


@dataclass(frozen=True)
class ReloadWeights(Command):
    """Load what a replacement rank would get. The version stays, so what nobody kept is owed."""

    needs_idle = True


@dataclass(frozen=True)
class Signed(Command):
    """Part of one trainer's update. Trainers that give no id can't be told apart."""

    trainer_id: str | None = field(default=None, kw_only=True)

    def check_is_from(self, trainer_id: str | None, what: str = "open update") -> None:
        if self.trainer_id != trainer_id:
            raise RequestError(
                f"the {what} is another trainer's; only one may send at a time", "trainer_id"
            )


@dataclass(frozen=True)
class StartUpdate(Signed):
    """Open an update of several buckets. No step runs until it is finished or abandoned."""

    needs_idle = True


@dataclass(frozen=True)
class Bucket(Signed):
    """Copy some tensors of the open update in place. A refusal abandons the update."""

    tensors: Transfer | dict[str, Any] | RequestError

    @classmethod
    def read(cls, request: Any, trainer_id: str | None = None) -> Self:
        """One that can't be read is sent all the same, or the update could commit without it."""
        try:
            return cls(Transfer.read(request), trainer_id=trainer_id)
        except RequestError as error:
            return cls(error, trainer_id=trainer_id)

    @property
    def may_be_broadcast(self) -> bool:
        if isinstance(self.tensors, Transfer):
            return self.tensors.ipc_handles is None
        return isinstance(self.tensors, RequestError)


@dataclass(frozen=True)
class FinishUpdate(Signed):
    """Commit the open update. The answer is its version."""

    label: str | None = None
    version: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.label, str | None) or not (self.label or "").isprintable():
            raise RequestError("weight_version must be printable text", "weight_version")


@dataclass(frozen=True)
class AbandonUpdate(Signed):
    """Without a trainer's id, it abandons anybody's."""

    reason: str = "its trainer gave it up"

    def covers(self, trainer_id: str | None) -> bool:
        return self.trainer_id in (None, trainer_id)


@dataclass(frozen=True)
class MissUpdate(Command):
    """A trainer sent these weights to other replicas only, so this one must wait for them."""

    needs_idle = True

    names: Sequence[str]


@dataclass(frozen=True)
class JoinGroup(Signed):
    """Leave any earlier group for this trainer's."""

    place: Rendezvous


@dataclass(frozen=True)
class LeaveGroup(Command):
    pass


@dataclass(frozen=True)
class Pause(Command):
    """Run no step until `Resume`."""

    mode: PauseMode = "abort"
    clear_cache: bool = True  # Then kept requests are computed again, too.

    def __post_init__(self) -> None:
        _check_one_of(get_args(PauseMode), self.mode, "mode")

    @property
    def needs_idle(self) -> bool:
        return self.mode == "wait"


@dataclass(frozen=True)
class Resume(Command):
    pass


@dataclass(frozen=True)
class Sleep(Command):
    """Give the ranks' memory back. Level 1 keeps the weights on the host, and level 2 doesn't."""

    level: int = 1
    mode: PauseMode = "abort"
    tags: tuple[str, ...] = TAGS

    def __post_init__(self) -> None:
        _check_one_of((1, 2), self.level, "level")
        _check_one_of(get_args(PauseMode), self.mode, "mode")

    @property
    def needs_idle(self) -> bool:
        return self.mode == "wait"

    @property
    def drops_weights(self) -> bool:
        return self.level == 2 and WEIGHTS in self.tags


@dataclass(frozen=True)
class WakeUp(Command):
    """No step runs until all tags are awake."""

    tags: tuple[str, ...] = TAGS

    @classmethod
    def of(cls, given: str | Iterable[str] | None) -> Self:
        tags = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if given is None or not tags:
            return cls()
        for tag in tags:
            _check_one_of(TAGS, tag, "tags")
        return cls(tuple(tag for tag in TAGS if tag in tags))


@dataclass(frozen=True)
class AbortRequests(Command):
    """End requests with their output so far. The answer is how many there were."""

    overtakes = True

    labels: frozenset[str] | None = None  # None is all.

    @classmethod
    def of(cls, given: str | Iterable[str]) -> Self:
        labels = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if not all(isinstance(label, str) for label in labels):
            raise RequestError("a request's id is a string", "request_id")
        return cls(frozenset(labels))  # type: ignore[arg-type]

    def covers(self, label: str | None) -> bool:
        return self.labels is None or label in self.labels


@dataclass(frozen=True)
class Inspect(Command):
    """The answer is a `Standing`."""

    overtakes = True

    with_names: bool = False


@dataclass(frozen=True)
class ResetPrefixCache(Command):
    """Forget every cached page."""

    running_too: bool = False  # Running requests are computed again.


@dataclass(frozen=True)
class LoadAdapter(Command):
    """Requests that arrived before a replacement end under the weights that they came for."""

    adapter: Adapter
    replaces: bool = False  # If not, other weights under its name or id are a refusal.


@dataclass(frozen=True)
class UnloadAdapter(Command):
    """Its requests end first, and new ones are refused. An unknown name is a refusal."""

    name: str


@dataclass(frozen=True)
class ListAdapters(Command):
    """The answer is a `Roster`, as it is to a load and an unload."""

    overtakes = True


@dataclass(frozen=True)
class HoldAdapter(Command):
    """From the driver to the ranks: keep your part of it in host memory, ready for a seat."""

    number: int  # No two loads in one driver have the same.
    weights: AdapterWeights


@dataclass(frozen=True)
class DropAdapter(Command):
    number: int


def _check_one_of(choices: Sequence[Any], given: Any, name: str) -> None:
    if given not in choices:
        wanted = ", ".join(map(str, choices))
        raise RequestError(f"{name} must be one of {wanted}; got {given!r:.40}", name)


class Standing(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """What a trainer may ask about an engine."""

    model: str
    dtype: str
    max_model_len: int
    logprobs_mode: str
    lora_config: dict[str, int] | None
    ranks: int
    replicas: int = 1  # `ranks` counts those of all.
    version: int  # Of the weights.
    label: str  # The trainer's name for it.
    is_paused: bool
    asleep: tuple[str, ...]  # Tags.
    sleep_level: int
    is_in_group: bool
    unkept: list[str]  # If names were asked for: the weights whose values only the ranks have.


class Receipt(NamedTuple):
    """The ranks' answer to a command."""

    written: list[str]  # Weights, by their names in a checkpoint.
    refusal: str | None = None  # Why they went no further.
