"""Decides which stored batches this process runs: one for each tenant at a time, oldest first.

The folder is the queue. Every process looks through it for batches that nobody holds, so starting
a batch, resuming after a restart and taking over from a dead server are one thing.
"""

import asyncio
import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import msgspec

from engine.api.batches.attempt import Attempt, errors
from engine.api.batches.disk import is_disk_full, write_whole
from engine.api.batches.errors import DiskFullError
from engine.api.batches.pins import Aliases, ModelChangedError, Served, is_served
from engine.api.batches.store import ENDED, BatchFolder, BatchStore, Record, Unfinished
from engine.api.errors import ApiError
from engine.api.limits import MAX_UNFINISHED_BATCHES

log = logging.getLogger("quire.api")

_LOOK_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 30

# (url, body, tenant) to (status, body).
TenantAnswer = Callable[[str, bytes, str], Awaitable[tuple[int, bytes]]]


class _Running(NamedTuple):
    tenant: str
    attempt: Attempt
    task: asyncio.Task[None]


class _Setback(NamedTuple):
    """Why this process leaves a batch alone for now. Later batches pass it meanwhile."""

    cause: str
    until: float = 0
    model: tuple[str, str] | None = None  # The name and the checkpoint that it waits for.
    lacks_room: bool = False


class BatchQueue:
    """Only the process that runs a batch writes its record, so a cancel is a file beside it."""

    def __init__(
        self,
        folder: BatchFolder,
        answer: TenantAnswer,
        served: Served,
        concurrency: int,
        aliases: Aliases,
    ) -> None:
        self._folder = folder
        self._answer = answer
        self._served = served
        self._aliases = aliases
        self._concurrency = concurrency
        self._running: dict[str, _Running] = {}
        self._setbacks: dict[str, _Setback] = {}
        self._changed = asyncio.Event()
        self._creating = threading.Lock()
        self._reading = asyncio.Lock()  # One input at a time: a line can take ten times its size.

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """On leaving, every answered line has its row, and the batches are free for others."""
        watching = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            watching.cancel()
            await asyncio.wait([watching])
            tasks = [running.task for running in self._running.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def create(self, tenant: str, fields: Record) -> Record:
        """`fields` are those of the client's request."""
        store = self._folder.store(tenant)
        models = {name: at for name, at in self._served().items() if name not in self._aliases()}
        record = await asyncio.to_thread(self._create, store, fields, models)
        self._changed.set()
        return record

    async def cancel(self, tenant: str, id: str) -> Record:
        record = await asyncio.to_thread(self._cancel, tenant, id)
        self._changed.set()
        return record

    def read(self, tenant: str, id: str) -> Record:
        """It blocks, and any thread may call it."""
        batches = self._folder.store(tenant).batches
        record = batches.read(id)
        is_unfinished = record["status"] not in ENDED
        with suppress(FileNotFoundError):
            record["cancelling_at"] = int(batches.path(id, "cancel").stat().st_mtime)
            if is_unfinished:
                record["status"] = "cancelling"
        if is_unfinished and self._lacks_room(id):  # A full disk takes no record that says so.
            record["errors"] = errors("disk_full", "waiting for room on the server's disk")
        return record

    def _lacks_room(self, id: str) -> bool:
        if running := self._running.get(id):
            return running.attempt.lacks_room
        setback = self._setbacks.get(id)
        return setback is not None and setback.lacks_room

    def _create(self, store: BatchStore, fields: Record, served: dict[str, str]) -> Record:
        batches = store.batches
        file_id = fields["input_file_id"]
        if store.files.read(file_id)["purpose"] != "batch":
            raise ApiError(400, f"{file_id} holds results, not requests", "input_file_id")
        with self._creating:
            if (count := len(batches.ids("input"))) >= MAX_UNFINISHED_BATCHES:
                raise ApiError(429, f"{count} batches are unfinished; wait for one to end")
            id = batches.new_id()
            record = fields | {
                "id": id,
                "object": "batch",
                "status": "validating",
                "created_at": int(time.time()),
                "request_counts": {"total": 0, "completed": 0, "failed": 0},
                **dict.fromkeys(["errors", "output_file_id", "error_file_id", "expires_at"]),
            }
            try:
                # A second name for the content, so that deleting the file doesn't harm the batch.
                os.link(store.files.path(file_id, "content"), batches.path(id, "input"))
                write_whole(batches.path(id, "models"), [msgspec.json.encode(served)])
                return batches.write(record)
            except OSError:
                for suffix in ("input", "models"):
                    batches.path(id, suffix).unlink(missing_ok=True)
                raise

    def _cancel(self, tenant: str, id: str) -> Record:
        status = self.read(tenant, id)["status"]
        if status in ("completed", "failed"):
            raise ApiError(400, f"{id} has {status}, so it can't be cancelled")
        if status not in ("cancelling", "cancelled"):
            self._folder.store(tenant).batches.path(id, "cancel").touch()
        return self.read(tenant, id)

    async def _watch(self) -> None:
        while True:
            self._changed.clear()
            try:
                unfinished = await asyncio.to_thread(self._folder.unfinished)
            except OSError as error:
                log.error("can't look through the batch folder: %s", error)
                await asyncio.sleep(_LONGEST_PAUSE_SECONDS)
                continue
            for id in self._setbacks.keys() - {batch.id for batch in unfinished}:
                del self._setbacks[id]
            await self._tend(unfinished)
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    await self._changed.wait()

    async def _tend(self, unfinished: list[Unfinished]) -> None:
        # Taken once, or a batch that ends meanwhile would give its turn to any but the oldest.
        busy = {running.tenant for running in self._running.values()}
        for batch in unfinished:
            has_turn = batch.is_cancelled or batch.tenant not in busy
            if batch.id not in self._running and has_turn and self._is_ready(batch):
                await self._start(batch)
            if running := self._running.get(batch.id):
                busy.add(batch.tenant)
                if batch.is_cancelled:
                    running.attempt.cancel()

    def _is_ready(self, batch: Unfinished) -> bool:
        if (setback := self._setbacks.get(batch.id)) is None:
            return True
        if setback.model:
            return batch.is_cancelled or is_served(self._served, *setback.model)
        return time.monotonic() >= setback.until

    async def _start(self, batch: Unfinished) -> None:
        def answer(url: str, body: bytes) -> Awaitable[tuple[int, bytes]]:
            return self._answer(url, body, batch.tenant)

        store = self._folder.store(batch.tenant)
        attempt = Attempt(store, batch.id, answer, self._served, self._concurrency, self._reading)
        try:
            if await attempt.claim():
                task = asyncio.create_task(self._finish(batch.id, attempt))
                self._running[batch.id] = _Running(batch.tenant, attempt, task)
        except OSError as error:
            self._set_back(batch.id, error, seconds_spent=0)

    async def _finish(self, id: str, attempt: Attempt) -> None:
        start = time.monotonic()
        try:
            await attempt.finish()
        except Exception as error:
            self._set_back(id, error, time.monotonic() - start)
        finally:
            del self._running[id]
            self._changed.set()

    def _set_back(self, id: str, error: Exception, seconds_spent: float) -> None:
        if isinstance(error, ModelChangedError):
            setback = _Setback(str(error), model=(error.name, error.checkpoint))
        else:
            # An attempt reads the whole input, so a large batch tries less often.
            pause = min(max(_LOOK_SECONDS, 4 * seconds_spent), _LONGEST_PAUSE_SECONDS)
            lacks_room = isinstance(error, DiskFullError) or is_disk_full(error)
            setback = _Setback(str(error), time.monotonic() + pause, lacks_room=lacks_room)
        if id not in self._setbacks or self._setbacks[id].cause != setback.cause:
            log.warning("%s can't go on for now: %s", id, setback.cause)
        self._setbacks[id] = setback
