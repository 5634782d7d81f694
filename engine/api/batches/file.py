"""Answers a file of requests into a file of results, and goes on after a kill.

A row's id holds the input's identity and the request's place in it, so the output alone says what
is done and whose it is.
"""

import asyncio
import fcntl
import os
import shutil
import sqlite3
import sys
import threading
import uuid
from collections.abc import AsyncGenerator, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Self

import msgspec
from tqdm import tqdm

from engine.api.batches.disk import is_disk_full
from engine.api.batches.errors import BatchError, DiskFullError
from engine.api.batches.input import BatchInput, InputLine
from engine.api.batches.retries import (
    Answer,
    answered,
    error_cause,
)
from engine.api.endpoints import BATCH_URLS

_FULL_DISK_SECONDS = 1
_RUNNING_BYTES = 64 * 2**20  # No line starts while those that run have this much in their bodies.


class Row(msgspec.Struct):
    """What is read back from a result."""

    id: str
    error: dict[str, Any] | None


class BatchFile:
    """One job, as a context manager. Opening it checks both files and needs no engine.

    "-" is standard input or output. `model` joins the input's identity, so that one output never
    mixes two models' results. Another thread may set `abandoned` to end a long opening.
    """

    def __init__(
        self,
        source: str | Path,
        target: str | Path,
        *,
        model: str | None = None,
        urls: Collection[str] = BATCH_URLS,
        abandoned: threading.Event | None = None,
    ) -> None:
        self.completed = self.failed = 0
        self.lacks_room = False  # Whether a patient run is waiting for the disk.
        # One thread does all of a run's reading and writing, in order and off the event loop.
        self._disk = ThreadPoolExecutor(1, "quire-batch-file")
        self._target = Path(target)
        # /dev/stdout may lead to a regular file, which is still not ours to resume or replace.
        is_stream = str(target).startswith(("/dev/std", "/dev/fd/", "/proc/")) or str(target) == "-"
        self._is_regular = not is_stream and (self._target.is_file() or not self._target.exists())
        self._size = 0
        with ExitStack() as stack:
            with _explained(f"can't read {source}"), _open(source, "rb") as file:
                self._input = BatchInput(file, urls, model or "", abandoned)
            stack.callback(self._input.close)
            self.total = self._input.total
            if not self.total:
                raise BatchError(f"{source} holds no requests")
            self._id_prefix = f"batch_req_{self._input.identity}_"
            with _explained(f"can't write {target}"):
                self._output = _open(target, "a+b" if self._is_regular else "ab")
                stack.callback(self._output.close)
                if self._is_regular:
                    self._resume()
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._disk.shutdown()
        with self._stack, _explained(f"can't write {self._target}"):
            if self._is_regular:
                os.fsync(self._output.fileno())
                # In a folder that takes no new file, the rows stay in the order they finished.
                with suppress(PermissionError):
                    self._sort()

    @property
    def remaining(self) -> int:
        return self.total - self.completed - self.failed

    async def run(
        self,
        answer: Answer,
        *,
        concurrency: int = 512,
        progress: bool = True,
        patient: bool = False,
    ) -> None:
        """Answers the remaining requests, writing each result as it comes.

        A `patient` run waits out any outage and a full disk, where another raises BatchError.
        """
        running: dict[int, int] = {}  # The size of each line's body, by its place.
        line_ended = asyncio.Event()
        bar = self._progress_bar() if progress else None

        async def work(line: InputLine) -> None:
            status, body = await answered(answer, line, patient)
            await self._store(line, status, body, patient)
            del running[line.place]
            line_ended.set()
            if bar is not None:
                bar.set_postfix_str(f"{self.failed} failed", refresh=False)
                bar.update()

        try:
            async with asyncio.TaskGroup() as group, aclosing(self._unanswered()) as lines:
                async for line in lines:
                    running[line.place] = len(line.body)
                    group.create_task(work(line))
                    # A line begins with work on the event loop, so each gets a turn of its own.
                    await asyncio.sleep(0)
                    while running and (
                        len(running) >= concurrency or sum(running.values()) >= _RUNNING_BYTES
                    ):
                        line_ended.clear()
                        await line_ended.wait()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            if bar is not None:
                bar.close()

    def _progress_bar(self) -> tqdm:
        return tqdm(total=self.total, initial=self.total - self.remaining, unit="request")

    async def _unanswered(self) -> AsyncGenerator[InputLine, None]:
        loop = asyncio.get_running_loop()
        place = 0
        with _explained("can't read the requests"):
            while lines := await loop.run_in_executor(self._disk, self._input.unanswered, place):
                place = lines[-1].place
                for line in lines:
                    yield line

    async def _store(self, line: InputLine, status: int | None, body: bytes, patient: bool) -> None:
        loop = asyncio.get_running_loop()
        # Shielded, so that a line with an answer gets its row even if the run is stopped now.
        while not await asyncio.shield(
            loop.run_in_executor(self._disk, self._write, line, status, body, patient)
        ):
            await asyncio.sleep(_FULL_DISK_SECONDS)

    def _write(self, line: InputLine, status: int | None, body: bytes, patient: bool) -> bool:
        """False if a patient run must try again, since the disk is full."""
        row = _row(f"{self._id_prefix}{line.place}", line, status, body)
        with _explained(f"can't write {self._target}"):
            try:
                self._append(row)
            except OSError as error:
                if not (patient and is_disk_full(error)):
                    raise
                self.lacks_room = True
                return False
            self.lacks_room = False
            self._count(line.place, len(row), has_failed=status != 200)
        return True

    def _append(self, row: bytes) -> None:
        """Writes all of a row or none of it. A buffer would keep the rest, to come out later."""
        rest = memoryview(row)
        try:
            while rest:
                rest = rest[os.write(self._output.fileno(), rest) :]
        except OSError:
            if self._is_regular:
                os.ftruncate(self._output.fileno(), self._size)
            raise

    def _count(self, place: int, size: int, has_failed: bool) -> bool:
        start = self._size
        self._size += size
        is_new = self._input.mark(place, start)
        self.failed += has_failed
        self.completed += not has_failed
        return is_new

    def _resume(self) -> None:
        try:
            fcntl.flock(self._output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchError(f"another run is writing {self._target}") from None
        opening = b'{"id":"' + self._id_prefix.encode()
        self._output.seek(0)
        while head := self._output.readline(len(opening)):
            data = head + self._output.readline() if head == opening else head
            if opening.startswith(head) and not data.endswith(b"\n"):
                self._output.truncate(self._size)  # A kill cut this row.
                return
            with suppress(ValueError):
                row = msgspec.json.decode(data, type=Row)
                place = int(row.id.removeprefix(self._id_prefix))
                if head == opening and self._count(place, len(data), row.error is not None):
                    continue
            raise BatchError(
                f"{self._target} holds something other than this input's results with this model; "
                "remove it, or choose another output"
            )

    def _sort(self) -> None:
        """Puts a finished output in the order of the input, to be read side by side."""
        if self.remaining or all(a < b for a, b in pairwise(self._input.result_starts())):
            return
        target = self._target.resolve()
        draft = target.with_name(f".{target.name}.sorting")
        try:
            with open(target, "rb") as rows, open(draft, "wb") as file:
                shutil.copymode(target, draft)
                for start in self._input.result_starts():
                    rows.seek(start)
                    file.write(rows.readline())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _row(id: str, line: InputLine, status: int | None, body: bytes) -> bytes:
    response = error = None
    if status is not None:
        request_id = uuid.uuid4().hex
        response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
    if status != 200:
        code, message = error_cause(status, body) if status else ("invalid_line", line.fault)
        error = {"code": code, "message": f"line {line.number}: {message}", "line": line.number}
    row = {"id": id, "custom_id": line.custom_id, "response": response, "error": error}
    data = msgspec.json.encode(row)
    # Readers that split on every Unicode line break must still find one row a line.
    for mark in "\x85\u2028\u2029":
        data = data.replace(mark.encode(), b"\\u%04x" % ord(mark))
    return data + b"\n"


def _open(path: str | Path, mode: str) -> BinaryIO:
    if str(path) == "-":
        path = os.dup((sys.stdin if mode == "rb" else sys.stdout).fileno())  # type: ignore[assignment]
    file: Any = open(path, mode)  # noqa: SIM115
    return file


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, sqlite3.Error) as error:
        kind = DiskFullError if is_disk_full(error) else BatchError
        raise kind(f"{what}: {getattr(error, 'strerror', None) or error}") from None
