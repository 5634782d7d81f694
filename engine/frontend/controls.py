"""The calls by which a trainer steers an engine, under vLLM's names. Each is one `Command`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from engine.errors import RequestError
from engine.frontend.new_weights import is_transfer
from engine.protocol.commands import (
    AbandonUpdate,
    AbortRequests,
    Bucket,
    Command,
    FinishUpdate,
    Inspect,
    JoinGroup,
    LeaveGroup,
    Pause,
    PauseMode,
    ReloadWeights,
    ResetPrefixCache,
    Resume,
    Sleep,
    StartUpdate,
    WakeUp,
)
from engine.protocol.transfers import Rendezvous


def rpc_command(method: Any) -> Command:
    """The one use of vLLM's `collective_rpc` that names no code of its own workers."""
    if method != "reload_weights":
        raise RequestError(f"the only method is 'reload_weights'; got {method!r:.60}", "method")
    return ReloadWeights()


class WeightControls(ABC):
    """A `trainer_id` keeps other trainers' calls out of an update. Give it to all or to none."""

    def update_weights(self, weights: Any, *, trainer_id: str | None = None) -> int:
        """Load a folder, a Hub name, or tensors by their checkpoint names; returns the version.

        `{"update_info": ...}` is one bucket of the open update instead.
        """
        if is_transfer(weights):
            return self._control(Bucket.read(weights, trainer_id))
        return self._update(weights)

    def reload_weights(self) -> None:
        """Read this version's checkpoint again, as after a sleep at level 2."""
        self._control(ReloadWeights())

    def collective_rpc(self, method: str) -> None:
        self._control(rpc_command(method))

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Give the memory back. Level 1 keeps the weights on the host, and level 2 drops them."""
        self._control(Sleep(level, mode))

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Take the memory of "weights", of "kv_cache", or by default of both."""
        self._control(WakeUp.of(tags))

    def is_sleeping(self) -> bool:
        return bool(self._control(Inspect()).asleep)

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> None:
        self._control(ResetPrefixCache(reset_running_requests))

    def get_world_size(self) -> int:
        """How many ranks a trainer's group must have room for."""
        return self._control(Inspect()).ranks

    def get_weight_version(self) -> str:
        """What `finish_weight_update` was given, or else the version's number."""
        return self._control(Inspect()).label

    def init_weight_transfer_engine(self, request: Any, *, trainer_id: str | None = None) -> None:
        """Join the trainer's group that `{"init_info": ...}` describes."""
        self._control(JoinGroup(Rendezvous.read(request), trainer_id=trainer_id))

    def shutdown_weight_transfer_engine(self) -> None:
        self._control(LeaveGroup())

    def start_weight_update(self, *, trainer_id: str | None = None) -> None:
        """Running requests end first, unless they are paused. None runs until the update's end."""
        self._control(StartUpdate(trainer_id=trainer_id))

    def finish_weight_update(
        self, weight_version: str | None = None, *, trainer_id: str | None = None
    ) -> int:
        """Commit the open update; returns the version."""
        return self._control(FinishUpdate(weight_version, trainer_id=trainer_id))

    def abort_weight_update(self, *, trainer_id: str | None = None) -> None:
        self._control(AbandonUpdate(trainer_id=trainer_id))

    @abstractmethod
    def _control(self, command: Command) -> Any: ...

    @abstractmethod
    def _update(self, weights: Any) -> int:
        """A whole update in one call."""


class Controls(WeightControls):
    """For an engine whose requests run while its caller does something else."""

    def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Running requests are aborted, waited for, or kept. New ones wait."""
        self._control(Pause(mode, clear_cache))

    def resume_generation(self) -> None:
        self._control(Resume())

    def is_paused(self) -> bool:
        return self._control(Inspect()).is_paused

    def abort(self, request_id: str | Iterable[str]) -> int:
        """End requests with what they have so far. Returns how many were found."""
        return self._control(AbortRequests.of(request_id))
