"""Holds each model that a batch's lines name to one checkpoint, from the first row to the last."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from engine.api.batches.disk import is_disk_full, write_whole
from engine.api.batches.errors import BatchError, DiskFullError
from engine.api.batches.retries import Answer
from engine.api.errors import ApiError, unknown_model
from engine.models.checkpoint.hub import split_pin
from engine.models.checkpoint.source import is_same_checkpoint

Served = Callable[[], dict[str, str]]  # The checkpoint that each served name stands for now.
Aliases = Callable[[], Collection[str]]  # Those names that are not the first of their model.


class ModelChangedError(BatchError):
    """A line needs a model that is gone, or has other weights."""

    def __init__(self, name: str, checkpoint: str) -> None:
        _, commit = split_pin(checkpoint)  # A folder's path is not for clients to see.
        which = f", with revision {commit}" if commit else ""
        super().__init__(f"waiting until {name} is served from the same checkpoint again{which}")
        self.name = name
        self.checkpoint = checkpoint


class _Naming(msgspec.Struct):
    model: str | None = None


class Pins:
    """An `answer` that checks every line's own model, so no other model matters to the batch.

    `first` lists the models at the batch's creation. Any other joins `added` when a line uses it.
    """

    def __init__(self, first: Path, added: Path, answer: Answer, served: Served) -> None:
        self._answer = answer
        self._served = served
        self._first: dict[str, str] = msgspec.json.decode(first.read_bytes())
        self._added: dict[str, str] = {}
        with suppress(FileNotFoundError):
            self._added = msgspec.json.decode(added.read_bytes())
        self._added_path = added
        self._adding = asyncio.Lock()

    async def answer(self, url: str, body: bytes) -> tuple[int, bytes]:
        """Raises ModelChangedError."""
        try:
            name = msgspec.json.decode(body, type=_Naming).model
        except (ValueError, RecursionError):  # The server will say what is wrong with it.
            return await self._answer(url, body)
        known = self._first or self._added or self._served()
        if not self._served():  # The server is starting or stopping.
            return _refusal(ApiError(503, "no model is deployed"))
        if not name:
            if len(known) > 1:
                return _refusal(ApiError(400, f"name a model: one of {', '.join(known)}", "model"))
            (name,) = known
            body = _with_model(body, name)  # The server may have more than one by now.
        checkpoint = self._first.get(name) or self._added.get(name) or await self._add(name)
        if checkpoint is None:
            return _refusal(unknown_model(name, list(known)))
        self._check(name, checkpoint)
        result = await self._answer(url, body)
        self._check(name, checkpoint)  # The line may have waited through a change.
        return result

    async def _add(self, name: str) -> str | None:
        async with self._adding:
            if name not in self._added and (checkpoint := self._served().get(name)):
                added = self._added | {name: checkpoint}
                content = [msgspec.json.encode(added)]
                try:
                    await asyncio.to_thread(write_whole, self._added_path, content)
                except OSError as error:
                    kind = DiskFullError if is_disk_full(error) else BatchError
                    raise kind(f"can't record the model {name}: {error.strerror}") from None
                self._added = added
        return self._added.get(name)

    def _check(self, name: str, checkpoint: str) -> None:
        if not is_served(self._served, name, checkpoint):
            raise ModelChangedError(name, checkpoint)


def is_served(served: Served, name: str, checkpoint: str) -> bool:
    current = served().get(name)
    return current is not None and is_same_checkpoint(current, checkpoint)


def _with_model(body: bytes, name: str) -> bytes:
    """`body` is a JSON object. The field goes last, where it overrides a null."""
    opening = body.rstrip().removesuffix(b"}").rstrip()
    comma = b"" if opening.endswith(b"{") else b","
    return b'%b%b"model":%b}' % (opening, comma, msgspec.json.encode(name))


def _refusal(error: ApiError) -> tuple[int, bytes]:
    return error.status, error.body
