"""What a front end tells its driver, and what the driver answers.

A `Command` takes one road, `control`, from a client to the driver and on to the ranks. A new one is
a class here and a case wherever it has work to do.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from engine.protocol.messages import Delta, Limits, Request, Stats


@dataclass(frozen=True)
class Command:
    # If so, it waits until the running requests have ended, and later ones wait for it.
    needs_idle: ClassVar[bool] = False


@dataclass(frozen=True)
class UpdateWeights(Command):
    """Copy new weights in place. The answer is their version."""

    needs_idle = True

    weights: Any  # A folder or Hub name, or a mapping of names to tensors.
    version: int | None = None  # None counts up by one.
    keep: bool = True  # Whether replacement workers must get them too.


@dataclass(frozen=True)
class ResetPrefixCache(Command):
    """Forget every cached page."""


@dataclass(frozen=True)
class Submit:
    requests: list[Request]


@dataclass(frozen=True)
class Abort:
    request_ids: set[str]


@dataclass(frozen=True)
class Control:
    """A command, and the number that its `Answer` will carry."""

    number: int
    command: Command


@dataclass(frozen=True)
class Close:
    """Stop the workers and end."""


Order = Submit | Abort | Control | Close
STARTED = 0  # The number of the answer to the start itself, which holds the `Limits`.


class Answer(msgspec.Struct, array_like=True):
    number: int
    value: Limits | int | None = None
    error: str | None = None
    refused: bool = False  # The error is the caller's.


class DriverReport(msgspec.Struct, array_like=True):
    deltas: list[Delta] = []
    stats: Stats | None = None
    answer: Answer | None = None
