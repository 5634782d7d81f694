"""What a front end sends to its driver's process, and the reports that come back."""

from dataclasses import dataclass

import msgspec

from engine.protocol.adapters import Roster
from engine.protocol.commands import Command, Standing
from engine.protocol.messages import Delta, Limits, Request, Stats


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
    value: Limits | Standing | Roster | int | None = None
    error: str | None = None
    refused: bool = False  # The error is the caller's.


class DriverReport(msgspec.Struct, array_like=True):
    deltas: list[Delta] = []
    stats: Stats | None = None
    answer: Answer | None = None
