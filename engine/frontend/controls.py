"""The calls by which a trainer steers an engine, under vLLM's names. Each is one `Command`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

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
    ResetPrefixCache,
    Resume,
    StartUpdate,
)
from engine.protocol.transfers import Rendezvous


class WeightControls(ABC):
    def update_weights(self, weights: Any) -> int:
        """Load a folder, a Hub name, or tensors by their checkpoint names; returns the version.

        `{"update_info": ...}` is one bucket of the open update instead.
        """
        if is_transfer(weights):
            return self._control(Bucket.read(weights))
        return self._update(weights)

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> None:
        self._control(ResetPrefixCache(reset_running_requests))

    def get_world_size(self) -> int:
        """How many ranks a trainer's group must have room for."""
        return self._control(Inspect()).ranks

    def get_weight_version(self) -> str:
        """What `finish_weight_update` was given, or else the version's number."""
        return self._control(Inspect()).label

    def init_weight_transfer_engine(self, request: Any) -> None:
        """Join the trainer's group that `{"init_info": ...}` describes."""
        self._control(JoinGroup(Rendezvous.read(request)))

    def shutdown_weight_transfer_engine(self) -> None:
        self._control(LeaveGroup())

    def start_weight_update(self) -> None:
        """Running requests end first, unless they are paused. None runs until the update's end."""
        self._control(StartUpdate())

    def finish_weight_update(self, weight_version: str | None = None) -> int:
        """Commit the open update; returns the version."""
        return self._control(FinishUpdate(weight_version))

    def abort_weight_update(self) -> None:
        self._control(AbandonUpdate())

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
