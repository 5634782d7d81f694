"""Runs the stored batches one at a time, oldest first, and resumes them after a restart."""

import asyncio
import fcntl
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec

from engine.api.batches.file import Answer, BatchError, BatchFile, Row, UnavailableError
from engine.api.batches.store import BatchStore, Record, write_whole
from engine.api.errors import ApiError
from engine.api.limits import MAX_UNFINISHED_BATCHES

log = logging.getLogger("quire.api")

_ENDED = ("completed", "failed", "cancelled")
_TICK_SECONDS = 0.5

Served = Callable[[], dict[str, str]]  # The checkpoint that each served name stands for now.


class BatchQueue:
    """Only the holder of a batch's lock writes its record, so a cancel is a file beside it."""

    def __init__(self, store: BatchStore, answer: Answer, served: Served, concurrency: int) -> None:
        self._store = store
        self._batches = store.batches
        self._answer = answer
        self._served = served
        self._concurrency = concurrency
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def resume(self) -> None:
        for id in self._batches.ids():
            try:
                if self._batches.read(id)["status"] not in _ENDED:
                    self._start(id)
            except ValueError:
                log.error("the record of %s is damaged, so it is not resumed", id)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def create(self, fields: Record) -> Record:
        """`fields` are those of the client's request."""
        file_id = fields["input_file_id"]
        if self._store.files.read(file_id)["purpose"] != "batch":
            raise ApiError(400, f"{file_id} holds results, not requests", "input_file_id")
        if len(self._tasks) >= MAX_UNFINISHED_BATCHES:
            raise ApiError(429, f"{len(self._tasks)} batches are unfinished; wait for one to end")
        id = self._batches.new_id()
        # A second name for the content, so that deleting the file doesn't harm the batch.
        os.link(self._store.files.path(file_id, "content"), self._batches.path(id, "input"))
        write_whole(self._batches.path(id, "models"), [msgspec.json.encode(self._served())])
        record = fields | {
            "id": id,
            "object": "batch",
            "status": "validating",
            "created_at": int(time.time()),
            "request_counts": {"total": 0, "completed": 0, "failed": 0},
            **dict.fromkeys(["errors", "output_file_id", "error_file_id", "expires_at"]),
        }
        self._batches.write(record)
        self._start(id)
        return record

    def read(self, id: str) -> Record:
        record = self._batches.read(id)
        with suppress(FileNotFoundError):
            record["cancelling_at"] = int(self._batches.path(id, "cancel").stat().st_mtime)
            if record["status"] not in _ENDED:
                record["status"] = "cancelling"
        return record

    def cancel(self, id: str) -> Record:
        status = self.read(id)["status"]
        if status in ("completed", "failed"):
            raise ApiError(400, f"{id} has {status}, so it can't be cancelled")
        if status not in ("cancelling", "cancelled"):
            self._batches.path(id, "cancel").touch()
        return self.read(id)

    def _start(self, id: str) -> None:
        task = asyncio.create_task(self._see_through(id))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _see_through(self, id: str) -> None:
        with open(self._batches.path(id, "lock"), "w") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:  # Another process has it, and may yet die.
                    await asyncio.sleep(_TICK_SECONDS)
            record = self._batches.read(id)
            if record["status"] in _ENDED:
                return
            try:
                status = await self._run_until_cancelled(record)
            except Exception as error:
                log.error("%s failed: %s", id, error, exc_info=not isinstance(error, BatchError))
                # The server's paths are no business of the client's.
                message = str(error).replace(str(self._batches.path(id, "input")), "the input file")
                status = "failed"
                record["errors"] = _errors("batch_failed", message)
            await asyncio.to_thread(self._publish, record, status)

    async def _run_until_cancelled(self, record: Record) -> str:
        cancel = self._batches.path(record["id"], "cancel")
        running = asyncio.create_task(self._run(record))
        try:
            while not (running.done() or cancel.exists()):
                await asyncio.wait([running], timeout=_TICK_SECONDS)
        finally:
            running.cancel()
            await asyncio.wait([running])
        if running.cancelled():
            return "cancelled"
        running.result()
        return "completed"

    async def _run(self, record: Record) -> None:
        paths = [self._batches.path(record["id"], suffix) for suffix in ("input", "results")]
        await self._await_models(record)
        async with self._turn:
            job = await asyncio.to_thread(BatchFile, *paths, urls=[record["endpoint"]])
            record["status"] = "in_progress"
            record.setdefault("in_progress_at", int(time.time()))
            reporting = asyncio.create_task(self._report(record, job))
            try:
                while job.remaining:
                    with suppress(UnavailableError):  # The model may come back; the batch waits.
                        await job.run(self._answer, concurrency=self._concurrency, progress=False)
            finally:
                reporting.cancel()
                record["request_counts"] = _counts(job)
                await asyncio.to_thread(job.close)

    async def _await_models(self, record: Record) -> None:
        """A server with other models must not finish a batch. Later batches pass it meanwhile."""
        wanted = msgspec.json.decode(self._batches.path(record["id"], "models").read_bytes())
        while missing := [name for name in wanted if self._served().get(name) != wanted[name]]:
            message = f"waiting until {', '.join(missing)} is served from the same checkpoint again"
            if record["errors"] != (errors := _errors("model_unavailable", message)):
                log.warning("%s is %s", record["id"], message)
                record["errors"] = errors
                self._batches.write(record)
            await asyncio.sleep(_TICK_SECONDS)
        if record["errors"]:
            record["errors"] = None
            self._batches.write(record)

    async def _report(self, record: Record, job: BatchFile) -> None:
        while True:
            if record["request_counts"] != _counts(job):
                record["request_counts"] = _counts(job)
                self._batches.write(record)
            await asyncio.sleep(2 * _TICK_SECONDS)

    def _publish(self, record: Record, status: str) -> None:
        """Turns the results so far into files. Doing it twice gives the same files."""
        id = record["id"]
        for kind, is_error in (("output", False), ("error", True)):
            if any(self._rows(id, is_error)):
                # The batch's own digits, the last one changed for the error file.
                file_id = f"file-{id[-32:-1]}{(int(id[-1], 16) + is_error) % 16:x}"
                name = f"{id}_{kind}.jsonl"
                self._store.add_file(file_id, name, "batch_output", self._rows(id, is_error))
                record[f"{kind}_file_id"] = file_id
        self._batches.write(record | {"status": status, f"{status}_at": int(time.time())})
        for suffix in ("input", "models", "results", "lock"):
            self._batches.path(id, suffix).unlink(missing_ok=True)

    def _rows(self, id: str, is_error: bool) -> Iterator[bytes]:
        with suppress(FileNotFoundError), open(self._batches.path(id, "results"), "rb") as file:
            for row in file:
                is_whole = row.endswith(b"\n")
                if is_whole and bool(msgspec.json.decode(row, type=Row).error) == is_error:
                    yield row


def _errors(code: str, message: str) -> Record:
    return {"object": "list", "data": [{"code": code, "message": message}]}


def _counts(job: BatchFile) -> dict[str, int]:
    return {"total": job.total, "completed": job.completed, "failed": job.failed}
