"""One process's attempt to bring a stored batch to its end."""

import asyncio
import fcntl
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

import msgspec

from engine.api.batches.disk import is_disk_full
from engine.api.batches.errors import BatchError, DiskFullError
from engine.api.batches.file import BatchFile, Row
from engine.api.batches.pins import ModelChangedError, Pins, Served
from engine.api.batches.retries import Answer
from engine.api.batches.store import ENDED, BatchStore, Record

T = TypeVar("T")
log = logging.getLogger("quire.api")

_REPORT_SECONDS = 0.5
# The input goes last: while it is there, some process will come to clear up.
_WORK_FILES = ("models", "added-models", "results", "lock", "input")


class Attempt:
    """Only the holder of a batch's lock writes its record and results.

    However an attempt ends, the folder holds all that the next one needs, in any process.
    """

    def __init__(
        self,
        store: BatchStore,
        id: str,
        answer: Answer,
        served: Served,
        concurrency: int,
        reading: asyncio.Lock,
    ) -> None:
        self._reading = reading
        self._store = store
        self._id = id
        self._path = partial(store.batches.path, id)
        self._answer = answer
        self._served = served
        self._concurrency = concurrency
        # One thread keeps the disk's work in order, so the lock outlasts every write.
        self._disk = ThreadPoolExecutor(1, "quire-batch")
        self._lock = ExitStack()
        self._files = ExitStack()
        self._abandoned = threading.Event()
        self._cancelled = asyncio.Event()
        self._record: Record = {}
        self._saved: Record = {}
        self._job: BatchFile | None = None

    @property
    def lacks_room(self) -> bool:
        return self._job is not None and self._job.lacks_room

    async def claim(self) -> bool:
        """Takes the lock, unless another process has it. One that dies lets go of it."""
        return await self._on_disk(self._take_lock)

    def cancel(self) -> None:
        self._cancelled.set()

    async def finish(self) -> None:
        """Ends the claimed batch, or raises what keeps it from ending now, and lets go of it."""
        try:
            self._saved = await self._on_disk(self._store.batches.read, self._id)
            self._record = dict(self._saved)
            if self._record["status"] not in ENDED:
                status = await self._outcome()
                await self._on_disk(self._publish, status)
            await self._on_disk(self._clear_up)
        finally:
            await asyncio.shield(self._on_disk(self._lock.close))
            self._disk.shutdown(wait=False)

    async def _outcome(self) -> str:
        self._record["errors"] = None
        try:
            return await self._run_until_cancelled()
        except ModelChangedError as error:
            self._record["errors"] = errors("model_unavailable", str(error))
            await self._save()
            raise
        except Exception as error:
            if isinstance(error, DiskFullError) or is_disk_full(error):
                raise DiskFullError(str(error)) from None
            log.error("%s failed: %s", self._id, error, exc_info=not isinstance(error, BatchError))
            # The server's paths are no business of the client's.
            message = str(error).replace(str(self._path("input")), "the input file")
            self._record["errors"] = errors("batch_failed", message)
            return "failed"

    async def _run_until_cancelled(self) -> str:
        if self._cancelled.is_set():
            return "cancelled"
        running = asyncio.create_task(self._run())
        cancelled = asyncio.create_task(self._cancelled.wait())
        try:
            while not (running.done() or cancelled.done()):
                await asyncio.wait(
                    [running, cancelled],
                    timeout=_REPORT_SECONDS,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                if self._job:
                    await self._save()
        finally:
            self._abandoned.set()
            running.cancel()
            cancelled.cancel()
            await asyncio.wait([running, cancelled])
            await asyncio.shield(self._on_disk(self._files.close))
        if running.cancelled():
            return "cancelled"
        running.result()
        return "completed"

    async def _run(self) -> None:
        paths = self._path("models"), self._path("added-models")
        pins = await self._on_disk(Pins, *paths, self._answer, self._served)
        async with self._reading:
            job = self._job = await self._on_disk(self._open)
        self._record["status"] = "in_progress"
        self._record.setdefault("in_progress_at", int(time.time()))
        self._record["request_counts"] = _counts(job)
        await job.run(pins.answer, concurrency=self._concurrency, progress=False, patient=True)

    async def _save(self) -> None:
        """Shows the progress. The rows are what counts, so a record that lags does no harm."""
        if self._job:
            self._record["request_counts"] = _counts(self._job)
        if self._record != self._saved:
            with suppress(OSError):
                self._saved = await self._on_disk(self._store.batches.write, dict(self._record))

    def _on_disk(self, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._disk, work, *arguments)

    def _take_lock(self) -> bool:
        with ExitStack() as stack:
            lock = stack.enter_context(open(self._path("lock"), "w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            self._lock = stack.pop_all()
        return True

    def _open(self) -> BatchFile:
        urls = [self._record["endpoint"]]
        paths = self._path("input"), self._path("results")
        return self._files.enter_context(BatchFile(*paths, urls=urls, abandoned=self._abandoned))

    def _publish(self, status: str) -> None:
        """Turns the results so far into files. Doing it twice gives the same files."""
        id = self._id
        record: Record = self._record | {"status": status, f"{status}_at": int(time.time())}
        counts = record["request_counts"] = dict(record["request_counts"])
        for kind, count, is_error in (("output", "completed", False), ("error", "failed", True)):
            counts[count] = sum(1 for _ in self._rows(is_error))
            if counts[count]:
                # The batch's own digits, the last one changed for the error file.
                file_id = f"file-{id[-32:-1]}{(int(id[-1], 16) + is_error) % 16:x}"
                name = f"{id}_{kind}.jsonl"
                self._store.add_file(file_id, name, "batch_output", self._rows(is_error))
                record[f"{kind}_file_id"] = file_id
        self._store.batches.write(record)

    def _rows(self, is_error: bool) -> Iterator[bytes]:
        with suppress(FileNotFoundError), open(self._path("results"), "rb") as file:
            for row in file:
                is_whole = row.endswith(b"\n")
                if is_whole and bool(msgspec.json.decode(row, type=Row).error) == is_error:
                    yield row

    def _clear_up(self) -> None:
        for suffix in _WORK_FILES:
            self._path(suffix).unlink(missing_ok=True)


def errors(code: str, message: str) -> Record:
    """A batch's `errors` field."""
    return {"object": "list", "data": [{"code": code, "message": message}]}


def _counts(job: BatchFile) -> dict[str, int]:
    return {"total": job.total, "completed": job.completed, "failed": job.failed}
